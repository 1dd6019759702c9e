//! Picks the next token from a row of logits.

use crate::Token;

/// How to pick. `top_k` narrows first, then `top_p` on the tempered probabilities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    /// 0 keeps every token.
    pub top_k: usize,
}

/// Tokens less likely than the best by this many nats are ignored: a million of them add up to 1e-7.
const NEGLIGIBLE: f32 = 30.0;

pub(crate) struct Sampler {
    sampling: Sampling,
    rng: fastrand::Rng,
    /// Reused between tokens.
    candidates: Vec<(Token, f32)>,
}

impl Sampler {
    pub fn new(sampling: Sampling, seed: u64) -> Self {
        Self { sampling, rng: fastrand::Rng::with_seed(seed), candidates: Vec::new() }
    }

    /// `None` if no token is possible.
    pub fn pick(&mut self, logits: &[f32]) -> Option<Token> {
        let Sampling { temperature, top_p, top_k } = self.sampling;
        let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if !best.is_finite() {
            return None;
        }
        if temperature <= 0.0 || top_k == 1 {
            return logits.iter().position(|&logit| logit == best).map(|token| token as Token);
        }

        let candidates = &mut self.candidates;
        let floor = best - NEGLIGIBLE * temperature;
        candidates.clear();
        candidates.extend((0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= floor));
        let likeliest_first = |a: &(Token, f32), b: &(Token, f32)| b.1.total_cmp(&a.1);
        if (1..candidates.len()).contains(&top_k) {
            candidates.select_nth_unstable_by(top_k, likeliest_first);
            candidates.truncate(top_k);
        }
        for (_, logit) in candidates.iter_mut() {
            *logit = ((*logit - best) / temperature).exp();
        }
        if top_p < 1.0 {
            let total = mass(candidates);
            // Tokens below this weight hold less than `1 - top_p` together, so they need no sorting.
            let tail = (f64::from(1.0 - top_p) * total / candidates.len() as f64).min(1.0);
            candidates.retain(|&(_, weight)| f64::from(weight) >= tail);
            candidates.sort_unstable_by(likeliest_first);
            candidates.truncate(index_at(candidates, f64::from(top_p) * total) + 1);
        }
        Some(candidates[index_at(candidates, self.rng.f64() * mass(candidates))].0)
    }
}

fn mass(candidates: &[(Token, f32)]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The candidate at which the running sum of weights reaches `target`.
fn index_at(candidates: &[(Token, f32)], mut target: f64) -> usize {
    let reached = candidates.iter().position(|&(_, weight)| {
        target -= f64::from(weight);
        target <= 0.0
    });
    reached.unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each token of a 10, 50, 0, 25, 15 per cent distribution is picked, to the nearest 5.
    fn shares(temperature: f32, top_p: f32, top_k: usize) -> [u32; 5] {
        let logits = [0.10, 0.50, 0.0, 0.25, 0.15].map(f32::ln);
        let mut sampler = Sampler::new(Sampling { temperature, top_p, top_k }, 7);
        let mut counts = [0; 5];
        for _ in 0..20_000 {
            counts[sampler.pick(&logits).unwrap() as usize] += 1;
        }
        counts.map(|count| (count + 500) / 1000 * 5)
    }

    #[test]
    fn picks_follow_the_narrowed_distribution() {
        assert_eq!(shares(1.0, 1.0, 0), [10, 50, 0, 25, 15]);
        assert_eq!(shares(2.0, 1.0, 0), [15, 35, 0, 25, 20]);
        assert_eq!(shares(1.0, 1.0, 2), [0, 65, 0, 35, 0]);
        assert_eq!(shares(1.0, 0.8, 0), [0, 55, 0, 30, 15]);
        assert_eq!(shares(1.0, 0.8, 3), [0, 65, 0, 35, 0]);
    }

    #[test]
    fn the_narrowest_settings_pick_the_best_token() {
        for narrowest in
            [shares(0.0, 1.0, 0), shares(1e-30, 1.0, 0), shares(1.0, 0.0, 0), shares(1.0, 1.0, 1)]
        {
            assert_eq!(narrowest, [0, 100, 0, 0, 0]);
        }
    }

    #[test]
    fn broken_logits_give_no_token() {
        let mut sampler = Sampler::new(Sampling { temperature: 1.0, top_p: 0.9, top_k: 0 }, 0);
        assert_eq!(sampler.pick(&[f32::NEG_INFINITY, f32::NAN]), None);
    }
}
