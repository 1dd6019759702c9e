use antiphon_protocol::{Block, StopReason, Turn};
use bytes::Bytes;
use serde_json::{Value, json};

use super::*;

fn sse(events: &[Value]) -> String {
    events
        .iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
        .collect()
}

/// A stream of one block with these deltas.
fn events(block: Value, deltas: &[Value], stop_reason: &str) -> Vec<Value> {
    let usage = json!({"input_tokens": 3, "output_tokens": 1});
    let message = json!({"type": "message", "id": "m", "role": "assistant", "model": "m", "content": [], "usage": usage});
    let mut events = vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
    ];
    events.extend(deltas.iter().map(|it| json!({"type": "content_block_delta", "index": 0, "delta": it})));
    events.extend([
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 9}}),
        json!({"type": "message_stop"}),
    ]);
    events
}

fn saying(text: &str) -> Vec<Value> {
    events(json!({"type": "text", "text": ""}), &[json!({"type": "text_delta", "text": text})], "end_turn")
}

fn calling(fragments: &[&str]) -> Vec<Value> {
    let deltas: Vec<_> =
        fragments.iter().map(|it| json!({"type": "input_json_delta", "partial_json": it})).collect();
    events(json!({"type": "tool_use", "id": "t", "name": "f", "input": {}}), &deltas, "tool_use")
}

fn arriving(stream: impl AsRef<[u8]>, mut chunk_size: impl FnMut() -> usize) -> Reply {
    let mut rest = Bytes::copy_from_slice(stream.as_ref());
    let mut chunks = Vec::new();
    while !rest.is_empty() {
        chunks.push(Ok(rest.split_to(chunk_size().min(rest.len()))));
    }
    Reply::from_body(Body::new(stream::iter(chunks)), None, None)
}

async fn fold(stream: impl AsRef<[u8]>) -> Result<Message> {
    arriving(stream, || usize::MAX).finish().await
}

#[tokio::test]
async fn text_survives_arriving_one_byte_at_a_time_with_any_line_ending() {
    for ending in ["\n", "\r\n", "\r"] {
        let stream = format!("\u{feff}: hello\n\n{}", sse(&saying("é猫🦀"))).replace('\n', ending);
        let mut reply = arriving(stream, || 1);
        assert_eq!(reply.next_text().await.unwrap().as_deref(), Some("é猫🦀"));
        assert_eq!(reply.next_text().await.unwrap(), None);
        assert_eq!(reply.finish().await.unwrap().text(), "é猫🦀");
    }
}

#[tokio::test]
async fn a_stream_cut_at_any_byte_is_an_error_that_can_be_retried() {
    let stream = sse(&saying("é猫🦀"));
    let text_arrived = stream.find("event: content_block_stop").unwrap();
    for end in 0..stream.len() {
        let error = fold(&stream.as_bytes()[..end]).await.unwrap_err();
        assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Connection, true), "cut at {end}");
        let text = error.partial().map_or_default(Message::text);
        assert_eq!(text, if end >= text_arrived { "é猫🦀" } else { "" }, "cut at {end}");
    }
}

#[tokio::test]
async fn an_error_event_holds_the_partial_message_and_says_whether_to_retry() {
    for (kind, retryable) in [("overloaded_error", true), ("invalid_request_error", false)] {
        let mut events = saying("Half");
        events.insert(3, json!({"type": "error", "error": {"type": kind, "message": "No"}}));
        let mut reply = arriving(sse(&events), || 64);
        assert_eq!(reply.next_text().await.unwrap().as_deref(), Some("Half"));
        let error = reply.next_text().await.unwrap_err();
        assert_eq!(error.to_string(), format!("{kind} in mid-stream: No"));
        assert_eq!((error.is_retryable(), error.partial().unwrap().text()), (retryable, "Half".into()));
        assert!(reply.finish().await.is_err(), "the events after the error must not complete it");
    }
}

#[tokio::test]
async fn a_broken_event_is_malformed_and_not_worth_a_retry() {
    let stream = sse(&saying("Hi")).replace(r#""text":"Hi""#, r#""text":7"#);
    let error = fold(stream).await.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Malformed, false));
}

#[tokio::test]
async fn what_is_unknown_is_kept_and_sent_back_unchanged() {
    let block = json!({"type": "new_block", "x": 1});
    let mut events = events(block.clone(), &[json!({"type": "new_delta"})], "new_reason");
    events.insert(2, json!({"type": "new_event"}));
    let message = fold(sse(&events)).await.unwrap();
    assert_eq!(message.stop_reason, Some(StopReason::Other("new_reason".into())));
    assert_eq!(json!(Turn::from(message)), json!({"role": "assistant", "content": [block]}));
}

#[tokio::test]
async fn a_call_without_arguments_has_an_empty_object() {
    let message = fold(sse(&calling(&[""]))).await.unwrap();
    assert_eq!(message.content, [Block::tool_use("t", "f", json!({}))]);
}

#[tokio::test]
async fn a_megabyte_of_arguments_arrives_whole() {
    let input = json!({"text": "0123456789".repeat(100_000)});
    let json = input.to_string();
    let fragments: Vec<_> = json.as_bytes().chunks(50).map(|it| str::from_utf8(it).unwrap()).collect();
    let message = arriving(sse(&calling(&fragments)), || 1400).finish().await.unwrap();
    assert_eq!(message.content, [Block::tool_use("t", "f", input)]);
}

#[tokio::test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
async fn recorded_streams_fold_alike_however_they_are_split() {
    let folder = std::env::var("ANTIPHON_TEST_RECORDINGS").expect("ANTIPHON_TEST_RECORDINGS is set");
    let recordings = std::fs::read_to_string(format!("{folder}/anthropic.jsonl")).unwrap();
    let mut random = fastrand::Rng::with_seed(5);
    let mut streams = 0;
    for exchange in recordings.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let (Some(stream), id) = (exchange["sse"].as_str(), &exchange["id"]) else { continue };
        let whole = fold(stream).await.unwrap();
        let official: Message = serde_json::from_value(exchange["final"].clone()).unwrap();
        assert_eq!((whole.text(), &whole.stop_reason), (official.text(), &official.stop_reason), "{id}");
        // Chunks of one byte put a boundary everywhere; the others vary what a chunk holds around it.
        for largest in [1, 7, 200, 4096] {
            let split = arriving(stream, || random.usize(1..=largest)).finish().await.unwrap();
            assert_eq!(split, whole, "{id} in chunks of up to {largest}");
        }
        streams += 1;
    }
    assert!(streams > 0);
}
