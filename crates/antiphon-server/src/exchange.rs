//! A Messages or `count_tokens` request on its way to whatever answers it.

use std::sync::Arc;

use antiphon_protocol::{ApiError, Endpoint};
use axum::body::Bytes;
use axum::http::HeaderMap;

use crate::Server;
use crate::caller::Caller;
use crate::catalog::Choice;
use crate::fleet::{Blame, Failure};
use crate::log::Log;

/// Up to this size, a pass over a body holds its worker for a few milliseconds at most. Each further thread
/// that parses bodies keeps megabytes of freed memory.
const SMALL_BODY: usize = 512 << 10;

/// A body, and everything around it that bears on the answer.
pub(crate) struct Exchange {
    pub server: Arc<Server>,
    pub caller: Caller,
    pub log: Log,
    pub endpoint: Endpoint,
    /// The version and the betas are read from these, and a relay passes them on.
    pub headers: HeaderMap,
    /// The query of the URL, which only a relay has a use for.
    pub query: Option<String>,
    pub body: Bytes,
    /// Nobody waits for the answer, so it gives way to other work.
    pub background: bool,
}

impl Exchange {
    /// Takes the request from the caller's rate limits.
    pub async fn admit(&self, choice: &Choice<'_>, input_tokens: u64) -> Result<(), Failure> {
        let admitted = self.log.admit(&self.caller, &choice.id, &choice.aliases, input_tokens).await;
        admitted.map_err(|refusal| Failure { blame: Blame::Caller, ..refusal.into() })
    }

    /// Runs work that takes time in proportion to the body, and no more.
    pub async fn pass<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        if self.body.len() <= SMALL_BODY { work(self) } else { self.off_the_workers(work).await }
    }

    pub async fn off_the_workers<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let exchange = Arc::clone(self);
        // The panic's own message may quote the prompt.
        let failed = |_| ApiError::internal("The server failed while it prepared this request");
        tokio::task::spawn_blocking(move || work(&exchange)).await.map_err(failed)?
    }
}
