//! Attention over an f16 KV cache.
//!
//! Each lane of a vector is one query, so the softmax needs no work across lanes, and keys and values
//! are used as they lie. Only the cells that some query can see are visited: cached prefixes of other
//! sequences cost one look at the mask. Cells are the outer loop and heads the inner one, because the
//! heads of a cell are next to each other in memory.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::f16;

use crate::isa::{Isa, MAX_LANES, Task, prefetch};

/// How many cells are taken at a time.
const BLOCK: usize = 32;
/// How many sums are kept in registers.
const UNROLL: usize = 8;
/// The sizes of keys and values must be multiples of this.
pub(crate) const SIZE_STEP: usize = MAX_LANES;
const LARGEST: f32 = f16::MAX.to_f32_const();
const HIDDEN: u16 = f16::NEG_INFINITY.to_bits();

/// Rows of `size` values, by position and head. Strides count in `T`s.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T> {
    pub data: &'a [T],
    pub size: usize,
    pub position_stride: usize,
    pub head_stride: usize,
}

impl<'a, T> Rows<'a, T> {
    #[inline(always)]
    fn from(&self, position: usize, head: usize) -> &'a [T] {
        &self.data[position * self.position_stride + head * self.head_stride..]
    }
}

pub(crate) struct Attention<'a> {
    pub queries: Rows<'a, f32>,
    /// The bytes of 16-bit floats, as are the values.
    pub keys: Rows<'a, u8>,
    pub values: Rows<'a, u8>,
    /// For each token, a 16-bit float to add to its score for each cell.
    pub mask: Rows<'a, u16>,
    /// For each query head, a score that takes part in the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
    pub scale: f32,
    /// How many query heads share each key head.
    pub group: usize,
}

/// Attends for some tokens and key heads. `put` gets a token, a query head and its result.
pub(crate) struct Attend<'a, P> {
    pub attention: &'a Attention<'a>,
    pub tokens: Range<usize>,
    pub heads: Range<usize>,
    pub put: P,
}

/// One vector of queries under one key head, with its running softmax in powers of two.
struct Strip<I: Isa> {
    queries: Vec<I::Float>,
    sums: Vec<I::Float>,
    highest: I::Float,
    weight: I::Float,
}

impl<P: FnMut(usize, usize, &[f32])> Task for Attend<'_, P> {
    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) {
        let Attention { keys, values, .. } = self.attention;
        let per_head = (self.tokens.len() * self.attention.group).div_ceil(I::LANES);
        let mut strips = Vec::new();
        for head in self.heads.clone() {
            for strip in 0..per_head {
                strips.push(self.begin(isa, head, strip));
            }
        }
        let (mut block_keys, mut block_values) =
            (vec![0.0; BLOCK * keys.size], vec![0.0; BLOCK * values.size]);
        let mut biases = vec![[isa.float(0.0); BLOCK]; per_head];
        let mut sees_any = vec![false; per_head];
        let visible = self.visible_cells();
        for (number, cells) in visible.chunks(BLOCK).enumerate() {
            for (strip, bias) in biases.iter_mut().enumerate() {
                sees_any[strip] = self.fill_bias(isa, strip, cells, bias);
            }
            // The next block is fetched a few cells at a time, since long runs of memory come fastest.
            let mut ahead = visible[number * BLOCK + cells.len()..].iter().take(BLOCK);
            for (head, strips) in self.heads.clone().zip(strips.chunks_exact_mut(per_head)) {
                for &cell in ahead.by_ref().take(BLOCK.div_ceil(self.heads.len())) {
                    fetch(keys, cell, &self.heads);
                    fetch(values, cell, &self.heads);
                }
                widen(isa, keys, cells, head, &mut block_keys);
                widen(isa, values, cells, head, &mut block_values);
                for (at, strip) in strips.iter_mut().enumerate() {
                    if sees_any[at] {
                        strip.take(isa, &block_keys, &block_values, &biases[at]);
                    }
                }
            }
        }
        for (at, strip) in strips.iter().enumerate() {
            self.finish(isa, self.heads.start + at / per_head, at % per_head, strip);
        }
    }
}

