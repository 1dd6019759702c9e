//! The script backend: what it plays, and that it refuses what the API would.

use std::time::Duration;

use antiphon_protocol::{Accumulator, ApiError, Block, ModelTable, StopReason};
use antiphon_server::{Reply, Script, ScriptServer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::http::{Http, ask, logged, outline, skip, split};

const SONNET: &str = "claude-sonnet-5";

async fn serve(script: Script) -> (ScriptServer, Http) {
    let server = script.serve().await.unwrap();
    let http = Http::new(server.url());
    (server, http)
}

async fn answer(http: &Http, fields: Value) -> Value {
    http.post(&ask(SONNET, fields)).await.ok().await
}

#[tokio::test]
async fn thinking_text_and_parallel_calls_can_be_sent_back() {
    let calls = Reply::new().thinks("Two cities.").says("Looking… ").says("🙂");
    let calls = calls.calls("weather", json!({"city": "北京"})).calls("clock", json!({}));
    let (server, http) = serve(Script::new().then(calls).says("Rain.")).await;
    let first = answer(&http, json!({"thinking": {"type": "adaptive", "display": "summarized"}})).await;
    let [thinking, text, weather, clock] = &first["content"].as_array().unwrap()[..] else {
        panic!("{first}")
    };
    assert_eq!(
        [&thinking["thinking"], &text["text"], &first["stop_reason"]],
        ["Two cities.", "Looking… 🙂", "tool_use"]
    );
    assert_eq!([&weather["input"], &clock["input"]], [&json!({"city": "北京"}), &json!({})]);

    let result = |call: &Value| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "ok"});
    let history = |reply: &Value, results: Value| {
        let turns = [("user", json!("Hi")), ("assistant", reply.clone()), ("user", results)];
        json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))})
    };
    let unanswered = http.post(&ask(SONNET, history(&first["content"], json!([result(weather)])))).await;
    assert!(unanswered.invalid().await.contains(clock["id"].as_str().unwrap()));
    let mut altered = first["content"].clone();
    altered[0]["signature"] = format!("{}AAAA", thinking["signature"].as_str().unwrap()).into();
    let results = json!([result(weather), result(clock)]);
    let forged = http.post(&ask(SONNET, history(&altered, results.clone()))).await;
    assert!(forged.invalid().await.contains("Invalid `signature`"));

    assert_eq!(answer(&http, history(&first["content"], results)).await["content"][0]["text"], "Rain.");
    let lengths: Vec<_> = server.requests().iter().map(|request| request.messages.len()).collect();
    assert_eq!((lengths, server.remaining()), (vec![1, 3, 3, 3], 0));
}

#[tokio::test]
async fn the_named_models_rules_apply() {
    let table = "[[model]]\nid = 'claude-small'\nlike = 'claude-sonnet-5'\ncontext_window = 10";
    let script = Script::new().then(Reply::new().says("Yes").times(9));
    let (_server, http) = serve(script.models(ModelTable::builtin().extended(table).unwrap())).await;
    let sampled = |model| ask(model, json!({"temperature": 0.5, "system": "word ".repeat(20)}));
    assert!(http.post(&sampled(SONNET)).await.invalid().await.contains("`temperature` is deprecated"));
    assert_eq!(
        http.post(&sampled("claude-haiku-4-5")).await.ok().await["model"],
        "claude-haiku-4-5-20251001"
    );
    assert_eq!(http.post(&sampled("claude-not-made-yet")).await.ok().await["model"], "script");
    http.post(&sampled("gpt-4")).await.refused(404, "not_found_error").await;
    let long = ask("claude-small", json!({"system": "word ".repeat(20)}));
    assert!(http.post(&long).await.invalid().await.ends_with("> 10 maximum"));
}

#[tokio::test]
async fn any_stop_reason_can_be_scripted() {
    let reasons =
        ["end_turn", "max_tokens", "pause_turn", "refusal", "schema_enforcement_failed", "new_reason"];
    let replies = reasons.map(|reason| Reply::new().stops(StopReason::from(reason)));
    let (_server, http) = serve(replies.into_iter().fold(Script::new(), Script::then)).await;
    for reason in reasons {
        let message = answer(&http, json!({})).await;
        assert_eq!((&message["stop_reason"], &message["content"]), (&json!(reason), &json!([])));
    }
}

