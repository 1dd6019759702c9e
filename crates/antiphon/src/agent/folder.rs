//! The working folder, and where a path that the model wrote really leads.

use std::fs::DirEntry;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

#[derive(Debug)]
pub struct Folder {
    root: PathBuf,
    /// Our own settings and data. They count as outside even when the folder holds them.
    private: Vec<PathBuf>,
}

impl Folder {
    pub fn new(root: &Path, private: impl IntoIterator<Item = PathBuf>) -> io::Result<Self> {
        let private = private.into_iter().filter_map(|path| real(&root.join(path)).ok()).collect();
        Ok(Self { root: root.canonicalize()?, private })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The absolute path with every link followed. Its last parts need not exist.
    pub fn resolve(&self, path: &str) -> anyhow::Result<PathBuf> {
        let in_home = || Some(dirs::home_dir()?.join(path.strip_prefix("~/")?));
        let absolute = in_home().unwrap_or_else(|| self.root.join(path));
        real(&absolute).with_context(|| format!("cannot find {path}"))
    }

    /// Whether a resolved path is free to read.
    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.root) && !self.is_private(path)
    }

    /// Whether a resolved path is an ordinary file of the project. Git runs what it finds in `.git`.
    pub fn owns(&self, path: &Path) -> bool {
        self.holds(path) && !self.shorten(path).iter().any(|part| part.eq_ignore_ascii_case(".git"))
    }

    pub fn is_private(&self, path: &Path) -> bool {
        self.private.iter().any(|private| path.starts_with(private))
    }

    /// The names in a folder, in order. Those of folders end in `/`.
    pub fn list(path: &Path) -> io::Result<Vec<String>> {
        let name = |entry: DirEntry| {
            let slash = if entry.path().is_dir() { "/" } else { "" };
            format!("{}{slash}", entry.file_name().display())
        };
        let mut names = path.read_dir()?.map(|entry| entry.map(name)).collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    /// Relative to the folder, if it is inside.
    pub fn shorten<'a>(&self, path: &'a Path) -> &'a Path {
        path.trim_prefix(&self.root)
    }
}

/// Fails on a link to nothing, which a write would follow, and on `..` after a part that is missing.
fn real(path: &Path) -> io::Result<PathBuf> {
    match path.canonicalize() {
        Err(missing) if missing.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(missing)?;
            Ok(real(parent)?.join(name))
        }
        found => found,
    }
}
