//! The inspector: a page that shows recent requests by conversation, and why they missed the cache.
//!
//! A request is fingerprinted and compared with the one before it when it arrives. What became of it is
//! read from its log record. Misses are worked out from the two only when the page asks.

mod history;
mod progress;
mod report;
pub(crate) mod routes;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use antiphon_protocol::{Block, CacheKeys, Fingerprint, Request, Role, Rules, fresh_id};
use serde::Deserialize;

use self::history::{Earlier, Entry, History, Sent};
pub(crate) use self::progress::Progress;
use crate::caller::Caller;
use crate::exchange::Exchange;
use crate::log::{Log, Record, clip};

/// A larger body is relayed and listed, but not parsed.
const MAX_RELAYED_BYTES: usize = 8 << 20;

/// What the inspector keeps of each request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Inspection {
    /// Nothing, and there is no page.
    Off,
    /// Figures and hashes, which say where a prompt changed but not how.
    #[default]
    Hashes,
    /// The prompt too, so that the page can quote a change and a conversation's first words.
    Text,
}

impl Inspection {
    /// The memory for the fingerprints of conversations.
    fn budget(self) -> usize {
        if self == Self::Text { 64 << 20 } else { 8 << 20 }
    }
}

pub(crate) struct Inspector {
    keeps: Inspection,
    /// Tells a page that the server was restarted.
    run: String,
    /// Counts the requests that have ended, so that a page can ask for what is new.
    revision: AtomicU64,
    history: Mutex<History>,
}

/// Lists a request that a backend will answer. `keys` are those made for the ledger.
pub(crate) fn parsed(exchange: &Exchange, keys: &CacheKeys, model: &str, request: &Request, rules: Rules) {
    let Exchange { server, log, caller, .. } = exchange;
    let inspector = &server.inspector;
    if let Some(progress) = inspector.follow(log) {
        let print = inspector.fingerprint(keys, model, request, rules);
        inspector.add(log, caller, progress, Some((request, print)));
    }
}

/// Lists a request that is relayed. This parses the body, so it takes time in proportion to it.
pub(crate) fn relayed(exchange: &Exchange, body: &[u8]) {
    let Exchange { server, log, caller, .. } = exchange;
    let inspector = &server.inspector;
    let Some(progress) = inspector.follow(log) else { return };
    let request = (body.len() <= MAX_RELAYED_BYTES).then(|| serde_json::from_slice::<Request>(body).ok());
    let prompt = request.as_ref().and_then(Option::as_ref).map(|request| {
        let table = server.prices.table();
        let id = table.get(&request.model).map_or(&request.model, |model| &model.id);
        let rules = Rules::hosted(table, id);
        (request, inspector.fingerprint(&CacheKeys::new("", id, request, rules), id, request, rules))
    });
    inspector.add(log, caller, progress, prompt);
}

impl Inspector {
    pub fn new(keeps: Inspection) -> Self {
        let history = Mutex::new(History::new(keeps.budget()));
        Self { keeps, run: fresh_id("run_"), revision: AtomicU64::new(0), history }
    }

    /// Takes the final figures of a request, if it is listed.
    pub fn close(&self, record: &Record) {
        if let Some(progress) = &record.facts.inspected {
            progress.close(record, &self.revision);
        }
    }

    /// A request is listed once, however many upstreams it tries. A batch would crowd out all others.
    fn follow(&self, log: &Log) -> Option<Arc<Progress>> {
        let mut progress = None;
        log.note(|facts| {
            if self.keeps != Inspection::Off && facts.inspected.is_none() && !facts.background {
                progress = Some(facts.inspected.insert(Arc::new(Progress::new(log.watch()))).clone());
            }
        });
        progress
    }

    fn fingerprint(&self, keys: &CacheKeys, model: &str, request: &Request, rules: Rules) -> Fingerprint {
        let print = Fingerprint::new(keys, model, request, rules);
        if self.keeps == Inspection::Text { print.with_text(model, request, rules) } else { print }
    }

    fn add(
        &self,
        log: &Log,
        caller: &Caller,
        progress: Arc<Progress>,
        prompt: Option<(&Request, Fingerprint)>,
    ) {
        let ((request, print), arrived) = (prompt.unzip(), Instant::now());
        let sent =
            |number| Some(Arc::new(Sent { number, arrived, print: print?, progress: progress.clone() }));
        let place = self.history().place(caller.workspace(), sent);
        // This can take as long as the prompts are, so it holds no lock.
        let earlier = place.pair.map(|(sent, earlier, relation)| Earlier {
            number: earlier.number,
            relation,
            comparison: sent.print.compare(&earlier.print, relation),
            age: arrived.saturating_duration_since(earlier.arrived),
            answered: earlier.progress.has_begun(),
            progress: earlier.progress.clone(),
        });
        self.history().push(Entry {
            number: place.number,
            conversation: place.conversation,
            id: log.request_id().into(),
            at: SystemTime::now(),
            caller: caller.clone(),
            title: request.filter(|_| self.keeps == Inspection::Text).and_then(title),
            messages: request.map(|request| request.messages.len()),
            tools: request.map(|request| request.tools().len()),
            progress,
            earlier,
        });
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The last text of the first user turn: agents put their own reminders before the user's words.
fn title(request: &Request) -> Option<String> {
    let turn = request.messages.iter().find(|turn| turn.role == Role::User)?;
    Some(clip(turn.content.iter().rev().find_map(Block::as_text)?.trim_start()).into())
}
