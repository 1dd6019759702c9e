//! What answers a request once it is valid.
//!
//! A backend knows nothing of HTTP, events or cache accounting. It sizes a prompt, and then yields the
//! reply in pieces.

#[cfg(feature = "local")]
pub(crate) mod local;
pub(crate) mod openai;
pub(crate) mod script;

use std::sync::Arc;

use antiphon_protocol::{ApiError, Piece, Position, Request, Stop};
use axum::Router;
use axum::http::StatusCode;
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use futures_util::stream::BoxStream;

use crate::{Model, Refusal};

/// The `error_code` of a failure that is the upstream's own, whatever the request.
pub(crate) const UPSTREAM_DOWN: &str = "upstream_unavailable";

/// What a backend may have to ask another machine for. Dropping it cancels the work.
pub type Pending<T> = BoxFuture<'static, Result<T, Refusal>>;

/// A [`Pending`] whose outcome is known already.
pub fn ready<T: Send + 'static>(outcome: Result<T, Refusal>) -> Pending<T> {
    future::ready(outcome).boxed()
}

/// Serves one or more models.
pub trait Backend: Send + Sync + 'static {
    /// The models on offer. The first is the default: it answers to the server's aliases, and to any
    /// `claude-*` id that no other claims.
    fn models(&self) -> Vec<Model>;

    /// Renders a valid request for one of the models, or refuses what that model cannot honour.
    ///
    /// This may block, but never waits for generation. It also serves `count_tokens`, whose requests have
    /// no `max_tokens`. The server itself refuses a prompt that exceeds the model's window.
    fn prepare(&self, request: &Request, model: &Model) -> Result<Box<dyn Prompt>, ApiError>;

    /// Whether `prepare` only copies the request, so that a small one is not worth another thread.
    fn prepares_quickly(&self) -> bool {
        false
    }

    /// Whether the backend can take requests now. It resolves within a few seconds.
    fn probe(&self) -> Pending<()> {
        ready(Ok(()))
    }

    /// Whether only a restart of the process would mend it. `/health` then fails.
    fn has_crashed(&self) -> bool {
        false
    }

    /// Adds routes or layers of the backend's own. They sit behind the server's guards. It is called
    /// only for a backend that has the server to itself.
    fn extend(&self, api: Router) -> Router {
        api
    }

    /// Saves what should outlive the process. Called once, after the last reply, and may block.
    fn shutdown(&self) {}
}

/// A rendered request.
pub trait Prompt: Send {
    /// The size of the whole prompt.
    fn tokens(&self) -> u64;

    /// The size of the prefix that ends with a tool or block of the request.
    fn tokens_through(&self, position: Position) -> u64;

    /// Whether those sizes are guesses. The backend then refuses a prompt that is too long by itself, and
    /// corrects the guess with [`Step::Measured`].
    fn is_estimate(&self) -> bool {
        false
    }

    /// The best size of the whole prompt that the backend can find out, for `count_tokens`.
    fn count(self: Box<Self>) -> Pending<u64> {
        ready(Ok(self.tokens()))
    }

    /// Hands the work over, and resolves once it has been taken. When the queue is full it fails with
    /// `ApiError::overloaded(..).into()`, which is a 529 with `retry-after`.
    ///
    /// With `max_tokens: 0` the prompt is computed, and the reply stops at once with `max_tokens`.
    fn start(self: Box<Self>, job: Job) -> Pending<Steps>;
}

/// What a backend needs to know beyond the request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    /// Nothing that is computed for one workspace may be reused for another.
    pub workspace: Arc<str>,
    /// The sizes of the prefixes that the request marked for caching, shortest first.
    pub marked: Vec<u64>,
    /// The size of the prefix that the API's caching rules count as cached already.
    pub cached: u64,
    /// Nobody is waiting for the reply, so other work goes first.
    pub background: bool,
}

/// A reply as it is made: `Started`, any number of pieces, then `Finished`; or an error at any point.
///
/// Dropping the stream must cancel the work. It is polled only as fast as the caller reads.
pub type Steps = BoxStream<'static, Result<Step, ApiError>>;

/// One item of [`Steps`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// The request has left the queue.
    Started {
        /// How many tokens of the prompt are not computed again. `usage` never claims to have read more.
        reused: u64,
    },
    /// An upstream has counted the prompt. This may stand in for `Started`, and come again later.
    Measured {
        /// The size of the whole prompt.
        prompt_tokens: u64,
        /// How much of it the upstream had in its cache.
        cached: u64,
    },
    /// More of the reply.
    Piece(Piece),
    /// The reply is complete.
    Finished {
        /// Why it ended.
        stop: Stop,
        /// Its size, with its thinking.
        output_tokens: u64,
    },
    /// Breaks the connection, as a failing network would. This is for testing clients.
    Cut,
}

impl Refusal {
    /// Whether another replica or model might answer the same request.
    pub(crate) fn is_worth_another_try(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS || self.status.is_server_error()
    }

    /// Whether the upstream would have failed any request: it cannot be reached, hung up, refuses our key
    /// or has lost the model.
    pub(crate) fn is_outage(&self) -> bool {
        self.error.error_code() == Some(UPSTREAM_DOWN)
    }
}
