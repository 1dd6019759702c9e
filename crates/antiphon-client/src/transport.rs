//! One HTTP exchange: the connection pool, and the bounds on waiting for a server.

use std::net::IpAddr;
use std::pin::pin;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::stream;
use reqwest::Url;
use reqwest::header::HeaderMap;
use rustls::crypto::{CryptoProvider, ring};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::time::Instant;

use crate::{Body, Error, ErrorKind, RawResponse, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);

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

/// A pool, and how long to wait on it.
#[derive(Clone, Copy)]
pub(crate) struct Link<'a> {
    pub pool: &'a reqwest::Client,
    pub for_headers: Duration,
    pub for_each_chunk: Duration,
}

impl Link<'_> {
    pub async fn send(self, request: reqwest::Request) -> Result<RawResponse> {
        let sent = async { self.pool.execute(request).await.map_err(unreachable) };
        let mut response = within(self.for_headers, sent).await?;
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        Ok(RawResponse { status, headers, body: body(response, self.for_each_chunk) })
    }
}

fn body(response: reqwest::Response, patience: Duration) -> Body {
    // One timer for the whole body: setting up a new one costs about as much as parsing an event.
    let silence = Box::pin(tokio::time::sleep(patience));
    Body::new(stream::try_unfold((response, silence), move |(mut response, mut silence)| async move {
        let broke_off = |cause| Error::new(ErrorKind::Connection, "the reply broke off").because(cause);
        if let Some(deadline) = Instant::now().checked_add(patience) {
            silence.as_mut().reset(deadline);
        }
        let chunk = match select(pin!(response.chunk()), &mut silence).await {
            Either::Left((chunk, _)) => chunk.map_err(broke_off)?,
            Either::Right(_) => return Err(timed_out(patience)),
        };
        Ok(chunk.map(|chunk| (chunk, (response, silence))))
    }))
}

fn unreachable(cause: reqwest::Error) -> Error {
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
