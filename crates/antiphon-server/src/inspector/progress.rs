//! What has become of a listed request: read from its log record while it runs, and copied when it ends.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use antiphon_protocol::{CacheCreation, Extra, Usage};
use serde::Serialize;

use crate::log::{Record, Watch, clip};

/// The revision of a request that is still running, and so is always news.
pub(super) const RUNNING: u64 = u64::MAX;

pub(crate) struct Progress(Mutex<State>);

#[derive(Clone)]
enum State {
    Running(Watch),
    Ended(u64, Box<Figures>),
}

/// The facts of a request, with nothing of unbounded size.
#[derive(Clone, Default, Serialize)]
pub(super) struct Figures {
    pub model: Option<String>,
    #[serde(skip)]
    pub usage: Option<Usage>,
    user: Option<String>,
    /// None while it runs.
    outcome: Option<String>,
    error: Option<String>,
    reused: Option<u64>,
    first_token_seconds: Option<f64>,
    tokens_per_second: Option<f64>,
    seconds: f64,
    cost: Option<f64>,
}

impl Progress {
    pub(super) fn new(watch: Watch) -> Self {
        Self(Mutex::new(State::Running(watch)))
    }

    pub(super) fn close(&self, record: &Record, revisions: &AtomicU64) {
        let figures = Figures { outcome: Some(clip(record.outcome()).into()), ..Figures::of(record) };
        // Counted under the lock, so that whoever has seen the new revision finds the request ended.
        let mut state = self.state();
        *state = State::Ended(revisions.fetch_add(1, Ordering::SeqCst) + 1, Box::new(figures));
    }

    /// When it last changed.
    pub(super) fn revision(&self) -> u64 {
        match *self.state() {
            State::Running(_) => RUNNING,
            State::Ended(revision, _) => revision,
        }
    }

    /// This may end the request, if all others let go of it meanwhile, so no lock may be held.
    pub(super) fn figures(&self) -> Figures {
        let state = self.state().clone();
        match state {
            State::Running(watch) => watch.read(Figures::of).unwrap_or_default(),
            State::Ended(_, figures) => *figures,
        }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.revision() != RUNNING || self.figures().first_token_seconds.is_some()
    }

    pub(super) fn was_refused(&self) -> bool {
        matches!(&*self.state(), State::Ended(_, figures) if figures.usage.is_none())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Figures {
    fn of(record: &Record) -> Self {
        let (facts, text) = (record.facts, |text: &str| clip(text).to_owned());
        Self {
            model: facts.model.as_deref().map(text),
            usage: facts.usage.as_ref().map(billed),
            user: facts.user.as_deref().map(text),
            outcome: None,
            error: facts.error.as_ref().map(|error| text(&error.message)),
            reused: facts.reused,
            first_token_seconds: facts.first_token.map(|first| (first - record.began).as_secs_f64()),
            tokens_per_second: record.tokens_per_second(),
            seconds: (record.ended - record.began).as_secs_f64(),
            cost: record.cost,
        }
    }
}

/// Only what bears on the price, since an upstream may put anything in `usage`.
fn billed(usage: &Usage) -> Usage {
    let mut extra = Extra::default();
    if let Some(place) = usage.extra.get("inference_geo").and_then(|it| it.as_str()) {
        extra.insert("inference_geo", clip(place));
    }
    Usage {
        cache_creation: usage
            .cache_creation
            .as_ref()
            .map(|it| CacheCreation { extra: Extra::default(), ..*it }),
        service_tier: usage.service_tier.as_deref().map(|tier| clip(tier).into()),
        extra,
        ..*usage
    }
}
