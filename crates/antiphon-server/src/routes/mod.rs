//! The routes, and the layers that a request passes on its way to them: log, guard, decompression.

mod batches;
mod files;
mod messages;
mod models;
mod paging;

use std::sync::Arc;

use antiphon_protocol::ApiError;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tower_http::decompression::RequestDecompressionLayer;

use crate::dialect::Dialect;
use crate::listen::Crowded;
use crate::log::Log;
use crate::{Refusal, Server, inspector, metrics};

const HEALTH_PATH: &str = "/health";
const METRICS_PATH: &str = "/metrics";

/// Whether programs ask for this path all day, so that only its failures are worth recording.
pub(crate) fn is_polled(path: &str) -> bool {
    [HEALTH_PATH, METRICS_PATH].contains(&path) || path.starts_with(inspector::routes::PATH)
}

pub(crate) fn router(server: Arc<Server>) -> Router {
    let api = Router::new()
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route(METRICS_PATH, get(metrics::show))
        .merge(inspector::routes::data())
        .with_state(server.clone());
    let api = server.catalog.extend(api);
    // Merged after that, since a script keeps in memory whatever is posted to the routes that it is given.
    let api = api.merge(batches::routes().merge(files::routes()).with_state(server.clone()));
    api.fallback(async || Refusal::from(ApiError::not_found("Not found")))
        .layer(RequestDecompressionLayer::new().pass_through_unaccepted(true))
        .layer(from_fn_with_state(server.clone(), guard))
        // Added after the guard, so that a load balancer needs no key.
        .route(HEALTH_PATH, get(health).with_state(server.clone()))
        .merge(inspector::routes::page(&server))
        .method_not_allowed_fallback(async |method: Method| {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("Method {method} is not allowed here"))
        })
        .layer(from_fn_with_state(server, observe))
}

/// An upstream that is down is no reason to restart this server, so it does not count.
async fn health(State(server): State<Arc<Server>>) -> Result<Json<Value>, Refusal> {
    if server.catalog.has_crashed() {
        return Err(ApiError::internal("A model has crashed. Restart the server.").into());
    }
    Ok(Json(json!({"status": "ok"})))
}

/// Gives a request its id and its record, a refusal its envelope, and any answer its rate-limit headers.
async fn observe(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    let log = Log::open(server, request.method().clone(), request.uri().clone());
    request.extensions_mut().insert(log.clone());
    conclude(next.run(request).await, &log)
}

/// Completes a response with what only the record of its request knows.
pub(crate) fn conclude(mut response: Response, log: &Log) -> Response {
    if let Some(refusal) = response.extensions_mut().remove::<Refusal>() {
        log.note(|facts| facts.error = Some(refusal.error.clone()));
        response = refusal.complete(response, log.request_id());
    }
    log.note(|facts| facts.status = Some(response.status()));
    log.announce_limits(response.headers_mut());
    if let Ok(id) = HeaderValue::from_str(log.request_id()) {
        // A relayed answer keeps the id that its body and its upstream know it by.
        let is_relayed = response.headers().contains_key("request-id");
        response.headers_mut().insert(if is_relayed { "antiphon-request-id" } else { "request-id" }, id);
    }
    response
}

/// Refuses what the headers alone condemn, before any of the body is read.
async fn guard(
    State(server): State<Arc<Server>>,
    log: Log,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    if let Some(&crowded) = request.extensions().get::<Crowded>() {
        return Err(ApiError::from(crowded).into());
    }
    let caller = server.access.identify(request.headers()).await?;
    log.note(|facts| facts.caller = Some(caller.clone()));
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// What the layers have attached to a request.
pub(crate) fn guarded<T: Clone + Send + Sync + 'static>(parts: &Parts) -> Result<T, Refusal> {
    let missing = || ApiError::internal("The request did not pass the server's guard").into();
    parts.extensions.get().cloned().ok_or_else(missing)
}
