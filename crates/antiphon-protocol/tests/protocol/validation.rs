use antiphon_protocol::{
    ApiError, ApiVersion, Body, Context, Endpoint, ModelTable, Rules, Thinking, Validated, signature,
};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{assistant, body, call, marked, result, seeded, system, text, thinking, tool, user, with};

/// The header of a PNG of one pixel, and of one that is 9,000 wide.
pub const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ";
const WIDE_PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAIygAAAABCAYAAAAfFcSJ";

fn betas(list: &str) -> Context {
    Context { betas: [list].into_iter().collect(), ..Context::default() }
}

fn hosted_in(context: &Context, body: &Value) -> Result<Validated, ApiError> {
    let body = Body::parse(body.to_string().as_bytes())?;
    let rules = Rules::hosted(ModelTable::builtin(), body.model());
    body.validate(context, rules)
}

fn hosted(fields: Value) -> Result<Validated, ApiError> {
    hosted_in(&Context::default(), &body(fields))
}

fn local(context: &Context, fields: Value) -> Result<Validated, ApiError> {
    Body::parse(body(fields).to_string().as_bytes())?.validate(context, Rules::Local)
}

#[track_caller]
fn refused(outcome: Result<Validated, ApiError>, opening: &str) {
    let error = outcome.expect_err(opening);
    assert!(error.status() == 400 && error.message.starts_with(opening), "wanted {opening:?}, got {error}");
}

/// Refused for every model, ours included.
#[track_caller]
fn always(fields: Value, opening: &str) {
    refused(hosted(fields.clone()), opening);
    refused(local(&Context::default(), fields), opening);
}

/// Refused by the hosted API, and fine on a local model.
#[track_caller]
fn only_hosted(fields: Value, opening: &str) {
    refused(hosted(fields.clone()), opening);
    local(&Context::default(), fields).unwrap();
}

fn turns(turns: impl Into<Value>) -> Value {
    json!({"messages": turns.into()})
}

fn on(model: &str, fields: Value) -> Value {
    with(fields, "model", model)
}

pub fn image(media_type: &str, data: &str) -> Value {
    json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}})
}

fn closed(properties: Value) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn strict(schema: Value) -> Value {
    json!({"tools": [{"name": "a", "strict": true, "input_schema": schema}]})
}

