//! One HTTP exchange: the connection pool, and reading a response within bounds of time and size.

use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use antiphon_protocol::{ApiError, Usage};
use bytes::Bytes;
use futures_util::future::{Either, select};
use reqwest::Url;
use reqwest::header::HeaderMap;
use rustls::crypto::{CryptoProvider, ring};
use rustls_platform_verifier::BuilderVerifierExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, Sleep};

use crate::limiter::Permit;
use crate::retry::Advice;
use crate::{Error, ErrorKind, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);
/// A stream of 128,000 tokens takes about 20 MiB.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// How much of an error page that is not the API's goes into the message.
const QUOTED_CHARS: usize = 300;

/// A connection pool for `base`. It follows no redirect, since the key would go along.
pub fn pool(base: &Url) -> Result<reqwest::Client> {
    let tls = tls(base).map_err(|cause| Error::new(ErrorKind::Setup, "cannot set up TLS").because(cause))?;
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(TCP_KEEPALIVE)
        .user_agent(concat!("antiphon/", env!("CARGO_PKG_VERSION")));
    let builder = if is_loopback(base) { builder.no_proxy() } else { builder };
    builder.build().map_err(|cause| Error::new(ErrorKind::Setup, "cannot set up HTTP").because(cause))
}

/// Uses the program's TLS provider if it has installed one, and installs none itself.
fn tls(base: &Url) -> Result<rustls::ClientConfig, rustls::Error> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, which the manual explains")]
    let provider = CryptoProvider::get_default().map_or_else(|| ring::default_provider().into(), Arc::clone);
    let config =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    // Reading the system's certificates takes time, and fails where there are none.
    let config = match base.scheme() {
        "https" => config.with_platform_verifier()?,
        _ => config.with_root_certificates(rustls::RootCertStore::empty()),
    };
    Ok(config.with_no_client_auth())
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// A header's value, if it is there and parses.
pub(crate) fn header<T: FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.trim().parse().ok()
}

/// Fails with [`ErrorKind::Timeout`] if `work` takes longer than `limit`.
pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| timed_out(limit))?
}

fn timed_out(limit: Duration) -> Error {
    Error::new(ErrorKind::Timeout, format!("gave up on the server after {limit:?}"))
}

/// A successful response whose body is still to be read.
pub(crate) struct Response {
    pub body: Body,
    pub request_id: Option<String>,
    pub permit: Option<Permit>,
}

pub(crate) struct Body {
    inner: reqwest::Response,
    patience: Duration,
    /// One timer for the whole body: setting up a new one costs about as much as parsing an event.
    silence: Pin<Box<Sleep>>,
    bytes_read: usize,
}

impl Response {
    /// Sends a request. `patience` bounds the wait for the headers, and then each silence.
    pub async fn fetch(
        request: reqwest::RequestBuilder,
        patience: Duration,
        mut permit: Option<Permit>,
    ) -> Result<Self> {
        let inner = within(patience, async { request.send().await.map_err(unreachable) }).await?;
        let request_id: Option<String> = header(inner.headers(), "request-id");
        let body = Body { inner, patience, silence: Box::pin(tokio::time::sleep(patience)), bytes_read: 0 };
        let (status, headers) = (body.inner.status(), body.inner.headers());
        if status.is_success() {
            permit.iter_mut().for_each(|permit| permit.accepted(headers));
            return Ok(Self { body, request_id, permit });
        }
        let advice = Advice::read(headers, SystemTime::now());
        if let Some(permit) = permit {
            permit.refused(headers, advice.retry_after.filter(|_| status == 429));
        }
        Err(body.into_refusal(advice).await.in_request(request_id.as_deref()))
    }

    pub fn is_event_stream(&self) -> bool {
        let media_type: Option<String> = header(self.body.inner.headers(), "content-type");
        media_type.is_some_and(|it| it.to_ascii_lowercase().starts_with("text/event-stream"))
    }

    pub async fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        let parsed =
            self.body.read_to_end().await.and_then(|it| serde_json::from_slice(&it).map_err(malformed));
        parsed.map_err(|error| error.in_request(self.request_id.as_deref()))
    }

    pub fn settle(self, usage: &Usage) {
        self.permit.into_iter().for_each(|permit| permit.settle(usage));
    }
}

impl Body {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let broke_off = |cause| Error::new(ErrorKind::Connection, "the reply broke off").because(cause);
        if let Some(deadline) = Instant::now().checked_add(self.patience) {
            self.silence.as_mut().reset(deadline);
        }
        let chunk = match select(pin!(self.inner.chunk()), &mut self.silence).await {
            Either::Left((chunk, _)) => chunk.map_err(broke_off)?,
            Either::Right(_) => return Err(timed_out(self.patience)),
        };
        self.bytes_read += chunk.as_ref().map_or(0, Bytes::len);
        if self.bytes_read > MAX_RESPONSE_BYTES {
            let what = format!("the reply is larger than {} MiB", MAX_RESPONSE_BYTES >> 20);
            return Err(Error::new(ErrorKind::Malformed, what));
        }
        Ok(chunk)
    }

    async fn read_to_end(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    /// Proxies answer in HTML, and the API's edge leaves out parts of the envelope.
    async fn into_refusal(mut self, advice: Advice) -> Error {
        let status = self.inner.status();
        // The status says enough even if the body is lost.
        let bytes = self.read_to_end().await.unwrap_or_default();
        let mut envelope: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let stated = envelope.get_mut("error").and_then(|fault| serde_json::from_value(fault.take()).ok());
        let fault = stated.unwrap_or_else(|| {
            let message = match header::<String>(self.inner.headers(), "location") {
                Some(to) if status.is_redirection() => {
                    format!("redirected to {to}; the key never follows a redirect, so change the base URL")
                }
                _ if bytes.is_empty() => status.canonical_reason().unwrap_or("no reason given").to_owned(),
                _ => String::from_utf8_lossy(&bytes).trim().chars().take(QUOTED_CHARS).collect(),
            };
            ApiError::new(antiphon_protocol::ErrorKind::from_status(status.as_u16()), message)
        });
        Error::refused(status.as_u16(), fault, advice).in_request(envelope["request_id"].as_str())
    }
}

pub(crate) fn malformed(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Malformed, "the reply does not follow the Messages API").because(cause)
}

fn unreachable(cause: reqwest::Error) -> Error {
    if cause.is_builder() {
        return Error::new(ErrorKind::Setup, "a header or beta name is not valid").because(cause);
    }
    let server = cause.url().map_or("the server".into(), |url| url.origin().ascii_serialization());
    let kind = if cause.is_timeout() { ErrorKind::Timeout } else { ErrorKind::Connection };
    Error::new(kind, format!("no answer from {server}")).because(cause.without_url())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_bypasses_a_proxy() {
        let loopback = |url: &str| is_loopback(&url.parse().unwrap());
        assert!(["http://localhost:1", "http://127.0.0.2", "http://[::1]:1"].into_iter().all(loopback));
        assert!(!["http://localhost.example", "http://192.0.2.1"].into_iter().any(loopback));
    }
}
