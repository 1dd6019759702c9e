//! The one way to produce a reply: a backend yields pieces, and the writer turns them into events.
//!
//! Whatever the pieces, the events are well ordered, ids are fresh, and every block is one that the API
//! accepts when it is sent back. A plain reply is these events folded by the accumulator.

use serde_json::json;

use crate::{
    Block, Delta, Diagnostics, Event, Extra, Message, MessageDelta, StopReason, ThinkingDisplay, Usage,
    signature,
};

/// Hidden reasoning sends an empty delta after this many bytes, because clients give up on a stream
/// that only pings.
const HIDDEN_BYTES_PER_DELTA: usize = 256;

/// The next bit of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// Text.
    Text(String),
    /// Reasoning.
    Thinking(String),
    /// A call begins.
    ToolCall {
        /// The tool.
        name: String,
    },
    /// A fragment of the open call's arguments. Only blank pieces may come between it and the call.
    ToolInput(String),
}

/// Why a backend stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    /// The reason.
    pub reason: StopReason,
    /// The stop sequence that matched.
    pub sequence: Option<String>,
}

impl From<StopReason> for Stop {
    fn from(reason: StopReason) -> Self {
        Self { reason, sequence: None }
    }
}

/// A random id in the API's form, such as `msg_` or `req_` and 24 letters and digits.
pub fn fresh_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

/// Writes one reply: [`start`](Self::start), any number of [`push`](Self::push), then
/// [`finish`](Self::finish).
pub struct EventWriter {
    ids: Box<dyn FnMut(&str) -> String + Send + Sync>,
    message_id: String,
    model: String,
    shows_thinking: bool,
    diagnostics: Option<Diagnostics>,
    open: Option<Kind>,
    /// The index of the open block, or else of the next one.
    index: usize,
    /// Whitespace that opens a block only if more than whitespace follows it.
    held: Option<(Kind, String)>,
    reasoning: String,
    has_calls: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Thinking,
    Call,
}

impl EventWriter {
    /// A writer for a reply from `model`, with random ids.
    pub fn new(model: impl Into<String>) -> Self {
        Self::with_ids(model, fresh_id)
    }

    /// A writer that asks `ids` for each id, giving it the prefix `msg_` or `toolu_`.
    pub fn with_ids(
        model: impl Into<String>,
        mut ids: impl FnMut(&str) -> String + Send + Sync + 'static,
    ) -> Self {
        Self {
            message_id: ids("msg_"),
            ids: Box::new(ids),
            model: model.into(),
            shows_thinking: true,
            diagnostics: None,
            open: None,
            index: 0,
            held: None,
            reasoning: String::new(),
            has_calls: false,
        }
    }

    /// Applies the request's `thinking.display`. Reasoning is shown unless it is `omitted`.
    #[must_use]
    pub fn display(self, display: Option<&ThinkingDisplay>) -> Self {
        Self { shows_thinking: display != Some(&ThinkingDisplay::Omitted), ..self }
    }

    /// Sets the reply's `diagnostics`.
    #[must_use]
    pub fn diagnostics(self, diagnostics: Option<Diagnostics>) -> Self {
        Self { diagnostics, ..self }
    }

    /// The id of the reply.
    pub fn message_id(&self) -> &str {
        &self.message_id
    }

    /// The `message_start` event, with the usage of the prompt.
    pub fn start(&self, usage: Usage) -> Event {
        let message = Message::new(&self.message_id, &self.model, usage);
        let message = Box::new(Message { diagnostics: self.diagnostics.clone(), ..message });
        Event::MessageStart { message, extra: Extra::default() }
    }

    /// The events for one piece: none, if it is held back.
    pub fn push(&mut self, piece: Piece) -> Vec<Event> {
        let mut events = Vec::new();
        self.push_to(piece, &mut events);
        events
    }

