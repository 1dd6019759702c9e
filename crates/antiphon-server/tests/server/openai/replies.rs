//! What becomes of the upstream's replies.

use antiphon_protocol::signature;
use axum::body::Body;
use tokio::sync::mpsc;

use super::*;
use crate::http::{outline, split};

fn fragment(index: u64, name: Option<&str>, arguments: &str) -> Value {
    let call = json!({"index": index, "id": name.map(|_| "call_0"), "function": {"name": name, "arguments": arguments}});
    delta(json!({"tool_calls": [call]}))
}

fn usage(prompt: u64, cached: u64, output: u64) -> Value {
    let details = json!({"cached_tokens": cached});
    json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": details}})
}

/// A stream that the test writes as it goes. The channel closes when the server hangs up.
fn live() -> (mpsc::Sender<String>, Response) {
    let (sender, mut receiver) = mpsc::channel(1);
    let parts =
        futures_util::stream::poll_fn(move |task| receiver.poll_recv(task).map(|it| it.map(Ok::<_, !>)));
    (sender, streaming(Body::from_stream(parts)))
}

/// Each block of a stream, as its name or type and the text of its deltas.
fn blocks(events: &[Value]) -> Vec<(String, String)> {
    let mut blocks = Vec::<(String, String)>::new();
    for event in events {
        let (block, delta) = (&event["content_block"], &event["delta"]);
        blocks.extend(
            block["name"].as_str().or(block["type"].as_str()).map(|name| (name.into(), String::new())),
        );
        if let Some(text) = ["partial_json", "text", "thinking"].iter().find_map(|key| delta[key].as_str()) {
            assert_eq!(event["index"], blocks.len() - 1);
            blocks.last_mut().unwrap().1.push_str(text);
        }
    }
    blocks
}

