//! The `grep` and `glob` tools. They skip what git ignores, and follow no link.

use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use globset::GlobBuilder;
use grep_regex::RegexMatcherBuilder;
use grep_searcher::sinks::Lossy;
use grep_searcher::{BinaryDetection, SearcherBuilder};
use ignore::WalkBuilder;

use super::Bench;

const MAX_LINE_BYTES: usize = 300;
/// The search of a file ends at a line longer than this.
const MAX_BUFFER_BYTES: usize = 64 << 20;

/// List files by name, such as *.rs or src/**/*.md.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Glob {
    pattern: String,
    #[serde(default)]
    pub path: String,
}

/// Search in files for a regex.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Grep {
    pattern: String,
    #[serde(default)]
    pub path: String,
    #[serde(default)]
    glob: String,
}

pub async fn glob(bench: Arc<Bench>, call: Glob) -> anyhow::Result<String> {
    search(bench, &call.path, &call.pattern, |_, name, found| _ = found.add(name)).await
}

pub async fn grep(bench: Arc<Bench>, call: Grep) -> anyhow::Result<String> {
    let matcher = RegexMatcherBuilder::new().multi_line(true).crlf(true).build(&call.pattern)?;
    let mut searcher = SearcherBuilder::new()
        .binary_detection(BinaryDetection::quit(0))
        .line_terminator(grep_matcher::LineTerminator::crlf())
        .heap_limit(Some(MAX_BUFFER_BYTES))
        .build();
    search(bench, &call.path, &call.glob, move |path, name, found| {
        let sink = Lossy(|number, line: &str| {
            let line = line.trim_end();
            let cut = if line.len() > MAX_LINE_BYTES { "…" } else { "" };
            Ok(found
                .add(&format!("{name}:{number}:{}{cut}", &line[..line.floor_char_boundary(MAX_LINE_BYTES)])))
        });
        if let Err(error) = searcher.search_path(&matcher, path, sink) {
            found.add(&format!("{name}: not searched: {error}"));
        }
    })
    .await
}

struct Found {
    text: String,
    room: usize,
    full: bool,
}

impl Found {
    /// Whether there is room for more.
    fn add(&mut self, line: &str) -> bool {
        self.full |= self.text.len() + line.len() > self.room;
        if !self.full {
            self.text.extend([line, "\n"]);
        }
        !self.full
    }
}

/// Visits the files under `path` that match `glob`, in order, until the result is full.
async fn search(
    bench: Arc<Bench>,
    path: &str,
    glob: &str,
    mut visit: impl FnMut(&Path, &str, &mut Found) + Send + 'static,
) -> anyhow::Result<String> {
    let start = bench.folder.resolve(path)?;
    ensure!(start.exists(), "{path} does not exist");
    // As in `.gitignore`, a pattern without a slash matches at any depth.
    let glob = if glob.contains('/') { glob.trim_start_matches("./").into() } else { format!("**/{glob}") };
    let glob = GlobBuilder::new(&glob).literal_separator(true).build()?.compile_matcher();
    let folder = Arc::clone(&bench.folder);
    let walk = WalkBuilder::new(&start)
        .hidden(false)
        .require_git(false)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| entry.file_name() != ".git" && !folder.is_private(entry.path()))
        .build();

    // The walk ends when an interrupt drops the receiver.
    let (sender, receiver) = tokio::sync::oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let mut found = Found { text: String::new(), room: bench.output_bytes, full: false };
        for entry in walk.flatten().take_while(|_| !sender.is_closed()) {
            let name = bench.folder.shorten(entry.path());
            let wanted =
                glob.is_match(name) || entry.path().strip_prefix(&start).is_ok_and(|it| glob.is_match(it));
            if wanted && entry.file_type().is_some_and(|kind| kind.is_file()) {
                visit(entry.path(), &name.to_string_lossy(), &mut found);
            }
            if found.full {
                found.text.push_str("[There are more. Narrow the search.]");
                break;
            }
        }
        sender.send(found.text)
    });
    Ok(Some(receiver.await?).filter(|text| !text.is_empty()).unwrap_or_else(|| "No matches.".into()))
}
