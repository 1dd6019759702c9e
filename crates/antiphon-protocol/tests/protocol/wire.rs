use antiphon_protocol::{
    ApiError, Block, CacheControl, ErrorEnvelope, ErrorKind, Event, Message, Request, StopReason, Turn, Usage,
};
use proptest::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::seeded;

pub fn rewritten<T: Serialize + DeserializeOwned>(json: &str) -> String {
    serde_json::to_string(&serde_json::from_str::<T>(json).unwrap_or_else(|error| panic!("{error}: {json}")))
        .unwrap()
}

#[test]
fn unknown_stop_reasons_and_blocks_are_kept_and_sent_back() {
    let json = r#"{"id":"m","type":"message","role":"assistant","model":"x","content":[{"x":1,"type":"new_block"},{"type":"text","text":"Hi","y":null}],"stop_reason":"new_reason","stop_sequence":null,"usage":{"output_tokens":2,"z":[],"input_tokens":1}}"#;
    assert_eq!(rewritten::<Message>(json), json);
    let message: Message = serde_json::from_str(json).unwrap();
    assert_eq!(message.stop_reason, Some(StopReason::Other("new_reason".into())));
    assert_eq!(message.to_string(), "Hi");
    assert_eq!(
        serde_json::to_string(&Turn::from(message)).unwrap(),
        r#"{"role":"assistant","content":[{"x":1,"type":"new_block"},{"type":"text","text":"Hi","y":null}]}"#
    );
}

#[test]
fn a_known_tag_with_a_broken_body_is_an_error() {
    for json in
        [r#"{"type":"text"}"#, r#"{"text":7,"type":"text"}"#, r#"{"text":"a"}"#, "{}", r#"{"type":7}"#]
    {
        assert!(serde_json::from_str::<Block>(json).is_err(), "{json}");
    }
    assert!(serde_json::from_str::<Event>(r#"{"type":"content_block_delta","index":0}"#).is_err());
}

#[test]
fn edits_keep_the_order_of_what_was_read() {
    let mut request: Request =
        serde_json::from_str(r#"{"a":1,"messages":[],"b":2,"stream":true,"system":null,"model":"m"}"#)
            .unwrap();
    request.stream = None;
    request.max_tokens = Some(5);
    request.extra.remove("a");
    request.extra.insert("c", 3);
    let expected = r#"{"messages":[],"b":2,"system":null,"model":"m","max_tokens":5,"c":3}"#;
    assert_eq!(serde_json::to_string(&request).unwrap(), expected);
}

#[test]
fn string_content_becomes_an_array_only_while_it_must() {
    let mut turn = Turn::user("Hi");
    assert_eq!(turn, Turn::user([Block::text("Hi")]));
    turn.content[0].set_cache_control(Some(CacheControl::default()));
    assert_eq!(
        json!(turn.content),
        json!([{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}])
    );
    turn.content[0].set_cache_control(None);
    assert_eq!(json!(turn.content), "Hi");
}

#[test]
fn a_new_message_writes_its_idle_fields_as_null() {
    let message = json!(Message::new("m", "x", Usage::default()));
    for key in ["stop_reason", "stop_sequence", "stop_details", "container", "diagnostics"] {
        assert_eq!(message.get(key), Some(&Value::Null), "{key}");
    }
}

#[test]
fn errors_have_the_apis_body_and_status() {
    let error = ApiError::overloaded("Busy").with_code("busy");
    assert_eq!((error.status(), error.error_code()), (529, Some("busy")));
    let inner = json!({"type": "overloaded_error", "message": "Busy", "details": {"error_code": "busy"}});
    assert_eq!(
        json!(error.envelope("req_1")),
        json!({"type": "error", "error": inner, "request_id": "req_1"})
    );
    assert_eq!(
        [405, 429, 502].map(ErrorKind::from_status),
        [ErrorKind::InvalidRequest, ErrorKind::RateLimit, ErrorKind::Api]
    );

    let from_the_edge = r#"{"error":{"type":"request_too_large","message":"Too big"}}"#;
    assert_eq!(rewritten::<ErrorEnvelope>(from_the_edge), from_the_edge);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_order_of_known_unknown_and_null_fields_survives(
        optional in proptest::sample::subsequence(
            vec![r#""is_error":null"#, r#""content":"é""#, r#""new":{"b":1,"a":[]}"#, r#""q\"":null"#, r#""cache_control":{"ttl":"2d","type":"ephemeral"}"#],
            0..=5,
        ).prop_flat_map(|fields| Just([fields, vec![r#""type":"tool_result""#, r#""tool_use_id":"t""#]].concat()).prop_shuffle())
    ) {
        let json = format!("{{{}}}", optional.join(","));
        prop_assert!(matches!(serde_json::from_str(&json), Ok(Block::ToolResult(_))));
        prop_assert_eq!(rewritten::<Block>(&json), json);
    }
}
