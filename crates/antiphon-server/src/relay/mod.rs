//! Passes requests on to an upstream that speaks this API itself, and its answers back.
//!
//! Nothing is validated, and no byte changes, apart from the `thinking` that this server signed, a model's
//! name that the settings translate, and files that are stored here. A `tap` reads usage on the side.

mod headers;
mod models;
mod other_models;
mod reply;
mod tap;
mod thinking;

use std::sync::Arc;
use std::time::Duration;

use antiphon_client::{Client, Error};
use antiphon_protocol::{Endpoint, Usage};
use axum::body::Bytes;
use axum::response::Response;
use memchr::{memchr, memchr_iter, memmem};
use serde_json::Value;

use self::headers::Account;
pub(crate) use self::headers::request_id;
use crate::catalog::Choice;
use crate::exchange::Exchange;
use crate::files::{Foreign, inline};
use crate::fleet::{Failure, name_of};
use crate::generation::shutting_down;
use crate::outline::{Outline, splice};
use crate::{Server, inspector};

/// The longest that the API works on a reply that is not streamed.
const MAX_WAIT: Duration = Duration::from_secs(3600);
const BYTES_PER_TOKEN: usize = 4;
/// An image or a PDF is taken to cost as much as this much text, however long its encoding.
const MEDIA_BYTES: usize = 6000;

/// Anthropic's API, another server that speaks it, or Claude on a cloud platform.
///
/// ```no_run
/// # use antiphon_server::{Relay, Server};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let relay = Relay::anthropic("https://api.anthropic.com", Some("the team's key"))?;
/// let router = Server::new(relay).api_key("a caller's key").router();
/// # Ok(()) }
/// ```
pub struct Relay {
    client: Client,
    /// What the log calls it.
    name: String,
    pub(crate) has_credentials: bool,
    /// The clouds have only Claude, and no Models or Files API.
    is_cloud: bool,
}

impl Relay {
    /// The server at `url`, the part before `/v1`. If neither it nor this server has a key, each caller's
    /// own is passed on.
    pub fn anthropic(url: &str, key: Option<&str>) -> Result<Self, Error> {
        let client = key.map_or_else(|| Client::without_key(url), |key| Client::new(url, key))?;
        Ok(Self {
            client: client.timeout(MAX_WAIT),
            name: name_of(url),
            has_credentials: key.is_some(),
            is_cloud: false,
        })
    }

    /// Claude on Amazon Bedrock.
    #[cfg(feature = "bedrock")]
    pub fn bedrock(settings: antiphon_client::Bedrock) -> Result<Self, Error> {
        let name = settings.region.as_ref().map_or("bedrock".into(), |region| format!("bedrock/{region}"));
        Ok(Self::cloud(Client::bedrock(settings)?, name))
    }

    /// Claude on Vertex AI.
    #[cfg(feature = "vertex")]
    pub fn vertex(settings: antiphon_client::Vertex) -> Result<Self, Error> {
        let name = settings.region.as_ref().map_or("vertex".into(), |region| format!("vertex/{region}"));
        Ok(Self::cloud(Client::vertex(settings)?, name))
    }

    /// Sets a header on every request. It may be a credential, so callers' keys are no longer passed on.
    pub fn header(self, name: &str, value: &str) -> Result<Self, Error> {
        Ok(Self { client: self.client.header(name, value)?, has_credentials: true, ..self })
    }

    #[cfg(any(feature = "bedrock", feature = "vertex"))]
    fn cloud(client: Client, name: String) -> Self {
        Self { client: client.timeout(MAX_WAIT), name, has_credentials: true, is_cloud: true }
    }

    pub(crate) fn name(&self) -> String {
        self.name.clone()
    }

    /// The ARN of an inference profile does not say which model it leads to.
    pub(crate) fn may_have(&self, id: &str) -> bool {
        !self.is_cloud || id.contains("claude") || id.starts_with("arn:")
    }

    /// `id` is the upstream's name for the model.
    pub(crate) async fn answer(
        &self,
        exchange: &Arc<Exchange>,
        outline: &Outline,
        choice: &Choice<'_>,
        id: &str,
    ) -> Result<Response, Failure> {
        let Exchange { server, caller, log, endpoint, headers, query, .. } = &**exchange;
        let (outline, id) = (outline.clone(), id.to_owned());
        let body = exchange.pass(move |exchange| {
            other_models::require_allowed(&exchange.caller, &outline.json)?;
            Ok(outgoing(exchange, outline, id))
        });
        let body = body.await?;
        let body =
            inline(server, caller, body, if self.is_cloud { Foreign::Refuse } else { Foreign::Keep }).await?;
        let path = match endpoint {
            Endpoint::CountTokens => "/v1/messages/count_tokens",
            Endpoint::Messages => {
                exchange.admit(choice, uncached_tokens(&body)).await?;
                let presumed = Usage::new(prompt_tokens(&body), 0);
                log.note(|facts| facts.presumed = Some(presumed));
                "/v1/messages"
            }
        };
        let (path, account) = (with_query(path, query.as_deref()), self.account(server));
        let answering = async {
            let answer = self.client.forward(&path, headers::for_upstream(headers, account), body).await;
            reply::relay(exchange, answer.map_err(reply::outage)?, account).await
        };
        server.interrupt.run_until_cancelled(answering).await.ok_or_else(shutting_down)?
    }

    fn account(&self, server: &Server) -> Account {
        let is_ours = self.has_credentials || server.access.has_keys();
        if is_ours { Account::Ours } else { Account::Callers }
    }
}

/// The body for an upstream that knows the model as `id`.
fn outgoing(exchange: &Exchange, Outline { json, model, model_span, .. }: Outline, id: String) -> Bytes {
    let name = (id != model).then(|| Value::from(id).to_string());
    let mut edits: Vec<_> = thinking::cuts(&json).into_iter().map(|cut| (cut, "")).collect();
    edits.extend(name.as_deref().map(|name| (model_span, name)));
    edits.sort_by_key(|(span, _)| span.start);
    let body = if edits.is_empty() { json } else { splice(&json, edits).into() };
    if exchange.endpoint == Endpoint::Messages {
        inspector::relayed(exchange, &body);
    }
    body
}

/// What the rate limit is charged until the upstream has counted. The size of a body says nothing about
/// that if it may be read from the cache, or holds images.
fn uncached_tokens(body: &[u8]) -> u64 {
    let misleads =
        [r#""cache_control""#, r#""base64""#].iter().any(|it| memmem::find(body, it.as_bytes()).is_some());
    if misleads { 0 } else { estimate_tokens(body.len()) }
}

/// A guess at the whole prompt, for a caller who leaves before the upstream has counted it.
fn prompt_tokens(body: &[u8]) -> u64 {
    if memmem::find(body, br#""base64""#).is_none() {
        return estimate_tokens(body.len());
    }
    let (mut start, mut bytes) = (0, body.len());
    for end in memchr_iter(b'"', body) {
        // Only encoded data runs on for so long without a space.
        if end - start > MEDIA_BYTES && memchr(b' ', &body[start..end]).is_none() {
            bytes -= end - start - MEDIA_BYTES;
        }
        start = end + 1;
    }
    estimate_tokens(bytes)
}

fn estimate_tokens(bytes: usize) -> u64 {
    (bytes / BYTES_PER_TOKEN) as u64
}

fn with_query(path: &str, query: Option<&str>) -> String {
    query.map_or_else(|| path.to_owned(), |query| format!("{path}?{query}"))
}
