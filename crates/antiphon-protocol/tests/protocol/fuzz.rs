//! Mutates valid requests as JSON and as bytes. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.

use std::time::Instant;

use antiphon_protocol::{
    ApiError, ApiVersion, Body, CacheKeys, Context, Endpoint, Estimate, Fingerprint, Ledger, ModelTable,
    Request, Rules, signature,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use crate::validation::{PNG, image};
use crate::{assistant, body, call, marked, result, seeded, system, text, thinking, tool, user, with};

const JUNK: [&[u8]; 8] = [b"", b"\"", b"\\", b"\\ud800", b"{", b"]", b"e999", b"\xff"];

fn seeds() -> [Value; 3] {
    let schema = json!({
        "type": "object",
        "properties": {"zone": {"$ref": "#/$defs/zone"}, "days": {"type": "array", "items": {"enum": [1, 2]}}},
        "required": ["zone"],
        "additionalProperties": false,
        "$defs": {"zone": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
    });
    let clock =
        json!({"name": "clock", "strict": true, "input_schema": schema, "input_examples": [{"zone": "UTC"}]});
    let loaded = with(result("b"), "content", json!([{"type": "tool_reference", "tool_name": "paint"}]));
    let agent = json!({
        "system": [marked(text(&"Be brief. ".repeat(500)), "1h")],
        "tools": [marked(clock, "1h"), with(tool("paint"), "defer_loading", true)],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": false},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "messages": [
            user("What time is it?"),
            assistant(vec![thinking(&signature::sign("Hm")), text("One moment."), call("a"), call("b")]),
            user(vec![result("a"), loaded, marked(text("Well?"), "5m")]),
        ],
    });

    let document = |source: Value| json!({"type": "document", "source": source, "title": "Notes"});
    let media = json!({
        "cache_control": {"type": "ephemeral"},
        "messages": [user(vec![
            image("image/png", PNG),
            document(json!({"type": "text", "media_type": "text/plain", "data": "猫 🦀"})),
            document(json!({"type": "content", "content": [text("One"), text("Two")]})),
            json!({"type": "search_result", "source": "notes", "title": "Notes", "content": [text("Three")]}),
            text("Compare these."),
        ])],
    });

    let settings = json!({
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": schema}},
        "stop_sequences": ["END"],
        "stream": true,
        "temperature": 0.5,
        "metadata": {"user_id": "someone"},
        "diagnostics": {"previous_message_id": "msg_1"},
        "messages": [user("Hi"), assistant("Hello"), user("Again"), system("It is Monday.")],
    });
    [agent, media, settings].map(body)
}

fn oddities() -> Vec<Value> {
    let words = ["", " ", "é\u{0}", "#", "a", "1h", "system", "assistant", "any", "auto", "claude-opus-5-5"];
    let numbers = [json!(0), json!(-1), json!(0.5), json!(1e308), json!(u64::MAX)];
    let others = [Value::Null, json!(true), json!([]), json!({}), json!({"$ref": "#"})];
    words.into_iter().map(Value::from).chain(numbers).chain(others).collect()
}

/// The JSON pointer of every value in `value`, which is at `path`.
fn pointers(value: &Value, path: String) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(at, it)| (at.to_string(), it)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), it)).collect(),
        _ => Vec::new(),
    };
    let mut all: Vec<String> =
        children.into_iter().flat_map(|(key, it)| pointers(it, format!("{path}/{key}"))).collect();
    all.push(path);
    all
}

