//! From tokens to pieces.

use super::*;

fn with_tools(choice: Value) -> Value {
    json!({"tools": [weather(), tool("weather_alert", json!({})), tool("clock", json!({}))], "tool_choice": choice})
}

fn auto() -> Value {
    with_tools(json!({"type": "auto"}))
}

fn thinking(mut fields: Value) -> Value {
    fields["thinking"] = json!({"type": "adaptive"});
    fields
}

fn formatted(mut fields: Value) -> Value {
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]});
    fields["output_config"] = json!({"format": {"type": "json_schema", "schema": schema}});
    fields
}

fn oslo() -> (&'static str, Value) {
    ("weather", json!({"city": "Oslo"}))
}

#[test]
fn a_stop_sequence_ends_the_reply_and_never_leaks() {
    let request = request(json!({"stop_sequences": ["Sunday", "day, Sat"]}));
    for seed in 0..8 {
        let reply = chat(CHATML).play(&request, "Monday, Friday, Saturday, Sunday", Some(seed));
        assert_eq!(reply.summary(), json!(["Monday, Fri", "stop_sequence"]));
        assert_eq!(reply.stop.sequence.as_deref(), Some("day, Sat"));
    }
}

#[test]
fn text_held_back_for_a_stop_sequence_is_given_at_the_end() {
    let (chat, fields) = (chat(CHATML), json!({"stop_sequences": ["day, Sat"]}));
    assert_eq!(chat.reply(fields.clone(), " Friday, "), json!([" Friday, ", "end_turn"]));
    let mut bytes = "Friday, S".bytes();
    let cut = chat.generate(&request(fields), |_| bytes.next().map(Token::from));
    assert_eq!(cut.summary(), json!(["Friday, S", "max_tokens"]));
}

#[test]
fn only_whole_characters_are_given() {
    let pieces = |bytes: &[u8]| {
        let mut bytes = bytes.iter();
        chat(CHATML).generate(&request(json!({})), |_| bytes.next().map(|&byte| byte.into())).pieces
    };
    assert_eq!(pieces(&"鬱🙂鬱".as_bytes()[..9]), ["鬱", "🙂"].map(|text| Piece::Text(text.into())));
    assert_eq!(pieces(b"\xE9a"), [Piece::Text("\u{FFFD}a".into())]);
}

#[test]
fn every_family_calls_and_its_reply_renders_as_it_was_generated() {
    let properties = json!({
        "count": {"type": "integer"},
        "flags": {"type": "array", "items": {"type": "boolean"}},
        "nested": {"type": "object"},
        "note": {"type": ["string", "null"]},
        "other": {"type": ["string", "null"]},
        "text": {"type": "string"},
    });
    let input = json!({
        "count": -12,
        "flags": [true, false],
        "nested": {"a": [1.5, {}, "}"], "b": null},
        "note": null,
        "other": "nullify",
        "text": "\n\"é猫\" \\ </tool_call> </arg_value> <|\"|> <parameter=a> }]\n",
    });
    let fields = json!({"tools": [tool("edit", properties)]});
    for chat in chats() {
        let script = format!("Editing.\n{}", chat.calls(&[("edit", input.clone())]));
        let summary = chat.reply(fields.clone(), &script);
        assert_eq!(summary.as_array().unwrap()[1..], [json!({"edit": input}), "tool_use".into()], "{script}");
        assert_eq!(summary[0].as_str().map(str::trim), Some("Editing."));

        let request = request(fields.clone());
        chat.assert_extends(&request, &chat.play(&request, &script["Editing.\n".len()..], None));
    }
}

#[test]
fn arguments_stream_while_they_are_written() {
    for chat in chats() {
        let reply =
            chat.play(&request(auto()), &chat.calls(&[("weather", json!({"city": "Llanfairpwll"}))]), None);
        assert!(reply.pieces.contains(&Piece::ToolInput("f".into())), "{:?}", reply.pieces);
    }
}

