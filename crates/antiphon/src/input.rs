//! Reads what a command is given as a file, where `-` is stdin.

use std::io::{IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

/// The API's limit on a request body.
pub const MAX_BODY_BYTES: usize = 128 << 20;

/// Reads no more than it takes to know that the input is too large for a request.
pub fn read_bounded(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut take = |source: &mut dyn Read| source.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut bytes);
    let outcome = if path == Path::new("-") {
        take(&mut std::io::stdin())
    } else {
        std::fs::File::open(path).and_then(|mut file| take(&mut file))
    };
    outcome.with_context(|| format!("cannot read {}", name(path)))?;
    Ok(bytes)
}

/// The text, without the byte order mark that some editors put first.
pub fn text(path: &Path) -> anyhow::Result<String> {
    let bytes = read_bounded(path)?;
    ensure!(bytes.len() <= MAX_BODY_BYTES, "{} is larger than {} MiB", name(path), MAX_BODY_BYTES >> 20);
    let text = str::from_utf8(&bytes).with_context(|| format!("{} is not UTF-8 text", name(path)))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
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

fn name(path: &Path) -> String {
    if path == Path::new("-") { "stdin".into() } else { path.display().to_string() }
}
