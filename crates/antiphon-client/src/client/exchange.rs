//! Sending: one attempt, and the loop that repeats it until it works or may not be retried.

use std::time::Duration;

use antiphon_protocol::Message;
use bytes::Bytes;
use reqwest::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue,
    TRANSFER_ENCODING,
};
use reqwest::{Method, Url};
use serde::de::DeserializeOwned;

use super::{API_KEY, Client, forbidden_in};
use crate::payload::Payload;
use crate::platform::{BETA, Platform, VERSION};
use crate::response::Response;
use crate::transport::{Link, within};
use crate::{Error, RawResponse, Reply, Result, retry};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const CREDENTIALS: [HeaderName; 2] = [API_KEY, AUTHORIZATION];
/// These describe the connection that a forwarded request came in on.
const HOP_BY_HOP: [HeaderName; 5] = [ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING];

/// A request as it is sent, and sent again.
pub(crate) struct Outgoing<'a> {
    method: Method,
    url: Url,
    payload: Payload,
    /// The model whose rate limits it counts against.
    limited_as: Option<&'a str>,
    streamed: bool,
    at_most_once: bool,
}

impl Outgoing<'_> {
    pub fn get(url: Url) -> Self {
        let (method, payload) = (Method::GET, Payload::None);
        Self { method, url, payload, limited_as: None, streamed: false, at_most_once: false }
    }

    pub fn delete(url: Url) -> Self {
        Self { method: Method::DELETE, ..Self::get(url) }
    }

    pub fn post(url: Url, payload: Payload) -> Self {
        Self { method: Method::POST, payload, ..Self::get(url) }
    }

    /// Limits the answer's silences instead of its whole time.
    pub fn streamed(self) -> Self {
        Self { streamed: true, ..self }
    }

    /// Retries only where the server has said that it did nothing.
    pub fn at_most_once(self) -> Self {
        Self { at_most_once: true, ..self }
    }
}

impl Client {
    /// Posts `body` once, as a relay does: with no retry and no rate limiter, and with any status
    /// as the answer. `path` is like `/v1/messages?beta=true`.
    ///
    /// `headers` go along, apart from those that belong to one connection, and a key among them
    /// only if this client has none. The client's own version and betas are not added. A cloud's
    /// answer comes in Anthropic's format, and what the cloud lacks comes as a 4xx that names it.
    pub async fn forward(&self, path: &str, headers: HeaderMap, body: Bytes) -> Result<RawResponse> {
        self.pass_on(path, headers, |url| Outgoing::post(url, Payload::Json(body))).await
    }

    /// Like [`Client::forward`], for a `GET`.
    pub async fn forward_get(&self, path: &str, headers: HeaderMap) -> Result<RawResponse> {
        self.pass_on(path, headers, Outgoing::get).await
    }

    async fn pass_on(
        &self,
        path: &str,
        mut headers: HeaderMap,
        outgoing: impl FnOnce(Url) -> Outgoing<'static>,
    ) -> Result<RawResponse> {
        let has_key = !matches!(self.shared.platform, Platform::Direct)
            || CREDENTIALS.iter().any(|name| self.headers.contains_key(name));
        for name in HOP_BY_HOP.into_iter().chain(CREDENTIALS.into_iter().filter(|_| has_key)) {
            headers.remove(name);
        }
        let (path, query) = path.split_once('?').map_or((path, None), |(path, query)| (path, Some(query)));
        let mut url = self.shared.base.clone();
        url.set_path(&format!("{}{path}", self.shared.base.path().trim_end_matches('/')));
        url.set_query(query);
        let for_headers = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let link = Link { pool: &self.shared.pool, for_headers, for_each_chunk: self.idle_timeout };
        self.attempt(link, &outgoing(url), headers).await
    }

    /// How long to wait before sending again after `error`, or `None` to give up. The client retries
    /// by itself until a [`Reply`] is handed over; this is for a caller that can discard half a reply.
    pub fn retry_delay(&self, error: &Error, retries_so_far: u32) -> Option<Duration> {
        (error.is_retryable() && retries_so_far < self.max_retries)
            .then(|| error.retry_after().unwrap_or_else(|| retry::backoff(retries_so_far, fastrand::f64())))
    }

    pub(crate) fn to_messages<'a>(&self, model: &'a str, body: Vec<u8>, streamed: bool) -> Outgoing<'a> {
        let outgoing = Outgoing::post(self.url(&["messages"]), Payload::Json(body.into()));
        Outgoing { limited_as: Some(model), streamed, ..outgoing }
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, outgoing: Outgoing<'_>) -> Result<T> {
        self.exchange(outgoing, |mut response| async move { response.json().await }).await
    }

    pub(crate) async fn message(&self, outgoing: Outgoing<'_>) -> Result<Message> {
        self.exchange(outgoing, |mut response| async move {
            if response.is_event_stream {
                return Reply::new(response)?.finish().await;
            }
            let message: Message = response.json().await?;
            response.settle(&message.usage);
            Ok(message)
        })
        .await
    }

    /// Sends until `read` succeeds. Time in the limiter's queue counts against no timeout.
    pub(crate) async fn exchange<T, F: Future<Output = Result<T>>>(
        &self,
        outgoing: Outgoing<'_>,
        read: impl Fn(Response) -> F,
    ) -> Result<T> {
        let limit = self.timeout.unwrap_or(if outgoing.streamed { Duration::MAX } else { DEFAULT_TIMEOUT });
        let patience = if outgoing.streamed { self.idle_timeout } else { limit };
        let link = Link { pool: &self.shared.pool, for_headers: patience, for_each_chunk: patience };
        let mut retries = 0;
        loop {
            let headers = self.protocol_headers()?;
            let permit = match (outgoing.limited_as, &outgoing.payload) {
                (Some(model), Payload::Json(body)) => {
                    Some(self.shared.limiter.admit(model, body.len()).await)
                }
                _ => None,
            };
            let attempt = async {
                let answer = self.attempt(link, &outgoing, headers).await?;
                read(Response::accept(answer, permit).await?).await
            };
            let error = match within(limit, attempt).await {
                Ok(value) => return Ok(value),
                Err(error) if outgoing.at_most_once && error.may_have_taken_effect() => return Err(error),
                Err(error) => error,
            };
            tokio::time::sleep(self.retry_delay(&error, retries).ok_or(error)?).await;
            retries += 1;
        }
    }

    async fn attempt(
        &self,
        link: Link<'_>,
        outgoing: &Outgoing<'_>,
        headers: HeaderMap,
    ) -> Result<RawResponse> {
        let mut request = reqwest::Request::new(outgoing.method.clone(), outgoing.url.clone());
        *request.headers_mut() = headers;
        outgoing.payload.load(&mut request);
        request.headers_mut().extend(self.headers.clone());
        self.shared.platform.send(link, request).await
    }

    fn protocol_headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        headers.insert(VERSION, HeaderValue::from_static(self.version.as_str()));
        if !self.betas.is_empty() {
            headers.insert(BETA, self.betas.join(",").parse().map_err(|_| forbidden_in(BETA))?);
        }
        Ok(headers)
    }
}
