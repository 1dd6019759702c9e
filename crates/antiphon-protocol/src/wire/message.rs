//! The reply, and what it says about tokens and the cache.

use std::fmt;

use serde_json::Value;

use crate::{Block, Extra, Role, ToolUse};

record! {
    /// The model's reply. It displays as its text.
    pub struct Message = "message" {
        /// Unique to this reply.
        pub id: String,
        /// Always the assistant.
        pub role: Role,
        /// Who answered.
        pub model: String,
        /// What was said. It may be empty, or begin with thinking.
        pub content: Vec<Block>,
        /// Why the reply ended; `None` while it is streaming.
        pub stop_reason: Option<StopReason>,
        /// The stop sequence that ended it.
        pub stop_sequence: Option<String>,
        /// More about a refusal.
        pub stop_details: Option<Value>,
        /// The tokens spent.
        pub usage: Usage,
        /// The code execution container that was used.
        pub container: Option<Value>,
        /// Why the cache missed, if the request asked.
        pub diagnostics: Option<Diagnostics>,
    }
}

open_enum! {
    /// Why a reply ended.
    pub enum StopReason {
        /// The model finished.
        EndTurn = "end_turn",
        /// It waits for the results of its calls.
        ToolUse = "tool_use",
        /// It was cut off at `max_tokens`, perhaps inside a call.
        MaxTokens = "max_tokens",
        /// It wrote a stop sequence.
        StopSequence = "stop_sequence",
        /// A server-run tool loop paused; send the reply back to go on.
        PauseTurn = "pause_turn",
        /// It declined.
        Refusal = "refusal",
        /// It was cut off by the end of the context window.
        ModelContextWindowExceeded = "model_context_window_exceeded",
        /// The output missed its schema.
        SchemaEnforcementFailed = "schema_enforcement_failed",
        /// The server summarised the conversation.
        Compaction = "compaction",
        /// The server's time limit ran out.
        ServerTimeout = "server_timeout",
    }
}

record! {
    /// The tokens that a request spent.
    #[derive(Default)]
    pub struct Usage {
        /// The part of the prompt that was neither read from the cache nor written to it.
        pub input_tokens: u64,
        /// The part written to the cache.
        pub cache_creation_input_tokens: Option<u64>,
        /// The part read from the cache.
        pub cache_read_input_tokens: Option<u64>,
        /// The written part, by lifetime.
        pub cache_creation: Option<CacheCreation>,
        /// The reply, with its thinking.
        pub output_tokens: u64,
        /// `standard`, `priority` or `batch`.
        pub service_tier: Option<String>,
    }
}

record! {
    /// Tokens written to the cache, by lifetime.
    #[derive(Default)]
    pub struct CacheCreation {
        /// For five minutes.
        pub ephemeral_5m_input_tokens: u64,
        /// For one hour.
        pub ephemeral_1h_input_tokens: u64,
    }
}

record! {
    /// A reply's `diagnostics`.
    #[derive(Default)]
    pub struct Diagnostics {
        /// `None` while the comparison is still running.
        pub cache_miss_reason: Option<CacheMiss>,
    }
}

record! {
    /// Why a request could not read all that the previous one cached.
    pub struct CacheMiss {
        /// Where the two part.
        pub kind: CacheMissKind = "type",
        /// An estimate of the tokens lost.
        pub cache_missed_input_tokens: Option<u64>,
    }
}

open_enum! {
    /// Where two requests part.
    pub enum CacheMissKind {
        /// In `model` or `speed`.
        ModelChanged = "model_changed",
        /// In `tools`.
        ToolsChanged = "tools_changed",
        /// In `system`.
        SystemChanged = "system_changed",
        /// In `messages`.
        MessagesChanged = "messages_changed",
        /// The server has no record of the previous reply.
        PreviousMessageNotFound = "previous_message_not_found",
        /// There is no verdict, as when `thinking` or `tool_choice` changed.
        Unavailable = "unavailable",
    }
}

record! {
    /// The answer of `count_tokens`.
    #[derive(Default)]
    pub struct TokenCount {
        /// The size of the prompt.
        pub input_tokens: u64,
    }
}

impl Message {
    /// A reply with no content yet. Like the API's, it writes its idle fields as `null`.
    pub fn new(id: impl Into<String>, model: impl Into<String>, usage: Usage) -> Self {
        Self {
            id: id.into(),
            role: Role::Assistant,
            model: model.into(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            stop_details: None,
            usage,
            container: None,
            diagnostics: None,
            extra: Extra::with_nulls(),
        }
    }

    /// The text blocks, joined.
    pub fn text(&self) -> String {
        self.to_string()
    }

    /// The calls to the caller's tools. Run them only if the stop reason is [`StopReason::ToolUse`].
    pub fn tool_uses(&self) -> impl Iterator<Item = &ToolUse> {
        self.content.iter().filter_map(Block::as_tool_use)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.content.iter().filter_map(Block::as_text).try_for_each(|text| f.write_str(text))
    }
}

impl Usage {
    /// The usage of a request that did not touch the cache.
    pub fn new(input_tokens: u64, output_tokens: u64) -> Self {
        Self {
            input_tokens,
            cache_creation_input_tokens: Some(0),
            cache_read_input_tokens: Some(0),
            cache_creation: Some(CacheCreation::default()),
            output_tokens,
            service_tier: Some("standard".into()),
            extra: Extra::default(),
        }
    }

    /// The tokens read from the cache.
    pub fn cache_read(&self) -> u64 {
        self.cache_read_input_tokens.unwrap_or(0)
    }

    /// The tokens written to the cache.
    pub fn cache_written(&self) -> u64 {
        self.cache_creation_input_tokens.unwrap_or(0)
    }

    /// The size of the whole prompt: uncached, read and written.
    pub fn prompt_tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.cache_read()).saturating_add(self.cache_written())
    }
}
