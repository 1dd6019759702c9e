//! Drafts: tokens guessed from earlier text, so that one pass can confirm several.
//!
//! A draft never changes the output. Each token is still sampled from its own logits, and the next
//! row of logits is used only if the sample equals the guess.

mod cost;
mod lookup;

pub(crate) use cost::PassCosts;
pub(crate) use lookup::{Guess, Lookup};

/// The largest pass that drafts may fill. Beyond it a token costs as much as in prefill.
pub(crate) const MAX_DRAFT_PASS: usize = 32;

/// A draft has to beat the plain pass by this factor, since both figures are estimates.
const MARGIN: f32 = 1.1;

/// How many guesses to verify for each sequence, for the most expected tokens a second.
///
/// The pass has `base` tokens without them, and `cost` prices a pass by size.
pub(crate) fn lengths(drafts: &[Vec<Guess>], base: usize, cost: impl Fn(usize) -> f32) -> Vec<usize> {
    let owners = drafts.iter().enumerate();
    let mut guesses: Vec<_> =
        owners.flat_map(|(owner, draft)| draft.iter().map(move |guess| (owner, guess.chance))).collect();
    // Chances fall along a draft, so a stable sort keeps each draft in order.
    guesses.sort_by(|a, b| b.1.total_cmp(&a.1));
    guesses.truncate(MAX_DRAFT_PASS.saturating_sub(base));

    // The plain pass will be needed in any case; a confirmed guess saves its share of a later one.
    let saving = cost(drafts.len()) / drafts.len() as f32;
    let (mut expected, mut best) = (0.0, (0, 0.0));
    for (count, (_, chance)) in (1..).zip(&guesses) {
        expected += chance;
        let gain = expected * saving - MARGIN * (cost(base + count) - cost(base));
        if gain > best.1 {
            best = (count, gain);
        }
    }
    let mut lengths = vec![0; drafts.len()];
    guesses[..best.0].iter().for_each(|&(owner, _)| lengths[owner] += 1);
    lengths
}

#[cfg(test)]
mod tests;
