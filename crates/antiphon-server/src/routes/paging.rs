//! The query of a list, and the id in a path.

use antiphon_protocol::ApiError;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;

use crate::Refusal;
use crate::storage::{Cursor, Window};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 1000;

pub(super) struct Listing(Vec<(String, String)>);

/// The one parameter of a path.
pub(super) struct Id(pub String);

impl Listing {
    /// The values of `name`, which an array may spell `name[]`.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |(key, _)| key.trim_suffix("[]") == name);
        named.map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name).next()
    }

    /// What `limit`, `after_id` and `before_id` ask for.
    pub fn window(&self) -> Result<Window, ApiError> {
        let limit = self.value("limit").map_or(Some(DEFAULT_LIMIT), |limit| limit.parse().ok());
        let limit = limit.filter(|limit| (1..=MAX_LIMIT).contains(limit)).ok_or_else(|| {
            ApiError::invalid_at("limit", format_args!("Input should be an integer from 1 to {MAX_LIMIT}"))
        })?;
        let cursor = match (self.value("after_id"), self.value("before_id")) {
            (Some(_), Some(_)) => {
                return Err(ApiError::invalid("after_id and before_id cannot both be given"));
            }
            (Some(id), None) => Some(Cursor::After(id.into())),
            (None, id) => id.map(|id| Cursor::Before(id.into())),
        };
        Ok(Window { limit, cursor })
    }

    /// The same, for a list whose ids all start with `prefix`.
    pub fn window_of(&self, prefix: &str) -> Result<Window, ApiError> {
        let is_foreign = |name: &&str| self.value(name).is_some_and(|id| !id.starts_with(prefix));
        match ["after_id", "before_id"].into_iter().find(is_foreign) {
            Some(name) => Err(ApiError::invalid_at(name, format_args!("An id here starts with `{prefix}`"))),
            None => self.window(),
        }
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Listing {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let Query(pairs) = Query::try_from_uri(&parts.uri).map_err(|it| ApiError::invalid(it.body_text()))?;
        Ok(Self(pairs))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Refusal> {
        let Path(id) =
            Path::from_request_parts(parts, state).await.map_err(|it| ApiError::invalid(it.body_text()))?;
        Ok(Self(id))
    }
}
