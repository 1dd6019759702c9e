//! Turns the bytes of an upstream's reply into steps. It does no I/O, and the steps add up to the same
//! message however the bytes are split.

use antiphon_protocol::{ApiError, Piece, Stop, StopReason};
use serde_json::Value;

use super::calls::Calls;
use super::chunk::{self, Choice, Chunk, Counts, Part, Said};
use super::errors::{self, Fault, Sizes};
use super::prose::Prose;
use super::schemas::Schemas;
use super::sse::Splitter;
use super::upstream::MAX_BYTES;
use crate::backend::Step;

/// For the size of a reply that the upstream does not count.
const BYTES_PER_TOKEN: usize = 4;
/// Engines keep the last few tokens of their window in reserve.
const WINDOW_RESERVE: u64 = 16;

type Batch = Vec<Result<Step, ApiError>>;

/// What a request allows its reply.
pub(super) struct Terms {
    pub sizes: Sizes,
    /// A prompt that the engine counts at this length has been cut to it.
    pub cuts_at: Option<u64>,
    pub stop_sequences: Vec<String>,
    /// Thinking that was not asked for is left out, as a local model's is.
    pub thinks: bool,
    pub is_prefilled: bool,
    pub must_call: bool,
    pub most_calls: usize,
    pub schemas: Schemas,
}

pub(super) struct Reply {
    framing: Framing,
    message: Message,
}

enum Framing {
    Events(Splitter),
    Whole(Vec<u8>),
}

/// The reply so far.
struct Message {
    sizes: Sizes,
    cuts_at: Option<u64>,
    must_call: bool,
    schemas: Schemas,
    prose: Prose,
    calls: Calls,
    outbox: Outbox,
    /// Thinking and text that came once calls had begun. They would break into a call, so they go last.
    late: [String; 2],
    counts: Counts,
    bytes: usize,
    /// Why the reply ended, if the upstream has said.
    stop: Option<Stop>,
    is_refusal: bool,
    has_read_all: bool,
    is_over: bool,
}

struct Outbox {
    steps: Batch,
    thinks: bool,
    /// With `max_tokens: 0`, the one token that the engine had to be asked for is not passed on.
    is_mute: bool,
    /// The text so far, if it has a format to meet.
    text: Option<String>,
}

impl Reply {
    pub fn new(terms: Terms, is_stream: bool) -> Self {
        let message = Message {
            sizes: terms.sizes,
            cuts_at: terms.cuts_at,
            must_call: terms.must_call,
            prose: Prose::new(terms.stop_sequences, terms.is_prefilled),
            calls: Calls::new(terms.most_calls),
            outbox: Outbox {
                steps: Vec::new(),
                thinks: terms.thinks,
                is_mute: terms.sizes.max_tokens == 0,
                text: terms.schemas.format.is_some().then(String::new),
            },
            schemas: terms.schemas,
            late: Default::default(),
            counts: Counts::default(),
            bytes: 0,
            stop: None,
            is_refusal: false,
            has_read_all: false,
            is_over: false,
        };
        let framing =
            if is_stream { Framing::Events(Splitter::default()) } else { Framing::Whole(Vec::new()) };
        Self { framing, message }
    }

    /// Whether the last step has been given.
    pub fn is_over(&self) -> bool {
        self.message.is_over
    }

    /// Whether the upstream has said that its stream is complete.
    pub fn has_read_all(&self) -> bool {
        self.message.has_read_all
    }

    /// The steps that some more of the body yields.
    pub fn read(&mut self, bytes: &[u8]) -> Batch {
        let message = &mut self.message;
        let held = match &mut self.framing {
            Framing::Events(events) => {
                events.split(bytes, |data| message.event(data));
                events.held()
            }
            Framing::Whole(body) => {
                body.extend_from_slice(bytes);
                body.len()
            }
        };
        if held.max(message.bytes) > MAX_BYTES {
            message.fail(errors::oversized());
        }
        std::mem::take(&mut message.outbox.steps)
    }

