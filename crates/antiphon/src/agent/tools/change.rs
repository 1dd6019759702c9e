//! The `write` and `edit` tools. The model sees plain newlines; the file keeps its own, and its BOM.

use std::fs;
use std::io::{Read, Write as _};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use similar::TextDiff;

use super::{Bench, Folder, read};

const MAX_FILE_BYTES: u64 = 16 << 20;
const DIFF_TIME: Duration = Duration::from_millis(500);

/// Create a file.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Write {
    path: String,
    content: String,
}

/// Change a file: replace old text with new.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Edit {
    path: String,
    old: String,
    new: String,
    /// Replace every match
    #[serde(default)]
    all: bool,
}

pub enum Change {
    Write(Write),
    Edit(Edit),
}

pub async fn write(bench: Arc<Bench>, call: Write) -> anyhow::Result<String> {
    Change::Write(call).apply(&bench.folder)
}

pub async fn edit(bench: Arc<Bench>, call: Edit) -> anyhow::Result<String> {
    Change::Edit(call).apply(&bench.folder)
}

impl Change {
    pub fn path(&self) -> &str {
        let (Self::Write(Write { path, .. }) | Self::Edit(Edit { path, .. })) = self;
        path
    }

    /// What [`Change::apply`] would do to the file at a resolved path, in unified form.
    pub fn diff(&self, path: &Path) -> anyhow::Result<String> {
        let (before, after) = self.plan(path)?;
        let [before, after] = [before, after].map(|text| plain(&text));
        let diff = TextDiff::configure().timeout(DIFF_TIME).diff_lines(&before, &after);
        Ok(diff.unified_diff().missing_newline_hint(false).to_string())
    }

    /// It does not yield, so neither an interrupt nor another subagent comes between reading and writing.
    pub fn apply(&self, folder: &Folder) -> anyhow::Result<String> {
        let path = folder.resolve(self.path())?;
        let (_, after) = self.plan(&path)?;
        save(&path, &after).with_context(|| format!("cannot write {}", self.path()))?;
        Ok(format!("Saved {}.", self.path()))
    }

    /// The file's text before and after.
    fn plan(&self, path: &Path) -> anyhow::Result<(String, String)> {
        let is_new = matches!(self, Self::Write(_)) && !path.exists();
        let before = if is_new { Ok(String::new()) } else { load(path) };
        let before = before.with_context(|| format!("cannot change {}", self.path()))?;
        let after = match self {
            Self::Edit(edit) => replace(&before, edit)?,
            Self::Write(Write { content, .. }) => {
                let bom = if before.starts_with('\u{feff}') { "\u{feff}" } else { "" };
                format!("{bom}{}", with_endings_of(&before, content.trim_start_matches(bom)))
            }
        };
        Ok((before, after))
    }
}

fn load(path: &Path) -> anyhow::Result<String> {
    let mut file = read::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_FILE_BYTES, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    let mut text = String::new();
    file.read_to_string(&mut text)?;
    Ok(text)
}

/// Replaces the file in one step, so that a crash or a full disk leaves the old one.
fn save(path: &Path, text: &str) -> anyhow::Result<()> {
    let folder = path.parent().context("it is not a file")?;
    fs::create_dir_all(folder)?;
    // Unlike a temporary file's, these permissions are those of any new file.
    let mut draft = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    if let Ok(old) = path.metadata() {
        ensure!(!old.permissions().readonly(), "it is read-only");
        draft.as_file().set_permissions(old.permissions())?;
    }
    draft.write_all(text.as_bytes())?;
    draft.persist(path)?;
    Ok(())
}

fn plain(text: &str) -> String {
    text.replace("\r\n", "\n")
}

fn with_endings_of(file: &str, text: &str) -> String {
    let mostly_crlf = file.matches("\r\n").count() * 2 > file.matches('\n').count();
    if mostly_crlf { plain(text).replace('\n', "\r\n") } else { text.to_owned() }
}

/// Matches whatever the line endings are, and touches no byte outside a match.
fn replace(file: &str, edit: &Edit) -> anyhow::Result<String> {
    let (text, old, new) = (plain(file), plain(&edit.old), with_endings_of(file, &edit.new));
    ensure!(!old.is_empty(), "`old` is empty");
    let first = text.find(&old);
    ensure!(first.is_some(), "`old` is not in {}. Read the file, and copy the text exactly.", edit.path);
    ensure!(
        edit.all || text.rfind(&old) == first,
        "`old` is in {} more than once. Include the lines around it, or set `all`.",
        edit.path
    );
    // Where each carriage return was, counted in `text`.
    let returns: Vec<_> =
        file.match_indices("\r\n").enumerate().map(|(before, (at, _))| at - before).collect();
    let in_file = |at: usize| at + returns.partition_point(|removed| *removed < at);
    let (mut result, mut copied) = (String::new(), 0);
    for (start, _) in text.match_indices(&old) {
        result.extend([&file[copied..in_file(start)], &new]);
        copied = in_file(start + old.len());
        ensure!(result.len() as u64 <= MAX_FILE_BYTES, "the file would pass {} MiB", MAX_FILE_BYTES >> 20);
    }
    Ok(result + &file[copied..])
}
