//! What a run has submitted, kept in a file so that a later run goes on from there.
//!
//! Each step is appended and synced before the next is taken. The file is locked while a run lasts.

use std::fs::{File, TryLockError};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

/// A batch is about to be sent. Until the outcome is noted, it may or may not exist.
#[derive(Clone, Deserialize, Serialize)]
pub struct Attempt {
    /// Seconds since 1970.
    pub started_at: i64,
    /// The id and `created_at` of the server's newest batch before it.
    pub after: Option<(String, String)>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    /// The digest of the requests that the following steps are about.
    Input(String),
    Sending(Attempt),
    Accepted(String),
    NotAccepted,
}

#[derive(Default)]
pub struct State {
    file: Option<(File, PathBuf)>,
    /// The ids of the parts submitted so far, in order.
    pub batches: Vec<String>,
    /// An attempt at the next part whose outcome is not known.
    pub in_doubt: Option<Attempt>,
}

impl State {
    /// The state at `path` of the requests with this digest.
    pub fn open(path: &Path, digest: &str) -> anyhow::Result<Self> {
        let name = path.display();
        let opened = File::options().read(true).append(true).create(true).open(path);
        let file = opened.with_context(|| format!("cannot write {name}; name another file with --state"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another run is using {name}"),
            other => other.with_context(|| format!("cannot lock {name}"))?,
        }
        let (mut state, mut input) = (Self::default(), String::new());
        let mut steps = serde_json::Deserializer::from_reader(BufReader::new(&file)).into_iter::<Step>();
        while let Some(step) = steps.next() {
            // A full disk or a power cut may leave half a step, which nothing has relied on yet.
            if !input.is_empty() && step.as_ref().is_err_and(serde_json::Error::is_eof) {
                file.set_len(steps.byte_offset() as u64).with_context(|| format!("cannot write {name}"))?;
                break;
            }
            match step.with_context(|| format!("{name} is not the state of a run"))? {
                Step::Input(digest) => input = digest,
                step => state.apply(step),
            }
        }
        ensure!(
            state.is_empty() || input == digest,
            "the requests or --batch-size have changed since the run that {name} records. \
             Change them back to resume it, or delete that file to submit everything anew"
        );
        state.file = Some((file, path.to_owned()));
        state.note(Step::Input(digest.into()))?;
        Ok(state)
    }

    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|(_, path)| path.as_path())
    }

    pub fn sending(&mut self, attempt: Attempt) -> anyhow::Result<()> {
        self.note(Step::Sending(attempt))
    }

    /// Ends the doubt, with the batch's id if there is one.
    pub fn settle(&mut self, id: Option<&str>) -> anyhow::Result<()> {
        self.note(id.map_or(Step::NotAccepted, |id| Step::Accepted(id.into())))
    }

    /// Nothing is left to resume.
    pub fn finish(mut self) {
        (self.batches, self.in_doubt) = (Vec::new(), None);
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.in_doubt.is_none()
    }

    fn note(&mut self, step: Step) -> anyhow::Result<()> {
        if let Some((file, path)) = &mut self.file {
            let line = serde_json::to_string(&step)? + "\n";
            let written = file.write_all(line.as_bytes()).and_then(|()| file.sync_data());
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        self.apply(step);
        Ok(())
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Input(_) => {}
            Step::Sending(attempt) => self.in_doubt = Some(attempt),
            Step::NotAccepted => self.in_doubt = None,
            Step::Accepted(id) => {
                self.in_doubt = None;
                self.batches.push(id);
            }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some(path) = self.path().filter(|_| self.is_empty()) {
            let _ = std::fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_was_cut_short_leaves_the_attempt_in_doubt() {
        let whole = [r#"{"input":"d"}"#, r#"{"accepted":"a"}"#, r#"{"sending":{"started_at":1}}"#].join("\n");
        for cut in ["{", r#"{"accepted":"b"#, r#"{"accepted":"b""#, r#""not_acc"#] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("state");
            std::fs::write(&path, format!("{whole}\n{cut}")).unwrap();
            let state = State::open(&path, "d").unwrap();
            assert!(state.batches == ["a"] && state.in_doubt.is_some(), "{cut}");
            assert_eq!(std::fs::read_to_string(&path).unwrap(), format!("{whole}\n{{\"input\":\"d\"}}\n"));
        }
    }
}
