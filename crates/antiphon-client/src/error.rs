//! The crate's one error, and the questions a caller can put to it.

use std::fmt;
use std::time::Duration;

use antiphon_protocol::{ApiError, Message, StreamError};

use crate::retry;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or attachment is unusable. Nothing was sent.
    Setup,
    /// The server could not be reached, or its reply broke off.
    Connection,
    /// The server took too long, or a stream fell silent.
    Timeout,
    /// The server reported a fault, by status or in the stream: see [`Error::api`].
    Api,
    /// The reply is not what the protocol describes.
    Malformed,
    /// A whole reply came, but not the value that was asked for: see [`Error::partial`].
    Output,
}

/// Why a call failed.
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    what: String,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
    api: Option<ApiError>,
    status: Option<u16>,
    request_id: Option<String>,
    retryable: bool,
    retry_after: Option<Duration>,
    partial: Option<Message>,
}

impl Error {
    /// Where the call failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The fault as the server reported it, with its class and error code.
    pub fn api(&self) -> Option<&ApiError> {
        self.0.api.as_ref()
    }

    /// The HTTP status, if that is how the server refused. A fault inside a stream has none.
    pub fn status(&self) -> Option<u16> {
        self.0.status
    }

    /// The id that the server's logs know this request by.
    pub fn request_id(&self) -> Option<&str> {
        self.0.request_id.as_deref()
    }

    /// Whether sending the same request again may succeed. It may also be billed again.
    pub fn is_retryable(&self) -> bool {
        self.0.retryable
    }

    /// Whether the server may have acted on the request in spite of this error, as when its answer
    /// is lost. It has not if it was never reached, or if it refused with a 4xx or a 529.
    pub fn may_have_taken_effect(&self) -> bool {
        let cause = self.0.source.as_ref().and_then(|cause| cause.downcast_ref::<reqwest::Error>());
        let unsent = self.kind() == ErrorKind::Setup || cause.is_some_and(reqwest::Error::is_connect);
        !unsent && !matches!(self.status(), Some(300..500 | 529))
    }

    /// How long the server asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// Whether the prompt does not fit the model's context window.
    pub fn is_prompt_too_long(&self) -> bool {
        // The second is how llama-server says it.
        self.api().is_some_and(|api| {
            api.message.starts_with("prompt is too long") || api.kind.as_str() == "exceed_context_size_error"
        })
    }

    /// The size of the window that the prompt did not fit, if the server stated it.
    pub fn context_window(&self) -> Option<u64> {
        let api = self.api().filter(|_| self.is_prompt_too_long())?;
        let in_words = || api.message.split_once("> ")?.1.split(' ').next()?.parse().ok();
        in_words().or_else(|| api.extra.get("n_ctx")?.as_u64())
    }

    /// What arrived of the reply. Never run its tool calls: their arguments may be incomplete.
    pub fn partial(&self) -> Option<&Message> {
        self.0.partial.as_ref()
    }

    pub(crate) fn new(kind: ErrorKind, what: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            what: what.into(),
            source: None,
            api: None,
            status: None,
            request_id: None,
            retryable: matches!(kind, ErrorKind::Connection | ErrorKind::Timeout),
            retry_after: None,
            partial: None,
        }))
    }

    pub(crate) fn refused(status: u16, api: ApiError, advice: retry::Advice) -> Self {
        let mut error = Self::new(ErrorKind::Api, format!("{status} {}: {api}", api.kind));
        error.0.retryable = advice.should_retry.unwrap_or_else(|| retry::is_transient(status, &api));
        error.0.retry_after = advice.retry_after;
        error.0.status = Some(status);
        error.0.api = Some(api);
        error
    }

    pub(crate) fn from_stream(fault: StreamError) -> Self {
        match fault {
            StreamError::Api(api) => {
                let mut error = Self::new(ErrorKind::Api, format!("{} in mid-stream: {api}", api.kind));
                error.0.retryable = retry::is_transient(api.status(), &api);
                error.0.api = Some(api);
                error
            }
            StreamError::Cut => Self::new(ErrorKind::Connection, fault.to_string()),
            StreamError::Malformed(_) => Self::new(ErrorKind::Malformed, fault.to_string()),
        }
    }

    pub(crate) fn because(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Box::new(source));
        self
    }

    pub(crate) fn in_request(mut self, id: Option<&str>) -> Self {
        self.0.request_id = self.0.request_id.or_else(|| id.map(str::to_owned));
        self
    }

    pub(crate) fn with_partial(mut self, message: Option<Message>) -> Self {
        self.0.partial = message;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.what)?;
        self.request_id().map_or(Ok(()), |id| write!(f, " (request {id})"))
    }
}

/// Leaves out the partial reply, since errors end up in logs.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("what", &self.0.what)
            .field("request_id", &self.0.request_id)
            .field("source", &self.0.source)
            .finish_non_exhaustive()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}
