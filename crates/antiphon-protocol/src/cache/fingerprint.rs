//! A request as hashes and sizes: enough to recognise its conversation later, and to say where another
//! request parts from it, without keeping what it says.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::keys::{self, CacheKeys};
use super::layout::{self, Item, Tier};
use crate::{Estimate, Position, Request, Role, Rules, Tool, Ttl};

/// How much of the system text is told apart sentence by sentence.
const MAX_SENTENCES: usize = 2000;
/// How many of a request's last blocks are looked for in a request that may continue it.
const TAIL: usize = 16;
/// How many of the latest conversations may be a new one's sibling.
const SIBLINGS: usize = 32;

/// What is remembered of a request in order to explain the cache misses of later ones.
///
/// ```
/// use antiphon_protocol::{CacheKeys, Fingerprint, Request, Rules, Turn};
///
/// let [first, second] = ["Be brief.\nIt is 9:00.", "Be brief.\nIt is 9:01."].map(|system| {
///     let request = Request { system: Some(system.into()), ..Request::new("m", 9, [Turn::user("Hi")]) };
///     Fingerprint::new(&CacheKeys::new("", "m", &request, Rules::Local), "m", &request, Rules::Local)
/// });
/// let difference = second.difference(&first).map(|it| it.to_string());
/// assert_eq!(difference.as_deref(), Some("system.0 changed in the sentence at line 2, column 1"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Fingerprint {
    pub(super) parts: Vec<Print>,
    /// Those of the system blocks, in order.
    pub(super) sentences: Vec<Sentence>,
    /// The hashes of all parts and sentences, sorted.
    hashes: Vec<u64>,
    /// The content of each part as JSON, if it is kept.
    pub(super) contents: Vec<Box<str>>,
    pub(super) markers: Vec<Marker>,
    /// The index of the first block of `messages`.
    pub(super) opening: usize,
    pub(super) minimum: u64,
    /// Whether it offers a tool that the server runs.
    pub(super) has_server_tool: bool,
    has_reply: bool,
}

