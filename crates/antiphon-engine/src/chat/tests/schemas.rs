//! What grammars enforce, relax and refuse.

use std::assert_matches;

use fastrand::Rng;

use super::*;
use crate::chat::lark::Lark;
use crate::chat::schema::Schema;

fn forcing(value: Value, strict: bool) -> Value {
    let mut tool = tool("set", json!({"v": value}));
    tool["strict"] = strict.into();
    json!({"tools": [tool], "tool_choice": {"type": "any", "disable_parallel_tool_use": true}})
}

fn allows(chat: &Chat, fields: &Value, value: Value) -> bool {
    let reply = chat.play(&request(fields.clone()), &chat.calls(&[("set", json!({"v": value}))]), None);
    reply.stop.reason == StopReason::ToolUse
}

/// One family for each way of writing arguments.
fn notations() -> impl Iterator<Item = Chat> {
    chats().filter(|chat| ["generic", "Qwen XML", "GLM 4.7", "Gemma 4"].contains(&chat.dialect.family.name))
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_relaxed_alone_or_refused_by_name() {
    let cases = [
        ("maxLength", json!(524_288)),
        ("pattern", json!("^(?=a)a+$")),
        ("not", json!({"const": "b"})),
        ("format", json!("iri")),
        ("$ref", json!("https://example.com/a.json")),
    ];
    for (chat, (keyword, bound)) in
        notations().flat_map(|chat| std::iter::repeat(Arc::new(chat)).zip(cases.clone()))
    {
        let value = json!({"type": "string", "minLength": 2, keyword: bound});
        let relaxed = forcing(value.clone(), false);
        assert!(allows(&chat, &relaxed, "aa".into()) && !allows(&chat, &relaxed, "a".into()), "{keyword}");
        assert_eq!(
            chat.refusal(forcing(value, true)),
            format!(
                "tools.0.input_schema.properties.v.{keyword}: this `{keyword}` cannot be enforced for strict tool `set`"
            )
        );
    }
}

#[test]
fn bounds_that_can_be_enforced_are() {
    let cases = [
        (
            json!({"type": "string", "pattern": "^[\\s\\S]{0,300}$"}),
            json!("a".repeat(300)),
            json!("a".repeat(301)),
        ),
        (
            json!({"type": "string", "allOf": [{"pattern": "a/b"}, {"maxLength": 4}]}),
            json!("xa/b"),
            json!("xa/bx"),
        ),
        (json!({"type": "string", "format": "date"}), json!("2024-02-29"), json!("2023-02-30")),
        (json!({"enum": ["a", "b\u{7f}"]}), json!("a"), json!("c")),
        (
            json!({"type": "integer", "exclusiveMinimum": 0, "maximum": 9_007_199_254_740_991_u64}),
            json!(1),
            json!(0),
        ),
        (
            json!({"type": "integer", "format": "int64"}),
            json!(1_234_567_890_123_456_789_u64),
            json!(u64::MAX),
        ),
        (json!({"type": "array", "items": [{"const": 1}, {"const": "a"}]}), json!([1, "a"]), json!([1, "b"])),
        (json!({"anyOf": [{"enum": ["a"]}, {"type": "integer", "minimum": 5}]}), json!(12), json!(4)),
    ];
    for chat in notations() {
        for (schema, good, bad) in cases.clone() {
            let fields = forcing(schema.clone(), true);
            assert!(
                allows(&chat, &fields, good) && !allows(&chat, &fields, bad),
                "{}: {schema}",
                chat.dialect.family.name
            );
        }
    }
}

#[test]
fn an_overlapping_one_of_is_relaxed_to_any_of() {
    let fields = forcing(
        json!({"oneOf": [{"type": "integer", "minimum": 5}, {"type": "integer", "minimum": 3}]}),
        false,
    );
    assert!(notations().all(|chat| allows(&chat, &fields, 4.into()) && !allows(&chat, &fields, 2.into())));
}

#[test]
fn recursion_is_enforced_but_a_reference_to_itself_is_not() {
    let with = |definitions: Value, strict| {
        let mut fields = forcing(json!({"$ref": "#/$defs/a%20b"}), strict);
        fields["tools"][0]["input_schema"]["$defs"] = definitions;
        fields
    };
    let tree = with(json!({"a b": {"type": "array", "items": {"$ref": "#/$defs/a%20b"}}}), true);
    let cycle = json!({"a b": {"anyOf": [{"$ref": "#/$defs/c"}]}, "c": {"$ref": "#/$defs/a%20b"}});
    for chat in notations() {
        assert!(allows(&chat, &tree, json!([[], [[]]])) && !allows(&chat, &tree, json!([[1]])));
        assert!(allows(&chat, &with(cycle.clone(), false), 1.into()));
        assert!(chat.refusal(with(cycle.clone(), true)).contains("`$ref`"));
    }
}

#[test]
fn keywords_beside_a_root_reference_are_enforced_or_refused_by_name() {
    let beside = |keyword: &str, value: Value| {
        let flag = json!({"type": "boolean"});
        let flags = json!({"type": "object", "properties": {"a": flag, "b": flag}, "required": ["a"]});
        let mut fields = forcing(json!({}), true);
        fields["tools"][0]["input_schema"] =
            json!({"type": "object", "$ref": "#/$defs/flags", "$defs": {"flags": flags}, keyword: value});
        fields
    };
    for chat in notations().filter(|chat| chat.dialect.family.name != "generic") {
        let both = request(beside("required", json!(["b"])));
        let inputs = [json!({"a": true, "b": true}), json!({"a": true}), json!({"b": true})];
        let stops = inputs.map(|input| chat.play(&both, &chat.calls(&[("set", input)]), None).stop.reason);
        assert_eq!(stops, [StopReason::ToolUse, StopReason::MaxTokens, StopReason::MaxTokens]);
        assert!(chat.refusal(beside("maxProperties", json!(1))).contains("this `maxProperties`"));
        assert!(chat.refusal(beside("additionalProperties", json!(false))).contains("this `$ref`"));
    }
}

#[test]
fn an_output_format_is_enforced_or_refused() {
    let format = |schema| json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}});
    assert_eq!(
        chat(CHATML).refusal(format(json!({"type": "array", "uniqueItems": true}))),
        "output_config.format.schema.uniqueItems: this `uniqueItems` cannot be enforced for the output format"
    );
    assert!(
        chat(CHATML).refusal(format(json!({"type": "colour"}))).starts_with("output_config.format.schema: ")
    );
}

