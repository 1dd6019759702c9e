//! Watches a reply's text for stop sequences, and for thinking that the engine has left in it.
//!
//! Either may be split anywhere, so text that could begin one is held back. The outcome is the same
//! however the text is split.

use antiphon_protocol::Piece;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";
/// How much space may come before [`OPEN`].
const MAX_INDENT: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing but space so far. Only here does the tag open thinking: later it is merely mentioned.
    Opening,
    Thinking,
    Text,
}

pub(super) struct Prose {
    phase: Phase,
    held: String,
    stop_sequences: Vec<String>,
    /// Whether space that comes next is the template's, which breaks the line around thinking.
    trims: bool,
}

impl Prose {
    pub fn new(stop_sequences: Vec<String>, is_prefilled: bool) -> Self {
        let phase = if is_prefilled { Phase::Text } else { Phase::Opening };
        Self { phase, held: String::new(), stop_sequences, trims: false }
    }

    pub fn is_stop_sequence(&self, text: &str) -> bool {
        self.stop_sequences.iter().any(|sequence| sequence == text)
    }

    /// Notes that the engine has given thinking apart from the text.
    pub fn follows_thinking(&mut self) {
        self.trims |= self.phase == Phase::Opening;
    }

    /// Gives out what is certain of `text`, and returns the stop sequence if one ends in it.
    pub fn push(&mut self, text: String, give: &mut impl FnMut(Piece)) -> Option<String> {
        if self.held.is_empty() {
            self.held = text;
        } else {
            self.held.push_str(&text);
        }
        if self.phase == Phase::Opening {
            let words = self.held.trim_start();
            let is_early = self.held.len() - words.len() <= MAX_INDENT;
            match words.strip_prefix(OPEN).filter(|_| is_early) {
                Some(rest) => (self.held, self.phase, self.trims) = (rest.to_owned(), Phase::Thinking, true),
                None if is_early && OPEN.starts_with(words) => return None,
                None => self.phase = Phase::Text,
            }
        }
        if self.phase == Phase::Thinking {
            let (clear, found) = watch(&self.held, &[CLOSE]);
            self.release(clear, give);
            self.held.drain(..found?.len());
            (self.phase, self.trims) = (Phase::Text, true);
        }
        let (clear, found) = watch(&self.held, &self.stop_sequences);
        let found = found.cloned();
        self.release(clear, give);
        if found.is_some() {
            self.held.clear();
        }
        found
    }

    /// Gives out what is held, since no more text follows it.
    pub fn flush(&mut self, give: &mut impl FnMut(Piece)) {
        self.release(self.held.len(), give);
        self.phase = Phase::Text;
    }

    fn release(&mut self, length: usize, give: &mut impl FnMut(Piece)) {
        let rest = self.held.split_off(length);
        let mut text = std::mem::replace(&mut self.held, rest);
        if self.trims {
            text.drain(..text.len() - text.trim_start().len());
        }
        if !text.is_empty() {
            self.trims = false;
            give(if self.phase == Phase::Thinking { Piece::Thinking(text) } else { Piece::Text(text) });
        }
    }
}

/// How much of `text` comes before any cue, whole or begun, and the cue that ends first if one is whole.
fn watch<'c, C: AsRef<str>>(text: &str, cues: &'c [C]) -> (usize, Option<&'c C>) {
    let sightings = cues.iter().filter_map(|cue| Some((text.find(cue.as_ref())?, cue)));
    if let Some((at, cue)) = sightings.min_by_key(|(at, cue)| (at + cue.as_ref().len(), *at)) {
        return (at, Some(cue));
    }
    let begun = cues.iter().filter_map(|cue| {
        let (cue, bytes) = (cue.as_ref().as_bytes(), text.as_bytes());
        (text.len().saturating_sub(cue.len())..text.len()).find(|&at| cue.starts_with(&bytes[at..]))
    });
    (begun.min().unwrap_or(text.len()), None)
}
