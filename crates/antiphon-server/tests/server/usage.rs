//! The usage table and the metrics.

use antiphon_server::backend::Step;
use antiphon_server::{Database, Dimension, Grant, Script, Spent, UsageQuery};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::accounts::{Site, eventually};
use crate::fake::MODEL;
use crate::http::{Http, ask, whole_log};

/// 1,000 tokens that are marked for the cache, and one more.
fn cached(user: &str) -> Value {
    let text = json!({"type": "text", "text": "word ".repeat(1000), "cache_control": {"type": "ephemeral"}});
    ask(MODEL, json!({"system": [text], "metadata": {"user_id": user}}))
}

async fn priced_site() -> Site {
    let prices = serde_json::from_value(json!({"input": 1e6, "output": 5e6, "cache_read": 1e5})).unwrap();
    Site::start(TempDir::new().unwrap(), None, |server| server.api_key("operator").price(MODEL, prices)).await
}

async fn rows(database: &Database, by: &[Dimension]) -> Vec<(String, Spent)> {
    let rows = database.usage(UsageQuery { by: by.into(), ..UsageQuery::default() }).await.unwrap();
    rows.into_iter().map(|row| (row.labels.join(" "), row.spent)).collect()
}

fn spent(
    [requests, input_tokens, cache_write_tokens, cache_read_tokens, output_tokens]: [i64; 5],
    dollars: f64,
) -> Spent {
    let dollars = Some(dollars);
    Spent { requests, input_tokens, cache_write_tokens, cache_read_tokens, output_tokens, dollars }
}

#[tokio::test]
async fn usage_is_kept_by_key_model_and_user_and_is_whole_after_shutdown() {
    let site = priced_site().await;
    let (key, http) = site.key(Grant::default()).await;
    for (user, reused) in [("ann", 0), ("bob", 1000), ("bob", 1000)] {
        site.rig.answering(http.post(&cached(user)), reused).await.ok().await;
    }
    http.count(ask(MODEL, json!({}))).await.ok().await;
    http.post(&ask(MODEL, json!({"max_tokens": -1}))).await.invalid().await;
    let streamed = ask(MODEL, json!({"stream": true}));
    let (mut response, work) = tokio::join!(http.post(&streamed), site.rig.work());
    work.say("Half").await;
    while response.event().await.unwrap()["type"] != "content_block_delta" {}
    drop(response);

    let folder = site.stop().await;
    let database = Database::open(folder.path()).unwrap();
    let expected = [
        (format!("{} {MODEL} ", key.id), spent([1, 1, 0, 0, 1], 6.0)),
        (format!("{} {MODEL} ann", key.id), spent([1, 1, 1000, 0, 2], 1261.0)),
        (format!("{} {MODEL} bob", key.id), spent([2, 2, 0, 2000, 4], 222.0)),
    ];
    assert_eq!(rows(&database, &[Dimension::Key, Dimension::Model, Dimension::User]).await, expected);
    assert_eq!(rows(&database, &[]).await, [(String::new(), spent([4, 4, 1000, 2000, 7], 1489.0))]);
    let day: jiff::civil::Date = rows(&database, &[Dimension::Day]).await.pop().unwrap().0.parse().unwrap();
    for (since, found) in [(day, 1), (day.tomorrow().unwrap(), 0)] {
        let query = UsageQuery { since: Some(since), ..UsageQuery::default() };
        assert_eq!(database.usage(query).await.unwrap().len(), found);
    }
}

#[tokio::test]
async fn a_caller_who_leaves_before_the_first_step_is_charged_for_the_prompt() {
    let site = priced_site().await;
    let (http, body) = (site.holding("operator"), cached("cy"));
    let work = tokio::select! {
        work = site.rig.work() => Some(work),
        _ = http.post(&body) => None,
    };
    work.unwrap().steps.closed().await;
    let folder = site.stop().await;
    let database = Database::open(folder.path()).unwrap();
    assert_eq!(rows(&database, &[]).await, [(String::new(), spent([1, 1, 1000, 0, 0], 1251.0))]);
}

