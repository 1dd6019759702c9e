//! The loop: make room, ask, and let the reply's stop reason decide what comes next.

use antiphon_client::protocol::{Delta, ToolUse};
use antiphon_client::{Content, Message, Reply, Request, StopReason, Turn};
use serde_json::Value;

use crate::agent::Settings;
use crate::history::Step;
use crate::scope::Scope;
use crate::window::{self, Window};
use crate::{Agent, Error, ErrorKind, Event, History, MissCause, Result, prompt};

/// How many replies in a row may be lost to a full window, or to `max_tokens` inside a call.
const MAX_SETBACKS: u32 = 3;
const CUT_OFF: &str = "Not run: the reply was cut off at its token limit, so the arguments may be \
    incomplete. Make the call again, in smaller steps if it is large.";
const REPEATING: &str = "You have made the same calls several times in a row. Use the results you have, \
    try something else, or say what is in the way. Repeating them again will end the run.";

/// The state of one run.
pub(super) struct Loop<'a> {
    pub settings: &'a Settings,
    pub history: &'a mut History,
    pub window: &'a mut Window,
    pub scope: Scope,
    /// The prompt that started the run.
    pub task: Content,
    /// What has changed since the last request that would explain a cache miss.
    change: Option<MissCause>,
    /// The container of server-run tools, which the next request must name.
    container: Option<Value>,
    setbacks: u32,
    last_calls: Vec<ToolUse>,
    repeats: u32,
}

/// What a reply leads to.
enum Next {
    Answer(Box<Message>),
    Continue,
    /// The window is full, whatever the estimate says.
    Compact,
}

/// Runs an agent to its answer. An empty `task` adds no turn.
pub(crate) async fn drive(agent: &mut Agent, task: Content, mut scope: Scope) -> Result<Message> {
    scope.enter(agent);
    let Agent { settings, history, window, .. } = agent;
    let preamble = prompt::preamble(settings);
    let change = history.preamble().and_then(|old| prompt::change(old, &preamble));
    if change.is_some() || history.preamble().is_none() {
        history.record(Step::Preamble(preamble.into()))?;
    }
    if !task.is_empty() {
        history.record(Step::Turn(Turn::user(task.clone())))?;
    }
    let window = match window {
        Some(window) => window,
        None => window.insert(Window::learn(settings).await),
    };
    let (container, last_calls) = (None, Vec::new());
    Loop { settings, history, window, scope, task, change, container, setbacks: 0, last_calls, repeats: 0 }
        .run()
        .await
}

