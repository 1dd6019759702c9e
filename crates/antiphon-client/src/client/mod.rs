//! The client and its settings.

mod exchange;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{ApiVersion, Message, ModelInfo, ModelTable, Request};
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

pub(crate) use self::exchange::Outgoing;
use crate::limiter::Limiter;
use crate::platform::Platform;
use crate::{Batches, Call, Error, ErrorKind, Files, Listing, Model, Result, transport};

const DEFAULT_RETRIES: u32 = 2;
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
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
    platform: Platform,
    pool: reqwest::Client,
    limiter: Limiter,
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
        let mut client = Self::without_key(base_url)?;
        client.headers.insert(AUTHORIZATION, bearer(token)?);
        Ok(client)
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
        let url = setting(base_url, "ANTHROPIC_BASE_URL");
        let base = url.as_deref().unwrap_or(Self::ANTHROPIC_URL);
        match (setting(api_key, "ANTHROPIC_API_KEY"), setting(None, "ANTHROPIC_AUTH_TOKEN")) {
            (Some(key), _) => Self::new(base, &key).map(Some),
            (None, Some(token)) => Self::with_token(base, &token).map(Some),
            (None, None) => url.map(|url| Self::new(&url, Self::NO_KEY)).transpose(),
        }
    }

    /// A client that adds no key, for [`Client::forward`] to pass on a caller's own.
    pub fn without_key(base_url: &str) -> Result<Self> {
        let base = parse_url(base_url)?;
        if base.path().trim_end_matches('/').ends_with("/v1") {
            let what = "the base URL must not end in /v1, which the client adds";
            return Err(Error::new(ErrorKind::Setup, what));
        }
        Self::on(base, Platform::Direct)
    }

    pub(crate) fn on(base: Url, platform: Platform) -> Result<Self> {
        let pool = transport::pool(&base)?;
        Ok(Self {
            shared: Arc::new(Shared { base, platform, pool, limiter: Limiter::default() }),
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
        let key = HeaderName::try_from(name).map_err(|_| forbidden_in(name))?;
        self.headers.insert(key, secret(name, value)?);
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

    /// Limits each attempt, but not the reading of a [`Reply`](crate::Reply). By default only an attempt that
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
        Listing::new(self, &["models"]).all().await
    }

    /// The Message Batches API.
    pub fn batches(&self) -> Batches<'_> {
        Batches(self)
    }

    /// The Files API.
    pub fn files(&self) -> Files<'_> {
        Files(self)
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
}

/// What was given, or else an environment variable. A blank counts as neither.
pub(crate) fn setting(given: Option<&str>, variable: &str) -> Option<String> {
    let value = given.map(str::to_owned).or_else(|| std::env::var(variable).ok());
    value.filter(|value| !value.trim().is_empty())
}

/// The URL is never quoted back, since one that is wrong may hold a secret.
pub(crate) fn parse_url(text: &str) -> Result<Url> {
    let what = "the base URL must be like http://127.0.0.1:8787 or https://api.anthropic.com";
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::new(ErrorKind::Setup, what))
}

/// A header's value that `Debug` does not show.
pub(crate) fn secret(header: &str, value: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(value.trim()).map_err(|_| forbidden_in(header))?;
    value.set_sensitive(true);
    Ok(value)
}

pub(crate) fn bearer(token: &str) -> Result<HeaderValue> {
    secret(AUTHORIZATION.as_str(), &format!("Bearer {}", token.trim()))
}

fn forbidden_in(header: &str) -> Error {
    let what = format!("the header {header:?} or its value has a character that HTTP forbids");
    Error::new(ErrorKind::Setup, what)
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