#[tokio::test]
async fn usage_waits_while_the_database_cannot_be_written() {
    let site = priced_site().await;
    let db = rusqlite::Connection::open(site.folder.path().join("antiphon.db")).unwrap();
    db.execute_batch(
        "CREATE TRIGGER full BEFORE INSERT ON usage BEGIN SELECT raise(FAIL, 'no room left'); END",
    )
    .unwrap();
    site.ask(&site.holding("operator")).await.ok().await;
    eventually(async || whole_log().contains("cannot record usage: SQLite: no room left")).await;
    site.ask(&site.holding("operator")).await.ok().await;
    db.execute_batch("DROP TRIGGER full").unwrap();
    eventually(async || rows(&site.database, &[]).await == [(String::new(), spent([2, 2, 0, 0, 4], 22.0))])
        .await;
}

#[tokio::test]
async fn claude_models_cost_what_the_table_says_and_others_nothing() {
    let folder = TempDir::new().unwrap();
    let database = Database::open(folder.path()).unwrap();
    let router = Script::new().says("Hello").says("Hello").into_server().database(database.clone()).router();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let http = Http::new(&listener.local_addr().unwrap().to_string());
    tokio::spawn(axum::serve(listener, router).into_future());
    for model in ["claude-haiku-4-5", "script"] {
        http.post(&ask(model, json!({}))).await.ok().await;
    }
    eventually(async || rows(&database, &[Dimension::Model]).await.len() == 2).await;
    let [(_, haiku), (_, unpriced)] = rows(&database, &[Dimension::Model]).await.try_into().unwrap();
    assert_eq!(haiku.dollars, Some((haiku.input_tokens + 5 * haiku.output_tokens) as f64 / 1e6));
    assert_eq!(unpriced.dollars, None);
}

#[tokio::test]
async fn metrics_count_what_happened_and_hold_nothing_that_a_caller_wrote() {
    let site = priced_site().await;
    let ((_, http), (_, admin)) =
        (site.key(Grant::default()).await, site.key(Grant { admin: true, ..Grant::default() }).await);
    for reused in [0, 1000] {
        site.rig.answering(http.post(&cached("private")), reused).await.ok().await;
    }
    site.rig.answering(http.post(&ask("claude-private", json!({}))), 1).await.ok().await;
    http.post(&ask("private", json!({}))).await.refused(404, "not_found_error").await;
    http.send("PRIVATE", "/private", "").await.refused(404, "not_found_error").await;
    http.get("/metrics").await.refused(403, "permission_error").await;
    site.rig.http.get("/metrics").await.refused(401, "authentication_error").await;
    let streamed = ask(MODEL, json!({"stream": true}));
    let (mut waiting, work) = tokio::join!(http.post(&streamed), site.rig.work());

    let page = admin.get("/metrics").await.text().await;
    for line in [
        r#"requests_total{route="/v1/messages",model="team/tiny",status="200",outcome="ok"} 3"#,
        r#"requests_total{route="other",model="",status="404",outcome="error"} 1"#,
        r#"tokens_total{model="team/tiny",kind="input"} 3"#,
        r#"tokens_total{model="team/tiny",kind="cache_write"} 1000"#,
        r#"tokens_total{model="team/tiny",kind="cache_read"} 1000"#,
        r#"tokens_total{model="team/tiny",kind="output"} 6"#,
        r#"reused_tokens_total{model="team/tiny"} 1001"#,
        r#"cost_dollars_total{model="team/tiny"} 1383.0"#,
        r#"time_to_first_token_seconds_count{model="team/tiny"} 3"#,
        "queue_depth 1",
        "requests_in_flight 2",
    ] {
        assert!(page.contains(&format!("\nantiphon_{line}\n")), "{line} is not in:\n{page}");
    }
    assert!(!page.to_lowercase().contains("private"), "{page}");

    work.send(Step::Started { reused: 0 }).await;
    work.say("Hello").await;
    while waiting.event().await.unwrap()["type"] != "content_block_delta" {}
    assert!(admin.get("/metrics").await.text().await.contains("\nantiphon_queue_depth 0\n"));
}
