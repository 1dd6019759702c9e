//! Why a request paid again for tokens that an earlier one had sent.
//!
//! The two replies' `usage` says whether it did, so this holds for any server; their fingerprints say why.
//! What the later request repeats falls into three stretches, each with causes of its own: the prefix
//! that the earlier one cached, the rest of their common prefix, and all that follows the first difference.

use std::fmt;
use std::time::Duration;

use super::difference::{Change, Difference};
use super::fingerprint::{Fingerprint, Marker, Relation};
use super::keys::LOOK_BACK;
use super::layout::Tier;
use crate::{Position, Ttl, Usage};

/// Fewer tokens than this are not worth a reader's attention.
const NOTICEABLE: u64 = 256;

/// Tokens that were sent before, and not read from the cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Miss {
    /// How many. It is an estimate unless they reach to the earlier request's last marker.
    pub tokens: u64,
    /// Why.
    pub cause: Cause,
}

/// Why tokens were not read. It displays as a sentence.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// They follow a change.
    Changed {
        /// The change.
        difference: Difference,
        /// Whether the earlier request had any marker.
        marked: bool,
    },
    /// No marker covers the prefix that ends here.
    Unmarked(Position),
    /// The marked prefix is under the model's minimum.
    TooShort {
        /// Its end.
        position: Position,
        /// Its length.
        tokens: u64,
        /// The shortest that is cached.
        minimum: u64,
    },
    /// The entry had outlived its lifetime.
    Expired {
        /// That lifetime.
        ttl: Ttl,
        /// The time between the two requests.
        idle: Duration,
    },
    /// No marker looks back as far as the entry that ends here.
    OutOfReach(Position),
    /// The entry was still being written.
    Concurrent,
    /// By the rules, the prefix that ends here should have been read.
    Unexplained(Position),
}

/// How a request stands to an earlier one, in constant space. Sizes are the earlier one's estimates.
#[derive(Clone, Debug)]
pub struct Comparison {
    difference: Option<Difference>,
    /// The last marker inside the common prefix.
    entry: Option<Entry>,
    /// The end of the common prefix.
    shared: Option<(Position, u64)>,
    /// The common prefix, and what is sent again after it.
    repeated: u64,
    /// Up to the last marker.
    marked: Option<u64>,
    total: u64,
    minimum: u64,
    has_server_tool: bool,
}

#[derive(Clone, Debug)]
struct Entry {
    marker: Marker,
    tokens: u64,
    /// Whether the later request's next marker finds it; `None` if it has none from there on.
    in_reach: Option<bool>,
}

/// What became of the earlier request.
#[derive(Clone, Copy, Debug)]
pub struct Earlier<'a> {
    /// Its reply's usage.
    pub usage: &'a Usage,
    /// How long before the later one it started.
    pub age: Duration,
    /// Whether its reply had begun by then.
    pub answered: bool,
}

impl Fingerprint {
    /// Compares this request with an earlier one.
    pub fn compare(&self, earlier: &Self, relation: Relation) -> Comparison {
        let shared = self.shared_parts(earlier);
        // Messages that two conversations both have, after they have parted, are chance.
        let end = if relation == Relation::Sibling { earlier.opening } else { earlier.parts.len() };
        let repeated: u64 = (shared..end).map(|part| earlier.tokens_repeated(part, self)).sum();
        let entry = earlier.markers.iter().rfind(|marker| marker.part < shared).map(|marker| Entry {
            marker: marker.clone(),
            tokens: earlier.parts[marker.part].end,
            in_reach: self.markers.iter().find(|it| it.part >= marker.part).map(|it| it.reach <= marker.part),
        });
        Comparison {
            difference: self.difference(earlier),
            entry,
            shared: earlier.parts[..shared].iter().rev().find_map(|it| Some((it.place.position()?, it.end))),
            repeated: earlier.tokens_before(shared) + repeated,
            marked: earlier.markers.last().map(|marker| earlier.parts[marker.part].end),
            total: earlier.tokens_before(earlier.parts.len()),
            minimum: earlier.minimum,
            has_server_tool: earlier.has_server_tool,
        }
    }
}

impl Comparison {
    /// The misses of the later request, whose reply had `usage`, in prompt order. They do not overlap.
    pub fn misses(&self, earlier: Earlier, usage: &Usage) -> Vec<Miss> {
        let ruler = Ruler::new(self, earlier.usage);
        let (mut misses, mut covered) = (Vec::new(), usage.cache_read());
        let mut add = |estimate: u64, cause: Cause| {
            let end = ruler.tokens(estimate);
            let tokens = end.min(usage.prompt_tokens()).saturating_sub(covered);
            covered += tokens;
            // A marker that does nothing is worth knowing of, however little it covers.
            let least = if let Cause::TooShort { .. } = cause { 1 } else { NOTICEABLE };
            if tokens >= least.max(ruler.doubt(end)) {
                misses.push(Miss { tokens, cause });
            }
        };
        if let Some(entry) = &self.entry {
            add(entry.tokens, self.unread(entry, &ruler, earlier));
        }
        let is_cacheable = |estimate: u64| ruler.tokens(estimate) >= self.minimum;
        if let Some((position, tokens)) = self.shared.filter(|(_, tokens)| is_cacheable(*tokens)) {
            add(tokens, Cause::Unmarked(position));
        }
        if let Some(difference) = self.difference.clone().filter(|_| is_cacheable(self.repeated))
            && self.repeated > self.shared.map_or(0, |(_, tokens)| tokens)
        {
            add(self.repeated, Cause::Changed { difference, marked: self.marked.is_some() });
        }
        misses
    }

