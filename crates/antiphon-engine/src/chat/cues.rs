//! Watches free text for what ends it: stop sequences, and the syntax of thinking and calls.
//!
//! A cue may be split over any number of tokens, so bytes that could begin one are held back.

use super::calls::is_name_byte;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cue {
    Stop(String),
    OpenThinking,
    CloseThinking,
    /// The header of the final message, in a family whose messages have headers.
    Answer,
    /// The family's marker, which is taken for a call only where a call would stand.
    Marker,
    /// The opening of a call and a tool's name, which is a call anywhere.
    NamedCall,
    Herald,
}

pub(super) enum Sighting<'a> {
    /// A cue and the range of its bytes.
    Whole(&'a Cue, std::ops::Range<usize>),
    /// No cue, and none can begin before this offset.
    NoneBefore(usize),
}

#[derive(Default)]
pub(super) struct Cues {
    cues: Vec<(Vec<u8>, Cue)>,
    /// The names that may complete a [`Cue::NamedCall`].
    pub tools: Vec<String>,
}

impl Cues {
    pub fn add(&mut self, bytes: Vec<u8>, cue: Cue) {
        if !bytes.is_empty() {
            self.cues.push((bytes, cue));
        }
    }

    /// Whether the bytes of a token are part of some cue.
    pub fn include(&self, token: &[u8]) -> bool {
        self.cues.iter().any(|(bytes, _)| bytes.windows(token.len()).any(|window| window == token))
    }

    /// Finds the first cue in `text` for which `counts` holds at its offset.
    pub fn find(&self, text: &[u8], counts: impl Fn(&Cue, usize) -> bool) -> Sighting<'_> {
        let mut clear = text.len();
        for at in 0..text.len() {
            let rest = &text[at..];
            for (bytes, cue) in &self.cues {
                let shared = bytes.len().min(rest.len());
                if bytes[..shared] != rest[..shared] || !counts(cue, at) {
                    continue;
                }
                let length = match rest.get(bytes.len()..) {
                    Some(after) if *cue == Cue::NamedCall => {
                        let name = &after[..after.iter().take_while(|&&byte| is_name_byte(byte)).count()];
                        let is_whole = name.len() < after.len();
                        let fits = |tool: &String| {
                            tool.as_bytes().starts_with(name) && (!is_whole || tool.len() == name.len())
                        };
                        if !self.tools.iter().any(fits) {
                            continue;
                        }
                        is_whole.then_some(bytes.len() + name.len())
                    }
                    after => after.map(|_| bytes.len()),
                };
                match length {
                    Some(length) => return Sighting::Whole(cue, at..at + length),
                    None => clear = clear.min(at),
                }
            }
        }
        Sighting::NoneBefore(clear)
    }
}
