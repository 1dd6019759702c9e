//! Which failures are tried again, and after how long. These are the official SDKs' rules.

use std::time::{Duration, SystemTime};

use antiphon_protocol::ApiError;
use reqwest::header::HeaderMap;

use crate::transport::header;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// Far above any real `retry-after`; it keeps a nonsensical one from overflowing a clock.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

/// What a response's headers say about trying again.
#[derive(Debug, Default, PartialEq)]
pub struct Advice {
    /// The server's verdict, in `x-should-retry`.
    pub should_retry: Option<bool>,
    /// How long to wait first.
    pub retry_after: Option<Duration>,
}

impl Advice {
    /// `now` is for a `retry-after` that is a date.
    pub fn read(headers: &HeaderMap, now: SystemTime) -> Self {
        let until_date = || {
            let date: httpdate::HttpDate = header(headers, "retry-after")?;
            Some(SystemTime::from(date).duration_since(now).ok()?.as_secs_f64())
        };
        let seconds = header(headers, "retry-after-ms")
            .map(|milliseconds: f64| milliseconds / 1000.0)
            .or_else(|| header(headers, "retry-after"))
            .or_else(until_date);
        Self {
            should_retry: header(headers, "x-should-retry"),
            retry_after: seconds
                .filter(|seconds| *seconds > 0.0)
                .map(|seconds| Duration::from_secs_f64(seconds.min(MAX_RETRY_AFTER.as_secs_f64()))),
        }
    }
}

/// Whether a fault passes with time. A spend limit is a 429 that does not.
pub(crate) fn is_transient(status: u16, fault: &ApiError) -> bool {
    let out_of_money = fault.error_code().is_some_and(|code| code.ends_with("spend_limit_reached"));
    matches!(status, 408 | 409 | 429 | 500..) && !out_of_money
}

/// The wait when the server names none. `jitter` is between 0 and 1.
pub(crate) fn backoff(retries_so_far: u32, jitter: f64) -> Duration {
    let doubled = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(retries_so_far));
    doubled.min(MAX_BACKOFF).mul_f64(1.0 - jitter / 4.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(pairs: &[(&'static str, &str)]) -> Option<f64> {
        let headers = pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let advice = Advice::read(&headers.collect(), SystemTime::UNIX_EPOCH);
        advice.retry_after.map(|wait| wait.as_secs_f64())
    }

    #[test]
    fn retry_after_is_read_in_each_of_its_forms() {
        assert_eq!(wait(&[("retry-after", "120")]), Some(120.0));
        assert_eq!(wait(&[("retry-after", "0.5")]), Some(0.5));
        assert_eq!(wait(&[("retry-after", "9"), ("retry-after-ms", "250")]), Some(0.25));
        assert_eq!(wait(&[("retry-after", "Thu, 01 Jan 1970 00:00:30 GMT")]), Some(30.0));
        assert_eq!(wait(&[("retry-after", "inf")]), Some(86_400.0));
        for useless in ["0", "-1", "NaN", "soon", ""] {
            assert_eq!(wait(&[("retry-after", useless)]), None, "{useless}");
        }
    }

    #[test]
    fn backoff_doubles_up_to_eight_seconds_less_a_quarter_of_jitter() {
        let waits = [0, 1, 2, 3, 4, 5, 1000].map(|retries| backoff(retries, 0.0).as_secs_f64());
        assert_eq!(waits, [0.5, 1.0, 2.0, 4.0, 8.0, 8.0, 8.0]);
        assert_eq!(backoff(4, 1.0), Duration::from_secs(6));
    }

    #[test]
    fn only_faults_that_pass_are_transient() {
        let fault = ApiError::invalid("");
        let transient: Vec<_> = [307, 400, 401, 404, 408, 409, 413, 429, 500, 529]
            .into_iter()
            .filter(|status| is_transient(*status, &fault))
            .collect();
        assert_eq!(transient, [408, 409, 429, 500, 529]);
        assert!(!is_transient(429, &fault.with_code("enforced_spend_limit_reached")));
    }
}
