//! A copy of the server's three token buckets, with time as an argument.

use std::time::Duration;

use tokio::time::Instant;

/// The API's limits are per minute, and its buckets refill evenly.
const PERIOD: Duration = Duration::from_secs(60);
/// Keeps a rounding error from turning a wait into a busy loop.
const MIN_WAIT: Duration = Duration::from_millis(1);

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
}

struct Bucket {
    limit: f64,
    /// Below zero after a reply that spent more than there was.
    level: f64,
    as_of: Instant,
}

impl Budget {
    /// Takes `cost`, or says how long to wait before asking again.
    pub fn reserve(&mut self, cost: Cost, now: Instant) -> Result<(), Duration> {
        let pause = self.paused_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(now));
        let waits = self.buckets(cost, now).map(|(bucket, amount)| bucket.wait_for(amount));
        let wait = waits.fold(pause, Duration::max);
        if !wait.is_zero() {
            return Err(wait.max(MIN_WAIT));
        }
        self.settle(Cost::default(), cost, now);
        self.unanswered = std::array::from_fn(|i| self.unanswered[i] + cost[i]);
        Ok(())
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
        for ((bucket, announced), unanswered) in self.buckets.iter_mut().zip(announced).zip(self.unanswered) {
            let Some(Announced { limit, remaining }) = announced else { continue };
            let bucket = bucket.get_or_insert(Bucket { limit, level: remaining - unanswered, as_of: now });
            bucket.refill(now);
            bucket.limit = limit;
            bucket.level = bucket.level.min(remaining);
        }
    }

    pub fn pause_until(&mut self, until: Instant) {
        self.paused_until = self.paused_until.max(Some(until));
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
