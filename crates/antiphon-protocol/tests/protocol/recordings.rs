//! Traffic that public projects recorded from the hosted API.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use antiphon_protocol::{
    Accumulator, Body, CacheKeys, Context, Earlier, Endpoint, ErrorEnvelope, Estimate, Event, Ledger,
    Message, ModelInfo, ModelTable, Page, Request, Rules, TokenCount, Usage,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cache::fingerprint;
use crate::wire::rewritten;

fn exchanges() -> Vec<Value> {
    let folder = std::env::var("ANTIPHON_TEST_RECORDINGS").expect("ANTIPHON_TEST_RECORDINGS is set");
    let lines = std::fs::read_to_string(format!("{folder}/anthropic.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn path(exchange: &Value) -> &str {
    exchange["path"].as_str().unwrap().split('?').next().unwrap()
}

fn events(exchange: &Value) -> impl Iterator<Item = Value> {
    let data =
        exchange["sse"].as_str().unwrap_or_default().lines().filter_map(|line| line.strip_prefix("data:"));
    data.map(|json| serde_json::from_str(json).unwrap())
}

/// The usage of the prompt, before any server-run tool adds to a stream's.
fn first_usage(exchange: &Value) -> Usage {
    let streamed = events(exchange).next().map(|event| event["message"].clone());
    serde_json::from_value(streamed.as_ref().unwrap_or(&exchange["response"])["usage"].clone()).unwrap()
}

fn answered() -> impl Iterator<Item = Value> {
    exchanges().into_iter().filter(|exchange| path(exchange) == "/v1/messages" && exchange["status"] == 200)
}

/// The answered requests of each scenario that has several, in order.
fn scenarios() -> impl Iterator<Item = Vec<Value>> {
    let mut scenarios: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for exchange in answered() {
        scenarios.entry(exchange["scenario"].to_string()).or_default().push(exchange);
    }
    scenarios.values_mut().for_each(|scenario| scenario.sort_by_key(|exchange| exchange["seq"].as_u64()));
    scenarios.into_values().filter(|scenario| scenario.len() > 1)
}

fn survives<T: Serialize + DeserializeOwned>(value: &Value) {
    let json = value.to_string();
    assert_eq!(rewritten::<T>(&json), json);
}

#[test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
fn recorded_requests_replies_and_events_survive_a_parse_and_write() {
    let (mut requests, mut streamed) = (0, 0);
    for exchange in exchanges() {
        let (path, response) = (path(&exchange), &exchange["response"]);
        if matches!(path, "/v1/messages" | "/v1/messages/count_tokens") {
            survives::<Request>(&exchange["request"]);
            requests += 1;
        }
        match path {
            _ if response.is_null() => {}
            _ if exchange["status"] != 200 => survives::<ErrorEnvelope>(response),
            "/v1/messages" => survives::<Message>(response),
            "/v1/messages/count_tokens" => survives::<TokenCount>(response),
            "/v1/models" => survives::<Page<ModelInfo>>(response),
            _ if path.starts_with("/v1/models/") => survives::<ModelInfo>(response),
            _ => {}
        }
        streamed += events(&exchange).inspect(survives::<Event>).count();
    }
    println!("{requests} requests and their replies, with {streamed} events");
    assert!(requests > 0 && streamed > 0);
}

fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(object) => {
            object.iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        _ => value.clone(),
    }
}

#[test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
fn recorded_streams_fold_as_the_official_sdk_folds_them() {
    let streams: Vec<_> = exchanges().into_iter().filter(|exchange| exchange["final"].is_object()).collect();
    for exchange in &streams {
        let mut accumulator = Accumulator::new();
        events(exchange).for_each(|event| accumulator.push(&serde_json::from_value(event).unwrap()).unwrap());
        let (mut ours, theirs) =
            (without_nulls(&json!(accumulator.finish().unwrap())), without_nulls(&exchange["final"]));
        // The SDK drops the usage fields that it does not know.
        ours["usage"].as_object_mut().unwrap().retain(|key, _| theirs["usage"].get(key).is_some());
        assert_eq!(ours, theirs, "{}", exchange["id"]);
    }
    println!("{} streams", streams.len());
    assert!(!streams.is_empty());
}

#[test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
fn recorded_verdicts_are_given_in_the_same_words() {
    let (mut judged, mut differing) = (0, Vec::new());
    for exchange in exchanges() {
        let endpoint = match (path(&exchange), exchange["status"].as_u64()) {
            ("/v1/messages", Some(200 | 400)) => Endpoint::Messages,
            ("/v1/messages/count_tokens", Some(200 | 400)) => Endpoint::CountTokens,
            _ => continue,
        };
        let headers = &exchange["request_headers"];
        // Where no headers were recorded, any beta may have been sent.
        let betas = if headers.get("anthropic-version").is_some() {
            headers["anthropic-beta"].as_str()
        } else {
            Some("unrecorded,structured-outputs-2025-11-13")
        };
        let context = Context { endpoint, betas: betas.into_iter().collect(), ..Context::default() };
        let body = Body::parse(exchange["request"].to_string().as_bytes()).unwrap();
        let rules = Rules::hosted(ModelTable::builtin(), body.model());
        let ours = body.validate(&context, rules).err().map(|error| error.message);
        let theirs = exchange["response"]["error"]["message"].as_str();
        // The size at which the API's grammar compiler gives up is not published.
        if ours.as_deref() != theirs && !theirs.is_some_and(|it| it.starts_with("Schema is too complex")) {
            differing.push(format!("{}: {ours:?}, not {theirs:?}", exchange["id"]));
        }
        judged += 1;
    }
    println!("{judged} verdicts");
    assert!(judged > 0 && differing.is_empty(), "{differing:#?}");
}

/// Claude's tokenizer is not public, so each estimate is scaled to the prompt size that the API reported.
#[test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
fn recorded_cache_hits_and_misses_are_predicted() {
    let (mut marked, mut hits, mut differing) = (0, 0, Vec::new());
    for scenario in scenarios() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        for (step, exchange) in scenario.iter().enumerate() {
            let request: Request = serde_json::from_value(exchange["request"].clone()).unwrap();
            let real = first_usage(exchange);
            let rules = Rules::hosted(ModelTable::builtin(), &request.model);
            let (estimate, total) = (Estimate::new(&request, rules), real.prompt_tokens());
            let keys = CacheKeys::new("", &request.model, &request, rules);
            let plan =
                ledger.plan(&keys, now, |position| estimate.up_to(position) * total / estimate.total());
            let ours = ledger.settle(&plan, "", total, total);
            // What was cached before a scenario began is unknown, so its first request proves nothing.
            if step > 0 && !request.markers().is_empty() {
                marked += 1;
                hits += usize::from(real.cache_read() > 0);
                if (ours.cache_read() > 0) != (real.cache_read() > 0) {
                    // The API adds entries of its own after the results of the tools that it runs.
                    let explained = request.blocks().any(|(_, block)| block.tag() == "server_tool_use");
                    assert!(
                        explained && ours.cache_read() == 0,
                        "{}: {ours:?}, not {real:?}",
                        exchange["id"]
                    );
                    differing.push(exchange["id"].to_string());
                }
            }
        }
    }
    println!("{marked} later requests with markers, of which {hits} hit; not predicted: {differing:?}");
    assert!(hits > 0);
}

