//! Every word that we add to a prompt. Small models are sensitive to them: measure before changing one.

use serde_json::{Map, Value};

use super::family::Family;

/// Introduces tools to a model whose template does not. `definitions` are JSON.
pub(super) fn tools(definitions: &[String], family: &Family) -> String {
    let input = Map::from_iter([("parameter".to_owned(), "value".into())]);
    let example = family.join(&[family.call("tool_name", &input, &str::to_owned)]);
    format!(
        "You are a helpful assistant. You may use these tools:\n<tools>[{}]</tools>\n\n\
         To use one, write:\n{example}\n\
         Use a tool only for what you do not know yet. \
         Otherwise, and once you have its result, reply in plain text.",
        definitions.join(", ")
    )
}

/// Gives the results of one turn's calls, in order, to a model whose template has no place for them.
/// Small models call again after a result in tags, and mostly after any other unless asked for words.
pub(super) fn results<'a>(results: impl Iterator<Item = &'a str>) -> String {
    let results: String = results.map(|result| format!("The result is:\n{result}\n\n")).collect();
    format!("{results}Write your answer to me as a sentence, unless a step is left to do.")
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