    /// Why a prefix that both requests have, and that the earlier one marked, would not be read.
    fn unread(&self, entry: &Entry, ruler: &Ruler, earlier: Earlier) -> Cause {
        let (Marker { position, ttl, .. }, tokens) = (entry.marker.clone(), ruler.tokens(entry.tokens));
        match entry.in_reach {
            _ if tokens < self.minimum => Cause::TooShort { position, tokens, minimum: self.minimum },
            None => Cause::Unmarked(position),
            _ if earlier.age >= ttl.duration() => Cause::Expired { ttl, idle: earlier.age },
            Some(false) => Cause::OutOfReach(position),
            _ if !earlier.answered => Cause::Concurrent,
            _ => Cause::Unexplained(position),
        }
    }
}

/// Turns estimates into tokens, by the points of the earlier prompt whose true size `usage` gives: its
/// start, its last marker and its end. Each is an estimate with its true size.
struct Ruler([(u64, u64); 3]);

impl Ruler {
    fn new(comparison: &Comparison, usage: &Usage) -> Self {
        // Each run of such a tool adds the whole prompt to `usage` again, so the estimates have to stand.
        if comparison.has_server_tool {
            return Self([(0, 0), (0, 0), (u64::MAX, u64::MAX)]);
        }
        let cached = usage.prompt_tokens() - usage.input_tokens;
        let marker = comparison.marked.filter(|_| cached > 0).map_or((0, 0), |marked| (marked, cached));
        Self([(0, 0), marker, (comparison.total, usage.prompt_tokens())])
    }

    fn tokens(&self, estimate: u64) -> u64 {
        let [start, marker, end] = self.0;
        let (from, to) = if estimate <= marker.0 { (start, marker) } else { (marker, end) };
        let share = (estimate - from.0) as f64 / (to.0 - from.0).max(1) as f64;
        from.1.saturating_add(((to.1 - from.1) as f64 * share).round() as u64)
    }

    /// How far a size may be off: by half its distance from the nearest that is known.
    fn doubt(&self, tokens: u64) -> u64 {
        self.0.iter().map(|(_, known)| known.abs_diff(tokens) / 2).min().unwrap_or(0)
    }
}

impl Cause {
    /// A name of a few words.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Changed { difference, .. } => match (difference.change, difference.tier) {
                (Change::Setting, _) => "Setting changed",
                (_, Tier::Tools) => "Tools changed",
                (_, Tier::System) => "System prompt changed",
                (_, Tier::Messages) => "History changed",
            },
            Self::Unmarked(_) => "No marker",
            Self::TooShort { .. } => "Too short to cache",
            Self::Expired { .. } => "Expired",
            Self::OutOfReach(_) => "Beyond the look-back",
            Self::Concurrent => "Sent too soon",
            Self::Unexplained(_) => "Entry gone",
        }
    }

    /// What to do about it.
    pub fn advice(&self) -> String {
        match self {
            Self::Changed { difference, marked } => {
                let advice = match (difference.change, difference.tier) {
                    (Change::Setting, _) => "Keep this setting the same from one request to the next.",
                    (_, Tier::Tools) => {
                        "Send the same tools in the same order, or defer those that come and go."
                    }
                    (_, Tier::System) => {
                        "Move what varies, such as the time or an id, into the newest message."
                    }
                    (_, Tier::Messages) => {
                        "Only add to a conversation, or edit it seldom and in large steps."
                    }
                };
                format!("{advice}{}", if *marked { "" } else { " Then add a cache_control marker." })
            }
            Self::Unmarked(position) => format!("Put a cache_control marker on {position}."),
            Self::TooShort { .. } => "Put the marker later, after more of what stays the same.".into(),
            Self::Expired { ttl: Ttl::OneHour, .. } => "Renew it within the hour, with max_tokens: 0.".into(),
            Self::Expired { .. } => r#"Give the marker "ttl": "1h" if such pauses are usual."#.into(),
            Self::OutOfReach(position) => format!("Keep a marker on {position}."),
            Self::Concurrent => "Wait for the first reply to begin, then send the others.".into(),
            Self::Unexplained(_) => {
                "It was evicted or never kept, or another replica or account has it.".into()
            }
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed { difference, .. } => {
                let lost = match difference.tier {
                    Tier::Tools => "the tools tier and all that follows",
                    Tier::System => "the system tier and the messages",
                    Tier::Messages => "the messages tier from there on",
                };
                write!(f, "{difference}, which loses {lost}.")
            }
            Self::Unmarked(position) => {
                write!(f, "The prefix up to {position} was sent again, but is not marked in both requests.")
            }
            Self::TooShort { position, tokens, minimum } => write!(
                f,
                "The prefix up to {position} is about {tokens} tokens, and one under {minimum} is not cached."
            ),
            Self::Expired { ttl, idle } => {
                let (minutes, seconds) = (idle.as_secs() / 60, idle.as_secs() % 60);
                write!(f, "The entry lives for {ttl}, and was last used {minutes}m {seconds}s before.")
            }
            Self::OutOfReach(position) => write!(
                f,
                "The prefix up to {position} is cached, but every later marker is beyond the look-back of \
                 {LOOK_BACK} blocks."
            ),
            Self::Concurrent => f.write_str("The request that writes this prefix had not begun its reply."),
            Self::Unexplained(position) => {
                write!(f, "The prefix up to {position} is unchanged, marked and recent, yet was not read.")
            }
        }
    }
}