#[tokio::test]
async fn a_call_in_one_chunk_keeps_its_arguments() {
    let rig = Rig::new("other").await;
    rig.answers(stream(&[
        delta(json!({"content": "So."})),
        fragment(0, Some("f"), r#"{"a":1}"#),
        finish("stop"),
    ]));
    let events = rig.post(json!({"stream": true})).await.events().await;
    assert_eq!(blocks(&events), [("text".into(), "So.".into()), ("f".into(), r#"{"a":1}"#.into())]);
    assert_eq!(events[events.len() - 2]["delta"]["stop_reason"], "tool_use");
}

#[tokio::test]
async fn interleaved_calls_each_get_a_block_of_their_own() {
    let rig = Rig::new("other").await;
    rig.answers(stream(&[
        fragment(0, Some("f"), r#"{"a":"#),
        delta(json!({"content": "\n"})),
        fragment(1, Some("g"), r#"{"b":2}"#),
        fragment(0, None, "1}"),
        finish("tool_calls"),
    ]));
    let events = rig.post(json!({"stream": true})).await.events().await;
    assert_eq!(blocks(&events), [("f".into(), r#"{"a":1}"#.into()), ("g".into(), r#"{"b":2}"#.into())]);
}

#[tokio::test]
async fn ids_are_fresh_whatever_the_upstream_calls_its_calls() {
    let (rig, mut ids) = (Rig::new("other").await, std::collections::HashSet::new());
    for _ in 0..2 {
        let same = fragment(0, Some("f"), "{}");
        let message =
            rig.answers(stream(&[same.clone(), same, finish("tool_calls")])).post(json!({})).await.ok().await;
        let (first, second) = (&message["content"][0]["id"], &message["content"][1]["id"]);
        assert!([first, second].iter().all(|id| id.as_str().unwrap().starts_with("toolu_")));
        ids.extend([&message["id"], first, second].map(Value::to_string));
    }
    assert_eq!(ids.len(), 6);
}

#[tokio::test]
async fn a_call_that_was_cut_off_is_not_reported_as_finished() {
    let rig = Rig::new("vllm").await;
    for (arguments, counts, reason) in [
        (r#"{"a":"unfini"#, usage(10, 0, 50), "max_tokens"),
        (r#"{"a":1</call>"#, usage(10, 0, 50), "max_tokens"),
        ("", usage(10, 0, 100), "max_tokens"),
        (r#"{"a":"#, usage(WINDOW - 50, 0, 50), "model_context_window_exceeded"),
        ("", usage(10, 0, 99), "tool_use"),
    ] {
        rig.answers(stream(&[fragment(0, Some("f"), arguments), finish("tool_calls"), counts]));
        assert_eq!(rig.post(json!({})).await.ok().await["stop_reason"], reason, "{arguments}");
    }
}

#[tokio::test]
async fn a_tool_choice_that_the_engine_ignored_does_not_pass_for_obeyed() {
    let rig = Rig::new("other").await;
    let forced =
        json!({"tools": [tool("f")], "tool_choice": {"type": "any", "disable_parallel_tool_use": true}});
    assert_eq!(rig.post(forced.clone()).await.ok().await["stop_reason"], "schema_enforcement_failed");
    rig.answers(stream(&[fragment(0, Some("f"), "{}"), fragment(1, Some("f"), "{}"), finish("tool_calls")]));
    assert_eq!(rig.post(forced).await.ok().await["content"].as_array().unwrap().len(), 1);
}

/// A recursive schema: `n` is a number, and so is that of each `next`.
fn chain() -> Value {
    let properties = json!({"n": {"type": "integer"}, "next": {"$ref": "#"}});
    json!({"type": "object", "properties": properties, "required": ["n"]})
}

#[tokio::test]
async fn a_strict_call_that_misses_its_schema_is_not_to_be_run() {
    let rig = Rig::new("vllm").await;
    let strict = json!({"name": "strict", "strict": true, "input_schema": chain()});
    let fields = json!({"tools": [strict, {"name": "loose", "input_schema": chain()}]});
    for (name, arguments, reason) in [
        ("strict", r#"{"n":1,"next":{"n":2}}"#, "tool_use"),
        ("strict", r#"{"n":1,"next":{"n":"2"}}"#, "schema_enforcement_failed"),
        ("strict", "", "schema_enforcement_failed"),
        ("strict", r#"{"n":"#, "max_tokens"),
        ("loose", "{}", "tool_use"),
    ] {
        let first = fragment(0, Some("strict"), r#"{"n":0}"#);
        rig.answers(stream(&[first, fragment(1, Some(name), arguments), finish("tool_calls")]));
        assert_eq!(rig.post(fields.clone()).await.ok().await["stop_reason"], reason, "{name} {arguments}");
    }
}

#[tokio::test]
async fn text_that_misses_its_format_does_not_pass_for_an_answer() {
    let rig = Rig::new("other").await;
    let fields = json!({"output_config": {"format": {"type": "json_schema", "schema": chain()}}});
    for (rest, end, reason) in [
        ("1}\n", "stop", "end_turn"),
        ("null}", "stop", "schema_enforcement_failed"),
        ("1} Enjoy!", "stop", "schema_enforcement_failed"),
        ("1", "length", "max_tokens"),
    ] {
        let opening = delta(json!({"content": r#"<think>Hm.</think>{"n":"#}));
        rig.answers(stream(&[opening, delta(json!({"content": rest})), finish(end)]));
        assert_eq!(rig.post(fields.clone()).await.ok().await["stop_reason"], reason, "{rest}");
    }
}

#[tokio::test]
async fn a_schema_that_cannot_be_checked_is_refused() {
    let rig = Rig::new("vllm").await;
    let schema = json!({"type": "object", "properties": {"a": {"$ref": "elsewhere.json"}}});
    for (fields, path) in [
        (json!({"tools": [{"name": "f", "strict": true, "input_schema": schema}]}), "tools"),
        (
            json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}}),
            "output_config.format.schema",
        ),
    ] {
        let message = rig.post(fields).await.invalid().await;
        assert!(message.starts_with(&format!("{path}: this model cannot hold")), "{message}");
    }
    assert!(rig.seen().is_empty());
}

#[tokio::test]
async fn thinking_is_signed_and_shown_as_the_request_asks() {
    let rig = Rig::new("other").await;
    let thought =
        |shown: &str| json!({"type": "thinking", "thinking": shown, "signature": signature::sign("Hm.")});
    let text = json!({"type": "text", "text": "Yes."});
    let parts = json!([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, text]);
    for message in [
        json!({"reasoning_content": "Hm.", "content": "\n\nYes."}),
        json!({"reasoning": "Hm.", "content": "Yes."}),
        json!({"content": "<think>\nHm.</think>\n\nYes."}),
        json!({"content": parts}),
    ] {
        for (thinking, content) in [
            (json!({"type": "adaptive"}), json!([thought("Hm."), text])),
            (json!({"type": "adaptive", "display": "omitted"}), json!([thought(""), text])),
            (json!({"type": "disabled"}), json!([text])),
        ] {
            let reply = rig.answers(whole(message.clone(), "stop")).post(json!({"thinking": thinking})).await;
            assert_eq!(reply.ok().await["content"], content, "{message}");
        }
    }
}

#[tokio::test]
async fn the_stop_sequence_is_named_by_the_engine_or_found_here() {
    let (rig, fields) = (Rig::new("vllm").await, json!({"stop_sequences": ["9", "5"]}));
    let choice = json!({"message": {"content": "3 4 "}, "finish_reason": "stop", "stop_reason": "5"});
    let named = rig.answers(Json(json!({"choices": [choice]}))).post(fields.clone()).await.ok().await;
    assert_eq!(rig.seen()[0].body["stop"], json!(["9", "5"]));

    let (rig, (sender, answer)) = (Rig::new("llamacpp").await, live());
    sender
        .send(events(&[delta(json!({"content": "3 4"})), delta(json!({"content": " 5 6"}))]))
        .await
        .unwrap();
    let found = rig.answers(answer).post(fields).await.ok().await;
    sender.closed().await;
    for message in [named, found] {
        assert_eq!([&message["stop_reason"], &message["stop_sequence"]], ["stop_sequence", "5"]);
        assert_eq!(message["content"][0]["text"], "3 4 ");
    }
}

#[tokio::test]
async fn more_stop_sequences_than_vllm_takes_are_matched_here() {
    let rig = Rig::new("vllm").await;
    rig.answers(stream(&[delta(json!({"content": "3 4 5 6"})), finish("stop")]));
    let message = rig.post(json!({"stop_sequences": ["a", "b", "c", "d", "5"]})).await.ok().await;
    assert_eq!(message["stop_sequence"], "5");
    assert_eq!(rig.seen()[0].body["stop"], Value::Null);
}

#[tokio::test]
async fn usage_is_the_upstream_s_with_its_cached_tokens() {
    let rig = Rig::new("llamacpp").await;
    let progress = json!({"choices": [], "prompt_progress": {"total": 900, "cache": 600}});
    rig.answers(stream(&[progress, delta(json!({"content": "Hi"})), finish("stop"), usage(900, 600, 7)]));
    let events = rig.post(json!({"stream": true})).await.events().await;
    let (start, end) = (&events[0]["message"]["usage"], &events[events.len() - 2]["usage"]);
    assert_eq!((split(start), split(end), &end["output_tokens"]), ([300, 0, 600], [300, 0, 600], &json!(7)));

    // What is marked and was not read counts as written, in the upstream's tokens.
    let system =
        json!([{"type": "text", "text": "word".repeat(1000), "cache_control": {"type": "ephemeral"}}]);
    rig.answers(stream(&[finish("stop"), usage(2000, 600, 1)]));
    let [input, written, read] = split(&rig.post(json!({"system": system})).await.ok().await["usage"]);
    assert_eq!((input + written, read), (1400, 600));
    assert!(input < 30, "{input}");
}

#[tokio::test]
async fn a_prompt_that_sglang_has_cut_is_refused() {
    for (cuts, prompt, is_refused) in [(true, 8000, true), (true, 7999, false), (false, 8000, false)] {
        let launch = json!({"allow_auto_truncate": cuts, "max_req_input_len": 8000});
        let rig = Rig::with("sglang", launch, OpenAiSettings::default()).await;
        rig.answers(stream(&[usage(prompt, 0, 1), delta(json!({"content": "Hi"})), finish("stop")]));
        let response = rig.post(json!({"stream": true})).await;
        if is_refused {
            assert_eq!(response.invalid().await, "prompt is too long: 8001 tokens > 8000 maximum");
        } else {
            assert_eq!(response.status, 200);
        }
    }
}

#[tokio::test]
async fn warming_the_cache_yields_no_output() {
    let rig = Rig::new("vllm").await;
    let message = rig.post(json!({"max_tokens": 0})).await.ok().await;
    assert_eq!((&message["content"], &message["stop_reason"]), (&json!([]), &json!("max_tokens")));
    assert_eq!(
        (&message["usage"]["output_tokens"], &rig.seen()[0].body["max_tokens"]),
        (&json!(0), &json!(1))
    );
}

#[tokio::test]
async fn tokens_pass_as_they_come_and_a_caller_who_hangs_up_stops_the_engine() {
    let (rig, (sender, answer)) = (Rig::new("other").await, live());
    sender.send(events(&[fragment(0, Some("f"), r#"{"a":"#)])).await.unwrap();
    let mut response = rig.answers(answer).post(json!({"stream": true})).await;
    let mut early = Vec::new();
    for _ in 0..4 {
        early.extend(response.event().await);
    }
    assert_eq!(outline(&early), "message_start content_block_start content_block_delta");
    assert_eq!(blocks(&early), [("f".into(), r#"{"a":"#.into())]);
    drop(response);
    sender.closed().await;
}
