//! One request inside the engine: its tokens, and how the next ones are chosen and reported.

use antiphon_protocol::{Piece, Stop, StopReason};
use tokio::sync::mpsc::UnboundedSender;

use super::share::{Lane, Place};
use crate::draft::{Guess, Lookup};
use crate::reader::Reader;
use crate::sampling::Sampler;
use crate::{Error, Token};

/// What a request reports: `Started`, any number of pieces, then `Finished`. `Failed` may end it at any point.
#[derive(Debug)]
pub enum Output {
    /// The request has got its turn.
    Started {
        /// How many tokens of the prompt did not have to be computed.
        reused: usize,
    },
    /// More of the reply.
    Piece(Piece),
    /// The reply is complete.
    Finished {
        /// Why it ended.
        stop: Stop,
        /// Every token of the reply, whether sampled or forced by a grammar.
        output_tokens: usize,
    },
    /// The engine could not go on.
    Failed(Error),
}

/// What to generate, in tokens.
pub(crate) struct Order {
    pub lane: Lane,
    pub prompt: Vec<Token>,
    /// Prefix lengths at which later prompts are likely to part from this one.
    pub turn_ends: Vec<usize>,
    /// Prefix lengths that should outlive the process.
    pub marks: Vec<usize>,
    pub max_tokens: usize,
    pub window: usize,
    pub drafts: bool,
    pub sampler: Sampler,
    pub reader: Box<dyn Reader>,
}

pub(crate) struct Job {
    pub(super) lane: Lane,
    /// The prompt, then the reply so far.
    pub(super) tokens: Vec<Token>,
    pub(super) prompt_len: usize,
    pub(super) checkpoints: Vec<usize>,
    pub(super) marks: Vec<usize>,
    /// The prefix lengths that other requests are waiting for.
    pub(super) awaited: Vec<usize>,
    /// How often a later request has started while this one waited for room.
    pub(super) overtaken: usize,
    /// The length at which the reply is cut off, and why.
    limit: (usize, StopReason),
    sampler: Sampler,
    reader: Box<dyn Reader>,
    lookup: Option<Lookup>,
    started: bool,
    unsent: Vec<Piece>,
    end: Option<Result<Stop, Error>>,
    /// Unbounded so that a slow client stalls no one. It holds at most one window of text.
    outputs: UnboundedSender<Output>,
    _place: Place,
}

impl Job {
    /// Does the set-up that needs no model, so call it off the scheduler's thread.
    pub fn new(order: Order, outputs: UnboundedSender<Output>, place: Place) -> Self {
        let prompt_len = order.prompt.len();
        let limit = match prompt_len.saturating_add(order.max_tokens) {
            asked if asked <= order.window => (asked, StopReason::MaxTokens),
            _ => (order.window, StopReason::ModelContextWindowExceeded),
        };
        let mut job = Self {
            lane: order.lane,
            lookup: order.drafts.then(|| Lookup::new(&order.prompt)),
            tokens: order.prompt,
            prompt_len,
            checkpoints: [order.turn_ends, order.marks.clone()].concat(),
            marks: order.marks,
            awaited: Vec::new(),
            overtaken: 0,
            limit,
            sampler: order.sampler,
            reader: order.reader,
            started: false,
            unsent: Vec::new(),
            end: None,
            outputs,
            _place: place,
        };
        job.cut_at_limit();
        job.take_forced();
        job
    }

    /// The tokens that have to be computed before anything more can happen.
    pub(super) fn due(&self) -> &[Token] {
        // Even a reply that is known in advance waits for its prompt, which the caller expects to be cached.
        if self.has_ended() { &self.tokens[..self.prompt_len] } else { &self.tokens }
    }

    /// The part of [`Self::due`] that may come from the store. The last token is run for its logits.
    pub(super) fn reusable(&self) -> &[Token] {
        self.due().split_last().map_or(&[], |(_, before)| before)
    }

    /// How many more tokens the reply may have.
    pub(super) fn remaining(&self) -> usize {
        if self.has_ended() { 0 } else { self.limit.0 - self.tokens.len() }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    pub(super) fn outputs(&self) -> &UnboundedSender<Output> {
        &self.outputs
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.outputs.is_closed()
    }

    pub(super) fn start(&mut self, reused: usize) {
        if !std::mem::replace(&mut self.started, true) {
            _ = self.outputs.send(Output::Started { reused: reused.min(self.prompt_len) });
        }
    }

    pub(super) fn draft(&self, limit: usize) -> Vec<Guess> {
        let limit = limit.min(self.remaining().saturating_sub(1));
        self.lookup.as_ref().map_or_else(Vec::new, |lookup| lookup.draft(&self.tokens, limit))
    }

    /// Adds the token that these logits give, and whatever the grammar then forces.
    pub(super) fn sample(&mut self, logits: &mut [f32]) {
        let picked = self.reader.restrict(logits).and_then(|()| {
            self.sampler.pick(logits).ok_or_else(|| Error::new("the model gave no usable logits"))
        });
        match picked {
            Ok(token) => self.push(token),
            Err(error) => self.fail(error),
        }
        self.take_forced();
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.end = Some(Err(error));
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.end, Some(Err(_)))
    }

    pub(super) fn send_pieces(&mut self) {
        for piece in self.unsent.drain(..) {
            _ = self.outputs.send(Output::Piece(piece));
        }
    }

    /// Reports how the job ended. One that has not ended is simply dropped, which closes its channel.
    pub(super) fn finish(self) {
        let output_tokens = self.tokens.len() - self.prompt_len;
        drop(self._place);
        match self.end {
            Some(Ok(stop)) => _ = self.outputs.send(Output::Finished { stop, output_tokens }),
            Some(Err(error)) => _ = self.outputs.send(Output::Failed(error)),
            None => {}
        }
    }

    fn take_forced(&mut self) {
        while !self.has_ended() {
            let forced = self.reader.forced();
            if forced.is_empty() {
                return;
            }
            for token in forced {
                if !self.has_ended() {
                    self.push(token);
                }
            }
        }
    }

    fn push(&mut self, token: Token) {
        self.tokens.push(token);
        if let Some(lookup) = &mut self.lookup {
            lookup.advance(&self.tokens);
        }
        self.end = self.reader.accept(token, &mut self.unsent).transpose();
        self.cut_at_limit();
    }

    fn cut_at_limit(&mut self) {
        if !self.has_ended() && self.tokens.len() >= self.limit.0 {
            self.reader.cut_off(&mut self.unsent);
            self.end = Some(Ok(Stop { reason: self.limit.1.clone(), sequence: None }));
        }
    }
}
