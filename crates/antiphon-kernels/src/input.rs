//! The inputs of a product, quantised to bytes as ggml does.

use crate::formats::{Format, GROUP};
use crate::isa::{Isa, ROUNDING, Task};

/// The largest of [`Input::factors`].
const MAX_FACTOR: f32 = 64.0;

/// 32 values of one token. A tile holds its first group for every token, then its second, and so on.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Input {
    /// Four signed bytes each.
    pub codes: [i32; GROUP / 4],
    pub scale: f32,
    /// How many times `scale` counts for the first pair of each four codes, and for the second.
    pub factors: [i16; 2],
    /// The sum of the quantised values under each of the weights' scales.
    pub sums: [f32; 2],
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
        for (index, values) in self.values.as_chunks().0.iter().enumerate() {
            let mut input = if I::LIMITS_PAIRS && self.format.bits() == 8 {
                let (scale, factors) = scales_for_pairs(values);
                round(isa, values, scale, factors)
            } else {
                round(isa, values, largest(values) / 127.0, [1.0; 2])
            };
            if !self.format.has_two_scales() {
                input.sums = [input.sums[0] + input.sums[1], 0.0];
            }
            (self.put)(index, input);
        }
    }
}

/// Compares them as integers, so that the loop vectorises and a NaN wins.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

/// Scales under which the sum of each pair fits a byte too, which spares multiplying bytes in halves.
/// That alone would cost precision. Scaling the first and second pairs apart wins it back.
#[inline(always)]
fn scales_for_pairs(values: &[f32; GROUP]) -> (f32, [f32; 2]) {
    let mut ranges = [[0.0; GROUP / 4]; 2];
    for (at, &[first, second]) in values.as_chunks().0.iter().enumerate() {
        ranges[at % 2][at / 2] = largest(&[first, second, first + second]);
    }
    let ranges = [largest(&ranges[0]), largest(&ranges[1])];
    let range = largest(&ranges);
    let factors = ranges.map(|part| (part / range * MAX_FACTOR).ceil().max(1.0));
    (range / 127.0 / MAX_FACTOR, factors)
}

#[inline(always)]
fn round<I: Isa>(isa: I, values: &[f32; GROUP], scale: f32, factors: [f32; 2]) -> Input {
    let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };
    let (mut by_lane, mut inverses) = (isa.float(0.0), isa.float(0.0));
    for lane in 0..I::LANES {
        I::lanes_mut(&mut by_lane)[lane] = factors[lane / 2 % 2];
        I::lanes_mut(&mut inverses)[lane] = inverse / factors[lane / 2 % 2];
    }
    let (mut bytes, mut sums) = ([0; GROUP], [isa.float(0.0); 2]);
    for at in (0..GROUP).step_by(I::LANES) {
        let rounded = isa.add(isa.mul(isa.load(&values[at..]), inverses), isa.float(ROUNDING));
        isa.store_low_bytes(isa.to_bits(rounded), &mut bytes[at..]);
        let sum = &mut sums[2 * at / GROUP];
        *sum = isa.mul_add(isa.sub(rounded, isa.float(ROUNDING)), by_lane, *sum);
    }
    let sums = [scale * isa.sum(sums[0]), scale * isa.sum(sums[1])];
    Input { codes: bytemuck::cast(bytes), scale, factors: [factors[0] as i16, factors[1] as i16], sums }
}