impl<P: FnMut(usize, usize, &[f32])> Attend<'_, P> {
    /// The token and query head in each lane of a strip. The last strip may be short.
    fn lanes<I: Isa>(&self, head: usize, strip: usize) -> impl Iterator<Item = (usize, usize)> + use<I, P> {
        let (group, first) = (self.attention.group, self.tokens.start);
        let rows = strip * I::LANES..(self.tokens.len() * group).min((strip + 1) * I::LANES);
        rows.map(move |row| (first + row / group, head * group + row % group))
    }

    fn visible_cells(&self) -> Vec<usize> {
        let mask = &self.attention.mask;
        let mut seen = vec![0; mask.size];
        for token in self.tokens.clone() {
            seen.iter_mut().zip(mask.from(token, 0)).for_each(|(seen, bias)| *seen |= bias ^ HIDDEN);
        }
        (0..mask.size).filter(|&cell| seen[cell] != 0).collect()
    }

    #[inline(always)]
    fn begin<I: Isa>(&self, isa: I, head: usize, strip: usize) -> Strip<I> {
        let Attention { queries, values, sinks, scale, .. } = self.attention;
        let mut columns = vec![[0.0; MAX_LANES]; queries.size];
        // Finite, so that a query that has seen nothing yet subtracts no infinity from another.
        let (mut highest, mut weight) = ([f32::MIN; MAX_LANES], [0.0; MAX_LANES]);
        for (lane, (token, head)) in self.lanes::<I>(head, strip).enumerate() {
            for (column, value) in columns.iter_mut().zip(queries.from(token, head)) {
                column[lane] = value * scale * LOG2_E;
            }
            if let Some(sinks) = sinks {
                (highest[lane], weight[lane]) = (sinks[head] * LOG2_E, 1.0);
            }
        }
        let mut queries = Vec::with_capacity(columns.len());
        for column in &columns {
            queries.push(isa.load(column));
        }
        let sums = vec![isa.float(0.0); values.size];
        Strip { queries, sums, highest: isa.load(&highest), weight: isa.load(&weight) }
    }

    /// Returns whether the strip sees any of the cells. Spare lanes and cells are hidden.
    #[inline(always)]
    fn fill_bias<I: Isa>(&self, isa: I, strip: usize, cells: &[usize], bias: &mut [I::Float; BLOCK]) -> bool {
        let mut halves = [[HIDDEN.to_le_bytes(); MAX_LANES]; BLOCK];
        let mut seen = 0;
        for (lane, (token, _)) in self.lanes::<I>(0, strip).enumerate() {
            let row = self.attention.mask.from(token, 0);
            for (halves, &cell) in halves.iter_mut().zip(cells) {
                halves[lane] = row[cell].to_le_bytes();
                seen |= row[cell] ^ HIDDEN;
            }
        }
        for (bias, halves) in bias.iter_mut().zip(&halves) {
            *bias = isa.mul(isa.load_halves(halves.as_flattened()), isa.float(LOG2_E));
        }
        seen != 0
    }

    #[inline(always)]
    fn finish<I: Isa>(&mut self, isa: I, head: usize, number: usize, strip: &Strip<I>) {
        let (mut columns, mut weights) = (vec![[0.0; MAX_LANES]; strip.sums.len()], [0.0; MAX_LANES]);
        for (column, &sum) in columns.iter_mut().zip(&strip.sums) {
            isa.store(sum, column);
        }
        isa.store(strip.weight, &mut weights);
        let mut result = vec![0.0; columns.len()];
        for (lane, (token, head)) in self.lanes::<I>(head, number).enumerate() {
            let share = if weights[lane] == 0.0 { 0.0 } else { 1.0 / weights[lane] };
            for (value, column) in result.iter_mut().zip(&columns) {
                *value = column[lane] * share;
            }
            (self.put)(token, head, &result);
        }
    }
}

#[inline(always)]
fn fetch(rows: &Rows<u8>, cell: usize, heads: &Range<usize>) {
    prefetch(rows.from(cell, heads.start).as_ptr(), heads.len() * 2 * rows.size);
}

/// Copies one head's rows into a block of 32-bit floats.
///
/// They are made finite, or one sequence's overflow would reach queries that weigh it with zero.
#[inline(always)]
fn widen<I: Isa>(isa: I, rows: &Rows<u8>, cells: &[usize], head: usize, block: &mut [f32]) {
    let (used, spare) = block.split_at_mut(cells.len() * rows.size);
    spare.fill(0.0);
    for (wide, &cell) in used.chunks_exact_mut(rows.size).zip(cells) {
        let row = rows.from(cell, head).chunks_exact(2 * I::LANES);
        for (wide, halves) in wide.chunks_exact_mut(I::LANES).zip(row) {
            isa.store(
                isa.min(isa.max(isa.load_halves(halves), isa.float(-LARGEST)), isa.float(LARGEST)),
                wide,
            );
        }
    }
}

impl<I: Isa> Strip<I> {
    /// Folds one block of cells into the softmax.
    #[inline(always)]
    fn take(&mut self, isa: I, keys: &[f32], values: &[f32], bias: &[I::Float; BLOCK]) {
        let (key_size, value_size) = (self.queries.len(), self.sums.len());
        let mut scores = *bias;
        for (scores, keys) in scores.as_chunks_mut().0.iter_mut().zip(keys.chunks_exact(UNROLL * key_size)) {
            add_products(isa, scores, &self.queries, keys, key_size, 1);
        }
        let mut highest = self.highest;
        for &score in &scores {
            highest = isa.max(highest, score);
        }
        let fade = isa.exp2(isa.sub(self.highest, highest));
        (self.highest, self.weight) = (highest, isa.mul(self.weight, fade));
        for score in &mut scores {
            *score = isa.exp2(isa.sub(*score, highest));
            self.weight = isa.add(self.weight, *score);
        }
        for (at, sums) in self.sums.as_chunks_mut().0.iter_mut().enumerate() {
            for sum in sums.iter_mut() {
                *sum = isa.mul(*sum, fade);
            }
            add_products(isa, sums, &scores, &values[at * UNROLL..], 1, value_size);
        }
    }
}

/// `sums[i] += vectors[j] * scalars[i * sum_stride + j * vector_stride]`, for every `i` and `j`.
#[inline(always)]
fn add_products<I: Isa>(
    isa: I,
    sums: &mut [I::Float; UNROLL],
    vectors: &[I::Float],
    scalars: &[f32],
    sum_stride: usize,
    vector_stride: usize,
) {
    assert!((UNROLL - 1) * sum_stride + vectors.len().saturating_sub(1) * vector_stride < scalars.len());
    let mut registers = *sums;
    for (j, &vector) in vectors.iter().enumerate() {
        for (i, sum) in registers.iter_mut().enumerate() {
            // SAFETY: the assertion covers the largest `i` and `j`.
            let scalar = unsafe { *scalars.get_unchecked(i * sum_stride + j * vector_stride) };
            *sum = isa.mul_add(vector, isa.float(scalar), *sum);
        }
    }
    *sums = registers;
}
