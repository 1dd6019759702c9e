//! Reads a file that a command or a setting names, where `-` is stdin.

use std::io::{IsTerminal, Read};
use std::path::Path;

use antiphon_protocol::ModelTable;
use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

/// The API's limit on a request body.
pub const MAX_BODY_BYTES: usize = 128 << 20;

pub fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(std::io::stdin()));
    }
    Ok(Box::new(std::fs::File::open(path).with_context(|| unreadable(path))?))
}

/// Reads no more than it takes to know that the input is too large for a request.
pub fn read_bounded(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut bytes).with_context(|| unreadable(path))?;
    Ok(bytes)
}

pub fn text(path: &Path) -> anyhow::Result<String> {
    let bytes = read_bounded(path)?;
    ensure!(bytes.len() <= MAX_BODY_BYTES, "{} is larger than {} MiB", name(path), MAX_BODY_BYTES >> 20);
    let text = str::from_utf8(&bytes).with_context(|| format!("{} is not UTF-8 text", name(path)))?;
    Ok(without_bom(text).to_owned())
}

/// Drops the byte order mark that some editors put first.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// What is piped in, and then what was given as an argument.
pub fn prompt(given: Option<&str>) -> anyhow::Result<String> {
    let piped = if std::io::stdin().is_terminal() { String::new() } else { text(Path::new("-"))? };
    let parts = [piped.trim_end(), given.unwrap_or_default()];
    Ok(parts.into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n"))
}

/// The JSON in a file, which is `what`: "a request", say.
pub fn json<T: DeserializeOwned>(path: &Path, what: &str) -> anyhow::Result<T> {
    serde_json::from_str(&text(path)?).with_context(|| format!("{} is not {what}", name(path)))
}

/// The table of Claude models, extended by a file if one is named.
pub fn model_table(path: Option<&Path>) -> anyhow::Result<ModelTable> {
    let Some(path) = path else { return Ok(ModelTable::builtin().clone()) };
    let extended = ModelTable::builtin().extended(&text(path)?);
    extended.with_context(|| format!("cannot read the model table {}", name(path)))
}

fn unreadable(path: &Path) -> String {
    format!("cannot read {}", name(path))
}

pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "stdin".into() } else { path.display().to_string() }
}
