//! One request on its way to the upstream, to be counted or answered.

use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{ApiError, Estimate, Position, Request, Rules, ToolChoice};
use axum::body::Bytes;
use axum::http::header;
use futures_util::{FutureExt, StreamExt, stream};
use reqwest::Response;
use serde::Deserialize;
use tokio::time::timeout;

use super::conversation::Conversation;
use super::engine::{EngineKind, Offer, Routed};
use super::errors::{Fault, Sizes};
use super::options::{self, Dials, Options};
use super::reply::{Reply, Terms};
use super::schemas::Schemas;
use super::upstream::{self, Upstream};
use crate::Refusal;
use crate::backend::{Job, Pending, Prompt, Steps};

/// How long an upstream may take to begin a stream, which llama-server does once it has a free slot.
const STREAM_PATIENCE: Duration = Duration::from_secs(600);
/// How long it may take over a whole reply, and over a count.
const REPLY_PATIENCE: Duration = Duration::from_secs(3600);
const COUNT_PATIENCE: Duration = Duration::from_secs(60);
/// How long the end of a body may lag behind `[DONE]`. Reading up to it lets the connection be used again.
const LINGER: Duration = Duration::from_millis(50);
/// Room in the body's buffer for each estimated token, and for the settings.
const BYTES_PER_TOKEN: usize = 4;
const SETTINGS_BYTES: usize = 1024;

pub(super) struct Completion {
    upstream: Arc<Upstream>,
    engine: EngineKind,
    /// A model that has yet to show that it takes this request's tools.
    routed: Option<Arc<Routed>>,
    estimate: Estimate,
    /// The body up to the dials.
    head: Vec<u8>,
    dials: Dials,
    terms: Terms,
    is_streamed: bool,
}

#[derive(Deserialize)]
struct Count {
    #[serde(alias = "input_tokens")]
    count: u64,
}

impl Completion {
    pub fn new(upstream: Arc<Upstream>, offer: &Offer, request: &Request) -> Result<Self, ApiError> {
        let conversation = Conversation::of(request, offer)?;
        let options = Options::new(request, &conversation, offer.engine)?;
        let estimate = Estimate::new(request, Rules::Local);
        let thinks = options::thinks(request, &conversation);
        let max_tokens = request.max_tokens.unwrap_or(u64::MAX);
        let terms = Terms {
            sizes: Sizes { estimate: estimate.total(), max_tokens, window: offer.window },
            cuts_at: offer.cuts_at,
            stop_sequences: request.stop_sequences().to_vec(),
            thinks,
            is_prefilled: conversation.is_prefilled,
            must_call: request.tool_choice.as_ref().is_some_and(ToolChoice::is_forced),
            most_calls: match &request.tool_choice {
                Some(ToolChoice::None { .. }) => 0,
                Some(choice) if !choice.allows_parallel() => 1,
                _ => usize::MAX,
            },
            schemas: Schemas::new(request, &conversation.tools)?,
        };
        Ok(Self {
            upstream,
            engine: offer.engine,
            routed: offer.routed.clone().filter(|_| conversation.has_tools()),
            head: options.write(estimate.total() as usize * BYTES_PER_TOKEN + SETTINGS_BYTES)?,
            estimate,
            dials: Dials::new(request, thinks, offer),
            terms,
            is_streamed: options.is_streamed(),
        })
    }

    /// Sends the body, and again without a dial that the upstream balks at and the API would not:
    /// a `max_tokens` beyond the room that is left, or a measure of thinking for a model that has none.
    async fn send(&mut self, path: &str, patience: Duration) -> Result<Result<Response, Fault>, Refusal> {
        if let Some(routed) = &self.routed {
            // Boxed, so that other requests do not carry its state.
            Box::pin(routed.require_tools(&self.upstream)).await?;
        }
        let (seam, mut head) = (self.head.len(), std::mem::take(&mut self.head));
        loop {
            let body = Bytes::from(self.dials.complete(head)?);
            let fault = match self.upstream.send(path, Some(body.clone()), patience).await? {
                Ok(response) => return Ok(Ok(response)),
                Err(fault) => fault,
            };
            match fault.overflow() {
                Some(overflow) if overflow.may_leave_room() && self.dials.max_tokens.take().is_some() => {
                    self.terms.sizes.window = overflow.window.or(self.terms.sizes.window);
                }
                None if self.dials.hints.keys().any(|field| fault.rejects(field)) => {
                    self.dials.hints.retain(|field, _| !fault.rejects(field));
                }
                _ => return Ok(Err(fault)),
            }
            head = body[..seam].to_vec();
        }
    }

    async fn generate(mut self: Box<Self>, job: Job) -> Result<Steps, Refusal> {
        let Sizes { estimate, window, .. } = self.terms.sizes;
        // Ollama would cut the prompt, and answer.
        if let Some(window) = window.filter(|&it| self.engine == EngineKind::Ollama && estimate > it) {
            return Err(ApiError::prompt_too_long(estimate, window).into());
        }
        if self.engine.is_like_vllm() {
            let salt = blake3::derive_key("antiphon salt of a workspace", job.workspace.as_bytes());
            self.dials.cache_salt = Some(blake3::Hash::from(salt).to_string());
        }
        let patience = if self.is_streamed { STREAM_PATIENCE } else { REPLY_PATIENCE };
        let answer = self.send("chat/completions", patience).await?;
        Ok(steps(answer.map_err(|fault| fault.into_refusal(self.terms.sizes))?, self.terms))
    }

    async fn measure(mut self: Box<Self>) -> Result<u64, Refusal> {
        let Some(path) = self.engine.counter() else { return Ok(self.tokens()) };
        match self.send(path, COUNT_PATIENCE).await? {
            Ok(response) => Ok(upstream::read_json::<Count>(response).await?.count),
            Err(fault) if fault.lacks_path() => Ok(self.tokens()),
            Err(fault) => Err(fault.into_refusal(self.terms.sizes)),
        }
    }
}

impl Prompt for Completion {
    fn tokens(&self) -> u64 {
        self.estimate.total()
    }

    fn tokens_through(&self, position: Position) -> u64 {
        self.estimate.up_to(position)
    }

    fn is_estimate(&self) -> bool {
        true
    }

    fn count(self: Box<Self>) -> Pending<u64> {
        self.measure().boxed()
    }

    fn start(self: Box<Self>, job: Job) -> Pending<Steps> {
        self.generate(job).boxed()
    }
}

/// Reads the body only as the steps are taken. Dropping them closes the connection, which stops the engine.
fn steps(response: Response, terms: Terms) -> Steps {
    let kind = response.headers().get(header::CONTENT_TYPE);
    let is_stream = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    let reading = Box::new((response, Reply::new(terms, is_stream)));
    let batches = stream::unfold(Some(reading), |reading| async {
        let mut reading = reading?;
        let (response, reply) = &mut *reading;
        let steps = match upstream::next_part(response).await {
            Ok(Some(bytes)) => reply.read(&bytes),
            Ok(None) => reply.end(None),
            Err(error) => reply.end(Some(error)),
        };
        if reply.has_read_all() {
            let _ = timeout(LINGER, response.chunk()).await;
        }
        Some((stream::iter(steps), (!reply.is_over()).then_some(reading)))
    });
    batches.flatten().boxed()
}
