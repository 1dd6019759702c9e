//! Why a run ended without an answer.

use std::fmt;

use antiphon_client::Message;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What ended a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A request failed, after its retries: see [`Error::client`].
    Request,
    /// The model declined.
    Refused,
    /// The answer was cut off at `max_tokens`.
    Truncated,
    /// The reply had a stop reason that the loop cannot go on from, such as one it does not know.
    Stopped,
    /// The run used up [`Agent::max_turns`](crate::Agent::max_turns).
    TurnLimit,
    /// The run used up [`Agent::max_cost`](crate::Agent::max_cost).
    CostLimit,
    /// The model kept making the same calls.
    Repeating,
    /// The conversation does not fit the context window, and compaction cannot make it.
    ContextFull,
    /// The caller stopped it: see [`Run::until`](crate::Run::until).
    Cancelled,
    /// The history could not be read or saved.
    History,
    /// An MCP server could not be started or reached.
    Mcp,
}

/// Why a run ended without an answer. The history is still valid, and the agent can run again.
pub struct Error {
    kind: ErrorKind,
    what: String,
    client: Option<antiphon_client::Error>,
    reply: Option<Box<Message>>,
}

impl Error {
    /// What ended the run.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The failed request, with its status, id and whether to retry.
    pub fn client(&self) -> Option<&antiphon_client::Error> {
        self.client.as_ref()
    }

    /// The reply that ended the run, if one did. Its tool calls were not run.
    pub fn reply(&self) -> Option<&Message> {
        self.reply.as_deref()
    }

    pub(crate) fn new(kind: ErrorKind, what: impl Into<String>) -> Self {
        Self { kind, what: what.into(), client: None, reply: None }
    }

    pub(crate) fn with_reply(self, reply: Message) -> Self {
        Self { reply: Some(reply.into()), ..self }
    }
}

impl From<antiphon_client::Error> for Error {
    fn from(error: antiphon_client::Error) -> Self {
        let what = error.to_string();
        Self { client: Some(error), ..Self::new(ErrorKind::Request, what) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.what)
    }
}

/// Leaves out the reply, since errors end up in logs.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", &self.kind).field("what", &self.what).finish_non_exhaustive()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.client.as_ref()?.source()
    }
}