#[test]
fn calls_are_parallel_unless_that_is_disabled() {
    for chat in chats().filter(|chat| chat.dialect.family.between.is_some()) {
        let script = chat.calls(&[oslo(), ("weather_alert", json!({}))]);
        assert_eq!(
            chat.reply(auto(), &script),
            json!([{"weather": {"city": "Oslo"}}, {"weather_alert": {}}, "tool_use"])
        );
        let single = request(with_tools(json!({"type": "auto", "disable_parallel_tool_use": true})));
        assert_eq!(chat.play(&single, &script, None).blocks().len(), 1);
    }
}

#[test]
fn tool_choice_forces_a_call_whatever_the_model_prefers() {
    for (chat, seed) in chats().zip(0..) {
        let mut random = fastrand::Rng::with_seed(seed);
        let named =
            request(with_tools(json!({"type": "tool", "name": "clock", "disable_parallel_tool_use": true})));
        assert_eq!(
            chat.generate(&named, |allowed| random.choice(allowed).copied()).summary(),
            json!([{"clock": {}}, "tool_use"])
        );
        let any = request(with_tools(json!({"type": "any"})));
        assert_eq!(chat.play(&any, "Hello", None).summary(), json!(["max_tokens"]));
    }
}

#[test]
fn tool_choice_none_keeps_the_model_from_opening_a_call() {
    for chat in chats() {
        let reply = chat.play(&request(with_tools(json!({"type": "none"}))), &chat.calls(&[oslo()]), None);
        assert!(reply.pieces.iter().all(|piece| matches!(piece, Piece::Text(_))), "{reply:?}");
    }
    let special = Chat::new(Arc::new(FakeVocab::with_added("<tool_call>")), CHATML).unwrap();
    let reply = special.play(&request(with_tools(json!({"type": "none"}))), "So <tool_call>", None);
    assert_eq!(reply.summary(), json!(["So ", "max_tokens"]));
}

