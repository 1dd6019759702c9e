//! One source's folder in the user's cache.
//!
//! ```text
//! ID-ORIGIN/lock                   held while anything here or in the hub's cache is written
//!           QUANT.path             the file that a repository's SPEC led to
//!           EDITION/ID-QUANT.gguf  conversions of the source as it is now
//!           partial/               work in progress, never handed out
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::{Progress, Report, ggufs};
use crate::error::{Doing, Error};

pub(super) struct Shelf(PathBuf);

impl Shelf {
    /// `origin` tells apart sources with the same id.
    pub fn new(shelves: &Path, id: &str, origin: &[u8]) -> Self {
        Self(shelves.join(format!("{id}-{}", digest(origin))))
    }

    /// Runs `work` alone among all processes, and clears up after it and after any that was killed.
    pub fn hold<T>(&self, report: &Report, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let lock = fs::create_dir_all(&self.0).and_then(|()| File::create(self.0.join("lock")));
        let lock = lock.doing(|| self.unwritable())?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            report(Progress::Waiting);
        }
        lock.lock().and_then(|()| fs::create_dir_all(self.partial())).doing(|| self.unwritable())?;
        let result = work();
        fs::remove_dir_all(self.partial()).doing(|| self.unwritable()).and(result)
    }

    /// A folder for unfinished files, which exists within [`Self::hold`].
    pub fn partial(&self) -> PathBuf {
        self.0.join("partial")
    }

    /// The file `name` for this edition of the source. If it is missing, `make` writes it to the path
    /// that it is given, and the files of other editions go.
    pub fn get_or_make(
        &self,
        edition: &[u8],
        name: &str,
        make: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        let folder = self.0.join(digest(edition));
        let (draft, path) = (self.partial().join("draft"), folder.join(name));
        if path.exists() {
            return Ok(path);
        }
        make(&draft)?;
        let publish = || {
            File::open(&draft)?.sync_all()?;
            for entry in fs::read_dir(&self.0)? {
                let other = entry?.path();
                if other.is_dir() && other != folder && other != self.partial() {
                    fs::remove_dir_all(other)?;
                }
            }
            fs::create_dir_all(&folder)?;
            fs::rename(&draft, &path)
        };
        publish().doing(|| self.unwritable())?;
        Ok(path)
    }

    /// What [`Self::remember`] was told, if that model is still whole.
    pub fn recall(&self, quant: Option<&str>) -> Option<PathBuf> {
        ggufs::first_part(Path::new(&fs::read_to_string(self.note(quant)).ok()?)).ok()
    }

    pub fn remember(&self, quant: Option<&str>, path: &Path) -> Result<(), Error> {
        let draft = self.partial().join("note");
        fs::write(&draft, path.as_os_str().as_encoded_bytes())
            .and_then(|()| fs::rename(&draft, self.note(quant)))
            .doing(|| self.unwritable())
    }

    fn note(&self, quant: Option<&str>) -> PathBuf {
        self.0.join(format!("{}.path", quant.unwrap_or("default").to_lowercase()))
    }

    fn unwritable(&self) -> String {
        format!("cannot write to {}", self.0.display())
    }
}

fn digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..12].to_owned()
}
