//! Which model, and so which backend, a name stands for.

use std::sync::Arc;

use antiphon_protocol::ApiError;

use crate::Model;
use crate::backend::Backend;
use crate::log::clip;

pub(crate) struct Catalog {
    backend: Arc<dyn Backend>,
    /// The first is the default.
    models: Vec<Model>,
}

impl Catalog {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { models: backend.models(), backend }
    }

    pub fn alias(&mut self, name: String) {
        if let Some(default) = self.models.first_mut() {
            default.aliases.push(name);
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub fn models(&self) -> &[Model] {
        &self.models
    }

    /// A `claude-*` id that no model claims goes to the default, so that examples run as written.
    pub fn find(&self, name: &str) -> Result<&Model, ApiError> {
        let claims = |model: &&Model| model.id() == name || model.aliases.iter().any(|alias| alias == name);
        let default = self.models.first().filter(|_| name.starts_with("claude-"));
        let model = self.models.iter().find(claims).or(default);
        model.ok_or_else(|| ApiError::not_found(format!("model: {}", clip(name))))
    }
}
