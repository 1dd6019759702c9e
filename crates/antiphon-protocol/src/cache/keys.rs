//! Hashes the prefixes of a request.

use serde_json::Value;

use super::layout::{self, Item, Tier};
use crate::{Block, CacheMissKind, Position, Request, Rules, Ttl};

/// The shortest prefix that a local model caches, as on the newest Claude models.
const LOCAL_MINIMUM: u64 = 512;
/// The minimum assumed for a Claude model that is not in the table.
const GENERAL_MINIMUM: u64 = 1024;
/// How many positions a marker searches, counting its own.
pub(super) const LOOK_BACK: usize = 20;

/// A hash of a workspace and all that comes before some point in a prompt.
pub(super) type Key = [u8; 16];

/// A request reduced to what the [`Ledger`](super::Ledger) needs. Making one reads the whole prompt, so
/// it is a step of its own that needs no lock on the ledger.
#[derive(Clone, Debug, Default)]
pub struct CacheKeys {
    pub(super) minimum: u64,
    /// Every tool and block, in prompt order.
    pub(super) links: Vec<Link>,
    /// The hash of each part by itself, settings included, if the prompt was read.
    pub(super) digests: Vec<Key>,
    /// Each marker, with the index of its link.
    pub(super) markers: Vec<(usize, Ttl)>,
    pub(super) workspace: Key,
    /// Present if the request asks for diagnostics.
    pub(super) outline: Option<Outline>,
    pub(super) previous_reply: Option<Key>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub position: Position,
    pub key: Key,
    /// Counts positions as the look-back does, where a run of calls or of results is one.
    pub step: usize,
}

/// Enough of a request, in constant space, to say later in which tier another parts from it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outline {
    model: Key,
    tools: Key,
    system: Key,
    settings: Key,
    /// The index and key of the last link.
    end: Option<(usize, Key)>,
}

pub(super) fn chain(key: Key, bytes: &[u8]) -> Key {
    let hash = blake3::Hasher::new().update(&key).update(bytes).finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
}

pub(super) fn digest(item: &Item) -> Key {
    let mut bytes = Vec::new();
    spell(&item.content(), &mut bytes);
    chain(Key::default(), &bytes)
}

/// Writes a value so that no other is written alike. Unlike JSON, this need not search text for escapes.
fn spell(value: &Value, bytes: &mut Vec<u8>) {
    fn part(bytes: &mut Vec<u8>, kind: u8, length: usize, text: &str) {
        bytes.push(kind);
        bytes.extend_from_slice(&(length as u64).to_le_bytes());
        bytes.extend_from_slice(text.as_bytes());
    }
    match value {
        Value::String(text) => part(bytes, b'"', text.len(), text),
        Value::Array(items) => {
            part(bytes, b'[', items.len(), "");
            items.iter().for_each(|item| spell(item, bytes));
        }
        Value::Object(object) => {
            part(bytes, b'{', object.len(), "");
            for (key, value) in object {
                part(bytes, b':', key.len(), key);
                spell(value, bytes);
            }
        }
        scalar => {
            let text = scalar.to_string();
            part(bytes, b'=', text.len(), &text);
        }
    }
}

impl CacheKeys {
    /// The keys of a request from `workspace`. `model` is the one that answers, whatever alias was asked for.
    pub fn new(workspace: &str, model: &str, request: &Request, rules: Rules) -> Self {
        let minimum = match rules {
            Rules::Claude(model) => model.cache_minimum,
            Rules::General => GENERAL_MINIMUM,
            Rules::Local => LOCAL_MINIMUM,
        };
        let workspace = chain(Key::default(), workspace.as_bytes());
        let mut keys = Self { minimum, workspace, ..Self::default() };
        let markers = request.markers();
        if markers.is_empty() && request.diagnostics.is_none() {
            return keys;
        }
        let outline = keys.link(model, request, rules);
        if let Some(diagnostics) = &request.diagnostics {
            keys.outline = Some(outline);
            keys.previous_reply =
                diagnostics.previous_message_id.as_ref().map(|id| chain(workspace, id.as_bytes()));
        }
        // A marker on a web tool or a deferred one, which stand elsewhere, marks the tools before it.
        let link_of = |at| keys.links.partition_point(|link| link.position <= at).checked_sub(1);
        keys.markers = markers.into_iter().filter_map(|(at, ttl)| Some((link_of(at)?, ttl))).collect();
        keys
    }

    /// The shortest prefix that is cached, in tokens.
    pub fn minimum(&self) -> u64 {
        self.minimum
    }

    /// The first link that a marker on `link` looks back to.
    pub(super) fn reach(&self, link: usize) -> usize {
        self.links.partition_point(|it| it.step + LOOK_BACK <= self.links[link].step)
    }

    fn link(&mut self, model: &str, request: &Request, rules: Rules) -> Outline {
        let speed = chain(self.workspace, &[u8::from(layout::is_fast(request))]);
        let mut outline = Outline { model: chain(speed, model.as_bytes()), ..Outline::default() };
        let (mut key, mut step, mut run) = (self.workspace, 0, None);
        for part in layout::parts(model, request, rules) {
            let digest = digest(&part.item);
            self.digests.push(digest);
            key = chain(key, &digest);
            match (part.tier, &part.item) {
                (Tier::Tools, _) => outline.tools = key,
                (Tier::System, _) => outline.system = key,
                (Tier::Messages, Item::Setting(..)) => outline.settings = key,
                (Tier::Messages, _) => outline.end = Some((self.links.len(), key)),
            }
            let Some(position) = part.item.position() else { continue };
            let previous_run = std::mem::replace(
                &mut run,
                match part.item {
                    Item::Block(_, block @ (Block::ToolUse(_) | Block::ToolResult(_)), ..) => {
                        Some(block.tag())
                    }
                    _ => None,
                },
            );
            step += usize::from(run.is_none() || run != previous_run);
            self.links.push(Link { position, key, step });
        }
        outline
    }

    /// Where this request parts from an earlier one; `None` if it only adds to it.
    pub(super) fn parts_from(&self, previous: &Outline) -> Option<CacheMissKind> {
        let this = self.outline.as_ref()?;
        let extends =
            previous.end.is_none_or(|(index, key)| self.links.get(index).is_some_and(|it| it.key == key));
        let stages = [
            (this.model == previous.model, CacheMissKind::ModelChanged),
            (this.tools == previous.tools, CacheMissKind::ToolsChanged),
            (this.system == previous.system, CacheMissKind::SystemChanged),
            (this.settings == previous.settings, CacheMissKind::Unavailable),
            (extends, CacheMissKind::MessagesChanged),
        ];
        stages.into_iter().find(|(same, _)| !same).map(|(_, kind)| kind)
    }
}
