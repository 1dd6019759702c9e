//! Gets one item its answer, waiting out whatever will pass.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use antiphon_protocol::{ApiError, Endpoint, ErrorEnvelope, ErrorKind};
use axum::body::{Bytes, to_bytes};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::table::{Item, Settled, Stored, Verdict};
use crate::backend::UPSTREAM_DOWN;
use crate::caller::Caller;
use crate::dispatch::dispatch;
use crate::exchange::Exchange;
use crate::log::{Log, clip};
use crate::{Refusal, Server, body, routes};

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A 500 or a timeout may be the item's own doing, and each try may be billed, so neither is waited out for
/// ever. The waits between these take about four minutes.
const TRIES_AFTER_A_FAULT: u32 = 10;

/// The fields of an item that a batch looks at. All else is the validator's business.
#[derive(Default, Deserialize)]
pub(super) struct Params<'a> {
    #[serde(borrow)]
    model: Option<&'a RawValue>,
    tools: Option<&'a RawValue>,
    system: Option<&'a RawValue>,
    messages: Option<&'a RawValue>,
    max_tokens: Option<&'a RawValue>,
    stream: Option<&'a RawValue>,
    speed: Option<&'a RawValue>,
    thread: Option<&'a RawValue>,
}

impl<'a> Params<'a> {
    pub fn read(json: &'a [u8]) -> Self {
        serde_json::from_slice(json).unwrap_or_default()
    }

    /// The name, unless it is too long to be one.
    pub fn model(&self) -> Option<String> {
        serde_json::from_str::<String>(self.model?.get()).ok().filter(|name| clip(name) == name)
    }

    pub fn prompt(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        [self.model, self.tools, self.system, self.messages].into_iter().flatten().map(RawValue::get)
    }

    /// What only makes sense for a caller who is waiting.
    fn unsupported(&self) -> Option<ApiError> {
        let is = |field: Option<&RawValue>, json| field.is_some_and(|it| it.get() == json);
        let (field, _) = [
            ("stream", is(self.stream, "true")),
            ("max_tokens", is(self.max_tokens, "0")),
            ("speed", self.speed.is_some() && !is(self.speed, r#""standard""#)),
            ("thread", self.thread.is_some()),
        ]
        .into_iter()
        .find(|(_, is_set)| *is_set)?;
        Some(ApiError::invalid_at(field, "This value is not supported in a Message Batch"))
    }
}

/// What the items of one batch have in common.
pub(super) struct Sender {
    server: Arc<Server>,
    caller: Caller,
    batch: String,
    headers: HeaderMap,
    stalled: AtomicUsize,
}

/// A response, read to its end.
struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Sender {
    pub fn new(server: Arc<Server>, caller: Caller, batch: &Stored) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for (name, value) in
            [("anthropic-version", &batch.terms.version), ("anthropic-beta", &batch.terms.betas)]
        {
            if let Ok(value) = HeaderValue::from_str(value)
                && !value.is_empty()
            {
                headers.insert(name, value);
            }
        }
        Self { server, caller, batch: batch.id.clone(), headers, stalled: AtomicUsize::new(0) }
    }

    /// How many items are still being tried after a failure that the others might not meet.
    pub fn stalled(&self) -> usize {
        self.stalled.load(Ordering::Relaxed)
    }

    /// The item's result, and whether it had to wait for it.
    pub async fn settle(self: Arc<Self>, item: Item) -> (Settled, bool) {
        let (mut wait, mut faults, mut is_stalled) = (FIRST_WAIT, 0, false);
        loop {
            let answer = self.ask(&item).await;
            faults += u32::from(answer.is_fault());
            if !answer.will_pass() || faults == TRIES_AFTER_A_FAULT {
                self.stalled.fetch_sub(usize::from(is_stalled), Ordering::Relaxed);
                return (answer.into_result(item), wait > FIRST_WAIT);
            }
            // Behind a rate limit, further items would only be refused too.
            if !is_stalled && answer.status != StatusCode::TOO_MANY_REQUESTS {
                is_stalled = true;
                self.stalled.fetch_add(1, Ordering::Relaxed);
            }
            tokio::time::sleep(answer.stated_wait().unwrap_or(wait)).await;
            wait = (wait * 2).min(LONGEST_WAIT);
        }
    }

    async fn ask(&self, item: &Item) -> Answer {
        let _turn = self.server.batches.turn().await;
        // The path only names the item in the log.
        let path = format!("/v1/messages/batches/{}/{}", self.batch, item.custom_id);
        let log = Log::open(self.server.clone(), Method::POST, path.parse().unwrap_or_default());
        log.note(|facts| (facts.caller, facts.background) = (Some(self.caller.clone()), true));
        let outcome = AssertUnwindSafe(self.exchange(item, log.clone())).catch_unwind().await;
        let outcome =
            outcome.unwrap_or_else(|_| Err(ApiError::internal("The server failed on this request").into()));
        let (parts, body) = routes::conclude(outcome.into_response(), &log).into_parts();
        match to_bytes(body, body::MAX_MB << 20).await {
            Ok(body) => Answer { status: parts.status, headers: parts.headers, body },
            Err(_) => {
                let body = "The reply broke off".into();
                Answer { status: StatusCode::INTERNAL_SERVER_ERROR, headers: parts.headers, body }
            }
        }
    }

    async fn exchange(&self, item: &Item, log: Log) -> Result<Response, Refusal> {
        if let Some(error) = Params::read(&item.params).unsupported() {
            return Err(error.into());
        }
        dispatch(Exchange {
            server: self.server.clone(),
            caller: self.caller.clone(),
            log,
            endpoint: Endpoint::Messages,
            headers: self.headers.clone(),
            query: None,
            body: item.params.clone(),
            background: true,
        })
        .await
    }
}

impl Answer {
    fn will_pass(&self) -> bool {
        let is_passing = self.status.is_server_error() || matches!(self.status.as_u16(), 408 | 429);
        is_passing && self.header("x-should-retry") != Some("false")
    }

