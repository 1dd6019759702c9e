//! One scripted answer, and the steps that it plays out as.

use std::iter;
use std::time::Duration;

use antiphon_protocol::{ApiError, Piece, Request, Stop, StopReason};
use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use serde_json::Value;

use crate::Refusal;
use crate::backend::{Step, Steps};
use crate::refusal::Retry;

/// Output is streamed and counted in pieces of this size.
const BYTES_PER_TOKEN: usize = 4;

/// The answer to one request, for when [`Script`](super::Script)'s shorthands are not enough.
///
/// ```
/// # use antiphon_server::Reply;
/// # use serde_json::json;
/// let both = Reply::new()
///     .thinks("Two cities, so two calls.")
///     .calls("weather", json!({"city": "Paris"}))
///     .calls("weather", json!({"city": "Oslo"}));
/// let broken = Reply::new().says("It is rain").cut();
/// ```
///
/// ```
/// # use std::time::Duration;
/// # use antiphon_protocol::StopReason;
/// # use antiphon_server::{Reply, Script};
/// # let [paris, oslo] = ["Paris", "Oslo"].map(|city| serde_json::json!({"city": city}));
/// let script = Script::new()
///     .rate_limited(Duration::from_millis(10))
///     .overloaded()
///     .then(Reply::new().thinks("Two cities.").calls("weather", paris).calls("weather", oslo))
///     .then(Reply::new().says("It is rain").slowly(Duration::from_millis(50)).cut())
///     .then(Reply::new().stops(StopReason::Refusal));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Reply {
    pieces: Vec<Piece>,
    ending: Ending,
    delay: Duration,
    pub(super) times: u64,
}

#[derive(Clone, Debug)]
enum Ending {
    Stop(Stop),
    Error(ApiError),
    Cut,
    /// The reply never begins.
    Refusal(Refusal),
}

impl Default for Reply {
    fn default() -> Self {
        Self::new()
    }
}

impl Reply {
    /// A reply with no content that ends its turn.
    pub fn new() -> Self {
        let ending = Ending::Stop(StopReason::EndTurn.into());
        Self { pieces: Vec::new(), ending, delay: Duration::ZERO, times: 1 }
    }

    /// An HTTP error in place of a reply, with the status that goes with its type.
    pub fn refused(error: ApiError, retry_after: Option<Duration>) -> Self {
        Self::refusing(error.into(), retry_after)
    }

    pub(super) fn with_status(status: StatusCode, message: String, retry_after: Option<Duration>) -> Self {
        Self::refusing(Refusal::new(status, message), retry_after)
    }

    fn refusing(refusal: Refusal, retry_after: Option<Duration>) -> Self {
        let retry = retry_after.map_or(Retry::Unstated, Retry::After);
        Self::new().ending(Ending::Refusal(Refusal { retry, ..refusal }))
    }

    /// Adds text.
    pub fn says(mut self, text: impl Into<String>) -> Self {
        match self.pieces.last_mut() {
            Some(Piece::Text(earlier)) => earlier.push_str(&text.into()),
            _ => self.pieces.push(Piece::Text(text.into())),
        }
        self
    }

    /// Adds reasoning.
    pub fn thinks(mut self, reasoning: impl Into<String>) -> Self {
        self.pieces.push(Piece::Thinking(reasoning.into()));
        self
    }

    /// Adds a tool call. The reply then stops with `tool_use`, unless it is told otherwise.
    pub fn calls(mut self, tool: impl Into<String>, input: Value) -> Self {
        self.pieces.extend([Piece::ToolCall { name: tool.into() }, Piece::ToolInput(input.to_string())]);
        self
    }

    /// Ends with this stop reason.
    pub fn stops(self, stop: impl Into<Stop>) -> Self {
        self.ending(Ending::Stop(stop.into()))
    }

    /// Ends with an `error` event after the content. A request that is not streamed gets the error alone.
    pub fn fails(self, error: ApiError) -> Self {
        self.ending(Ending::Error(error))
    }

    /// Breaks the connection after the content, with the last block still open.
    pub fn cut(self) -> Self {
        self.ending(Ending::Cut)
    }

    /// Waits this long before each token, and before the end.
    pub fn slowly(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Answers this many requests in a row.
    pub fn times(self, times: u64) -> Self {
        Self { times, ..self }
    }

    fn ending(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }

    /// Plays the reply as a model would: no further than a stop sequence or `max_tokens` allows.
    pub(super) fn play(mut self, limits: &Limits, reused: u64) -> Result<Steps, Refusal> {
        if let Ending::Refusal(refusal) = self.ending {
            return Err(refusal);
        }
        self.stop_at_sequence(&limits.stop_sequences);
        let mut written = self.pieces.iter().flat_map(tokens);
        let tokens: Vec<_> = written.by_ref().take(limits.max_tokens).collect();
        if written.next().is_some() || limits.max_tokens == 0 {
            self.ending = Ending::Stop(StopReason::MaxTokens.into());
        }
        // Even an empty reply spends a token on ending its turn.
        let output_tokens = tokens.len().max(1).min(limits.max_tokens) as u64;
        let last = match self.ending {
            Ending::Stop(stop) => Ok(Step::Finished { stop, output_tokens }),
            Ending::Error(error) | Ending::Refusal(Refusal { error, .. }) => Err(error),
            Ending::Cut => Ok(Step::Cut),
        };
        let delay = self.delay;
        let steps = stream::iter(tokens.into_iter().map(|piece| Ok(Step::Piece(piece))).chain([last]));
        let paced = steps.then(move |step| async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            step
        });
        Ok(stream::iter([Ok(Step::Started { reused })]).chain(paced).boxed())
    }

    fn stop_at_sequence(&mut self, sequences: &[String]) {
        for (index, piece) in self.pieces.iter_mut().enumerate() {
            let Piece::Text(text) = piece else { continue };
            let matches = sequences.iter().filter_map(|sequence| Some((text.find(sequence)?, sequence)));
            if let Some((at, sequence)) = matches.min() {
                text.truncate(at);
                self.pieces.truncate(index + 1);
                let sequence = Some(sequence.clone());
                self.ending = Ending::Stop(Stop { reason: StopReason::StopSequence, sequence });
                return;
            }
        }
    }
}

/// What in a request can end a reply early.
pub(super) struct Limits {
    pub max_tokens: usize,
    stop_sequences: Vec<String>,
}

impl Limits {
    pub fn of(request: &Request) -> Self {
        let max_tokens = request.max_tokens.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        Self { max_tokens, stop_sequences: request.stop_sequences().to_vec() }
    }
}

fn tokens(piece: &Piece) -> Box<dyn Iterator<Item = Piece> + '_> {
    let (mut rest, wrap): (&str, fn(String) -> Piece) = match piece {
        Piece::Text(text) => (text, Piece::Text),
        Piece::Thinking(text) => (text, Piece::Thinking),
        Piece::ToolInput(text) => (text, Piece::ToolInput),
        Piece::ToolCall { .. } => return Box::new(iter::once(piece.clone())),
    };
    Box::new(iter::from_fn(move || {
        let token;
        (token, rest) = rest.split_at(rest.ceil_char_boundary(BYTES_PER_TOKEN));
        (!token.is_empty()).then(|| wrap(token.to_owned()))
    }))
}