/// One part of the prompt.
#[derive(Clone, Copy, Debug)]
pub(super) struct Print {
    pub tier: Tier,
    pub place: Place,
    pub hash: u64,
    /// An estimate of the tokens up to and including it.
    pub end: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Setting(&'static str),
    At(Position),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sentence {
    pub part: usize,
    pub hash: u64,
    pub chars: usize,
    pub line: usize,
    pub column: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Marker {
    pub part: usize,
    pub position: Position,
    pub ttl: Ttl,
    /// The first part that its look-back reaches.
    pub reach: usize,
}

/// What an earlier request is to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// The one before it in the same conversation.
    Predecessor,
    /// From another conversation with much the same tools and system prompt.
    Sibling,
}

impl Fingerprint {
    /// Takes the hashes that `keys` has of the same request, so that a marked prompt is not read twice.
    pub fn new(keys: &CacheKeys, model: &str, request: &Request, rules: Rules) -> Self {
        let has_reply = request.messages.iter().any(|turn| turn.role == Role::Assistant);
        let has_server_tool = request.tools().iter().any(is_run_by_the_server);
        let mut this = Self { minimum: keys.minimum, has_server_tool, has_reply, ..Self::default() };
        let (estimate, mut end, mut linked) = (Estimate::new(request, rules), 0, Vec::new());
        for (index, part) in layout::parts(model, request, rules).enumerate() {
            let digest = keys.digests.get(index).copied().unwrap_or_else(|| keys::digest(&part.item));
            let place = match part.item {
                Item::Setting(name, _) => {
                    this.opening = index + 1;
                    Place::Setting(name)
                }
                Item::Tool(position, _) | Item::Block(position, ..) => {
                    end = estimate.up_to(position);
                    linked.push(index);
                    Place::At(position)
                }
            };
            if let Item::Block(Position::System(_), block, ..) = part.item {
                this.add_sentences(index, block.as_text().unwrap_or_default());
            }
            this.parts.push(Print { tier: part.tier, place, hash: u128::from_le_bytes(digest) as u64, end });
        }
        this.markers = Vec::from_iter(keys.markers.iter().map(|(link, ttl)| Marker {
            part: linked[*link],
            position: keys.links[*link].position,
            ttl: ttl.clone(),
            reach: linked[keys.reach(*link)],
        }));
        let sentences = this.sentences.iter().map(|sentence| sentence.hash);
        this.hashes = this.parts.iter().map(|part| part.hash).chain(sentences).collect();
        this.hashes.sort_unstable();
        this.parts.shrink_to_fit();
        this.sentences.shrink_to_fit();
        this
    }

    /// Keeps the prompt itself too, so that a difference comes with an excerpt.
    #[must_use]
    pub fn with_text(self, model: &str, request: &Request, rules: Rules) -> Self {
        let contents =
            layout::parts(model, request, rules).map(|part| part.item.content().to_string().into());
        Self { contents: contents.collect(), ..self }
    }

    fn add_sentences(&mut self, part: usize, text: &str) {
        let (mut line, mut column) = (1, 1);
        for sentence in text.split_inclusive(['\n', '.', '。']).take(MAX_SENTENCES - self.sentences.len()) {
            let (mut hasher, chars) = (DefaultHasher::new(), sentence.chars().count());
            sentence.hash(&mut hasher);
            self.sentences.push(Sentence { part, hash: hasher.finish(), chars, line, column });
            (line, column) = if sentence.ends_with('\n') { (line + 1, 1) } else { (line, column + chars) };
        }
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        let contents: usize = self.contents.iter().map(|text| size_of_val(text) + text.len()).sum();
        let lists = [
            size_of_val(&*self.parts),
            size_of_val(&*self.sentences),
            size_of_val(&*self.hashes),
            size_of_val(&*self.markers),
        ];
        size_of::<Self>() + contents + lists.iter().sum::<usize>()
    }

    /// Which of the latest requests of some conversations, newest first, this one is best compared with.
    ///
    /// A predecessor is known by its messages alone, so a change of model, tools or system prompt does
    /// not start a new conversation. Nor does dropping or editing old messages.
    pub fn nearest<'a, Id: Copy>(
        &self,
        latest: impl Iterator<Item = (Id, &'a Self)> + Clone,
    ) -> Option<(Id, Relation)> {
        let mut best = (0, None);
        for (id, earlier) in latest.clone() {
            match self.continues(earlier) {
                TAIL => return Some((id, Relation::Predecessor)),
                blocks if blocks > best.0 => best = (blocks, Some((id, Relation::Predecessor))),
                _ => {}
            }
        }
        best.1.or_else(|| {
            // The first part is the model.
            let mut recent = latest.take(SIBLINGS).filter(|(_, it)| it.parts[0].hash == self.parts[0].hash);
            let closest = recent.clone().min_by_key(|(_, it)| self.parts.len() - self.shared_parts(it))?;
            let is_exact = self.shared_parts(closest.1) >= self.opening;
            let (id, _) = if is_exact { closest } else { recent.find(|(_, it)| self.resembles(it))? };
            Some((id, Relation::Sibling))
        })
    }

    /// How many of the last blocks of `earlier` this one has, if that makes it the next request.
    fn continues(&self, earlier: &Self) -> usize {
        let blocks = &earlier.parts[earlier.opening..];
        let tail = &blocks[blocks.len().saturating_sub(TAIL)..];
        // Without a reply in it, a request can only be the same one sent again.
        let may_lack = match self.has_reply {
            true => tail.len().saturating_sub(1) / 2,
            false if blocks.len() == self.parts.len() - self.opening => 0,
            false => return 0,
        };
        let lacks = tail.iter().filter(|block| !self.holds(block.hash)).take(may_lack + 1).count();
        if lacks > may_lack { 0 } else { tail.len() - lacks }
    }

    /// Whether four fifths of the tools and system text are the same.
    fn resembles(&self, earlier: &Self) -> bool {
        let repeated: u64 = (0..earlier.opening).map(|part| earlier.tokens_repeated(part, self)).sum();
        5 * repeated > 4 * self.tokens_before(self.opening).max(earlier.tokens_before(earlier.opening))
    }

    pub(super) fn holds(&self, hash: u64) -> bool {
        self.hashes.binary_search(&hash).is_ok()
    }

    /// The length of the common prefix.
    pub(super) fn shared_parts(&self, other: &Self) -> usize {
        self.parts.iter().zip(&other.parts).take_while(|(one, other)| one.hash == other.hash).count()
    }

    pub(super) fn tokens_before(&self, part: usize) -> u64 {
        self.parts[..part].last().map_or(0, |last| last.end)
    }

    pub(super) fn sentences_of(&self, part: usize) -> &[Sentence] {
        let start = |part| self.sentences.partition_point(|sentence| sentence.part < part);
        &self.sentences[start(part)..start(part + 1)]
    }

    /// How many tokens of a part `later` has too, wherever it has them.
    pub(super) fn tokens_repeated(&self, part: usize, later: &Self) -> u64 {
        let tokens = self.parts[part].end - self.tokens_before(part);
        if later.holds(self.parts[part].hash) {
            return tokens;
        }
        let sentences = self.sentences_of(part).iter();
        let all: usize = sentences.clone().map(|sentence| sentence.chars).sum();
        let same: usize = sentences.filter(|it| later.holds(it.hash)).map(|it| it.chars).sum();
        tokens * same as u64 / all.max(1) as u64
    }
}

fn is_run_by_the_server(tool: &Tool) -> bool {
    let Tool::Builtin(tool) = tool else { return false };
    !["bash_", "computer_", "memory_", "text_editor_"].iter().any(|kind| tool.kind.starts_with(kind))
}

impl Place {
    pub fn position(self) -> Option<Position> {
        match self {
            Self::Setting(_) => None,
            Self::At(position) => Some(position),
        }
    }
}