impl Loop<'_> {
    async fn run(&mut self) -> Result<Message> {
        let mut overflowed = false;
        for _ in 0..self.settings.max_turns {
            self.make_room(overflowed).await?;
            let next = match self.ask().await {
                Ok(reply) => self.steer(reply).await?,
                Err(error) => match error.client() {
                    Some(refusal) if refusal.is_prompt_too_long() => {
                        self.overflow(refusal.context_window())?
                    }
                    _ => return Err(error),
                },
            };
            overflowed = match next {
                Next::Answer(answer) => return Ok(*answer),
                Next::Continue => false,
                Next::Compact => true,
            };
        }
        let what = format!("no answer after {} turns, which is `max_turns`", self.settings.max_turns);
        Err(Error::new(ErrorKind::TurnLimit, what))
    }

    async fn steer(&mut self, reply: Message) -> Result<Next> {
        let calls: Vec<_> = reply.tool_uses().cloned().collect();
        let Some(reason) = reply.stop_reason.clone() else {
            return Err(Error::new(ErrorKind::Stopped, "the reply has no stop reason").with_reply(reply));
        };
        let (kind, what) = match reason {
            // Some servers end a turn that holds calls with `end_turn`.
            StopReason::ToolUse | StopReason::EndTurn | StopReason::PauseTurn if !calls.is_empty() => {
                self.keep(&reply)?;
                self.setbacks = 0;
                return self.act(calls).await.map(|()| Next::Continue);
            }
            StopReason::ToolUse | StopReason::EndTurn | StopReason::StopSequence => {
                self.keep(&reply)?;
                self.decline(&calls, "Not run: a stop sequence ended the reply.").await?;
                return Ok(Next::Answer(reply.into()));
            }
            StopReason::PauseTurn | StopReason::Compaction => {
                self.keep(&reply)?;
                self.history.close_calls();
                return Ok(Next::Continue);
            }
            StopReason::MaxTokens => {
                self.keep(&reply)?;
                self.decline(&calls, CUT_OFF).await?;
                if !calls.is_empty() && self.can_absorb_setback() {
                    return Ok(Next::Continue);
                }
                (
                    ErrorKind::Truncated,
                    format!("the reply was cut off at {} tokens", reply.usage.output_tokens),
                )
            }
            StopReason::ModelContextWindowExceeded => {
                self.scope.emit(Event::Retry { reason: "the context window filled up".into() }).await;
                let filled_at = reply.usage.prompt_tokens().saturating_add(reply.usage.output_tokens);
                return self.overflow(Some(filled_at)).map_err(|error| error.with_reply(reply));
            }
            StopReason::Refusal => {
                let why = reply.stop_details.as_ref().and_then(|details| details["explanation"].as_str());
                (ErrorKind::Refused, format!("the model refused: {}", why.unwrap_or("no reason given")))
            }
            other => (ErrorKind::Stopped, format!("the reply stopped with `{other}`")),
        };
        Err(Error::new(kind, what).with_reply(reply))
    }

    /// Runs the calls, unless the model is going round in circles.
    async fn act(&mut self, calls: Vec<ToolUse>) -> Result<()> {
        fn gist(calls: &[ToolUse]) -> impl Iterator<Item = (&String, &Value)> {
            calls.iter().map(|call| (&call.name, &call.input))
        }

        self.repeats = if gist(&calls).eq(gist(&self.last_calls)) { self.repeats + 1 } else { 1 };
        let times = self.repeats;
        if times > self.settings.max_repeats {
            self.decline(&calls, "Not run: the same calls were made too many times in a row.").await?;
            let what = format!("the model made the same call to `{}` {times} times in a row", calls[0].name);
            return Err(Error::new(ErrorKind::Repeating, what));
        }
        self.run_calls(&calls).await?;
        if times > 1 && self.settings.max_repeats - times < 2 {
            self.history.record(Step::Turn(Turn::user(REPEATING)))?;
            self.scope.emit(Event::Repeating { times }).await;
        }
        self.last_calls = calls;
        Ok(())
    }

    fn keep(&mut self, reply: &Message) -> Result<()> {
        self.history.record(Step::Turn(Turn::assistant(reply.content.clone())))
    }

    /// Takes the server's word for the size of its window.
    fn overflow(&mut self, window: Option<u64>) -> Result<Next> {
        let window = window.unwrap_or_else(|| window::prompt_tokens(self.history));
        self.window.tokens = self.window.tokens.min(window);
        if self.can_absorb_setback() { Ok(Next::Compact) } else { Err(self.context_full()) }
    }

    fn can_absorb_setback(&mut self) -> bool {
        self.setbacks += 1;
        self.setbacks < MAX_SETBACKS
    }

    /// The request for the history as it stands.
    pub(super) fn request(&self) -> Request {
        let mut request = prompt::request(self.settings, self.history);
        request.max_tokens = Some(self.window.max_tokens);
        if let Some(id) = self.container.clone().filter(|_| request.extra.get("container").is_none()) {
            request.extra.insert("container", id);
        }
        request
    }

    /// Counts a reply against the budgets, and returns its cost.
    pub(super) fn charge(&self, reply: &Message) -> Option<f64> {
        let cost = self.settings.model.cost(reply);
        self.scope.charge(&reply.usage, cost);
        cost
    }

    async fn ask(&mut self) -> Result<Message> {
        let reply = self.stream().await?;
        let cost = self.charge(&reply);
        let expected = self.history.measured().map_or(0, |last| last.cached_tokens);
        self.history.measure(&reply.usage)?;
        self.container =
            reply.container.as_ref().and_then(|it| it.get("id").cloned()).or(self.container.take());

        self.scope.emit(Event::Reply { message: reply.clone().into(), cost }).await;
        let cause = self.change.take().unwrap_or(MissCause::Expired);
        if let tokens @ 1.. = expected.saturating_sub(reply.usage.cache_read()) {
            self.scope.emit(Event::CacheMiss { tokens, cause }).await;
        }
        Ok(reply)
    }

    /// The client retries until a stream begins. One that then breaks is retried here, where its
    /// text can be taken back.
    async fn stream(&self) -> Result<Message> {
        let client = self.settings.model.client();
        let mut retries = 0;
        loop {
            self.scope.check_budgets()?;
            let error = match self.relay(client.call(self.request()).stream().await?).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            error.partial().map(|billed| self.charge(billed));
            let Some(delay) = client.retry_delay(&error, retries) else { return Err(error.into()) };
            self.scope.emit(Event::Retry { reason: error.to_string() }).await;
            tokio::time::sleep(delay).await;
            retries += 1;
        }
    }

    async fn relay(&self, mut reply: Reply) -> antiphon_client::Result<Message> {
        while let Some(event) = reply.next_event().await? {
            if let Some(text) = event.text() {
                self.scope.emit(Event::Text { text: text.to_owned() }).await;
            } else if let antiphon_client::Event::ContentBlockDelta { delta, .. } = event
                && let Delta::Thinking { thinking, .. } = delta
                && !thinking.is_empty()
            {
                self.scope.emit(Event::Thinking { text: thinking }).await;
            }
        }
        reply.finish().await
    }
}

/// However the run ends, no call is left without a result.
impl Drop for Loop<'_> {
    fn drop(&mut self) {
        self.history.close_calls();
    }
}
