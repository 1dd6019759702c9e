//! Attention for a few queries to a cell, as in decoding, where the cost is that of reading the cache.
//!
//! Each token streams through the cells that it sees, with vectors along the keys and values.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::f16;

use super::softmax::Softmax;
use super::{Attention, BLOCK, HIDDEN, Half, Item, Partial, Rows, SIZE_STEP};
use crate::isa::{Isa, prefetch};

/// How many cells share each load of a query or a sum.
const UNROLL: usize = 4;

/// One token's queries, head after head. In the softmax, each is a lane.
struct Token<I: Isa> {
    queries: Vec<I::Float>,
    sums: Vec<I::Float>,
    softmaxes: Vec<Softmax<I>>,
}

/// A cell that a token sees, and what the mask adds to its score.
#[derive(Clone, Copy)]
struct Seen {
    cell: usize,
    bias: f32,
}

#[inline(always)]
pub(super) fn attend<I: Isa>(
    isa: I,
    attention: &Attention,
    item: &Item,
    visible: &[usize],
    mut put: impl FnMut(usize, usize, Partial),
) {
    let query_heads = item.heads.start * attention.group..item.heads.end * attention.group;
    let mut tokens = Vec::new();
    for token in item.tokens.clone() {
        tokens.push(Token::new(isa, attention, token, query_heads.clone()));
    }
    let mut scores = vec![[isa.float(0.0); BLOCK]; query_heads.len().div_ceil(I::LANES)];
    let mut seen = Vec::with_capacity(BLOCK);
    // Tokens take turns on each block, so that cells which they share come from memory once.
    for cells in visible.chunks(BLOCK) {
        for (token, state) in item.tokens.clone().zip(&mut tokens) {
            let mask = attention.mask.row(token, 0);
            seen.clear();
            for &cell in cells.iter().filter(|&&cell| mask[cell] != HIDDEN) {
                seen.push(Seen { cell, bias: f16::from_bits(mask[cell]).to_f32() * LOG2_E });
            }
            let Some(&last) = seen.last() else { continue };
            // The padding has no weight, and repeats a cell that is safe to read.
            seen.resize(seen.len().next_multiple_of(UNROLL), Seen { bias: f32::NEG_INFINITY, ..last });
            state.score(isa, attention, &item.heads, seen.as_chunks().0, &mut scores);
            state.weigh(isa, attention, seen.len(), &mut scores);
            state.add_values(isa, attention, &item.heads, seen.as_chunks().0, &scores);
        }
    }
    for (token, state) in item.tokens.clone().zip(&tokens) {
        let sums = bytemuck::cast_slice(&state.sums).chunks_exact(attention.values.size);
        for (at, (head, sums)) in query_heads.clone().zip(sums).enumerate() {
            put(token, head, state.softmaxes[at / I::LANES].partial(at % I::LANES, sums));
        }
    }
}

impl<I: Isa> Token<I> {
    #[inline(always)]
    fn new(isa: I, attention: &Attention, token: usize, heads: Range<usize>) -> Self {
        let mut queries = Vec::new();
        for head in heads.clone() {
            for values in attention.queries.row(token, head).chunks_exact(I::LANES) {
                queries.push(isa.mul(isa.load(values), isa.float(attention.scale * LOG2_E)));
            }
        }
        let sums = vec![isa.float(0.0); heads.len() * attention.values.size / I::LANES];
        Self { queries, sums, softmaxes: vec![Softmax::new(isa); heads.len().div_ceil(I::LANES)] }
    }

