//! The text of recent PDFs, since a conversation sends the same one again with every turn.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use tokio::sync::Semaphore;

use super::pdf::Unreadable;

const MAX_ENTRIES: usize = 1000;
const MAX_BYTES: usize = 64 << 20;
/// Each holds a blocking thread, and the database needs those too.
pub(super) const MAX_WAITING: usize = 64;

type Outcome = Result<String, Unreadable>;
/// Empty while the PDF is being read, which others who want the same one wait for.
type Entry = (blake3::Hash, Arc<OnceLock<Outcome>>);

pub(super) struct Memo {
    /// The most recently used comes first.
    entries: Mutex<VecDeque<Entry>>,
    /// A PDF takes many times its size in memory while it is read, so they take turns.
    reading: Mutex<()>,
    waiting: Semaphore,
}

impl Default for Memo {
    fn default() -> Self {
        Self { entries: Mutex::default(), reading: Mutex::default(), waiting: Semaphore::new(MAX_WAITING) }
    }
}

impl Memo {
    /// What `read` makes of `pdf`. Workspaces share nothing, or the speed of a reply would tell who has what.
    pub fn recall(&self, workspace: &str, pdf: &str, read: impl FnOnce(&str) -> Outcome) -> Outcome {
        let key = blake3::keyed_hash(blake3::hash(workspace.as_bytes()).as_bytes(), pdf.as_bytes());
        let slot = {
            let mut entries = self.entries();
            let known = entries.iter().position(|(other, _)| *other == key);
            let (_, slot) = known.and_then(|at| entries.remove(at)).unwrap_or_else(|| (key, Arc::default()));
            entries.push_front((key, slot.clone()));
            slot
        };
        let place = slot.get().is_none().then(|| self.waiting.try_acquire());
        let _place = place.transpose().map_err(|_| Unreadable::Crowded)?;
        let outcome = slot.get_or_init(|| {
            let _turn = self.reading.lock().unwrap_or_else(PoisonError::into_inner);
            read(pdf)
        });
        self.trim();
        outcome.clone()
    }

    fn trim(&self) {
        let (mut entries, mut bytes) = (self.entries(), 0);
        let fits = |(_, slot): &&Entry| {
            bytes += slot.get().and_then(|outcome| outcome.as_ref().ok()).map_or(0, String::len);
            bytes <= MAX_BYTES
        };
        let kept = entries.iter().take(MAX_ENTRIES).take_while(fits).count();
        entries.truncate(kept);
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_read(memo: &Memo, workspace: &str, pdf: &str, size: usize) -> bool {
        let mut was_read = false;
        let text = memo.recall(workspace, pdf, |_| {
            was_read = true;
            Ok("a".repeat(size))
        });
        assert_eq!(text.unwrap().len(), size);
        was_read
    }

    #[test]
    fn a_pdf_is_read_once_for_each_workspace() {
        let memo = Memo::default();
        let reads = [("a", "one"), ("a", "two"), ("a", "one"), ("b", "one")];
        assert_eq!(
            reads.map(|(workspace, pdf)| is_read(&memo, workspace, pdf, 1)),
            [true, true, false, true]
        );
    }

    #[test]
    fn in_a_crowd_only_a_known_pdf_gets_through_and_the_refusal_is_not_kept() {
        let memo = Memo::default();
        assert!(is_read(&memo, "a", "known", 1));
        let crowd = memo.waiting.try_acquire_many(MAX_WAITING as u32).unwrap();
        assert_eq!(memo.recall("a", "new", |_| Ok(String::new())), Err(Unreadable::Crowded));
        assert!(!is_read(&memo, "a", "known", 1));
        drop(crowd);
        assert!(is_read(&memo, "a", "new", 1));
    }

    #[test]
    fn the_least_recently_used_text_makes_room() {
        let memo = Memo::default();
        let reads =
            ["one", "two", "one", "three", "one", "two"].map(|pdf| is_read(&memo, "a", pdf, MAX_BYTES / 2));
        assert_eq!(reads, [true, true, false, true, false, true]);
    }
}
