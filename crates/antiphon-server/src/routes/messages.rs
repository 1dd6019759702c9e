//! `POST /v1/messages` and `count_tokens`.

use std::sync::Arc;

use antiphon_protocol::Endpoint;
use axum::extract::{Request, State};
use axum::response::Response;

use super::guarded;
use crate::dispatch::dispatch;
use crate::exchange::Exchange;
use crate::{Refusal, Server, body};

pub(super) async fn create(State(server): State<Arc<Server>>, request: Request) -> Result<Response, Refusal> {
    dispatch(read(server, request, Endpoint::Messages).await?).await
}

pub(super) async fn count_tokens(
    State(server): State<Arc<Server>>,
    request: Request,
) -> Result<Response, Refusal> {
    dispatch(read(server, request, Endpoint::CountTokens).await?).await
}

async fn read(server: Arc<Server>, request: Request, endpoint: Endpoint) -> Result<Exchange, Refusal> {
    let (parts, body) = request.into_parts();
    Ok(Exchange {
        server,
        caller: guarded(&parts)?,
        log: guarded(&parts)?,
        endpoint,
        body: body::read(&parts.headers, body).await?,
        query: parts.uri.query().map(str::to_owned),
        headers: parts.headers,
        background: false,
    })
}
