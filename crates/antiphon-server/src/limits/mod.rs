//! Rate limits as the API has them: buckets of requests, input tokens and output tokens for each key.
//!
//! A request takes itself and an estimate of its input, and needs the output bucket not to be in debt. Its
//! [`Reservation`] then follows the real usage. With Redis the buckets are there, and the copy in memory
//! takes over from the last known levels whenever Redis does not answer.

mod bucket;
mod headers;
mod stores;

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use antiphon_protocol::{ApiError, ErrorKind, Usage};
use axum::http::HeaderMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::Instant;

use self::bucket::{Bucket, Draw, MINUTE, outcome};
use self::stores::{Memory, draw_shared};
use crate::Refusal;
use crate::caller::Caller;
use crate::refusal::Retry;
use crate::shared::Shared;

/// A running reply is charged whenever it is a second's worth of some limit away from its last charge.
const STEP: i64 = MINUTE / 60;

/// What a key may spend in a minute. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// Requests for a message.
    pub requests: Option<NonZeroU64>,
    /// Input tokens, apart from those read from the cache.
    pub input_tokens: Option<NonZeroU64>,
    /// Output tokens.
    pub output_tokens: Option<NonZeroU64>,
}

pub(crate) struct Limiter {
    pub shared: Option<Arc<Shared>>,
    memory: Mutex<Memory>,
    epoch: Instant,
}

/// One request's dealings with its key's buckets.
pub(crate) struct Reservation {
    caller: Caller,
    /// What it has been charged so far, or would have been.
    charged: [i64; 3],
    /// The backlogs that it found, and when.
    found: [i64; 3],
    at: Timestamp,
    /// The bucket that kept it out longest, and for how long.
    refused: Option<(usize, i64)>,
}

impl Limits {
    fn buckets(self) -> [Option<Bucket>; 3] {
        [self.requests, self.input_tokens, self.output_tokens].map(|limit| limit.map(Bucket))
    }

    fn costs(self, input_tokens: u64, output_tokens: u64) -> [i64; 3] {
        let (buckets, amounts) = (self.buckets(), [1, input_tokens, output_tokens]);
        std::array::from_fn(|i| buckets[i].map_or(0, |bucket| bucket.cost(amounts[i])))
    }
}

impl Default for Limiter {
    fn default() -> Self {
        Self { shared: None, memory: Mutex::default(), epoch: Instant::now() }
    }
}

impl Limiter {
    /// Tries to take one request from the caller's buckets, if it has any.
    pub async fn reserve(&self, caller: &Caller, input_tokens: u64, background: bool) -> Option<Reservation> {
        if caller.limits() == Limits::default() {
            return None;
        }
        let charged = caller.limits().costs(input_tokens, 0);
        let draws = charged.map(if background { Draw::take_spare } else { Draw::take });
        let found = self.draw(caller.id(), draws).await;
        let waits = (0..3).map(|i| (i, draws[i].wait(found[i])));
        let refused = waits.filter(|(_, wait)| *wait > 0).max_by_key(|(_, wait)| *wait);
        Some(Reservation { caller: caller.clone(), charged, found, at: Timestamp::now(), refused })
    }

    async fn draw(&self, key: &Arc<str>, draws: [Draw; 3]) -> [i64; 3] {
        if let Some(shared) = &self.shared
            && let Ok(found) = draw_shared(shared, key, draws, None).await
        {
            self.memory().set(key, outcome(draws, found), self.now());
            return found;
        }
        self.memory().draw(key, draws, self.now())
    }

    /// No request waits for this.
    fn correct(&self, key: &Arc<str>, costs: [i64; 3]) {
        let draws = costs.map(Draw::correct);
        self.memory().draw(key, draws, self.now());
        if let (Some(shared), Ok(runtime)) = (self.shared.clone(), Handle::try_current()) {
            let key = key.clone();
            runtime.spawn(async move { draw_shared(&shared, &key, draws, None).await });
        }
    }

    fn now(&self) -> i64 {
        self.epoch.elapsed().as_micros() as i64
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reservation {
    /// A 429 that says when the same request will pass, unless others come first.
    pub fn verdict(&self) -> Result<(), Refusal> {
        let Some((index, wait)) = self.refused else { return Ok(()) };
        let limit = self.caller.limits().buckets()[index].map_or(0, |bucket| bucket.0.get());
        let unit = ["requests", "input tokens", "output tokens"][index];
        let message =
            format!("This request would exceed this API key's rate limit of {limit} {unit} per minute");
        let retry = Retry::After(Duration::from_millis(wait.unsigned_abs().div_ceil(1000)));
        Err(Refusal { retry, ..ApiError::new(ErrorKind::RateLimit, message).into() })
    }

    /// Keeps the buckets close to what a running reply has spent.
    pub fn follow(&mut self, limiter: &Limiter, usage: &Usage) {
        self.charge(limiter, usage, STEP);
    }

    /// Charges exactly what a finished reply has spent.
    pub fn settle(&mut self, limiter: &Limiter, usage: &Usage) {
        self.charge(limiter, usage, 1);
    }

    /// Writes the levels as the request found them, less what it has been charged.
    pub fn announce(&self, headers: &mut HeaderMap) {
        let charged = if self.refused.is_some() { [0; 3] } else { self.charged };
        let backlogs = outcome(charged.map(Draw::correct), self.found);
        headers::write(headers, self.caller.limits().buckets(), backlogs, self.at);
    }

    fn charge(&mut self, limiter: &Limiter, usage: &Usage, least: i64) {
        let input_tokens = usage.input_tokens.saturating_add(usage.cache_written());
        let due = self.caller.limits().costs(input_tokens, usage.output_tokens);
        let owed: [i64; 3] = std::array::from_fn(|i| due[i] - self.charged[i]);
        if self.refused.is_none() && owed.iter().any(|cost| cost.abs() >= least) {
            limiter.correct(self.caller.id(), owed);
            self.charged = due;
        }
    }
}

#[cfg(test)]
mod tests;
