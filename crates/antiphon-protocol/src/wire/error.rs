//! The API's errors, and the statuses that go with them.

use std::fmt;

use serde_json::Value;

use crate::{Extra, JsonObject};

record! {
    /// A fault as the API reports it: the `error` of an error body or event. It displays as its message.
    pub struct ApiError {
        /// The class of fault.
        pub kind: ErrorKind = "type",
        /// What went wrong, for people.
        pub message: String,
        /// What went wrong, for programs: see [`ApiError::error_code`].
        pub details: Option<Box<JsonObject>>,
    }
}

record! {
    /// The body of a response that failed.
    pub struct ErrorEnvelope = "error" {
        /// The fault.
        pub error: ApiError,
        /// The same as the `request-id` header.
        pub request_id: Option<String>,
    }
}

open_enum! {
    /// The class of an [`ApiError`].
    pub enum ErrorKind {
        /// 400, and any 4xx without a class of its own.
        InvalidRequest = "invalid_request_error",
        /// 401
        Authentication = "authentication_error",
        /// 402
        Billing = "billing_error",
        /// 403
        Permission = "permission_error",
        /// 404
        NotFound = "not_found_error",
        /// 409
        Conflict = "conflict_error",
        /// 413
        RequestTooLarge = "request_too_large",
        /// 429
        RateLimit = "rate_limit_error",
        /// 500
        Api = "api_error",
        /// 504
        Timeout = "timeout_error",
        /// 529
        Overloaded = "overloaded_error",
    }
}

const STATUSES: [(ErrorKind, u16); 11] = [
    (ErrorKind::InvalidRequest, 400),
    (ErrorKind::Authentication, 401),
    (ErrorKind::Billing, 402),
    (ErrorKind::Permission, 403),
    (ErrorKind::NotFound, 404),
    (ErrorKind::Conflict, 409),
    (ErrorKind::RequestTooLarge, 413),
    (ErrorKind::RateLimit, 429),
    (ErrorKind::Api, 500),
    (ErrorKind::Timeout, 504),
    (ErrorKind::Overloaded, 529),
];

impl ErrorKind {
    /// The HTTP status of this class; 500 for an unknown one.
    pub fn status(&self) -> u16 {
        STATUSES.iter().find(|(kind, _)| kind == self).map_or(500, |(_, status)| *status)
    }

    /// The class that goes with an HTTP status.
    pub fn from_status(status: u16) -> Self {
        let fallback = if (400..500).contains(&status) { Self::InvalidRequest } else { Self::Api };
        STATUSES.into_iter().find(|(_, other)| *other == status).map_or(fallback, |(kind, _)| kind)
    }
}

impl ApiError {
    /// An error of any class.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), details: None, extra: Extra::default() }
    }

    /// A 400.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    /// A 400 that opens with the dotted path of the fault.
    pub fn invalid_at(path: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self::invalid(format!("{path}: {message}"))
    }

    /// A 404.
    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    /// A 500.
    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Api, message)
    }

    /// A 529.
    pub fn overloaded(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Overloaded, message)
    }

    /// The 400 for a prompt that exceeds the window. Clients match on these words to start compacting.
    pub fn prompt_too_long(tokens: u64, maximum: u64) -> Self {
        Self::invalid(format!("prompt is too long: {tokens} tokens > {maximum} maximum"))
    }

    /// Adds `details.error_code`.
    #[must_use]
    pub fn with_code(mut self, code: &str) -> Self {
        self.details.get_or_insert_default().insert("error_code".into(), code.into());
        self
    }

    /// The stable name of the fault. Most errors have none.
    pub fn error_code(&self) -> Option<&str> {
        self.details.as_ref()?.get("error_code").and_then(Value::as_str)
    }

    /// The HTTP status.
    pub fn status(&self) -> u16 {
        self.kind.status()
    }

    /// The response body for this error.
    pub fn envelope(self, request_id: impl Into<String>) -> ErrorEnvelope {
        ErrorEnvelope { error: self, request_id: Some(request_id.into()), extra: Extra::default() }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
