//! Replies of every family, damaged at random. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` widen the search.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

static CHATS: LazyLock<Vec<Chat>> = LazyLock::new(|| chats().chain([chat(THINKER)]).collect());

/// Separated by `¦`.
const STRAYS: &str = "\"¦\\¦\\u¦'¦{¦}¦[¦]¦,¦:¦\n¦ ¦null¦e999¦é¦猫¦🙂¦\u{a0}¦\u{0}¦<|\"|>¦<tool_call>¦\
    </tool_call>¦\n</parameter>\n¦</arg_value>¦[TOOL_CALLS]¦<|python_tag|>¦<think>¦</think>¦<s>¦<|im_end|>";

/// A change to one part of a reply.
#[derive(Clone, Debug)]
enum Mutation {
    Delete,
    Repeat,
    Swap(Index),
    /// Ends the reply within the part.
    Cut(Index),
    Insert(Index, &'static str),
}

fn mutation() -> impl Strategy<Value = Mutation> {
    let strays: Vec<&'static str> = STRAYS.split('¦').collect();
    prop_oneof![
        2 => Just(Mutation::Delete),
        2 => Just(Mutation::Repeat),
        2 => any::<Index>().prop_map(Mutation::Swap),
        1 => any::<Index>().prop_map(Mutation::Cut),
        5 => (any::<Index>(), select(strays)).prop_map(|(at, stray)| Mutation::Insert(at, stray)),
    ]
}

/// Splits `script` so that each marker is a part of its own, and changes the parts.
fn mutate(script: &str, mutations: &[(Index, Mutation)]) -> String {
    let mut parts = vec![String::new()];
    let mut is_closed = false;
    for character in script.chars() {
        if is_closed || "<[{".contains(character) {
            parts.push(String::new());
        }
        parts.last_mut().unwrap().push(character);
        is_closed = ">]},\n".contains(character);
    }
    let within = |part: &str, at: &Index| part.floor_char_boundary(at.index(part.len() + 1));
    for (at, mutation) in mutations {
        let (at, count) = (at.index(parts.len()), parts.len());
        let part = parts[at].clone();
        match mutation {
            Mutation::Delete => parts[at].clear(),
            Mutation::Repeat => parts.insert(at, part),
            Mutation::Swap(other) => parts.swap(at, other.index(count)),
            Mutation::Cut(offset) => {
                parts[at].truncate(within(&part, offset));
                parts.truncate(at + 1);
            }
            Mutation::Insert(offset, stray) => parts[at].insert_str(within(&part, offset), stray),
        }
    }
    parts.concat()
}

/// A request, and a reply to it with every kind of argument.
fn well_formed(chat: &Chat) -> (Request, String) {
    let properties = json!({
        "a": {"type": "number"},
        "b": {"type": "object"},
        "c": {"type": ["string", "null"]},
        "d": {"type": "string"},
    });
    let mut fields = json!({"tools": [tool("edit", properties), tool("edit_all", json!({}))]});
    let mut calls = vec![("edit", json!({"a": 12, "b": {"k": [true, "}"]}, "c": null, "d": "é\"\n"}))];
    if chat.dialect.family.between.is_some() {
        calls.push(("edit_all", json!({})));
    }
    let mut thought = "";
    if chat.can_think() {
        fields["thinking"] = json!({"type": "adaptive"});
        thought = "<think>Hm.\n</think>\n\n";
    }
    (request(fields), format!("{thought}So.\n{}<|im_end|>", chat.calls(&calls)))
}

/// A model that writes `script` in random tokens. It takes what is forced and skips what is not allowed,
/// so that it gets past the damage.
fn push_through(chat: &Chat, request: &Request, script: &[u8], seed: u64) -> Generated {
    let (mut rest, mut random) = (script, fastrand::Rng::with_seed(seed));
    chat.generate(request, |allowed| {
        while !rest.is_empty() {
            let fits = |token: &Token| {
                let bytes = chat.tokenizer.bytes(*token);
                !bytes.is_empty() && rest.starts_with(bytes)
            };
            let fitting: Vec<Token> = allowed.iter().copied().filter(fits).collect();
            if let Some(token) = random.choice(fitting) {
                rest = &rest[chat.tokenizer.bytes(token).len()..];
                return Some(token);
            }
            if let [forced] = allowed {
                return Some(*forced);
            }
            rest = &rest[1..];
        }
        None
    })
}

fn written(chat: &Chat, reply: &Generated) -> Vec<u8> {
    reply.tokens.iter().flat_map(|&token| chat.tokenizer.bytes(token)).copied().collect()
}

/// Checks the calls of `reply`, and returns what must not depend on its tokens.
fn checked(reply: &Generated) -> Vec<Value> {
    let mut inputs: Vec<String> = Vec::new();
    for piece in &reply.pieces {
        match piece {
            Piece::ToolCall { .. } => inputs.push(String::new()),
            Piece::ToolInput(json) => inputs.last_mut().unwrap().push_str(json),
            _ => assert!(inputs.is_empty(), "{reply:?}"),
        }
    }
    let is_object = |json: &String| serde_json::from_str::<Value>(json).is_ok_and(|it| it.is_object());
    let are_objects = inputs.iter().all(is_object);
    let mut summary = reply.summary().as_array().unwrap().clone();
    match &reply.stop.reason {
        StopReason::ToolUse => assert!(!inputs.is_empty() && are_objects, "{reply:?}"),
        StopReason::SchemaEnforcementFailed => assert!(!are_objects, "{reply:?}"),
        // Whether a call has begun by the cut depends on how much of a token was dropped.
        StopReason::MaxTokens => summary.retain(|it| it.is_string() || it.get("thinking").is_some()),
        _ => assert!(inputs.is_empty(), "{reply:?}"),
    }
    summary
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, failure_persistence: None, ..Default::default() })]

    #[test]
    fn fuzzed_replies_fold_into_a_valid_message_at_any_split(
        family in any::<Index>(),
        mutations in proptest::collection::vec((any::<Index>(), mutation()), 0..5),
        seeds in any::<[u64; 2]>(),
    ) {
        let chat = &CHATS[family.index(CHATS.len())];
        let (request, script) = well_formed(chat);
        let script = mutate(&script, &mutations);
        let first = push_through(chat, &request, &chat.tokenizer.syntax_bytes(&script), seeds[0]);
        let bytes = written(chat, &first);
        let second = push_through(chat, &request, &bytes, seeds[1]);
        let (one, other) = (checked(&first), checked(&second));
        let name = chat.dialect.family.name;
        // A token that runs past the opening of a call may hold bytes that the grammar refuses alone.
        if written(chat, &second) == bytes {
            prop_assert_eq!(one, other, "{}: {}", name, chat.show(&first.tokens));
        }
        if mutations.is_empty() {
            prop_assert_eq!(&first.stop.reason, &StopReason::ToolUse, "{}: {}", name, script);
            prop_assert_eq!(&second.stop.reason, &StopReason::ToolUse, "{}: {}", name, script);
        }
    }
}
