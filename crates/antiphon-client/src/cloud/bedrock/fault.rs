//! Bedrock's exceptions, as the errors that clients of the Messages API know how to handle.

use antiphon_protocol::{ApiError, ErrorKind};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::transport::header;

/// What Bedrock puts before a message of Anthropic's.
const RELAYED: &str = "The model returned the following errors: ";

/// The fault in a refusal's body, whose class is `by_status` unless its name says better.
pub(super) fn in_response(headers: &HeaderMap, body: &Value, by_status: ErrorKind) -> Option<ApiError> {
    // Like `ValidationException:http://…`.
    let name: String = header(headers, "x-amzn-errortype").unwrap_or_default();
    Some(restate(name.split(':').next()?, message(body)?, by_status))
}

pub(super) fn message(body: &Value) -> Option<&str> {
    body["message"].as_str().or(body["Message"].as_str())
}

/// A stream spells the names with a small first letter.
pub(super) fn restate(name: &str, message: &str, otherwise: ErrorKind) -> ApiError {
    let kind = match name.to_ascii_lowercase().trim_end_matches("exception") {
        "validation" => ErrorKind::InvalidRequest,
        "expiredtoken" | "incompletesignature" | "invalidsignature" | "unrecognizedclient" => {
            ErrorKind::Authentication
        }
        "accessdenied" => ErrorKind::Permission,
        "resourcenotfound" => ErrorKind::NotFound,
        "servicequotaexceeded" | "throttling" => ErrorKind::RateLimit,
        "internalserver" | "modelerror" | "modelstreamerror" => ErrorKind::Api,
        "modeltimeout" => ErrorKind::Timeout,
        "modelnotready" | "serviceunavailable" => ErrorKind::Overloaded,
        _ => otherwise,
    };
    let message = message.trim_prefix(RELAYED);
    // Clients start compacting when they read these words.
    let lead = if message.starts_with("Input is too long") { "prompt is too long: " } else { "" };
    ApiError::new(kind, format!("{lead}{message}"))
}
