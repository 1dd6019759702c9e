//! A backend that plays written replies, behind the real validator and the real cache ledger.

mod format;
mod reply;
mod running;
mod stage;

use std::io;
use std::time::Duration;

use antiphon_protocol::{ApiError, ErrorKind, Estimate, ModelTable, Position, Request};
use axum::Router;
use serde_json::Value;

pub use self::format::ScriptError;
use self::reply::Limits;
pub use self::reply::Reply;
pub use self::running::ScriptServer;
pub use self::stage::Received;
use self::stage::Stage;
use super::{Backend, Job, Pending, Prompt, Steps, ready};
use crate::refusal::Retry;
use crate::{Model, Refusal, Server, Source};

/// The model that stands in for any Claude model that the table lacks.
const STAND_IN: &str = "script";

/// The answers to a test's requests, in order. A request that the API would refuse gets the API's error,
/// and uses up no answer.
///
/// ```
/// # use antiphon_server::Script;
/// # use serde_json::json;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let server = Script::new().calls("weather", json!({"city": "Paris"})).says("Yes.").serve().await?;
/// // Point any client at `server.url()`.
/// assert_eq!(server.remaining(), 2);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Script {
    replies: Vec<Reply>,
    table: Option<ModelTable>,
}

impl Script {
    /// A script with no answers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the format of `antiphon serve --script`.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self, ScriptError> {
        Ok(Self { replies: format::parse(json.as_ref())?, table: None })
    }

    /// Answers the next request with text.
    pub fn says(self, text: impl Into<String>) -> Self {
        self.then(Reply::new().says(text))
    }

    /// Answers the next request with one tool call.
    pub fn calls(self, tool: impl Into<String>, input: Value) -> Self {
        self.then(Reply::new().calls(tool, input))
    }

    /// Answers the next request with a 429.
    pub fn rate_limited(self, retry_after: Duration) -> Self {
        let error = ApiError::new(ErrorKind::RateLimit, "Scripted rate_limit_error");
        self.then(Reply::refused(error, Some(retry_after)))
    }

    /// Answers the next request with a 529.
    pub fn overloaded(self) -> Self {
        self.then(Reply::refused(ApiError::overloaded("Overloaded"), None))
    }

    /// Answers the next request with any reply or fault.
    pub fn then(mut self, reply: Reply) -> Self {
        self.replies.push(reply);
        self
    }

    /// Judges requests by these Claude models instead of the built-in table's.
    pub fn models(self, table: ModelTable) -> Self {
        Self { table: Some(table), ..self }
    }

    /// Serves the script on a free loopback port, until the result is dropped.
    pub async fn serve(self) -> io::Result<ScriptServer> {
        let backend = self.into_backend();
        ScriptServer::start(backend.stage.clone(), Server::new(backend)).await
    }

    /// The script as a server that is yet to be given keys and a listener.
    pub fn into_server(self) -> Server {
        Server::new(self)
    }

    fn into_backend(self) -> Scripted {
        let stage = Stage::default();
        stage.add(self.replies);
        Scripted { stage, table: self.table }
    }
}

impl From<Script> for Source {
    fn from(script: Script) -> Self {
        script.into_backend().into()
    }
}

struct Scripted {
    stage: Stage,
    table: Option<ModelTable>,
}

impl Backend for Scripted {
    fn models(&self) -> Vec<Model> {
        let table = self.table.as_ref().unwrap_or_else(|| ModelTable::builtin());
        [Model::any_claude(STAND_IN)].into_iter().chain(table.iter().map(Model::claude)).collect()
    }

    fn prepare(&self, request: &Request, model: &Model) -> Result<Box<dyn Prompt>, ApiError> {
        // The API takes a thread, so the validator does. This code makes the SDKs go on without one.
        if request.extra.get("thread").is_some_and(|thread| !thread.is_null()) {
            let error = ApiError::invalid_at("thread", "A script keeps no threads. Send every message.");
            return Err(error.with_code("thread_unsupported_request"));
        }
        if model.id() == STAND_IN && request.model.starts_with("claude-") {
            let model = crate::log::clip(&request.model);
            tracing::warn!(model, "this model is retired or unknown, so only the general rules apply");
        }
        let estimate = Estimate::new(request, model.rules());
        Ok(Box::new(Cue { stage: self.stage.clone(), estimate, limits: Limits::of(request) }))
    }

    fn extend(&self, api: Router) -> Router {
        self.stage.mount(api)
    }
}

/// A valid request, which takes the script's next answer if it is started.
struct Cue {
    stage: Stage,
    estimate: Estimate,
    limits: Limits,
}

impl Prompt for Cue {
    fn tokens(&self) -> u64 {
        self.estimate.total()
    }

    fn tokens_through(&self, position: Position) -> u64 {
        self.estimate.up_to(position)
    }

    fn start(self: Box<Self>, job: Job) -> Pending<Steps> {
        // Warming the cache asks for no answer.
        let reply = if self.limits.max_tokens == 0 { Some(Reply::new()) } else { self.stage.next_reply() };
        // A script has nothing to compute again, so it confirms whatever the ledger finds.
        ready(reply.ok_or_else(unscripted).and_then(|reply| reply.play(&self.limits, job.cached)))
    }
}

/// Not a 400, which Claude Code sends again in three other forms.
fn unscripted() -> Refusal {
    let error = ApiError::internal("Unscripted request: the script has no replies left");
    Refusal { retry: Retry::Never, ..error.with_code("unscripted_request").into() }
}
