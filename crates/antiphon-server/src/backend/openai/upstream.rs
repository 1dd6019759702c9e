//! HTTP to one upstream. It carries the upstream's own key, and no header of the caller's.

use std::error::Error;
use std::time::Duration;

use antiphon_protocol::ApiError;
use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use reqwest::{Response, Url};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::errors::{self, Fault};
use crate::Refusal;

/// The most of a response, or of one event, that is kept in memory.
pub(super) const MAX_BYTES: usize = 64 << 20;
/// How long the parts of a body may lie apart.
const SILENCE: Duration = Duration::from_secs(600);
/// Engines close idle connections after a few seconds, and llama-server after a stream, unannounced.
const RESENDS: usize = 2;

pub(super) struct Upstream {
    http: reqwest::Client,
    /// Ends in a slash.
    base: Url,
    headers: HeaderMap,
}

impl Upstream {
    pub fn new(url: &str, key: Option<&str>) -> Result<Self, ApiError> {
        let base = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut base =
            base.ok_or_else(|| ApiError::invalid("The URL must begin with http:// or https://"))?;
        base.set_path(&format!("{}/", base.path().trim_end_matches('/')));
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(key) = key {
            let mut bearer = HeaderValue::try_from(format!("Bearer {key}")).map_err(|_| {
                ApiError::invalid("The upstream's key has a character that no header can hold")
            })?;
            bearer.set_sensitive(true);
            headers.insert(header::AUTHORIZATION, bearer);
        }
        let http = antiphon_client::http_pool(&base).map_err(|why| ApiError::internal(why.to_string()))?;
        Ok(Self { http, base, headers })
    }

    /// Sends a GET, or a POST if there is a body. `path` is relative to the base URL, and `patience` is the
    /// time until the status. The inner error is the upstream's own answer.
    pub async fn send(
        &self,
        path: &str,
        body: Option<Bytes>,
        patience: Duration,
    ) -> Result<Result<Response, Fault>, Refusal> {
        let mut url = self.base.join(path).map_err(|why| ApiError::internal(why.to_string()))?;
        if let Some(fixed) = self.base.query() {
            let query = url.query().map_or_else(|| fixed.to_owned(), |own| format!("{fixed}&{own}"));
            url.set_query(Some(&query));
        }
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut resends = 0..RESENDS;
        let response = loop {
            let mut request = self.http.request(method.clone(), url.clone()).headers(self.headers.clone());
            if let Some(body) = &body {
                request = request.body(body.clone());
            }
            match timeout(patience, request.send()).await.map_err(|_| errors::silent(patience))? {
                Ok(response) => break response,
                Err(why) if !why.is_connect() && resends.next().is_some() => {}
                Err(why) => return Err(broken("cannot be reached", &why).into()),
            }
        };
        if response.status().is_success() {
            return Ok(Ok(response));
        }
        let (status, headers) = (response.status(), response.headers().clone());
        Ok(Err(Fault::of_response(status, &headers, &read(response).await.unwrap_or_default())))
    }
}

/// The next part of a body.
pub(super) async fn next_part(response: &mut Response) -> Result<Option<Bytes>, ApiError> {
    let part = timeout(SILENCE, response.chunk()).await.map_err(|_| errors::silent(SILENCE))?;
    part.map_err(|why| broken("hung up before the reply was complete", &why))
}

pub(super) async fn read_json<T: DeserializeOwned>(response: Response) -> Result<T, ApiError> {
    serde_json::from_slice(&read(response).await?).map_err(|why| errors::malformed(&why))
}

async fn read(mut response: Response) -> Result<Vec<u8>, ApiError> {
    let mut body = Vec::new();
    while let Some(part) = next_part(&mut response).await? {
        if body.len() + part.len() > MAX_BYTES {
            return Err(errors::oversized());
        }
        body.extend_from_slice(&part);
    }
    Ok(body)
}

/// Gives only the innermost cause, since the outer ones hold the URL, which is not the caller's to know.
fn broken(what: &str, why: &reqwest::Error) -> ApiError {
    match std::iter::successors(why.source(), |&cause| cause.source()).last() {
        Some(cause) => errors::down(format_args!("{what}: {cause}")),
        None => errors::down(what),
    }
}
