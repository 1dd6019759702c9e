//! `/v1/messages/batches`.

use std::sync::Arc;

use antiphon_protocol::{Batch, DeletedBatch, Page};
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use super::Dialect;
use super::paging::{Id, Listing};
use crate::caller::Caller;
use crate::{Refusal, Server, batches};

const PATH: &str = "/v1/messages/batches";

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route(PATH, get(list).post(create))
        .route("/v1/messages/batches/{id}", get(retrieve).delete(delete))
        .route("/v1/messages/batches/{id}/cancel", post(cancel))
        .route("/v1/messages/batches/{id}/results", get(results))
}

/// What every handler here needs.
struct Call {
    server: Arc<Server>,
    caller: Caller,
    /// Where this caller reaches batches. SDKs fetch `results_url` as it is given.
    url: String,
}

impl FromRequestParts<Arc<Server>> for Call {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, Refusal> {
        Dialect::from_request_parts(parts, server).await?;
        let caller = Caller::from_request_parts(parts, server).await?;
        // A proxy adds to the end of these lists, so the first value is the one that the caller used.
        let first = |name| Some(parts.headers.get(name)?.to_str().ok()?.split(',').next()?.trim());
        let scheme = first("x-forwarded-proto").unwrap_or("http");
        let host = first("x-forwarded-host").or_else(|| first("host"));
        let origin = host.map_or_default(|host| format!("{scheme}://{host}"));
        let prefix = first("x-forwarded-prefix").unwrap_or_default().trim_end_matches('/');
        Ok(Self { server: server.clone(), caller, url: format!("{origin}{prefix}{PATH}") })
    }
}

async fn create(call: Call, headers: HeaderMap, body: Body) -> Result<Json<Batch>, Refusal> {
    Ok(Json(batches::create(&call.server, &call.caller, &headers, body).await?.wire(&call.url)))
}

async fn list(call: Call, listing: Listing) -> Result<Json<Page<Batch>>, Refusal> {
    let (stored, has_more) =
        batches::list(&call.server, &call.caller, listing.window_of(batches::ID_PREFIX)?).await?;
    let data = stored.iter().map(|batch| batch.wire(&call.url)).collect();
    Ok(Json(Page::new(data, has_more, |batch: &Batch| &batch.id)))
}

async fn retrieve(call: Call, Id(id): Id) -> Result<Json<Batch>, Refusal> {
    Ok(Json(batches::retrieve(&call.server, &call.caller, &id).await?.wire(&call.url)))
}

async fn cancel(call: Call, Id(id): Id) -> Result<Json<Batch>, Refusal> {
    Ok(Json(batches::cancel(&call.server, &call.caller, &id).await?.wire(&call.url)))
}

async fn delete(call: Call, Id(id): Id) -> Result<Json<DeletedBatch>, Refusal> {
    batches::delete(&call.server, &call.caller, &id).await?;
    Ok(Json(DeletedBatch::new(&id)))
}

async fn results(call: Call, Id(id): Id) -> Result<Response, Refusal> {
    let lines = batches::results(call.server, &call.caller, &id).await?;
    Ok(([(header::CONTENT_TYPE, "application/x-jsonl")], Body::from_stream(lines)).into_response())
}