#[test]
fn keys_and_punctuation_cost_no_choices() {
    let fields = json!({"tools": [tool("set", json!({"first_of_two": {"type": "boolean"}, "second_of_two": {"const": "x"}}))],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": true}});
    for chat in chats() {
        let script = chat.calls(&[("set", json!({"first_of_two": true, "second_of_two": "x"}))]);
        let reply = chat.play(&request(fields.clone()), &script, None);
        assert_eq!((reply.choices, &reply.stop.reason), (1, &StopReason::ToolUse), "{script}");
    }
}

#[test]
fn a_call_that_is_cut_off_or_unreadable_is_not_reported_as_finished() {
    let fields = json!({"tools": [tool("set", json!({"n": {"type": "number"}}))]});
    for chat in chats() {
        let script = chat.calls(&[("set", json!({"n": 777}))]);
        let stop = |script: &str| chat.play(&request(fields.clone()), script, None).stop.reason;
        assert_eq!(stop(script.split_inclusive("777").next().unwrap()), StopReason::MaxTokens);
        assert_eq!(
            chat.reply(fields.clone(), &script.replace("777", "1e999")),
            json!([{"set": {}}, "schema_enforcement_failed"])
        );
    }
}

#[test]
fn prose_that_mentions_the_tag_or_looks_like_a_call_stays_prose() {
    let prose = "Use `<tool_call>` with {\"name\": \"weathered\"}.";
    for chat in chats() {
        assert_eq!(chat.reply(auto(), prose), json!([prose, "end_turn"]));
    }
}

#[test]
fn a_token_that_runs_past_the_marker_cannot_spoil_the_call() {
    let script = "<tool_call>\n[{\"name\": \"clock\", \"arguments\": {}}]</tool_call>";
    assert_eq!(
        chat(CHATML).play(&request(auto()), script, None).summary(),
        json!([{"clock": {}}, "tool_use"])
    );
}

#[test]
fn text_before_a_generic_call_renders_as_it_was_generated() {
    let (chat, request) = (chat(CHATML), request(auto()));
    for text in ["Sure.", "Sure. ", "Sure.\n\n"] {
        chat.assert_extends(
            &request,
            &chat.play(&request, &format!("{text}{}", chat.calls(&[oslo()])), None),
        );
    }
}

#[test]
fn structured_output_is_told_and_enforced() {
    let chat = chat(CHATML);
    let told =
        r#"Answer in JSON with this schema: {"type":"object","properties":{"name":{"type":"string"}}}"#;
    assert!(chat.text(formatted(json!({"system": "Be brief."}))).contains(&format!("Be brief.\n\n{told}¦")));
    assert_eq!(
        chat.reply(formatted(json!({})), r#"{"name": "Bo"}"#),
        json!([r#"{"name": "Bo"}"#, "end_turn"])
    );
    assert_eq!(chat.reply(formatted(json!({})), "Sure!"), json!(["max_tokens"]));
}

#[test]
fn with_a_format_and_tools_the_model_may_do_either() {
    for chat in chats() {
        let answer = r#"{"name": "<tool_call>"}"#;
        assert_eq!(chat.reply(formatted(auto()), answer), json!([answer, "end_turn"]));
        let call = format!("{}{}", chat.dialect.family.herald.unwrap_or_default(), chat.calls(&[oslo()]));
        assert_eq!(chat.reply(formatted(auto()), &call), json!([{"weather": {"city": "Oslo"}}, "tool_use"]));
    }
}

#[test]
fn thinking_is_a_block_of_its_own_and_renders_as_it_was_generated() {
    let (chat, script) = (chat(THINKER), "<think>\nHm.\n</think>\n\nHello");
    assert_eq!(chat.reply(thinking(json!({})), script), json!([{"thinking": "Hm."}, "Hello", "end_turn"]));
    for (fields, script) in [(thinking(json!({})), script), (json!({}), "Hello")] {
        let request = request(fields);
        chat.assert_extends(&request, &chat.play(&request, script, None));
    }
}

#[test]
fn a_model_that_cannot_think_just_answers() {
    assert_eq!([CHATML, THINKER].map(|template| chat(template).can_think()), [false, true]);
    assert_eq!(chat(CHATML).reply(thinking(json!({})), "Hello"), json!(["Hello", "end_turn"]));
}

#[test]
fn thinking_is_closed_when_its_budget_is_spent() {
    let (chat, budget) = (chat(THINKER), json!({"thinking": {"type": "enabled", "budget_tokens": 3}}));
    let play = |fields, script: &str| chat.play(&request(fields), script, None).summary();
    assert_eq!(
        play(budget.clone(), "<think>abc\n</think>Hi"),
        json!([{"thinking": "abc"}, "Hi", "end_turn"])
    );
    assert_eq!(play(budget, "<think>abcd</think>Hi"), json!([{"thinking": "abc"}, "max_tokens"]));
    let low = thinking(json!({"output_config": {"effort": "low"}}));
    assert_eq!(play(low, &format!("<think>{}", "a".repeat(1100)))[0]["thinking"], "a".repeat(1024));
    assert_eq!(play(json!({}), "<think>\n</think>Hi"), json!(["Hi", "end_turn"]));
}

#[test]
fn a_whole_call_ends_thinking_but_a_mention_of_the_tag_does_not() {
    for added in ["", "<tool_call> </tool_call>"] {
        let chat = Chat::new(Arc::new(FakeVocab::with_added(added)), THINKER).unwrap();
        let unclosed = format!("<think>Hm.\n{}", chat.calls(&[oslo()]));
        assert_eq!(
            chat.reply(thinking(auto()), &unclosed),
            json!([{"thinking": "Hm."}, {"weather": {"city": "Oslo"}}, "tool_use"])
        );
        let mention = "<think>I could use\n<tool_call> here.</think>No.";
        assert_eq!(
            chat.reply(thinking(auto()), mention),
            json!([{"thinking": "I could use\n<tool_call> here."}, "No.", "end_turn"])
        );
    }
}

#[test]
fn thinking_comes_before_a_forced_call_or_a_format_and_cannot_end_the_reply() {
    let (chat, thought) = (chat(THINKER), "<think>Hm.</think>\n\n");
    let (forced, json) = (thinking(with_tools(json!({"type": "any"}))), r#"{"name": "Bo"}"#);
    assert_eq!(chat.reply(forced.clone(), &format!("{thought}{}", chat.calls(&[oslo()])))[2], "tool_use");
    assert_eq!(
        chat.reply(thinking(formatted(json!({}))), &format!("{thought}{json}")),
        json!([{"thinking": "Hm."}, json, "end_turn"])
    );
    assert_eq!(chat.reply(forced, "<think>Hm."), json!([{"thinking": "Hm."}, "max_tokens"]));
}
