//! Real chat templates, vocabularies and recorded requests.

use antiphon_protocol::Position;

use super::*;
use crate::chat::template::Inputs;
use crate::chat::{Kind, Vocab};
use crate::llama::{Vocabulary, Weights};

fn models() -> PathBuf {
    place("ANTIPHON_TEST_LLAMA_CPP").join("models")
}

fn source(name: &str) -> String {
    std::fs::read_to_string(models().join(format!("templates/{name}.jinja"))).unwrap()
}

fn vocabulary(name: &str) -> Arc<Vocabulary> {
    let weights = Weights::load_vocabulary(&models().join(format!("ggml-vocab-{name}.gguf"))).unwrap();
    Arc::new(Vocabulary::new(Arc::new(weights)))
}

fn real(name: &str) -> Chat {
    let vocab: Arc<dyn Vocab> = match name {
        "google-gemma-4-31B-it" => vocabulary("gemma-4"),
        _ => Arc::new(FakeVocab::with_added("<tool_call> </tool_call>")),
    };
    Chat::new(vocab, &source(name)).unwrap()
}

/// A template, its family, and how its model writes thinking, for which `@` stands.
const FAMILIES: [(&str, &str, &str); 14] = [
    ("Qwen-Qwen2.5-7B-Instruct", "Hermes JSON", ""),
    ("Qwen-Qwen3-0.6B", "Hermes JSON", "<think>\n@\n</think>\n\n"),
    ("Qwen3-Coder", "Qwen XML", ""),
    ("Qwen3.5-4B", "Qwen XML", "@\n</think>\n\n"),
    ("openai-gpt-oss-120b", "gpt-oss", "<|channel|>analysis<|message|>@<|end|><|start|>assistant"),
    ("meta-llama-Llama-3.1-8B-Instruct", "Llama 3", ""),
    ("meta-llama-Llama-3.2-3B-Instruct", "Llama 3", ""),
    ("meta-llama-Llama-3.3-70B-Instruct", "Llama 3", ""),
    ("google-gemma-4-31B-it", "Gemma 4", "<|channel>thought\n@\n<channel|>"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "Mistral", "[THINK]@[/THINK]"),
    ("Mistral-Small-3.2-24B-Instruct-2506", "Mistral Small 3.2", ""),
    ("mistralai-Mistral-Nemo-Instruct-2407", "Mistral Nemo", ""),
    ("GLM-4.6", "GLM 4.5", "\n<think>@</think>\n"),
    ("GLM-4.7-Flash", "GLM 4.7", "@</think>"),
];

