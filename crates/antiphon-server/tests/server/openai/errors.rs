//! What becomes of the upstream's failures.

use antiphon_server::backend::Backend;

use super::*;
use crate::http::outline;

#[tokio::test]
async fn every_engine_s_overflow_is_the_api_s() {
    for (said, tokens) in [
        ("request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it", 9000),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", 9000),
        ("Input length (9000 tokens) exceeds the maximum allowed length (8192 tokens).", 9000),
        (
            "This model's maximum context length is 8192 tokens. However, your request has 9000 input tokens.",
            9000,
        ),
        (
            "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.",
            9000,
        ),
        ("The decoder prompt (length 9000) is longer than the maximum model length of 8192.", 9000),
        (
            "This model's maximum context length is 8192 tokens. However, you requested 9100 tokens \
             (9000 in the messages, 100 in the completion).",
            9000,
        ),
        (
            "This model's maximum context length is 8192 tokens. However, you requested 0 output tokens and \
             your prompt contains at least 8193 input tokens, for a total of at least 8193 tokens.",
            8193,
        ),
    ] {
        for stream in [false, true] {
            let rig = Rig::new("other").await;
            rig.answers(fault(400, said)).answers(fault(400, said));
            let message = rig.post(json!({"stream": stream})).await.invalid().await;
            assert_eq!(message, format!("prompt is too long: {tokens} tokens > 8192 maximum"), "{said}");
        }
    }
    let rig = Rig::new("sglang").await;
    let error =
        json!({"code": 400, "message": "The input (9000 tokens) is longer than the model's context length"});
    let message =
        rig.answers(stream(&[json!({"error": error})])).post(json!({"stream": true})).await.invalid().await;
    assert_eq!(message, "prompt is too long: 9000 tokens > 8192 maximum");
}

#[tokio::test]
async fn a_prompt_that_ollama_would_cut_is_refused() {
    let rig =
        Rig::with("library", json!({}), OpenAiSettings { context: Some(1000), ..Default::default() }).await;
    let message = rig.post(json!({"system": "word".repeat(1000)})).await.invalid().await;
    assert!(
        message.starts_with("prompt is too long: 10") && message.ends_with("> 1000 maximum"),
        "{message}"
    );
}

#[tokio::test]
async fn a_large_max_tokens_is_no_overflow() {
    let rig = Rig::new("sglang").await;
    assert_eq!(rig.sends(json!({"max_tokens": 128_000})).await["max_tokens"], Value::Null);

    let said = "Requested token count exceeds the model's maximum context length of 8192 tokens. You requested \
                a total of 9000 tokens: 5000 tokens from the input messages and 4000 tokens for the completion.";
    rig.answers(fault(400, said)).post(json!({"max_tokens": 4000})).await.ok().await;
    let [mut first, second] = <[_; 2]>::try_from(rig.seen()).ok().unwrap().map(|seen| seen.body);
    assert_eq!(first.as_object_mut().unwrap().remove("max_tokens"), Some(json!(4000)));
    assert_eq!(first, second);
}

#[tokio::test]
async fn max_tokens_is_left_out_only_beyond_the_engine_s_own_window() {
    let settings = OpenAiSettings { context: Some(1000), ..Default::default() };
    let rig = Rig::with("vllm", json!({}), settings).await;
    assert_eq!(rig.sends(json!({"max_tokens": 2000})).await["max_tokens"], 2000);

    let settings = OpenAiSettings { engine: Some(antiphon_server::EngineKind::Sglang), ..Default::default() };
    let rig = Rig::with("proxy", json!({}), settings).await;
    let said = "max_completion_tokens is too large: 9000.This model supports at most 8192 completion tokens.";
    rig.answers(fault(400, said));
    assert_eq!(rig.sends(json!({"max_tokens": 9000})).await["max_tokens"], Value::Null);
}

