//! The latest requests, and of each conversation what its next request will be compared with. Past any of
//! the bounds here, the oldest goes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use antiphon_protocol::{Comparison, Fingerprint, Relation};

use super::Progress;
use crate::caller::Caller;

/// An entry's texts are all clipped, so this bounds their bytes too.
const MAX_ENTRIES: usize = 2000;
const MAX_CONVERSATIONS: usize = 500;

pub(super) struct History {
    pub entries: VecDeque<Arc<Entry>>,
    /// The most recently active first.
    conversations: VecDeque<Conversation>,
    /// What their fingerprints take, and may take.
    bytes: usize,
    budget: usize,
    requests_seen: u64,
    conversations_seen: u64,
}

/// A request in the list.
pub(super) struct Entry {
    pub number: u64,
    pub conversation: u64,
    pub id: String,
    pub at: SystemTime,
    pub caller: Caller,
    pub title: Option<String>,
    pub messages: Option<usize>,
    pub tools: Option<usize>,
    pub progress: Arc<Progress>,
    pub earlier: Option<Earlier>,
}

/// The request that another was compared with.
pub(super) struct Earlier {
    pub number: u64,
    pub relation: Relation,
    pub comparison: Comparison,
    pub age: Duration,
    pub answered: bool,
    pub progress: Arc<Progress>,
}

/// A request that a later one may be compared with.
pub(super) struct Sent {
    pub number: u64,
    pub arrived: Instant,
    pub print: Fingerprint,
    pub progress: Arc<Progress>,
}

/// Where a new request belongs.
pub(super) struct Place {
    pub number: u64,
    pub conversation: u64,
    /// The request, and the earlier one to compare it with.
    pub pair: Option<(Arc<Sent>, Arc<Sent>, Relation)>,
}

struct Conversation {
    number: u64,
    workspace: Arc<str>,
    latest: Arc<Sent>,
    before: Option<Arc<Sent>>,
    bytes: usize,
}

impl History {
    pub fn new(budget: usize) -> Self {
        let (entries, conversations) = Default::default();
        Self { entries, conversations, bytes: 0, budget, requests_seen: 0, conversations_seen: 0 }
    }

    /// Numbers a request, and makes it the latest of its conversation. One without a fingerprint, or
    /// with one so large that it would displace most others, stands alone.
    pub fn place(&mut self, workspace: &Arc<str>, sent: impl FnOnce(u64) -> Option<Arc<Sent>>) -> Place {
        self.requests_seen += 1;
        let number = self.requests_seen;
        let Some(sent) = sent(number).filter(|sent| sent.print.bytes() <= self.budget / 4) else {
            return Place { number, conversation: self.open(), pair: None };
        };
        let ours = self.conversations.iter().enumerate().filter(|(_, it)| it.workspace == *workspace);
        let nearest = sent.print.nearest(ours.map(|(index, it)| (index, &it.latest.print)));
        let pair =
            nearest.map(|(index, relation)| (sent.clone(), self.conversations[index].answered(), relation));
        let continued = nearest.filter(|(_, relation)| *relation == Relation::Predecessor);
        let (conversation, before) = match continued.and_then(|(index, _)| self.remove(index)) {
            Some(old) => (old.number, Some(old.answered())),
            None => (self.open(), None),
        };
        let bytes = before.iter().chain([&sent]).map(|sent| sent.print.bytes()).sum();
        let workspace = workspace.clone();
        self.conversations.push_front(Conversation {
            number: conversation,
            workspace,
            latest: sent,
            before,
            bytes,
        });
        self.bytes += bytes;
        while self.bytes > self.budget || self.conversations.len() > MAX_CONVERSATIONS {
            self.remove(self.conversations.len() - 1);
        }
        Place { number, conversation, pair }
    }

    pub fn push(&mut self, entry: Entry) {
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
        }
        self.entries.push_back(Arc::new(entry));
    }

    fn open(&mut self) -> u64 {
        self.conversations_seen += 1;
        self.conversations_seen
    }

    fn remove(&mut self, index: usize) -> Option<Conversation> {
        self.conversations.remove(index).inspect(|removed| self.bytes -= removed.bytes)
    }
}

impl Conversation {
    /// A refused request cached nothing, so its retry is compared with the one before it.
    fn answered(&self) -> Arc<Sent> {
        self.before.as_ref().filter(|_| self.latest.progress.was_refused()).unwrap_or(&self.latest).clone()
    }
}

#[cfg(test)]
mod tests {
    use antiphon_protocol::{CacheKeys, Request, Rules, Turn};

    use super::*;
    use crate::log::Watch;

    fn send(history: &mut History, topic: usize, turns: usize) -> u64 {
        let turn = |n| [Turn::user(format!("{topic} {n}?")), Turn::assistant(format!("{topic} {n}."))];
        let request = Request::new("m", 1, Vec::from_iter((0..turns).flat_map(turn)));
        let print =
            Fingerprint::new(&CacheKeys::new("", "m", &request, Rules::Local), "m", &request, Rules::Local);
        let progress = Arc::new(Progress::new(Watch::default()));
        let sent = |number| Some(Arc::new(Sent { number, arrived: Instant::now(), print, progress }));
        history.place(&"team".into(), sent).conversation
    }

    #[test]
    fn long_conversations_stay_within_the_budget_and_the_least_recent_goes() {
        let mut history = History::new(1 << 20);
        for topic in 0..6 {
            let first = send(&mut history, topic, 999);
            assert_eq!(send(&mut history, topic, 1000), first);
            let kept = history.conversations.iter().flat_map(|it| it.before.iter().chain([&it.latest]));
            assert!(kept.map(|sent| sent.print.bytes()).sum::<usize>() <= 1 << 20);
        }
        assert_eq!([send(&mut history, 5, 1001), send(&mut history, 0, 1001)], [6, 7]);
    }

    #[test]
    fn a_request_too_large_to_keep_displaces_nothing() {
        let mut history = History::new(100_000);
        assert_eq!(
            [(0, 1), (1, 1000), (0, 2)].map(|(topic, turns)| send(&mut history, topic, turns)),
            [1, 2, 1]
        );
    }
}