#[tokio::test]
async fn the_request_can_end_a_reply_early() {
    let reply = Reply::new().says("one two three").calls("clock", json!({"zone": "Europe/Paris"}));
    let (_server, http) = serve(Script::new().then(reply.times(3))).await;
    let ending = |message: &Value| {
        json!([
            message["content"][0]["text"],
            message["stop_reason"],
            message["stop_sequence"],
            message["usage"]["output_tokens"]
        ])
    };
    let stopped = answer(&http, json!({"stop_sequences": ["three", "two"]})).await;
    assert_eq!(ending(&stopped), json!(["one ", "stop_sequence", "two", 1]));
    assert_eq!(
        ending(&answer(&http, json!({"max_tokens": 2})).await),
        json!(["one two ", "max_tokens", null, 2])
    );
    let inside_the_call = answer(&http, json!({"max_tokens": 8})).await;
    assert_eq!(ending(&inside_the_call), json!(["one two three", "max_tokens", null, 8]));
}

#[tokio::test]
async fn zero_max_tokens_warms_the_cache_and_takes_no_answer() {
    let (_server, http) = serve(Script::new().says("Yes")).await;
    let system =
        json!([{"type": "text", "text": "word ".repeat(2000), "cache_control": {"type": "ephemeral"}}]);
    let warm = answer(&http, json!({"system": system, "max_tokens": 0})).await;
    assert_eq!(
        json!([warm["content"], warm["stop_reason"], warm["usage"]["output_tokens"]]),
        json!([[], "max_tokens", 0])
    );
    let [uncached, written, _] = split(&warm["usage"]);
    assert!(written > 2000);
    assert_eq!(split(&answer(&http, json!({"system": system})).await["usage"]), [uncached, 0, written]);
}

#[tokio::test]
async fn only_a_cached_prefix_is_logged_as_reused() {
    let (_server, http) = serve(Script::new().says("One").says("Two")).await;
    let system =
        json!([{"type": "text", "text": "word ".repeat(2000), "cache_control": {"type": "ephemeral"}}]);
    for is_cached in [false, true] {
        let response = http.post(&ask(SONNET, json!({"system": system}))).await;
        let id = response.id();
        let [_, _, read] = split(&response.ok().await["usage"]);
        assert_eq!(read > 0, is_cached);
        assert!(logged(&id).contains(&format!("cached={read} reused={read} ")), "{}", logged(&id));
    }
}

/// A 429, a 529, two streams that break in their second block, success, and then nothing.
async fn expect_the_faults(http: &Http) {
    let streamed = ask(SONNET, json!({"stream": true}));
    let limited = http.post(&streamed).await;
    assert_eq!([limited.header("retry-after"), limited.header("retry-after-ms")], [Some("2"), Some("1500")]);
    limited.refused(429, "rate_limit_error").await;
    http.post(&streamed).await.refused(529, "overloaded_error").await;
    let blocks =
        "content_block_start content_block_delta content_block_stop content_block_start content_block_delta";
    for end in ["error", "cut"] {
        assert_eq!(
            outline(&http.post(&streamed).await.events().await),
            format!("message_start {blocks} {end}")
        );
    }
    assert_eq!(answer(http, json!({})).await["content"][0]["text"], "Done");
    let unscripted = http.post(&streamed).await;
    assert_eq!(unscripted.header("x-should-retry"), Some("false"));
    assert!(unscripted.refused(500, "api_error").await.starts_with("Unscripted request"));
}

#[tokio::test]
async fn faults_play_in_order_and_an_unscripted_request_fails_for_good() {
    let half = Reply::new().says("Looking").calls("clock", json!({}));
    let script = Script::new().rate_limited(Duration::from_millis(1500)).overloaded();
    let script = script.then(half.clone().fails(ApiError::overloaded("Busy"))).then(half.cut()).says("Done");
    let (_server, http) = serve(script).await;
    expect_the_faults(&http).await;
}