#[tokio::test]
async fn the_window_in_an_error_overrules_the_listed_one() {
    let said = "Requested token count exceeds the model's maximum context length. This model's maximum \
                context length is 6000 tokens on this server. You requested a total of 9000 tokens: 5000 \
                tokens from the input messages and 4000 tokens for the completion.";
    let choice = json!({"message": {"content": "It is"}, "finish_reason": "length"});
    let usage = json!({"prompt_tokens": 5000, "completion_tokens": 1000});
    let rig = Rig::new("sglang").await;
    rig.answers(fault(400, said)).answers(Json(json!({"choices": [choice], "usage": usage})));
    let message = rig.post(json!({"max_tokens": 4000})).await.ok().await;
    assert_eq!(message["stop_reason"], "model_context_window_exceeded");
}

#[tokio::test]
async fn statuses_keep_their_meaning_for_the_caller() {
    let rig = Rig::new("other").await;
    let limited =
        rig.answers(([("retry-after", "7")], fault(429, "Slow down"))).post(json!({"stream": true})).await;
    assert_eq!(limited.header("retry-after"), Some("7"));
    assert_eq!(limited.refused(429, "rate_limit_error").await, "The upstream answered 429: Slow down");

    for (theirs, said, ours, kind) in [
        (400, "Bad schema", 400, "invalid_request_error"),
        (422, "Bad schema", 400, "invalid_request_error"),
        (404, "No such model", 500, "api_error"),
        (500, "Context size has been exceeded.", 500, "api_error"),
        (503, "Loading model", 529, "overloaded_error"),
    ] {
        let message = rig.answers(fault(theirs, said)).post(json!({})).await.refused(ours, kind).await;
        assert!(message.ends_with(said), "{message}");
    }
    let message =
        rig.answers(fault(401, "Bad key sk-123")).post(json!({})).await.refused(500, "api_error").await;
    assert_eq!(message, "The upstream refused this server's key with 401 Unauthorized");
    rig.answers("<html>").post(json!({})).await.refused(500, "api_error").await;
}

#[tokio::test]
async fn a_stream_that_breaks_ends_in_an_error_and_never_in_a_stop() {
    let (rig, begun) = (Rig::new("other").await, events(&[delta(json!({"content": "It is rain"}))]));
    for rest in
        ["", "data: {\"choi", "data: {\"error\": {\"message\": \"Out of memory\"}}\n\ndata: [DONE]\n\n"]
    {
        let events =
            rig.answers(streaming(begun.clone() + rest)).post(json!({"stream": true})).await.events().await;
        assert_eq!(outline(&events), "message_start content_block_start content_block_delta error");
        rig.answers(streaming(begun.clone() + rest)).post(json!({})).await.refused(500, "api_error").await;
    }
    // Before the first event, it is still a status.
    rig.answers(streaming("")).post(json!({"stream": true})).await.refused(500, "api_error").await;
}

#[tokio::test]
async fn an_upstream_that_goes_away_fails_its_probe_and_keeps_its_address_private() {
    let (listener, stop) = (listen().await, tokio_util::sync::CancellationToken::new());
    let url = format!("http://{}/v1/", listener.local_addr().unwrap());
    let engine = Router::new().route("/v1/models", get(async || Json(json!({"data": [{"id": MODEL}]}))));
    let engine = tokio::spawn(
        axum::serve(listener, engine).with_graceful_shutdown(stop.clone().cancelled_owned()).into_future(),
    );
    let backend = OpenAi::connect(&url, OpenAiSettings::default()).await.unwrap();
    backend.probe().await.unwrap();
    stop.cancel();
    engine.await.unwrap().unwrap();
    let refusal = format!("{:?}", backend.probe().await.unwrap_err());
    assert!(refusal.contains("cannot be reached") && !refusal.contains("127.0.0.1"), "{refusal}");
    assert_eq!(
        OpenAi::connect("localhost:8000", OpenAiSettings::default()).await.err().unwrap().status(),
        400
    );
}
