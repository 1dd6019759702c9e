//! A server's answer: as it came, and once it is known to be a success or a refusal.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::SystemTime;

use antiphon_protocol::{ApiError, Usage};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::limiter::Permit;
use crate::retry::Advice;
use crate::transport::header;
use crate::{Error, ErrorKind, Result};

/// A stream of 128,000 tokens takes about 20 MiB.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// How much of an error page that is not the API's goes into the message.
const QUOTED_CHARS: usize = 300;

/// What [`Client::forward`](crate::Client::forward) got back, whatever its status.
#[derive(Debug)]
pub struct RawResponse {
    /// The HTTP status.
    pub status: StatusCode,
    /// All of the headers, those that belong to one connection included.
    pub headers: HeaderMap,
    /// JSON, or server-sent events.
    pub body: Body,
}

/// Bytes that are still arriving, as a [`Stream`] of chunks. Nothing is read ahead of the caller,
/// a long silence is an error, and dropping it closes the connection.
pub struct Body(BoxStream<'static, Result<Bytes>>);

impl Body {
    pub(crate) fn new(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self(chunks.fuse().boxed())
    }

    /// The next chunk, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        self.try_next().await
    }

    /// All that is left, which may be 256 MiB at most.
    pub async fn bytes(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            check_size(bytes.len() + chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    /// For a reader that keeps what it reads.
    pub(crate) fn bounded(self) -> Self {
        let mut bytes_read = 0;
        Self::new(self.map(move |chunk| {
            bytes_read += chunk.as_ref().map_or(0, Bytes::len);
            check_size(bytes_read).and(chunk)
        }))
    }
}

impl Stream for Body {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}

/// A successful response whose body is still to be read.
pub(crate) struct Response {
    pub body: Body,
    pub is_event_stream: bool,
    pub request_id: Option<String>,
    pub permit: Option<Permit>,
}

impl Response {
    /// Tells the limiter how the request fared, and turns a refusal into an error.
    pub async fn accept(answer: RawResponse, mut permit: Option<Permit>) -> Result<Self> {
        let request_id: Option<String> = header(&answer.headers, "request-id");
        if answer.status.is_success() {
            permit.iter_mut().for_each(|permit| permit.accepted(&answer.headers));
            let media_type: String = header(&answer.headers, "content-type").unwrap_or_default();
            let is_event_stream = media_type.to_ascii_lowercase().starts_with("text/event-stream");
            return Ok(Self { body: answer.body, is_event_stream, request_id, permit });
        }
        let advice = Advice::read(&answer.headers, SystemTime::now());
        if let Some(permit) = permit {
            permit.refused(&answer.headers, advice.retry_after.filter(|_| answer.status == 429));
        }
        Err(refusal(answer, advice).await.in_request(request_id.as_deref()))
    }

    pub async fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        let parsed = self.body.bytes().await.and_then(|it| serde_json::from_slice(&it).map_err(malformed));
        parsed.map_err(|error| error.in_request(self.request_id.as_deref()))
    }

    pub fn settle(self, usage: &Usage) {
        self.permit.into_iter().for_each(|permit| permit.settle(usage));
    }
}

/// Proxies answer in HTML, and the API's edge leaves out parts of the envelope.
async fn refusal(mut answer: RawResponse, advice: Advice) -> Error {
    let status = answer.status.as_u16();
    // The status says enough even if the body is lost.
    let bytes = answer.body.bytes().await.unwrap_or_default();
    let mut envelope: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let stated = envelope.get_mut("error").and_then(|fault| serde_json::from_value(fault.take()).ok());
    let fault = stated.unwrap_or_else(|| {
        ApiError::new(antiphon_protocol::ErrorKind::from_status(status), describe(&answer, &bytes))
    });
    Error::refused(status, fault, advice).in_request(envelope["request_id"].as_str())
}

/// A message for a refusal whose `body` is in no known format.
pub(crate) fn describe(answer: &RawResponse, body: &[u8]) -> String {
    match header::<String>(&answer.headers, "location") {
        Some(to) if answer.status.is_redirection() => {
            format!("redirected to {to}; the key never follows a redirect, so change the base URL")
        }
        _ if body.is_empty() => answer.status.canonical_reason().unwrap_or("no reason given").to_owned(),
        _ => String::from_utf8_lossy(body).trim().chars().take(QUOTED_CHARS).collect(),
    }
}

/// Bounds what is held in memory of one answer.
pub(crate) fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_RESPONSE_BYTES {
        let what = format!("the reply is larger than {} MiB", MAX_RESPONSE_BYTES >> 20);
        return Err(Error::new(ErrorKind::Malformed, what));
    }
    Ok(())
}

pub(crate) fn malformed(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Malformed, "the reply does not follow the Messages API").because(cause)
}
