//! Every word that we add to a prompt. Small models are sensitive to them: measure before changing one.

pub(super) use antiphon_protocol::open_weight::wording::*;
use serde_json::Map;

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
