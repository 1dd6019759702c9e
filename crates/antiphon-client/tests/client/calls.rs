use std::time::Duration;

use antiphon_client::protocol::ModelTable;
use antiphon_client::{ApiVersion, Block, Client, ErrorKind, Thinking, Turn};
use antiphon_server::{Reply, Script};
use serde_json::{Value, json};

use crate::mock::{KEY, Mock, message, response};

#[tokio::test]
async fn a_stream_finishes_as_the_plain_call_does() {
    let reply = Reply::new().thinks("Hm.").says("é猫🦀 and more").times(2);
    let server = Script::new().then(reply).serve().await.unwrap();
    let call = server.model().ask("Hi").thinking(Thinking::adaptive());
    let plain = call.clone().await.unwrap();
    let stream = call.stream().await.unwrap();
    assert!(stream.request_id().unwrap().starts_with("req_"));
    let streamed = stream.finish().await.unwrap();
    assert_eq!((streamed.content, streamed.usage), (plain.content, plain.usage));
}

#[tokio::test]
async fn a_large_max_tokens_streams_underneath() {
    let server = Script::new().says("Short").says("Long").serve().await.unwrap();
    assert_eq!(server.model().ask("Hi").max_tokens(21_333).await.unwrap().text(), "Short");
    assert_eq!(server.model().ask("Hi").max_tokens(21_334).await.unwrap().text(), "Long");
    assert_eq!(server.requests().iter().map(|it| it.stream).collect::<Vec<_>>(), [None, Some(true)]);
}

#[tokio::test]
async fn the_count_is_the_size_of_the_prompt_and_the_cost_follows_the_table() {
    let server = Script::new().says("Yes.").serve().await.unwrap();
    let model = server.model().client().model("claude-haiku-4-5");
    let call = model.ask("Hi").system("Be brief.").stop_at("END").temperature(0.5);
    let count = call.clone().count_tokens().await.unwrap();
    let reply = call.await.unwrap();
    assert_eq!((reply.usage.prompt_tokens(), reply.usage.output_tokens), (count, 1));
    assert_eq!(model.cost(&reply), Some((count as f64 + 5.0) / 1e6));
    assert_eq!(model.client().clone().model_table(ModelTable::default()).model("m").cost(&reply), None);
}

#[tokio::test]
async fn a_value_that_is_cut_off_or_wrong_is_an_error_that_holds_the_reply() {
    let server = Script::new().says("123456789").says("-1").serve().await.unwrap();
    for (max_tokens, text, why) in [
        (1, "1234", "the reply stopped with `max_tokens`, short of a value"),
        (9, "-1", "the reply is not a valid uint32"),
    ] {
        let error = server.model().ask("Hi").max_tokens(max_tokens).parse::<u32>().await.unwrap_err();
        assert_eq!((error.kind(), error.to_string()), (ErrorKind::Output, why.into()));
        assert_eq!(error.partial().unwrap().text(), text);
    }
}

#[tokio::test]
async fn the_key_version_and_betas_go_in_headers() {
    let mock = Mock::start(vec![response(200, &[], message(json!([]))); 2]).await;
    mock.client().model("m").ask("Hi").await.unwrap();
    let client = Client::with_token(&format!("{}/proxy/", mock.url), "token\n").unwrap();
    client.api_version(ApiVersion::V2026_10_21).beta("a").model("m").ask("Hi").beta("b").await.unwrap();

    let seen = mock.requests().into_iter().map(|request| {
        let names = ["x-api-key", "authorization", "anthropic-version", "anthropic-beta"];
        json!([
            request.uri().path(),
            names.map(|name| request.headers().get(name).map(|it| it.to_str().unwrap()))
        ])
    });
    let expected = json!([
        ["/v1/messages", [KEY, null, "2023-06-01", null]],
        ["/proxy/v1/messages", [null, "Bearer token", "2026-10-21", "a,b"]],
    ]);
    assert_eq!(seen.collect::<Value>(), expected);
}

#[tokio::test]
async fn a_reply_is_replayed_byte_for_byte() {
    let content = json!([
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"z": 1, "a": 2}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"encrypted_content": "e"}]},
        {"signature": "two", "thinking": "Hm.", "type": "thinking"},
        {"type": "tool_use", "id": "t", "name": "f", "input": {"z": 0.1, "a": null}, "caller": {"type": "direct"}},
    ]);
    let mock = Mock::start(vec![response(200, &[], message(content.clone())); 2]).await;
    let model = mock.client().model("m");
    let reply = model.ask("Hi").await.unwrap();
    model.chat([Turn::user("Hi"), reply.into(), Turn::user(Block::tool_result("t", "ok"))]).await.unwrap();
    assert!(mock.requests()[1].body().contains(&content.to_string()));
}

#[tokio::test]
async fn models_are_listed_across_pages_and_an_id_stays_one_segment() {
    let model = |id| json!({"type": "model", "id": id, "display_name": "", "created_at": ""});
    let page = |id, more| response(200, &[], json!({"data": [model(id)], "has_more": more, "last_id": id}));
    let mock = Mock::start([page("a&b", true), page("c", false), response(200, &[], model("c"))]).await;
    let ids: Vec<_> = mock.client().models().await.unwrap().into_iter().map(|it| it.id).collect();
    assert_eq!(ids, ["a&b", "c"]);
    mock.client().model("org/name?x").info().await.unwrap();
    assert_eq!(
        mock.uris(),
        ["/v1/models?limit=1000", "/v1/models?limit=1000&after_id=a%26b", "/v1/models/org%2Fname%3Fx"]
    );
}

#[tokio::test]
async fn clones_queue_behind_a_limit_that_one_of_them_learnt() {
    let used_up =
        [("anthropic-ratelimit-requests-limit", "1"), ("anthropic-ratelimit-requests-remaining", "0")];
    let mock = Mock::start(vec![response(200, &used_up, message(json!([]))); 2]).await;
    let client = mock.client();
    client.clone().beta("a").model("m").ask("Hi").await.unwrap();
    let queued = tokio::time::timeout(Duration::from_millis(100), client.model("m").ask("Hi")).await;
    assert!(queued.is_err());
    client.model("other").ask("Hi").await.unwrap();
    assert_eq!(mock.requests().len(), 2);
}

#[test]
fn calls_and_streams_work_without_a_runtime() {
    use antiphon_client::blocking::wait;

    let server = wait(Script::new().says("One").says("Two").serve()).unwrap();
    assert_eq!(wait(server.model().ask("Hi")).unwrap().text(), "One");
    let mut reply = wait(server.model().ask("Hi").stream()).unwrap();
    assert_eq!(wait(reply.next_text()).unwrap().as_deref(), Some("Two"));
}
