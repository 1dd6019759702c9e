//! Model names, and the Models API.

use antiphon_server::Script;
use serde_json::json;

use crate::fake::{MODEL, Rig};
use crate::http::{Http, ask};

#[tokio::test]
async fn a_model_answers_to_its_id_its_aliases_and_any_claude_id() {
    let rig = Rig::with(|server| server.alias("local")).await;
    for name in [MODEL, "local", "claude-sonnet-5", "claude-not-made-yet"] {
        // A local model takes prefill, whichever Claude model is named.
        let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]);
        assert_eq!(
            rig.exchange(&ask(name, json!({"messages": messages})), 0).await.ok().await["model"],
            MODEL
        );
        assert_eq!(rig.http.get(&format!("/v1/models/{name}")).await.ok().await["id"], MODEL);
    }
    assert_eq!(rig.http.get("/v1/models/team%2Ftiny").await.ok().await["id"], MODEL);
    for name in ["Local", "gpt-4", "tiny"] {
        let retrieved = rig.http.get(&format!("/v1/models/{name}")).await;
        for response in [rig.http.post(&ask(name, json!({}))).await, retrieved] {
            assert_eq!(response.refused(404, "not_found_error").await, format!("model: {name}"));
        }
    }
}

async fn page(http: &Http, query: &str) -> (Vec<String>, bool) {
    let page = http.get(&format!("/v1/models?{query}")).await.ok().await;
    let ids = page["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap().to_owned());
    let ids: Vec<_> = ids.collect();
    assert_eq!([&page["first_id"], &page["last_id"]], [&json!(ids.first()), &json!(ids.last())]);
    (ids, page["has_more"] == true)
}

#[tokio::test]
async fn the_list_pages_in_both_directions() {
    let server = Script::new().serve().await.unwrap();
    let http = Http::new(server.url());
    let (all, more) = page(&http, "limit=1000").await;
    assert!(all.len() > 6 && !more);
    let last = all.len() - 1;
    let cases = [
        ("limit=2".to_owned(), 0..2, true),
        (format!("limit=2&after_id={}", all[1]), 2..4, true),
        (format!("limit=2&after_id={}", all[last - 2]), last - 1..last + 1, false),
        (format!("after_id={}", all[last]), 0..0, false),
        (format!("limit=2&before_id={}", all[3]), 1..3, true),
        (format!("limit=2&before_id={}", all[2]), 0..2, false),
        ("lifecycle%5B%5D=retired".to_owned(), 0..0, false),
    ];
    for (query, range, more) in cases {
        assert_eq!(page(&http, &query).await, (all[range].to_vec(), more), "{query}");
    }
    for (name, value) in [("limit", "0"), ("limit", "1001"), ("limit", "x"), ("after_id", "other")] {
        assert!(http.get(&format!("/v1/models?{name}={value}")).await.invalid().await.starts_with(name));
    }
}