/// Changes one value. A graft comes from `donors`, so it is sound in itself and only out of place.
fn mutate(json: &mut Value, donors: &Value, kind: u8, place: Index, pick: Index) {
    let (places, grafts) = (pointers(json, String::new()), pointers(donors, String::new()));
    let source: &str = pick.get(&grafts).as_str();
    let graft = donors.pointer(source).unwrap().clone();
    match (kind, json.pointer_mut(place.get(&places).as_str()).unwrap()) {
        (0, Value::Array(items)) if !items.is_empty() => {
            let at = pick.index(items.len());
            items.remove(at);
        }
        (1, Value::Array(items)) if !items.is_empty() => {
            let copy = pick.get(items.as_slice()).clone();
            items.push(copy);
        }
        (2, Value::Array(items)) => items.reverse(),
        (3, Value::Array(items)) => items.push(graft),
        (0 | 1, Value::Object(fields)) if !fields.is_empty() => {
            let key = fields.keys().nth(pick.index(fields.len())).unwrap().clone();
            fields.shift_remove(&key);
        }
        (2 | 3, Value::Object(fields)) => {
            fields.insert(source.rsplit('/').next().unwrap().to_owned(), graft);
        }
        (0 | 1, Value::String(words)) => {
            let end = words.floor_char_boundary(pick.index(words.len() + 1));
            words.truncate(end);
        }
        (4, value) => *value = graft,
        (_, value) => *value = pick.get(&oddities()).clone(),
    }
}

fn context(kind: u8) -> Context {
    let usual = Context::default();
    match kind {
        0 => Context { endpoint: Endpoint::CountTokens, ..usual },
        1 => Context { version: ApiVersion::V2026_10_21, ..usual },
        2 | 3 => Context { betas: ["from-the-future-2099-01-01"].into_iter().collect(), ..usual },
        _ => usual,
    }
}

fn accept(bytes: &[u8], context: &Context, rules: Rules) -> Result<Request, ApiError> {
    Ok(Body::parse(bytes)?.validate(context, rules)?.request)
}

/// Does all that a server does with a request before its backend sees it.
fn account(request: &Request, rules: Rules, ledger: &mut Ledger) -> Fingerprint {
    let estimate = Estimate::new(request, rules);
    let keys = CacheKeys::new("workspace", &request.model, request, rules);
    let plan = ledger.plan(&keys, Instant::now(), |position| estimate.up_to(position));
    let usage = ledger.settle(&plan, "msg_1", estimate.total(), estimate.total());
    assert!(usage.cache_read() <= estimate.total());
    Fingerprint::new(&keys, &request.model, request, rules).with_text(&request.model, request, rules)
}

#[test]
fn the_fuzzer_starts_from_valid_requests() {
    for seed in seeds() {
        accept(seed.to_string().as_bytes(), &Context::default(), Rules::Local).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..seeded() })]

    #[test]
    fn fuzzed_requests_are_refused_or_survive_being_written(
        seed in any::<Index>(),
        kind in 0..7u8,
        mutations in vec((0..6u8, any::<Index>(), any::<Index>()), 1..4),
        damage in proptest::option::weighted(0.2, (any::<Index>(), any::<Index>())),
    ) {
        let (seeds, context) = (seeds(), context(kind));
        let (mut json, donors) = (seed.get(&seeds).clone(), Value::from(seeds.to_vec()));
        let original: Request = serde_json::from_value(json.clone()).unwrap();
        if context.endpoint == Endpoint::CountTokens {
            json.as_object_mut().unwrap().shift_remove("max_tokens");
        }
        for (how, place, pick) in mutations {
            mutate(&mut json, &donors, how, place, pick);
        }
        let mut bytes = json.to_string().into_bytes();
        if let Some((place, pick)) = damage {
            let at = place.index(bytes.len());
            drop(bytes.splice(at..=at, pick.get(&JUNK).iter().copied()));
        }
        let shown = String::from_utf8_lossy(&bytes);

        let hosted = Rules::hosted(ModelTable::builtin(), json["model"].as_str().unwrap_or_default());
        for rules in [hosted, Rules::General, Rules::Local] {
            match accept(&bytes, &context, rules) {
                Err(error) => prop_assert!((400..500).contains(&error.status()), "{}: {}", error, shown),
                Ok(request) => {
                    let again = accept(&serde_json::to_vec(&request).unwrap(), &context, rules);
                    prop_assert_eq!(again.as_ref(), Ok(&request), "{}", shown);

                    let ledger = &mut Ledger::default();
                    let earlier = account(&original, rules, ledger);
                    let later = account(&request, rules, ledger);
                    let _ = later.difference(&earlier);
                    if let Some(((), relation)) = later.nearest([((), &earlier)].into_iter()) {
                        let _ = later.compare(&earlier, relation);
                    }
                }
            }
        }
    }
}
