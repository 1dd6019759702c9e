//! Which prefixes are cached, and what each request is charged for them.

use std::time::{Duration, Instant};

use super::keys::{self, CacheKeys, Key, Outline};
use super::store::Store;
use crate::{CacheCreation, CacheMiss, CacheMissKind, Diagnostics, Extra, Position, Ttl, Usage};

/// How long a reply can be named in `diagnostics.previous_message_id`.
const OUTLINE_LIFETIME: Duration = Duration::from_secs(3600);

/// The cache entries of every workspace and model. Use it in two steps: [`plan`](Self::plan) when a
/// request starts, and [`settle`](Self::settle) when its reply does.
///
/// ```
/// use std::time::Instant;
/// use antiphon_protocol::{CacheControl, CacheKeys, Estimate, Ledger, Request, Rules, Turn};
///
/// let mut request = Request::new("local", 100, [Turn::user("word ".repeat(1000))]);
/// request.cache_control = Some(CacheControl::default());
/// let tokens = Estimate::new(&request, Rules::Local);
///
/// let mut ledger = Ledger::default();
/// let mut send = |reply_id| {
///     let keys = CacheKeys::new("team", "local", &request, Rules::Local);
///     let plan = ledger.plan(&keys, Instant::now(), |position| tokens.up_to(position));
///     ledger.settle(&plan, reply_id, tokens.total(), plan.read_tokens())
/// };
/// let (first, second) = (send("msg_1"), send("msg_2"));
/// assert!(first.cache_written() > 1000 && second.cache_read() == first.cache_written());
/// ```
#[derive(Debug, Default)]
pub struct Ledger {
    prefixes: Store<Entry>,
    /// By workspace and reply: the request, and how many of its tokens were cached.
    replies: Store<(Outline, u64)>,
}

#[derive(Clone, Debug)]
struct Entry {
    tokens: u64,
    ttl: Ttl,
}

/// The end of a cached prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    /// Its last tool or block.
    pub position: Position,
    /// Its length.
    pub tokens: u64,
    /// How long it lives after each use.
    pub ttl: Ttl,
    key: Key,
}

/// What the API's rules say that a request reads and writes.
#[derive(Clone, Debug)]
pub struct CachePlan {
    /// The longest cached prefix that a marker finds.
    pub read: Option<Mark>,
    /// The marked prefixes that are long enough to cache, shortest first.
    pub marks: Vec<Mark>,
    /// The marked prefixes that are not.
    pub too_short: Vec<Mark>,
    /// The reply's `diagnostics`.
    pub diagnostics: Option<Diagnostics>,
    started: Instant,
    minimum: u64,
    workspace: Key,
    outline: Option<Outline>,
}

impl Ledger {
    /// Looks a request up at the time that it starts. `tokens_up_to` gives the length of the prompt up to
    /// and including a position, and is asked at most once for each marker.
    pub fn plan(
        &self,
        keys: &CacheKeys,
        now: Instant,
        mut tokens_up_to: impl FnMut(Position) -> u64,
    ) -> CachePlan {
        let cached = |index: usize| {
            let link = &keys.links[index];
            let Entry { tokens, ttl } = self.prefixes.get(&link.key, now)?.clone();
            Some(Mark { position: link.position, tokens, ttl, key: link.key })
        };
        let read = keys
            .markers
            .iter()
            .rev()
            .find_map(|&(marker, _)| (keys.reach(marker)..=marker).rev().find_map(cached));
        let marks = keys.markers.iter().map(|(index, ttl)| {
            let link = &keys.links[*index];
            Mark {
                position: link.position,
                tokens: tokens_up_to(link.position),
                ttl: ttl.clone(),
                key: link.key,
            }
        });
        let (marks, too_short) = marks.partition(|mark| mark.tokens >= keys.minimum);
        CachePlan {
            diagnostics: self.diagnose(keys, read.as_ref().map_or(0, |read| read.tokens), now),
            read,
            marks,
            too_short,
            started: now,
            minimum: keys.minimum,
            workspace: keys.workspace,
            outline: keys.outline,
        }
    }

