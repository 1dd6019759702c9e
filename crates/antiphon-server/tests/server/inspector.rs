//! What the inspector's page is told, and who may ask. `checks/inspector.py` tries the page itself.

use antiphon_protocol::{ApiError, StopReason};
use antiphon_server::backend::Step;
use antiphon_server::{Database, Grant, Inspection, Keys, Script};
use serde_json::{Value, json};

use crate::fake::{MODEL, Rig};
use crate::http::{Http, ask};

/// A later turn of one conversation, whose system prompt of 2,000 words ends with the time.
fn turn(model: &str, exchanges: usize, time: &str) -> Value {
    let turn = |number: usize| {
        let role = ["user", "assistant"][number % 2];
        json!({"role": role, "content": format!("secret-{number}")})
    };
    let fields = json!({
        "system": format!("{}\nsecret-{time}", "rule ".repeat(1999)),
        "messages": Vec::from_iter((0..=2 * exchanges).map(turn)),
        "cache_control": {"type": "ephemeral"},
    });
    ask(model, fields)
}

async fn report(http: &Http, since: &Value) -> Value {
    http.get(&format!("/inspector/requests?since={since}")).await.ok().await
}

async fn requests(http: &Http) -> Vec<Value> {
    report(http, &json!(0)).await["requests"].as_array().unwrap().clone()
}

fn column(requests: &[Value], pointer: &str) -> Value {
    requests.iter().map(|request| request.pointer(pointer).cloned()).collect()
}

#[tokio::test]
async fn a_clock_in_the_system_prompt_is_named_and_priced_without_its_text() {
    let server = Script::new().says("a").says("b").says("c").serve().await.unwrap();
    let http = Http::new(server.url());
    for (exchanges, time) in ["9:00", "9:00", "9:01"].into_iter().enumerate() {
        http.post(&turn("claude-sonnet-4-6", exchanges, time)).await.ok().await;
    }
    let requests = requests(&http).await;
    assert_eq!(column(&requests, "/conversation"), json!([1, 1, 1]));
    assert_eq!(column(&requests, "/misses/0/label"), json!([null, null, "System prompt changed"]));

    let (before, miss) = (&requests[1]["tokens"], &requests[2]["misses"][0]);
    assert!(
        miss["what"].as_str().unwrap().starts_with("system.0 changed in the sentence at line 2, column 1")
    );
    let cached = before["read"].as_f64().unwrap() + before["written"].as_f64().unwrap();
    let tokens = miss["tokens"].as_f64().unwrap();
    assert!((tokens - cached).abs() < 10.0, "{tokens} of {cached}");
    // They were written at $3.75 a million, and could have been read at $0.30.
    assert!((miss["cost"].as_f64().unwrap() - tokens * 3.45e-6).abs() < 1e-9);
    assert!(!json!(requests).to_string().contains("secret"));
}

#[tokio::test]
async fn with_text_the_change_is_quoted() {
    let rig = Rig::with(|server| server.inspector(Inspection::Text)).await;
    rig.exchange(&turn(MODEL, 0, "9:00"), 0).await.ok().await;
    rig.exchange(&turn(MODEL, 1, "9:17"), 1990).await.ok().await;
    let last = &requests(&rig.http).await[1];
    let excerpt = json!({"lead": "...rule rule rule rule rule \\nsecret-9:", "removed": "00", "added": "17", "trail": "\""});
    assert_eq!([&last["title"], &last["reused"]], [&json!("secret-0"), &json!(1990)]);
    assert_eq!([&last["misses"][0]["excerpt"], &last["misses"][0]["cost"]], [&excerpt, &Value::Null]);
}

#[tokio::test]
async fn a_request_is_news_while_it_runs_and_once_more_when_it_ends() {
    let rig = Rig::new().await;
    let (work, response) = rig.begin(&ask(MODEL, json!({"stream": true}))).await;
    let mut response = response.await.unwrap();
    work.send(Step::Started { reused: 0 }).await;
    work.say("Hello").await;
    while response.event().await.unwrap()["type"] != "content_block_delta" {}
    let running = report(&rig.http, &json!(0)).await;
    let row = &running["requests"][0];
    assert!(row["outcome"].is_null() && row["first_token_seconds"].is_f64() && row["id"] == response.id());

    work.finish(StopReason::EndTurn).await;
    response.events().await;
    let ended = report(&rig.http, &running["revision"]).await;
    assert_eq!(ended["requests"][0]["outcome"], "end_turn");
    assert_eq!(report(&rig.http, &ended["revision"]).await["requests"], json!([]));
    rig.http.get("/inspector/requests?since=soon").await.invalid().await;
}

#[tokio::test]
async fn a_retry_is_compared_with_the_last_request_that_was_answered() {
    let rig = Rig::new().await;
    rig.exchange(&turn(MODEL, 0, "9:00"), 0).await.ok().await;
    let (work, refused) = rig.begin(&turn(MODEL, 1, "9:01")).await;
    work.steps.send(Err(ApiError::internal("Broken"))).await.unwrap();
    refused.await.unwrap().refused(500, "api_error").await;
    rig.exchange(&turn(MODEL, 1, "9:01"), 0).await.ok().await;
    let requests = requests(&rig.http).await;
    assert_eq!(column(&requests, "/outcome"), json!(["end_turn", "api_error", "end_turn"]));
    assert_eq!(column(&requests, "/compared_with/number"), json!([null, 1, 1]));
    assert_eq!(requests[2]["misses"][0]["label"], "System prompt changed");
}

#[tokio::test]
async fn only_an_admin_sees_the_list_and_workspaces_are_never_compared() {
    let folder = tempfile::tempdir().unwrap();
    let keys = Keys::open(Database::open(folder.path()).unwrap(), None).await.unwrap();
    let (_, member) = keys.create(Grant { name: "member".into(), ..Grant::default() }).await.unwrap();
    let rig = Rig::with(|server| server.keys(keys).api_key("boss")).await;
    let [member, boss] = [&*member, "boss"].map(|key| rig.http.with("x-api-key", key));
    for http in [&member, &boss] {
        rig.answering(http.post(&turn(MODEL, 1, "9:00")), 0).await.ok().await;
    }
    assert_eq!(rig.http.get("/inspector").await.status, 200);
    rig.http.get("/inspector/requests").await.refused(401, "authentication_error").await;
    member.get("/inspector/requests").await.refused(403, "permission_error").await;
    assert_eq!(column(&requests(&boss).await, "/compared_with"), json!([null, null]));
}

#[tokio::test]
async fn without_keys_only_this_machine_may_look() {
    let rig = Rig::new().await;
    for path in ["/inspector", "/inspector/main.js", "/inspector/requests"] {
        let response = rig.http.get(path).await;
        assert!(response.header("content-security-policy").unwrap().starts_with("default-src 'none'"));
        for (name, value) in [("host", "example.com"), ("origin", "https://example.com")] {
            rig.http.with(name, value).get(path).await.refused(403, "permission_error").await;
        }
    }
}

#[tokio::test]
async fn turned_off_there_is_no_page_and_no_list() {
    let rig = Rig::with(|server| server.inspector(Inspection::Off)).await;
    for path in ["/inspector", "/inspector/requests"] {
        rig.http.get(path).await.refused(404, "not_found_error").await;
    }
}
