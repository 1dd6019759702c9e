//! Names the prefixes of a prompt, from the bytes of any request and without building it in memory.
//!
//! Only the strings count, and not those that change while the prompt stays the same. So a turn keeps its
//! name when a cache marker moves on, or when its one block becomes a plain string.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Each of the first turns ends a prefix. Later ones do once they add a sixteenth to the length, which
/// leaves a few hundred prefixes of the largest body.
const FIRST_TURNS: usize = 32;
const GROWTH: u64 = 16;
/// Claude Code opens `system` with this, and no model reads it.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// A part of a prompt, or all of it up to some point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Prefix {
    pub hash: u64,
    pub bytes: u64,
}

/// The prefixes of a request, shortest first. Those of different `scope`s have nothing in common.
/// A body that cannot be read has none, and is refused wherever it goes.
pub(crate) fn prefixes(scope: impl Hash, json: &[u8]) -> Vec<Prefix> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Prompt {
        tools: Prefix,
        system: Prefix,
        messages: Turns,
    }
    let Ok(Prompt { tools, system, messages: Turns(turns) }) = serde_json::from_slice(json) else {
        return Vec::new();
    };
    let tools = Prefix { hash: hash(scope), bytes: 0 }.then(tools);
    let head = tools.then(system);
    let mut all: Vec<_> =
        [tools, head].into_iter().chain(turns.into_iter().map(|it| head.then(it))).collect();
    all.retain(|prefix| prefix.bytes > 0);
    all
}

/// The same in every process, so that servers in front of one fleet tend to agree.
pub(super) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl Prefix {
    fn then(self, next: Self) -> Self {
        Self { hash: hash((self.hash, next.hash)), bytes: self.bytes + next.bytes }
    }

    /// Joins the parts of one turn, whose keys may come in any order.
    fn with(self, other: Self) -> Self {
        Self { hash: self.hash.wrapping_add(other.hash), bytes: self.bytes + other.bytes }
    }
}

impl<'de> Deserialize<'de> for Prefix {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Prefix {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Ok(if text.starts_with(BILLING_HEADER) {
            self
        } else {
            Self { hash: hash(text), bytes: text.len() as u64 }
        })
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self = self.with(item);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        #[derive(Deserialize)]
        #[serde(field_identifier, rename_all = "snake_case")]
        enum Key {
            CacheControl,
            Type,
            #[serde(other)]
            Other,
        }
        while let Some(key) = entries.next_key()? {
            match key {
                Key::CacheControl | Key::Type => _ = entries.next_value::<IgnoredAny>()?,
                Key::Other => self = self.with(entries.next_value()?),
            }
        }
        Ok(self)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E: de::Error>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E: de::Error>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }
}

/// The prefixes of `messages`.
#[derive(Default)]
struct Turns(Vec<Prefix>);

impl<'de> Deserialize<'de> for Turns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Turns {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of messages")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut turns: A) -> Result<Self, A::Error> {
        let (mut so_far, mut last_kept) = (Prefix::default(), 0);
        while let Some(turn) = turns.next_element()? {
            so_far = so_far.then(turn);
            if self.0.len() < FIRST_TURNS || so_far.bytes > last_kept + last_kept / GROWTH {
                self.0.push(so_far);
                last_kept = so_far.bytes;
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn of(request: Value) -> Vec<Prefix> {
        prefixes("scope", request.to_string().as_bytes())
    }

    #[test]
    fn the_next_turn_extends_the_last_whatever_a_client_respells() {
        let text = |text: &str| json!({"type": "text", "text": text});
        let marked =
            json!({"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}});
        let first = of(json!({
            "system": [text("x-anthropic-billing-header: v=1;"), text("Be brief.")],
            "messages": [{"role": "user", "content": [marked]}],
        }));
        let second = of(json!({
            "messages": [{"content": "Hi", "role": "user"}, {"role": "assistant", "content": "Hello"}],
            "system": [text("x-anthropic-billing-header: v=2;"), text("Be brief.")],
            "max_tokens": 9,
        }));
        assert_eq!(first.iter().map(|it| it.bytes).collect::<Vec<_>>(), [9, 15]);
        assert_eq!(second[..2], first);
    }

    #[test]
    fn nothing_is_shared_after_a_change_or_across_scopes() {
        let request =
            |system: &str| json!({"system": system, "messages": [{"role": "user", "content": "Hi"}]});
        let elsewhere = prefixes("other", request("a").to_string().as_bytes());
        for other in [of(request("b")), elsewhere] {
            assert!(of(request("a")).iter().all(|prefix| !other.contains(prefix)));
        }
    }

    #[test]
    fn a_long_conversation_has_few_prefixes_and_keeps_them_as_it_grows() {
        let turns = |count| of(json!({"messages": vec![json!({"role": "user", "content": "Hi"}); count]}));
        let (short, long) = (turns(1000), turns(10_000));
        assert!(long.starts_with(&short) && long.len() < 150);
        assert!(long.last().unwrap().bytes > 60_000 * 15 / 16);
    }
}
