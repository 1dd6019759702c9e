//! A copy of the server's three token buckets, with time as an argument.

use std::time::Duration;

use tokio::time::Instant;

/// The API's limits are per minute, and its buckets refill evenly.
const PERIOD: Duration = Duration::from_secs(60);
/// Keeps a rounding error from turning a wait into a busy loop.
const MIN_WAIT: Duration = Duration::from_millis(1);
/// Until there is something to go by, this many requests go at once and the rest go [`BLIND_INTERVAL`]
/// apart. A server refuses at once, so few are lost before its limits are known.
const BLIND_BURST: u32 = 8;
const BLIND_INTERVAL: Duration = Duration::from_millis(10);
/// The usual size of a token in English. Other text has up to one token for each byte.
const TOKENS_PER_BYTE: f64 = 0.25;
/// How much of a guess remains after each reply that was smaller.
const DECAY: f64 = 0.9;

/// Requests, input tokens and output tokens.
pub(super) type Cost = [f64; 3];

/// One bucket as a response describes it.
#[derive(Clone, Copy)]
pub(super) struct Announced {
    limit: f64,
    remaining: f64,
}

impl Announced {
    /// `None` for a limit of zero, which never refills: the server's refusal says more than a wait would.
    pub fn new(limit: u64, remaining: u64) -> Option<Self> {
        (limit > 0).then_some(Self { limit: limit as f64, remaining: remaining as f64 })
    }
}

#[derive(Default)]
pub(super) struct Budget {
    buckets: [Option<Bucket>; 3],
    /// Reserved by requests that have no response yet, and that the server may not have counted.
    unanswered: Cost,
    paused_until: Option<Instant>,
    has_heard: bool,
    sent_blind: u32,
    guess: Option<Guess>,
}

/// What recent replies have cost at most. Guessing low costs a refusal; guessing high is refunded.
#[derive(Clone, Copy, Default)]
struct Guess {
    tokens_per_byte: f64,
    output_tokens: f64,
}

struct Bucket {
    limit: f64,
    /// Below zero after a reply that spent more than there was.
    level: f64,
    as_of: Instant,
}

impl Budget {
    /// Takes what a request of this size is likely to cost, or says how long to wait before asking again.
    pub fn reserve(&mut self, body_bytes: usize, now: Instant) -> Result<Cost, Duration> {
        let Guess { tokens_per_byte, output_tokens } = self.guess.unwrap_or_default();
        let input_tokens = (body_bytes as f64 * tokens_per_byte.max(TOKENS_PER_BYTE)).floor();
        let pause = self.paused_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(now));
        // The server asks only that earlier output has been paid for.
        let needed = [1.0, input_tokens, 0.0];
        let waits = self.buckets(needed, now).map(|(bucket, amount)| bucket.wait_for(amount));
        let wait = waits.fold(pause, Duration::max);
        if !wait.is_zero() {
            return Err(wait.max(MIN_WAIT));
        }
        let cost = [1.0, input_tokens, output_tokens];
        self.settle(Cost::default(), cost, now);
        self.unanswered = std::array::from_fn(|i| self.unanswered[i] + cost[i]);
        if self.is_blind() {
            self.sent_blind = self.sent_blind.saturating_add(1);
            self.paused_until = (self.sent_blind >= BLIND_BURST).then_some(now + BLIND_INTERVAL);
        }
        Ok(cost)
    }

    /// Learns from a reply what the next is likely to cost.
    pub fn observe(&mut self, body_bytes: usize, [_, input_tokens, output_tokens]: Cost) {
        let old = self.guess.unwrap_or_default();
        let tokens_per_byte = (input_tokens / body_bytes.max(1) as f64).min(1.0);
        self.guess = Some(Guess {
            tokens_per_byte: tokens_per_byte.max(old.tokens_per_byte * DECAY),
            output_tokens: output_tokens.max(old.output_tokens * DECAY),
        });
    }

    pub fn answered(&mut self, reserved: Cost) {
        self.unanswered = std::array::from_fn(|i| self.unanswered[i] - reserved[i]);
    }

    pub fn settle(&mut self, reserved: Cost, spent: Cost, now: Instant) {
        for (bucket, refund) in self.buckets(std::array::from_fn(|i| reserved[i] - spent[i]), now) {
            bucket.level = (bucket.level + refund).min(bucket.limit);
        }
    }

    /// Headers can lower a level, since other programs draw on the same limits. They never raise one:
    /// responses overtake each other, so a higher figure may be an old one.
    pub fn learn(&mut self, announced: [Option<Announced>; 3], now: Instant) {
        self.has_heard = true;
        for ((bucket, announced), unanswered) in self.buckets.iter_mut().zip(announced).zip(self.unanswered) {
            let Some(Announced { limit, remaining }) = announced else { continue };
            let bucket = bucket.get_or_insert(Bucket { limit, level: remaining - unanswered, as_of: now });
            bucket.refill(now);
            bucket.limit = limit;
            bucket.level = bucket.level.min(remaining);
        }
    }

    pub fn pause(&mut self, pause: Duration, now: Instant) {
        self.paused_until = self.paused_until.max(Some(now + pause));
        // Headers show a debt as an empty bucket. Only the length of the pause tells how deep it is.
        if let [_, _, Some(output)] = &mut self.buckets
            && output.level <= 0.0
        {
            output.level = output.level.min(-pause.div_duration_f64(PERIOD) * output.limit);
        }
    }

    /// Whether the limits are unknown, or count tokens while nothing says how many a request takes.
    fn is_blind(&self) -> bool {
        !self.has_heard || (self.guess.is_none() && self.buckets[1..].iter().any(Option::is_some))
    }

    /// The known buckets, brought up to date, each with its part of `amounts`.
    fn buckets(&mut self, amounts: Cost, now: Instant) -> impl Iterator<Item = (&mut Bucket, f64)> {
        self.buckets.iter_mut().zip(amounts).filter_map(move |(bucket, amount)| {
            let bucket = bucket.as_mut()?;
            bucket.refill(now);
            Some((bucket, amount))
        })
    }
}

impl Bucket {
    fn refill(&mut self, now: Instant) {
        let periods = now.saturating_duration_since(self.as_of).div_duration_f64(PERIOD);
        self.level = (self.level + periods * self.limit).min(self.limit);
        self.as_of = now;
    }

    /// More than the bucket holds goes when it is full, and leaves it in debt.
    fn wait_for(&self, amount: f64) -> Duration {
        let missing = amount.min(self.limit) - self.level;
        PERIOD.mul_f64((missing / self.limit).clamp(0.0, 1.0))
    }
}
