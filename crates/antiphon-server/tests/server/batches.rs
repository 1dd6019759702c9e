//! Message Batches: their life from intake to archive, on one server and across several.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use antiphon_protocol::{ApiError, ErrorKind, StopReason};
use antiphon_server::{Database, Grant, Keys, Limits, Relay, Reply, Script, Server};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::fake::{MODEL, Rig};
use crate::http::{Http, Response, ask};

const BATCHES: &str = "/v1/messages/batches";
const CLAUDE: &str = "claude-sonnet-5-6";
/// Long enough for an item that is going to start to have started.
const A_WHILE: Duration = Duration::from_millis(300);

fn items(model: &str, count: usize) -> Value {
    (0..count).map(|n| json!({"custom_id": format!("n{n}"), "params": ask(model, json!({}))})).collect()
}

async fn post(http: &Http, requests: Value) -> Response {
    http.send("POST", BATCHES, json!({"requests": requests}).to_string()).await
}

/// The path of a new batch.
async fn create(http: &Http, requests: Value) -> String {
    format!("{BATCHES}/{}", post(http, requests).await.ok().await["id"].as_str().unwrap())
}

async fn until(http: &Http, path: &str, field: &str) -> Value {
    loop {
        let batch = http.get(path).await.ok().await;
        if !batch[field].is_null() {
            return batch;
        }
        sleep(Duration::from_millis(10)).await;
    }
}

/// Waits for the end, and checks that the counts agree with the results.
async fn results(http: &Http, path: &str) -> BTreeMap<String, Value> {
    let counts = &until(http, path, "ended_at").await["request_counts"];
    let text = http.get(&format!("{path}/results")).await.text().await;
    let mut results = BTreeMap::new();
    for line in text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let earlier = results.insert(line["custom_id"].as_str().unwrap().to_owned(), line["result"].clone());
        assert_eq!(earlier, None);
    }
    for (kind, count) in counts.as_object().unwrap() {
        assert_eq!(*count, results.values().filter(|result| result["type"] == **kind).count(), "{kind}");
    }
    results
}

async fn kinds(http: &Http, path: &str) -> Vec<Value> {
    results(http, path).await.into_values().map(|result| result["type"].clone()).collect()
}

async fn on(folder: &Path) -> Rig {
    Rig::with(|server| server.database(Database::open(folder).unwrap())).await
}

fn sql(folder: &Path) -> rusqlite::Connection {
    rusqlite::Connection::open(folder.join("antiphon.db")).unwrap()
}

fn age(folder: &Path, days: i64) {
    sql(folder).execute("UPDATE batches SET created_at = created_at - ?1", [days * 86_400_000_000]).unwrap();
}

#[tokio::test]
async fn a_batch_runs_from_creation_to_deletion() {
    let rig = Rig::new().await;
    let created = post(&rig.http, items(MODEL, 1)).await.ok().await;
    let expected = json!({
        "type": "message_batch", "id": created["id"], "processing_status": "in_progress",
        "request_counts": {"processing": 1, "succeeded": 0, "errored": 0, "canceled": 0, "expired": 0},
        "created_at": created["created_at"], "expires_at": created["expires_at"],
        "ended_at": null, "archived_at": null, "cancel_initiated_at": null, "results_url": null,
    });
    assert_eq!(created, expected);
    let path = format!("{BATCHES}/{}", created["id"].as_str().unwrap());
    let early = rig.http.get(&format!("{path}/results")).await.refused(404, "not_found_error").await;
    assert!(early.ends_with("has no available results."), "{early}");
    assert!(rig.http.send("DELETE", &path, "").await.invalid().await.contains("has not ended"));

    let work = rig.work().await;
    assert!(work.job.background);
    work.answer(0).await;
    let message = &results(&rig.http, &path).await["n0"]["message"];
    assert_eq!([&message["content"][0]["text"], &message["usage"]["service_tier"]], ["Hello there", "batch"]);
    let url = async |http: &Http| http.get(&path).await.ok().await["results_url"].clone();
    assert_eq!(url(&rig.http).await, format!("http://{}{path}/results", rig.http.address));
    let proxied =
        rig.http.with("x-forwarded-proto", "https").with("x-forwarded-host", "a.example, b.example");
    assert_eq!(url(&proxied).await, format!("https://a.example{path}/results"));

    let deleted = rig.http.send("DELETE", &path, "").await.ok().await;
    assert_eq!(
        deleted,
        json!({"type": "message_batch_deleted", "id": created["id"], "message_batch_id": created["id"]})
    );
    rig.http.get(&path).await.refused(404, "not_found_error").await;
}

