//! Decides how many tokens of each running request go into the next pass.

/// The most tokens in a pass.
pub(crate) const MAX_PASS: usize = 512;
/// The most rows of logits in a pass, and so the most requests that can run at once.
pub(crate) const MAX_OUTPUTS: usize = 64;

/// A request with no more than this to compute is replying, or nearly so, and is served in every pass.
const SHORT: usize = 32;

/// How many prompt tokens a pass takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunks {
    /// When nobody is waiting for the next token of a reply.
    pub alone: usize,
    /// When somebody is.
    pub beside_replies: usize,
}

impl Chunks {
    /// Below 64 tokens ggml's attention takes a much slower path; above 256 nothing more is gained.
    pub const CPU: Self = Self { alone: 256, beside_replies: 64 };
    pub const GPU: Self = Self { alone: MAX_PASS, beside_replies: MAX_PASS };
}

/// What one request has left to compute.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Demand {
    pub pending: usize,
    /// How many of those come before its next checkpoint, where a pass has to end.
    pub allowed: usize,
    /// How many come before anyone can go on: the request itself, or one that shares its start.
    pub to_go: usize,
}

impl Demand {
    pub fn is_short(self) -> bool {
        self.pending <= SHORT
    }
}

/// The tokens granted to each demand. The demands are given oldest first.
///
/// Short demands are met whole. Prompts share the rest, shortest first so that a quick request never
/// waits for a long one; on the `oldest_turn` the oldest goes first, so that it is never starved.
pub(super) fn grants(demands: &[Demand], chunks: Chunks, oldest_turn: bool) -> Vec<usize> {
    let mut grants = vec![0; demands.len()];
    let (short, mut long): (Vec<usize>, Vec<usize>) =
        (0..demands.len()).partition(|&at| demands[at].is_short());
    let mut room = MAX_PASS;
    for &at in &short {
        grants[at] = demands[at].allowed.min(room);
        room -= grants[at];
    }
    if !oldest_turn {
        long.sort_by_key(|&at| demands[at].to_go);
    }
    let mut budget = if room == MAX_PASS { chunks.alone } else { chunks.beside_replies };
    for at in long {
        let allowed = demands[at].allowed;
        // A small remainder would make a slow pass of its own, so it comes along.
        let whole = budget > 0 && allowed < budget + chunks.beside_replies;
        grants[at] = if whole { allowed } else { budget }.min(room);
        budget = budget.saturating_sub(grants[at]);
        room -= grants[at];
    }
    grants
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(pending: &[usize], oldest_turn: bool) -> Vec<usize> {
        let demands: Vec<_> =
            pending.iter().map(|&pending| Demand { pending, allowed: pending, to_go: pending }).collect();
        grants(&demands, Chunks::CPU, oldest_turn)
    }

    #[test]
    fn replies_go_on_beside_a_long_prompt() {
        assert_eq!(plan(&[3000], false), [256]);
        assert_eq!(plan(&[3000, 1, 9], false), [64, 1, 9]);
    }

    #[test]
    fn a_short_prompt_passes_a_long_one_without_starving_it() {
        assert_eq!(plan(&[3000, 100], false), [156, 100]);
        assert_eq!(plan(&[3000, 900], false), [0, 256]);
        assert_eq!(plan(&[3000, 900], true), [256, 0]);
    }

    #[test]
    fn a_small_remainder_comes_along_but_no_pass_is_too_large() {
        assert_eq!(plan(&[300], false), [300]);
        assert_eq!(plan(&[SHORT; MAX_OUTPUTS], false).iter().sum::<usize>(), MAX_PASS);
    }
}
