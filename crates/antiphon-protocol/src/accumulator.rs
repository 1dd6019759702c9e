//! Folds a stream's events into the message that the plain call would have returned.
//!
//! Unknown events and deltas are skipped, as the official SDKs skip them. Unlike them, it never lets a
//! cut stream or an unfinished tool call pass for a whole one.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{
    ApiError, Block, Delta, Event, Extra, Message, MessageDelta, StopReason, Usage, UsageDelta, partial_json,
};

/// Why a stream did not yield a whole message.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StreamError {
    /// The server sent an `error` event.
    #[error(transparent)]
    Api(ApiError),
    /// The events ran out before `message_stop`.
    #[error("the stream ended before `message_stop`")]
    Cut,
    /// The events contradict each other, or a call's arguments are not JSON.
    #[error("the stream is malformed: {0}")]
    Malformed(String),
}

/// Builds a [`Message`] from its events, in time linear in their size.
#[derive(Clone, Debug, Default)]
pub struct Accumulator {
    message: Option<Message>,
    /// The arguments of each open call, by block index. They are parsed once, when it closes.
    inputs: BTreeMap<usize, String>,
    /// A block whose arguments broke off.
    unfinished_call: Option<usize>,
    complete: bool,
}

impl Accumulator {
    /// An accumulator that has seen nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next event. After an error, [`Self::into_partial`] has what came before it.
    #[inline]
    pub fn push(&mut self, event: &Event) -> Result<(), StreamError> {
        let message = match (event, &mut self.message) {
            (Event::Error { error, .. }, _) => return Err(StreamError::Api(error.clone())),
            (Event::MessageStart { message, .. }, None) => self.message.insert((**message).clone()),
            (Event::MessageStart { .. }, Some(_)) => return Err(malformed("a second `message_start`")),
            (_, None) => return Ok(()),
            (_, Some(message)) => message,
        };
        match event {
            Event::ContentBlockDelta { index, delta, .. } => {
                let Some(block) = message.content.get_mut(*index) else {
                    return Err(malformed(format!("a delta for block {index}, which never started")));
                };
                match delta {
                    Delta::InputJson { partial_json, .. } if input_of(block).is_some() => {
                        self.inputs.entry(*index).or_default().push_str(partial_json);
                    }
                    _ => extend(block, delta),
                }
            }
            Event::ContentBlockStart { content_block, .. } => start_block(message, content_block),
            Event::ContentBlockStop { index, extra }
                if extra.get("incomplete") == Some(&Value::Bool(true)) =>
            {
                self.set_aside(*index);
            }
            Event::ContentBlockStop { index, .. } => self.close(*index)?,
            Event::MessageDelta { delta, usage, extra } => {
                end_message(message, delta, extra);
                usage.iter().for_each(|totals| overwrite(&mut message.usage, totals));
                self.close_all()?;
            }
            Event::MessageStop { .. } => {
                self.close_all()?;
                self.complete = true;
            }
            _ => {}
        }
        Ok(())
    }

    /// The message so far. A call's arguments appear when its block closes.
    pub fn message(&self) -> Option<&Message> {
        self.message.as_ref()
    }

    /// Whether `message_stop` has come.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// The whole message, or [`StreamError::Cut`].
    pub fn finish(self) -> Result<Message, StreamError> {
        self.message.filter(|_| self.complete).ok_or(StreamError::Cut)
    }

    /// Whatever arrived of the message. The arguments of its last call may be incomplete.
    pub fn into_partial(mut self) -> Option<Message> {
        while let Some(&index) = self.inputs.keys().next() {
            // Malformed arguments stay empty; the rest of the message is still worth having.
            let _ = self.close(index);
        }
        self.message
    }

    fn close(&mut self, index: usize) -> Result<(), StreamError> {
        let Some(json) = self.inputs.remove(&index).filter(|json| !json.trim().is_empty()) else {
            return Ok(());
        };
        let parsed = match serde_json::from_str(&json) {
            Ok(input) => Some(input),
            Err(error) if error.is_eof() => {
                self.unfinished_call = Some(index);
                partial_json::parse(&json)
            }
            Err(error) => {
                return Err(malformed(format!("the arguments in block {index} are not JSON: {error}")));
            }
        };
        let block = self.message.as_mut().and_then(|message| message.content.get_mut(index));
        if let (Some(input), Some(parsed)) = (block.and_then(input_of), parsed) {
            *input = parsed;
        }
        Ok(())
    }