#[test]
fn large_requests_compile() {
    let tools: Vec<_> = (0..1000).map(|n| tool(&format!("t{n}"), json!({"v": {"type": "string"}}))).collect();
    let wide: Value = (0..1500).map(|n| (format!("p{n}"), json!({"type": "null"}))).collect();
    let wide = forcing(json!({"type": "object", "properties": wide}), true);
    for chat in notations() {
        let reply =
            chat.play(&request(json!({"tools": tools})), &chat.calls(&[("t999", json!({"v": "a"}))]), None);
        assert_eq!(reply.summary(), json!([{"t999": {"v": "a"}}, "tool_use"]));
        assert!(allows(&chat, &wide, json!({"p1499": null})));
    }
}

#[test]
fn arguments_repeat_only_the_definitions_that_they_use_and_only_up_to_a_bound() {
    let chat = notations().find(|chat| chat.dialect.family.name == "Qwen XML").unwrap();
    let grammar_bytes = |definitions: usize, definition: Value| {
        let refer = |n: usize| (format!("p{n}"), json!({"$ref": format!("#/$defs/d{}", n % definitions)}));
        let properties: Value = (0..200).map(refer).collect();
        let definitions: Value = (0..definitions).map(|n| (format!("d{n}"), definition.clone())).collect();
        let schema = Schema::reduce(&json!({"properties": properties, "$defs": definitions}));
        let mut lark = Lark::new(&chat.tokenizer);
        let (start, _) = lark.arguments(chat.dialect.family.arguments, &schema).ok()?;
        Some(lark.finish(&start).len())
    };
    assert!(grammar_bytes(200, json!({"type": "array"})).unwrap() < 200 * 1000);
    assert_eq!(grammar_bytes(1, json!({"const": ["a".repeat(100_000)]})), None);
}

