//! The one record of a request. Whoever learns a fact notes it, and when the last part of the work lets
//! go, the log line, the metrics, the usage table and the rate limits all read it. So a caller who hangs
//! up is accounted for too. The line holds no key and no prompt, and callers' text is escaped.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use antiphon_protocol::{ApiError, StopReason, Usage, fresh_id};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use tracing::field::display;

use crate::caller::Caller;
use crate::inspector::Progress;
use crate::limits::Reservation;
use crate::{Refusal, Server, routes};

/// Text from a caller is cut to this many bytes.
const MAX_TEXT: usize = 300;

/// A handle on the record of one request. Handlers extract it.
#[derive(Clone)]
pub(crate) struct Log(Arc<Open>);

/// A view of a running request that does not keep it open.
#[derive(Clone, Default)]
pub(crate) struct Watch(Weak<Open>);

struct Open {
    server: Arc<Server>,
    id: String,
    method: Method,
    uri: Uri,
    began: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    facts: Facts,
    admitted: bool,
    /// Whether the request counts in the depth of the queue.
    queued: bool,
    reservation: Option<Reservation>,
    /// While this is held, batches make way.
    precedence: Option<Arc<()>>,
}

/// What is known about a request so far.
#[derive(Default)]
pub(crate) struct Facts {
    pub caller: Option<Caller>,
    /// An item of a batch, which leaves half of each rate limit to requests that somebody waits for.
    pub background: bool,
    pub status: Option<StatusCode>,
    /// The id of the model that answers.
    pub model: Option<String>,
    /// The source that was asked last, unless the model's id says it all, and its own id for the request.
    pub upstream: Option<String>,
    pub upstream_id: Option<String>,
    pub user: Option<String>,
    /// Fields that were let through and have no effect.
    pub ignored: Option<String>,
    /// The size of the prompt, for a request that never gets a `usage`.
    pub input: Option<u64>,
    /// What the request has spent. Note it as soon as the input is known, and keep `output_tokens`
    /// current, if only by estimate: it is what a caller who hangs up is charged.
    pub usage: Option<Usage>,
    /// Stands in for `usage` if a request that was handed to a model ends with neither that nor an error.
    pub presumed: Option<Usage>,
    /// Not computed again, whether marked or not.
    pub reused: Option<u64>,
    pub first_token: Option<Instant>,
    /// A backend took the request, so it should end in `stop` or `error`.
    pub generating: bool,
    pub stop: Option<StopReason>,
    pub error: Option<ApiError>,
    /// Its place in the inspector.
    pub inspected: Option<Arc<Progress>>,
}

/// A request that has ended, or one that is watched, as if it ended now.
pub(crate) struct Record<'a> {
    pub id: &'a str,
    pub method: &'a Method,
    pub path: &'a str,
    pub began: Instant,
    pub ended: Instant,
    pub facts: &'a Facts,
    /// In US dollars, if the model has a price.
    pub cost: Option<f64>,
}

impl Log {
    pub fn open(server: Arc<Server>, method: Method, uri: Uri) -> Self {
        let (id, began) = (fresh_id("req_"), Instant::now());
        server.metrics.in_flight.inc();
        Self(Arc::new(Open { server, id, method, uri, began, state: Mutex::default() }))
    }

    pub fn request_id(&self) -> &str {
        &self.0.id
    }

    pub fn watch(&self) -> Watch {
        Watch(Arc::downgrade(&self.0))
    }

    pub fn note(&self, update: impl FnOnce(&mut Facts)) {
        self.change(|state| update(&mut state.facts));
    }

    /// The one call between validation and the backend or relay: 403 unless the caller may use the
    /// model, and 429 unless its limits have room. `input_tokens` estimates the part of the prompt that is
    /// not read from the cache; the `usage` that is noted later corrects it. A request is charged once,
    /// so a second call, for a fallback, only checks the model.
    pub async fn admit(
        &self,
        caller: &Caller,
        model: &str,
        aliases: &[String],
        input_tokens: u64,
    ) -> Result<(), Refusal> {
        caller.require_model(model, aliases)?;
        let (is_charged, background) = self.change(|state| {
            state.facts.caller.get_or_insert_with(|| caller.clone());
            (state.admitted, state.facts.background)
        });
        let limiter = &self.0.server.limiter;
        if !is_charged && let Some(reservation) = limiter.reserve(caller, input_tokens, background).await {
            let verdict = reservation.verdict();
            self.change(|state| state.reservation = Some(reservation));
            verdict?;
        }
        let precedence = (!background).then(|| self.0.server.batches.make_way());
        self.change(|state| (state.admitted, state.precedence) = (true, precedence));
        Ok(())
    }

