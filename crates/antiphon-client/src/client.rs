//! The client's settings, and the loop that sends a request until it works or may not be retried.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{ApiVersion, Message, ModelInfo, ModelTable, Page, Request};
use bytes::Bytes;
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use serde::de::DeserializeOwned;

use crate::limiter::Limiter;
use crate::transport::{self, Response, within};
use crate::{Call, Error, ErrorKind, Model, Reply, Result, retry};

const DEFAULT_RETRIES: u32 = 2;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const MODELS_PER_PAGE: &str = "1000";
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// A server and the key to it. Clones are cheap, and share connections and the rate limiter.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// Every value is marked sensitive.
    headers: HeaderMap,
    version: ApiVersion,
    betas: Vec<String>,
    max_retries: u32,
    timeout: Option<Duration>,
    idle_timeout: Duration,
    table: Option<Arc<ModelTable>>,
}

struct Shared {
    base: Url,
    pool: reqwest::Client,
    limiter: Limiter,
}

/// A request as it is sent, and sent again.
pub(crate) struct Outgoing<'a> {
    pub url: Url,
    /// `None` makes it a `GET`.
    pub body: Option<Bytes>,
    /// The model whose rate limits it counts against.
    pub limited_as: Option<&'a str>,
    pub streamed: bool,
}

impl Client {
    /// Where Anthropic serves the API.
    pub const ANTHROPIC_URL: &str = "https://api.anthropic.com";
    /// What to send where there is no key: a server without keys still wants the header.
    pub const NO_KEY: &str = "none";

    /// A client for the server at `base_url`, the part before `/v1`. It reads no key from the environment.
    pub fn new(base_url: &str, api_key: &str) -> Result<Self> {
        Self::without_key(base_url)?.header(API_KEY.as_str(), api_key)
    }

    /// Like [`Client::new`], with a token that goes out as `Authorization: Bearer`.
    pub fn with_token(base_url: &str, token: &str) -> Result<Self> {
        Self::without_key(base_url)?.header(AUTHORIZATION.as_str(), &format!("Bearer {}", token.trim()))
    }

    /// A client for `ANTHROPIC_BASE_URL`, or else Anthropic, with `ANTHROPIC_API_KEY` or else
    /// `ANTHROPIC_AUTH_TOKEN`. With a URL set, the key may be left out.
    pub fn from_env() -> Result<Self> {
        Self::configured(None, None)?.ok_or_else(|| {
            let what = "set ANTHROPIC_API_KEY, or ANTHROPIC_BASE_URL for a server that needs no key";
            Error::new(ErrorKind::Setup, what)
        })
    }

    /// Like [`Client::from_env`], for a program whose flags come before the environment.
    /// `None` if neither gives a URL or a key.
    pub fn configured(base_url: Option<&str>, api_key: Option<&str>) -> Result<Option<Self>> {
        let setting = |flag: Option<&str>, variable| {
            let value = flag.map(str::to_owned).or_else(|| std::env::var(variable).ok());
            value.filter(|value| !value.trim().is_empty())
        };
        let url = setting(base_url, "ANTHROPIC_BASE_URL");
        let base = url.as_deref().unwrap_or(Self::ANTHROPIC_URL);
        match (setting(api_key, "ANTHROPIC_API_KEY"), setting(None, "ANTHROPIC_AUTH_TOKEN")) {
            (Some(key), _) => Self::new(base, &key).map(Some),
            (None, Some(token)) => Self::with_token(base, &token).map(Some),
            (None, None) => url.map(|url| Self::new(&url, Self::NO_KEY)).transpose(),
        }
    }

    fn without_key(base_url: &str) -> Result<Self> {
        let base = parse_base(base_url)?;
        Ok(Self {
            shared: Arc::new(Shared { pool: transport::pool(&base)?, base, limiter: Limiter::default() }),
            headers: HeaderMap::new(),
            version: ApiVersion::default(),
            betas: Vec::new(),
            max_retries: DEFAULT_RETRIES,
            timeout: None,
            idle_timeout: DEFAULT_IDLE_TIMEOUT,
            table: None,
        })
    }

