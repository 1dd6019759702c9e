//! The headers that say which API the caller speaks.

use antiphon_protocol::{ApiError, ApiVersion, Betas};
use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;

use crate::Refusal;

/// Whatever this server answers itself under `/v1` requires a version that it knows.
pub(crate) struct Dialect {
    pub version: ApiVersion,
    pub betas: Betas,
}

impl Dialect {
    pub fn of(headers: &HeaderMap) -> Result<Self, ApiError> {
        let values = |name| headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
        let version = ApiVersion::from_header(values("anthropic-version").next().as_deref())?;
        Ok(Self { version, betas: values("anthropic-beta").collect() })
    }
}

impl<S: Sync> FromRequestParts<S> for Dialect {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        Ok(Self::of(&parts.headers)?)
    }
}
