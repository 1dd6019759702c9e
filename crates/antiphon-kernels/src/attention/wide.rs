//! Attention for many queries to a cell, as in a prompt, where the cost is that of the arithmetic.
//!
//! Each lane of a vector is one query, so nothing works across lanes. A block of cells is widened to
//! 32-bit floats once, and then meets every query of its head.

use std::f32::consts::LOG2_E;
use std::slice;

use half::f16;

use super::softmax::Softmax;
use super::{Attention, BLOCK, HIDDEN, Half, Item, Partial, Rows, SIZE_STEP};
use crate::isa::{Isa, MAX_LANES, prefetch};

const LARGEST: f32 = f16::MAX.to_f32_const();

/// `SIZE_STEP` values from each cell of a block. Fixed strides keep address arithmetic out of the loops.
#[derive(Clone)]
#[repr(align(64))]
struct Slab([[f32; SIZE_STEP]; BLOCK]);

/// One vector of queries under one key head.
struct Strip<I: Isa> {
    queries: Vec<[I::Float; SIZE_STEP]>,
    sums: Vec<[I::Float; SIZE_STEP]>,
    softmax: Softmax<I>,
}

impl<I: Isa> Strip<I> {
    #[inline(always)]
    fn new(isa: I, attention: &Attention, lanes: impl Iterator<Item = (usize, usize)>) -> Self {
        let zero = [isa.float(0.0); SIZE_STEP];
        let mut queries = vec![zero; attention.queries.size / SIZE_STEP];
        for (lane, (token, head)) in lanes.enumerate() {
            for (column, value) in
                queries.as_flattened_mut().iter_mut().zip(attention.queries.row(token, head))
            {
                I::lanes_mut(column)[lane] = value * (attention.scale * LOG2_E);
            }
        }
        Self { queries, sums: vec![zero; attention.values.size / SIZE_STEP], softmax: Softmax::new(isa) }
    }
}

/// The rows to be widened next. They are fetched between sums, because a CPU drops a burst of prefetches.
struct Upcoming<'a> {
    attention: &'a Attention<'a>,
    cells: slice::Iter<'a, usize>,
    head: usize,
}

impl Upcoming<'_> {
    #[inline(always)]
    fn fetch_one(&mut self) {
        let Some(&cell) = self.cells.next() else { return };
        for rows in [&self.attention.keys, &self.attention.values] {
            prefetch(rows.row(cell, self.head).as_ptr().cast(), size_of::<Half>() * rows.size);
        }
    }
}

#[inline(always)]
pub(super) fn attend<I: Isa>(
    isa: I,
    attention: &Attention,
    item: &Item,
    visible: &[usize],
    mut put: impl FnMut(usize, usize, Partial),
) {
    let Attention { keys, values, mask, group, .. } = attention;
    let per_head = (item.tokens.len() * group).div_ceil(I::LANES);
    // The token and query head in each lane of a strip. The last strip may be short.
    let lanes = |head: usize, strip: usize| {
        let rows = strip * I::LANES..(item.tokens.len() * group).min((strip + 1) * I::LANES);
        rows.map(move |row| (item.tokens.start + row / group, head * group + row % group))
    };
    let mut strips = Vec::new();
    for head in item.heads.clone() {
        for strip in 0..per_head {
            strips.push(Strip::new(isa, attention, lanes(head, strip)));
        }
    }
    let slabs = |size| vec![Slab([[0.0; SIZE_STEP]; BLOCK]); size / SIZE_STEP];
    let (mut block_keys, mut block_values) = (slabs(keys.size), slabs(values.size));
    let mut biases = vec![[isa.float(0.0); BLOCK]; per_head];
    let mut sees_any = vec![false; per_head];
    for (number, cells) in visible.chunks(BLOCK).enumerate() {
        for (strip, bias) in biases.iter_mut().enumerate() {
            sees_any[strip] = fill_bias(isa, mask, lanes(0, strip), cells, bias);
        }
        for (head, strips) in item.heads.clone().zip(strips.chunks_exact_mut(per_head)) {
            let (block, next_head) =
                if head + 1 < item.heads.end { (number, head + 1) } else { (number + 1, item.heads.start) };
            let next_cells = visible.chunks(BLOCK).nth(block).unwrap_or_default();
            let mut next = Upcoming { attention, cells: next_cells.iter(), head: next_head };
            widen(isa, keys, cells, head, &mut block_keys);
            widen(isa, values, cells, head, &mut block_values);
            let (pairs, odd) = strips.as_chunks_mut();
            for (at, pair) in pairs.iter_mut().enumerate() {
                if sees_any[2 * at] || sees_any[2 * at + 1] {
                    take::<I, 2, 4>(
                        isa,
                        pair,
                        &block_keys,
                        &block_values,
                        &biases.as_chunks().0[at],
                        &mut next,
                    );
                }
            }
            if let Some(odd) = odd.as_mut_array()
                && sees_any[per_head - 1]
            {
                take::<I, 1, 8>(
                    isa,
                    odd,
                    &block_keys,
                    &block_values,
                    &biases.as_chunks().0[per_head - 1],
                    &mut next,
                );
            }
        }
    }
    let mut sums = vec![0.0; values.size];
    for (at, strip) in strips.iter().enumerate() {
        for (lane, (token, head)) in lanes(item.heads.start + at / per_head, at % per_head).enumerate() {
            for (sum, column) in sums.iter_mut().zip(strip.sums.as_flattened()) {
                *sum = I::lanes(column)[lane];
            }
            put(token, head, strip.softmax.partial(lane, &sums));
        }
    }
}

