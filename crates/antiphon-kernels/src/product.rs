//! Packed weights times a batch of tokens.
//!
//! Inputs are quantised to bytes, as ggml does. A group of weights is decoded into registers once
//! and then meets each token of a tile in turn, so the cost is even in the number of tokens.

use crate::formats::{Format, GROUP, Group};
use crate::isa::{Isa, ROUNDING, Task, prefetch};

/// The most tokens that share one decoding of the weights.
pub(crate) const TILE: usize = 32;
/// How far ahead of their use weights are fetched, in bytes.
const READ_AHEAD: usize = 2048;

/// 32 values of one token. A tile holds its first group for every token, then its second, and so on.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Input {
    /// Four signed bytes each.
    codes: [i32; GROUP / 4],
    scale: f32,
    /// The sums of the quantised values: all of them, and each half.
    sum: f32,
    half_sums: [f32; 2],
}

/// Quantises `values`, handing each group to `put` with its number.
pub(crate) struct Quantise<'a, P> {
    pub format: Format,
    pub values: &'a [f32],
    pub put: P,
}

impl<P: FnMut(usize, Input)> Task for Quantise<'_, P> {
    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) {
        for (index, values) in self.values.as_chunks::<GROUP>().0.iter().enumerate() {
            // As integers, so that the loop vectorises and a NaN wins.
            let mut largest = 0;
            for value in values {
                largest = largest.max(value.abs().to_bits());
            }
            // A slightly coarser scale costs less than multiplying each byte in two halves.
            if I::LIMITS_PAIRS && self.format.bits() == 8 {
                for [first, second] in values.as_chunks().0 {
                    largest = largest.max((first + second).abs().to_bits());
                }
            }
            let scale = f32::from_bits(largest) / 127.0;
            let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };
            let (mut bytes, mut sums) = ([0; GROUP], [isa.float(0.0); 2]);
            for at in (0..GROUP).step_by(I::LANES) {
                let scaled = isa.mul(isa.load(&values[at..]), isa.float(inverse));
                let rounded = isa.add(scaled, isa.float(ROUNDING));
                isa.store_low_bytes(isa.to_bits(rounded), &mut bytes[at..]);
                sums[2 * at / GROUP] = isa.add(sums[2 * at / GROUP], isa.sub(rounded, isa.float(ROUNDING)));
            }
            let half_sums = [scale * isa.sum(sums[0]), scale * isa.sum(sums[1])];
            let input =
                Input { codes: bytemuck::cast(bytes), scale, sum: half_sums[0] + half_sums[1], half_sums };
            (self.put)(index, input);
        }
    }
}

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
        self.isa.dot(&self.codes, &input.codes.as_chunks().0[self.index], self.bits)
    }

    #[inline(always)]
    fn add_scaled(&self, dot: I::Int, input: &Input, total: &mut I::Float) {
        let isa = self.isa;
        let sum = if STEPS == input.codes.len() { input.sum } else { input.half_sums[self.index] };
        *total = isa.mul_add(self.offset, isa.float(sum), *total);
        *total = isa.mul_add(isa.to_float(dot), isa.mul(self.scale, isa.float(input.scale)), *total);
    }
}
