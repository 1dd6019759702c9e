//! `usage` follows the ledger, and never claims a read that the backend computed again.

use antiphon_server::backend::Step;
use serde_json::{Value, json};

use crate::fake::{MODEL, Rig};
use crate::http::{ask, logged, outline, skip, split};

/// A marked system prompt of 2,000 words, and a question of one.
fn marked(word: &str, mut fields: Value) -> Value {
    let text = format!("{word} ").repeat(2000);
    fields["system"] = json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]);
    ask(MODEL, fields)
}

async fn usage(rig: &Rig, body: &Value, reused: u64) -> [u64; 3] {
    split(&rig.exchange(body, reused).await.ok().await["usage"])
}

/// What `message_start` and `message_delta` say.
fn both(events: &[Value]) -> [[u64; 3]; 2] {
    [split(&events[0]["message"]["usage"]), split(&events[events.len() - 2]["usage"])]
}

#[tokio::test]
async fn a_stream_gives_the_same_usage_at_both_ends() {
    let (rig, body) = (Rig::new().await, marked("a", json!({"stream": true})));
    assert_eq!(both(&rig.exchange(&body, 0).await.events().await), [[1, 2000, 0]; 2]);
    assert_eq!(both(&rig.exchange(&body, 2000).await.events().await), [[1, 0, 2000]; 2]);
}

#[tokio::test]
async fn what_was_computed_again_is_not_a_read() {
    let (rig, body) = (Rig::new().await, marked("a", json!({})));
    assert_eq!(usage(&rig, &body, 0).await, [1, 2000, 0]);
    assert_eq!(usage(&rig, &body, 0).await, [1, 2000, 0]);
    assert_eq!(usage(&rig, &body, 1500).await, [1, 500, 1500]);
    assert_eq!(usage(&rig, &body, 2001).await, [1, 0, 2000]);
}

#[tokio::test]
async fn a_prefix_that_only_the_backend_remembers_is_a_write_and_shows_in_the_log() {
    let response = Rig::new().await.exchange(&marked("a", json!({})), 2000).await;
    let id = response.id();
    assert_eq!(split(&response.ok().await["usage"]), [1, 2000, 0]);
    assert!(logged(&id).contains("input=2001 cached=0 reused=2000"));
}

#[tokio::test]
async fn a_queued_stream_starts_without_its_read_and_is_corrected_at_the_end() {
    let rig = Rig::new().await;
    usage(&rig, &marked("a", json!({})), 0).await;
    let (work, response) = rig.begin(&marked("a", json!({"stream": true}))).await;
    skip(3).await;
    let response = response.await.unwrap();
    work.answer(2000).await;
    assert_eq!(both(&response.events().await), [[1, 2000, 0], [1, 0, 2000]]);
}

#[tokio::test]
async fn a_queued_plain_request_waits_for_its_true_usage() {
    let (rig, body) = (Rig::new().await, marked("a", json!({})));
    usage(&rig, &body, 0).await;
    let (work, response) = rig.begin(&body).await;
    skip(60).await;
    work.answer(2000).await;
    let usage = &response.await.unwrap().ok().await["usage"];
    assert_eq!(
        (split(usage), &usage["cache_creation"]["ephemeral_5m_input_tokens"]),
        ([1, 0, 2000], &json!(0))
    );
}

#[tokio::test]
async fn a_prefix_can_be_read_once_the_reply_that_writes_it_has_begun() {
    let rig = Rig::new().await;
    let (work, first) = rig.begin(&marked("a", json!({"stream": true}))).await;
    let first = first.await.unwrap();
    assert_eq!(work.job.marked, [2000]);
    assert_eq!(usage(&rig, &marked("a", json!({})), 2000).await, [1, 0, 2000]);
    work.send(Step::Cut).await;
    assert_eq!(outline(&first.events().await), "message_start cut");
}

#[tokio::test]
async fn keys_share_no_prefix_and_model_names_do() {
    let mut rig = Rig::with(|server| server.api_key("one").api_key("two")).await;
    let mut workspaces = Vec::new();
    for (key, model, read) in [("one", MODEL, 0), ("two", MODEL, 0), ("one", "claude-opus-5", 2000)] {
        rig.http = rig.http.with("x-api-key", key);
        let mut body = marked("a", json!({}));
        body["model"] = model.into();
        let (work, response) = rig.begin(&body).await;
        work.answer(2000).await;
        assert_eq!(split(&response.await.unwrap().ok().await["usage"])[2], read);
        workspaces.push(work.job.workspace);
    }
    assert!(workspaces[0] != workspaces[1] && workspaces[0] == workspaces[2]);
}

#[tokio::test]
async fn counting_writes_nothing() {
    let (rig, body) = (Rig::new().await, marked("a", json!({})));
    assert_eq!(rig.http.count(body.clone()).await.ok().await["input_tokens"], 2001);
    assert_eq!(usage(&rig, &body, 2000).await, [1, 2000, 0]);
}

#[tokio::test]
async fn diagnostics_name_the_cause_of_a_miss() {
    let rig = Rig::new().await;
    let after = |word, id: &Value| marked(word, json!({"diagnostics": {"previous_message_id": id}}));
    let first = rig.exchange(&after("a", &Value::Null), 0).await.ok().await;
    let same = rig.exchange(&after("a", &first["id"]), 2000).await.ok().await;
    let changed = rig.exchange(&after("b", &same["id"]), 0).await.ok().await;
    assert_eq!([&first["diagnostics"], &same["diagnostics"]], [&Value::Null; 2]);
    let reason = json!({"type": "system_changed", "cache_missed_input_tokens": 2000});
    assert_eq!(changed["diagnostics"], json!({"cache_miss_reason": reason}));
}