/// Returns whether the lanes see any of the cells. Spare lanes and cells are hidden.
#[inline(always)]
fn fill_bias<I: Isa>(
    isa: I,
    mask: &Rows<u16>,
    lanes: impl Iterator<Item = (usize, usize)>,
    cells: &[usize],
    bias: &mut [I::Float; BLOCK],
) -> bool {
    let mut halves = [[HIDDEN.to_le_bytes(); MAX_LANES]; BLOCK];
    let mut seen = 0;
    for (lane, (token, _)) in lanes.enumerate() {
        let row = mask.row(token, 0);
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

/// Copies one head's rows into 32-bit floats. Spare cells keep what they held.
///
/// They are made finite, or one sequence's overflow would reach queries that weigh it with zero.
#[inline(always)]
fn widen<I: Isa>(isa: I, rows: &Rows<Half>, cells: &[usize], head: usize, block: &mut [Slab]) {
    for (at, &cell) in cells.iter().enumerate() {
        for (slab, halves) in block.iter_mut().zip(rows.row(cell, head).as_chunks::<SIZE_STEP>().0) {
            for (wide, halves) in slab.0[at].chunks_exact_mut(I::LANES).zip(halves.chunks_exact(I::LANES)) {
                let values = isa.load_halves(halves.as_flattened());
                isa.store(isa.min(isa.max(values, isa.float(-LARGEST)), isa.float(LARGEST)), wide);
            }
        }
    }
}

/// Folds one block of cells into `STRIPS` strips, keeping `UNROLL` sums of each in registers.
#[inline(always)]
fn take<I: Isa, const STRIPS: usize, const UNROLL: usize>(
    isa: I,
    strips: &mut [Strip<I>; STRIPS],
    keys: &[Slab],
    values: &[Slab],
    biases: &[[I::Float; BLOCK]; STRIPS],
    next: &mut Upcoming,
) {
    let mut scores = *biases;
    add_scores::<I, STRIPS, UNROLL>(isa, strips, keys, &mut scores, next);
    let mut fades = [isa.float(0.0); STRIPS];
    for strip in 0..STRIPS {
        fades[strip] = strips[strip].softmax.weigh(isa, &mut scores[strip]);
    }
    add_values::<I, STRIPS, UNROLL>(isa, strips, values, &scores, fades, next);
}

#[inline(always)]
fn add_scores<I: Isa, const STRIPS: usize, const UNROLL: usize>(
    isa: I,
    strips: &[Strip<I>; STRIPS],
    keys: &[Slab],
    scores: &mut [[I::Float; BLOCK]; STRIPS],
    next: &mut Upcoming,
) {
    let mut sums = [[isa.float(0.0); UNROLL]; STRIPS];
    for cells in 0..BLOCK / UNROLL {
        for strip in 0..STRIPS {
            sums[strip] = scores[strip].as_chunks().0[cells];
        }
        for (at, slab) in keys.iter().enumerate() {
            next.fetch_one();
            for column in 0..SIZE_STEP {
                for (cell, key) in slab.0.as_chunks::<UNROLL>().0[cells].iter().enumerate() {
                    for (strip, sums) in strips.iter().zip(&mut sums) {
                        sums[cell] =
                            isa.mul_add(strip.queries[at][column], isa.float(key[column]), sums[cell]);
                    }
                }
            }
        }
        for strip in 0..STRIPS {
            scores[strip].as_chunks_mut().0[cells] = sums[strip];
        }
    }
}

#[inline(always)]
fn add_values<I: Isa, const STRIPS: usize, const UNROLL: usize>(
    isa: I,
    strips: &mut [Strip<I>; STRIPS],
    values: &[Slab],
    weights: &[[I::Float; BLOCK]; STRIPS],
    fades: [I::Float; STRIPS],
    next: &mut Upcoming,
) {
    let mut sums = [[isa.float(0.0); UNROLL]; STRIPS];
    for (at, slab) in values.iter().enumerate() {
        for columns in 0..SIZE_STEP / UNROLL {
            for strip in 0..STRIPS {
                sums[strip] = strips[strip].sums[at].as_chunks().0[columns];
                for sum in &mut sums[strip] {
                    *sum = isa.mul(*sum, fades[strip]);
                }
            }
            // These steps are twice as long as those over keys.
            next.fetch_one();
            next.fetch_one();
            for (cell, row) in slab.0.iter().enumerate() {
                for (column, &value) in row.as_chunks::<UNROLL>().0[columns].iter().enumerate() {
                    for (weights, sums) in weights.iter().zip(&mut sums) {
                        sums[column] = isa.mul_add(weights[cell], isa.float(value), sums[column]);
                    }
                }
            }
            for strip in 0..STRIPS {
                strips[strip].sums[at].as_chunks_mut().0[columns] = sums[strip];
            }
        }
    }
}