#[test]
fn a_long_key_is_not_copied_for_each_schema_under_it() {
    let key = "é".repeat(10_000);
    let schema = json!({"properties": {key: {"anyOf": [{"not": true}]}}});
    let relaxed = Schema::reduce(&schema).relaxed;
    assert_matches!(&relaxed[..], [path] if path.len() < 1000 && path.ends_with(".not"));
}

#[test]
fn compiled_grammars_are_kept_up_to_a_bound() {
    let chat = chat(CHATML);
    let compile = |n: usize| {
        let prompt = chat.prompt(&request(forcing(json!({"const": n}), false)), None).unwrap();
        Arc::clone(&chat.grammars.calls(&[&prompt.callable[0]], true, false).unwrap().parameters)
    };
    let first = compile(0);
    assert!(Arc::ptr_eq(&first, &compile(0)));
    (1..40).for_each(|n| drop(compile(n)));
    assert!(!Arc::ptr_eq(&first, &compile(0)));
}

/// A model that writes nonsense, but leans towards what closes a value so that it comes to an end.
fn babble(chat: &Chat, request: &Request, random: &mut Rng) -> Generated {
    let mut budget = 600;
    let mut closing: &[u8] = b"";
    chat.generate(request, |allowed| {
        budget -= 1;
        if closing.is_empty() && random.u8(..5) == 0 {
            closing = random.choice([&b"\""[..], b"}", b"]", b",", b"\n</parameter>\n"])?;
        }
        let next = closing.split_off_first().map(|&byte| Token::from(byte)).filter(|it| allowed.contains(it));
        let markup = || allowed.iter().copied().filter(|&token| token > 255);
        let token = next.or_else(|| random.bool().then(|| random.choice(markup().collect::<Vec<_>>()))?);
        token.or_else(|| random.choice(allowed).copied()).filter(|_| budget > 0)
    })
}

#[test]
fn whatever_a_model_writes_every_finished_call_matches_its_schema() {
    for chat in notations() {
        let mut finished = 0;
        for seed in 0..100 {
            let mut random = Rng::with_seed(seed);
            let schema = generated::tool_schema(&mut random);
            let mut fields = forcing(json!({}), true);
            fields["tools"][0]["input_schema"] = schema.clone();
            let reply = babble(&chat, &request(fields), &mut random);
            if reply.stop.reason == StopReason::ToolUse {
                let (input, written) = (&reply.summary()[0]["set"], chat.show(&reply.tokens));
                assert!(generated::matches(&schema, input), "seed {seed}: {schema}\n{input}\n{written}");
                finished += 1;
            }
        }
        assert!(finished > 80, "{}: {finished}", chat.dialect.family.name);
    }
}

#[test]
fn bare_strings_match_their_format() {
    let chat = notations().find(|chat| chat.dialect.family.name == "Gemma 4").unwrap();
    for format in "date time date-time duration email hostname ipv4 ipv6 uuid uri".split(' ') {
        let schema = json!({"type": "string", "format": format});
        let reply = |seed| {
            babble(&chat, &request(forcing(schema.clone(), true)), &mut Rng::with_seed(seed)).summary()
        };
        let finished: Vec<_> = (0..10).map(reply).filter(|reply| reply[1] == "tool_use").collect();
        assert!(finished.len() > 5, "{format}");
        for reply in finished {
            assert!(generated::matches(&schema, &reply[0]["set"]["v"]), "{format}: {reply}");
        }
    }
}
