//! Writes marked prefixes to disk, a segment at a time, whenever the caller has a moment.

use super::archive::Level;
use super::disk::{Disk, Header};
use super::{SEGMENT, Store, Workspace};
use crate::Token;
use crate::model::{Memory, Model};

/// When more prefixes than this wait, the oldest is not written.
const MAX_UNSAVED: usize = 256;

/// A marked prefix that may not be on disk yet.
pub(super) struct Unsaved {
    workspace: Workspace,
    tokens: Vec<Token>,
    /// How far earlier steps got. A step that finds less than this stops, as the disk is not keeping it.
    written: usize,
}

impl<M: Model> Store<M> {
    /// Asks for a computed prefix to outlive the process.
    pub fn mark(&mut self, workspace: Workspace, tokens: &[Token]) {
        if self.archive.disk().is_none() {
            return;
        }
        let memory = self.shape.memory;
        self.unsaved.retain(|old| {
            let covered =
                tokens.starts_with(&old.tokens) && memory.usable(old.tokens.len(), tokens.len()) > 0;
            !(covered && old.workspace == workspace)
        });
        if self.unsaved.len() == MAX_UNSAVED {
            self.unsaved.pop_front();
        }
        self.unsaved.push_back(Unsaved { workspace, tokens: tokens.to_vec(), written: 0 });
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    /// Hands at most one segment to the writer, and never waits for it.
    pub fn save_some(&mut self) {
        if self.archive.disk().is_none_or(Disk::is_busy) {
            return;
        }
        let Some(mut unsaved) = self.unsaved.pop_front() else { return };
        if let Some(written) = self.save_next_segment(&unsaved) {
            unsaved.written = written;
            self.unsaved.push_front(unsaved);
        }
    }

    /// Blocks until every marked prefix is on disk.
    pub fn save_all(&mut self) {
        while self.has_unsaved() {
            self.save_some();
            self.archive.disk().into_iter().for_each(Disk::wait);
        }
    }

    /// Returns how far the prefix is then written, or `None` if there is no more to do.
    fn save_next_segment(&mut self, unsaved: &Unsaved) -> Option<usize> {
        let Unsaved { workspace, ref tokens, written } = *unsaved;
        let cap = self.archive.disk()?.cap();
        self.archive.forget_missing_files();
        let on_disk = self.archive.chain(workspace, tokens, 0, Level::Disk);
        self.archive.touch(&on_disk);
        let reach = on_disk.last().map_or(0, |link| link.reach);
        if reach == tokens.len() || reach < written {
            return None;
        }
        let full = self.shape.memory == Memory::Full;
        let wanted = if full { &tokens[..tokens.len().min(reach + SEGMENT)] } else { tokens };
        // Opening a sequence brings back whatever has moved to RAM since it was marked.
        let seq = self.open(workspace, wanted)?.seq;
        let positions = if full { reach } else { 0 }..self.len(seq);
        let state = (positions.end > reach).then(|| self.pool.save(seq, positions.clone(), cap));
        self.park(seq);
        let state = state.flatten()?;
        let header = Header { workspace, start: positions.start, tokens: tokens[..positions.end].to_vec() };
        self.archive.keep_on_disk(&header, state, &on_disk).then_some(positions.end)
    }
}