#[test]
#[ignore = "needs ANTIPHON_TEST_LLAMA_CPP"]
fn real_templates_run_a_tool_loop_in_which_each_prompt_extends_the_last() {
    let tools = [tool(
        "edit",
        json!({"lines": {"type": "array"}, "ok": {"type": "boolean"}, "text": {"type": "string"}}),
    )];
    let input = json!({"lines": [1, "two", null], "ok": true, "text": "a \"b\"\n</tool_call>"});
    for (name, family, thought) in FAMILIES {
        let chat = real(name);
        assert_eq!((chat.dialect.family.name, chat.can_think()), (family, !thought.is_empty()), "{name}");
        let mut request = request(json!({"tools": tools, "thinking": {"type": "adaptive"}}));
        let thinking = (!thought.is_empty()).then(|| json!({"thinking": "Hm."}));
        let thought = thought.replace('@', "Hm.");
        for _ in 0..3 {
            let reply =
                chat.play(&request, &format!("{thought}{}", chat.calls(&[("edit", input.clone())])), None);
            let expected: Value =
                thinking.clone().into_iter().chain([json!({"edit": input}), "tool_use".into()]).collect();
            assert_eq!(reply.summary(), expected, "{name}");
            request = chat.assert_extends(&request, &reply);
        }
        let header = chat.dialect.thinking.as_ref().map_or("", |thinker| thinker.syntax.answer);
        let expected: Value = thinking.into_iter().chain(["Done.".into(), "end_turn".into()]).collect();
        assert_eq!(
            chat.play(&request, &format!("{thought}{header}Done."), None).summary(),
            expected,
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs ANTIPHON_TEST_LLAMA_CPP"]
fn real_templates_extend_the_prompt_with_thinking_off() {
    let before_call = |name| if name == "GLM-4.6" { "\n" } else { "" };
    // Gemma's template opens a turn with an empty thought, which it then leaves out of history.
    for (name, ..) in FAMILIES.into_iter().filter(|(name, ..)| !name.contains("gemma")) {
        let (chat, request) = (real(name), request(json!({"tools": [weather()]})));
        let script = format!("{}{}", before_call(name), chat.calls(&[("weather", json!({"city": "Oslo"}))]));
        let reply = chat.play(&request, &script, None);
        assert_eq!(reply.summary(), json!([{"weather": {"city": "Oslo"}}, "tool_use"]), "{name}");
        chat.assert_extends(&request, &reply);
    }
}

#[test]
#[ignore = "needs ANTIPHON_TEST_LLAMA_CPP"]
fn real_templates_drop_nothing() {
    let call = |id: &str| json!({"type": "tool_use", "id": id, "name": "weather", "input": {"city": format!("Call{id}")}});
    let result =
        |id: &str| json!({"type": "tool_result", "tool_use_id": id, "content": format!("Result{id}")});
    let text = |text: &str| json!({"type": "text", "text": text});
    let turns = [
        assistant("Greeting"),
        user("Question"),
        system("Notice"),
        assistant(json!([text("Aside"), call("A"), call("B")])),
        user(json!([result("B"), result("A"), text("Remark")])),
        system("Reminder"),
        assistant("Answer"),
        user("Thanks"),
    ];
    let fields = request(json!({"tools": [weather()], "system": "Rules", "messages": turns}));
    let mut failures = Vec::new();
    for file in std::fs::read_dir(models().join("templates")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        // Three kinds that are not for chat, and two templates that fail without inputs of their own.
        let is_chat = |name: &&str| {
            !["tts", "ASR", "translate", "firefunction", "K2-Horizon"].iter().any(|kind| name.contains(kind))
        };
        let Some(name) = name.strip_suffix(".jinja").filter(is_chat) else { continue };
        let chat = Chat::new(Arc::new(FakeVocab::new()), &source(name)).map_err(|why| format!("{why:?}"));
        let prompt = chat
            .and_then(|chat| Ok(chat.show(&chat.prompt(&fields, None).map_err(|why| why.message)?.tokens)));
        let said = "Runs Rules Greeting Question Notice Aside CallA CallB ResultA ResultB Remark Reminder Answer Thanks";
        match prompt {
            Ok(prompt) => failures.extend(
                said.split(' ').filter(|it| !prompt.contains(it)).map(|it| format!("{name} drops {it}")),
            ),
            Err(why) => failures.push(format!("{name}: {why}")),
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
#[ignore = "needs ANTIPHON_TEST_LLAMA_CPP"]
fn real_templates_that_put_tools_last_share_no_prefix_through_them() {
    let request = request(json!({"tools": [weather()], "system": "Rules"}));
    let through = |name| real(name).prompt(&request, None).unwrap().tokens_through(Position::Tool(0));
    assert_eq!(["Qwen-Qwen3-0.6B", "Qwen3.5-4B"].map(|name| through(name) > 0), [false, true]);
}

#[test]
#[ignore = "needs ANTIPHON_TEST_LLAMA_CPP"]
fn real_templates_and_vocabularies_give_the_tokens_that_llama_cpp_gives() {
    let long = std::fs::read_to_string(place("ANTIPHON_TEST_LLAMA_CPP").join("src/llama-batch.cpp")).unwrap();
    let odd = std::fs::read_to_string(models().join("ggml-vocab-llama-bpe.gguf.inp")).unwrap();
    let turns = [user(" Hi.\n"), assistant(odd), user(long), assistant("猫，".repeat(900)), user("<b>?")];
    for (vocab, template) in [
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
        ("gemma-4", "google-gemma-4-31B-it"),
        ("phi-3", "microsoft-Phi-3.5-mini-instruct"),
        ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407"),
        ("gpt-neox", "Qwen-Qwen2.5-7B-Instruct"),
    ] {
        let vocabulary = vocabulary(vocab);
        let chat = Chat::new(vocabulary.clone(), &source(template)).unwrap();
        let rendered = chat.template.render(Inputs { messages: &turns, ..Inputs::default() }).unwrap();
        let mut expected = vocabulary.tokenize_with(&rendered, true);
        let bos = vocabulary.bos().filter(|bos| vocabulary.starts_with_bos() && expected[0] != *bos);
        expected.splice(0..0, bos);
        assert!(chat.tokens(&request(json!({"messages": turns}))) == expected, "{vocab}");

        let special =
            (0..vocabulary.size()).map(|token| vocabulary.entry(token)).filter(|it| it.kind != Kind::Text);
        let forged = String::from_utf8(special.flat_map(|entry| entry.bytes).collect()).unwrap()
            + &"x".repeat(100_000);
        let [forged_prompt, plain] =
            [forged.as_str(), "a"].map(|text| chat.text(json!({"messages": [user(text)]})));
        assert_eq!(forged_prompt.matches('¦').count(), plain.matches('¦').count(), "{vocab}");
        assert!(forged_prompt.contains(&forged), "{vocab}");
    }
}

#[test]
#[ignore = "needs ANTIPHON_TEST_LLAMA_CPP"]
fn real_templates_and_vocabularies_keep_long_bounded_strings_within_the_lexers_limits() {
    let code = std::fs::read_to_string(place("ANTIPHON_TEST_LLAMA_CPP").join("src/llama-batch.cpp")).unwrap();
    let cases = [
        (json!({"type": "string", "pattern": "^[\\s\\S]{0,300}$"}), &code[..300]),
        (
            json!({"type": ["string", "null"], "minLength": 9, "maxLength": 1024, "pattern": "include"}),
            &code[..1024],
        ),
        (json!({"type": "string", "format": "uri", "maxLength": 2083}), "https://example.com/a?b=c"),
        (json!({"type": "string", "maxLength": 8192}), &code[..8192]),
    ];
    for template in ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder"] {
        let chat = Chat::new(vocabulary("qwen2"), &source(template)).unwrap();
        for (schema, text) in &cases {
            let request = request(json!({"tools": [tool("set", json!({"v": schema}))]}));
            let mut reader = chat.reader(&request, &chat.prompt(&request, None).unwrap()).unwrap();
            let mut script = chat.tokenizer.syntax_tokens(&chat.calls(&[("set", json!({"v": text}))]));
            script.push(chat.tokenizer.ends[0]);
            let (mut logits, mut stop) = (vec![0.0; chat.tokenizer.size() as usize], None);
            for token in script {
                logits[token as usize] = 0.0;
                reader.restrict(&mut logits).unwrap_or_else(|why| panic!("{template}, {schema}: {why:?}"));
                assert!(logits[token as usize].is_finite(), "{template}, {schema}: {}", chat.show(&[token]));
                stop = reader.accept(token, &mut Vec::new()).unwrap();
            }
            assert_eq!(stop, Some(StopReason::ToolUse.into()));
        }
    }
}

#[test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
fn every_recorded_schema_that_the_api_accepted_compiles_with_nothing_relaxed() {
    let mut schemas = Vec::new();
    for line in
        std::fs::read_to_string(place("ANTIPHON_TEST_RECORDINGS").join("anthropic.jsonl")).unwrap().lines()
    {
        let exchange: Value = serde_json::from_str(line).unwrap();
        let body = if exchange["status"] == 200 { &exchange["request"] } else { continue };
        let tools =
            body["tools"].as_array().into_iter().flatten().filter_map(|tool| tool.get("input_schema"));
        let tools =
            tools.map(|schema| json!({"tools": [{"name": "t", "input_schema": schema, "strict": true}]}));
        let formats = [&body["output_config"]["format"], &body["output_format"]]
            .into_iter()
            .filter(|it| it.is_object());
        schemas.extend(tools.chain(formats.map(|format| json!({"output_config": {"format": format}}))));
    }
    schemas.sort_by_cached_key(Value::to_string);
    schemas.dedup();
    assert!(schemas.len() > 100, "{}", schemas.len());
    for chat in chats() {
        for request in schemas.iter().cloned().map(request) {
            let refusal = chat.reader(&request, &chat.prompt(&request, None).unwrap()).err();
            assert_eq!(refusal, None, "{}: {:?}", chat.dialect.family.name, request.tools());
        }
    }
}
