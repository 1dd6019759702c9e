//! What a run reports as it goes: one stream for a terminal, a log and a test.

use std::fmt;

use antiphon_client::Message;
use antiphon_client::protocol::{ToolResult, ToolUse};
use serde::Serialize;

/// A step of a run. It serialises as a JSON object with a `type`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// More of the model's text.
    Text {
        /// The piece, exactly as the model wrote it.
        text: String,
    },
    /// More of the model's reasoning.
    Thinking {
        /// The piece.
        text: String,
    },
    /// A reply is complete.
    Reply {
        /// The reply. Its `usage` shows what was read from the cache.
        message: Box<Message>,
        /// In US dollars, if the model has a known price.
        cost: Option<f64>,
    },
    /// The reply in progress is void, and will be asked for again.
    Retry {
        /// What went wrong with it.
        reason: String,
    },
    /// A call was approved, and is about to start.
    ToolCall {
        /// The call.
        call: ToolUse,
    },
    /// A call has its answer, whether or not it ran. These come in order of completion.
    ToolResult {
        /// What the model is told.
        result: ToolResult,
    },
    /// A request read less from the cache than the one before it left there.
    CacheMiss {
        /// How much less.
        tokens: u64,
        /// What changed.
        cause: MissCause,
    },
    /// The model was warned that it is repeating itself.
    Repeating {
        /// How many turns in a row made the same calls.
        times: u32,
    },
    /// Older turns were replaced by a summary.
    Compacted {
        /// The estimated size of the prompt before.
        tokens_before: u64,
        /// The same afterwards.
        tokens_after: u64,
    },
    /// Something happened in a subagent.
    Subagent {
        /// The id of the call that started it.
        call_id: String,
        /// What happened.
        event: Box<Event>,
    },
}

/// Why the cache missed. Turns are only ever appended, so they are never the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MissCause {
    /// Another model.
    Model,
    /// A tool was added, removed or edited.
    Tools,
    /// Another system prompt, such as one with the time in it.
    System,
    /// Another setting for thinking, effort, tool choice or output format.
    Settings,
    /// The agent changed nothing: the server let the entry go.
    Expired,
}

impl fmt::Display for MissCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Model => "the model changed",
            Self::Tools => "the tools changed",
            Self::System => "the system prompt changed",
            Self::Settings => "thinking, effort, tool choice or output format changed",
            Self::Expired => "the server no longer had the entry",
        })
    }
}
