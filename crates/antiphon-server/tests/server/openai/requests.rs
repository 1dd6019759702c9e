//! What the upstream is sent.

use antiphon_protocol::signature;

use super::*;

fn call(id: &str) -> Value {
    json!({"type": "tool_use", "id": id, "name": "look", "input": {"at": id}})
}

fn result(id: &str, content: Value) -> Value {
    json!({"type": "tool_result", "tool_use_id": id, "content": content})
}

fn round_trip(content: Value) -> Value {
    json!([
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [call("a")]},
        {"role": "user", "content": [result("a", content)]},
    ])
}

fn image() -> Value {
    json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}})
}

fn names(body: &Value) -> Vec<&str> {
    body["tools"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| it["function"]["name"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn a_conversation_keeps_its_order_its_thinking_and_its_ids() {
    let thinking = json!({"type": "thinking", "thinking": "", "signature": signature::sign("Hidden.")});
    let mut failed = result("b", json!("No such place"));
    failed["is_error"] = json!(true);
    let body = Rig::new("other").await.sends(json!({
        "system": [{"type": "text", "text": "x-anthropic-billing-header: v=1;"}, {"type": "text", "text": "Be brief."}],
        "tools": [tool("look")],
        "temperature": 0.5,
        "messages": [
            {"role": "user", "content": "Look."},
            {"role": "system", "content": "It is Monday."},
            {"role": "assistant", "content": [thinking, {"type": "text", "text": "Both."}, call("a"), call("b")]},
            {"role": "user", "content": [failed, result("a", json!("A cat")), {"type": "text", "text": "Well?"}]},
        ],
    })).await;
    let sent = |id: &str| json!({"type": "function", "id": id, "function": {"name": "look", "arguments": format!(r#"{{"at":"{id}"}}"#)}});
    assert_eq!(
        body,
        json!({
            "model": MODEL,
            "max_tokens": 100,
            "temperature": 0.5,
            "tools": [{"type": "function", "function": {"name": "look", "description": "", "parameters": {"type": "object"}}}],
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Look.\n\nIt is Monday."},
                {"role": "assistant", "content": "Both.", "reasoning_content": "Hidden.", "tool_calls": [sent("a"), sent("b")]},
                {"role": "tool", "tool_call_id": "a", "content": "A cat"},
                {"role": "tool", "tool_call_id": "b", "content": "Error: No such place"},
                {"role": "user", "content": "Well?"},
            ],
        })
    );
}

#[tokio::test]
async fn images_arrive_as_images_even_from_a_tool() {
    let linked = json!({"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}});
    let fields = json!({"tools": [tool("look")], "messages": round_trip(json!([image(), linked]))});
    let body = Rig::new("vllm").await.sends(fields.clone()).await;
    assert_eq!(body["messages"][2]["content"], "[Image 1 from a] follows.\n\n[Image 2 from a] follows.");
    assert_eq!(
        body["messages"][3],
        json!({"role": "user", "content": [
            {"type": "text", "text": "[Image 1 from a]"},
            {"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{PIXEL}")}},
            {"type": "text", "text": "[Image 2 from a]"},
            {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
        ]})
    );

    let blind =
        Rig::with("llamacpp", json!({"modalities": {"vision": false}}), OpenAiSettings::default()).await;
    let refusal = blind.post(fields).await.invalid().await;
    assert_eq!(refusal, "messages.2.content.0.content.0: this model cannot take `image` blocks");
}

#[tokio::test]
async fn a_deferred_tool_is_hidden_until_it_is_loaded() {
    let (rig, mut deferred) = (Rig::new("vllm").await, tool("paint"));
    deferred["defer_loading"] = json!(true);
    let tools = json!([deferred, tool("look")]);
    assert_eq!(names(&rig.sends(json!({"tools": tools})).await), ["look"]);
    let forced = json!({"tools": tools, "tool_choice": {"type": "tool", "name": "paint"}});
    assert!(rig.post(forced).await.invalid().await.starts_with("tool_choice: "));

    let messages = round_trip(json!([{"type": "tool_reference", "tool_name": "paint"}]));
    let body = rig.sends(json!({"tools": tools, "messages": messages})).await;
    assert_eq!(names(&body), ["look", "paint"]);
    assert_eq!(body["messages"][2]["content"], "You can now call this tool: paint");
}

#[tokio::test]
async fn tool_choice_is_put_in_terms_that_the_engine_heeds() {
    let by_name = json!({"type": "tool", "name": "b", "disable_parallel_tool_use": true});
    for (owner, choice, sent, tools) in [
        ("vllm", json!({"type": "any"}), json!("required"), &["a", "b"][..]),
        ("vllm", json!({"type": "none"}), json!("none"), &["a", "b"]),
        ("sglang", by_name.clone(), json!({"type": "function", "function": {"name": "b"}}), &["a", "b"]),
        ("llamacpp", by_name, json!("required"), &["b"]),
        ("library", json!({"type": "none"}), Value::Null, &[]),
    ] {
        let body = Rig::new(owner)
            .await
            .sends(json!({"tools": [tool("a"), tool("b")], "tool_choice": choice}))
            .await;
        assert_eq!((&body["tool_choice"], &names(&body)[..]), (&sent, tools), "{owner}");
        assert_eq!(body["parallel_tool_calls"] == false, choice["type"] == "tool", "{owner}");
    }
}

#[tokio::test]
async fn thinking_is_switched_and_measured_in_the_engine_s_terms() {
    let budget = json!({"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 2000}});
    let effort = json!({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}});
    for (owner, fields, key, value) in [
        ("vllm", &json!({}), "chat_template_kwargs", json!({"enable_thinking": false, "thinking": false})),
        ("vllm", &effort, "chat_template_kwargs", json!({"enable_thinking": true, "thinking": true})),
        ("vllm", &effort, "reasoning_effort", json!("high")),
        ("vllm", &budget, "thinking_token_budget", json!(2000)),
        ("llamacpp", &budget, "thinking_budget_tokens", json!(2000)),
        ("sglang", &budget, "reasoning_effort", json!("medium")),
        ("library", &json!({}), "reasoning_effort", json!("none")),
        ("other", &effort, "chat_template_kwargs", Value::Null),
    ] {
        assert_eq!(Rig::new(owner).await.sends(fields.clone()).await[key], value, "{owner} {fields}");
    }

    let rig = Rig::new("vllm").await;
    rig.answers(fault(400, "thinking_token_budget is set but reasoning_config is not configured."));
    assert_eq!(rig.sends(budget).await["thinking_token_budget"], Value::Null);
}

#[tokio::test]
async fn a_budget_outlasts_an_effort_that_the_template_rejects() {
    let thinking = json!({"type": "enabled", "budget_tokens": 2000});
    let fields = json!({"max_tokens": 4000, "thinking": thinking, "output_config": {"effort": "high"}});
    let rig = Rig::new("llamacpp").await;
    rig.answers(fault(400, r#"reasoning_effort "high" is not supported by the chat template"#));
    let body = rig.sends(fields).await;
    assert_eq!(body["reasoning_effort"], Value::Null);
    assert_eq!(body["thinking_budget_tokens"], 2000);
}

#[tokio::test]
async fn a_format_is_enforced_and_shown_and_a_prefill_is_continued() {
    let (rig, schema) = (Rig::new("sglang").await, json!({"type": "object"}));
    let body =
        rig.sends(json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}})).await;
    assert_eq!(body["response_format"]["json_schema"]["schema"], schema);
    assert_eq!(body["messages"][0]["content"], r#"Answer in JSON with this schema: {"type":"object"}"#);

    let turns = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]);
    let body = Rig::new("vllm").await.sends(json!({"messages": turns})).await;
    assert_eq!(body["messages"], turns);
    assert_eq!(
        (&body["continue_final_message"], &body["add_generation_prompt"]),
        (&json!(true), &json!(false))
    );
}

#[tokio::test]
async fn a_prefill_is_counted_in_terms_that_sglang_takes() {
    let turns = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]);
    let rig = Rig::new("sglang").await;
    rig.answers(Json(json!({"count": 9})));
    rig.http.count(ask(MODEL, json!({"messages": turns}))).await.ok().await;
    let body = rig.seen().remove(0).body;
    assert_eq!(body["continue_final_message"], true);
    assert_eq!(body["add_generation_prompt"], Value::Null);
}

#[tokio::test]
async fn llama_server_is_asked_for_a_stream_where_it_would_repeat_a_prefill() {
    let turns = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]);
    let rig = Rig::new("llamacpp").await;
    assert_eq!(rig.sends(json!({})).await["stream"], Value::Null);

    rig.answers(stream(&[delta(json!({"content": " hello."})), finish("stop")]));
    let message = rig.post(json!({"messages": turns})).await.ok().await;
    assert_eq!(message["content"][0]["text"], " hello.");
    assert_eq!(rig.seen()[0].body["stream"], true);
}

#[tokio::test]
async fn what_an_engine_would_ignore_is_refused_by_name() {
    let prefill = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]);
    let format = json!({"format": {"type": "json_schema", "schema": {"type": "object"}}});
    let strict = json!({"name": "a", "strict": true, "input_schema": {"type": "object"}});
    for (owner, fields, path) in [
        ("other", json!({"messages": prefill}), "messages"),
        ("library", json!({"messages": prefill}), "messages"),
        ("library", json!({"top_k": 5}), "top_k"),
        ("library", json!({"tools": [tool("a")], "tool_choice": {"type": "any"}}), "tool_choice"),
        ("library", json!({"tools": [strict]}), "tools"),
        ("vllm", json!({"tools": [tool("a")], "output_config": format}), "output_config.format"),
        ("vllm", json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "tools.0"),
        ("llamacpp", json!({"tools": [tool("a")]}), "tools"),
    ] {
        let properties = json!({"chat_template_caps": {"supports_tools": false}});
        let rig = Rig::with(owner, properties, OpenAiSettings::default()).await;
        let message = rig.post(fields).await.invalid().await;
        assert!(message.starts_with(&format!("{path}: this model ")), "{owner}: {message}");
        assert!(rig.seen().is_empty());
    }
}

