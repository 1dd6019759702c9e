use futures_util::future::join_all;

use super::*;

const BYTES_PER_TOKEN: usize = 4;

fn announcing(bucket: &str, limit: u64, remaining: u64) -> HeaderMap {
    let pairs = [("limit", limit), ("remaining", remaining)];
    let name = |part| format!("anthropic-ratelimit-{bucket}-{part}").parse().unwrap();
    pairs.into_iter().map(|(part, number)| (name(part), number.into())).collect()
}

async fn limiter_told(headers: HeaderMap) -> Limiter {
    let limiter = Limiter::default();
    limiter.admit("m", 0).await.accepted(&headers);
    limiter
}

async fn seconds_to_admit(limiter: &Limiter, model: &str, tokens: usize) -> u64 {
    let start = Instant::now();
    limiter.admit(model, tokens * BYTES_PER_TOKEN).await;
    start.elapsed().as_secs_f64().round() as u64
}

#[tokio::test(start_paused = true)]
async fn a_burst_uses_what_remains_and_then_goes_in_order_at_the_refill_rate() {
    let limiter = limiter_told(announcing("requests", 30, 2)).await;
    let waits = join_all((0..5).map(|_| seconds_to_admit(&limiter, "m", 0))).await;
    assert_eq!(waits, [0, 0, 2, 4, 6]);
    assert_eq!(seconds_to_admit(&limiter, "another", 0).await, 0);
}

#[tokio::test(start_paused = true)]
async fn requests_in_flight_count_against_the_first_limit_learnt() {
    let limiter = Limiter::default();
    let mut permits = join_all((0..4).map(|_| limiter.admit("m", 0))).await;
    permits[0].accepted(&announcing("requests", 60, 1));
    assert_eq!(seconds_to_admit(&limiter, "m", 0).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_prompt_read_from_the_cache_gives_its_tokens_to_the_one_waiting() {
    let limiter = limiter_told(announcing("input-tokens", 6000, 6000)).await;
    let first = limiter.admit("m", 6000 * BYTES_PER_TOKEN).await;
    let reply = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        first.settle(&Usage { cache_read_input_tokens: Some(5990), ..Usage::new(10, 1) });
    };
    assert_eq!(tokio::join!(seconds_to_admit(&limiter, "m", 6000), reply).0, 2);
}

#[tokio::test(start_paused = true)]
async fn a_prompt_larger_than_the_limit_goes_when_the_bucket_is_full() {
    let limiter = limiter_told(announcing("input-tokens", 600, 300)).await;
    assert_eq!(seconds_to_admit(&limiter, "m", 10_000).await, 30);
}

#[tokio::test(start_paused = true)]
async fn output_is_paid_for_afterwards() {
    let limiter = limiter_told(announcing("output-tokens", 600, 600)).await;
    limiter.admit("m", 0).await.settle(&Usage::new(0, 700));
    assert_eq!(seconds_to_admit(&limiter, "m", 0).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_spread_out_until_the_server_has_answered() {
    let (limiter, start) = (Limiter::default(), Instant::now());
    let mut permits = join_all((0..20).map(|_| limiter.admit("m", 0))).await;
    assert_eq!(start.elapsed(), Duration::from_millis(120));
    permits[0].accepted(&HeaderMap::new());
    join_all((0..200).map(|_| limiter.admit("m", 0))).await;
    assert_eq!(start.elapsed(), Duration::from_millis(130));
}

#[tokio::test(start_paused = true)]
async fn requests_are_expected_to_cost_what_the_last_one_did() {
    let limiter = limiter_told(announcing("output-tokens", 600, 600)).await;
    limiter.admit("m", 0).await.settle(&Usage::new(0, 400));
    assert_eq!(join_all((0..3).map(|_| seconds_to_admit(&limiter, "m", 0))).await, [0, 20, 60]);

    let limiter = limiter_told(announcing("input-tokens", 600, 600)).await;
    limiter.admit("m", 150 * BYTES_PER_TOKEN).await.settle(&Usage::new(450, 0));
    assert_eq!(seconds_to_admit(&limiter, "m", 150).await, 30);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_reveals_a_debt_of_output() {
    let limiter = limiter_told(announcing("output-tokens", 600, 600)).await;
    limiter.admit("m", 0).await.settle(&Usage::new(0, 100));
    let pause = Some(Duration::from_secs(30));
    limiter.admit("m", 0).await.refused(&announcing("output-tokens", 600, 0), pause);
    assert_eq!(join_all((0..2).map(|_| seconds_to_admit(&limiter, "m", 0))).await, [30, 40]);
}

#[tokio::test(start_paused = true)]
async fn one_refusal_holds_back_the_whole_queue() {
    let limiter = Limiter::default();
    limiter.admit("m", 0).await.refused(&HeaderMap::new(), Some(Duration::from_secs(7)));
    assert_eq!(seconds_to_admit(&limiter, "m", 0).await, 7);
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_zero_is_left_to_the_server_to_explain() {
    let limiter = limiter_told(announcing("requests", 0, 0)).await;
    assert_eq!(seconds_to_admit(&limiter, "m", 0).await, 0);
}

/// The server's side is the plain definition of a token bucket, and must never run dry.
#[tokio::test(start_paused = true)]
async fn random_traffic_never_overdraws_the_servers_bucket() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let limit = random.u64(1..200);
        let limiter = limiter_told(announcing("requests", limit, limit - 1)).await;
        let server = Mutex::new(((limit - 1) as f64, Instant::now()));
        let (limiter, server) = (&limiter, &server);
        join_all((0..200).map(|_| (random.u64(0..60_000), random.u64(0..5000))).map(
            |(arrival, latency)| async move {
                tokio::time::sleep(Duration::from_millis(arrival)).await;
                let mut permit = limiter.admit("m", 0).await;
                let (level, as_of) = *lock(server);
                let refilled = level + as_of.elapsed().as_secs_f64() * limit as f64 / 60.0;
                let level = refilled.min(limit as f64) - 1.0;
                assert!(level > -1e-6, "seed {seed}: overdrawn to {level}");
                *lock(server) = (level, Instant::now());
                tokio::time::sleep(Duration::from_millis(latency)).await;
                permit.accepted(&announcing("requests", limit, level as u64));
            },
        ))
        .await;
    }
}
