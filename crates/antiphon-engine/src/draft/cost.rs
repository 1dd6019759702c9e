//! What a small pass costs on this machine, as measured while serving.
//!
//! The cost is far from linear in the number of tokens: with some weight formats two tokens take
//! longer than four. It also grows with depth. So each size and depth has its own figure.

use std::collections::HashMap;
use std::time::Duration;

use super::MAX_DRAFT_PASS;

/// A figure is dropped after this many passes without a new sample, so that one slow moment does not
/// rule a size out for ever.
const STALE_AFTER: u64 = 2000;
/// CPU kernels take tokens in groups of this many, and any others one by one.
const TILE: usize = 4;

#[derive(Default)]
pub(crate) struct PassCosts {
    /// By depth class, then by size.
    measured: HashMap<u32, [Option<Figure>; MAX_DRAFT_PASS + 1]>,
    passes: u64,
}

#[derive(Clone, Copy)]
struct Figure {
    seconds: f32,
    pass: u64,
}

impl PassCosts {
    pub fn record(&mut self, size: usize, depth: usize, took: Duration) {
        self.passes += 1;
        let row = self.measured.entry(depth_class(depth)).or_insert([None; MAX_DRAFT_PASS + 1]);
        let Some(figure) = row.get_mut(size) else { return };
        let sample = took.as_secs_f32();
        // Noise only ever adds time, so a quicker sample is believed sooner than a slower one.
        let blend = |old: f32| old + (sample.min(2.0 * old) - old) * if sample < old { 0.7 } else { 0.2 };
        *figure =
            Some(Figure { seconds: figure.map_or(sample, |old| blend(old.seconds)), pass: self.passes });
    }

    /// Prices a pass by its size, in a unit that holds within one call.
    pub fn at(&self, depth: usize) -> impl Fn(usize) -> f32 {
        let row = self.measured.get(&depth_class(depth));
        let known = move |size: usize| {
            let figure = row?.get(size).copied()??;
            (self.passes - figure.pass < STALE_AFTER).then_some(figure.seconds)
        };
        let scales: Vec<_> =
            (1..=MAX_DRAFT_PASS).filter_map(|size| Some((size, known(size)? / typical(size)))).collect();
        let best = scales.iter().map(|&(_, scale)| scale).min_by(f32::total_cmp).unwrap_or(1.0);
        // A size not yet tried is priced like the nearest that fills its tiles alike. Failing that it
        // is priced like the best, which gets it tried.
        move |size| {
            let alike = scales.iter().filter(|(other, _)| other % TILE == size % TILE);
            alike.min_by_key(|(other, _)| other.abs_diff(size)).map_or(best, |&(_, scale)| scale)
                * typical(size)
        }
    }
}

/// The usual curve on a CPU: reading the weights costs about as much as computing three tokens.
fn typical(size: usize) -> f32 {
    3.0 + size as f32
}

fn depth_class(depth: usize) -> u32 {
    (depth / 512 + 1).ilog2()
}
