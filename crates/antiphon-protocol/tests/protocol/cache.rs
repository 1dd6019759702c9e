use std::time::{Duration, Instant};

use antiphon_protocol::{
    CacheKeys, CachePlan, Fingerprint, Ledger, ModelTable, Position, Request, Rules, Tier, Usage,
};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::validation::{PNG, image};
use crate::{assistant, body, call, marked, result, seeded, system, text, thinking, tool, user, with};

const TOTAL: u64 = 20_000;
const TOOLS: u64 = 5000;
const SYSTEM: u64 = 6000;
const MESSAGES: u64 = 7000;

fn tokens_up_to(position: Position) -> u64 {
    match position {
        Position::Tool(_) => TOOLS,
        Position::System(_) => SYSTEM,
        Position::Message { message, block } => MESSAGES + 100 * message as u64 + block as u64,
    }
}

pub fn rules(request: &Request) -> Rules<'static> {
    if request.model == "local" { Rules::Local } else { Rules::hosted(ModelTable::builtin(), &request.model) }
}

pub fn request(fields: Value) -> Request {
    serde_json::from_value(body(fields)).unwrap()
}

pub fn fingerprint(request: &Request) -> Fingerprint {
    let keys = CacheKeys::new("", &request.model, request, rules(request));
    Fingerprint::new(&keys, &request.model, request, rules(request))
}

struct Api {
    ledger: Ledger,
    now: Instant,
    workspace: &'static str,
}

impl Api {
    fn new() -> Self {
        Self { ledger: Ledger::default(), now: Instant::now(), workspace: "a" }
    }

    fn plan(&self, request: &Request) -> CachePlan {
        let keys = CacheKeys::new(self.workspace, &request.model, request, rules(request));
        self.ledger.plan(&keys, self.now, tokens_up_to)
    }

    fn send(&mut self, request: &Request) -> Usage {
        self.ledger.settle(&self.plan(request), "msg_1", TOTAL, TOTAL)
    }

    fn read_after(&mut self, seconds: u64, request: &Request) -> u64 {
        self.now += Duration::from_secs(seconds);
        self.send(request).cache_read()
    }
}

fn read(first: &Request, second: &Request) -> u64 {
    let mut api = Api::new();
    api.send(first);
    api.send(second).cache_read()
}

/// A request with a marker at the end of each tier, and `changes` laid over it.
fn tiered(changes: Value) -> Request {
    let mut fields = json!({
        "tools": [marked(tool("a"), "5m")],
        "system": [marked(text("Be brief."), "5m")],
        "messages": [user([marked(text("Hi"), "5m")])],
        "diagnostics": {"previous_message_id": "msg_1"},
    });
    fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request(fields)
}

fn automatic(messages: Vec<Value>) -> Request {
    request(json!({"messages": messages, "cache_control": {"type": "ephemeral"}}))
}

