//! Tool definitions, and the choice among them.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{CacheControl, Extra, JsonObject, Ttl};

/// An entry of a request's `tools`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Tool {
    /// One that the caller defines and runs.
    Custom(CustomTool),
    /// One that Anthropic defines, named by a dated `type`.
    Builtin(BuiltinTool),
}

record! {
    /// A tool that the caller defines and runs.
    #[derive(Default)]
    pub struct CustomTool {
        /// What the model calls it.
        pub name: String,
        /// What it does, and when to use it.
        pub description: Option<String>,
        /// The JSON Schema of its arguments: an object.
        pub input_schema: Value,
        /// Whether arguments are guaranteed to match the schema.
        pub strict: Option<bool>,
        /// Whether it stays out of the prompt until a `tool_reference` loads it.
        pub defer_loading: Option<bool>,
        /// Whether arguments stream without being checked first.
        pub eager_input_streaming: Option<bool>,
        /// Sample arguments.
        pub input_examples: Option<Vec<Value>>,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

record! {
    /// A tool that Anthropic defines. Its own settings are in `extra`.
    #[derive(Default)]
    pub struct BuiltinTool {
        /// Such as `web_search_20250305`.
        pub kind: String = "type",
        /// What the model calls it. A set of tools has no name.
        pub name: Option<String>,
        /// Whether it stays out of the prompt until a `tool_reference` loads it.
        pub defer_loading: Option<bool>,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

impl Tool {
    /// A custom tool.
    pub fn new(name: impl Into<String>, description: impl Into<String>, input_schema: Value) -> Self {
        let description = Some(description.into());
        Self::Custom(CustomTool { name: name.into(), description, input_schema, ..CustomTool::default() })
    }

    /// What the model calls it.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Custom(tool) => Some(&tool.name),
            Self::Builtin(tool) => tool.name.as_deref(),
        }
    }

    /// The definition, if this is a custom tool.
    pub fn as_custom(&self) -> Option<&CustomTool> {
        match self {
            Self::Custom(tool) => Some(tool),
            Self::Builtin(_) => None,
        }
    }

    /// Whether it stays out of the prompt until a `tool_reference` loads it.
    pub fn is_deferred(&self) -> bool {
        let (Self::Custom(CustomTool { defer_loading, .. })
        | Self::Builtin(BuiltinTool { defer_loading, .. })) = self;
        *defer_loading == Some(true)
    }

    /// The lifetime of this tool's cache marker, if it has one.
    pub fn marker(&self) -> Option<Ttl> {
        let (Self::Custom(CustomTool { cache_control, .. })
        | Self::Builtin(BuiltinTool { cache_control, .. })) = self;
        cache_control.as_ref().map(CacheControl::lifetime)
    }

    /// Sets or clears the cache marker.
    pub fn set_cache_control(&mut self, marker: Option<CacheControl>) {
        let (Self::Custom(CustomTool { cache_control, .. })
        | Self::Builtin(BuiltinTool { cache_control, .. })) = self;
        *cache_control = marker;
    }
}

impl<'de> Deserialize<'de> for Tool {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = JsonObject::deserialize(deserializer)?;
        match object.get("type").and_then(Value::as_str) {
            None | Some("custom") => CustomTool::deserialize(object).map(Self::Custom),
            Some(_) => BuiltinTool::deserialize(object).map(Self::Builtin),
        }
        .map_err(D::Error::custom)
    }
}

union! {
    /// Whether the model must call a tool.
    pub enum ToolChoice {
        /// The model decides.
        Auto {
            /// At most one call.
            disable_parallel_tool_use: Option<bool>,
        } = "auto",
        /// It must call some tool.
        Any {
            /// Exactly one call.
            disable_parallel_tool_use: Option<bool>,
        } = "any",
        /// It must call this tool.
        Tool {
            /// The tool.
            name: String,
            /// Exactly one call.
            disable_parallel_tool_use: Option<bool>,
        } = "tool",
        /// It must call none.
        None {} = "none",
    }
}

impl ToolChoice {
    /// The model decides.
    pub fn auto() -> Self {
        Self::Auto { disable_parallel_tool_use: None, extra: Extra::default() }
    }

    /// The model must call some tool.
    pub fn any() -> Self {
        Self::Any { disable_parallel_tool_use: None, extra: Extra::default() }
    }

    /// The model must call this tool.
    pub fn tool(name: impl Into<String>) -> Self {
        Self::Tool { name: name.into(), disable_parallel_tool_use: None, extra: Extra::default() }
    }

    /// The model must call no tool.
    pub fn none() -> Self {
        Self::None { extra: Extra::default() }
    }

    /// Whether the reply must be a call.
    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Any { .. } | Self::Tool { .. })
    }

    /// Whether one reply may hold several calls.
    pub fn allows_parallel(&self) -> bool {
        match self {
            Self::Auto { disable_parallel_tool_use, .. }
            | Self::Any { disable_parallel_tool_use, .. }
            | Self::Tool { disable_parallel_tool_use, .. } => *disable_parallel_tool_use != Some(true),
            Self::None { .. } | Self::Unknown(_) => true,
        }
    }
}