    /// Makes a plan's prefixes readable by later requests, and returns [`CachePlan::usage`].
    /// Their lifetimes run from the start of the request.
    pub fn settle(
        &mut self,
        plan: &CachePlan,
        reply_id: &str,
        prompt_tokens: u64,
        reused_tokens: u64,
    ) -> Usage {
        let (now, usage) = (plan.started, plan.usage(prompt_tokens, reused_tokens));
        for mark in plan.read.iter().chain(&plan.marks) {
            // A prefix that was read is renewed as it is: a longer lifetime would have to be paid for.
            let renewed = self.prefixes.get(&mark.key, now).filter(|_| mark.tokens <= usage.cache_read());
            let entry = renewed.cloned().unwrap_or(Entry { tokens: mark.tokens, ttl: mark.ttl.clone() });
            let expires = now + entry.ttl.duration();
            self.prefixes.insert(mark.key, entry, now, expires);
        }
        if let Some(outline) = plan.outline {
            let key = keys::chain(plan.workspace, reply_id.as_bytes());
            self.replies.insert(
                key,
                (outline, usage.cache_read() + usage.cache_written()),
                now,
                now + OUTLINE_LIFETIME,
            );
        }
        usage
    }

    fn diagnose(&self, keys: &CacheKeys, read_tokens: u64, now: Instant) -> Option<Diagnostics> {
        let (kind, missed) = match self.replies.get(&keys.previous_reply?, now) {
            Some((outline, cached)) => (keys.parts_from(outline)?, Some(cached.saturating_sub(read_tokens))),
            None => (CacheMissKind::PreviousMessageNotFound, None),
        };
        let cache_missed_input_tokens = missed.filter(|_| kind != CacheMissKind::Unavailable);
        let reason = CacheMiss { kind, cache_missed_input_tokens, extra: Extra::default() };
        Some(Diagnostics { cache_miss_reason: Some(reason), extra: Extra::default() })
    }
}

impl CachePlan {
    /// The length of the prefix that the rules say is read.
    pub fn read_tokens(&self) -> u64 {
        self.read.as_ref().map_or(0, |read| read.tokens)
    }

    /// The usage of the prompt, given how many of its tokens the backend really reused. The three input
    /// counts add up to `prompt_tokens`, and what was computed again counts as written, not read.
    pub fn usage(&self, prompt_tokens: u64, reused_tokens: u64) -> Usage {
        let marked = |mark: &Mark| mark.tokens.min(prompt_tokens);
        let read =
            self.read_tokens().min(reused_tokens).min(self.marks.iter().map(marked).max().unwrap_or(0));
        self.split(prompt_tokens, if read >= self.minimum { read } else { 0 }, marked)
    }

    /// The usage of a prompt that was planned on an `estimate` of its size, and that an engine with a cache
    /// of its own has since counted. What the engine had `cached` counts as read, marked or not, and the
    /// rest of the marked prefix as written.
    pub fn measured_usage(&self, estimate: u64, prompt_tokens: u64, cached: u64) -> Usage {
        self.split(prompt_tokens, cached.min(prompt_tokens), |mark| {
            let tokens = (mark.tokens.saturating_mul(prompt_tokens) / estimate.max(1)).min(prompt_tokens);
            if tokens >= self.minimum { tokens } else { 0 }
        })
    }

    fn split(&self, prompt_tokens: u64, read: u64, length: impl Fn(&Mark) -> u64) -> Usage {
        let cached = self.marks.iter().map(&length).fold(read, u64::max);
        let hourly = self.marks.iter().filter(|mark| mark.ttl == Ttl::OneHour);
        let for_an_hour = hourly.map(&length).fold(read, u64::max);
        Usage {
            cache_read_input_tokens: Some(read),
            cache_creation_input_tokens: Some(cached - read),
            cache_creation: Some(CacheCreation {
                ephemeral_1h_input_tokens: for_an_hour - read,
                ephemeral_5m_input_tokens: cached - for_an_hour,
                extra: Extra::default(),
            }),
            ..Usage::new(prompt_tokens - cached, 0)
        }
    }
}