    /// Like [`push`](Self::push), but adds to a list that the caller can use again.
    pub fn push_to(&mut self, piece: Piece, events: &mut Vec<Event>) {
        let extra = Extra::default();
        match piece {
            Piece::Text(text) => {
                if let Some(text) = self.admit(Kind::Text, text, events) {
                    events.push(self.delta(Delta::Text { text, extra }));
                }
            }
            Piece::Thinking(text) => {
                let admitted = self.admit(Kind::Thinking, text, events);
                if let Some(thinking) = admitted.and_then(|text| self.think(text)) {
                    events.push(self.delta(Delta::Thinking { thinking, extra }));
                }
            }
            Piece::ToolCall { name } => {
                let mut call =
                    crate::ToolUse { id: (self.ids)("toolu_"), name, input: json!({}), ..Default::default() };
                call.extra.insert("caller", json!({"type": "direct"}));
                self.has_calls = true;
                self.open(Kind::Call, Block::ToolUse(call), events);
                events.push(self.delta(Delta::InputJson { partial_json: String::new(), extra }));
            }
            Piece::ToolInput(partial_json) => {
                debug_assert!(self.open == Some(Kind::Call), "arguments came outside a call");
                if self.open == Some(Kind::Call) && !partial_json.is_empty() {
                    events.push(self.delta(Delta::InputJson { partial_json, extra }));
                }
            }
        }
    }

    /// The closing events. `usage` is the total, input included, since some clients read it only here.
    /// A reply that made calls and then ended its turn stops with `tool_use`.
    pub fn finish(mut self, stop: Stop, usage: Usage) -> Vec<Event> {
        let mut events = Vec::new();
        self.close(&mut events);
        let reason = match stop.reason {
            StopReason::EndTurn if self.has_calls => StopReason::ToolUse,
            reason => reason,
        };
        let delta = Box::new(MessageDelta {
            stop_reason: Some(reason),
            stop_sequence: stop.sequence,
            extra: Extra::with_nulls(),
            ..MessageDelta::default()
        });
        events.push(Event::MessageDelta { delta, usage: Some(usage.into()), extra: Extra::default() });
        events.push(Event::MessageStop { extra: Extra::default() });
        events
    }

    /// Makes sure that a block of `kind` is open for `text`, and returns what to add to it now.
    fn admit(&mut self, kind: Kind, text: String, events: &mut Vec<Event>) -> Option<String> {
        if text.is_empty() {
            return None;
        }
        let mut held = self.held.take().filter(|(of, _)| *of == kind).map_or_default(|(_, held)| held);
        if self.open == Some(kind) {
            return Some(text);
        }
        held.push_str(&text);
        if text.trim().is_empty() {
            self.held = Some((kind, held));
            return None;
        }
        self.open(kind, if kind == Kind::Text { Block::text("") } else { Block::thinking("", "") }, events);
        Some(held)
    }

    /// Keeps reasoning for the signature, and returns what to show of it.
    fn think(&mut self, text: String) -> Option<String> {
        let before = self.reasoning.len() / HIDDEN_BYTES_PER_DELTA;
        self.reasoning.push_str(&text);
        if self.shows_thinking {
            return Some(text);
        }
        (self.reasoning.len() / HIDDEN_BYTES_PER_DELTA > before).then(String::new)
    }

    fn open(&mut self, kind: Kind, block: Block, events: &mut Vec<Event>) {
        self.close(events);
        self.held = None;
        self.open = Some(kind);
        let content_block = Box::new(block);
        events.push(Event::ContentBlockStart { index: self.index, content_block, extra: Extra::default() });
    }

    fn close(&mut self, events: &mut Vec<Event>) {
        let Some(kind) = self.open.take() else { return };
        if kind == Kind::Thinking {
            let signature = signature::sign(&std::mem::take(&mut self.reasoning));
            events.push(self.delta(Delta::Signature { signature, extra: Extra::default() }));
        }
        events.push(Event::ContentBlockStop { index: self.index, extra: Extra::default() });
        self.index += 1;
    }

    fn delta(&self, delta: Delta) -> Event {
        Event::ContentBlockDelta { index: self.index, delta, extra: Extra::default() }
    }
}
