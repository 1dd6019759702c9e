//! Turns a rendered prompt into tokens, so that only the template makes control tokens.
//!
//! Request text is [hidden](Tokenizer::hide) before the template sees it. What is left of a control
//! token's spelling after rendering must then be the template's own.

use std::collections::HashMap;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use llguidance::toktrie::TokTrie;
use serde_json::Value;

use super::{family, marks};
use crate::Token;
use crate::error::{Doing, Error};

/// Starts the bytes of a markup token. It never occurs in UTF-8, so text cannot imitate one.
pub(super) const MARKUP: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

/// llama.cpp's regular expressions recurse once per character of a word, so they get this much at a time.
const CHUNK_BYTES: usize = 2048;

/// How far past the window an oversized prompt is still counted exactly.
const EXACT_OVERFLOW_TOKENS: usize = 65_536;

/// What the chat layer needs from a model's vocabulary.
pub(crate) trait Vocab: Send + Sync {
    fn size(&self) -> Token;
    fn entry(&self, token: Token) -> Entry;
    fn bos(&self) -> Option<Token>;
    fn eos(&self) -> Option<Token>;
    /// Whether every prompt must begin with [`bos`](Vocab::bos).
    fn starts_with_bos(&self) -> bool;
    /// Makes no control tokens, but does make added ones, and may put a space in front of `text`.
    fn tokenize(&self, text: &str) -> Vec<Token>;
}

/// One token of a vocabulary.
#[derive(Clone, Default)]
pub(crate) struct Entry {
    pub bytes: Vec<u8>,
    pub kind: Kind,
    pub ends_reply: bool,
    pub eats_space_before: bool,
    pub eats_space_after: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Text,
    /// Matched whole wherever it is spelled: markup such as `<think>`, but also runs of spaces.
    Added,
    Control,
}

/// A stretch of template output or of a family's syntax.
pub(super) enum Segment<'a> {
    Text(&'a str),
    Markup(Token),
}

/// A tokenised prompt.
pub(super) struct Encoded {
    pub tokens: Vec<Token>,
    /// For each marked place, how many leading tokens nothing after it can change.
    pub places: HashMap<usize, usize>,
}

pub(super) struct Tokenizer {
    vocab: Arc<dyn Vocab>,
    /// Every token's bytes in a row, and where each starts.
    bytes: Vec<u8>,
    starts: Vec<usize>,
    markup: Vec<(Token, Entry)>,
    /// Finds the spellings of `markup`, in that order.
    spellings: AhoCorasick,
    /// Finds whatever request text must not show to the template.
    sensitive: AhoCorasick,
    /// The tokens of [`Self::GUARD`], if the vocabulary puts a space in front of every text.
    guard: Option<Vec<Token>>,
    pub ends: Vec<Token>,
}

impl Tokenizer {
    /// Merges with nothing, so it can take the space that SentencePiece puts first.
    const GUARD: &str = "\u{2}";

