//! The folder of saved states. Nothing read from it is trusted, and no failure here is an error:
//! the worst outcome is that tokens are computed again.
//!
//! A file is a header, the state, and a checksum of both. Its name is the hash of its header.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use blake3::Hash;

use super::Workspace;
use crate::error::Doing;
use crate::{Error, Token};

const MAGIC: &[u8; 16] = b"antiphon kv v1\0\0";
const EXTENSION: &str = "kv";
/// The magic, two hashes and two lengths. The tokens follow.
const FIXED_HEADER: usize = MAGIC.len() + 2 * blake3::OUT_LEN + 2 * size_of::<u32>();
/// A file that has not been used for this long is deleted.
const MAX_AGE: Duration = Duration::from_secs(24 * 60 * 60);
const SWEEP_EVERY: Duration = Duration::from_secs(60);

/// Which state a file holds: positions `start..tokens.len()` of a prefix.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Header {
    pub workspace: Workspace,
    pub start: usize,
    pub tokens: Vec<Token>,
}

pub(crate) struct Disk {
    folder: PathBuf,
    /// Stands for the weights and whatever else shapes a state.
    engine: Hash,
    cap: u64,
    /// The one file being written, readable from memory meanwhile.
    writing: Option<(Hash, Weak<Vec<u8>>)>,
    writer: Option<(Sender<Task>, JoinHandle<()>)>,
}

enum Task {
    Write(PathBuf, Vec<u8>, Arc<Vec<u8>>),
    Touch(PathBuf),
    Report(Sender<()>),
}

impl Disk {
    pub fn open(folder: &Path, engine: Hash, cap: u64) -> Result<Self, Error> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let cannot_use = || format!("cannot keep the prompt cache in {}", folder.display());
        builder.recursive(true).create(folder).doing(cannot_use)?;
        sweep(folder, cap);
        let (sender, tasks) = mpsc::channel();
        let owned = folder.to_owned();
        let thread = thread::Builder::new().name("kv-writer".into()).spawn(move || work(&owned, cap, &tasks));
        let writer = Some((sender, thread.doing(cannot_use)?));
        Ok(Self { folder: folder.to_owned(), engine, cap, writing: None, writer })
    }

    /// The files that this engine can use.
    pub(super) fn headers(&self) -> impl Iterator<Item = (Hash, Header)> {
        files(&self.folder).filter_map(|(path, _)| {
            let header = self.read_header(&mut File::open(&path).ok()?)?;
            let name = blake3::hash(&self.encode(&header));
            (path == self.path(name)).then_some((name, header))
        })
    }

    /// `None` once the file is gone.
    pub(super) fn size(&self, name: Hash) -> Option<u64> {
        let unwritten = self.unwritten(name).map(|state| state.len() as u64);
        unwritten.or_else(|| Some(self.path(name).metadata().ok()?.len()))
    }

    pub(super) fn read(&self, name: Hash) -> Option<Arc<Vec<u8>>> {
        let state = self.unwritten(name).or_else(|| self.read_checked(name).map(Arc::new));
        if state.is_none() && fs::remove_file(self.path(name)).is_ok() {
            tracing::warn!("removed a damaged prompt cache file; its tokens are computed again");
        }
        state
    }

    /// Starts writing and returns the file's name. Call it when not busy.
    ///
    /// It declines a state that would push out the files that lead up to it, which take `before` bytes.
    pub(super) fn write(&mut self, header: &Header, state: Vec<u8>, before: u64) -> Option<Hash> {
        let header = self.encode(header);
        let name = blake3::hash(&header);
        (before + file_size(&header, &state) <= self.cap).then(|| {
            let state = Arc::new(state);
            self.writing = Some((name, Arc::downgrade(&state)));
            self.send(Task::Write(self.path(name), header, state));
            name
        })
    }

    pub(super) fn touch(&self, name: Hash) {
        self.send(Task::Touch(self.path(name)));
    }

    pub(super) fn cap(&self) -> u64 {
        self.cap
    }

    pub(super) fn is_busy(&self) -> bool {
        self.writing.as_ref().is_some_and(|(_, state)| state.strong_count() > 0)
    }

    /// Blocks until the writer has done all that it was asked to.
    pub(super) fn wait(&self) {
        let (sender, done) = mpsc::channel();
        self.send(Task::Report(sender));
        _ = done.recv();
    }

    fn send(&self, task: Task) {
        if let Some((sender, _)) = &self.writer {
            _ = sender.send(task);
        }
    }

    fn unwritten(&self, name: Hash) -> Option<Arc<Vec<u8>>> {
        self.writing.as_ref().filter(|(writing, _)| *writing == name)?.1.upgrade()
    }

    fn path(&self, name: Hash) -> PathBuf {
        self.folder.join(format!("{name}.{EXTENSION}"))
    }

    fn encode(&self, header: &Header) -> Vec<u8> {
        let mut bytes = [MAGIC.as_slice(), self.engine.as_bytes(), header.workspace.0.as_bytes()].concat();
        let lengths = [header.start as u32, header.tokens.len() as u32];
        bytes.extend(lengths.iter().chain(&header.tokens).flat_map(|number| number.to_le_bytes()));
        bytes
    }

    fn read_header(&self, file: &mut File) -> Option<Header> {
        let mut fixed = [0; FIXED_HEADER];
        file.read_exact(&mut fixed).ok()?;
        let ours = fixed.strip_prefix(MAGIC)?.strip_prefix(self.engine.as_bytes())?;
        let (workspace, lengths) = ours.split_first_chunk()?;
        let [start, len] = numbers(lengths)[..] else { return None };
        let mut tokens = Vec::new();
        file.take(u64::from(len) * size_of::<Token>() as u64).read_to_end(&mut tokens).ok()?;
        let workspace = Workspace(Hash::from_bytes(*workspace));
        Some(Header { workspace, start: start as usize, tokens: numbers(&tokens) })
    }

    fn read_checked(&self, name: Hash) -> Option<Vec<u8>> {
        let mut file = File::open(self.path(name)).ok()?;
        let header = self.encode(&self.read_header(&mut file)?);
        let mut state = Vec::new();
        file.read_to_end(&mut state).ok()?;
        let stored = state.split_off(state.len().checked_sub(blake3::OUT_LEN)?);
        (blake3::hash(&header) == name && checksum(&header, &state) == stored[..]).then_some(state)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.writer.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}

