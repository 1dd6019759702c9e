//! A history's file: JSON Lines, only ever appended to, by one process at a time.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use super::{FORMAT_VERSION, Step, check_version};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(super) struct Journal {
    file: File,
    path: PathBuf,
    /// The length of the whole steps. Anything beyond it is a write that failed halfway.
    length: u64,
    /// Whether the last step lacks its newline, as after some editors.
    unterminated: bool,
}

impl Journal {
    pub fn open(path: &Path) -> Result<(Self, Vec<Step>)> {
        let mut options = File::options();
        options.read(true).append(true).create(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.open(path).map_err(|cause| fault(path, cause))?;
        file.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => fault(path, "another agent has it open"),
            TryLockError::Error(cause) => fault(path, cause),
        })?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(|cause| fault(path, cause))?;

        let (steps, length) = parse(&bytes).map_err(|cause| fault(path, cause))?;
        let unterminated = bytes[..length].last().is_some_and(|byte| *byte != b'\n');
        let mut journal = Self { file, path: path.to_owned(), length: length as u64, unterminated };
        if steps.is_empty() {
            journal.append(&Step::AntiphonHistory(FORMAT_VERSION))?;
        }
        Ok((journal, steps))
    }

    pub fn append(&mut self, step: &Step) -> Result<()> {
        self.write(step).map_err(|cause| fault(&self.path, cause))
    }

    fn write(&mut self, step: &Step) -> std::io::Result<()> {
        let mut line = if self.unterminated { vec![b'\n'] } else { Vec::new() };
        serde_json::to_writer(&mut line, step)?;
        line.push(b'\n');
        if self.file.metadata()?.len() > self.length {
            self.file.set_len(self.length)?;
        }
        self.file.write_all(&line)?;
        self.length += line.len() as u64;
        self.unterminated = false;
        Ok(())
    }
}

/// The steps, and how many bytes they take. A last line that a crash cut short is left out.
fn parse(bytes: &[u8]) -> Result<(Vec<Step>, usize), String> {
    let json = bytes.trim_prefix("\u{feff}".as_bytes());
    let (mut steps, mut length) = (Vec::new(), bytes.len() - json.len());
    for (number, line) in (1..).zip(json.split_inclusive(|byte| *byte == b'\n')) {
        if !line.trim_ascii().is_empty() {
            let step = serde_json::from_slice(line);
            if steps.is_empty() {
                check_version(step.as_ref().ok())?;
            }
            match step {
                Ok(step) => steps.push(step),
                Err(_) if !line.ends_with(b"\n") => break,
                Err(cause) => return Err(format!("line {number} is not a step of a history: {cause}")),
            }
        }
        length += line.len();
    }
    Ok((steps, length))
}

fn fault(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::History, format!("{}: {cause}", path.display()))
}
