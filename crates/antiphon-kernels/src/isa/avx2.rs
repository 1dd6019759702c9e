//! AVX2, which multiplies bytes into 16-bit sums that have to be widened before they overflow.

use std::arch::x86_64::*;

use super::{Isa, Task, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }

    intrinsics! {
        fn pair_sums(codes: __m256i, values: i32) -> __m256i = _mm256_maddubs_epi16(codes, _mm256_set1_epi32(values));
        fn add_16(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
        fn add_32(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn widen(sums: __m256i, factors: __m256i) -> __m256i = _mm256_madd_epi16(sums, factors);
    }
}

impl Isa for Avx2 {
    const LANES: usize = 8;
    const LIMITS_PAIRS: bool = true;
    type Int = __m256i;
    type Float = __m256;

    fn run(self, task: impl Task) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(isa: Avx2, task: impl Task) {
            task.run(isa);
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(self, task) }
    }

    #[inline(always)]
    fn dot<const N: usize>(
        self,
        codes: &[__m256i; N],
        values: &[i32; N],
        factors: [i16; 2],
        bits: u32,
    ) -> __m256i {
        let zero = self.int(0);
        let factors = self.int(bytemuck::cast(if bits == 8 { factors } else { [1; 2] }));
        let steps_that_fit = (i16::MAX as usize / (2 * 127 * ((1 << bits) - 1))).clamp(1, N);
        let mut total = zero;
        for first in 0..N / steps_that_fit {
            let mut sums = zero;
            for step in first * steps_that_fit..(first + 1) * steps_that_fit {
                sums = self.add_16(sums, self.pair_sums(codes[step], values[step]));
            }
            total = self.add_32(total, self.widen(sums, factors));
        }
        total
    }

    intrinsics! {
        fn int(value: u32) -> __m256i = _mm256_set1_epi32(value.cast_signed());
        fn load_words(bytes: &[u8]) -> __m256i = _mm256_loadu_si256(bytes[..32].as_ptr().cast());
        fn store_low_bytes(a: __m256i, bytes: &mut [u8]) = {
            let fours = _mm256_shuffle_epi8(a, _mm256_set1_epi32(0x0c08_0400));
            let eight = _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256::<1>(fours));
            _mm_storeu_si64(bytes[..8].as_mut_ptr(), eight)
        };
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn shift_left(a: __m256i, bits: u32) -> __m256i = _mm256_sllv_epi32(a, _mm256_set1_epi32(bits.cast_signed()));
        fn shift_right(a: __m256i, bits: u32) -> __m256i = _mm256_srlv_epi32(a, _mm256_set1_epi32(bits.cast_signed()));
        fn to_float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn float(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn load(values: &[f32]) -> __m256 = _mm256_loadu_ps(values[..8].as_ptr());
        fn load_halves(bytes: &[u8]) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn sum(a: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn to_bits(a: __m256) -> __m256i = _mm256_castps_si256(a);
        fn with_bits(a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
    }
}
