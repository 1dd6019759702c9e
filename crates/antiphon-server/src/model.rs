//! A model as the server sees it: its names, its limits and the rules that its requests must meet.

use antiphon_protocol::ModelInfo;
use serde_json::{Value, json};

/// A model that a backend offers.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) info: ModelInfo,
    pub(crate) aliases: Vec<String>,
    pub(crate) window: u64,
}

/// What an open-weight model can do beyond text, tools and structured output.
#[derive(Clone, Copy, Debug, Default)]
pub struct Abilities {
    /// It can reason before it answers.
    pub thinking: bool,
    /// It takes images.
    pub images: bool,
}

impl Model {
    /// A model that is judged by its own abilities, so that prefill, sampling and forced tools are all
    /// accepted. `window` is the context that is really served.
    pub fn open_weight(id: impl Into<String>, window: u64, abilities: Abilities) -> Self {
        let id = id.into();
        let name = id.rsplit('/').next().unwrap_or(&id);
        let info = ModelInfo {
            max_input_tokens: Some(window),
            max_tokens: Some(window),
            capabilities: Some(abilities.capabilities()),
            // The API's value for a release date that is not known.
            ..ModelInfo::new(&id, name, "1970-01-01T00:00:00Z")
        };
        Self { info, aliases: Vec::new(), window }
    }

    /// Adds a name that the model answers to.
    #[must_use]
    pub fn alias(mut self, name: impl Into<String>) -> Self {
        self.aliases.push(name.into());
        self
    }

    /// The name that replies carry.
    pub fn id(&self) -> &str {
        &self.info.id
    }
}

impl Abilities {
    fn capabilities(self) -> Value {
        let flag = |supported: bool| json!({"supported": supported});
        let thinks = flag(self.thinking);
        json!({
            "async_tools": flag(false),
            "batch": flag(false),
            "citations": flag(false),
            "code_execution": flag(false),
            "context_management": flag(false),
            "effort": {
                "supported": self.thinking,
                "low": thinks, "medium": thinks, "high": thinks, "xhigh": thinks, "max": thinks,
            },
            "image_input": flag(self.images),
            "pdf_input": flag(false),
            "server_tools": {"supported": false, "code_execution": flag(false), "web_search": flag(false)},
            "structured_outputs": flag(true),
            "thinking": {
                "supported": self.thinking,
                "types": {
                    "adaptive": thinks, "enabled": thinks, "disabled": flag(true), "between_tools": flag(false),
                },
            },
        })
    }
}
