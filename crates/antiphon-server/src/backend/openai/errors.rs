//! An upstream's errors, in the API's terms.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use antiphon_client::Advice;
use antiphon_protocol::{ApiError, ErrorKind};
use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;

use super::upstream::MAX_BYTES;
use crate::Refusal;
use crate::backend::UPSTREAM_DOWN;
use crate::refusal::Retry;

/// How much of an upstream's message is passed on. Some quote the whole request.
const MAX_MESSAGE_BYTES: usize = 1000;

/// What engines call their window, with the words that lead up to its size.
const WINDOW: [&str; 7] = [
    "context length",
    "context size",
    "context window",
    "maximum model length",
    "maximum allowed length",
    "maximum allowed input length",
    "maximum prompt length",
];
/// What they say of an overflow without naming the window.
const TOO_LONG: [&str; 3] = ["prompt is too long", "prompt too long", "max_completion_tokens is too large"];
/// The words before the size of the prompt, and the words after it.
const BEFORE_PROMPT: [&str; 6] =
    ["resulted in", "request (", "input (", "input length", "prompt (length", "request contains"];
const AFTER_PROMPT: [&str; 4] =
    [" input tokens", " in the messages", " tokens in the messages", " tokens from the input"];
/// What engines say of an effort that the model has no use for, when they do not name the field.
const EFFORT: [&str; 3] = ["reasoning effort", "support thinking", "think value"];

/// An error as an upstream gave it.
pub(super) struct Fault {
    pub status: StatusCode,
    message: String,
    code: String,
    retry_after: Option<Duration>,
}

/// The request does not fit the window, by the figures that the upstream gave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Overflow {
    pub prompt: Option<u64>,
    pub window: Option<u64>,
}

/// What we know of a request's size without the upstream.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sizes {
    pub estimate: u64,
    pub max_tokens: u64,
    pub window: Option<u64>,
}

impl Fault {
    pub fn of_response(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Self {
        let retry_after = Advice::read(headers, SystemTime::now()).retry_after;
        Self { status, retry_after, ..Self::of_json(body) }
    }

    /// Reads `{"error": {"message": …}}` and its simpler forms. Any other body is itself the message.
    pub fn of_json(body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = json.get("error").unwrap_or(&json);
        let text = String::from_utf8_lossy(body);
        let message = [&error["message"], error, &error["detail"]].into_iter().find_map(Value::as_str);
        let message = message.unwrap_or(&text).trim();
        let status = [&error["code"], &error["status"]].into_iter().find_map(|code| {
            StatusCode::from_u16(code.as_u64().filter(|code| (400..600).contains(code))? as u16).ok()
        });
        Self {
            status: status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned(),
            code: error["code"].as_str().unwrap_or_default().to_owned(),
            retry_after: None,
        }
    }

    pub fn overflow(&self) -> Option<Overflow> {
        let text = self.message.to_ascii_lowercase();
        let names_window = WINDOW.iter().chain(&TOO_LONG).any(|it| text.contains(it));
        // A full cache is a 500 in much the same words, and no fault of the prompt.
        let is_refused = matches!(self.status.as_u16(), 400 | 413 | 422);
        if !(is_refused && names_window || self.code == "context_length_exceeded") {
            return None;
        }
        let window = WINDOW.iter().find_map(|words| number_after(&text, words));
        let prompt = (AFTER_PROMPT.iter().find_map(|words| number_before(&text, words)))
            .or_else(|| BEFORE_PROMPT.iter().find_map(|words| number_after(&text, words)));
        // vLLM stops counting once the prompt is too long.
        let is_bound = text.contains("at least") || text.contains("upper bound");
        Some(Overflow { prompt: prompt.filter(|_| !is_bound), window })
    }

    /// Whether it is an older engine, or a proxy that passes on only the standard paths.
    pub fn lacks_path(&self) -> bool {
        matches!(self.status.as_u16(), 404 | 405 | 501)
    }

    /// Whether the upstream objects to this field of the request.
    pub fn rejects(&self, field: &str) -> bool {
        let text = self.message.to_ascii_lowercase();
        text.contains(field) || field == "reasoning_effort" && EFFORT.iter().any(|words| text.contains(words))
    }

    pub fn into_refusal(self, sizes: Sizes) -> Refusal {
        let Self { status, message, .. } = &self;
        let said = format!("The upstream answered {}: {message}", status.as_u16());
        let error = match (self.overflow(), status.as_u16()) {
            (Some(overflow), _) => overflow.into_error(sizes, message),
            // Its message may quote our key, and a 401 would blame the caller's.
            (_, 401 | 403) => down(format_args!("refused this server's key with {status}")),
            (_, 300..=399 | 404 | 405 | 502) => down(format_args!("answered {}: {message}", status.as_u16())),
            (_, 503) => ApiError::overloaded(said),
            (_, 408) => ApiError::new(ErrorKind::Timeout, said),
            (_, status) => ApiError::new(ErrorKind::from_status(status), said),
        };
        let refusal = Refusal::from(error);
        match self.retry_after {
            Some(wait) => Refusal { retry: Retry::After(wait), ..refusal },
            None => refusal,
        }
    }
}

impl Overflow {
    /// Whether a shorter reply might fit.
    pub fn may_leave_room(self) -> bool {
        self.prompt.zip(self.window).is_none_or(|(prompt, window)| prompt < window)
    }

    /// Clients match on these words: the first make them ask for less, and the others make them compact.
    fn into_error(self, sizes: Sizes, message: &str) -> ApiError {
        let Sizes { estimate, max_tokens, window } = sizes;
        match (self.prompt, self.window.or(window)) {
            (Some(prompt), Some(window)) if prompt < window && prompt.saturating_add(max_tokens) > window => {
                ApiError::invalid(format!(
                    "input length and `max_tokens` exceed context limit: {prompt} + {max_tokens} > {window}"
                ))
            }
            (Some(prompt), Some(window)) => {
                ApiError::prompt_too_long(prompt, window.min(prompt.saturating_sub(1)))
            }
            (None, Some(window)) => ApiError::prompt_too_long(estimate.max(window.saturating_add(1)), window),
            (_, None) => ApiError::invalid(format!("prompt is too long: {message}")),
        }
    }
}

/// The first number that follows `words`, past any such link as "is" or "of".
fn number_after(text: &str, words: &str) -> Option<u64> {
    text.split(words).skip(1).find_map(|after| {
        let gap = after.find(|c: char| c.is_ascii_digit()).filter(|&gap| gap <= " is only ".len())?;
        after[gap..].split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok()
    })
}

fn number_before(text: &str, words: &str) -> Option<u64> {
    text.split_once(words)?.0.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The upstream would have failed any request.
pub(super) fn down(what: impl Display) -> ApiError {
    ApiError::internal(format!("The upstream {what}")).with_code(UPSTREAM_DOWN)
}

pub(super) fn silent(time: Duration) -> ApiError {
    let message = format!("The upstream said nothing for {} seconds", time.as_secs());
    ApiError::new(ErrorKind::Timeout, message).with_code(UPSTREAM_DOWN)
}

pub(super) fn malformed(why: &dyn Display) -> ApiError {
    ApiError::internal(format!("The upstream's reply is malformed: {why}"))
}

pub(super) fn oversized() -> ApiError {
    malformed(&format_args!("it is larger than {} MiB", MAX_BYTES >> 20))
}