#[tokio::test]
async fn tools_are_refused_where_the_engine_would_not_parse_a_call() {
    let fields = json!({"tools": [tool("a")]});
    let rig = Rig::with("sglang", json!({"tool_call_parser": null}), OpenAiSettings::default()).await;
    assert_eq!(
        rig.post(fields.clone()).await.invalid().await,
        "tools: this model cannot use tools: its upstream was started without `--tool-call-parser`"
    );
    let rig = Rig::with("sglang", json!({"tool_call_parser": "qwen"}), OpenAiSettings::default()).await;
    assert_eq!(names(&rig.sends(fields.clone()).await), ["a"]);

    let template = json!({"chat_template_caps": {"supports_tools": true, "supports_tool_calls": false}});
    let rig = Rig::with("llamacpp", template, OpenAiSettings::default()).await;
    assert!(rig.post(fields).await.invalid().await.starts_with("tools: this model cannot use tools"));
}

#[tokio::test]
async fn a_router_is_asked_whether_its_model_takes_tools() {
    let fields = json!({"tools": [tool("a")]});
    let router = |takes_tools: bool| {
        let model = json!({"chat_template_caps": {"supports_tools": takes_tools}});
        Rig::with("llamacpp", json!({"role": "router", "model=qwen": model}), OpenAiSettings::default())
    };
    assert_eq!(names(&router(true).await.sends(fields.clone()).await), ["a"]);

    let rig = router(false).await;
    assert_eq!(
        rig.post(fields).await.invalid().await,
        "tools: this model cannot use tools: its upstream's chat template has no place for them"
    );
    assert!(rig.seen().is_empty());
    assert_eq!(rig.post(json!({})).await.status, 200);
}