    pub fn new(vocab: Arc<dyn Vocab>, template: &str) -> Result<Self, Error> {
        let (mut bytes, mut starts, mut markup, mut ends) = (Vec::new(), vec![0], Vec::new(), Vec::new());
        for token in 0..vocab.size() {
            let entry = vocab.entry(token);
            ends.extend(entry.ends_reply.then_some(token));
            if is_markup(&entry, template) {
                bytes.push(MARKUP);
                bytes.extend(&entry.bytes);
                markup.push((token, entry));
            } else if !entry.bytes.contains(&MARKUP) {
                bytes.extend(&entry.bytes);
            }
            starts.push(bytes.len());
        }
        let spelled = || markup.iter().map(|(_, entry)| entry.bytes.as_slice());
        let others = marks::ALL.iter().chain(family::TAGS).map(|text| text.as_bytes());
        let index = |patterns: Vec<&[u8]>| {
            let built = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns);
            built.doing(|| "cannot index the model's control tokens".to_owned())
        };
        let (spellings, sensitive) = (index(spelled().collect())?, index(spelled().chain(others).collect())?);
        let adds_space = vocab.tokenize("a").first().is_some_and(|&a| vocab.entry(a).bytes.starts_with(b" "));
        let guard = adds_space.then(|| vocab.tokenize(Self::GUARD));
        Ok(Self { vocab, bytes, starts, markup, spellings, sensitive, guard, ends })
    }

    /// The spelling of the tokens that begin and end a sequence, which templates may write.
    pub fn bos_and_eos(&self) -> [String; 2] {
        let spelling = |token| String::from_utf8_lossy_owned(self.vocab.entry(token).bytes);
        [self.vocab.bos(), self.vocab.eos()].map(|token| token.map_or_default(spelling))
    }

    pub fn size(&self) -> Token {
        self.vocab.size()
    }

    /// A token's bytes, after [`MARKUP`] if it is markup.
    pub fn bytes(&self, token: Token) -> &[u8] {
        &self.bytes[self.starts[token as usize]..self.starts[token as usize + 1]]
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.markup_entry(token).is_some_and(|entry| entry.kind == Kind::Control)
    }

    fn markup_entry(&self, token: Token) -> Option<&Entry> {
        self.markup.binary_search_by_key(&token, |(token, _)| *token).ok().map(|at| &self.markup[at].1)
    }

    /// Whether text after a control token starts with a space that nobody wrote.
    pub fn adds_space(&self) -> bool {
        self.guard.is_some()
    }

    /// Makes request text inert.
    pub fn hide(&self, mut text: &str) -> String {
        let mut hidden = String::with_capacity(text.len());
        while let Some(found) = self.sensitive.find(text) {
            hidden.push_str(&text[..found.start()]);
            let mut rest = text[found.start()..].chars();
            rest.next().into_iter().for_each(|first| marks::hide(first, &mut hidden));
            text = rest.as_str();
        }
        hidden + text
    }

    pub fn hide_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.hide(text).into(),
            Value::Array(items) => items.iter().map(|item| self.hide_json(item)).collect(),
            Value::Object(members) => {
                members.iter().map(|(k, v)| (self.hide_key(k), self.hide_json(v))).collect()
            }
            other => other.clone(),
        }
    }

    /// Some templates make XML tags of keys, which would complete a key such as `|im_end|`.
    fn hide_key(&self, key: &str) -> String {
        let mut hidden = String::new();
        if self.sensitive.is_match(&format!("<{key}></{key}>")) {
            key.chars().for_each(|character| marks::hide(character, &mut hidden));
            return hidden;
        }
        key.to_owned()
    }

    /// Splits text that the template or a family wrote at its markup tokens.
    pub fn segments<'a>(&self, text: &'a str) -> Vec<Segment<'a>> {
        let (mut segments, mut done) = (Vec::new(), 0);
        for found in self.spellings.find_iter(text) {
            segments.extend((done < found.start()).then(|| Segment::Text(&text[done..found.start()])));
            segments.push(Segment::Markup(self.markup[found.pattern().as_usize()].0));
            done = found.end();
        }
        segments.extend((done < text.len()).then(|| Segment::Text(&text[done..])));
        segments
    }

    /// The tokens with which a model writes a piece of its family's syntax.
    pub fn syntax_tokens(&self, syntax: &str) -> Vec<Token> {
        let tokens = |segment| match segment {
            Segment::Text(text) => self.continuation(text),
            Segment::Markup(token) => vec![token],
        };
        self.segments(syntax).into_iter().flat_map(tokens).collect()
    }

    /// The bytes of those tokens.
    pub fn syntax_bytes(&self, syntax: &str) -> Vec<u8> {
        let bytes = |segment| match segment {
            Segment::Text(text) => text.as_bytes(),
            Segment::Markup(token) => self.bytes(token),
        };
        self.segments(syntax).into_iter().flat_map(bytes).copied().collect()
    }

    /// Tokenises text that continues other text. No markup comes of it.
    pub fn continuation(&self, text: &str) -> Vec<Token> {
        self.chunks(text).flat_map(|chunk| self.tokenize_chunk(chunk, false)).collect()
    }

    fn tokenize_chunk(&self, chunk: &str, is_first: bool) -> Vec<Token> {
        match &self.guard {
            Some(guard) if !is_first => {
                self.vocab.tokenize(&[Self::GUARD, chunk].concat()).into_iter().skip(guard.len()).collect()
            }
            _ => self.vocab.tokenize(chunk),
        }
    }

    /// Cuts text into short pieces, none of which spells an added markup token.
    fn chunks<'a>(&self, mut text: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::from_fn(move || {
            let chunk = if text.len() > CHUNK_BYTES { &text[..word_end_in_chunk(text)] } else { text };
            let mut spelled = self.spellings.find_iter(chunk);
            let added = spelled.find(|found| self.markup[found.pattern().as_usize()].1.kind == Kind::Added);
            let end = added.map_or(chunk.len(), |found| chunk.ceil_char_boundary(found.start() + 1));
            let (chunk, rest) = text.split_at(end);
            text = rest;
            (end > 0).then_some(chunk)
        })
    }

    /// Tokenises a rendered prompt, or says how many tokens it has if that is above `limit`.
    /// Far above the limit the count is extrapolated, so that the answer stays quick.
    pub fn encode(&self, rendered: &str, limit: usize) -> Result<Encoded, usize> {
        let segments = self.segments(rendered);
        let markup_at = |index: usize| match segments.get(index) {
            Some(Segment::Markup(token)) => Some(*token),
            _ => None,
        };
        let entry_at = |index| markup_at(index).and_then(|token| self.markup_entry(token));
        let bos = self.vocab.bos().filter(|&bos| self.vocab.starts_with_bos() && markup_at(0) != Some(bos));
        let (mut tokens, mut places) = (Vec::from_iter(bos), HashMap::new());
        // The text between turns repeats, and llama.cpp compiles its regular expressions on every call.
        let mut known: HashMap<String, Vec<Token>> = HashMap::new();
        for (index, segment) in segments.iter().enumerate() {
            let Segment::Text(mut marked) = *segment else {
                tokens.extend(markup_at(index));
                continue;
            };
            if entry_at(index.wrapping_sub(1)).is_some_and(|entry| entry.eats_space_after) {
                marked = marked.trim_ascii_start();
            }
            if entry_at(index + 1).is_some_and(|entry| entry.eats_space_before) {
                marked = marked.trim_ascii_end();
            }
            let ((text, marks), first) = (marks::remove(marked), tokens.len());
            for (number, chunk) in self.chunks(&text).enumerate() {
                if number > 0 {
                    tokens.extend(self.tokenize_chunk(chunk, false));
                } else {
                    tokens.extend(
                        &*known.entry(chunk.to_owned()).or_insert_with(|| self.vocab.tokenize(chunk)),
                    );
                }
                if tokens.len() > limit.saturating_add(EXACT_OVERFLOW_TOKENS) {
                    let read: usize = tokens.iter().map(|&token| self.bytes(token).len()).sum();
                    return Err(tokens.len().max(tokens.len().saturating_mul(rendered.len()) / read.max(1)));
                }
            }
            self.locate(&text, &marks, &tokens, first, &mut places);
        }
        if tokens.len() > limit { Err(tokens.len()) } else { Ok(Encoded { tokens, places }) }
    }

    /// Finds the marked places of `text`, whose tokens are those from `first` on. Each moves back to the
    /// end of a word, because punctuation may merge with whatever a later request puts after it.
    fn locate(
        &self,
        text: &str,
        marks: &[(usize, usize)],
        tokens: &[Token],
        first: usize,
        places: &mut HashMap<usize, usize>,
    ) {
        let (mut count, mut end) = (tokens.len(), text.len());
        for &(place, offset) in marks.iter().rev() {
            let before = &text[..text.floor_char_boundary(offset.min(end))];
            let word_end = before.trim_end_matches(|c: char| !c.is_alphanumeric()).len();
            while count > first && (end > word_end || word_end == 0) {
                count -= 1;
                end = end.saturating_sub(self.bytes(tokens[count]).len());
            }
            places.entry(place).and_modify(|known| *known = count.min(*known)).or_insert(count);
        }
    }
}

/// Added tokens are markup unless they are merely frequent text, such as spaces or HTML tags.
fn is_markup(entry: &Entry, template: &str) -> bool {
    let Ok(text) = str::from_utf8(&entry.bytes) else { return false };
    let structural = || text.contains('|') || template.contains(text) || family::TAGS.contains(&text);
    match entry.kind {
        Kind::Text => false,
        Kind::Added => entry.ends_reply || text.starts_with(['<', '[']) && text.len() > 1 && structural(),
        Kind::Control => !text.is_empty(),
    }
}

/// The last place within a chunk's length where tokenizers split anyway, if there is one.
fn word_end_in_chunk(text: &str) -> usize {
    let chunk = &text[..text.floor_char_boundary(CHUNK_BYTES)];
    let before = |separators: &[char]| {
        let mut offsets = chunk.rmatch_indices(separators).map(|(offset, _)| offset);
        offsets.find(|&offset| chunk[..offset].ends_with(char::is_alphanumeric))
    };
    before(&[' ']).or_else(|| before(&['\n', ',', '"', '+', '，', '。'])).unwrap_or(chunk.len())
}
