//! Who is asking, and what they may do.

use std::sync::Arc;

use antiphon_protocol::{ApiError, ErrorKind};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use crate::keys::Grant;
use crate::log::clip;
use crate::{Limits, Refusal};

/// The holder of a key, or any local program when the server has none. Handlers extract it.
#[derive(Clone, Debug)]
pub(crate) struct Caller(Arc<Identity>);

#[derive(Debug)]
struct Identity {
    id: Arc<str>,
    workspace: Arc<str>,
    grant: Grant,
}

impl Caller {
    pub fn new(id: &str, grant: Grant) -> Self {
        let workspace = grant.workspace.as_deref().unwrap_or(id).into();
        Self(Arc::new(Identity { id: id.into(), workspace, grant }))
    }

    /// The key's id. It is no secret, survives a restart, and `Access::caller` finds it again.
    pub fn id(&self) -> &Arc<str> {
        &self.0.id
    }

    /// The callers that share a cache, batches and files.
    pub fn workspace(&self) -> &Arc<str> {
        &self.0.workspace
    }

    pub fn limits(&self) -> Limits {
        self.0.grant.limits
    }

    /// Whether the key covers a model, by its id or by an alias that the server's settings give it. The
    /// name in a request does not count, since any `claude-*` name may lead to the default model.
    pub fn may_use(&self, model: &str, aliases: &[String]) -> bool {
        let patterns = &self.0.grant.models;
        let covers = |name: &str| {
            patterns.iter().any(|it| it.strip_suffix('*').map_or(it == name, |start| name.starts_with(start)))
        };
        patterns.is_empty() || covers(model) || aliases.iter().any(|alias| covers(alias))
    }

    pub fn may_use_any_model(&self) -> bool {
        self.0.grant.models.is_empty()
    }

    /// [`may_use`](Self::may_use), as a 403.
    pub fn require_model(&self, model: &str, aliases: &[String]) -> Result<(), ApiError> {
        if self.may_use(model, aliases) {
            return Ok(());
        }
        let allowed = self.0.grant.models.join(", ");
        let message = format!("This API key may not use {}. It may use: {allowed}", clip(model));
        Err(ApiError::new(ErrorKind::Permission, message))
    }

    /// For what shows the traffic of every workspace.
    pub fn require_admin(&self) -> Result<(), ApiError> {
        let message = "This needs an admin key. `antiphon keys create NAME --admin` makes one.";
        self.0.grant.admin.ok_or_else(|| ApiError::new(ErrorKind::Permission, message))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        crate::routes::guarded(parts)
    }
}
