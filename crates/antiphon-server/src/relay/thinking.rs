//! Cuts the thinking that this server signed out of a request, since Claude's API would refuse it.
//! Every other byte stays as it is.

use std::ops::Range;

use antiphon_protocol::signature::{self, Signature};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::outline::span;

/// The spans to remove, in order. A turn with nothing else in it goes too: the API refuses an empty one,
/// and joins its neighbours. Whatever has another shape is left for the upstream to judge.
pub(super) fn cuts(json: &[u8]) -> Vec<Range<usize>> {
    #[derive(Deserialize)]
    struct Request<'a> {
        #[serde(borrow)]
        messages: Vec<&'a RawValue>,
    }
    #[derive(Deserialize)]
    struct Turn<'a> {
        #[serde(borrow)]
        content: Vec<&'a RawValue>,
    }
    if memchr::memmem::find(json, signature::PREFIX.as_bytes()).is_none() {
        return Vec::new();
    }
    let Ok(Request { messages }) = serde_json::from_slice(json) else { return Vec::new() };
    let mut cuts = Vec::new();
    let emptied = without(json, &messages, |turn| {
        let Ok(Turn { content }) = serde_json::from_str(turn.get()) else { return false };
        let Remains { cuts: inside, kept } = without(json, &content, is_ours);
        let is_emptied = kept == 0 && !inside.is_empty();
        cuts.extend(inside.into_iter().filter(|_| !is_emptied));
        is_emptied
    });
    cuts.extend(emptied.cuts);
    cuts.sort_unstable_by_key(|cut| cut.start);
    cuts
}

fn is_ours(block: &RawValue) -> bool {
    #[derive(Deserialize)]
    struct Signed {
        r#type: String,
        signature: String,
    }
    serde_json::from_str(block.get()).is_ok_and(|Signed { r#type, signature }| {
        r#type == "thinking" && signature::open(&signature) != Signature::Foreign
    })
}

struct Remains {
    cuts: Vec<Range<usize>>,
    kept: usize,
}

/// Cuts the `unwanted` items out of an array, each with one comma.
fn without(json: &[u8], items: &[&RawValue], mut unwanted: impl FnMut(&RawValue) -> bool) -> Remains {
    let mut remains = Remains { cuts: Vec::new(), kept: 0 };
    for (index, item) in items.iter().enumerate() {
        if !unwanted(item) {
            remains.kept += 1;
            continue;
        }
        let own = span(json, item);
        remains.cuts.push(match (remains.kept, items.get(index + 1)) {
            (0, Some(next)) => own.start..span(json, next).start,
            (0, None) => own,
            _ => span(json, items[index - 1]).end..own.end,
        });
    }
    remains
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;
    use crate::outline::splice;

    fn block(kind: u8) -> Value {
        match kind {
            0 => json!({"type": "thinking", "thinking": "Hm", "signature": signature::sign("Hm")}),
            1 => json!({"type": "thinking", "thinking": "Hm", "signature": "EqQBCkYIBxgC"}),
            2 => json!({"type": "new_block", "signature": signature::sign("Hm")}),
            _ => json!({"type": "tool_use", "input": {"content": [block(0)]}}),
        }
    }

    fn request(turns: &[Vec<u8>]) -> Value {
        let turn = |kinds: &Vec<u8>| json!({"content": Vec::from_iter(kinds.iter().copied().map(block))});
        json!({"messages": Vec::from_iter(turns.iter().map(turn)), "new_field": [block(0)]})
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn only_our_thinking_goes_wherever_it_stands(
            turns in prop::collection::vec(prop::collection::vec(prop_oneof![Just(0), 0..4_u8], 0..4), 0..5),
            pretty: bool,
        ) {
            let json = if pretty { format!("{:#}", request(&turns)) } else { request(&turns).to_string() };
            let cut = splice(json.as_bytes(), cuts(json.as_bytes()).into_iter().map(|cut| (cut, "")));
            let mut wanted = turns;
            wanted.retain(|kinds| kinds.is_empty() || kinds.iter().any(|kind| *kind != 0));
            wanted.iter_mut().for_each(|kinds| kinds.retain(|kind| *kind != 0));
            prop_assert_eq!(serde_json::from_slice::<Value>(&cut).unwrap(), request(&wanted));
        }
    }
}
