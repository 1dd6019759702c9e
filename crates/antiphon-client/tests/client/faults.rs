use std::time::Duration;

use antiphon_client::protocol::{ApiError, ErrorKind as Class};
use antiphon_client::{Client, ErrorKind};
use antiphon_server::{Reply, Script};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::mock::{KEY, Mock, message, response};

const SOON: Duration = Duration::from_millis(1);

#[tokio::test]
async fn a_transient_fault_is_tried_three_times() {
    let overloaded = Reply::refused(ApiError::overloaded("Busy"), Some(SOON));
    let script =
        Script::new().rate_limited(SOON).then(overloaded.clone()).says("Hi").then(overloaded.times(4));
    let server = script.serve().await.unwrap();
    assert_eq!(server.model().ask("Hi").await.unwrap().text(), "Hi");

    let error = server.model().ask("Hi").await.unwrap_err();
    assert_eq!((error.status(), error.is_retryable(), server.remaining()), (Some(529), true, 1));
    let id = error.request_id().unwrap();
    assert_eq!(error.to_string(), format!("529 overloaded_error: Busy (request {id})"));
}

#[tokio::test]
async fn a_mistake_is_not_retried() {
    let server = Script::new().says("Unused").serve().await.unwrap();
    let error = server.model().ask("").await.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Api, false));
    assert_eq!(error.api().unwrap().kind, Class::InvalidRequest);
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn the_servers_advice_outranks_the_status() {
    let mock = Mock::start([
        response(400, &[("x-should-retry", "true"), ("retry-after-ms", "1")], ""),
        response(503, &[("x-should-retry", "false")], "<h1>Down</h1>\n"),
    ])
    .await;
    let error = mock.client().model("m").ask("Hi").await.unwrap_err();
    assert_eq!(error.to_string(), "503 api_error: <h1>Down</h1>");
    assert_eq!(mock.requests().len(), 2);
}

#[tokio::test]
async fn an_overflow_gives_the_window_in_either_wording() {
    let api = json!(ApiError::prompt_too_long(9000, 8192));
    let llama =
        json!({"code": 400, "message": "Too big", "type": "exceed_context_size_error", "n_ctx": 8192});
    for fault in [api, llama] {
        let mock = Mock::start([response(400, &[], json!({"error": fault, "request_id": "req_1"}))]).await;
        let error = mock.client().model("m").ask("Hi").await.unwrap_err();
        assert_eq!((error.is_prompt_too_long(), error.context_window()), (true, Some(8192)));
        assert_eq!(error.request_id(), Some("req_1"));
    }
}

#[tokio::test]
async fn a_broken_stream_is_retried_only_if_the_caller_has_seen_none_of_it() {
    let server =
        Script::new().then(Reply::new().says("Half").cut().times(2)).says("Whole").serve().await.unwrap();
    let error = server.model().ask("Hi").stream().await.unwrap().finish().await.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Connection, true));
    assert_eq!(error.partial().unwrap().text(), "Half");
    assert!(error.request_id().is_some());
    assert_eq!(server.model().ask("Hi").max_tokens(64_000).await.unwrap().text(), "Whole");
}

#[tokio::test]
async fn a_slow_call_and_a_silent_stream_time_out() {
    let stalled = Reply::new().says("Late").slowly(Duration::from_secs(3600)).times(2);
    let server = Script::new().then(stalled).serve().await.unwrap();
    let (client, limit) = (server.model().client().clone().max_retries(0), Duration::from_millis(100));
    let error = client.clone().timeout(limit).model("claude-sonnet-5-6").ask("Hi").await.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Timeout, true));
    let read = async {
        client.idle_timeout(limit).model("claude-sonnet-5-6").ask("Hi").stream().await?.finish().await
    };
    assert_eq!(read.await.unwrap_err().kind(), ErrorKind::Timeout);
}

#[tokio::test]
async fn dropping_a_reply_closes_its_connection() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(&format!("http://{}", listener.local_addr().unwrap()), KEY).unwrap();
    let server = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.read_u8().await.unwrap();
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n").await.unwrap();
        let _ = socket.read_to_end(&mut Vec::new()).await;
    };
    let caller = async { drop(client.model("m").ask("Hi").stream().await.unwrap()) };
    tokio::time::timeout(Duration::from_secs(30), async { tokio::join!(server, caller) }).await.unwrap();
}

#[tokio::test]
async fn the_key_follows_no_redirect() {
    let elsewhere = Mock::start([response(200, &[], message(json!([])))]).await;
    let mock = Mock::start([response(307, &[("location", &elsewhere.url)], "")]).await;
    let error = mock.client().model("m").ask("Hi").await.unwrap_err();
    assert!(error.to_string().contains(&format!("redirected to {}", elsewhere.url)), "{error}");
    assert!(elsewhere.requests().is_empty());
}

#[tokio::test]
async fn the_key_is_in_no_debug_output_or_error() {
    let mock = Mock::start([response(200, &[], "not JSON")]).await;
    let call = mock.client().model("m").ask("Hi");
    let shown = [
        format!("{call:?}"),
        format!("{:?}", call.await.unwrap_err()),
        format!("{:?}", Client::new(&mock.url, &format!("{KEY}\n{KEY}")).unwrap_err()),
        format!("{:?}", Client::new(KEY, &mock.url).unwrap_err()),
    ];
    assert!(shown.iter().all(|text| !text.contains(KEY)), "{shown:?}");
}

#[tokio::test]
async fn unusable_settings_are_named_before_anything_is_sent() {
    let mock = Mock::start([]).await;
    let error = Client::new(&format!("{}/v1/", mock.url), KEY).unwrap_err();
    assert_eq!(error.to_string(), "the base URL must not end in /v1, which the client adds");
    assert_eq!(Client::new("localhost:8787", KEY).unwrap_err().kind(), ErrorKind::Setup);
    assert_eq!(mock.client().beta("a\nb").model("m").ask("Hi").await.unwrap_err().kind(), ErrorKind::Setup);
}
