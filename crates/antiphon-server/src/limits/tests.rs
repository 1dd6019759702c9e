//! One definition of a token bucket, to which both stores are held.

#[cfg(unix)]
#[path = "../../tests/server/redis.rs"]
mod server;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::*;

/// As large as a real clock's reading, which Lua has to hold exactly.
const START: i64 = 1_800_000_000 * 1_000_000;
/// Each step rounds by under a microsecond.
const STEPS: usize = 60;

#[derive(Clone, Copy, Debug)]
enum Step {
    Wait(i64),
    Request { input: u64 },
    Correct { refund: u64, output: u64 },
}

fn histories() -> Vec<([u64; 3], Vec<Step>)> {
    let step = prop_oneof![
        1 => prop_oneof![0..1000i64, 0..2 * MINUTE].prop_map(Step::Wait),
        4 => (0..3000u64).prop_map(|input| Step::Request { input }),
        2 => (0..3000u64, 0..2000u64).prop_map(|(refund, output)| Step::Correct { refund, output }),
    ];
    let history = ((1..20u64, 500..20_000u64, 100..20_000u64).prop_map(Into::into), vec(step, STEPS));
    let mut runner = TestRunner::deterministic();
    (0..100).map(|_| history.new_tree(&mut runner).unwrap().current()).collect()
}

/// The reference counts tokens, not time, and in floating point.
async fn acts_as_token_buckets(mut store: impl AsyncFnMut(Arc<str>, [Draw; 3], i64) -> [i64; 3]) {
    let (mut admitted, mut refused) = (0, 0);
    for (case, (limits, steps)) in histories().into_iter().enumerate() {
        let (key, mut now) = (Arc::<str>::from(case.to_string()), START);
        let buckets = limits.map(|limit| Bucket(limit.try_into().unwrap()));
        let (limits, mut levels) = (limits.map(|it| it as f64), limits.map(|it| it as f64));
        let micros = |i: usize, tokens: f64| tokens / limits[i] * MINUTE as f64;
        for step in steps {
            let change = match step {
                Step::Wait(time) => {
                    now += time;
                    limits.map(|limit| limit * time as f64 / MINUTE as f64)
                }
                Step::Correct { refund, output } => {
                    let costs = [0, -buckets[1].cost(refund), buckets[2].cost(output)];
                    store(key.clone(), costs.map(Draw::correct), now).await;
                    [0.0, refund as f64, -(output as f64)]
                }
                Step::Request { input } => {
                    let amounts = [1, input, 0];
                    let draws = std::array::from_fn(|i| Draw::take(buckets[i].cost(amounts[i])));
                    let found = store(key.clone(), draws, now).await;
                    for i in 0..3 {
                        let wait = micros(i, (amounts[i] as f64).min(limits[i]) - levels[i]).max(0.0);
                        assert!((draws[i].wait(found[i]) as f64 - wait).abs() < STEPS as f64, "case {case}");
                        let shown = buckets[i].remaining(found[i]) as f64;
                        assert!((-0.1..1.1).contains(&(levels[i].max(0.0) - shown)), "case {case}");
                    }
                    if (0..3).any(|i| draws[i].wait(found[i]) > 0) {
                        refused += 1;
                        continue;
                    }
                    admitted += 1;
                    amounts.map(|amount| -(amount as f64))
                }
            };
            levels = std::array::from_fn(|i| (levels[i] + change[i]).min(limits[i]));
        }
    }
    assert!(admitted > 500 && refused > 500, "{admitted} and {refused}");
}

#[tokio::test]
async fn memory_acts_as_token_buckets() {
    let mut memory = Memory::default();
    acts_as_token_buckets(async |key, draws, now| memory.draw(&key, draws, now)).await;
}

#[cfg(unix)]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_acts_as_token_buckets() {
    let redis = server::Redis::start();
    let shared = Shared::new(&redis.url).unwrap();
    shared.reconnect().await;
    acts_as_token_buckets(async |key, draws, now| {
        draw_shared(&shared, &key, draws, Some(now)).await.unwrap()
    })
    .await;
}

fn caller(requests: u64, input_tokens: u64, output_tokens: u64) -> Caller {
    let [requests, input_tokens, output_tokens] =
        [requests, input_tokens, output_tokens].map(NonZeroU64::new);
    let limits = Limits { requests, input_tokens, output_tokens };
    Caller::new("key", crate::Grant { limits, ..crate::Grant::default() })
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_neither_early_nor_a_millisecond_late() {
    for caller in [caller(7, 0, 0), caller(0, 1111, 0), caller(0, 0, 333), caller(7, 1111, 333)] {
        let limiter = Limiter::default();
        for _ in 0..30 {
            let mut reservation = limiter.reserve(&caller, 500, false).await.unwrap();
            if let Err(Refusal { retry: Retry::After(wait), .. }) = reservation.verdict() {
                tokio::time::advance(wait - Duration::from_millis(1)).await;
                assert!(limiter.reserve(&caller, 500, false).await.unwrap().verdict().is_err());
                tokio::time::advance(Duration::from_millis(1)).await;
                reservation = limiter.reserve(&caller, 500, false).await.unwrap();
            }
            reservation.verdict().unwrap();
            reservation.settle(&limiter, &Usage::new(500, 100));
        }
        assert!(limiter.now() > MINUTE);
    }
}

#[tokio::test(start_paused = true)]
async fn absurd_limits_and_counts_overflow_nothing() {
    for (caller, wait) in [(caller(1, 1, 1), 24 * 3600), (caller(u64::MAX, u64::MAX, u64::MAX), 60)] {
        let limiter = Limiter::default();
        let mut first = limiter.reserve(&caller, u64::MAX, false).await.unwrap();
        first.settle(&limiter, &Usage::new(u64::MAX, u64::MAX));
        first.announce(&mut HeaderMap::new());
        let refusal = limiter.reserve(&caller, u64::MAX, false).await.unwrap().verdict().unwrap_err();
        assert_eq!(refusal.retry, Retry::After(Duration::from_secs(wait)));
    }
}

#[tokio::test]
async fn an_upstreams_headers_stay_where_it_has_less_left() {
    let reservation = Limiter::default().reserve(&caller(10, 50_000, 0), 0, false).await.unwrap();
    let name = |name| format!("anthropic-ratelimit-{name}-remaining");
    let upstream = [("requests", 3), ("input-tokens", 900_000), ("output-tokens", 7000)];
    let mut headers =
        upstream.into_iter().map(|(it, left)| (name(it).parse().unwrap(), left.into())).collect();
    reservation.announce(&mut headers);
    assert_eq!(upstream.map(|(it, _)| headers[name(it)].clone()), ["3", "50000", "7000"]);
}
