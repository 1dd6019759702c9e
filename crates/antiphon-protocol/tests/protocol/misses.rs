//! Misses are explained from two fingerprints and the usage that the ledger gave each request.

use std::time::{Duration, Instant};

use antiphon_protocol::{CacheKeys, Earlier, Estimate, Excerpt, Ledger, Miss, Relation, Request, Usage};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::cache::{fingerprint, request, rules};
use crate::{assistant, marked, seeded, text, tool, user, with};

/// About `tokens` tokens, in sentences that no other topic has.
fn prose(topic: &str, tokens: usize) -> String {
    (0..tokens / 5).map(|number| format!("{topic:>14.14} {number:04}.")).collect()
}

fn big_tool(name: &str) -> Value {
    with(tool(name), "description", prose(name, 1000))
}

/// A conversation of some exchanges and a last question, with automatic caching.
fn chat(topic: &str, exchanges: usize, fields: Value) -> Request {
    let turn = |number: usize| {
        let said = prose(&format!("{topic} {number}"), 400);
        if number.is_multiple_of(2) { user(said) } else { assistant(said) }
    };
    let mut body = json!({
        "system": prose("rules", 2000),
        "messages": Vec::from_iter((0..=2 * exchanges).map(turn)),
        "cache_control": {"type": "ephemeral"},
    });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request(body)
}

fn relation(earlier: &Request, later: &Request) -> Option<Relation> {
    fingerprint(later).nearest([((), &fingerprint(earlier))].into_iter()).map(|((), relation)| relation)
}

fn usages(earlier: &Request, later: &Request, age: Duration) -> [Usage; 2] {
    let (mut ledger, start) = (Ledger::default(), Instant::now());
    [(earlier, start), (later, start + age)].map(|(request, now)| {
        let keys = CacheKeys::new("", &request.model, request, rules(request));
        let tokens = Estimate::new(request, rules(request));
        ledger.settle(&ledger.plan(&keys, now, |at| tokens.up_to(at)), "", tokens.total(), u64::MAX)
    })
}

fn misses(earlier: &Request, later: &Request, seconds: u64) -> Vec<Miss> {
    let age = Duration::from_secs(seconds);
    let [before, after] = usages(earlier, later, age);
    let Some(relation) = relation(earlier, later) else { return Vec::new() };
    let comparison = fingerprint(later).compare(&fingerprint(earlier), relation);
    comparison.misses(Earlier { usage: &before, age, answered: true }, &after)
}

/// Each miss as its tokens, to the nearest hundred, and its sentence.
fn told(earlier: &Request, later: &Request, seconds: u64) -> Vec<String> {
    let tell = |miss: Miss| format!("{} {}", (miss.tokens + 50) / 100 * 100, miss.cause);
    misses(earlier, later, seconds).into_iter().map(tell).collect()
}

fn clock(time: &str) -> Value {
    json!({"system": format!("{}\nThe time is {time}.\n{}", prose("rules", 1000), prose("style", 1000))})
}

#[test]
fn a_conversation_that_only_grows_misses_nothing() {
    assert_eq!(misses(&chat("a", 3, json!({})), &chat("a", 4, json!({})), 299), []);
}

#[test]
fn a_change_is_named_with_its_place_and_what_followed_it() {
    let tools = |names: &[&str]| json!({"tools": Vec::from_iter(names.iter().map(|name| big_tool(name)))});
    let all = "which loses the tools tier and all that follows.";
    for (before, after, expected) in [
        (
            clock("9:00"),
            clock("9:01"),
            "3200 system.0 changed in the sentence at line 2, column 1, which loses the system tier and the messages.".into(),
        ),
        (tools(&["a", "b"]), tools(&["b", "a"]), format!("5700 tools.0 was moved, {all}")),
        (json!({}), tools(&["a"]), format!("3200 tools.0 was added, {all}")),
        (json!({}), json!({"model": "claude-opus-4-8"}), format!("3200 model changed, {all}")),
    ] {
        assert_eq!(told(&chat("a", 1, before), &chat("a", 2, after), 1), [expected]);
    }
}

#[test]
fn an_edit_in_the_history_loses_what_follows_but_not_what_it_replaced() {
    let system = json!({"system": [marked(text(&prose("rules", 2000)), "5m")]});
    let (earlier, mut later) = (chat("a", 3, system.clone()), chat("a", 4, system));
    later.messages[0].content = "[cleared]".into();
    let expected = "2400 messages.0.content.0 changed, which loses the messages tier from there on.";
    assert_eq!(told(&earlier, &later, 1), [expected]);
}

#[test]
fn a_missing_or_misplaced_marker_is_told_where_to_go() {
    let bare = json!({"cache_control": null});
    let system_only = json!({"cache_control": null, "system": [marked(text(&prose("rules", 2000)), "5m")]});
    for (earlier, later, hundreds, place) in [
        (chat("a", 1, bare.clone()), chat("a", 2, bare.clone()), 32, "messages.2.content.0"),
        (chat("a", 1, json!({})), chat("a", 2, bare), 32, "messages.2.content.0"),
        (chat("a", 1, system_only.clone()), chat("a", 2, system_only), 12, "messages.2.content.0"),
        // The only marker is on a question that is never asked again.
        (chat("a", 0, json!({})), chat("b", 0, json!({})), 20, "system.0"),
    ] {
        let [miss] = &misses(&earlier, &later, 1)[..] else { unreachable!("not one miss at {place}") };
        let advice = format!("Put a cache_control marker on {place}.");
        assert_eq!((miss.tokens / 100, miss.cause.advice()), (hundreds, advice));
    }
}