    /// The last steps, once the body has ended, or has broken off with an error.
    pub fn end(&mut self, error: Option<ApiError>) -> Batch {
        let message = &mut self.message;
        match (&mut self.framing, error) {
            (Framing::Whole(_), Some(error)) => message.fail(error),
            (Framing::Whole(body), None) => match message.chunk(body, true) {
                Ok(()) => message.finish(),
                Err(error) => message.fail(error),
            },
            (Framing::Events(events), error) => {
                // The last event may lack its blank line. If it lacks more, the stream was cut.
                events.split(b"\n\n", |data| {
                    if data == b"[DONE]" || serde_json::from_slice::<Chunk>(data).is_ok() {
                        message.event(data);
                    }
                });
                match message.stop {
                    Some(_) => message.finish(),
                    None => message
                        .fail(error.unwrap_or_else(|| errors::down("ended its stream before the reply"))),
                }
            }
        }
        std::mem::take(&mut message.outbox.steps)
    }
}

impl Message {
    fn event(&mut self, data: &[u8]) {
        if self.is_over {
            return;
        }
        if data == b"[DONE]" {
            self.has_read_all = true;
            self.finish();
        } else if let Err(error) = self.chunk(data, false) {
            self.fail(error);
        }
    }

    fn chunk(&mut self, json: &[u8], is_whole: bool) -> Result<(), ApiError> {
        let chunk: Chunk = serde_json::from_slice(json).map_err(|why| errors::malformed(&why))?;
        if let Some(error) = chunk.error {
            return Err(Fault::of_json(error.get().as_bytes()).into_refusal(self.sizes).error);
        }
        let counts = chunk.counts(self.counts);
        if let Some(limit) = self.cuts_at.filter(|&limit| counts.prompt >= Some(limit)) {
            return Err(ApiError::prompt_too_long(self.sizes.estimate.max(limit.saturating_add(1)), limit));
        }
        if let Some(prompt_tokens) = counts.prompt
            && (counts.prompt, counts.cached) != (self.counts.prompt, self.counts.cached)
        {
            self.outbox.steps.push(Ok(Step::Measured { prompt_tokens, cached: counts.cached.unwrap_or(0) }));
        }
        self.counts = counts;
        match chunk.choices.into_iter().flatten().next() {
            Some(choice) => self.choice(choice, is_whole),
            None if is_whole => Err(errors::malformed(&"it has no `choices`")),
            None => Ok(()),
        }
    }

    fn choice(&mut self, choice: Choice, is_whole: bool) -> Result<(), ApiError> {
        // A stream's chunks may repeat the whole message so far.
        if let Some(said) = if is_whole { choice.message } else { choice.delta } {
            self.said(said, is_whole)?;
        }
        self.stop =
            Some(match (choice.finish_reason.as_deref(), choice.stop_reason.or(choice.matched_stop)) {
                (None | Some(""), _) => return Ok(()),
                (Some(reason @ ("abort" | "error")), _) => {
                    return Err(ApiError::internal(format!("The upstream gave up on the reply: {reason}")));
                }
                (Some("length"), _) => StopReason::MaxTokens.into(),
                (Some("model_length"), _) => StopReason::ModelContextWindowExceeded.into(),
                (Some("content_filter"), _) => StopReason::Refusal.into(),
                (_, Some(Value::String(sequence))) if self.prose.is_stop_sequence(&sequence) => {
                    stopped_at(sequence)
                }
                _ => StopReason::EndTurn.into(),
            });
        Ok(())
    }

    fn said(&mut self, said: Said, is_whole: bool) -> Result<(), ApiError> {
        let malformed = |why: serde_json::Error| errors::malformed(&why);
        // Some servers give both.
        self.think(said.reasoning_content.filter(|it| !it.is_empty()).or(said.reasoning));
        match said.content {
            Some(parts) if parts.get().starts_with('[') => {
                for part in serde_json::from_str::<Vec<Part>>(parts.get()).map_err(malformed)? {
                    part.thinking.into_iter().flatten().for_each(|thought| self.think(thought.text));
                    self.say(part.text);
                }
            }
            content => self.say(content.map(chunk::text).transpose().map_err(malformed)?),
        }
        self.is_refusal |= said.refusal.as_ref().is_some_and(|it| !it.is_empty());
        self.say(said.refusal);
        for fragment in said.tool_calls.into_iter().flatten().take_while(|_| !self.is_over) {
            let give = &mut |piece| self.outbox.give(piece);
            self.prose.flush(give);
            self.bytes += self.calls.push(fragment, is_whole, give)?;
        }
        Ok(())
    }

