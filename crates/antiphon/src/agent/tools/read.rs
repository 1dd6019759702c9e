//! The `read` tool: a page of a file of any size, as the plain lines that `edit` matches.

use std::fs::File;
use std::io::{BufRead, BufReader, Read as _};
use std::path::Path;
use std::sync::Arc;

use antiphon_client::{Block, attachment};
use anyhow::{Context, bail, ensure};

use super::{Bench, Folder};
use crate::agent::prompt;

/// What stays within the API's limit for one image once it is in base64.
const MAX_IMAGE_BYTES: u64 = 3_750_000;

/// Read a file, to see what it says.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Read {
    pub path: String,
    /// First line to show
    #[serde(default)]
    line: u64,
}

pub async fn run(bench: Arc<Bench>, call: Read) -> anyhow::Result<Block> {
    tokio::task::spawn_blocking(move || {
        let path = bench.folder.resolve(&call.path)?;
        read(&bench, &path, &call).with_context(|| format!("cannot read {}", call.path))
    })
    .await?
}

fn read(bench: &Bench, path: &Path, call: &Read) -> anyhow::Result<Block> {
    let first = call.line.max(1);
    if path.is_dir() {
        let names = Folder::list(path)?.join("\n");
        return page(names.as_bytes(), first, bench.output_bytes).map(Block::text);
    }
    let mut file = BufReader::new(open(path)?);
    if !file.fill_buf()?.contains(&0) {
        let page = page(file, first, bench.output_bytes)?;
        return Ok(Block::text(if bench.coaches { prompt::coached(&call.path, &page) } else { page }));
    }
    ensure!(bench.takes_images, "it is not text");
    let mut bytes = Vec::new();
    let length = file.take(MAX_IMAGE_BYTES).read_to_end(&mut bytes)? as u64;
    match attachment("", &bytes) {
        Ok(image @ Block::Image(_)) if length < MAX_IMAGE_BYTES => Ok(image),
        _ => bail!("it is neither text nor an image under {MAX_IMAGE_BYTES} bytes"),
    }
}

/// Refuses a pipe or a device, which may block or never end.
pub fn open(path: &Path) -> anyhow::Result<File> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

/// As many whole lines as fit in `bytes`, and where to go on.
pub fn page(mut source: impl BufRead, first: u64, bytes: usize) -> anyhow::Result<String> {
    for passed in 1..first {
        source.skip_until(b'\n')?;
        ensure!(!source.fill_buf()?.is_empty(), "it ends at line {passed}");
    }
    let mut raw = Vec::new();
    source.take(bytes as u64 + 1).read_to_end(&mut raw)?;
    let mut note = String::new();
    if raw.len() > bytes {
        let end = raw[..bytes].iter().rposition(|byte| *byte == b'\n');
        raw.truncate(end.unwrap_or(bytes));
        let next = first + raw.split(|byte| *byte == b'\n').count() as u64;
        let cut = if end.is_none() { "This line was cut. " } else { "" };
        note = format!("\n[{cut}For more, read from line {next}.]");
    }
    let text = String::from_utf8_lossy(&raw) + note.as_str();
    Ok(crate::input::without_bom(&text).replace("\r\n", "\n"))
}