    /// Adds the `anthropic-ratelimit-*` headers, if the request met a limit.
    pub fn announce_limits(&self, headers: &mut HeaderMap) {
        self.change(|state| state.reservation.iter().for_each(|it| it.announce(headers)));
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let server = &self.0.server;
        let mut state = self.0.state();
        let outcome = change(&mut state);
        let State { facts, admitted, queued, reservation, .. } = &mut *state;
        if let (Some(reservation), Some(usage)) = (reservation, &facts.usage) {
            reservation.follow(&server.limiter, usage);
        }
        let waits = *admitted && facts.reused.is_none() && facts.first_token.is_none();
        if std::mem::replace(queued, waits) != waits {
            server.metrics.queued.inc_by(if waits { 1 } else { -1 });
        }
        outcome
    }
}

impl<S: Sync> FromRequestParts<S> for Log {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        routes::guarded(parts)
    }
}

impl Watch {
    pub fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> Option<T> {
        self.0.upgrade().map(|open| read(&open.record(&open.state().facts)))
    }
}

impl Open {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record<'a>(&'a self, facts: &'a Facts) -> Record<'a> {
        let Self { server, id, method, uri, began, .. } = self;
        let cost = facts.model.as_deref().zip(facts.usage.as_ref());
        let cost = cost.and_then(|(model, usage)| server.prices.total(model, usage));
        Record { id, method, path: uri.path(), began: *began, ended: Instant::now(), facts, cost }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let (server, mut state) = (&self.server, self.state());
        let State { facts, queued, reservation, .. } = &mut *state;
        server.metrics.in_flight.dec();
        server.metrics.queued.dec_by(i64::from(*queued));
        // Before usage is presumed, which the inspector would take for a cache miss.
        if facts.inspected.is_some() {
            server.inspector.close(&self.record(facts));
        }
        if facts.usage.is_none() && facts.error.is_none() {
            facts.usage = facts.presumed.take();
        }
        // A request that was refused further on has spent no tokens.
        let nothing = facts.error.is_some().then(Usage::default);
        if let (Some(reservation), Some(usage)) = (reservation, facts.usage.as_ref().or(nothing.as_ref())) {
            reservation.settle(&server.limiter, usage);
        }
        if routes::is_polled(self.uri.path()) && facts.error.is_none() {
            return;
        }
        let record = self.record(facts);
        record.write_line();
        server.metrics.count(&record, |model| server.knows(model));
        server.usage.add(&record, &server.prices);
    }
}

impl Record<'_> {
    /// The type of the error, the stop reason, `ok` or `disconnected`.
    pub fn outcome(&self) -> &str {
        match (&self.facts.error, &self.facts.stop, self.facts.status) {
            (Some(error), ..) => error.kind.as_str(),
            (None, Some(stop), _) => stop.as_str(),
            (None, None, Some(_)) if !self.facts.generating => "ok",
            (None, None, _) => "disconnected",
        }
    }

    /// The speed of the reply after its first token.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let tokens = self.facts.usage.as_ref()?.output_tokens.checked_sub(1).filter(|tokens| *tokens > 0)?;
        Some(tokens as f64 / (self.ended - self.facts.first_token?).as_secs_f64())
    }

    fn write_line(&self) {
        let (facts, usage) = (self.facts, self.facts.usage.as_ref());
        let seconds = |until: Instant| display(format!("{:.3}s", (until - self.began).as_secs_f64()));
        tracing::info!(
            model = facts.model.as_deref().map(clip),
            input = usage.map(Usage::prompt_tokens).or(facts.input),
            cached = usage.map(Usage::cache_read),
            reused = facts.reused,
            output = usage.map(|usage| usage.output_tokens),
            first_token = facts.first_token.map(seconds),
            tokens_per_s = self.tokens_per_second().map(|speed| display(format!("{speed:.1}"))),
            took = seconds(self.ended),
            key = facts.caller.as_ref().map(|caller| display(caller.id())),
            user = facts.user.as_deref().map(clip),
            ignored = facts.ignored.as_deref().map(clip),
            error = facts.error.as_ref().map(|error| clip(&error.message)),
            upstream = facts.upstream.as_deref(),
            upstream_id = facts.upstream_id.as_deref().map(clip),
            id = %self.id,
            "{} {} {} {}",
            clip(self.method.as_str()),
            clip(self.path).escape_debug(),
            facts.status.as_ref().map_or("-", StatusCode::as_str),
            clip(self.outcome()).escape_debug(),
        );
    }
}

/// Shortens a caller's text for the log. As a string field, it is then escaped.
pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}
