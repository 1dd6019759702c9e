//! `POST /v1/messages` and `count_tokens`. A plain reply is the streamed one, folded.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{Accumulator, ApiError, Context, Endpoint, Event, StreamError, TokenCount};
use axum::body::Body;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::{BoxError, Json};
use futures_util::{Stream, StreamExt, stream};

use super::Dialect;
use crate::generation::{Cut, Generation, cut};
use crate::intake::Intake;
use crate::{Refusal, Server, body};

/// The longest silence in a stream.
const PING_INTERVAL: Duration = Duration::from_secs(3);

pub(super) async fn create(State(server): State<Arc<Server>>, request: Request) -> Result<Response, Refusal> {
    let intake = read(server.clone(), request, Endpoint::Messages).await?;
    let log = intake.log.clone();
    let accepted = intake.accept().await?;
    let streamed = accepted.streamed;
    let events = Generation::start(server, log, accepted)?.events(streamed).await?;
    Ok(if streamed { stream(events) } else { fold(events).await? })
}

pub(super) async fn count_tokens(
    State(server): State<Arc<Server>>,
    request: Request,
) -> Result<Json<TokenCount>, Refusal> {
    let input_tokens = read(server, request, Endpoint::CountTokens).await?.count().await?;
    Ok(Json(TokenCount { input_tokens, ..TokenCount::default() }))
}

async fn read(server: Arc<Server>, request: Request, endpoint: Endpoint) -> Result<Intake, Refusal> {
    let (mut parts, body) = request.into_parts();
    let Dialect { version, betas } = Dialect::from_request_parts(&mut parts, &()).await?;
    let (Some(log), Some(workspace)) = (parts.extensions.remove(), parts.extensions.remove()) else {
        return Err(ApiError::internal("The request did not pass the server's guard").into());
    };
    let body = body::read(&parts.headers, body).await?;
    Ok(Intake { server, log, workspace, context: Context { endpoint, version, betas }, body })
}

fn stream(events: impl Stream<Item = Result<Event, Cut>> + Send + 'static) -> Response {
    let frames = events.map(|event| {
        let event = event?;
        // Serialising into the frame is slower: it is searched for line breaks at every small write.
        Ok::<_, BoxError>(sse::Event::default().event(event.tag()).data(serde_json::to_string(&event)?))
    });
    let ping = sse::Event::default().event("ping").data(r#"{"type":"ping"}"#);
    let sse = Sse::new(frames).keep_alive(KeepAlive::new().interval(PING_INTERVAL).event(ping));
    // nginx would otherwise hold events back.
    ([("x-accel-buffering", "no")], sse).into_response()
}

async fn fold(events: impl Stream<Item = Result<Event, Cut>>) -> Result<Response, ApiError> {
    let fault = |error| match error {
        StreamError::Api(error) => error,
        other => ApiError::internal(format!("The model's reply was malformed: {other}")),
    };
    let (mut events, mut message) = (pin!(events), Accumulator::new());
    while let Some(event) = events.next().await {
        let Ok(event) = event else {
            let broken = stream::iter([Ok(r#"{"type":"message","#)]).chain(stream::once(cut()));
            return Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(broken)).into_response());
        };
        message.push(&event).map_err(fault)?;
    }
    Ok(Json(message.finish().map_err(fault)?).into_response())
}
