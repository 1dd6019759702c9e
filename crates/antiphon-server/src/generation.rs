//! Turns a backend's steps into the events of one reply, with its usage and its log line.
//!
//! Nothing here runs on its own: steps are pulled as events are read, and dropping the events drops the
//! steps. So a slow reader holds the backend back, and one who hangs up cancels it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use antiphon_protocol::{ApiError, CachePlan, Event, EventWriter, Usage};
use futures_util::{Stream, StreamExt, stream};

use crate::backend::{Job, Step, Steps};
use crate::intake::Accepted;
use crate::log::Log;
use crate::{Refusal, Server};

/// How long a stream's `message_start` waits to learn whether a cache read is real.
const PATIENCE: Duration = Duration::from_secs(2);

/// The connection is to be broken.
#[derive(Debug, thiserror::Error)]
#[error("the reply was cut")]
pub(crate) struct Cut;

/// A reply that a backend has taken on.
pub(crate) struct Generation {
    server: Arc<Server>,
    log: Log,
    steps: Steps,
    writer: EventWriter,
    plan: CachePlan,
    prompt_tokens: u64,
    /// Until the backend says otherwise, nothing counts as read.
    reused: u64,
}

impl Generation {
    /// Looks the prompt up in the ledger and hands it to the backend.
    pub fn start(server: Arc<Server>, log: Log, accepted: Accepted) -> Result<Self, Refusal> {
        let Accepted { prompt, keys, writer, workspace, .. } = accepted;
        let prompt_tokens = prompt.tokens();
        let plan = server.ledger().plan(&keys, Instant::now(), |position| prompt.tokens_through(position));
        let marked = plan.marks.iter().map(|mark| mark.tokens).collect();
        let steps = prompt.start(Job { workspace: workspace.0, marked })?;
        log.note(|facts| facts.generating = true);
        let writer = writer.diagnostics(plan.diagnostics.clone());
        Ok(Self { server, log, steps, writer, plan, prompt_tokens, reused: 0 })
    }

    /// Resolves when `message_start` is ready. An error up to then can still be an HTTP status.
    pub async fn events(
        mut self,
        streamed: bool,
    ) -> Result<impl Stream<Item = Result<Event, Cut>> + Send, ApiError> {
        let first = match (streamed, self.plan.read.is_some()) {
            (true, false) => None,
            (true, true) => tokio::time::timeout(PATIENCE, self.step()).await.ok(),
            (false, _) => Some(self.step().await),
        }
        .transpose()?;
        if let Some(Step::Started { reused }) = first {
            self.reused = reused;
        }
        let id = self.writer.message_id();
        let usage = self.server.ledger().settle(&self.plan, id, self.prompt_tokens, self.reused);
        let start = self.writer.start(usage);
        self.steps = stream::iter(first.map(Ok)).chain(self.steps).boxed();
        let rest = stream::unfold(Some(self), |reply| async { Some(reply?.advance().await) });
        Ok(stream::iter([Ok(start)]).chain(rest.flat_map(|events| match events {
            Ok(events) => stream::iter(events).map(Ok).left_stream(),
            Err(Cut) => stream::once(cut()).right_stream(),
        })))
    }

    async fn step(&mut self) -> Result<Step, ApiError> {
        match self.server.interrupt.run_until_cancelled(self.steps.next()).await {
            Some(Some(step)) => step,
            Some(None) => Err(ApiError::internal("The model stopped before it had finished the reply")),
            None => Err(ApiError::overloaded("The server is shutting down")),
        }
    }

    /// The events for the next step, and the reply again unless that step was its last.
    async fn advance(mut self) -> (Result<Vec<Event>, Cut>, Option<Self>) {
        match self.step().await {
            Ok(Step::Started { reused }) => {
                self.reused = reused;
                let cached = self.usage(0).cache_read_input_tokens;
                self.log.note(|facts| (facts.cached, facts.reused) = (cached, Some(reused)));
                (Ok(Vec::new()), Some(self))
            }
            Ok(Step::Piece(piece)) => {
                self.log.note(|facts| _ = facts.first_token.get_or_insert_with(Instant::now));
                (Ok(self.writer.push(piece)), Some(self))
            }
            Ok(Step::Finished { stop, output_tokens }) => {
                let usage = self.usage(output_tokens);
                let events = self.writer.finish(stop, usage);
                let stop = events.iter().find_map(|event| match event {
                    Event::MessageDelta { delta, .. } => delta.stop_reason.clone(),
                    _ => None,
                });
                self.log.note(|facts| (facts.stop, facts.output) = (stop, Some(output_tokens)));
                (Ok(events), None)
            }
            Ok(Step::Cut) => (Err(Cut), None),
            Err(error) => {
                self.log.note(|facts| facts.error = Some(error.clone()));
                (Ok(vec![Event::error(error)]), None)
            }
        }
    }

    fn usage(&self, output_tokens: u64) -> Usage {
        Usage { output_tokens, ..self.plan.usage(self.prompt_tokens, self.reused) }
    }
}

/// hyper sends what it has buffered only when the body has to wait, and discards it on an error.
pub(crate) async fn cut<T>() -> Result<T, Cut> {
    tokio::task::yield_now().await;
    Err(Cut)
}
