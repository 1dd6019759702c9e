use std::assert_matches;

use antiphon_protocol::signature::{self, Signature};
use antiphon_protocol::{
    Accumulator, ApiError, Block, Event, EventWriter, Message, Piece, StopReason, StreamError,
    ThinkingDisplay, Usage,
};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{call, seeded, text};

fn start(index: usize, block: Value) -> Value {
    json!({"type": "content_block_start", "index": index, "content_block": block})
}

fn delta(delta: Value) -> Value {
    json!({"type": "content_block_delta", "index": 0, "delta": delta})
}

fn input(json: &str) -> Value {
    delta(json!({"type": "input_json_delta", "partial_json": json}))
}

fn end(reason: &str) -> Value {
    json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 9}})
}

fn fold(events: &[Value]) -> (Accumulator, Result<(), StreamError>) {
    let first = json!({"type": "message_start", "message": Message::new("m", "x", Usage::new(5, 1))});
    let mut accumulator = Accumulator::new();
    let mut events = [&first].into_iter().chain(events).map(|it| serde_json::from_value(it.clone()).unwrap());
    let outcome = events.try_for_each(|event| accumulator.push(&event));
    (accumulator, outcome)
}

fn whole(events: &[Value]) -> Value {
    let (accumulator, outcome) = fold(&[events, &[json!({"type": "message_stop"})]].concat());
    json!(outcome.and(accumulator.finish()).unwrap())
}

#[test]
fn a_call_without_arguments_has_an_empty_object() {
    assert_eq!(whole(&[start(0, call("t")), input(""), end("tool_use")])["content"], json!([call("t")]));
}

