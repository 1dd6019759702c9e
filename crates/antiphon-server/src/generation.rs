//! Turns a backend's steps into one response, streamed or folded, and notes what it spends.
//!
//! Nothing here runs on its own: steps are pulled as the body is read, and dropping the body drops the
//! steps. So a slow reader holds the backend back, and one who hangs up cancels it.

use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{Accumulator, ApiError, CachePlan, Event, EventWriter, Message, StreamError, Usage};
use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::{HeaderName, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream::ReadyChunks;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout, timeout_at};

use crate::backend::{Job, Step, Steps};
use crate::intake::Accepted;
use crate::log::Log;
use crate::{Refusal, Server};

/// How long a stream's `message_start` waits to learn whether a cache read is real.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long it waits for an upstream's count of the prompt. Until then, a failure is still a refusal.
const PATIENCE_FOR_COUNT: Duration = Duration::from_secs(15);
/// The longest silence in a stream.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// The most steps that are taken, and written, at once.
const BATCH: usize = 128;

const STREAM_HEADERS: [(HeaderName, HeaderValue); 3] = [
    (header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream")),
    (header::CACHE_CONTROL, HeaderValue::from_static("no-cache")),
    // nginx would otherwise hold events back.
    (HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no")),
];

/// Hands a prompt to its backend, and answers with the reply.
///
/// It resolves once a stream's `message_start` is ready, or a plain reply is whole. Whatever fails before
/// then is a refusal, and the caller has been sent nothing.
pub(crate) async fn generate(server: Arc<Server>, log: Log, accepted: Accepted) -> Result<Response, Refusal> {
    let Accepted { prompt, keys, writer, workspace, streamed, background, .. } = accepted;
    let (size, is_estimate) = (prompt.tokens(), prompt.is_estimate());
    let plan = server.ledger().plan(&keys, Instant::now().into_std(), |at| prompt.tokens_through(at));
    let marked = plan.marks.iter().map(|mark| mark.tokens).collect();
    let tier = if background { "batch" } else { "standard" };
    // Until the backend says otherwise, nothing counts as read.
    let usage = Usage { service_tier: Some(tier.into()), ..plan.usage(size, 0) };
    log.note(|facts| facts.presumed = Some(usage.clone()));
    let starting = prompt.start(Job { workspace, marked, cached: plan.read_tokens(), background });
    let steps = server.interrupt.run_until_cancelled(starting).await.ok_or_else(shutting_down)??;
    log.note(|facts| facts.generating = true);

    let mut source = Source { server, steps: steps.ready_chunks(BATCH) };
    let first = match (streamed, is_estimate) {
        (false, _) => source.next().await,
        (true, true) => timeout(PATIENCE_FOR_COUNT, source.next()).await.unwrap_or_default(),
        (true, false) if plan.read.is_some() => timeout(PATIENCE, source.next()).await.unwrap_or_default(),
        (true, false) => Vec::new(),
    };
    let mut generation = Generation {
        source,
        log,
        writer: Some(writer.diagnostics(plan.diagnostics.clone())),
        usage,
        plan,
        size,
        reused: None,
        events: Vec::new(),
        ending: None,
    };
    generation.begin(first)?;
    Ok(if streamed { generation.stream() } else { generation.fold().await? })
}

pub(crate) fn shutting_down() -> ApiError {
    ApiError::overloaded("The server is shutting down")
}

struct Source {
    server: Arc<Server>,
    steps: ReadyChunks<Steps>,
}

impl Source {
    /// All the steps that are ready, once one is.
    async fn next(&mut self) -> Vec<Result<Step, ApiError>> {
        match self.server.interrupt.run_until_cancelled(self.steps.next()).await {
            Some(Some(steps)) => steps,
            Some(None) => vec![Err(ApiError::internal("The model stopped before it had finished the reply"))],
            None => vec![Err(shutting_down())],
        }
    }
}

/// A reply that a backend has taken on.
struct Generation {
    source: Source,
    log: Log,
    /// Gone once the reply is complete.
    writer: Option<EventWriter>,
    plan: CachePlan,
    /// The size of the prompt that `plan` was made for.
    size: u64,
    reused: Option<u64>,
    /// Until the backend has counted the output, each piece stands for a token.
    usage: Usage,
    /// What is yet to be sent.
    events: Vec<Event>,
    ending: Option<Ending>,
}

enum Ending {
    Complete,
    Failed(ApiError),
    Cut,
}

/// The connection is to be broken.
#[derive(Debug, thiserror::Error)]
#[error("the reply was cut")]
struct Cut;

impl Generation {
    /// Writes `message_start`, with what the first of `steps` says about the prompt.
    fn begin(&mut self, steps: Vec<Result<Step, ApiError>>) -> Result<(), ApiError> {
        let mut steps = steps.into_iter().peekable();
        let is_preamble =
            |step: &Result<_, _>| matches!(step, Ok(Step::Started { .. } | Step::Measured { .. }));
        while let Some(step) = steps.next_if(is_preamble) {
            self.take(step);
        }
        // An upstream's first bytes may be its last, and then another can still be asked.
        if let Some(Err(error)) = steps.peek() {
            return Err(error.clone());
        }
        if let Some(writer) = &self.writer {
            let reused = self.reused.unwrap_or(0);
            self.source.server.ledger().settle(&self.plan, writer.message_id(), self.size, reused);
            self.events.push(writer.start(self.usage.clone()));
        }
        self.take_all(steps);
        Ok(())
    }

    fn take_all(&mut self, steps: impl IntoIterator<Item = Result<Step, ApiError>>) {
        for step in steps {
            if self.ending.is_none() {
                self.take(step);
            }
        }
        let stop = self.events.iter().rev().take(2).find_map(|event| match event {
            Event::MessageDelta { delta, .. } => delta.stop_reason.clone(),
            _ => None,
        });
        self.log.note(|facts| {
            if self.usage.output_tokens > 0 {
                facts.first_token.get_or_insert_with(std::time::Instant::now);
            }
            (facts.usage, facts.reused, facts.stop) = (Some(self.usage.clone()), self.reused, stop);
        });
    }

    fn take(&mut self, step: Result<Step, ApiError>) {
        match step {
            Ok(Step::Started { reused }) => self.account(self.plan.usage(self.size, reused), reused),
            Ok(Step::Measured { prompt_tokens, cached }) => {
                self.account(self.plan.measured_usage(self.size, prompt_tokens, cached), cached);
            }
            Ok(Step::Piece(piece)) => {
                self.usage.output_tokens += 1;
                if let Some(writer) = &mut self.writer {
                    writer.push_to(piece, &mut self.events);
                }
            }
            Ok(Step::Finished { stop, output_tokens }) => {
                self.usage.output_tokens = output_tokens;
                if let Some(writer) = self.writer.take() {
                    self.events.extend(writer.finish(stop, self.usage.clone()));
                }
                self.ending = Some(Ending::Complete);
            }
            Ok(Step::Cut) => self.ending = Some(Ending::Cut),
            Err(error) => self.ending = Some(Ending::Failed(error)),
        }
    }

    fn account(&mut self, input: Usage, reused: u64) {
        let (output_tokens, service_tier) = (self.usage.output_tokens, self.usage.service_tier.take());
        self.usage = Usage { output_tokens, service_tier, ..input };
        self.reused = Some(reused);
    }

    fn stream(self) -> Response {
        let frames = stream::unfold(Some(Box::new(self)), |generation| async {
            let mut generation = generation?;
            let frame = generation.frame().await;
            let goes_on = matches!((&frame, &generation.ending), (Ok(_), None | Some(Ending::Cut)));
            Some((frame, goes_on.then_some(generation)))
        });
        (STREAM_HEADERS, Body::from_stream(frames)).into_response()
    }

    /// The next events as they go on the wire: all that are ready together.
    async fn frame(&mut self) -> Result<Bytes, Cut> {
        let ping_at = Instant::now() + PING_INTERVAL;
        while self.events.is_empty() && self.ending.is_none() {
            match timeout_at(ping_at, self.source.next()).await {
                Ok(steps) => self.take_all(steps),
                Err(_) => self.events.push(Event::ping()),
            }
        }
        match &self.ending {
            Some(Ending::Failed(error)) => {
                self.log.note(|facts| facts.error = Some(error.clone()));
                self.events.push(Event::error(error.clone()));
            }
            Some(Ending::Cut) if self.events.is_empty() => return cut().await,
            _ => {}
        }
        // About the size of an event that carries one token.
        let mut frame = Vec::with_capacity(self.events.len() * 128);
        for event in self.events.drain(..) {
            for part in ["event: ", event.tag(), "\ndata: "] {
                frame.extend_from_slice(part.as_bytes());
            }
            serde_json::to_writer(&mut frame, &event).map_err(|_| Cut)?;
            frame.extend_from_slice(b"\n\n");
        }
        Ok(frame.into())
    }

    async fn fold(mut self) -> Result<Response, ApiError> {
        let malformed =
            |why: StreamError| ApiError::internal(format!("The model's reply was malformed: {why}"));
        let mut message = Accumulator::new();
        loop {
            self.events.drain(..).try_for_each(|event| message.push(&event)).map_err(malformed)?;
            match self.ending.take() {
                Some(Ending::Complete) => {
                    // No event corrects the lifetimes in `message_start`, where they may have been a guess.
                    let message = Message { usage: self.usage, ..message.finish().map_err(malformed)? };
                    return Ok(Json(message).into_response());
                }
                Some(Ending::Failed(error)) => return Err(error),
                Some(Ending::Cut) => {
                    let broken = stream::iter([Ok(r#"{"type":"message","#)]).chain(stream::once(cut()));
                    let json = [(header::CONTENT_TYPE, "application/json")];
                    return Ok((json, Body::from_stream(broken)).into_response());
                }
                None => {
                    let steps = self.source.next().await;
                    self.take_all(steps);
                }
            }
        }
    }
}

/// hyper sends what it has buffered only when the body has to wait, and discards it on an error.
async fn cut<T>() -> Result<T, Cut> {
    tokio::task::yield_now().await;
    Err(Cut)
}
