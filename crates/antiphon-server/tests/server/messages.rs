//! What a reply looks like, and what is refused before one begins.

use antiphon_protocol::{ApiError, StopReason};
use antiphon_server::backend::Step;
use serde_json::{Value, json};

use crate::fake::{MODEL, QUEUE, Rig, WINDOW};
use crate::http::{ask, logged, outline};

fn words(count: u64) -> Value {
    json!([{"role": "user", "content": "word ".repeat(count as usize)}])
}

#[tokio::test]
async fn a_plain_reply_is_the_whole_message() {
    let message = Rig::new().await.exchange(&ask(MODEL, json!({})), 0).await.ok().await;
    let expected = json!({
        "type": "message", "id": message["id"], "role": "assistant", "model": MODEL,
        "content": [{"type": "text", "text": "Hello there"}],
        "stop_reason": "end_turn", "stop_sequence": null, "stop_details": null,
        "usage": {
            "input_tokens": 1, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
            "output_tokens": 2, "service_tier": "standard",
        },
        "container": null, "diagnostics": null,
    });
    assert_eq!(message, expected);
}

#[tokio::test]
async fn a_streamed_reply_is_ordered_events() {
    let events = Rig::new().await.exchange(&ask(MODEL, json!({"stream": true})), 0).await.events().await;
    let order =
        "message_start content_block_start content_block_delta content_block_stop message_delta message_stop";
    assert_eq!(outline(&events), order);
    assert_eq!([&events[2]["delta"]["text"], &events[3]["delta"]["text"]], ["Hello", " there"]);
}

#[tokio::test]
async fn what_newer_clients_send_is_accepted_and_a_mistake_is_named() {
    let rig = Rig::new().await;
    let fields = json!({
        "messages": [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "later_field": 1,
    });
    let http = rig.http.with("anthropic-beta", "context-management-2025-06-27, later-2031-01-01");
    let response =
        rig.answering(http.send("POST", "/v1/messages?beta=true", ask(MODEL, fields).to_string()), 0).await;
    let id = response.id();
    response.ok().await;
    assert!(logged(&id).contains(r#"ignored="later_field""#));

    let misspelt = rig.http.post(&ask(MODEL, json!({"stop_sequence": ["x"]}))).await.invalid().await;
    assert_eq!(misspelt, "stop_sequence: Extra inputs are not permitted");
    let sampled = ask(MODEL, json!({"temperature": 0}));
    let gone = rig.http.with("anthropic-version", "2026-10-21").post(&sampled).await.invalid().await;
    assert_eq!(gone, "temperature: Extra inputs are not permitted");
}

#[tokio::test]
async fn an_oversized_prompt_is_refused_before_any_stream_but_still_counted() {
    let rig = Rig::new().await;
    for stream in [false, true] {
        let response = rig.http.post(&ask(MODEL, json!({"messages": words(9000), "stream": stream}))).await;
        assert_eq!(response.invalid().await, "prompt is too long: 9000 tokens > 8192 maximum");
    }
    let count = rig.http.count(ask(MODEL, json!({"messages": words(9000)}))).await.ok().await;
    assert_eq!(count, json!({"input_tokens": 9000}));
    rig.exchange(&ask(MODEL, json!({"messages": words(WINDOW)})), 0).await.ok().await;
    assert_eq!(rig.http.get("/v1/models").await.ok().await["data"][0]["max_input_tokens"], WINDOW);
}

#[tokio::test]
async fn max_tokens_beyond_the_window_is_served() {
    let (work, response) = Rig::new().await.begin(&ask(MODEL, json!({"max_tokens": 128_000}))).await;
    work.send(Step::Started { reused: 0 }).await;
    work.finish(StopReason::ModelContextWindowExceeded).await;
    assert_eq!(response.await.unwrap().ok().await["stop_reason"], "model_context_window_exceeded");
}

#[tokio::test]
async fn a_full_queue_is_a_529_and_tokens_are_still_counted() {
    let rig = Rig::new().await;
    let fields =
        json!({"system": "Be brief.", "tools": [{"name": "clock", "input_schema": {"type": "object"}}]});
    let mut streamed = ask(MODEL, fields.clone());
    streamed["stream"] = true.into();
    let mut waiting = Vec::new();
    for _ in 0..QUEUE {
        waiting.push(rig.http.post(&streamed).await);
    }
    let busy = rig.http.post(&streamed).await;
    assert_eq!(busy.header("retry-after"), Some("5"));
    busy.refused(529, "overloaded_error").await;

    assert_eq!(rig.http.count(ask(MODEL, fields)).await.ok().await, json!({"input_tokens": 13}));
    assert_eq!(waiting[0].event().await.unwrap()["message"]["usage"]["input_tokens"], 13);
}

#[tokio::test]
async fn a_backend_that_fails_or_vanishes_never_looks_like_success() {
    let rig = Rig::new().await;
    for (stream, vanishes) in [(false, false), (false, true), (true, false), (true, true)] {
        let (work, response) = rig.begin(&ask(MODEL, json!({"stream": stream}))).await;
        work.send(Step::Started { reused: 0 }).await;
        work.say("Half").await;
        if !vanishes {
            work.steps.send(Err(ApiError::internal("Out of memory"))).await.unwrap();
        }
        drop(work);
        let response = response.await.unwrap();
        if stream {
            let events = response.events().await;
            assert_eq!(outline(&events), "message_start content_block_start content_block_delta error");
            assert_eq!(events[3]["error"]["type"], "api_error");
        } else {
            assert_eq!(response.refused(500, "api_error").await == "Out of memory", !vanishes);
        }
    }
}

#[tokio::test]
async fn threads_are_refused_by_the_code_that_makes_sdks_fall_back() {
    let script = antiphon_server::Script::new().says("Unused").serve().await.unwrap();
    for http in [Rig::new().await.http, crate::http::Http::new(script.url())] {
        let body = ask("claude-sonnet-5", json!({"thread": {"type": "create"}}));
        let response = http.with("anthropic-beta", "message-threads-2026-08-12").post(&body).await;
        assert_eq!(response.status, 400);
        let error = response.try_json().await.unwrap();
        assert_eq!(error["error"]["details"]["error_code"], "thread_unsupported_request");
    }
}

#[tokio::test]
async fn the_log_line_has_the_figures_and_no_prompt_key_or_control_character() {
    let rig = Rig::with(|server| server.api_key("secret-key")).await;
    let fields = json!({"system": "private words", "metadata": {"user_id": "ann\nFORGED \u{1b}[2J"}});
    let response = rig.answering(rig.http.with("x-api-key", "secret-key").post(&ask(MODEL, fields)), 2).await;
    let id = response.id();
    response.ok().await;
    let line = logged(&id);
    let figures =
        r#"POST /v1/messages 200 end_turn model="team/tiny" input=3 cached=0 reused=2 output=2 first_token="#;
    for part in [figures, " tokens_per_s=", r#"user="ann\nFORGED \u{1b}[2J""#] {
        assert!(line.contains(part), "{line}");
    }
    assert!(!line.contains("private") && !line.contains("secret"), "{line}");
}
