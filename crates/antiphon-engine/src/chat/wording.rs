//! Every word that we add to a prompt. Small models are sensitive to them: measure before changing one.

use serde_json::{Map, Value};

use super::family::Family;

/// Introduces tools to a model whose template does not. `definitions` are JSON.
pub(super) fn tools(definitions: &[String], family: &Family) -> String {
    let input = Map::from_iter([("parameter".to_owned(), "value".into())]);
    let example = family.join(&[family.call("tool_name", &input, &str::to_owned)]);
    format!(
        "You have access to these tools:\n<tools>[{}]</tools>\n\n\
         To call tools, reply in this format:\n{example}\n\
         If no tool is needed, answer in plain text.",
        definitions.join(", ")
    )
}

/// Gives the results of one turn's calls, by tool name, to a model whose template has no place for them.
/// Small models answer a result in tags with another call, and plain words with an answer.
pub(super) fn results(results: &[(&str, &str)]) -> String {
    let results: String =
        results.iter().map(|(name, result)| format!("{name} returned:\n{result}\n\n")).collect();
    format!("{results}Use this to answer my request.")
}

pub(super) fn failure(result: &str) -> String {
    format!("Error: {result}")
}

pub(super) fn tool_added(definition: &str) -> String {
    format!("You can now call this tool: {definition}")
}

pub(super) fn tool_removed(name: &str) -> String {
    format!("The tool {name} can no longer be called.")
}

pub(super) fn examples(examples: &str) -> String {
    format!("Example arguments: {examples}")
}

pub(super) fn output_format(schema: &Value) -> String {
    format!("Answer in JSON with this schema: {}", shortened(schema))
}

/// Leaves out what costs tokens and tells the model nothing, because the grammar sees to it anyway.
fn shortened(schema: &Value) -> Value {
    let count = |value: &Value| value.as_array().map(Vec::len).or(value.as_object().map(Map::len));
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
