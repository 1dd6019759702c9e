//! The arithmetic of [`wide`](super::wide) attention: a block of cells meets vectors of queries.

use std::f32::consts::LOG2_E;
use std::slice;

use half::f16;

use super::softmax::Softmax;
use super::{Attention, BLOCK, Half, Rows, SIZE_STEP};
use crate::isa::{Isa, prefetch};

const LARGEST: f32 = f16::MAX.to_f32_const();

/// `SIZE_STEP` values from each cell of a block. Fixed strides keep address arithmetic out of the loops.
#[derive(Clone)]
#[repr(align(64))]
struct Slab([[f32; SIZE_STEP]; BLOCK]);

/// One vector of queries under one key head.
pub(super) struct Strip<I: Isa> {
    queries: Vec<[I::Float; SIZE_STEP]>,
    pub sums: Vec<[I::Float; SIZE_STEP]>,
    pub softmax: Softmax<I>,
}

impl<I: Isa> Strip<I> {
    #[inline(always)]
    pub fn new(isa: I, attention: &Attention, lanes: impl Iterator<Item = (usize, usize)>) -> Self {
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

/// One head's keys and values in up to `BLOCK` cells.
pub(super) struct Block<'a> {
    keys: Vec<Slab>,
    values: Vec<Slab>,
    next: Upcoming<'a>,
}

impl<'a> Block<'a> {
    pub fn new(attention: &'a Attention<'a>) -> Self {
        let slabs = |size| vec![Slab([[0.0; SIZE_STEP]; BLOCK]); size / SIZE_STEP];
        let next = Upcoming { attention, cells: [].iter(), head: 0 };
        Self { keys: slabs(attention.keys.size), values: slabs(attention.values.size), next }
    }

    #[inline(always)]
    pub fn load<I: Isa>(&mut self, isa: I, cells: &[usize], head: usize) {
        widen(isa, &self.next.attention.keys, cells, head, &mut self.keys);
        widen(isa, &self.next.attention.values, cells, head, &mut self.values);
    }

    /// Says what will be loaded next.
    #[inline(always)]
    pub fn announce(&mut self, cells: &'a [usize], head: usize) {
        (self.next.cells, self.next.head) = (cells.iter(), head);
    }

    /// Folds the cells into `STRIPS` strips, keeping `UNROLL` sums of each in registers.
    #[inline(always)]
    pub fn meet<I: Isa, const STRIPS: usize, const UNROLL: usize>(
        &mut self,
        isa: I,
        strips: &mut [Strip<I>; STRIPS],
        biases: &[[I::Float; BLOCK]; STRIPS],
    ) {
        let mut scores = *biases;
        self.add_scores::<I, STRIPS, UNROLL>(isa, strips, &mut scores);
        let mut fades = [isa.float(0.0); STRIPS];
        for strip in 0..STRIPS {
            fades[strip] = strips[strip].softmax.weigh(isa, &mut scores[strip]);
        }
        self.add_values::<I, STRIPS, UNROLL>(isa, strips, &scores, fades);
    }

    #[inline(always)]
    fn add_scores<I: Isa, const STRIPS: usize, const UNROLL: usize>(
        &mut self,
        isa: I,
        strips: &[Strip<I>; STRIPS],
        scores: &mut [[I::Float; BLOCK]; STRIPS],
    ) {
        let mut sums = [[isa.float(0.0); UNROLL]; STRIPS];
        for cells in 0..BLOCK / UNROLL {
            for strip in 0..STRIPS {
                sums[strip] = scores[strip].as_chunks().0[cells];
            }
            for (at, slab) in self.keys.iter().enumerate() {
                self.next.fetch_one();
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
        &mut self,
        isa: I,
        strips: &mut [Strip<I>; STRIPS],
        weights: &[[I::Float; BLOCK]; STRIPS],
        fades: [I::Float; STRIPS],
    ) {
        let mut sums = [[isa.float(0.0); UNROLL]; STRIPS];
        for (at, slab) in self.values.iter().enumerate() {
            for columns in 0..SIZE_STEP / UNROLL {
                for strip in 0..STRIPS {
                    sums[strip] = strips[strip].sums[at].as_chunks().0[columns];
                    for sum in &mut sums[strip] {
                        *sum = isa.mul(*sum, fades[strip]);
                    }
                }
                // These steps are twice as long as those over keys.
                self.next.fetch_one();
                self.next.fetch_one();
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

/// Copies one head's rows into 32-bit floats. Spare cells keep what they held.
///
/// They are made finite, or one sequence's overflow would reach queries that weigh it with zero.
#[inline(always)]
fn widen<I: Isa>(isa: I, rows: &Rows<Half>, cells: &[usize], head: usize, block: &mut [Slab]) {
    for (at, &cell) in cells.iter().enumerate() {
        for (slab, halves) in block.iter_mut().zip(rows.row(cell, head).as_chunks::<SIZE_STEP>().0) {
            for (wide, halves) in slab.0[at].chunks_exact_mut(I::LANES).zip(halves.chunks_exact(I::LANES)) {
                let values = isa.load_halves(halves.as_flattened());
                let finite = isa.min(isa.max(values, isa.float(-LARGEST)), isa.float(LARGEST));
                wide.copy_from_slice(I::lanes(&finite));
            }
        }
    }
}
