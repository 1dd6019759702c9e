//! A model as the server sees it: its names, its limits and the rules that its requests must meet.

use antiphon_protocol::{ApiError, ClaudeModel, ModelInfo, Rules};
use serde_json::{Value, json};

use crate::backend::Prompt;

/// A model that a backend offers.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) info: ModelInfo,
    pub(crate) aliases: Vec<String>,
    pub(crate) window: u64,
    judge: Judge,
}

/// The owned form of [`Rules`].
#[derive(Clone, Debug)]
enum Judge {
    Local,
    General,
    Claude(Box<ClaudeModel>),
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
        let mut model = Self::new(&id.into(), window, window, Judge::Local);
        model.info.capabilities = Some(abilities.capabilities());
        model
    }

    /// An open-weight model on an upstream, which may not say what its window is.
    pub(crate) fn upstream(id: &str, window: Option<u64>, abilities: Abilities) -> Self {
        let mut model = Self::open_weight(id, window.unwrap_or(u64::MAX), abilities);
        (model.info.max_input_tokens, model.info.max_tokens) = (window, window);
        model
    }

    /// A stand-in for a Claude model, with its names, limits and rules.
    pub(crate) fn claude(model: &ClaudeModel) -> Self {
        let judge = Judge::Claude(Box::new(model.clone()));
        let unnamed = Self::new(&model.id, model.context_window, model.max_output_tokens, judge);
        Self { aliases: model.aliases.clone(), ..unnamed }
    }

    /// A stand-in for any Claude model, with the rules that they all share.
    pub(crate) fn any_claude(id: &str) -> Self {
        Self::new(id, 1_000_000, 128_000, Judge::General)
    }

    fn new(id: &str, window: u64, max_tokens: u64, judge: Judge) -> Self {
        let name = id.rsplit('/').next().unwrap_or(id);
        // The epoch is the API's value for a release date that is not known.
        let info = ModelInfo::new(id, name, "1970-01-01T00:00:00Z");
        let info = ModelInfo { max_input_tokens: Some(window), max_tokens: Some(max_tokens), ..info };
        Self { info, aliases: Vec::new(), window, judge }
    }

    /// The name that replies carry.
    pub fn id(&self) -> &str {
        &self.info.id
    }

    /// Refuses a prompt that is known to exceed the window.
    pub(crate) fn check_fit(&self, prompt: &dyn Prompt) -> Result<(), ApiError> {
        if prompt.tokens() > self.window && !prompt.is_estimate() {
            return Err(ApiError::prompt_too_long(prompt.tokens(), self.window));
        }
        Ok(())
    }

    pub(crate) fn rules(&self) -> Rules<'_> {
        match &self.judge {
            Judge::Local => Rules::Local,
            Judge::General => Rules::General,
            Judge::Claude(model) => Rules::Claude(model),
        }
    }
}

impl Abilities {
    fn capabilities(self) -> Value {
        let flag = |supported: bool| json!({"supported": supported});
        let thinks = flag(self.thinking);
        json!({
            "async_tools": flag(false),
            "batch": flag(true),
            "citations": flag(false),
            "code_execution": flag(false),
            "context_management": {
                "supported": true,
                "clear_thinking_20251015": flag(true),
                "clear_tool_uses_20250919": flag(false),
                "compact_20260112": flag(false),
            },
            "effort": {
                "supported": self.thinking,
                "low": thinks, "medium": thinks, "high": thinks, "xhigh": thinks, "max": thinks,
            },
            "image_input": flag(self.images),
            "pdf_input": flag(true),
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
