//! The events of a streamed reply.

use serde_json::Value;

use crate::{ApiError, Block, Extra, Message, StopReason, Usage};

union! {
    /// One server-sent event. [`Event::tag`] is also the name on its `event:` line.
    pub enum Event {
        /// More of the open block.
        ContentBlockDelta {
            /// The block's place in the content.
            index: usize,
            /// What is added.
            delta: Delta,
        } = "content_block_delta",
        /// A block opens.
        ContentBlockStart {
            /// Its place in the content.
            index: usize,
            /// The block, usually empty.
            content_block: Box<Block>,
        } = "content_block_start",
        /// A block closes.
        ContentBlockStop {
            /// Its place in the content.
            index: usize,
        } = "content_block_stop",
        /// The reply begins.
        MessageStart {
            /// The reply with no content, and the usage of its prompt.
            message: Box<Message>,
        } = "message_start",
        /// The reply's outcome.
        MessageDelta {
            /// Why it ended.
            delta: Box<MessageDelta>,
            /// Totals so far, not increments.
            usage: Option<UsageDelta>,
        } = "message_delta",
        /// The reply is complete.
        MessageStop {} = "message_stop",
        /// Keeps the connection alive.
        Ping {} = "ping",
        /// The reply failed, and the stream ends.
        Error {
            /// What went wrong.
            error: ApiError,
        } = "error",
    }
}

union! {
    /// An addition to a block.
    pub enum Delta {
        /// More text.
        Text {
            /// The text.
            text: String,
        } = "text_delta",
        /// More of a call's arguments.
        InputJson {
            /// A fragment of JSON.
            partial_json: String,
        } = "input_json_delta",
        /// More reasoning.
        Thinking {
            /// The reasoning.
            thinking: String,
        } = "thinking_delta",
        /// The signature of a thinking block.
        Signature {
            /// All of it.
            signature: String,
        } = "signature_delta",
        /// One more citation for a text block.
        Citations {
            /// The citation.
            citation: Value,
        } = "citations_delta",
    }
}

record! {
    /// The fields of a [`Message`] that are known only at its end.
    #[derive(Default)]
    pub struct MessageDelta {
        /// Why the reply ended.
        pub stop_reason: Option<StopReason>,
        /// The stop sequence that ended it.
        pub stop_sequence: Option<String>,
        /// More about a refusal.
        pub stop_details: Option<Value>,
        /// The code execution container that was used.
        pub container: Option<Value>,
    }
}

record! {
    /// New totals for a [`Usage`]. `None` leaves a count as it was.
    #[derive(Default)]
    pub struct UsageDelta {
        /// The uncached part of the prompt.
        pub input_tokens: Option<u64>,
        /// The part written to the cache.
        pub cache_creation_input_tokens: Option<u64>,
        /// The part read from the cache.
        pub cache_read_input_tokens: Option<u64>,
        /// The reply so far.
        pub output_tokens: Option<u64>,
    }
}

impl Event {
    /// A `ping` event.
    pub fn ping() -> Self {
        Self::Ping { extra: Extra::default() }
    }

    /// An `error` event.
    pub fn error(error: ApiError) -> Self {
        Self::Error { error, extra: Extra::default() }
    }

    /// The text that this event adds to the reply.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::ContentBlockDelta { delta: Delta::Text { text, .. }, .. } => Some(text),
            Self::ContentBlockStart { content_block, .. } => {
                content_block.as_text().filter(|it| !it.is_empty())
            }
            _ => None,
        }
    }
}

impl From<Usage> for UsageDelta {
    fn from(usage: Usage) -> Self {
        let mut extra = Extra::default();
        usage.extra.iter().for_each(|(key, value)| extra.insert(key, value.clone()));
        Self {
            input_tokens: Some(usage.input_tokens),
            cache_creation_input_tokens: usage.cache_creation_input_tokens,
            cache_read_input_tokens: usage.cache_read_input_tokens,
            output_tokens: Some(usage.output_tokens),
            extra,
        }
    }
}
