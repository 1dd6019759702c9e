//! Turns an upstream's answer into the caller's response, or into a failure that another may mend.

use std::error::Error;
use std::sync::Arc;

use antiphon_client::RawResponse;
use antiphon_protocol::{ApiError, ErrorKind, Event};
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::headers::{self, Account};
use super::tap::{Tap, Whole};
use crate::backend::UPSTREAM_DOWN;
use crate::exchange::Exchange;
use crate::fleet::{Blame, Failure};
use crate::generation::shutting_down;
use crate::log::Log;
use crate::{Refusal, Server};

/// A server tool's result, such as a PDF that was fetched, comes in one event.
const MAX_EVENT_MB: usize = 64;

/// Resolves once a stream has begun, or a plain reply is whole.
pub(super) async fn relay(
    exchange: &Exchange,
    answer: RawResponse,
    account: Account,
) -> Result<Response, Failure> {
    let Exchange { server, log, .. } = exchange;
    let (status, headers) = (answer.status, headers::for_caller(&answer.headers, account));
    log.note(|facts| facts.upstream_id = headers::request_id(&headers));
    let (response, error) = if status == StatusCode::OK && is_event_stream(&headers) {
        log.note(|facts| facts.generating = true);
        let (server, log) = (server.clone(), log.clone());
        let (body, error) = Flow { server, log, upstream: answer.body, tap: Tap::default() }.begin().await?;
        (response(status, headers, body), error.map(Refusal::from))
    } else {
        let (response, bytes) = whole(answer, account).await?;
        let Whole { usage, stop_reason, error } = serde_json::from_slice(&bytes).unwrap_or_default();
        log.note(|facts| {
            facts.reused = usage.as_ref().map(|usage| usage.cache_read());
            (facts.usage, facts.stop) = (usage, stop_reason);
        });
        let refusal = (!status.is_success()).then(|| Refusal::new(status, "The upstream gave no reason"));
        (response, refusal.map(|bare| Refusal { error: error.unwrap_or(bare.error), ..bare }))
    };
    match error {
        None => Ok(response),
        Some(refusal) => Err(Failure {
            blame: blame(refusal.status, account),
            refusal: refusal.into(),
            relayed: Some(response.into()),
        }),
    }
}

/// The response for an answer that is read to its end, and its body.
pub(super) async fn whole(mut answer: RawResponse, account: Account) -> Result<(Response, Bytes), ApiError> {
    // The caller's SDK would follow it, and take the key of this server along.
    if answer.status.is_redirection() && answer.status != StatusCode::NOT_MODIFIED {
        return Err(down("The upstream answered with a redirect, which is not followed. Change its URL."));
    }
    let bytes = Bytes::from(answer.body.bytes().await.map_err(outage)?);
    Ok((response(answer.status, headers::for_caller(&answer.headers, account), bytes.clone().into()), bytes))
}

fn response(status: StatusCode, headers: HeaderMap, body: Body) -> Response {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    let media_type =
        headers.get(header::CONTENT_TYPE).and_then(|it| it.as_bytes().split(|byte| *byte == b';').next());
    media_type.is_some_and(|it| it.trim_ascii().eq_ignore_ascii_case(b"text/event-stream"))
}

fn blame(status: StatusCode, account: Account) -> Blame {
    match status.as_u16() {
        502 | 503 => Blame::Outage,
        408 | 429 | 500.. => Blame::Replica,
        // Another account of ours may have the credit, or the model.
        401..=404 if account == Account::Ours => Blame::Replica,
        _ => Blame::Request,
    }
}

pub(super) fn outage(error: antiphon_client::Error) -> ApiError {
    let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    let fault = down(&format!("The upstream failed: {error}{}", root.map_or_default(|it| format!(": {it}"))));
    let is_timeout = error.kind() == antiphon_client::ErrorKind::Timeout;
    ApiError { kind: if is_timeout { ErrorKind::Timeout } else { ErrorKind::Api }, ..fault }
}

fn down(message: &str) -> ApiError {
    ApiError::internal(message).with_code(UPSTREAM_DOWN)
}

/// A stream on its way through. It is read only as fast as the caller reads, and dropping it closes the
/// upstream's connection.
struct Flow {
    server: Arc<Server>,
    log: Log,
    upstream: antiphon_client::Body,
    tap: Tap,
}

impl Flow {
    /// Waits for the first event. Returns the whole stream, and the error if that is all there is.
    async fn begin(mut self) -> Result<(Body, Option<ApiError>), ApiError> {
        let mut opening = Vec::new();
        while !self.tap.has_begun {
            opening.extend_from_slice(&self.next().await?.unwrap_or_default());
            check_size(opening.len())?;
        }
        if let Some(error) = self.tap.error.clone().filter(|_| !self.tap.has_output) {
            return Ok((opening.into(), Some(error)));
        }
        let rest = stream::unfold(Some(self), |flow: Option<Self>| async move {
            let mut flow = flow?;
            match flow.next().await {
                Ok(events) => Some((events?, Some(flow))),
                Err(error) => Some((flow.fail(error), None)),
            }
        });
        Ok((Body::from_stream(stream::iter([Bytes::from(opening)]).chain(rest).map(Ok::<Bytes, !>)), None))
    }

    /// The next events, or `None` at the end of a stream that has ended as it should.
    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            let chunk = match self.server.interrupt.run_until_cancelled(self.upstream.chunk()).await {
                Some(Ok(Some(chunk))) => chunk,
                _ if self.tap.has_ended => return Ok(None),
                Some(Ok(None)) => return Err(down("The upstream's stream ended before `message_stop`")),
                Some(Err(error)) => return Err(outage(error)),
                None => return Err(shutting_down()),
            };
            let events = self.tap.feed(&chunk);
            check_size(self.tap.held_bytes())?;
            if !events.is_empty() {
                self.log.note(|facts| self.tap.report(facts));
                return Ok(Some(events));
            }
        }
    }

    fn fail(self, error: ApiError) -> Bytes {
        self.log.note(|facts| facts.error = Some(error.clone()));
        format!("event: error\ndata: {}\n\n", json!(Event::error(error))).into()
    }
}

fn check_size(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_EVENT_MB << 20 {
        return Err(ApiError::internal(format!("The upstream sent an event of more than {MAX_EVENT_MB} MB")));
    }
    Ok(())
}
