//! The words that every open-weight backend adds to a prompt. Small models are sensitive to them: measure
//! before changing one.

use serde_json::Value;

/// A result that reports a failure.
pub fn failure(result: &str) -> String {
    format!("Error: {result}")
}

/// Announces a tool in mid-conversation.
pub fn tool_added(definition: &str) -> String {
    format!("You can now call this tool: {definition}")
}

/// Withdraws a tool in mid-conversation.
pub fn tool_removed(name: &str) -> String {
    format!("The tool {name} can no longer be called.")
}

/// Adds a tool's `input_examples`, as JSON, to its description.
pub fn examples(examples: &str) -> String {
    format!("Example arguments: {examples}")
}

/// Asks for a reply in a format. A grammar alone would not tell the model what the fields mean.
pub fn output_format(schema: &Value) -> String {
    format!("Answer in JSON with this schema: {}", shortened(schema))
}

/// Leaves out what costs tokens and tells the model nothing, because the grammar sees to it anyway.
fn shortened(schema: &Value) -> Value {
    let count =
        |value: &Value| value.as_array().map(Vec::len).or(value.as_object().map(serde_json::Map::len));
    let is_idle = |keyword: &str, value: &Value| match keyword {
        "$schema" => value.is_string(),
        "additionalProperties" => *value == false,
        "required" => value.is_array() && count(value) == count(&schema["properties"]),
        _ => false,
    };
    match schema {
        Value::Object(members) => members
            .iter()
            .filter(|(keyword, value)| !is_idle(keyword, value))
            .map(|(keyword, value)| (keyword.clone(), shortened(value)))
            .collect(),
        Value::Array(items) => items.iter().map(shortened).collect(),
        other => other.clone(),
    }
}
