//! The vector operations that the kernels are written in.
//!
//! A value of an [`Isa`] type proves that the CPU has that instruction set, so its methods are safe.
//! Everything between [`Isa::run`] and these methods is `#[inline(always)]` and free of closures,
//! because only inlined code is compiled for the instruction set.

mod avx2;
mod avx512;

use std::slice;

pub(crate) use avx2::Avx2;
pub(crate) use avx512::Avx512;
use bytemuck::Pod;

/// Work that can be compiled for any instruction set.
pub(crate) trait Task {
    fn run<I: Isa>(self, isa: I);
}

pub(crate) trait Isa: Copy {
    /// How many 32-bit values a vector holds.
    const LANES: usize;
    /// Whether [`dot`](Self::dot) on 8-bit codes needs each pair of values to add up to 128 at most.
    const LIMITS_PAIRS: bool = false;
    type Int: Copy;
    type Float: Pod;

    fn run(self, task: impl Task);

    fn int(self, value: u32) -> Self::Int;
    fn load_words(self, bytes: &[u8]) -> Self::Int;
    fn store_low_bytes(self, a: Self::Int, bytes: &mut [u8]);
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, bits: u32) -> Self::Int;
    fn shift_right(self, a: Self::Int, bits: u32) -> Self::Int;
    /// For each lane, the sum of its unsigned bytes in all of `codes` times `values`, four to a vector.
    /// Codes have at most `bits` bits, `N` is 4 or 8, and no value is -128. Where pairs are limited,
    /// the first and second pair of each four are multiplied by `factors`. Elsewhere those must be 1.
    fn dot<const N: usize>(
        self,
        codes: &[Self::Int; N],
        values: &[i32; N],
        factors: [i16; 2],
        bits: u32,
    ) -> Self::Int;
    fn to_float(self, a: Self::Int) -> Self::Float;

    fn float(self, value: f32) -> Self::Float;
    fn load(self, values: &[f32]) -> Self::Float;
    fn load_halves(self, bytes: &[u8]) -> Self::Float;
    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `b` if either is NaN.
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn min(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// The sum of all lanes.
    fn sum(self, a: Self::Float) -> f32;
    fn to_bits(self, a: Self::Float) -> Self::Int;
    fn with_bits(self, a: Self::Int) -> Self::Float;

    #[inline(always)]
    fn lanes(a: &Self::Float) -> &[f32] {
        bytemuck::cast_slice(slice::from_ref(a))
    }

    #[inline(always)]
    fn lanes_mut(a: &mut Self::Float) -> &mut [f32] {
        bytemuck::cast_slice_mut(slice::from_mut(a))
    }

    /// `(a >> shift) & mask`
    #[inline(always)]
    fn field(self, a: Self::Int, shift: u32, mask: u32) -> Self::Int {
        self.and(self.shift_right(a, shift), self.int(mask))
    }

    /// Two to the power of `x`, for `x` up to 0, within 4e-6. Negative infinity gives exactly 0.
    #[inline(always)]
    fn exp2(self, x: Self::Float) -> Self::Float {
        let x = self.max(self.float(-127.0), x);
        // The sum's low bits are the rounded `x` plus 127, which is the exponent field of its power.
        let biased = self.add(x, self.float(ROUNDING + 127.0));
        let fraction = self.sub(x, self.sub(biased, self.float(ROUNDING + 127.0)));
        let mut series = self.float(1.333_355_8e-3);
        for term in [9.618_129e-3, 5.550_411e-2, 2.402_265e-1, std::f32::consts::LN_2, 1.0] {
            series = self.mul_add(series, fraction, self.float(term));
        }
        self.mul(series, self.with_bits(self.shift_left(self.to_bits(biased), 23)))
    }
}

/// Adding this to a small float rounds it to an integer, held in the sum's low bits.
pub(crate) const ROUNDING: f32 = 12_582_912.0;

/// The most lanes of any instruction set.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(crate) enum Detected {
    Avx512(Avx512),
    Avx2(Avx2),
}

impl Detected {
    /// The fastest first.
    pub fn all() -> impl Iterator<Item = Self> {
        Avx512::detect().map(Self::Avx512).into_iter().chain(Avx2::detect().map(Self::Avx2))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512(_) => "AVX-512 VNNI",
            Self::Avx2(_) => "AVX2",
        }
    }

    pub fn lanes(self) -> usize {
        match self {
            Self::Avx512(_) => Avx512::LANES,
            Self::Avx2(_) => Avx2::LANES,
        }
    }

    pub fn run(self, task: impl Task) {
        match self {
            Self::Avx512(isa) => isa.run(task),
            Self::Avx2(isa) => isa.run(task),
        }
    }
}

/// Asks for the cache lines of `len` bytes at `start`, which need not be valid memory.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    for line in 0..len.div_ceil(64) {
        // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(64 * line).cast()) }
    }
}

/// Implements methods of [`Isa`] as one expression of intrinsics each.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions, and each pointer comes from a
            // slice that was just cut to the length of the access.
            unsafe { $body }
        }
    )*};
}
use intrinsics;
