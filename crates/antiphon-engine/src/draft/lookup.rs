//! Guesses that the reply goes on copying earlier text.
//!
//! Every token that arrives shows whether the guess for it was right, verified or not. So the odds
//! are learnt for free, and prose that copies nothing soon gets no drafts at all.

use std::collections::HashMap;

use crate::Token;

/// How far back a match is measured.
const LONGEST_MATCH: usize = 32;
/// How many earlier places with the same last two tokens are compared.
const CANDIDATES: usize = 64;
/// A copy that broke off is looked for again within this many tokens.
const RESUME_WITHIN: usize = 12;
/// A match this long counts as copying.
const COPYING: usize = 6;
/// The odds that a match goes on, by class of its strength, before anything is measured.
const PRIOR: [f32; 6] = [0.1, 0.25, 0.4, 0.55, 0.7, 0.85];
/// How many observations the prior counts for, and about how many are remembered.
const PRIOR_WEIGHT: f32 = 4.0;
const MEMORY: f32 = 64.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Guess {
    pub token: Token,
    /// The chance that this guess and all before it are right.
    pub chance: f32,
}

pub(crate) struct Lookup {
    /// Where each pair of tokens last ended.
    latest: HashMap<(Token, Token), usize>,
    /// For each end of a pair, where the same pair ended before; 0 for nowhere.
    earlier: Vec<usize>,
    source: Option<Source>,
    /// The last place that was being copied.
    anchor: Option<Source>,
    /// Hits and tries, by class of strength.
    odds: [(f32, f32); PRIOR.len()],
}

#[derive(Clone, Copy)]
struct Source {
    /// The position of the guess for the next token.
    next: usize,
    /// The length of the match, with a bonus if it resumes a copy.
    strength: usize,
}

impl Lookup {
    pub fn new(prompt: &[Token]) -> Self {
        let odds = PRIOR.map(|prior| (prior * PRIOR_WEIGHT, PRIOR_WEIGHT));
        let mut lookup =
            Self { latest: HashMap::new(), earlier: vec![0, 0], source: None, anchor: None, odds };
        (2..=prompt.len()).for_each(|end| lookup.index(&prompt[..end]));
        lookup.source = lookup.seek(prompt);
        lookup
    }

    /// Takes note of the last of `tokens`, which is new.
    pub fn advance(&mut self, tokens: &[Token]) {
        self.index(tokens);
        let followed = self.source.and_then(|Source { next, strength }| {
            let hit = tokens.get(next) == tokens.last();
            let (hits, tries) = &mut self.odds[class(strength)];
            let fade = 1.0 - 1.0 / MEMORY;
            (*hits, *tries) = (*hits * fade + f32::from(hit), *tries * fade + 1.0);
            hit.then_some(Source { next: next + 1, strength: strength + 1 })
        });
        let found = self.seek(tokens);
        self.source = found.into_iter().chain(followed).max_by_key(|source| source.strength);
        self.anchor = self.source.filter(|source| source.strength >= COPYING).or(self.anchor);
    }

    /// At most `limit` tokens that may follow, with falling chances.
    pub fn draft(&self, tokens: &[Token], limit: usize) -> Vec<Guess> {
        let Some(Source { next, strength }) = self.source else { return Vec::new() };
        let mut chance = 1.0;
        // A source that runs into the present repeats itself.
        let guesses = tokens[next..].iter().cycle().zip(strength..).map(|(&token, strength)| {
            let (hits, tries) = self.odds[class(strength)];
            chance *= hits / tries;
            Guess { token, chance }
        });
        guesses.take(limit).collect()
    }

    fn index(&mut self, tokens: &[Token]) {
        if let [.., a, b] = *tokens {
            self.earlier.push(self.latest.insert((a, b), tokens.len()).unwrap_or(0));
        }
    }

    /// The earlier place that best matches the end of `tokens`.
    fn seek(&self, tokens: &[Token]) -> Option<Source> {
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
        };
        let same_pair = std::iter::successors(Some(tokens.len()), |&end| {
            self.earlier.get(end).copied().filter(|&end| end > 0)
        });
        let anywhere =
            same_pair.skip(1).take(CANDIDATES).map(|next| Source { next, strength: matched(next) });
        let after_anchor =
            self.anchor.iter().flat_map(|anchor| anchor.next..tokens.len().min(anchor.next + RESUME_WITHIN));
        let resumed = after_anchor
            .filter(|&next| matched(next) > 0)
            .map(|next| Source { next, strength: matched(next) + COPYING - 2 });
        // Of equals the first wins: the nearest after the anchor, or else the latest.
        resumed.chain(anywhere).min_by_key(|source| std::cmp::Reverse(source.strength))
    }
}

fn class(strength: usize) -> usize {
    match strength {
        ..=2 => 0,
        3 => 1,
        4..=5 => 2,
        6..=8 => 3,
        9..=15 => 4,
        _ => 5,
    }
}
