//! Packed weights times a batch of tokens.
//!
//! A group of weights is decoded into registers once and then meets each token of a tile in turn, so
//! the cost is even in the number of tokens.

use crate::formats::{Format, GROUP, Group};
use crate::input::Input;
use crate::isa::{Isa, Task, prefetch};

/// The most tokens that share one decoding of the weights.
pub(crate) const TILE: usize = 32;
/// How far ahead of their use weights are fetched, in bytes.
const READ_AHEAD: usize = 2048;

/// Multiplies some panels by one tile of tokens.
///
/// `put` gets a token's number in the tile, the first row of a panel counted from the first of
/// `panels`, and one result for each lane.
pub(crate) struct Multiply<'a, P> {
    pub format: Format,
    pub columns: usize,
    pub panels: &'a [u8],
    pub tile: &'a [Input],
    pub put: P,
}

impl<P: FnMut(usize, usize, &[f32])> Task for Multiply<'_, P> {
    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        // Each arm is compiled with its format as a constant.
        match self.format {
            Format::Q4_0 => self.in_format(isa, Format::Q4_0),
            Format::Q8_0 => self.in_format(isa, Format::Q8_0),
            Format::Q4_K => self.in_format(isa, Format::Q4_K),
            Format::Q6_K => self.in_format(isa, Format::Q6_K),
        }
    }
}

impl<P: FnMut(usize, usize, &[f32])> Multiply<'_, P> {
    #[inline(always)]
    fn in_format<I: Isa>(mut self, isa: I, format: Format) {
        let tokens = self.tile.len() / (self.columns / GROUP);
        let mut totals = [isa.float(0.0); TILE];
        let totals = &mut totals[..tokens];
        for (index, panel) in self.panels.chunks_exact(I::LANES * format.row_bytes(self.columns)).enumerate()
        {
            totals.fill(isa.float(0.0));
            let mut tile = self.tile;
            for block in panel.chunks_exact(I::LANES * format.bytes()) {
                let groups = format.values() / GROUP;
                for group in 0..groups {
                    let share = block.len() / groups;
                    prefetch(block.as_ptr().wrapping_add(READ_AHEAD + group * share), share);
                    let inputs;
                    (inputs, tile) = tile.split_at(tokens);
                    let group = format.group(isa, block, group);
                    if format.has_two_scales() {
                        Part::<I, 4>::of(isa, format, &group, 0).add(inputs, totals);
                        Part::<I, 4>::of(isa, format, &group, 1).add(inputs, totals);
                    } else {
                        Part::<I, 8>::of(isa, format, &group, 0).add(inputs, totals);
                    }
                }
            }
            for (token, total) in totals.iter().enumerate() {
                (self.put)(token, index * I::LANES, I::lanes(total));
            }
        }
    }
}

/// `STEPS` vectors of a group's codes, with their scale: the whole group, or one of its halves.
struct Part<I: Isa, const STEPS: usize> {
    isa: I,
    bits: u32,
    index: usize,
    codes: [I::Int; STEPS],
    scale: I::Float,
    offset: I::Float,
}

impl<I: Isa, const STEPS: usize> Part<I, STEPS> {
    #[inline(always)]
    fn of(isa: I, format: Format, group: &Group<I>, index: usize) -> Self {
        let (codes, scale, offset) =
            (group.codes.as_chunks().0[index], group.scales[index], group.offsets[index]);
        Self { isa, bits: format.bits(), index, codes, scale, offset }
    }

    /// Each token is scaled while the next is multiplied: one token alone is a long chain of waits.
    #[inline(always)]
    fn add(&self, inputs: &[Input], totals: &mut [I::Float]) {
        let mut dot = self.dot(&inputs[0]);
        for (token, next) in inputs[1..].iter().enumerate() {
            let next = self.dot(next);
            self.add_scaled(dot, &inputs[token], &mut totals[token]);
            dot = next;
        }
        self.add_scaled(dot, &inputs[inputs.len() - 1], &mut totals[inputs.len() - 1]);
    }

    #[inline(always)]
    fn dot(&self, input: &Input) -> I::Int {
        self.isa.dot(&self.codes, &input.codes.as_chunks().0[self.index], input.factors, self.bits)
    }

    #[inline(always)]
    fn add_scaled(&self, dot: I::Int, input: &Input, total: &mut I::Float) {
        let isa = self.isa;
        *total = isa.mul_add(self.offset, isa.float(input.sums[self.index]), *total);
        *total = isa.mul_add(isa.to_float(dot), isa.mul(self.scale, isa.float(input.scale)), *total);
    }
}