#[test]
fn a_call_cut_at_max_tokens_keeps_its_finished_values() {
    let message = whole(&[
        start(0, call("t")),
        input(r#"{"a": [1, {"b": true}], "#),
        input(r#""c": "unfin"#),
        end("max_tokens"),
    ]);
    assert_eq!(message["content"][0]["input"], json!({"a": [1, {"b": true}]}));
}

#[test]
fn broken_arguments_never_pass_for_a_call_to_run() {
    for json in [r#"{"a": 1"#, r#"{"a" 1}"#] {
        let outcome = fold(&[start(0, call("t")), input(json), end("tool_use")]).1;
        assert!(matches!(outcome, Err(StreamError::Malformed(_))), "{json}");
    }
}

#[test]
fn a_cut_or_failed_stream_is_an_error_and_leaves_the_partial_message() {
    let events = [start(0, text("")), delta(json!({"type": "text_delta", "text": "Hel"}))];
    let (accumulator, _) = fold(&events);
    assert_eq!(accumulator.clone().finish(), Err(StreamError::Cut));
    assert_eq!(accumulator.into_partial().unwrap().text(), "Hel");

    let error = ApiError::overloaded("Overloaded");
    let (accumulator, outcome) = fold(&[&events[..], &[json!(Event::error(error.clone()))]].concat());
    assert_eq!(
        (outcome, accumulator.into_partial().unwrap().text()),
        (Err(StreamError::Api(error)), "Hel".into())
    );
    assert_matches!(fold(&events[1..]).1, Err(StreamError::Malformed(_)));
}

#[test]
fn unknown_and_misplaced_deltas_are_skipped() {
    let events =
        [json!({"type": "news"}), start(0, text("Hi")), delta(json!({"type": "new_delta"})), input("{")];
    assert_eq!(whole(&events)["content"], json!([text("Hi")]));
}

#[test]
fn usage_is_overwritten_where_it_is_given() {
    let usage = json!({"input_tokens": null, "cache_read_input_tokens": 3, "output_tokens": 7, "server_tool_use": {}});
    let message = whole(&[end("end_turn"), json!({"type": "message_delta", "delta": {}, "usage": usage})]);
    let got = ["input_tokens", "cache_read_input_tokens", "output_tokens", "server_tool_use"]
        .map(|key| &message["usage"][key]);
    assert_eq!(json!(got), json!([5, 3, 7, {}]));
}

#[test]
fn compaction_resumption_and_fallback_are_folded() {
    let summary = delta(json!({"type": "compaction_delta", "content": "So far"}));
    let message = whole(&[start(0, json!({"type": "compaction", "content": null})), summary]);
    assert_eq!(message["content"], json!([{"type": "compaction", "content": "So far"}]));

    let fallback = json!({"type": "fallback", "to": {"model": "y"}});
    let cut = json!({"type": "content_block_stop", "index": 0, "incomplete": true});
    let message = whole(&[start(0, text("Hel")), cut, start(0, fallback.clone())]);
    let got = ["model", "content", "incomplete_content"].map(|key| &message[key]);
    assert_eq!(json!(got), json!(["y", [fallback], [text("Hel")]]));
}

fn write(display: ThinkingDisplay, pieces: Vec<Piece>) -> (Vec<Event>, Message) {
    let mut count = 0;
    let ids = move |prefix: &str| {
        count += 1;
        format!("{prefix}{count}")
    };
    let mut writer = EventWriter::with_ids("local", ids).display(Some(&display));
    let mut events = vec![writer.start(Usage::new(5, 1))];
    events.extend(pieces.into_iter().flat_map(|piece| writer.push(piece)));
    events.extend(writer.finish(StopReason::EndTurn.into(), Usage::new(5, 9)));
    let mut accumulator = Accumulator::new();
    events.iter().for_each(|event| accumulator.push(event).unwrap());
    (events, accumulator.finish().unwrap())
}

#[test]
fn whitespace_is_kept_only_if_text_follows_and_never_splits_a_call() {
    let said = |text: &str| Piece::Text(text.into());
    let given = |json: &str| Piece::ToolInput(json.into());
    let pieces = vec![
        said("\n"),
        said("Hi"),
        Piece::ToolCall { name: "clock".into() },
        given("{"),
        said("\n"),
        given("}"),
        said(" "),
    ];
    let (_, message) = write(ThinkingDisplay::Summarized, pieces);
    let call = crate::with(call("toolu_2"), "caller", json!({"type": "direct"}));
    assert_eq!(json!(message.content), json!([text("\nHi"), call]));
    assert_eq!(message.stop_reason, Some(StopReason::ToolUse));
}

#[test]
fn input_usage_is_in_the_first_event_and_again_at_the_end() {
    let events = json!(write(ThinkingDisplay::Summarized, Vec::new()).0);
    assert_eq!([&events[0]["message"]["usage"]["input_tokens"], &events[1]["usage"]["input_tokens"]], [5, 5]);
}

#[test]
fn omitted_thinking_is_restored_from_its_signature() {
    let pieces = vec![Piece::Thinking("Let me ".into()), Piece::Thinking("see.".into())];
    let (_, message) = write(ThinkingDisplay::Omitted, pieces);
    let [Block::Thinking(block)] = &message.content[..] else { panic!("{message:?}") };
    assert_eq!(block.thinking, "");
    assert_eq!(signature::open(block.signature.as_ref().unwrap()), Signature::Intact("Let me see.".into()));
    assert_eq!(signature::open("EqQBCkYIBxgC"), Signature::Foreign);
}

fn pieces() -> impl Strategy<Value = Vec<Piece>> {
    let run = prop_oneof![
        "[ \né]{0,3}".prop_map(|text| vec![Piece::Text(text)]),
        "[ \né]{0,3}".prop_map(|text| vec![Piece::Thinking(text)]),
        (0..=7usize).prop_map(|cut| {
            let (head, tail) = r#"{"a":1}"#.split_at(cut);
            vec![
                Piece::ToolCall { name: "clock".into() },
                Piece::ToolInput(head.into()),
                Piece::ToolInput(tail.into()),
            ]
        }),
    ];
    proptest::collection::vec(run, 0..12).prop_map(|runs| runs.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_pieces_give_ordered_events_and_no_blank_block(pieces in pieces()) {
        let letters = |text: &str| text.matches('é').count();
        let said: usize = pieces.iter().map(|piece| if let Piece::Text(text) = piece { letters(text) } else { 0 }).sum();
        let (events, message) = write(ThinkingDisplay::Summarized, pieces);
        let (mut open, mut closed) = (None, 0);
        for event in &events {
            match event {
                Event::ContentBlockStart { index, .. } => prop_assert_eq!((open.replace(*index), *index), (None, closed)),
                Event::ContentBlockDelta { index, .. } => prop_assert_eq!(open, Some(*index)),
                Event::ContentBlockStop { index, .. } => {
                    prop_assert_eq!(open.take(), Some(*index));
                    closed += 1;
                }
                _ => prop_assert_eq!(open, None),
            }
        }
        prop_assert_eq!(letters(&message.text()), said);
        prop_assert!(message.content.iter().filter_map(Block::as_text).all(|text| !text.trim().is_empty()));
        prop_assert!(message.tool_uses().all(|call| call.input["a"] == 1));
    }

    #[test]
    fn a_signature_with_any_digit_changed_is_altered(reasoning in ".{0,40}", at: proptest::sample::Index) {
        let mut signed = signature::sign(&reasoning);
        prop_assert_eq!(signature::open(&signed), Signature::Intact(reasoning));
        let at = "antiphon".len() + at.index(signed.len() - "antiphon".len());
        signed.replace_range(at..=at, if &signed[at..=at] == "A" { "B" } else { "A" });
        prop_assert_eq!(signature::open(&signed), Signature::Altered);
    }
}
