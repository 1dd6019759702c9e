//! A tool: a definition for the model, and a function whose every failure becomes text for the model.

use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use antiphon_client::{Block, Content, protocol, schema};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::scope::Scope;
use crate::{Agent, run};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// What a call gave, or why it failed.
pub(crate) type Outcome = Result<Output, String>;
type Function = dyn Fn(Value, Scope) -> BoxFuture<'static, Outcome> + Send + Sync;

/// Something that the model can call.
///
/// Calls are futures polled by the run itself, so one that is cancelled or times out is dropped
/// at once. Work that blocks belongs in `tokio::task::spawn_blocking`.
#[derive(Clone)]
pub struct Tool {
    pub(crate) definition: protocol::Tool,
    pub(crate) exclusive: bool,
    function: Arc<Function>,
    timeout: Duration,
}

/// What a tool returns: text, JSON, blocks such as images, or `()`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output(pub(crate) Vec<Block>);

impl Tool {
    /// A tool from an async function. The argument is a struct with braces: its type gives the
    /// schema, and its doc comments the descriptions.
    pub fn new<A, F, T, E>(name: &str, function: impl Fn(A) -> F + Send + Sync + 'static) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Into<Output>,
        E: Display,
    {
        Self::defined(schema::tool::<A>(name), function)
    }

    /// A tool whose definition is data: one from an MCP server, say, or one that Anthropic defines.
    /// The argument may be a [`serde_json::Value`].
    pub fn defined<A, F, T, E>(
        definition: protocol::Tool,
        function: impl Fn(A) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned,
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Into<Output>,
        E: Display,
    {
        Self::from_function(definition, move |input, _| {
            let call = arguments(input).map(&function);
            // The alternate form shows an error's causes too.
            async move { call?.await.map(Into::into).map_err(|error| format!("{error:#}")) }.boxed()
        })
    }

    /// A tool that hands a task to `agent`, with a fresh history for each call, and returns its
    /// answer. It spends from the caller's budget, and the caller's approval hook covers its calls.
    pub fn subagent(name: &str, description: &str, agent: Agent) -> Self {
        #[derive(serde::Deserialize)]
        struct Arguments {
            task: String,
        }

        let task = json!({"type": "string", "description": "What to do, with all that is needed to do it."});
        let schema = json!({"type": "object", "properties": {"task": task}, "required": ["task"]});
        let settings = agent.settings;
        let tool =
            Self::from_function(protocol::Tool::new(name, description, schema), move |input, scope| {
                let mut agent = Agent::from_settings(settings.clone());
                Box::pin(async move {
                    let Arguments { task } = arguments(input)?;
                    match run::drive(&mut agent, task.into(), scope).await {
                        Ok(answer) => Ok(answer.text().into()),
                        Err(error) => Err(format!("The subagent stopped: {error}")),
                    }
                })
            });
        // Its own limits bound it.
        tool.timeout(Duration::MAX)
    }

    fn from_function(
        definition: protocol::Tool,
        function: impl Fn(Value, Scope) -> BoxFuture<'static, Outcome> + Send + Sync + 'static,
    ) -> Self {
        Self { definition, exclusive: false, function: Arc::new(function), timeout: DEFAULT_TIMEOUT }
    }

    /// How long a call may take. The default is ten minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes each call run alone: after the calls before it, and ahead of those after it.
    /// This is for a tool that changes what others read.
    #[must_use]
    pub fn exclusive(self) -> Self {
        Self { exclusive: true, ..self }
    }

    /// What the model calls it.
    pub fn name(&self) -> &str {
        self.definition.name().unwrap_or_default()
    }

    pub(crate) async fn call(&self, input: Value, scope: Scope) -> Outcome {
        let call = AssertUnwindSafe(async { (self.function)(input, scope).await }).catch_unwind();
        match tokio::time::timeout(self.timeout, call).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(panic)) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
                Err(format!("The tool crashed: {}", text.unwrap_or("no message")))
            }
            Err(_) => {
                Err(format!("Stopped after {:?} without a result. It may have had effects.", self.timeout))
            }
        }
    }
}

fn arguments<A: DeserializeOwned>(input: Value) -> Result<A, String> {
    serde_path_to_error::deserialize(input).map_err(|error| format!("Invalid arguments: {error}"))
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("name", &self.name()).finish_non_exhaustive()
    }
}

macro_rules! output_from {
    ($($source:ty => $convert:expr,)*) => {$(
        impl From<$source> for Output {
            fn from(value: $source) -> Self {
                Self(Content::from($convert(value)).into_blocks())
            }
        }
    )*};
}

output_from! {
    String => std::convert::identity,
    &str => std::convert::identity,
    Block => std::convert::identity,
    Vec<Block> => std::convert::identity,
    Value => |json: Value| json.to_string(),
    () => |()| "",
}
