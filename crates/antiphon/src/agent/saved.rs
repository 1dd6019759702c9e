//! Where conversations are kept: a file for each, in a private folder for each working folder.

use std::fs::DirBuilder;
use std::path::{Path, PathBuf};

use antiphon_agent::History;
use antiphon_client::protocol::Role;
use anyhow::Context;

const EXTENSION: &str = "jsonl";

/// The conversations of one working folder.
pub struct Shelf(PathBuf);

/// A conversation that is saved at every step.
pub struct Saved {
    pub id: String,
    pub history: History,
}

impl Shelf {
    pub fn new(data: &Path, working_folder: &Path) -> Self {
        let hash = blake3::hash(working_folder.as_os_str().as_encoded_bytes()).to_hex();
        Self(data.join("conversations").join(&hash[..16]))
    }

    pub fn create(&self) -> anyhow::Result<Saved> {
        let id = format!("{}-{:04x}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"), fastrand::u16(..));
        Saved::open(&self.path(&format!("{id}.{EXTENSION}"))?)
    }

    pub fn open(&self, name: &str) -> anyhow::Result<Saved> {
        let places = [self.0.join(format!("{name}.{EXTENSION}")), name.into()];
        let path = places.iter().find(|path| path.is_file());
        Saved::open(path.with_context(|| format!("{name:?} is neither a file nor in {}", self.0.display()))?)
    }

    pub fn latest(&self) -> anyhow::Result<Saved> {
        let files = self.0.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let files = files.filter(|path| path.extension().is_some_and(|it| it == EXTENSION));
        let latest = files.max_by_key(|path| path.metadata().and_then(|it| it.modified()).ok());
        Saved::open(&latest.context("this folder has no conversation to continue")?)
    }

    /// The place for a file of this name, in a folder that only the user can open.
    pub fn path(&self, name: &str) -> anyhow::Result<PathBuf> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder
            .recursive(true)
            .create(&self.0)
            .with_context(|| format!("cannot make {}", self.0.display()))?;
        Ok(self.0.join(name))
    }
}

impl Saved {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let id = path.file_stem().unwrap_or_default().display().to_string();
        Ok(Self { id, history: History::open(path)? })
    }

    /// Whether the model owes a reply.
    pub fn is_unfinished(&self) -> bool {
        self.history.turns().last().is_some_and(|turn| turn.role == Role::User)
    }
}
