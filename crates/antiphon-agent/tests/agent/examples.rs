use antiphon_server::{Reply, Script};
use serde_json::json;

use crate::results;
use crate::run_example::run_example;

#[tokio::test]
async fn weather() {
    let server = Script::new().calls("weather", json!({"city": "Paris"})).says("Yes.").serve().await.unwrap();
    assert_eq!(run_example("weather", &[], &server).await, "Yes.\n");
    assert_eq!(results(&server.requests()[1].messages[2]), ["Rain in Paris"]);
}

#[tokio::test]
async fn parallel_tools() {
    let calls = ["Paris", "Oslo"]
        .iter()
        .fold(Reply::new(), |it, city| it.calls("temperature", json!({"city": city})));
    let server = Script::new().then(calls).says("Paris.").serve().await.unwrap();
    let output =
        "started {\"city\":\"Paris\"}\nstarted {\"city\":\"Oslo\"}\nfinished one\nfinished one\nParis.\n";
    assert_eq!(run_example("parallel_tools", &[], &server).await, output);
}

#[tokio::test]
async fn offline_test() {
    assert_eq!(run_example("offline_test", &[], &Script::new().serve().await.unwrap()).await, "passed\n");
}