#[test]
fn a_body_is_a_json_object_of_bounded_depth_and_size() {
    let parse = |text: &str| Body::parse(text.as_bytes()).unwrap_err();
    assert_eq!(parse("[]").message, "The request body must be a JSON object, got list.");
    assert_eq!(parse("{}").message, "model: Field required");
    assert!(parse("{").message.starts_with("The request body is not valid JSON: "));
    assert!(parse(&"[".repeat(10_000)).message.contains("recursion limit"));
    assert_eq!(parse(&"[0,".repeat(3_000_000)).error_code(), Some("request_json_values_limit_exceeded"));
    assert_eq!(Body::parse(br#"{"model": "a", "model": "b"}"#).unwrap().model(), "b");
}

#[test]
fn faults_of_shape_name_their_path() {
    always(json!({"max_tokens": 16.0}), "max_tokens: Input should be a valid integer");
    always(json!({"max_tokens": -1}), "max_tokens: Input should be greater than or equal to 0");
    always(json!({"system": null}), "system: Input should be a valid array");
    always(json!({"stop_sequence": []}), "stop_sequence: Extra inputs are not permitted");
    always(json!({"a\nb": 1}), r"a\nb: Extra inputs");
    always(json!({"context_management": {}}), "context_management: Extra inputs");
    always(json!({"thinking": {"type": "on"}}), "thinking: Input tag 'on' found using 'type' does not match");
    always(json!({"tools": [{"type": "function"}]}), "tools.0: Input tag 'function'");
    always(
        json!({"tools": [tool("a b")]}),
        "tools.0.custom.name: String should match pattern '^[a-zA-Z0-9_-]{1,128}$'",
    );
    always(
        json!({"system": [marked(text("a"), "2h")]}),
        "system.0.text.cache_control.ephemeral.ttl: Input should be '5m' or '1h'",
    );
    always(turns([json!({"role": "tool", "content": "a"})]), r#"messages.0.role: Unexpected role "tool""#);
    always(turns([user([json!({"type": "text"})])]), "messages.0.content.0.text.text: Field required");
    always(
        turns([assistant([call("f.x:0")])]),
        "messages.0.content.0.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'",
    );
    always(
        turns([assistant([with(call("a"), "input", "")])]),
        "messages.0.content.0.tool_use.input: Input should be an object",
    );
    always(
        turns([assistant([marked(thinking("s"), "5m")])]),
        "messages.0.content.0.thinking.cache_control: Extra inputs",
    );
}

#[test]
fn the_new_version_and_count_tokens_take_less() {
    let new = Context { version: ApiVersion::V2026_10_21, ..betas("later-2031-01-01") };
    let document =
        json!({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "a"}});
    for (fields, opening) in [
        (json!({"temperature": 1}), "temperature: Extra inputs are not permitted"),
        (
            turns([assistant([document]), user("a")]),
            "messages.0.content.0: 'document' blocks are not permitted",
        ),
        (turns([user([with(text("a"), "citations", [json!({})])])]), "messages.0.content.0: `citations`"),
    ] {
        hosted(fields.clone()).unwrap();
        refused(local(&new, fields), opening);
    }
    let count = Context { endpoint: Endpoint::CountTokens, ..Context::default() };
    refused(local(&count, json!({})), "max_tokens: Extra inputs are not permitted");
    hosted_in(&count, &json!({"model": "claude-opus-5", "messages": [user("a"), assistant("b")]})).unwrap();
}

#[test]
fn settings_are_held_to_their_ranges_and_to_each_other() {
    let enabled = |budget: u32| json!({"thinking": {"type": "enabled", "budget_tokens": budget}});
    always(json!({"temperature": 1.5}), "temperature: range: 0..1");
    always(json!({"max_tokens": 0, "stream": true}), "max_tokens: 0 cannot be used with stream");
    always(
        json!({"stop_sequences": ["\n"]}),
        "stop_sequences: each stop sequence must contain non-whitespace",
    );
    always(json!({"stop_sequences": ["a".repeat(2501)]}), "stop_sequences: total length: 0..2,500");
    always(
        json!({"metadata": {"user_id": "a@example.com"}}),
        "metadata.user_id: user_id appears to contain an email",
    );
    always(enabled(1023), "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024");
    always(enabled(2000), "`max_tokens` must be greater than `thinking.budget_tokens`");
    local(&betas("interleaved-thinking-2025-05-14"), enabled(2000)).unwrap();
    only_hosted(with(enabled(1024), "temperature", 0.5), "`temperature` may only be set to 1");
    let forced = with(with(enabled(1024), "tools", [tool("a")]), "tool_choice", json!({"type": "any"}));
    only_hosted(forced, "Thinking may not be enabled when tool_choice forces tool use.");
}

#[test]
fn each_claude_model_has_its_own_rules() {
    let effort = |level: &str| json!({"output_config": {"effort": level}});
    let mode = |kind: &str| json!({"type": kind});
    for (model, fields, opening) in [
        (
            "claude-haiku-4-5",
            json!({"max_tokens": 64_001}),
            "max_tokens: 64001 > 64000, which is the maximum",
        ),
        ("claude-haiku-4-5", json!({"temperature": 1, "top_p": 1}), "`temperature` and `top_p` cannot both"),
        ("claude-haiku-4-5", effort("low"), "This model does not support the effort parameter."),
        ("claude-haiku-4-5", json!({"thinking": mode("adaptive")}), "adaptive thinking is not supported"),
        (
            "claude-opus-4-6",
            effort("xhigh"),
            "This model does not support effort level 'xhigh'. Supported levels: high, low",
        ),
        (
            "claude-opus-4-6",
            turns([user("a"), assistant("b")]),
            "This model does not support assistant message prefill.",
        ),
        ("claude-opus-4-7", json!({"temperature": 0}), "`temperature` is deprecated for this model."),
        ("claude-opus-4-7", turns([user("a"), system("b")]), "role 'system' is not supported on this model"),
        (
            "claude-opus-5",
            with(effort("max"), "thinking", mode("disabled")),
            "output_config.effort 'max' is not",
        ),
        (
            "claude-fable-5",
            json!({"thinking": mode("disabled")}),
            r#""thinking.type.disabled" is not supported"#,
        ),
        (
            "claude-opus-5-5",
            json!({"tools": [tool("a")], "tool_choice": mode("any")}),
            "tool_choice: type \"tool\"",
        ),
        (
            "claude-opus-5-6",
            strict(with(closed(json!({})), "nullable", true)),
            "tools.0.custom: Invalid schema: keyword",
        ),
    ] {
        hosted(on("claude-unheard-of", fields.clone())).unwrap();
        only_hosted(on(model, fields), opening);
    }
}

#[test]
fn turns_have_content_that_fits_their_role() {
    always(turns(json!([])), "messages: at least one message is required");
    always(turns([user("")]), "messages.0: user messages must have non-empty content");
    always(turns([user([text("")])]), "messages: text content blocks must be non-empty");
    always(json!({"system": " "}), "system: text content blocks must contain non-whitespace text");
    always(
        turns([user([thinking("s")])]),
        "messages.0.content.0: thinking blocks may only be in `assistant`",
    );
    always(
        turns([assistant([image("image/png", PNG)])]),
        "messages.0.content.0: 'image' blocks are not permitted",
    );
    always(
        on("claude-haiku-4-5", turns([user("a"), assistant("b ")])),
        "messages: final assistant content cannot end",
    );
    always(turns([system("a")]), "messages.0: use the top-level 'system' parameter");
    only_hosted(
        turns([user("a"), assistant("b"), system("c")]),
        "messages.2: role 'system' must follow a 'user'",
    );
    only_hosted(
        turns([user("a"), system("b"), user("c")]),
        "messages.1: role 'system' must precede an 'assistant'",
    );
}

#[test]
fn every_call_has_one_result_first_thing_in_the_next_turn() {
    let answered = |blocks: &[Value]| turns([user("a"), assistant([call("a"), call("b")]), user(blocks)]);
    let unanswered =
        "messages.1: `tool_use` ids were found without `tool_result` blocks immediately after: b.";
    always(answered(&[result("a")]), unanswered);
    always(answered(&[result("a"), text("c"), result("b")]), unanswered);
    always(turns([user("a"), assistant([call("b")])]), unanswered);
    always(
        answered(&[result("c")]),
        "messages.2.content.0: unexpected `tool_use_id` found in `tool_result` blocks: c.",
    );
    always(
        answered(&[result("a"), result("a")]),
        "messages.2.content.1: each tool_use must have a single result.",
    );
    always(turns([user("a"), user([result("a")])]), "messages.0.content.1: unexpected `tool_use_id`");
    always(turns([assistant([call("a"), call("a")])]), "messages.0.content.1: `tool_use` ids must be unique");
    let failed = with(with(result("a"), "is_error", true), "content", "");
    always(answered(&[failed]), "messages.2.content.0.tool_result: content cannot be empty");

    let running = with(result("a"), "status", "running");
    let later = turns([assistant([call("a")]), user([running]), assistant("b"), user([result("a")])]);
    always(later.clone(), "messages.1.content.0.tool_result: status 'running' requires the `wait` tool");
    hosted(with(later, "tools", json!([{"type": "wait_20261101", "name": "wait"}]))).unwrap();
}

#[test]
fn thinking_is_replayed_with_a_whole_signature() {
    let replay = |blocks: &[Value]| turns([user("a"), assistant(blocks), user("b")]);
    let invalid = "messages.1.content.0: Invalid `signature` in `thinking` block";
    always(replay(&[thinking(&signature::sign("Hm")[..16]), text("a")]), invalid);
    only_hosted(replay(&[thinking(""), text("a")]), invalid);
    only_hosted(
        replay(&[thinking("s")]),
        "messages.1: The final block in an assistant message cannot be `thinking`.",
    );
    only_hosted(
        replay(&[thinking("s"), thinking("s"), text("a")]),
        "messages.1.content.1: `thinking` or `redacted",
    );
    hosted(replay(&[thinking(&signature::sign("Hm")), text("a")])).unwrap();
}

#[test]
fn tools_have_unique_names_and_valid_object_schemas() {
    let schema = |schema: Value| json!({"tools": [{"name": "a", "input_schema": schema}]});
    always(json!({"tools": [tool("a"), tool("a")]}), "tools: Tool names must be unique.");
    always(
        json!({"tools": [with(tool("a"), "defer_loading", true)]}),
        "At least one tool must have defer_loading=false.",
    );
    always(json!({"tools": [tool("a")], "tool_choice": {"type": "tool", "name": "b"}}), "Tool 'b' not found");
    always(schema(json!({"type": "array"})), "tools.0.custom.input_schema.type: Input should be 'object'");
    always(
        schema(closed(json!({"a": {"type": "text"}}))),
        "tools.0.custom.input_schema: JSON schema is invalid.",
    );
    only_hosted(schema(closed(json!({"a b": {}}))), "tools.0.custom.input_schema.properties: Property keys");
    only_hosted(
        schema(json!({"type": "object", "anyOf": [{}]})),
        "tools.0.custom.input_schema: input_schema does not",
    );
    let examples = json!({"name": "a", "input_schema": closed(json!({})), "input_examples": [{}, {"b": 1}]});
    always(json!({"tools": [examples]}), "tools.0.custom.input_examples.1: Example does not match");
}

#[test]
fn strict_schemas_keep_to_the_hosted_subset() {
    let of = |property: Value| strict(closed(json!({"a": property})));
    let many = |count: usize, property: Value| {
        strict(closed((0..count).map(|number| (format!("p{number}"), property.clone())).collect()))
    };
    only_hosted(of(json!({"type": "object"})), "tools.0.custom: For 'object' type, 'additionalProperties'");
    only_hosted(
        of(json!({"type": "number", "minimum": 0})),
        "tools.0.custom: For 'number' type, property 'minimum'",
    );
    only_hosted(of(json!({"type": "array", "minItems": 2})), "tools.0.custom: For 'array' type, 'minItems'");
    only_hosted(of(json!({"pattern": "a(?=b)"})), "tools.0.custom: For 'string' type, look-around");
    only_hosted(of(json!({"$ref": "#"})), "tools.0.custom: Invalid schema: Circular reference");
    only_hosted(of(json!({"$ref": "other.json"})), "tools.0.custom: Invalid schema: $ref 'other.json'");
    only_hosted(many(25, json!({})), "Schemas contains too many optional parameters (25)");
    only_hosted(
        many(17, json!({"type": ["string", "null"]})),
        "Schemas contains too many parameters with union types",
    );
    hosted(strict(closed(
        json!({"minimum": {"type": "string", "minLength": 1, "default": {"maxItems": 1}}}),
    )))
    .unwrap();
}

#[test]
fn references_that_multiply_or_chain_are_judged_at_once() {
    let nested = |depth: usize| {
        let step = |to: usize| json!({"$ref": format!("#/$defs/d{to}")});
        let mut definitions: Value =
            (0..depth).map(|n| (format!("d{n}"), json!({"allOf": [step(n + 1), step(n + 1)]}))).collect();
        definitions[format!("d{depth}")] = json!({});
        let mut fields = strict(with(closed(json!({"a": step(0)})), "$defs", definitions));
        fields["tools"][0]["input_examples"] = json!([{"a": 1}]);
        fields
    };
    hosted(nested(100)).unwrap();
    only_hosted(nested(1000), "tools.0.custom: Schema is too complex");
}

#[test]
fn the_deepest_json_that_parses_fits_a_threads_stack() {
    let deep = |key: &str| (0..120).fold(json!({}), |inner, _| json!({key: inner}));
    let mut fields = strict(closed(json!({"a": deep("not")})));
    fields["tools"][0]["input_examples"] = json!([{"a": 1}]);
    fields["messages"] = json!([assistant([with(call("a"), "input", deep("a"))]), user([result("a")])]);
    hosted(fields).unwrap();
}

#[test]
fn a_compaction_summary_comes_once_and_first() {
    let summary = json!({"type": "compaction", "content": "So far", "signature": "s"});
    let code = |messages: Value| {
        let error = hosted_in(&betas("compact-2026-09-04"), &body(turns(messages))).err();
        error.map(|error| error.error_code().unwrap().to_owned())
    };
    let first = assistant([summary]);
    assert_eq!(code(json!([first, user("a")])), None);
    assert_eq!(code(json!([user("a"), first])).unwrap(), "compaction_block_misplaced");
    assert_eq!(code(json!([first, user("a"), first])).unwrap(), "compaction_block_ambiguous");
}

#[test]
fn markers_are_few_and_in_order() {
    let short = marked(text("a"), "5m");
    let automatic = json!({"type": "ephemeral"});
    always(
        json!({"system": vec![&short; 4], "cache_control": automatic}),
        "A maximum of 4 blocks with cache_control",
    );
    always(json!({"system": [&short, &marked(text("a"), "1h")]}), "system.1.cache_control.ttl: a ttl='1h'");
    always(
        with(turns([user([marked(text("a"), "1h")])]), "cache_control", automatic.clone()),
        "messages.0.content.0.cache_control.ttl",
    );
    always(
        turns([user([marked(text(""), "5m")])]),
        "messages: cache_control cannot be set for empty text blocks",
    );
    hosted(with(turns([user(vec![short; 4])]), "cache_control", automatic)).unwrap();
}

#[test]
fn media_is_what_it_says_it_is() {
    let sent = |block: Value| turns([user([block])]);
    let at = "messages.0.content.0.image.source";
    always(
        sent(image("image/jpeg", PNG)),
        &format!("{at}.base64: The image was specified using the image/jpeg"),
    );
    always(sent(image("image/png", "!")), &format!("{at}.base64: invalid base64"));
    always(
        sent(json!({"type": "image", "source": {"type": "url", "url": "http://a"}})),
        &format!("{at}.url: Only HTTPS"),
    );
    always(
        sent(with(image("application/pdf", PNG), "type", "document")),
        "messages.0.content.0.document.source.base64: The PDF",
    );
    let wide = hosted(sent(image("image/png", WIDE_PNG))).unwrap_err();
    assert_eq!(wide.error_code(), Some("image_dimensions_too_large"));
    only_hosted(
        on("claude-haiku-4-5", turns([user(vec![image("image/png", PNG); 101])])),
        "messages: too many images",
    );
}

#[test]
fn what_only_looks_wrong_is_accepted() {
    for fields in [
        turns([
            assistant([text(" "), call("a")]),
            user([result("a")]),
            assistant([call("a")]),
            user([result("a")]),
        ]),
        turns([assistant("a"), user("b"), user("c"), assistant(""), user("d"), assistant(json!([]))]),
        turns([assistant([call("a"), call("b")]), user([result("b")]), user([result("a"), text("c")])]),
        turns([user([with(with(text("a"), "citations", ()), "cache_control", ())])]),
        json!({"system": "", "stop_sequences": [], "output_config": {}, "metadata": {"user_id": null}, "max_tokens": 0}),
        json!({"model": "claude-opus-5", "temperature": 1, "top_k": -1}),
        json!({"tools": [{"name": "a", "input_schema": {"type": "object", "properties": null, "required": null}}]}),
        json!({"output_config": {"format": {"type": "json_schema", "schema": {"type": "string"}}}}),
    ] {
        hosted(fields).unwrap();
    }
}

#[test]
fn old_spellings_are_made_current() {
    let old = json!({"thinking": {"type": "auto"}, "output_format": {"type": "json_schema", "schema": {}}});
    always(old.clone(), "output_format: This field is deprecated.");
    let request = local(&betas("structured-outputs-2025-11-13"), old).unwrap().request;
    assert_eq!((request.output_schema(), &request.thinking), (Some(&json!({})), &Some(Thinking::adaptive())));
}

#[test]
fn a_local_model_takes_what_claude_code_sends_and_reports_what_it_ignores() {
    let context = betas(
        "claude-code-20250219, context-management-2025-06-27,thinking-display-updates-2026-08-18,\
         mid-conversation-output-config-2026-07-01",
    );
    let schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object",
        "properties": {"-A": {"type": "string", "maxLength": 524_288, "pattern": r"^[\s\S]{0,300}$", "format": "uri"}},
    });
    let loads = with(result("a"), "content", json!([{"type": "tool_reference", "tool_name": "b"}]));
    let fields = json!({
        "max_tokens": 128_000, "stream": true,
        "system": [text("x-anthropic-billing-header: v=1;"), marked(text("Be brief."), "5m")],
        "tools": [with(tool("a"), "input_schema", schema), with(tool("b"), "defer_loading", true)],
        "thinking": {"type": "adaptive", "display": "updates"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "safeguards": [{"type": "dangerous_tool_use"}],
        "messages": [
            user("a"), with(system("b"), "output_config", json!({"effort": "medium"})),
            assistant([json!({"type": "thinking", "thinking": "Unsigned"}), call("a")]), user([loads]), system("c"),
        ],
    });
    assert_eq!(local(&context, fields).unwrap().ignored, ["safeguards"]);
    refused(
        local(&betas("context-management-2025-06-27"), json!({"safeguards": []})),
        "safeguards: Extra inputs",
    );
}

#[test]
fn a_messages_own_effort_replaces_the_requests() {
    use antiphon_protocol::open_weight::{template_effort, thinking_budget};

    let fields = json!({
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"},
        "messages": [user("a"), with(system("b"), "output_config", json!({"effort": "low"}))],
    });
    let request: antiphon_protocol::Request = serde_json::from_value(body(fields)).unwrap();
    assert_eq!((template_effort(&request), thinking_budget(&request)), (Some("low"), 1024));
}

#[test]
fn hints_that_a_local_model_cannot_use_are_reported() {
    let context = betas("fast-mode-2026-02-01");
    assert_eq!(local(&context, json!({"speed": "fast"})).unwrap().ignored, ["speed"]);
}

#[test]
fn a_local_model_refuses_threads_by_the_code_that_runners_look_for() {
    let context = betas("message-threads-2026-08-12");
    let next = json!({"thread": {"type": "continue", "previous_message_id": "m"}, "messages": [user([result("a")])]});
    hosted_in(&context, &body(next.clone())).unwrap();
    assert_eq!(local(&context, next).unwrap_err().error_code(), Some("thread_unsupported_request"));
}

fn places(value: &Value, pointer: String, found: &mut Vec<String>) {
    let items =
        value.as_array().into_iter().flatten().enumerate().map(|(index, item)| (index.to_string(), item));
    let fields = value.as_object().into_iter().flatten().map(|(key, field)| (key.clone(), field));
    items.chain(fields).for_each(|(step, inner)| places(inner, format!("{pointer}/{step}"), found));
    found.push(pointer);
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 2000, ..seeded() })]

    /// The grammar must be at least as strict as the types, or a caller would see serde's words.
    #[test]
    fn a_wrong_value_anywhere_gets_a_verdict_in_the_apis_words(
        at: proptest::sample::Index,
        wrong in proptest::sample::select(vec![json!(null), json!(-1), json!(1e30), json!(""), json!([[]]), json!({}), json!(true)]),
        beta in proptest::sample::select(vec!["", "later-2031-01-01"]),
    ) {
        let mut request = body(json!({
            "system": [marked(text("a"), "1h")], "tool_choice": {"type": "tool", "name": "a"}, "top_k": 1,
            "tools": [strict(closed(json!({"a": {"$ref": "#/required"}})))["tools"][0], {"type": "bash_20250124", "name": "b"}],
            "thinking": {"type": "adaptive", "display": "omitted"}, "metadata": {"user_id": "u"},
            "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
            "messages": [assistant([thinking("s"), call("a")]), user([with(result("a"), "content", [image("image/png", PNG)])])],
        }));
        let mut pointers = Vec::new();
        places(&request, String::new(), &mut pointers);
        *request.pointer_mut(&pointers[at.index(pointers.len())]).unwrap() = wrong;
        let outcome = Body::parse(request.to_string().as_bytes()).and_then(|body| body.validate(&betas(beta), Rules::Local));
        for error in [outcome.err(), hosted_in(&betas(beta), &request).err()].into_iter().flatten() {
            prop_assert!(!["invalid type", "invalid value", "missing field"].iter().any(|it| error.message.contains(it)), "{error}");
        }
    }
}