fn numbers(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect()
}

fn file_size(header: &[u8], state: &[u8]) -> u64 {
    (header.len() + state.len() + blake3::OUT_LEN) as u64
}

fn checksum(header: &[u8], state: &[u8]) -> Hash {
    blake3::Hasher::new().update(header).update(state).finalize()
}

fn work(folder: &Path, cap: u64, tasks: &Receiver<Task>) {
    let mut failing = false;
    let mut swept = SystemTime::now();
    loop {
        match tasks.recv_timeout(SWEEP_EVERY) {
            Ok(Task::Write(path, header, state)) => {
                sweep(folder, cap - file_size(&header, &state));
                let outcome = write_file(folder, &path, &header, &state);
                if let (Err(error), false) = (&outcome, failing) {
                    tracing::warn!("cannot write to the prompt cache in {}: {error}", folder.display());
                }
                failing = outcome.is_err();
            }
            Ok(Task::Touch(path)) => {
                _ = File::options()
                    .write(true)
                    .open(path)
                    .and_then(|file| file.set_modified(SystemTime::now()));
            }
            Ok(Task::Report(done)) => _ = done.send(()),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if swept.elapsed().is_ok_and(|since| since >= SWEEP_EVERY) {
            sweep(folder, cap);
            swept = SystemTime::now();
        }
    }
}

/// There is no `fsync`: a file that a power cut tears fails its checksum.
fn write_file(folder: &Path, path: &Path, header: &[u8], state: &[u8]) -> io::Result<()> {
    // With the usual extension, what a crash leaves behind is swept like any other file.
    let mut file = tempfile::Builder::new().suffix(&format!(".{EXTENSION}")).tempfile_in(folder)?;
    for part in [header, state, checksum(header, state).as_bytes()] {
        file.write_all(part)?;
    }
    file.persist(path)?;
    Ok(())
}

fn files(folder: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| entry.path().extension().is_some_and(|found| found == EXTENSION));
    ours.filter_map(|entry| Some((entry.path(), entry.metadata().ok().filter(fs::Metadata::is_file)?)))
}

/// Deletes old files, then the least recently used until the rest fit, whichever model made them.
fn sweep(folder: &Path, room: u64) {
    let age = |metadata: &fs::Metadata| {
        metadata.modified().ok().and_then(|at| at.elapsed().ok()).unwrap_or_default()
    };
    let mut newest_first: Vec<_> = files(folder).collect();
    newest_first.sort_by_key(|(_, metadata)| std::cmp::Reverse(metadata.modified().ok()));
    let mut total = 0;
    for (path, metadata) in newest_first {
        total += metadata.len();
        if total > room || age(&metadata) > MAX_AGE {
            _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
#[path = "disk_tests.rs"]
mod tests;
