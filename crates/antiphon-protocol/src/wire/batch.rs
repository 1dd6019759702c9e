//! The Message Batches API.

use crate::{ErrorEnvelope, Extra, Message};

record! {
    /// One item of a batch. `T` is a [`Request`](crate::Request), or raw JSON where it is only passed on.
    pub struct BatchRequest<T> {
        /// What its result will be known by: see [`is_custom_id`].
        pub custom_id: String,
        /// The request, which is not checked until its turn comes.
        pub params: T,
    }
}

record! {
    /// A batch, and how far it has come. Times are in RFC 3339.
    pub struct Batch = "message_batch" {
        /// `msgbatch_…`
        pub id: String,
        /// Whether it has ended.
        pub processing_status: BatchStatus,
        /// The hosted API counts every request as processing until the whole batch ends.
        pub request_counts: RequestCounts,
        /// When its last request got a result.
        pub ended_at: Option<String>,
        /// When it was accepted.
        pub created_at: String,
        /// When the requests that have not run will expire.
        pub expires_at: String,
        /// When its results were removed.
        pub archived_at: Option<String>,
        /// When it was asked to stop.
        pub cancel_initiated_at: Option<String>,
        /// Where its results are, once it has ended.
        pub results_url: Option<String>,
    }
}

open_enum! {
    /// The stage that a [`Batch`] is at.
    pub enum BatchStatus {
        /// Its requests are running.
        InProgress = "in_progress",
        /// It starts no more requests.
        Canceling = "canceling",
        /// Every request has a result.
        Ended = "ended",
    }
}

record! {
    /// The requests of a batch, by what became of them.
    #[derive(Default)]
    pub struct RequestCounts {
        /// Without a result so far.
        pub processing: u64,
        /// Answered with a message.
        pub succeeded: u64,
        /// Answered with an error.
        pub errored: u64,
        /// Not run, because the batch was canceled.
        pub canceled: u64,
        /// Not run in time.
        pub expired: u64,
    }
}

record! {
    /// One line of a batch's results, which come in any order.
    pub struct BatchResult {
        /// The request's own.
        pub custom_id: String,
        /// What became of it.
        pub result: BatchOutcome,
    }
}

union! {
    /// What became of one request of a batch.
    pub enum BatchOutcome {
        /// It was answered.
        Succeeded {
            /// The reply.
            message: Box<Message>,
        } = "succeeded",
        /// It was refused, or failed.
        Errored {
            /// The whole body that a plain call would have got.
            error: ErrorEnvelope,
        } = "errored",
        /// The batch was canceled before it ran.
        Canceled {} = "canceled",
        /// The batch expired before it ran.
        Expired {} = "expired",
    }
}

record! {
    /// The answer to deleting a batch.
    pub struct DeletedBatch = "message_batch_deleted" {
        /// The batch that is gone.
        pub id: String,
        /// The same again. Older answers lack it.
        pub message_batch_id: Option<String>,
    }
}

/// Whether the API takes this as a `custom_id`: 1 to 64 ASCII letters, digits, `_` and `-`.
pub fn is_custom_id(id: &str) -> bool {
    (1..=64).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it))
}

impl<T> BatchRequest<T> {
    /// An item with no unknown fields.
    pub fn new(custom_id: impl Into<String>, params: T) -> Self {
        Self { custom_id: custom_id.into(), params, extra: Extra::default() }
    }
}

impl Batch {
    /// The most requests in one batch.
    pub const MAX_REQUESTS: usize = 100_000;
    /// The largest body that creates a batch.
    pub const MAX_BYTES: usize = 256 << 20;

    /// A batch that has just begun. Like the API's, it writes its idle fields as `null`.
    pub fn new(
        id: impl Into<String>,
        requests: u64,
        created_at: impl Into<String>,
        expires_at: impl Into<String>,
    ) -> Self {
        Self {
            id: id.into(),
            processing_status: BatchStatus::InProgress,
            request_counts: RequestCounts { processing: requests, ..RequestCounts::default() },
            ended_at: None,
            created_at: created_at.into(),
            expires_at: expires_at.into(),
            archived_at: None,
            cancel_initiated_at: None,
            results_url: None,
            extra: Extra::with_nulls(),
        }
    }

    /// Whether every request has a result.
    pub fn has_ended(&self) -> bool {
        self.processing_status == BatchStatus::Ended
    }
}

impl RequestCounts {
    /// How many requests the batch has.
    pub fn total(&self) -> u64 {
        let counts = [self.processing, self.succeeded, self.errored, self.canceled, self.expired];
        counts.into_iter().fold(0, u64::saturating_add)
    }
}

impl BatchResult {
    /// A line with no unknown fields.
    pub fn new(custom_id: impl Into<String>, result: BatchOutcome) -> Self {
        Self { custom_id: custom_id.into(), result, extra: Extra::default() }
    }

    /// The reply, if the request succeeded.
    pub fn message(&self) -> Option<&Message> {
        match &self.result {
            BatchOutcome::Succeeded { message, .. } => Some(message),
            _ => None,
        }
    }
}

impl DeletedBatch {
    /// The answer for the batch `id`.
    pub fn new(id: &str) -> Self {
        Self { id: id.into(), message_batch_id: Some(id.into()), extra: Extra::default() }
    }
}