#[test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
fn recorded_misses_have_a_cause() {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for scenario in scenarios() {
        let sent = Vec::from_iter(scenario.iter().map(|exchange| {
            let reply =
                if exchange["final"].is_object() { &exchange["final"] } else { &exchange["response"] };
            let usage: Usage =
                serde_json::from_value(reply["usage"].clone()).unwrap_or_else(|_| first_usage(exchange));
            (fingerprint(&serde_json::from_value(exchange["request"].clone()).unwrap()), usage)
        }));
        for (step, (print, usage)) in sent.iter().enumerate().skip(1) {
            let latest = sent[..step].iter().rev().map(|earlier| (earlier, &earlier.0));
            let Some(((earlier, before), relation)) = print.nearest(latest) else { continue };
            let outcome = Earlier { usage: before, age: Duration::ZERO, answered: true };
            let misses = print.compare(earlier, relation).misses(outcome, usage);
            for label in misses.iter().map(|miss| miss.cause.label()).chain(["compared"]) {
                *counts.entry(label).or_default() += 1;
            }
        }
    }
    println!("{counts:?}");
    assert!(counts["No marker"] > 0 && !counts.contains_key("Entry gone"));
}

#[test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
fn most_recorded_prompt_sizes_are_estimated_within_a_factor_of_two() {
    let ratio = |exchange: Value| {
        let request: Request = serde_json::from_value(exchange["request"].clone()).unwrap();
        let estimate = Estimate::new(&request, Rules::hosted(ModelTable::builtin(), &request.model));
        estimate.total() as f64 / first_usage(&exchange).prompt_tokens() as f64
    };
    // A reply's usage includes what server-run tools read.
    let ran_no_tool = |exchange: &Value| {
        let mut blocks = exchange["response"]["content"].as_array().into_iter().flatten();
        !blocks.any(|block| block["type"] == "server_tool_use" || block["type"] == "mcp_tool_use")
    };
    let mut ratios: Vec<_> = answered().filter(ran_no_tool).map(ratio).collect();
    ratios.sort_by(f64::total_cmp);
    let [low, median, high] = [10, 50, 90].map(|percent| ratios[ratios.len() * percent / 100]);
    println!(
        "{} prompts; estimate over real at 10%, 50%, 90%: {low:.2}, {median:.2}, {high:.2}",
        ratios.len()
    );
    assert!(low > 0.5 && high < 2.0);
}