    /// A reply that is cut off at `max_tokens` may never close its last block.
    fn close_all(&mut self) -> Result<(), StreamError> {
        while let Some(&index) = self.inputs.keys().next() {
            self.close(index)?;
        }
        match (self.unfinished_call, self.message().and_then(|message| message.stop_reason.as_ref())) {
            (Some(index), Some(StopReason::ToolUse)) => Err(malformed(format!(
                "the arguments in block {index} break off, yet the reply asks to run them"
            ))),
            _ => Ok(()),
        }
    }

    /// Moves a block that the server will resume out of the content, which frees its index.
    fn set_aside(&mut self, index: usize) {
        let _ = self.close(index);
        self.unfinished_call.take_if(|unfinished| *unfinished == index);
        if let Some(message) = &mut self.message
            && index + 1 == message.content.len()
        {
            let block = message.content.pop();
            message.extra.insert("incomplete_content", serde_json::json!([block]));
        }
    }
}

fn malformed(what: impl Into<String>) -> StreamError {
    StreamError::Malformed(what.into())
}

/// The arguments of a call to the caller's tool or to a server-run one.
fn input_of(block: &mut Block) -> Option<&mut Value> {
    match block {
        Block::ToolUse(call) => Some(&mut call.input),
        Block::Unknown(object) => object.get_mut("input"),
        _ => None,
    }
}

fn start_block(message: &mut Message, block: &Block) {
    if let Block::Unknown(object) = block
        && block.tag() == "fallback"
        && let Some(model) = object.get("to").and_then(|to| to["model"].as_str())
    {
        message.model = model.to_owned();
    }
    message.content.push(block.clone());
}

#[inline]
fn extend(block: &mut Block, delta: &Delta) {
    match (block, delta) {
        (Block::Text(block), Delta::Text { text, .. }) => block.text.push_str(text),
        (Block::Text(block), Delta::Citations { citation, .. }) => {
            block.citations.get_or_insert_default().push(citation.clone());
        }
        (Block::Thinking(block), Delta::Thinking { thinking, .. }) => block.thinking.push_str(thinking),
        (Block::Thinking(block), Delta::Signature { signature, .. }) => {
            block.signature = Some(signature.clone())
        }
        (Block::Unknown(block), Delta::Unknown(fields))
            if delta.tag() == "compaction_delta"
                && block.get("type").is_some_and(|tag| tag == "compaction") =>
        {
            let replaced = fields.iter().filter(|(key, _)| *key != "type");
            block.extend(replaced.map(|(key, value)| (key.clone(), value.clone())));
        }
        _ => {}
    }
}

fn end_message(message: &mut Message, delta: &MessageDelta, beside: &Extra) {
    message.stop_reason = delta.stop_reason.clone();
    message.stop_sequence = delta.stop_sequence.clone();
    message.stop_details = delta.stop_details.clone();
    message.container = delta.container.clone().or(message.container.take());
    for (key, value) in delta.extra.iter().chain(beside.iter()).filter(|(_, value)| !value.is_null()) {
        match key.as_str() {
            "diagnostics" => message.diagnostics = serde_json::from_value(value.clone()).ok(),
            _ => message.extra.insert(key, value.clone()),
        }
    }
}

fn overwrite(usage: &mut Usage, totals: &UsageDelta) {
    /// Only `message_start` speaks for these.
    const FIXED: [&str; 4] = ["cache_creation", "service_tier", "speed", "inference_geo"];

    usage.input_tokens = totals.input_tokens.unwrap_or(usage.input_tokens);
    usage.output_tokens = totals.output_tokens.unwrap_or(usage.output_tokens);
    usage.cache_read_input_tokens = totals.cache_read_input_tokens.or(usage.cache_read_input_tokens);
    usage.cache_creation_input_tokens =
        totals.cache_creation_input_tokens.or(usage.cache_creation_input_tokens);
    for (key, value) in totals.extra.iter() {
        if !value.is_null() && !FIXED.contains(&key.as_str()) {
            usage.extra.insert(key, value.clone());
        }
    }
}
