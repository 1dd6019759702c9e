//! The arithmetic of a token bucket, with no state and no clock.
//!
//! A bucket's whole state is its *backlog*: the microseconds until it is full again. Tokens are turned into
//! that unit here, so a store needs to know nothing of limits. It only adds, compares, and lets time pass.

use std::num::NonZeroU64;

/// The API's limits are per minute, and a bucket holds one minute's worth.
pub(super) const MINUTE: i64 = 60_000_000;
/// No one request locks a key out for longer, whatever an upstream claims that it spent.
const MAX_COST: i64 = 24 * 60 * MINUTE;

/// A bucket of this many tokens, which refills evenly in a minute.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket(pub NonZeroU64);

/// What to do to one bucket. A store applies three of these as one step, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Draw {
    /// Added to the backlog. A refund is negative.
    pub cost: i64,
    /// The draw is refused if the backlog is above this.
    pub allowance: i64,
}

impl Bucket {
    /// The time in which this many tokens come back.
    pub fn cost(self, tokens: u64) -> i64 {
        let micros = u128::from(tokens) * MINUTE as u128 / u128::from(self.0.get());
        micros.min(MAX_COST as u128) as i64
    }

    pub fn remaining(self, backlog: i64) -> u64 {
        let full_for = (MINUTE - backlog).clamp(0, MINUTE);
        (full_for as u128 * u128::from(self.0.get()) / MINUTE as u128) as u64
    }
}

impl Draw {
    /// Needs its cost to be in the bucket. More than a bucket holds goes when it is full, and leaves a debt.
    pub fn take(cost: i64) -> Self {
        Self { cost, allowance: (MINUTE - cost).max(0) }
    }

    /// Leaves half of the bucket. Work that waits its turn gets the whole rate this way, but never the burst.
    pub fn take_spare(cost: i64) -> Self {
        Self { cost, allowance: (MINUTE / 2 - cost).max(0) }
    }

    /// Is never refused, since what it pays for has happened.
    pub fn correct(cost: i64) -> Self {
        Self { cost, allowance: i64::MAX }
    }

    /// How long until this would be allowed; nothing if it is now.
    pub fn wait(self, backlog: i64) -> i64 {
        (backlog - self.allowance).max(0)
    }

    pub fn after(self, backlog: i64) -> i64 {
        (backlog + self.cost).max(0)
    }
}

/// The backlogs once a store has dealt with `draws`.
pub(super) fn outcome(draws: [Draw; 3], found: [i64; 3]) -> [i64; 3] {
    let is_allowed = draws.iter().zip(found).all(|(draw, backlog)| draw.wait(backlog) == 0);
    if is_allowed { std::array::from_fn(|i| draws[i].after(found[i])) } else { found }
}