    /// Whether it timed out or failed for no known reason, as opposed to a limit, a crowd or an outage.
    fn is_fault(&self) -> bool {
        let is_outage = || self.envelope().is_some_and(|it| it.error.error_code() == Some(UPSTREAM_DOWN));
        matches!(self.status.as_u16(), 408 | 500 | 504) && !is_outage()
    }

    fn envelope(&self) -> Option<ErrorEnvelope> {
        serde_json::from_slice(&self.body).ok()
    }

    fn stated_wait(&self) -> Option<Duration> {
        let number = |name| self.header(name)?.trim().parse::<f64>().ok();
        let seconds =
            number("retry-after-ms").map(|millis| millis / 1000.0).or_else(|| number("retry-after"))?;
        Duration::try_from_secs_f64(seconds).ok().filter(|wait| !wait.is_zero())
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn into_result(self, item: Item) -> Settled {
        let is_object = self.body.trim_ascii_start().starts_with(b"{");
        if self.status.is_success() && is_object && serde_json::from_slice::<IgnoredAny>(&self.body).is_ok() {
            // In JSON, a line break can only be space between values.
            return Settled::new(
                item,
                Verdict::Succeeded,
                &String::from_utf8_lossy(&self.body).replace(['\r', '\n'], ""),
            );
        }
        let envelope = self.envelope().unwrap_or_else(|| {
            let text = format!("{}: {}", self.status, clip(&String::from_utf8_lossy(&self.body)));
            let error = ApiError::new(ErrorKind::from_status(self.status.as_u16()), text);
            error.envelope(self.header("request-id").unwrap_or_default())
        });
        Settled::new(item, Verdict::Errored, &serde_json::json!(envelope).to_string())
    }
}

impl Settled {
    /// `json` is the message or the error, for a verdict that has one.
    pub fn new(item: Item, verdict: Verdict, json: &str) -> Self {
        let kind = match verdict {
            Verdict::Succeeded => r#""succeeded","message":"#,
            Verdict::Errored => r#""errored","error":"#,
            Verdict::Canceled => r#""canceled""#,
            Verdict::Expired => r#""expired""#,
        };
        let line = format!(r#"{{"custom_id":"{}","result":{{"type":{kind}{json}}}}}"#, item.custom_id).into();
        Self { item, verdict, line }
    }
}
