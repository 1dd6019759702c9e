//! The one place where an error becomes a status, retry headers and the API's envelope.

use std::time::Duration;

use antiphon_protocol::{ApiError, ErrorKind};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

/// The wait that a busy server asks for. SDKs try only twice more, so it has to be worth it.
const BUSY_RETRY: Duration = Duration::from_secs(5);

/// An error, and what its response tells the caller about trying again.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub(crate) error: ApiError,
    pub(crate) status: StatusCode,
    pub(crate) retry: Retry,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Retry {
    Never,
    /// The caller's own back-off applies.
    Unstated,
    After(Duration),
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        let retry = match error.kind {
            ErrorKind::Overloaded => Retry::After(BUSY_RETRY),
            ErrorKind::InvalidRequest | ErrorKind::Authentication => Retry::Never,
            _ => Retry::Unstated,
        };
        let status = StatusCode::from_u16(error.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self { error, status, retry }
    }
}

impl Refusal {
    /// For any status, including those that have no error type of their own.
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let error = ApiError::new(ErrorKind::from_status(status.as_u16()), message);
        Self { error, status, retry: Retry::Unstated }
    }

    /// The envelope holds the request id, which handlers do not know. So they return the refusal as a
    /// bare response, and the outermost layer completes it with this.
    pub(crate) fn complete(self, bare: Response, request_id: &str) -> Response {
        let (mut parts, _) = bare.into_parts();
        parts.headers.remove(header::CONTENT_LENGTH);
        self.retry.write(&mut parts.headers);
        (parts, Json(self.error.envelope(request_id))).into_response()
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

impl Retry {
    fn write(self, headers: &mut HeaderMap) {
        match self {
            Self::Never => {
                headers.insert("x-should-retry", HeaderValue::from_static("false"));
            }
            Self::Unstated => {}
            Self::After(wait) => {
                let millis = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX);
                headers.insert(header::RETRY_AFTER, millis.div_ceil(1000).into());
                if millis % 1000 != 0 {
                    headers.insert("retry-after-ms", millis.into());
                }
            }
        }
    }
}
