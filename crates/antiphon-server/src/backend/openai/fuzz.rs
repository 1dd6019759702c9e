//! Mutates an upstream's replies as JSON, as lines and as bytes. `PROPTEST_CASES` and `PROPTEST_RNG_SEED`
//! widen the search.

use antiphon_protocol::StopReason;
use antiphon_protocol::open_weight::Schema;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::reply::Terms;
use super::tests::{Dice, fold, terms, written};

const JUNK: [&[u8]; 10] =
    [b"", b"\"", b"\\", b"\\ud800", b"{", b"}", b"\r", b"\n\n", b"\xff", b"\n\ndata: [DONE]\n\n"];

/// What engines send besides the model's words.
fn asides() -> [Value; 7] {
    let usage =
        json!({"prompt_tokens": 90, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 64}});
    let parts = json!([{"thinking": [{"text": "Hm"}]}, {"text": "{}"}]);
    let call = json!({"index": 0, "id": "other", "function": {"name": "f0", "arguments": {"b": 1}}});
    let overflow = "The maximum context length is 8 tokens, but the request contains 9 input tokens";
    [
        json!({"choices": [], "usage": usage}),
        json!({"prompt_progress": {"total": 90, "cache": 64}, "timings": {"cache_n": 64, "predicted_n": 1}}),
        json!({"choices": [{"delta": {"content": parts, "reasoning": "So", "refusal": "No"}}]}),
        json!({"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}),
        json!({"choices": [{"finish_reason": "stop", "stop_reason": "END", "matched_stop": 2}]}),
        json!({"choices": [{"finish_reason": "length"}]}),
        json!({"error": {"code": 400, "message": overflow}}),
    ]
}

fn oddities() -> Vec<Value> {
    let words = ["", " ", "null", "{}", "{\"a\":1e999}", "f0", "<think>", "END", "abort", "content_filter"];
    let others = [Value::Null, json!(true), json!(0), json!(1), json!(-1), json!(u64::MAX), json!([{}])];
    words.into_iter().map(Value::from).chain(others).collect()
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

#[derive(Clone, Debug)]
struct Mutation {
    kind: u8,
    line: Index,
    place: Index,
    pick: Index,
}

impl Mutation {
    fn apply(&self, lines: &mut Vec<Vec<u8>>) {
        let (at, other) = (self.line.index(lines.len()), self.pick.index(lines.len()));
        let (length, cut) = (lines[at].len(), self.place.index(lines[at].len() + 1));
        match self.kind {
            0 => lines[at].clear(),
            1 => lines.swap(at, other),
            2 => {
                let copy = lines[at].clone();
                lines.insert(other, copy);
            }
            3 => lines[at].truncate(cut),
            4 => drop(lines[at].splice(cut..length.min(cut + 1), self.pick.get(&JUNK).iter().copied())),
            5 | 6 => lines.insert(at, format!("data: {}\n\n", self.pick.get(&asides())).into_bytes()),
            _ => drop(self.rewrite(&mut lines[at])),
        }
    }

    /// Changes one value in a line that is still JSON.
    fn rewrite(&self, line: &mut Vec<u8>) -> Option<Value> {
        let start = line.iter().position(|&it| it == b'{')?;
        let end = line.iter().rposition(|&it| it == b'}')?;
        let mut json: Value = serde_json::from_slice(line.get(start..=end)?).ok()?;
        let places = pointers(&json, String::new());
        let value = json.pointer_mut(self.place.get(&places).as_str())?;
        let new = match &*value {
            Value::Array(items) if self.kind == 7 => Value::Array([&items[..], &items[..]].concat()),
            Value::String(text) if self.kind == 7 => Value::from(text.repeat(2)),
            _ => self.pick.get(&oddities()).clone(),
        };
        let old = std::mem::replace(value, new);
        *line = [&line[..start], json.to_string().as_bytes(), &line[end + 1..]].concat();
        Some(old)
    }
}

fn mutation() -> impl Strategy<Value = Mutation> {
    (0..12u8, any::<Index>(), any::<Index>(), any::<Index>()).prop_map(|(kind, line, place, pick)| Mutation {
        kind,
        line,
        place,
        pick,
    })
}

/// The terms of one of several kinds of request.
fn terms_of(kind: u8) -> Terms {
    let mut terms = terms();
    let schema = || Schema::new(&json!({"type": "object", "required": ["a"]})).unwrap();
    match kind {
        0 => terms.schemas.tools.push(("f0".into(), schema())),
        1 => terms.schemas.format = Some(schema()),
        2 => (terms.must_call, terms.most_calls) = (true, 1),
        3 => terms.most_calls = 0,
        4 => (terms.thinks, terms.is_prefilled) = (false, true),
        5 => terms.sizes.max_tokens = 0,
        6 => (terms.sizes.window, terms.cuts_at) = (Some(100), Some(95)),
        _ => terms.stop_sequences.clear(),
    }
    terms
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::with_cases(150) })]

    #[test]
    fn fuzzed_replies_end_in_one_sound_message_or_one_error_at_any_split(
        written in written(),
        is_stream in proptest::bool::weighted(0.75),
        kind in 0..9u8,
        rolls in vec(1..12usize, 1..20),
        mutations in vec(mutation(), 1..5),
    ) {
        let dice = &mut Dice(rolls.iter().cycle());
        let sound = if is_stream { written.stream(dice) } else { written.whole() };
        let mut lines: Vec<_> = sound.split_inclusive("\n\n").map(|it| it.as_bytes().to_vec()).collect();
        mutations.iter().for_each(|it| it.apply(&mut lines));
        let body = lines.concat();
        let shown = String::from_utf8_lossy(&body);

        let outcome = fold(terms_of(kind), &body, is_stream, dice);
        let at_once = fold(terms_of(kind), &body, is_stream, &mut Dice([10_000].iter().cycle()));
        prop_assert_eq!(&outcome, &at_once, "{}", shown);

        if let Ok(message) = outcome {
            let (calls, allowed) = (message.tool_uses().count(), terms_of(kind));
            prop_assert!(calls <= allowed.most_calls, "{}", shown);
            if message.stop_reason == Some(StopReason::EndTurn) {
                prop_assert!(calls == 0 && !allowed.must_call, "{}", shown);
                prop_assert!(allowed.schemas.format.is_none_or(|it| it.admits(&message.text())), "{}", shown);
            } else if message.stop_reason == Some(StopReason::ToolUse) {
                for call in message.tool_uses() {
                    let mut strict = allowed.schemas.tools.iter().filter(|(name, _)| *name == call.name);
                    prop_assert!(call.input.is_object(), "{}", shown);
                    prop_assert!(strict.all(|(_, it)| it.admits(&call.input.to_string())), "{}", shown);
                }
            }
        }
    }
}