#[tokio::test]
async fn a_bad_item_gets_the_error_that_a_plain_call_would_and_spoils_no_other() {
    let server = Script::new().says("Fine.").serve().await.unwrap();
    let http = Http::new(server.url()).with("anthropic-version", "2026-10-21");
    let item = |id, fields| json!({"custom_id": id, "params": ask(CLAUDE, fields)});
    let requests = json!([
        item("stream", json!({"stream": true})),
        item("max_tokens", json!({"max_tokens": 0})),
        item("temperature", json!({"temperature": 1})),
        item("model", json!({"model": "other"})),
        item("good", json!({"stream": false})),
    ]);
    let mut results = results(&http, &create(&http, requests).await).await;
    assert_eq!(results.remove("good").unwrap()["message"]["content"][0]["text"], "Fine.");
    assert_eq!(results.len(), 4);
    for (field, result) in results {
        assert!(result["error"]["error"]["message"].as_str().unwrap().contains(&field), "{result}");
        assert!(result["error"]["request_id"].as_str().unwrap().starts_with("req_"), "{result}");
    }
}

#[tokio::test]
async fn a_malformed_batch_is_refused_by_name_and_none_of_it_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let rig = on(folder.path()).await;
    let many = items(MODEL, 600).to_string();
    let after_many = |last: &str| format!(r#"{{"requests":{},{last}]}}"#, many.trim_end_matches(']'));
    for (body, start) in [
        ("[]".into(), "The request body is not valid: invalid type: sequence, expected an object"),
        ("{}".into(), "requests: A batch needs at least one"),
        (r#"{"request": []}"#.into(), "request: Extra inputs"),
        (format!(r#"{{"requests":{many}"#), "The request body is not valid: EOF"),
        (after_many(r#"{"custom_id":"n3","params":{}}"#), "requests.600.custom_id: `n3` is used twice"),
        (after_many(r#"{"custom_id":"a b","params":{}}"#), "requests.600.custom_id: String should match"),
        (after_many(r#"{"custom_id":"a","params":[]}"#), "requests.600.params: Input should be"),
        (after_many(r#"{"custom_id":"a"}"#), "requests.600: missing field `params`"),
    ] {
        let message = rig.http.send("POST", BATCHES, body).await.invalid().await;
        assert!(message.starts_with(start), "{message}");
    }
    assert_eq!(rig.http.get(BATCHES).await.ok().await["data"], json!([]));
    while sql(folder.path()).prepare("SELECT 1 FROM batches").unwrap().exists([]).unwrap() {
        sleep(Duration::from_millis(10)).await;
    }
    assert!(timeout(A_WHILE, rig.work()).await.is_err());
    let saved_on_windows =
        format!("\u{feff}{:#}\n", json!({"requests": items(MODEL, 2)})).replace('\n', "\r\n");
    assert_eq!(
        rig.http.send("POST", BATCHES, saved_on_windows).await.ok().await["request_counts"]["processing"],
        2
    );
}

#[tokio::test]
async fn refusals_that_pass_are_waited_out_here_and_upstream() {
    let soon = Some(Duration::from_millis(5));
    let script = || {
        (Script::new().rate_limited(Duration::from_millis(5)))
            .then(Reply::refused(ApiError::overloaded("Busy"), soon).times(12))
            .then(
                Reply::refused(ApiError::internal("Down").with_code("upstream_unavailable"), soon).times(12),
            )
            .says("At last.")
            .then(Reply::refused(ApiError::internal("Broken"), soon).times(10))
    };
    let (direct, upstream) = (script().serve().await.unwrap(), script().serve().await.unwrap());
    let relay = Http::serve(Server::new(Relay::anthropic(upstream.url(), Some("its-own")).unwrap())).await;
    for http in [Http::new(direct.url()), relay] {
        let patient = results(&http, &create(&http, items(CLAUDE, 1)).await).await;
        assert_eq!(patient["n0"]["message"]["content"][0]["text"], "At last.");
        let hopeless = results(&http, &create(&http, items(CLAUDE, 1)).await).await;
        assert_eq!(hopeless["n0"]["error"]["error"]["message"], "Broken");
    }
}

#[tokio::test]
async fn an_item_that_keeps_timing_out_is_given_up() {
    let late = Reply::refused(ApiError::new(ErrorKind::Timeout, "Late"), Some(Duration::from_millis(5)));
    let upstream = Script::new().then(late.times(10)).says("Too late.").serve().await.unwrap();
    let http = Http::serve(Server::new(Relay::anthropic(upstream.url(), Some("its-own")).unwrap())).await;
    let results = results(&http, &create(&http, items(CLAUDE, 1)).await).await;
    assert_eq!(results["n0"]["error"]["error"]["message"], "Late");
}

#[tokio::test]
async fn other_items_go_on_while_one_waits() {
    let busy = Reply::refused(ApiError::overloaded("Busy"), Some(Duration::from_secs(3600)));
    let upstream = Script::new().then(busy).says("One.").says("Two.").serve().await.unwrap();
    let http = Http::serve(Server::new(Relay::anthropic(upstream.url(), Some("its-own")).unwrap())).await;
    let path = create(&http, items(CLAUDE, 3)).await;
    let all_asked = async {
        while upstream.requests().len() < 3 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(30), all_asked).await.unwrap();
    http.send("POST", &format!("{path}/cancel"), "").await.ok().await;
    assert_eq!(kinds(&http, &path).await[..2], ["canceled", "succeeded"]);
}

#[tokio::test]
async fn a_batch_that_needs_the_callers_key_upstream_is_refused() {
    let upstream = Script::new().serve().await.unwrap();
    let http = Http::serve(Server::new(Relay::anthropic(upstream.url(), None).unwrap())).await;
    let message = post(&http.with("x-api-key", "secret"), items(CLAUDE, 1)).await.invalid().await;
    assert!(
        message.starts_with("requests.0.params.model: ") && message.contains("never stored"),
        "{message}"
    );
    assert_eq!(upstream.requests(), []);
}

#[tokio::test]
async fn canceling_keeps_what_is_done_and_stops_what_is_running() {
    let rig = Rig::new().await;
    let path = create(&rig.http, items(MODEL, 3)).await;
    rig.work().await.answer(0).await;
    let running = rig.work().await;
    let canceling = rig.http.send("POST", &format!("{path}/cancel"), "").await.ok().await;
    assert_eq!(canceling["processing_status"], "canceling");
    assert_eq!(kinds(&rig.http, &path).await, ["succeeded", "canceled", "canceled"]);
    running.steps.closed().await;
}

#[tokio::test]
async fn a_batch_expires_after_a_day_and_its_results_after_29() {
    let folder = tempfile::tempdir().unwrap();
    let rig = on(folder.path()).await;
    let path = create(&rig.http, items(MODEL, 2)).await;
    rig.work().await.answer(0).await;
    let _running = rig.work().await;
    age(folder.path(), 1);
    assert_eq!(kinds(&rig.http, &path).await, ["succeeded", "expired"]);
    age(folder.path(), 28);
    assert_eq!(until(&rig.http, &path, "archived_at").await["results_url"], Value::Null);
    rig.http.get(&format!("{path}/results")).await.refused(404, "not_found_error").await;
    assert!(!sql(folder.path()).prepare("SELECT 1 FROM batch_results").unwrap().exists([]).unwrap());
}

#[tokio::test]
async fn one_server_runs_a_batch_and_only_one_with_its_models_takes_over() {
    let folder = tempfile::tempdir().unwrap();
    let first = on(folder.path()).await;
    let path = create(&first.http, items(CLAUDE, 2)).await;
    first.work().await.answer(0).await;
    let _lost = first.work().await;
    let script = Script::new().then(Reply::new().times(9)).into_server();
    let stranger = Http::serve(script.database(Database::open(folder.path()).unwrap())).await;
    let second = on(folder.path()).await;
    assert!(timeout(A_WHILE, second.work()).await.is_err());

    second.served.abort();
    first.served.abort();
    sleep(Duration::from_millis(1200)).await;
    assert_eq!(stranger.get(&path).await.ok().await["processing_status"], "in_progress");
    let third = on(folder.path()).await;
    third.work().await.finish(StopReason::MaxTokens).await;
    let stops: Vec<_> = results(&stranger, &path)
        .await
        .into_values()
        .map(|it| it["message"]["stop_reason"].clone())
        .collect();
    assert_eq!(stops, ["end_turn", "max_tokens"]);
}

#[tokio::test]
async fn fewer_items_run_beside_an_interactive_request() {
    let rig = Rig::with(|server| server.batch_concurrency(2.try_into().unwrap())).await;
    let (interactive, response) = rig.begin(&ask(MODEL, json!({}))).await;
    create(&rig.http, items(MODEL, 5)).await;
    rig.work().await.answer(0).await;
    let alone = rig.work().await;
    assert!(timeout(A_WHILE, rig.work()).await.is_err());
    interactive.answer(0).await;
    response.await.unwrap().ok().await;
    alone.answer(0).await;
    rig.work().await.answer(0).await;
    let _both = (rig.work().await, rig.work().await);
}

#[tokio::test]
async fn a_batch_leaves_half_of_its_keys_limit_and_ends_with_its_key() {
    let folder = tempfile::tempdir().unwrap();
    let database = Database::open(folder.path()).unwrap();
    let keys = Keys::open(database.clone(), None).await.unwrap();
    let limits = Limits { requests: 4.try_into().ok(), ..Limits::default() };
    let grant = Grant { workspace: Some("team".into()), limits, ..Grant::default() };
    let ((key, secret), (_, colleague)) =
        (keys.create(grant.clone()).await.unwrap(), keys.create(grant).await.unwrap());
    let rig = Rig::with(|server| server.database(database).keys(keys.clone())).await;
    let http = rig.http.with("x-api-key", &secret);
    let path = create(&http, items(MODEL, 3)).await;
    for _ in 0..2 {
        rig.work().await.answer(0).await;
    }
    assert!(timeout(A_WHILE, rig.work()).await.is_err());
    let interactive = rig.answering(http.post(&ask(MODEL, json!({}))), 0).await;
    assert_eq!(interactive.header("anthropic-ratelimit-requests-remaining"), Some("1"));

    keys.revoke(&key).await.unwrap();
    // The last two items race for what the limit has left.
    let mut kinds = kinds(&rig.http.with("x-api-key", &colleague), &path).await;
    kinds.sort_by_key(Value::to_string);
    assert_eq!(kinds, ["canceled", "succeeded", "succeeded"]);
}

#[tokio::test]
async fn batches_are_listed_newest_first_and_only_to_their_workspace() {
    let rig = Rig::with(|server| server.api_key("ours").api_key("theirs")).await;
    let (http, theirs) = (rig.http.with("x-api-key", "ours"), rig.http.with("x-api-key", "theirs"));
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.insert(0, post(&http, items(MODEL, 1)).await.ok().await["id"].as_str().unwrap().to_owned());
    }
    for (query, expected, has_more) in [
        ("limit=2".into(), &ids[..2], true),
        (format!("after_id={}", ids[0]), &ids[1..], false),
        (format!("limit=1&before_id={}", ids[2]), &ids[1..2], true),
        (format!("before_id={}", ids[2]), &ids[..2], false),
    ] {
        let page = http.get(&format!("{BATCHES}?{query}")).await.ok().await;
        let listed: Value =
            page["data"].as_array().unwrap().iter().map(|batch| batch["id"].clone()).collect();
        assert_eq!((listed, &page["has_more"]), (json!(expected), &json!(has_more)), "{query}");
    }
    assert_eq!(theirs.get(BATCHES).await.ok().await["data"], json!([]));
    for (method, rest) in [("GET", ""), ("GET", "/results"), ("POST", "/cancel"), ("DELETE", "")] {
        let response = theirs.send(method, &format!("{BATCHES}/{}{rest}", ids[0]), "").await;
        assert!(response.refused(404, "not_found_error").await.ends_with("not found."));
    }
}