#[test]
fn time_distance_and_size_each_have_their_own_explanation() {
    let turn = |exchanges| chat("a", exchanges, json!({}));
    assert_eq!(
        told(&turn(1), &turn(2), 425),
        ["3200 The entry lives for 5m, and was last used 7m 5s before."]
    );
    assert_eq!(misses(&turn(1), &turn(10), 1), []);
    assert_eq!(misses(&turn(1), &turn(11), 1)[0].cause.advice(), "Keep a marker on messages.2.content.0.");

    let haiku = |exchanges| chat("a", exchanges, json!({"model": "claude-haiku-4-5"}));
    let labels = Vec::from_iter(misses(&haiku(1), &haiku(2), 1).iter().map(|miss| miss.cause.label()));
    assert_eq!(labels, ["Too short to cache"]);
}

#[test]
fn a_read_that_the_rules_promise_and_the_reply_lacks_is_a_race_or_a_loss() {
    let same = chat("a", 0, json!({}));
    let ([written, _], print) = (usages(&same, &same, Duration::ZERO), fingerprint(&same));
    let label = |answered| {
        let earlier = Earlier { usage: &written, age: Duration::ZERO, answered };
        print.compare(&print, Relation::Predecessor).misses(earlier, &written)[0].cause.label()
    };
    assert_eq!([false, true].map(label), ["Sent too soon", "Entry gone"]);
}

#[test]
fn the_passes_of_a_server_run_tool_are_not_taken_for_a_longer_prompt() {
    let search = json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]});
    let (earlier, later) = (chat("a", 1, search.clone()), chat("a", 2, search));
    let [first_pass, after] = usages(&earlier, &later, Duration::ZERO);
    let summed = Usage { cache_read_input_tokens: Some(2 * first_pass.prompt_tokens()), ..first_pass };
    let comparison = fingerprint(&later).compare(&fingerprint(&earlier), Relation::Predecessor);
    assert_eq!(
        comparison.misses(Earlier { usage: &summed, age: Duration::ZERO, answered: true }, &after),
        []
    );
}

#[test]
fn a_conversation_is_known_by_its_messages_and_a_sibling_by_its_preamble() {
    use Relation::{Predecessor, Sibling};
    let earlier = chat("a", 5, clock("9:00"));
    let other = json!({"system": "Other.", "tools": [tool("a")], "model": "claude-opus-5"});
    let mut trimmed = chat("a", 6, clock("9:00"));
    trimmed.messages.drain(..4);
    for (later, expected) in [
        (earlier.clone(), Some(Predecessor)),
        (chat("a", 6, other.clone()), Some(Predecessor)),
        (trimmed, Some(Predecessor)),
        (chat("a", 0, clock("9:00")), Some(Sibling)),
        (chat("b", 6, clock("9:01")), Some(Sibling)),
        (chat("b", 6, other), None),
        (chat("b", 6, json!({"system": prose("other", 2000)})), None),
    ] {
        assert_eq!(relation(&earlier, &later), expected, "{} messages", later.messages.len());
    }
}

#[test]
fn conversations_that_open_alike_are_told_apart() {
    let opening = |task| user([text("Reminder one."), text("Reminder two."), text(task)]);
    let print = |messages: Value| fingerprint(&request(json!({"messages": messages})));
    let latest = ["a", "b"].map(|task| (task, print(json!([opening(task)]))));
    for task in ["a", "b"] {
        let next = print(json!([opening(task), assistant("Done."), user("Thanks.")]));
        let nearest = next.nearest(latest.iter().map(|(task, print)| (*task, print)));
        assert_eq!(nearest, Some((task, Relation::Predecessor)));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_excerpt_is_cut_between_characters_and_rebuilds_short_texts(old in "[aé猫🦀]{1,9}", new in "[aé猫🦀]{1,9}") {
        let [before, after] = [&old, &new].map(|system| {
            let request = request(json!({"system": system}));
            fingerprint(&request).with_text(&request.model, &request, rules(&request))
        });
        match after.difference(&before).and_then(|difference| difference.excerpt) {
            Some(Excerpt { lead, removed, added, trail }) => {
                let rebuilt = [removed, added].map(|middle| format!("{lead}{middle}{trail}"));
                prop_assert_eq!(rebuilt, [old, new].map(|text| format!("\"{text}\"")));
            }
            None => prop_assert_eq!(old, new),
        }
    }

    #[test]
    fn misses_never_exceed_what_was_paid_whatever_an_upstream_reports(
        counts in prop::array::uniform6(prop_oneof![Just(0), 0..9000u64, Just(u64::MAX)]),
        changed: bool,
    ) {
        let [before, after] = [&counts[..3], &counts[3..]].map(|counts| Usage {
            cache_read_input_tokens: Some(counts[1]),
            cache_creation_input_tokens: Some(counts[2]),
            ..Usage::new(counts[0], 0)
        });
        let (earlier, later) = (chat("a", 0, clock("1")), chat("a", 1, clock(if changed { "2" } else { "1" })));
        let comparison = fingerprint(&later).compare(&fingerprint(&earlier), Relation::Predecessor);
        let misses = comparison.misses(Earlier { usage: &before, age: Duration::ZERO, answered: true }, &after);
        prop_assert!(misses.iter().map(|miss| miss.tokens).sum::<u64>() <= after.prompt_tokens() - after.cache_read());
    }
}