#[test]
fn a_change_loses_its_tier_and_those_after_it_and_is_named() {
    let (first_tool, first_turn) = (marked(tool("a"), "5m"), user([marked(text("Hi"), "5m")]));
    let search = json!({"type": "web_search_20250305", "name": "web_search"});
    let cited = json!({"type": "search_result", "source": "a", "title": "a", "content": [], "citations": {"enabled": true}});
    let format = json!({"format": {"type": "json_schema", "schema": {}}});
    for (changes, kept, path, reason) in [
        (json!({"model": "claude-opus-5"}), 0, "model", "model_changed"),
        (json!({"tools": [tool("b"), first_tool]}), 0, "tools.0", "tools_changed"),
        (json!({"tools": []}), 0, "tools.0", "tools_changed"),
        (json!({"tools": [search, first_tool]}), TOOLS, "web tools", "system_changed"),
        (json!({"system": "Be long."}), TOOLS, "system.0", "system_changed"),
        (json!({"speed": "fast"}), TOOLS, "speed", "model_changed"),
        (json!({"output_config": format}), TOOLS, "output_config.format", "system_changed"),
        (json!({"messages": [first_turn, user([cited])]}), TOOLS, "citations", "system_changed"),
        (
            json!({"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}}),
            SYSTEM,
            "tool_choice",
            "unavailable",
        ),
        (json!({"messages": [first_turn, user([image("image/png", PNG)])]}), SYSTEM, "images", "unavailable"),
        (json!({"thinking": {"type": "adaptive"}}), SYSTEM, "thinking", "unavailable"),
        (json!({"output_config": {"effort": "low"}}), SYSTEM, "output_config.effort", "unavailable"),
        (json!({"messages": [assistant("Hi")]}), SYSTEM, "messages.0.content.0", "messages_changed"),
    ] {
        let (first, second, mut api) = (tiered(json!({})), tiered(changes), Api::new());
        api.send(&first);
        let plan = api.plan(&second);
        let difference = fingerprint(&second).difference(&fingerprint(&first)).unwrap();
        let tier = [(0, Tier::Tools), (TOOLS, Tier::System), (SYSTEM, Tier::Messages)]
            .map(|(at, it)| (at == kept).then_some(it));
        assert_eq!((plan.read_tokens(), &*difference.path), (kept, path));
        assert!(tier.contains(&Some(difference.tier)), "{path}");
        let miss = plan.diagnostics.unwrap().cache_miss_reason.unwrap();
        let missed = (reason != "unavailable").then_some(MESSAGES - kept);
        assert_eq!((miss.kind.as_str(), miss.cache_missed_input_tokens), (reason, missed), "{path}");
    }
}

#[test]
fn other_changes_lose_nothing() {
    let reordered = json!([{"content": [{"cache_control": {"type": "ephemeral"}, "text": "Hi", "type": "text"}], "role": "user"}]);
    for changes in [
        json!({"max_tokens": 0, "stream": true, "stop_sequences": ["a"], "metadata": {"user_id": "u"}}),
        json!({"tool_choice": {"type": "auto"}, "output_config": {"effort": "high"}, "thinking": {"type": "disabled"}}),
        json!({"tools": [with(tool("b"), "defer_loading", true), tool("a")], "system": "Be brief."}),
        json!({"messages": [user("Hi"), system([marked(text("Go on."), "5m")])]}),
        json!({"messages": reordered}),
    ] {
        let (first, second, mut api) = (tiered(json!({})), tiered(changes), Api::new());
        api.send(&first);
        let plan = api.plan(&second);
        assert_eq!((plan.read_tokens(), plan.diagnostics), (MESSAGES, None), "{second:?}");
        assert_eq!(fingerprint(&second).difference(&fingerprint(&first)), None);
    }
}

#[test]
fn the_order_of_keys_in_arguments_is_content() {
    let with_input =
        |input| automatic(vec![assistant([with(call("a"), "input", input)]), user([result("a")])]);
    assert_eq!(read(&with_input(json!({"a": 1, "b": 2})), &with_input(json!({"b": 2, "a": 1}))), 0);
}

#[test]
fn the_billing_block_is_no_part_of_a_local_models_prefix() {
    let billed = |model: &str, version: u8| {
        let system =
            [text(&format!("x-anthropic-billing-header: v={version};")), marked(text("Be brief."), "5m")];
        request(json!({"model": model, "system": system}))
    };
    assert_eq!(
        ["local", "claude-opus-5"].map(|model| read(&billed(model, 1), &billed(model, 2))),
        [SYSTEM, 0]
    );
}

#[test]
fn a_marker_looks_back_twenty_positions_and_a_run_of_calls_is_one() {
    let turns = |count| automatic(vec![user("a"); count]);
    assert_eq!([20, 21].map(|count| read(&turns(1), &turns(count))), [MESSAGES, 0]);
    assert_eq!(read(&turns(2), &turns(1)), 0, "entries are written only at markers");

    let ids: Vec<_> = (0..30).map(|number| number.to_string()).collect();
    let run = |block: fn(&str) -> Value| ids.iter().map(|id| block(id)).collect::<Vec<_>>();
    assert_eq!(
        read(&turns(1), &automatic(vec![user("a"), assistant(run(call)), user(run(result))])),
        MESSAGES
    );
}

#[test]
fn a_new_question_strips_old_thinking_on_models_that_do_so() {
    let mut turns = vec![user("a"), assistant([thinking("s"), call("a")]), user([result("a")])];
    let first = automatic(turns.clone());
    turns.extend([assistant("b"), user("c")]);
    let reads = ["claude-haiku-4-5", "claude-opus-5"].map(|model| {
        let on = |request: &Request| Request { model: model.into(), ..request.clone() };
        read(&on(&first), &on(&automatic(turns.clone())))
    });
    assert_eq!(reads, [0, MESSAGES + 200]);
}

#[test]
fn entries_live_for_their_ttl_after_each_use() {
    for (ttl, seconds) in [("5m", 300), ("1h", 3600)] {
        let (request, mut api) = (request(json!({"system": [marked(text("a"), ttl)]})), Api::new());
        let reads = [0, seconds - 1, seconds - 1, seconds].map(|wait| api.read_after(wait, &request));
        assert_eq!(reads, [0, SYSTEM, SYSTEM, 0]);
    }
}

#[test]
fn an_entry_is_readable_once_settled_and_only_in_its_workspace() {
    let (request, mut api) = (tiered(json!({})), Api::new());
    let first = api.plan(&request);
    assert_eq!(api.plan(&request).read, None);
    api.ledger.settle(&first, "msg_1", TOTAL, 0);
    assert_eq!(api.plan(&request).read_tokens(), MESSAGES);
    api.workspace = "b";
    let plan = api.plan(&request);
    let reason = json!({"cache_miss_reason": {"type": "previous_message_not_found"}});
    assert_eq!((plan.read_tokens(), json!(plan.diagnostics)), (0, reason));
}

#[test]
fn a_short_prefix_is_not_cached() {
    let request = request(json!({"system": [marked(text("a"), "5m")]}));
    let keys = CacheKeys::new("a", "local", &request, Rules::Local);
    let written = [511, 512].map(|tokens| {
        Ledger::default().plan(&keys, Instant::now(), |_| tokens).usage(TOTAL, 0).cache_written()
    });
    assert_eq!(written, [0, 512]);
}

#[test]
fn usage_splits_the_prompt_and_counts_recomputed_tokens_as_written() {
    let mut api = Api::new();
    api.send(&request(json!({"tools": [marked(tool("a"), "1h")]})));
    let plan =
        api.plan(&tiered(json!({"tools": [marked(tool("a"), "1h")], "system": [marked(text("a"), "1h")]})));
    let split = |reused| {
        let usage = plan.usage(TOTAL, reused);
        let written = usage.cache_creation.clone().unwrap();
        [
            usage.cache_read(),
            written.ephemeral_1h_input_tokens,
            written.ephemeral_5m_input_tokens,
            usage.input_tokens,
        ]
    };
    assert_eq!(
        [TOTAL, 2000, 3].map(split),
        [[5000, 1000, 1000, 13_000], [2000, 4000, 1000, 13_000], [0, 6000, 1000, 13_000]]
    );
}

proptest! {
    #![proptest_config(seeded())]

    /// The reference keeps whole prefixes in a list, where the ledger keeps hashes.
    #[test]
    fn the_ledger_agrees_with_a_plain_list_of_prefixes(
        requests in proptest::collection::vec(
            (proptest::collection::vec(("[ab]", any::<bool>()), 1..5), 0..200u64, 0..9000u64),
            1..20,
        )
    ) {
        let (mut api, mut clock) = (Api::new(), 0);
        let mut live: Vec<(String, u64)> = Vec::new();
        for (blocks, wait, reused) in requests {
            clock += wait;
            api.now += Duration::from_secs(wait);
            live.retain(|(_, used)| clock < used + 300);
            let letters: String = blocks.iter().map(|(letter, _)| letter.as_str()).collect();
            let ends: Vec<_> = (0..blocks.len()).filter(|end| blocks[*end].1).collect();
            let reach = ends.last().map_or(0, |end| end + 1);
            let hit = (0..reach).rfind(|end| live.iter().any(|(prefix, _)| *prefix == letters[..=*end]));
            live.extend(ends.iter().chain(&hit).map(|end| (letters[..=*end].to_owned(), clock)));

            let content = blocks.iter().map(|(it, mark)| if *mark { marked(text(it), "5m") } else { text(it) });
            let plan = api.plan(&request(json!({"messages": [user(content.collect::<Value>())]})));
            let usage = api.ledger.settle(&plan, "msg_1", TOTAL, reused);
            prop_assert_eq!(plan.read_tokens(), hit.map_or(0, |end| MESSAGES + end as u64));
            prop_assert_eq!(usage.prompt_tokens(), TOTAL);
            prop_assert!(usage.cache_read() <= reused);
        }
    }
}
