//! One log line for each request, written when the last part of the work lets go of it. So there is a
//! line for a caller who hangs up too. It holds no key and no prompt, and callers' text is escaped.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use antiphon_protocol::{ApiError, StopReason, fresh_id};
use axum::http::{Method, StatusCode, Uri};
use tracing::field::display;

use crate::routes::HEALTH_PATH;

/// Text from a caller is cut to this many bytes.
const MAX_TEXT: usize = 300;

/// A handle on the line of one request.
#[derive(Clone)]
pub(crate) struct Log(Arc<Line>);

struct Line {
    id: String,
    method: Method,
    uri: Uri,
    began: Instant,
    facts: Mutex<Facts>,
}

/// What is known about a request so far.
#[derive(Default)]
pub(crate) struct Facts {
    pub status: Option<StatusCode>,
    pub model: Option<String>,
    pub user: Option<String>,
    /// Fields that were let through and have no effect.
    pub ignored: Option<String>,
    pub input: Option<u64>,
    /// Read from the cache, as `usage` has it.
    pub cached: Option<u64>,
    /// Not computed again, whether marked or not.
    pub reused: Option<u64>,
    pub output: Option<u64>,
    pub first_token: Option<Instant>,
    /// A backend took the request, so it should end in `stop` or `error`.
    pub generating: bool,
    pub stop: Option<StopReason>,
    pub error: Option<ApiError>,
}

impl Log {
    pub fn open(method: Method, uri: Uri) -> Self {
        let (id, began) = (fresh_id("req_"), Instant::now());
        Self(Arc::new(Line { id, method, uri, began, facts: Mutex::default() }))
    }

    pub fn request_id(&self) -> &str {
        &self.0.id
    }

    pub fn note(&self, update: impl FnOnce(&mut Facts)) {
        update(&mut self.0.facts.lock().unwrap_or_else(PoisonError::into_inner));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if self.uri.path() == HEALTH_PATH {
            return;
        }
        let facts = self.facts.get_mut().unwrap_or_else(PoisonError::into_inner);
        let outcome = match (&facts.error, &facts.stop, facts.status) {
            (Some(error), ..) => error.kind.as_str(),
            (None, Some(stop), _) => stop.as_str(),
            (None, None, Some(_)) if !facts.generating => "ok",
            (None, None, _) => "disconnected",
        };
        let status = facts.status.map_or_else(|| "-".into(), |status| status.as_u16().to_string());
        let seconds = |until: Instant| display(format!("{:.3}s", (until - self.began).as_secs_f64()));
        let speed =
            facts.output.filter(|tokens| *tokens > 1).zip(facts.first_token).map(|(tokens, first)| {
                display(format!("{:.1}", (tokens - 1) as f64 / first.elapsed().as_secs_f64()))
            });
        tracing::info!(
            model = facts.model.as_deref(),
            input = facts.input,
            cached = facts.cached,
            reused = facts.reused,
            output = facts.output,
            first_token = facts.first_token.map(seconds),
            tokens_per_s = speed,
            took = seconds(Instant::now()),
            user = facts.user.as_deref().map(clip),
            ignored = facts.ignored.as_deref().map(clip),
            error = facts.error.as_ref().map(|error| clip(&error.message)),
            id = %self.id,
            "{} {} {status} {outcome}",
            clip(self.method.as_str()),
            clip(self.uri.path()).escape_debug(),
        );
    }
}

/// Shortens a caller's text for the log. As a string field, it is then escaped.
pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}
