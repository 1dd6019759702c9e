//! What a run shares with its subagents: one stream of events, the approval hooks and the budgets.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;

use antiphon_client::Usage;
use antiphon_client::protocol::ToolUse;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;

use crate::{Agent, Error, ErrorKind, Event, Result};

/// The verdict on a tool call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Approval {
    /// Run it.
    Allow,
    /// Do not, and give the model this reason.
    Deny(String),
}

impl From<bool> for Approval {
    fn from(allowed: bool) -> Self {
        if allowed { Self::Allow } else { Self::Deny("the user did not allow it".into()) }
    }
}

/// The totals of some requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Spend {
    /// How many were answered.
    pub requests: u64,
    /// Their prompts, cached or not.
    pub prompt_tokens: u64,
    /// The part of that read from the cache.
    pub cache_read_tokens: u64,
    /// Their replies.
    pub output_tokens: u64,
    /// US dollars, for the models with a known price.
    pub cost: f64,
}

type Decide = dyn Fn(ToolUse) -> BoxFuture<'static, Approval> + Send + Sync;

/// The lock keeps parallel subagents from putting two questions to a person at once.
pub(crate) struct Approver(tokio::sync::Mutex<Box<Decide>>);

impl Approver {
    pub fn new<F>(decide: impl Fn(ToolUse) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: Into<Approval>> + Send + 'static,
    {
        Self(tokio::sync::Mutex::new(Box::new(move |call| decide(call).map(Into::into).boxed())))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// Holds at most one event from each agent, because [`Scope::emit`] yields.
    events: Arc<Mutex<VecDeque<Event>>>,
    /// The calls that led to this subagent, outermost first.
    path: Vec<String>,
    approvers: Vec<Arc<Approver>>,
    budgets: Vec<Budget>,
}

#[derive(Clone)]
struct Budget {
    spend: Arc<Mutex<Spend>>,
    cost_at_start: f64,
    max_cost: f64,
}

impl Scope {
    /// Adds an agent's hook and budget to those of the agents above it.
    pub fn enter(&mut self, agent: &Agent) {
        self.approvers.extend(agent.settings.approver.clone());
        let (spend, max_cost) = (Arc::clone(&agent.spend), agent.settings.max_cost);
        self.budgets.push(Budget { spend, cost_at_start: agent.spent().cost, max_cost });
    }

    pub fn within(&self, call: &ToolUse) -> Self {
        let mut scope = self.clone();
        scope.path.push(call.id.clone());
        scope
    }

    /// Queues an event and yields. The run is not polled again until the queue is empty, so the
    /// reader has seen the event before this agent's next step.
    pub async fn emit(&self, event: Event) {
        let wrap = |event, id: &String| Event::Subagent { call_id: id.clone(), event: Box::new(event) };
        lock(&self.events).push_back(self.path.iter().rfold(event, wrap));
        let mut yielded = false;
        std::future::poll_fn(|context| {
            if std::mem::replace(&mut yielded, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    pub fn take_event(&self) -> Option<Event> {
        lock(&self.events).pop_front()
    }

    /// Asks the innermost hook first, so that nobody is asked about a call that a subagent rules out.
    pub async fn approval(&self, call: &ToolUse) -> Approval {
        for approver in self.approvers.iter().rev() {
            let decide = approver.0.lock().await;
            if let denial @ Approval::Deny(_) = decide(call.clone()).await {
                return denial;
            }
        }
        Approval::Allow
    }

    pub fn charge(&self, usage: &Usage, cost: Option<f64>) {
        for budget in &self.budgets {
            let mut spend = lock(&budget.spend);
            spend.requests += 1;
            spend.prompt_tokens = spend.prompt_tokens.saturating_add(usage.prompt_tokens());
            spend.cache_read_tokens = spend.cache_read_tokens.saturating_add(usage.cache_read());
            spend.output_tokens = spend.output_tokens.saturating_add(usage.output_tokens);
            spend.cost += cost.unwrap_or(0.0);
        }
    }

    pub fn check_budgets(&self) -> Result<()> {
        for Budget { spend, cost_at_start, max_cost } in &self.budgets {
            let cost = lock(spend).cost - cost_at_start;
            if cost > 0.0 && cost >= *max_cost {
                let what = format!("the run has cost ${cost:.4}, and `max_cost` is ${max_cost}");
                return Err(Error::new(ErrorKind::CostLimit, what));
            }
        }
        Ok(())
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