    #[inline(always)]
    fn score(
        &self,
        isa: I,
        attention: &Attention,
        heads: &Range<usize>,
        seen: &[[Seen; UNROLL]],
        scores: &mut [[I::Float; BLOCK]],
    ) {
        for (at, seen) in seen.iter().enumerate() {
            let mut queries = self.queries.chunks_exact(attention.keys.size / I::LANES).enumerate();
            for head in heads.clone() {
                let keys = Run::new(&attention.keys, seen, head);
                for (lane, query) in queries.by_ref().take(attention.group) {
                    let scores = &mut scores[lane / I::LANES].as_chunks_mut::<UNROLL>().0[at];
                    for ((scores, dot), seen) in scores.iter_mut().zip(keys.dots(isa, query)).zip(seen) {
                        I::lanes_mut(scores)[lane % I::LANES] = isa.sum(dot) + seen.bias;
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn weigh(&mut self, isa: I, attention: &Attention, cells: usize, scores: &mut [[I::Float; BLOCK]]) {
        let mut sums = self.sums.chunks_exact_mut(attention.values.size / I::LANES);
        for (softmax, scores) in self.softmaxes.iter_mut().zip(scores) {
            let fades = softmax.weigh(isa, &mut scores[..cells]);
            for (&fade, sums) in I::lanes(&fades).iter().zip(&mut sums) {
                for sum in sums {
                    *sum = isa.mul(*sum, isa.float(fade));
                }
            }
        }
    }

    #[inline(always)]
    fn add_values(
        &mut self,
        isa: I,
        attention: &Attention,
        heads: &Range<usize>,
        seen: &[[Seen; UNROLL]],
        weights: &[[I::Float; BLOCK]],
    ) {
        for (at, seen) in seen.iter().enumerate() {
            let mut sums = self.sums.chunks_exact_mut(attention.values.size / I::LANES).enumerate();
            for head in heads.clone() {
                let values = Run::new(&attention.values, seen, head);
                for (lane, sums) in sums.by_ref().take(attention.group) {
                    let mut weights = weights[lane / I::LANES].as_chunks::<UNROLL>().0[at];
                    for weight in &mut weights {
                        *weight = isa.float(I::lanes(weight)[lane % I::LANES]);
                    }
                    values.add_weighted(isa, &weights, sums);
                }
            }
        }
    }
}

/// One head's keys or values in a few cells.
struct Run<'a> {
    rows: [&'a [[Half; SIZE_STEP]]; UNROLL],
    /// The length of every row. Loops that stop there need no bounds checks.
    steps: usize,
    ahead: usize,
}

impl<'a> Run<'a> {
    #[inline(always)]
    fn new(all: &Rows<'a, Half>, seen: &[Seen; UNROLL], head: usize) -> Self {
        let mut rows: [&[_]; _] = [&[]; UNROLL];
        for (row, seen) in rows.iter_mut().zip(seen) {
            *row = all.row(seen.cell, head).as_chunks().0;
        }
        Self { rows, steps: all.size / SIZE_STEP, ahead: UNROLL * all.position_stride }
    }

    /// For each cell, a vector whose lanes add up to its product with `query`.
    #[inline(always)]
    fn dots<I: Isa>(&self, isa: I, query: &[I::Float]) -> [I::Float; UNROLL] {
        let mut dots = [isa.float(0.0); UNROLL];
        for (step, query) in query.chunks_exact(SIZE_STEP / I::LANES).enumerate().take(self.steps) {
            self.fetch_ahead(step);
            for (part, &query) in query.iter().enumerate() {
                for (cell, dot) in dots.iter_mut().enumerate() {
                    *dot = isa.mul_add(query, self.load(isa, cell, step, part), *dot);
                }
            }
        }
        dots
    }

    #[inline(always)]
    fn add_weighted<I: Isa>(&self, isa: I, weights: &[I::Float; UNROLL], sums: &mut [I::Float]) {
        for (step, sums) in sums.chunks_exact_mut(SIZE_STEP / I::LANES).enumerate().take(self.steps) {
            self.fetch_ahead(step);
            for (part, sum) in sums.iter_mut().enumerate() {
                for (cell, &weight) in weights.iter().enumerate() {
                    *sum = isa.mul_add(weight, self.load(isa, cell, step, part), *sum);
                }
            }
        }
    }

    /// Guesses that the next cells come next, as they mostly do.
    #[inline(always)]
    fn fetch_ahead(&self, step: usize) {
        for row in self.rows {
            prefetch(row[step].as_ptr().wrapping_add(self.ahead).cast(), 1);
        }
    }

    #[inline(always)]
    fn load<I: Isa>(&self, isa: I, cell: usize, step: usize, part: usize) -> I::Float {
        isa.load_halves(self.rows[cell][step][part * I::LANES..].as_flattened())
    }
}