#[tokio::test]
async fn the_upstream_gets_its_own_key_and_a_salt_for_each_workspace() {
    let settings = OpenAiSettings { key: Some("engine-key".into()), ..OpenAiSettings::default() };
    let (keyed, open) = (Rig::with("vllm", json!({}), settings).await, Rig::new("vllm").await);
    for (rig, key) in [(&keyed, "first-key"), (&keyed, "second-key"), (&open, "first-key")] {
        let http = rig.http.with("x-api-key", key).with("authorization", &format!("Bearer {key}"));
        http.post(&ask(MODEL, json!({}))).await.ok().await;
    }
    let seen: Vec<_> = keyed.seen().into_iter().chain(open.seen()).collect();
    let bearers: Vec<_> =
        seen.iter().map(|it| it.headers.get("authorization").map(|it| it.as_bytes())).collect();
    assert_eq!(bearers, [Some(&b"Bearer engine-key"[..]), Some(b"Bearer engine-key"), None]);
    assert!(
        seen.iter().all(|it| !it.headers.contains_key("x-api-key") && !it.body.to_string().contains("-key"))
    );
    assert_ne!(seen[0].body["cache_salt"], seen[1].body["cache_salt"]);
    assert_eq!(seen[0].body["cache_salt"], seen[2].body["cache_salt"]);
}

#[tokio::test]
async fn tokens_are_counted_by_the_engine_where_it_can() {
    for (owner, path, key) in [
        ("vllm", "/tokenize", "count"),
        ("sglang", "/v1/tokenize", "count"),
        ("llamacpp", "/v1/chat/completions/input_tokens", "input_tokens"),
    ] {
        let rig = Rig::new(owner).await;
        let count =
            rig.answers(Json(json!({key: 4242}))).http.count(ask(MODEL, json!({"tools": [tool("a")]})));
        assert_eq!(count.await.ok().await["input_tokens"], 4242);
        let seen = rig.seen().remove(0);
        assert_eq!((seen.path.as_str(), names(&seen.body)), (path, vec!["a"]));
    }
    let long = ask(MODEL, json!({"system": "word".repeat(1000)}));
    for owner in ["vllm", "library"] {
        let count =
            Rig::new(owner).await.answers(StatusCode::NOT_FOUND).http.count(long.clone()).await.ok().await;
        assert!((1000..1050).contains(&count["input_tokens"].as_u64().unwrap()), "{count}");
    }
}