#[tokio::test]
async fn a_script_can_be_written_and_read_over_http() {
    let (_server, http) = serve(Script::new().says("Forgotten")).await;
    http.post(&json!({})).await.invalid().await;
    http.send("DELETE", "/script", "").await.ok().await;
    let half = json!([{"type": "text", "text": "Looking"}, {"type": "tool_use", "name": "clock"}]);
    let script = json!([
        {"status": 429, "retry_after": 1.5},
        {"status": 529},
        {"content": half, "error": {"type": "overloaded_error", "message": "Busy"}},
        {"content": half, "cut": true},
        "Done",
    ]);
    let added = http.send("POST", "/script", format!("\u{feff}{script}\r\n")).await.ok().await;
    assert_eq!(added, json!({"remaining": 5}));
    expect_the_faults(&http.with("x-api-key", "secret").with("authorization", "Bearer secret")).await;

    let state = http.get("/script").await.ok().await;
    let requests = state["requests"].as_array().unwrap();
    assert_eq!((requests.len(), &state["remaining"]), (6, &json!(0)));
    assert_eq!(
        [&requests[4]["path"], &requests[4]["body"]],
        [&json!("/v1/messages"), &ask(SONNET, json!({}))]
    );
    assert_eq!(requests[4]["headers"]["anthropic-version"], "2023-06-01");
    assert!(!state.to_string().contains("secret"));
}

#[tokio::test]
async fn a_plain_request_meets_stream_faults_as_a_status_or_a_broken_body() {
    let half = Reply::new().says("Half");
    let script = Script::new().then(half.clone().fails(ApiError::overloaded("Busy"))).then(half.cut());
    let (_server, http) = serve(script).await;
    let body = ask(SONNET, json!({}));
    assert_eq!(http.post(&body).await.refused(529, "overloaded_error").await, "Busy");
    let cut = http.post(&body).await;
    assert!(cut.status == 200 && cut.try_json().await.is_err());
}

#[tokio::test]
async fn a_slow_reply_pings_between_its_tokens() {
    let (_server, http) =
        serve(Script::new().then(Reply::new().says("Hi").slowly(Duration::from_secs(600)))).await;
    let mut response = http.post(&ask(SONNET, json!({"stream": true}))).await;
    let mut events = Vec::from_iter(response.event().await);
    for seconds in [3, 600] {
        skip(seconds).await;
        events.extend(response.event().await);
    }
    assert_eq!(outline(&events), "message_start ping content_block_start");
}

#[test]
fn a_faulty_script_names_the_reply_and_the_cause() {
    let faults = [
        (r#"{"content": "Hi"}"#, "a script is a JSON array of replies: "),
        (r#"["Hi", {"text": "Hi"}]"#, "reply 1: text: unknown field"),
        (r#"[{"content": [{"type": "image"}]}]"#, "reply 0: content: [0].type: unknown variant `image`"),
        (r#"[{"status": "429"}]"#, "reply 0: status: invalid type"),
        (r#"[{"status": 200}]"#, "reply 0: status: "),
        (r#"[{"status": 429, "retry_after": -1}]"#, "reply 0: retry_after: "),
        (r#"[{"cut": true, "stop_reason": "refusal"}]"#, "reply 0: a reply ends in only one"),
        (r#"[{"stop_sequence": "x"}]"#, "reply 0: stop_sequence needs"),
        ("[7]", "reply 0: expected a string or an object"),
    ];
    for (json, start) in faults {
        let message = Script::from_json(json).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

/// Without the ids, which are fresh in every reply.
fn essence(mut message: Value) -> Value {
    message["id"].take();
    message["content"].as_array_mut().unwrap().iter_mut().for_each(|block| _ = block["id"].take());
    message
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_stream_folds_to_the_plain_reply(
        parts in vec((0..3, "[ab \n\r\"é猫🦀]{0,12}"), 0..5),
        max_tokens in 1..40_u64,
    ) {
        let reply = parts.into_iter().fold(Reply::new(), |reply, (kind, text)| match kind {
            0 => reply.says(text),
            1 => reply.thinks(text),
            _ => reply.calls("note", json!({"text": text})),
        });
        let request = |stream| ask(SONNET, json!({"max_tokens": max_tokens, "stop_sequences": ["ab"], "stream": stream}));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (plain, events) = runtime.block_on(async {
            let (_server, http) = serve(Script::new().then(reply.times(2))).await;
            (http.post(&request(false)).await.ok().await, http.post(&request(true)).await.events().await)
        });
        let mut folded = Accumulator::new();
        for event in events {
            folded.push(&serde_json::from_value(event).unwrap()).unwrap();
        }
        let folded = folded.finish().unwrap();
        prop_assert!(folded.usage.output_tokens <= max_tokens);
        prop_assert!(folded.content.iter().filter_map(Block::as_text).all(|text| !text.contains("ab")));
        prop_assert_eq!(essence(json!(folded)), essence(plain));
    }
}