    fn think(&mut self, text: Option<String>) {
        let Some(text) = text.filter(|it| !it.is_empty() && !self.is_over) else { return };
        self.bytes += text.len();
        if self.calls.any() {
            self.late[0].push_str(&text);
        } else {
            self.prose.follows_thinking();
            self.outbox.give(Piece::Thinking(text));
        }
    }

    fn say(&mut self, text: Option<String>) {
        let Some(text) = text.filter(|it| !it.is_empty() && !self.is_over) else { return };
        self.bytes += text.len();
        if self.calls.any() {
            self.late[1].push_str(&text);
        } else if let Some(sequence) = self.prose.push(text, &mut |piece| self.outbox.give(piece)) {
            self.stop = Some(stopped_at(sequence));
            self.finish();
        }
    }

    fn finish(&mut self) {
        if std::mem::replace(&mut self.is_over, true) {
            return;
        }
        let give = &mut |piece| self.outbox.give(piece);
        self.calls.flush(give);
        let [thinking, text] = std::mem::take(&mut self.late);
        if !thinking.is_empty() {
            give(Piece::Thinking(thinking));
        }
        self.prose.push(text, give);
        self.prose.flush(give);
        let guess = self.bytes.div_ceil(BYTES_PER_TOKEN).max(1) as u64;
        let output_tokens = self.counts.output.unwrap_or(guess.min(self.sizes.max_tokens));
        let output_tokens = if self.outbox.is_mute { 0 } else { output_tokens };
        let stop = self.verdict();
        self.outbox.steps.push(Ok(Step::Finished { stop, output_tokens }));
    }

    /// Engines report `tool_calls` for a call that the limit cut off, so their word is not enough.
    fn verdict(&mut self) -> Stop {
        let stop = self.stop.take().unwrap_or(StopReason::EndTurn.into());
        let Counts { prompt, output, .. } = self.counts;
        let is_spent = output.is_some_and(|output| output >= self.sizes.max_tokens);
        let used = prompt.unwrap_or(0).saturating_add(output.unwrap_or(0)).saturating_add(WINDOW_RESERVE);
        let is_full = !is_spent && self.sizes.window.is_some_and(|window| used >= window);
        let is_cut_off =
            stop.reason == StopReason::MaxTokens || !self.calls.are_sound() || self.calls.any() && is_spent;
        Stop::from(match stop.reason {
            _ if self.outbox.is_mute => StopReason::MaxTokens,
            StopReason::Refusal => StopReason::Refusal,
            _ if is_cut_off && is_full => StopReason::ModelContextWindowExceeded,
            _ if is_cut_off => StopReason::MaxTokens,
            StopReason::EndTurn if self.is_refusal => StopReason::Refusal,
            StopReason::EndTurn if !self.keeps_terms() => StopReason::SchemaEnforcementFailed,
            _ => return stop,
        })
    }

    fn keeps_terms(&self) -> bool {
        let text = self.outbox.text.as_deref().unwrap_or_default();
        (self.calls.any() || !self.must_call) && self.schemas.are_met(&self.calls, text)
    }

    fn fail(&mut self, error: ApiError) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.outbox.steps.push(Err(error));
        }
    }
}

impl Outbox {
    fn give(&mut self, piece: Piece) {
        if let (Some(text), Piece::Text(more)) = (&mut self.text, &piece) {
            text.push_str(more);
        }
        if !self.is_mute && (self.thinks || !matches!(piece, Piece::Thinking(_))) {
            self.steps.push(Ok(Step::Piece(piece)));
        }
    }
}

fn stopped_at(sequence: String) -> Stop {
    Stop { reason: StopReason::StopSequence, sequence: Some(sequence) }
}
