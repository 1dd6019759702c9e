//! An agent's settings, and what it carries from one run to the next.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::{Arc, Mutex};

use antiphon_client::protocol::{ToolUse, Ttl};
use antiphon_client::{Content, Model, Request};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::scope::{Approver, Scope, lock};
use crate::window::Window;
use crate::{Approval, History, Output, Run, Spend, Tool};

const DEFAULT_MAX_TURNS: u32 = 100;
const DEFAULT_MAX_COST: f64 = 10.0;
const DEFAULT_MAX_REPEATS: u32 = 5;

/// A model, its tools and the conversation so far.
pub struct Agent {
    pub(crate) settings: Settings,
    pub(crate) history: History,
    pub(crate) spend: Arc<Mutex<Spend>>,
    /// Learnt at the first run.
    pub(crate) window: Option<Window>,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub model: Model,
    /// What every request starts from.
    pub template: Request,
    /// Sorted by name, so that the order in which they were added cannot break the cache.
    pub tools: BTreeMap<String, Tool>,
    pub approver: Option<Arc<Approver>>,
    pub max_turns: u32,
    pub max_cost: f64,
    pub max_repeats: u32,
    pub context_window: Option<u64>,
    pub cache_ttl: Option<Ttl>,
}

impl Agent {
    /// An agent with no tools, an empty history and the default limits.
    pub fn new(model: Model) -> Self {
        Self::from_settings(Settings {
            template: Request { model: model.id().to_owned(), ..Request::default() },
            model,
            tools: BTreeMap::new(),
            approver: None,
            max_turns: DEFAULT_MAX_TURNS,
            max_cost: DEFAULT_MAX_COST,
            max_repeats: DEFAULT_MAX_REPEATS,
            context_window: None,
            cache_ttl: None,
        })
    }

    pub(crate) fn from_settings(settings: Settings) -> Self {
        Self { settings, history: History::default(), spend: Arc::default(), window: None }
    }

    /// Sets the system prompt. Keep the time and other changing text out of it: they defeat the cache.
    #[must_use]
    pub fn system(self, prompt: impl Into<Content>) -> Self {
        self.with(|request| request.system = Some(prompt.into()))
    }

    /// Changes any part of the requests but `messages`: `max_tokens`, thinking, server-run tools and so on.
    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Request)) -> Self {
        change(&mut self.settings.template);
        self
    }

    /// Adds an async function as a tool: see [`Tool::new`].
    #[must_use]
    pub fn tool<A, F, T, E>(self, name: &str, function: impl Fn(A) -> F + Send + Sync + 'static) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Into<Output>,
        E: Display,
    {
        self.tools([Tool::new(name, function)])
    }

    /// Adds tools. One with the name of an earlier tool replaces it.
    #[must_use]
    pub fn tools(mut self, tools: impl IntoIterator<Item = Tool>) -> Self {
        self.settings.tools.extend(tools.into_iter().map(|tool| (tool.name().to_owned(), tool)));
        self
    }

    /// Asks `decide` before each call runs, one call at a time, in subagents too. It returns an
    /// [`Approval`] or a `bool`. Every earlier event has been delivered when it is asked.
    #[must_use]
    pub fn approve<F>(mut self, decide: impl Fn(ToolUse) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: Into<Approval>> + Send + 'static,
    {
        self.settings.approver = Some(Arc::new(Approver::new(decide)));
        self
    }

    /// The most replies in one run. The default is 100.
    #[must_use]
    pub fn max_turns(mut self, turns: u32) -> Self {
        self.settings.max_turns = turns;
        self
    }

    /// No request is sent once a run and its subagents have cost this many US dollars. The default
    /// is 10. A model without a known price costs nothing.
    #[must_use]
    pub fn max_cost(mut self, dollars: f64) -> Self {
        self.settings.max_cost = dollars;
        self
    }

    /// How many turns in a row may run the same calls. The model is warned for the last two, and one
    /// more ends the run. The default is 5.
    #[must_use]
    pub fn max_repeats(mut self, turns: u32) -> Self {
        self.settings.max_repeats = turns;
        self
    }

    /// Works within this many tokens, instead of asking the server for the model's window.
    #[must_use]
    pub fn context_window(mut self, tokens: u64) -> Self {
        self.settings.context_window = Some(tokens);
        self.window = None;
        self
    }

    /// How long the cache keeps the conversation between turns. The default is five minutes.
    #[must_use]
    pub fn cache_ttl(mut self, ttl: Ttl) -> Self {
        self.settings.cache_ttl = Some(ttl);
        self
    }

    /// Goes on from an earlier conversation. With [`History::open`], every step is saved.
    #[must_use]
    pub fn with_history(self, history: History) -> Self {
        Self { history, ..self }
    }

    /// The conversation so far.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// What all its runs have used, with their subagents and summaries.
    pub fn spent(&self) -> Spend {
        *lock(&self.spend)
    }

    /// Adds a user turn, and works until the model has answered it.
    pub fn run(&mut self, prompt: impl Into<Content>) -> Run<'_> {
        Run::new(self, prompt.into(), Scope::default())
    }

    /// Goes on with a run that ended in an error or was cancelled, without a new turn.
    pub fn resume(&mut self) -> Run<'_> {
        self.run(Content::default())
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent")
            .field("model", &self.settings.model)
            .field("tools", &self.settings.tools.keys())
            .finish_non_exhaustive()
    }
}
