//! Where one request parts from another, and what stands there in each.

use std::cmp::Ordering;
use std::fmt;

use serde_json::Value;

use super::fingerprint::{Fingerprint, Place, Print};
use super::layout::Tier;

/// The characters that an excerpt shows on each side of a change.
const CONTEXT_CHARS: usize = 36;
/// The most that it shows of the change itself.
const CHANGE_CHARS: usize = 100;
/// The most keys and indices that are added to a path.
const MAX_DEPTH: usize = 8;

/// The first place where a request stops extending an earlier one.
#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    /// The first tier that is not kept whole.
    pub tier: Tier,
    /// A dotted path, or the name of a setting.
    pub path: String,
    /// The text around the change, if both fingerprints kept theirs.
    pub excerpt: Option<Excerpt>,
    pub(super) change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change {
    Setting,
    /// With the line and column of the first sentence that differs, in system text.
    Edited(Option<(usize, usize)>),
    Added,
    Removed,
    Moved,
}

/// A change in its context, as JSON text. Dots stand for what is left out.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Excerpt {
    /// What both have before it.
    pub lead: String,
    /// What the earlier request has.
    pub removed: String,
    /// What the later one has.
    pub added: String,
    /// What both have after it.
    pub trail: String,
}

impl Fingerprint {
    /// Where this request parts from an earlier one; `None` if it only adds to it.
    pub fn difference(&self, earlier: &Self) -> Option<Difference> {
        let at = self.shared_parts(earlier);
        let (old, new) = (earlier.parts.get(at)?, self.parts.get(at));
        // Where one request has a tool or block more, the other has moved on to what follows.
        let rank = |part: &Print| {
            let is_setting = part.place.position().is_none();
            (part.tier, part.tier != Tier::Tools && !is_setting, is_setting)
        };
        let (change, part) = match new.map(|new| (new, rank(old).cmp(&rank(new)))) {
            None | Some((_, Ordering::Less)) => (Change::Removed, old),
            Some((new, Ordering::Greater)) => (Change::Added, new),
            Some((new, _)) if new.place.position().is_none() => (Change::Setting, new),
            Some((new, _)) => match (self.holds(old.hash), earlier.holds(new.hash)) {
                (true, true) => (Change::Moved, old),
                (true, false) => (Change::Added, new),
                (false, true) => (Change::Removed, old),
                (false, false) => (Change::Edited(self.first_new_sentence(earlier, at)), new),
            },
        };
        let mut path = match part.place {
            Place::Setting(name) => name.to_owned(),
            Place::At(position) => position.to_string(),
        };
        let excerpt = (!self.contents.is_empty() && !earlier.contents.is_empty()).then(|| {
            let [before, after] =
                [(earlier, Change::Added), (self, Change::Removed)].map(|(side, lacking)| {
                    serde_json::from_str::<Value>(side.contents.get(at).filter(|_| change != lacking)?).ok()
                });
            match (before, after) {
                (Some(before), Some(after)) if change != Change::Moved => {
                    Excerpt::new(narrow(&before, &after, &mut path).map(Value::to_string))
                }
                sides => Excerpt::new(<[_; 2]>::from(sides).map(|it| it.map_or_default(|it| it.to_string()))),
            }
        });
        Some(Difference { tier: part.tier, path, excerpt, change })
    }

    fn first_new_sentence(&self, earlier: &Self, part: usize) -> Option<(usize, usize)> {
        let (old, new) = (earlier.sentences_of(part), self.sentences_of(part));
        let same = old.iter().zip(new).take_while(|(old, new)| old.hash == new.hash).count();
        new.get(same).or(old.get(same)).map(|sentence| (sentence.line, sentence.column))
    }
}

/// Descends to the smallest pair of values that holds the first difference, and extends `path` to it.
fn narrow<'a>(mut before: &'a Value, mut after: &'a Value, path: &mut String) -> [&'a Value; 2] {
    // Compared as text, because key order counts.
    let differ = |(old, new): &(&Value, &Value)| old.to_string().as_bytes() != new.to_string().as_bytes();
    for _ in 0..MAX_DEPTH {
        let inner = match (before, after) {
            (Value::Object(old), Value::Object(new)) if old.keys().eq(new.keys()) => {
                let mut pairs = old.keys().zip(old.values().zip(new.values()));
                pairs.find(|(_, pair)| differ(pair)).map(|(key, pair)| (format!("{key:.40}"), pair))
            }
            (Value::Array(old), Value::Array(new)) => {
                let mut pairs = old.iter().zip(new).enumerate();
                pairs.find(|(_, pair)| differ(pair)).map(|(index, pair)| (index.to_string(), pair))
            }
            _ => None,
        };
        let Some((key, pair)) = inner else { break };
        path.extend([".", &key]);
        (before, after) = pair;
    }
    [before, after]
}

impl Excerpt {
    fn new([before, after]: [String; 2]) -> Self {
        let (lead, [before, after]) = {
            let same = common_bytes(before.chars(), after.chars());
            (&before[..same], [&before[same..], &after[same..]])
        };
        let same = common_bytes(before.chars().rev(), after.chars().rev());
        let (removed, trail) = before.split_at(before.len() - same);
        let lead = match lead.char_indices().nth_back(CONTEXT_CHARS - 1) {
            Some((start, _)) if start > 0 => format!("...{}", &lead[start..]),
            _ => lead.to_owned(),
        };
        let [removed, added] = [removed, &after[..after.len() - same]].map(|it| shorten(it, CHANGE_CHARS));
        Self { lead, removed, added, trail: shorten(trail, CONTEXT_CHARS) }
    }
}

fn common_bytes(one: impl Iterator<Item = char>, other: impl Iterator<Item = char>) -> usize {
    one.zip(other).take_while(|(one, other)| one == other).map(|(same, _)| same.len_utf8()).sum()
}

fn shorten(text: &str, chars: usize) -> String {
    text.char_indices().nth(chars).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.path;
        match self.change {
            Change::Edited(Some((line, column))) => {
                write!(f, "{path} changed in the sentence at line {line}, column {column}")
            }
            Change::Edited(None) | Change::Setting => write!(f, "{path} changed"),
            Change::Added => write!(f, "{path} was added"),
            Change::Removed => write!(f, "{path} was removed"),
            Change::Moved => write!(f, "{path} was moved"),
        }
    }
}
