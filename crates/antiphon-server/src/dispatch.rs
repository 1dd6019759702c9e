//! The one way to answer a Messages or `count_tokens` body, whether it came over HTTP or in a batch.

use std::sync::Arc;

use antiphon_protocol::Endpoint;
use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::response::Response;

use crate::caller::Caller;
use crate::log::Log;
use crate::{Refusal, Server};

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

/// An error of an upstream that speaks this API is relayed as it came, so `Ok` need not be a 200.
pub(crate) async fn dispatch(exchange: Exchange) -> Result<Response, Refusal> {
    crate::routes::answer(exchange).await
}
