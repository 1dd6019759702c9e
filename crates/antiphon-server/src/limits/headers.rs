//! The twelve `anthropic-ratelimit-*` headers.

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;

use super::bucket::Bucket;

/// The API reports tokens to the nearest multiple of this.
const TOKEN_STEP: u64 = 1000;

macro_rules! names {
    ($bucket:literal) => {
        [
            HeaderName::from_static(concat!("anthropic-ratelimit-", $bucket, "-limit")),
            HeaderName::from_static(concat!("anthropic-ratelimit-", $bucket, "-remaining")),
            HeaderName::from_static(concat!("anthropic-ratelimit-", $bucket, "-reset")),
        ]
    };
}

static NAMES: [[HeaderName; 3]; 4] =
    [names!("requests"), names!("input-tokens"), names!("output-tokens"), names!("tokens")];

#[derive(Clone, Copy)]
struct Level {
    limit: u64,
    remaining: u64,
    backlog: i64,
}

/// Describes those of the buckets that exist, whose `backlogs` were measured `at` this time.
pub(super) fn write(
    headers: &mut HeaderMap,
    buckets: [Option<Bucket>; 3],
    backlogs: [i64; 3],
    at: Timestamp,
) {
    let [requests, input, output] = std::array::from_fn(|i| {
        let (bucket, backlog) = (buckets[i]?, backlogs[i]);
        Some(Level { limit: bucket.0.get(), remaining: bucket.remaining(backlog), backlog })
    });
    let [input, output] = [input, output].map(|level| level.map(Level::rounded));
    let tokens = input.into_iter().chain(output).reduce(Level::plus);
    for (level, [limit, remaining, reset]) in [requests, input, output, tokens].into_iter().zip(&NAMES) {
        // A relayed response has the upstream's headers, and the caller is bound by whichever has less left.
        let upstream = headers.get(remaining).and_then(|it| it.to_str().ok()?.parse::<u64>().ok());
        let Some(level) = level.filter(|ours| upstream.is_none_or(|left| ours.remaining <= left)) else {
            continue;
        };
        headers.insert(limit, level.limit.into());
        headers.insert(remaining, level.remaining.into());
        if let Some(time) = next_second(at.as_microsecond() + level.backlog) {
            headers.insert(reset, time);
        }
    }
}

fn next_second(microsecond: i64) -> Option<HeaderValue> {
    Timestamp::from_second((microsecond + 999_999) / 1_000_000).ok()?.to_string().try_into().ok()
}

impl Level {
    fn rounded(self) -> Self {
        let nearest = self.remaining.saturating_add(TOKEN_STEP / 2) / TOKEN_STEP * TOKEN_STEP;
        Self { remaining: nearest.min(self.limit), ..self }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            limit: self.limit.saturating_add(other.limit),
            remaining: self.remaining.saturating_add(other.remaining),
            backlog: self.backlog.max(other.backlog),
        }
    }
}