    /// Sets a header on every request, such as `anthropic-workspace-id`.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self> {
        let (Ok(key), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value.trim()))
        else {
            let what = format!("the header {name:?} or its value has a character that HTTP forbids");
            return Err(Error::new(ErrorKind::Setup, what));
        };
        value.set_sensitive(true);
        self.headers.insert(key, value);
        Ok(self)
    }

    /// Chooses the API version. The default, `2023-06-01`, is the one that every server speaks.
    #[must_use]
    pub fn api_version(self, version: ApiVersion) -> Self {
        Self { version, ..self }
    }

    /// Adds a name to the `anthropic-beta` header.
    #[must_use]
    pub fn beta(mut self, name: impl Into<String>) -> Self {
        self.betas.push(name.into());
        self
    }

    /// How often a failed request is sent again. The default is 2.
    #[must_use]
    pub fn max_retries(self, max_retries: u32) -> Self {
        Self { max_retries, ..self }
    }

    /// Limits each attempt, but not the reading of a [`Reply`]. By default only an attempt that
    /// does not stream is limited, to 600 seconds.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long a stream may be silent. The default is 300 seconds.
    #[must_use]
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// Takes prices and limits from `table` instead of the built-in one.
    #[must_use]
    pub fn model_table(self, table: ModelTable) -> Self {
        Self { table: Some(table.into()), ..self }
    }

    /// The model with this id.
    pub fn model(&self, id: impl Into<String>) -> Model {
        Model::new(self.clone(), id.into())
    }

    /// Starts a call from a whole request.
    pub fn call(&self, request: Request) -> Call {
        Call::new(self.clone(), request)
    }

    /// Posts a body to `/v1/messages` byte for byte. If the reply is a stream, it is folded.
    pub async fn send_json(&self, body: impl Into<Vec<u8>>) -> Result<Message> {
        /// All that the client needs to know of the body. It is for the server to judge the rest.
        #[derive(Default, serde::Deserialize)]
        #[serde(default)]
        struct Summary {
            model: String,
            stream: Option<bool>,
        }

        let body = body.into();
        let Summary { model, stream } = serde_json::from_slice(&body).unwrap_or_default();
        self.message(self.to_messages(&model, body, stream == Some(true))).await
    }

    /// Every model that the server lists.
    pub async fn models(&self) -> Result<Vec<ModelInfo>> {
        let mut models = Vec::new();
        let mut after: Option<String> = None;
        loop {
            let mut url = self.url(&["models"]);
            let cursor = after.iter().map(|id| ("after_id", id));
            url.query_pairs_mut().append_pair("limit", MODELS_PER_PAGE).extend_pairs(cursor);
            let page: Page<ModelInfo> = self.json(url, None).await?;
            if page.has_more && page.last_id == after {
                return Err(Error::new(ErrorKind::Malformed, "the list of models does not advance"));
            }
            models.extend(page.data);
            if !page.has_more {
                return Ok(models);
            }
            after = page.last_id;
        }
    }

    /// How long to wait before sending again after `error`, or `None` to give up. The client retries
    /// by itself until a [`Reply`] is handed over; this is for a caller that can discard half a reply.
    pub fn retry_delay(&self, error: &Error, retries_so_far: u32) -> Option<Duration> {
        (error.is_retryable() && retries_so_far < self.max_retries)
            .then(|| error.retry_after().unwrap_or_else(|| retry::backoff(retries_so_far, fastrand::f64())))
    }

    pub(crate) fn table(&self) -> &ModelTable {
        self.table.as_deref().unwrap_or_else(|| ModelTable::builtin())
    }

    pub(crate) fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.shared.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(segments);
        }
        url
    }

    pub(crate) fn to_messages<'a>(&self, model: &'a str, body: Vec<u8>, streamed: bool) -> Outgoing<'a> {
        Outgoing { url: self.url(&["messages"]), body: Some(body.into()), limited_as: Some(model), streamed }
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, url: Url, body: Option<Bytes>) -> Result<T> {
        let outgoing = Outgoing { url, body, limited_as: None, streamed: false };
        self.exchange(outgoing, |mut response| async move { response.json().await }).await
    }

    pub(crate) async fn message(&self, outgoing: Outgoing<'_>) -> Result<Message> {
        self.exchange(outgoing, |mut response| async move {
            if response.is_event_stream() {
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
        let mut retries = 0;
        loop {
            let permit = match (outgoing.limited_as, &outgoing.body) {
                (Some(model), Some(body)) => Some(self.shared.limiter.admit(model, body.len()).await),
                _ => None,
            };
            let request = self.http_request(&outgoing);
            let attempt = async { read(Response::fetch(request, patience, permit).await?).await };
            let error = match within(limit, attempt).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            tokio::time::sleep(self.retry_delay(&error, retries).ok_or(error)?).await;
            retries += 1;
        }
    }

    fn http_request(&self, outgoing: &Outgoing<'_>) -> reqwest::RequestBuilder {
        let (pool, url) = (&self.shared.pool, outgoing.url.clone());
        let mut request = match &outgoing.body {
            Some(body) => pool.post(url).header(CONTENT_TYPE, "application/json").body(body.clone()),
            None => pool.get(url),
        };
        if !self.betas.is_empty() {
            request = request.header("anthropic-beta", self.betas.join(","));
        }
        request.header("anthropic-version", self.version.as_str()).headers(self.headers.clone())
    }
}

/// The URL is never quoted back, since one that is wrong may hold a secret.
fn parse_base(text: &str) -> Result<Url> {
    let refuse = |why| Error::new(ErrorKind::Setup, format!("the base URL {why}"));
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or_else(|| refuse("must be like http://127.0.0.1:8787 or https://api.anthropic.com"))?;
    if url.path().trim_end_matches('/').ends_with("/v1") {
        return Err(refuse("must not end in /v1, which the client adds"));
    }
    Ok(url)
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("server", &self.shared.base.origin().ascii_serialization())
            .field("version", &self.version)
            .field("betas", &self.betas)
            .finish_non_exhaustive()
    }
}
