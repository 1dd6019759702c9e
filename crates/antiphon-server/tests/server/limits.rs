//! Rate limits as a caller meets them, and the limits on connections.

use std::time::Duration;

use antiphon_protocol::{ApiError, Piece, StopReason};
use antiphon_server::Grant;
use antiphon_server::backend::Step;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::accounts::{Site, becomes, eventually, limited};
use crate::fake::{MODEL, Rig};
use crate::http::{Response, ask, skip};

fn header(response: &Response, name: &str) -> Option<String> {
    response.header(&format!("anthropic-ratelimit-{name}")).map(Into::into)
}

/// A prompt of this many tokens, marked for the cache, and one more.
fn long(tokens: usize) -> Value {
    let text =
        json!({"type": "text", "text": "word ".repeat(tokens), "cache_control": {"type": "ephemeral"}});
    ask(MODEL, json!({"system": [text]}))
}

#[tokio::test]
async fn a_reply_carries_all_twelve_headers_and_other_routes_none() {
    let site = Site::keyed().await;
    let (_, http) = site.key(limited(10, 8000, 600)).await;
    let before = Timestamp::now();
    let response = site.rig.answering(http.post(&long(3999)), 0).await;
    let after = Timestamp::now();
    let expected = [
        ("requests", 10, 9, 6),
        ("input-tokens", 8000, 4000, 30),
        ("output-tokens", 600, 600, 0),
        ("tokens", 8600, 4600, 30),
    ];
    for (bucket, limit, remaining, seconds) in expected {
        let [shown, left, reset] =
            ["limit", "remaining", "reset"].map(|it| header(&response, &format!("{bucket}-{it}")).unwrap());
        assert_eq!([shown, left], [limit.to_string(), remaining.to_string()], "{bucket}");
        let drawn_at = reset.parse::<Timestamp>().unwrap().as_second() - seconds;
        assert!((before.as_second()..=after.as_second() + 2).contains(&drawn_at), "{bucket}");
    }
    let (_, unlimited) = site.key(Grant::default()).await;
    for response in [http.count(long(1)).await, http.get("/v1/models").await, site.ask(&unlimited).await] {
        assert_eq!((response.status, header(&response, "requests-limit")), (200, None));
    }
}

#[tokio::test]
async fn an_empty_bucket_is_a_429_that_says_which_and_for_how_long() {
    let site = Site::keyed().await;
    let ((_, http), (_, other)) = (site.key(limited(2, 0, 0)).await, site.key(limited(2, 0, 0)).await);
    http.post(&ask(MODEL, json!({"max_tokens": -1}))).await.invalid().await;
    for _ in 0..2 {
        site.ask(&http).await.ok().await;
    }
    let refused = site.ask(&http).await;
    let seconds: u64 = refused.header("retry-after").unwrap().parse().unwrap();
    assert!((25..=30).contains(&seconds), "{seconds}");
    assert_eq!(header(&refused, "requests-remaining").unwrap(), "0");
    assert_eq!(header(&refused, "tokens-limit"), None);
    let message = refused.refused(429, "rate_limit_error").await;
    assert_eq!(message, "This request would exceed this API key's rate limit of 2 requests per minute");
    site.ask(&other).await.ok().await;
    skip(seconds).await;
    site.ask(&http).await.ok().await;
    assert_eq!(site.ask(&http).await.status, 429);
}

#[tokio::test]
async fn cache_reads_are_free_unless_the_prompt_was_computed_again() {
    let site = Site::keyed().await;
    let (_, http) = site.key(limited(0, 3000, 0)).await;
    for reused in [0, 2000, 2000, 2000, 0] {
        site.rig.answering(http.post(&long(2000)), reused).await.ok().await;
    }
    assert!(site.ask(&http).await.refused(429, "rate_limit_error").await.contains("3000 input tokens"));
}

#[tokio::test]
async fn output_counts_as_it_is_made_even_if_the_caller_then_leaves() {
    let site = Site::keyed().await;
    let (_, http) = site.key(limited(0, 0, 5)).await;
    let streamed = ask(MODEL, json!({"stream": true, "max_tokens": 100_000}));
    let (mut response, work) = tokio::join!(http.post(&streamed), site.rig.work());
    site.ask(&http).await.ok().await;
    for _ in 0..10 {
        work.say("word").await;
        while response.event().await.unwrap()["type"] != "content_block_delta" {}
    }
    assert!(site.ask(&http).await.refused(429, "rate_limit_error").await.contains("5 output tokens"));
    drop(response);
    work.steps.closed().await;
    assert_eq!(site.ask(&http).await.status, 429);
}

#[tokio::test]
async fn a_request_that_no_model_took_gets_its_tokens_back() {
    let site = Site::keyed().await;
    let ((_, http), body) = (site.key(limited(0, 3000, 0)).await, long(2000));
    let fails = async {
        let work = site.rig.work().await;
        work.steps.send(Err(ApiError::internal("Broken"))).await.unwrap();
    };
    assert_eq!(tokio::join!(http.post(&body), fails).0.status, 500);
    site.rig.answering(http.post(&body), 0).await.ok().await;
}

#[tokio::test]
async fn connections_past_the_limit_are_told_so_and_closed() {
    let rig = Rig::with(|server| server.max_connections(2)).await;
    let streamed = ask(MODEL, json!({"stream": true}));
    let (_first, (second, response)) = (rig.begin(&streamed).await, rig.begin(&streamed).await);
    let refused = rig.http.get("/v1/models").await;
    assert_eq!([refused.header("connection"), refused.header("retry-after")], [Some("close"), Some("5")]);
    let message = refused.refused(529, "overloaded_error").await;
    assert_eq!(message, "The server is at its limit of 2 open connections");
    second.finish(StopReason::EndTurn).await;
    response.await.unwrap().events().await;
    becomes(&rig.http, 200).await;
}

#[tokio::test]
async fn a_caller_who_never_reads_again_loses_its_place() {
    let (work, response) = Rig::new().await.begin(&ask(MODEL, json!({"stream": true}))).await;
    let _unread = response.await.unwrap();
    let piece = Step::Piece(Piece::Text("x".repeat(64 << 10)));
    while timeout(Duration::from_millis(200), work.send(piece.clone())).await.is_ok() {}
    skip(100).await;
    assert!(timeout(Duration::from_millis(50), work.steps.closed()).await.is_err());
    // The kernel may still take a little, which counts as reading.
    eventually(async || {
        skip(30).await;
        work.steps.is_closed()
    })
    .await;
}
