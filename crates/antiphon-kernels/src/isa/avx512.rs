//! AVX-512 with VNNI, which multiplies four bytes into a 32-bit sum in one instruction.

use std::arch::x86_64::*;

use super::{Isa, Task, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni")).then_some(Self(()))
    }

    intrinsics! {
        fn add_products(sums: __m512i, codes: __m512i, values: i32) -> __m512i =
            _mm512_dpbusd_epi32(sums, codes, _mm512_set1_epi32(values));
        fn add_32(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
    }
}

impl Isa for Avx512 {
    const LANES: usize = 16;
    type Int = __m512i;
    type Float = __m512;

    fn run(self, task: impl Task) {
        #[target_feature(enable = "avx512f,avx512vnni")]
        fn enabled(isa: Avx512, task: impl Task) {
            task.run(isa);
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(self, task) }
    }

    #[inline(always)]
    fn dot<const N: usize>(self, codes: &[__m512i; N], values: &[i32; N], _: [i16; 2], _: u32) -> __m512i {
        // Two chains, since each instruction waits for the one before it.
        let mut sums = [self.int(0); 2];
        for (step, (&code, &value)) in codes.iter().zip(values).enumerate() {
            sums[step % 2] = self.add_products(sums[step % 2], code, value);
        }
        self.add_32(sums[0], sums[1])
    }

    intrinsics! {
        fn int(value: u32) -> __m512i = _mm512_set1_epi32(value.cast_signed());
        fn load_words(bytes: &[u8]) -> __m512i = _mm512_loadu_si512(bytes[..64].as_ptr().cast());
        fn store_low_bytes(a: __m512i, bytes: &mut [u8]) = _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(a));
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shift_left(a: __m512i, bits: u32) -> __m512i = _mm512_sllv_epi32(a, _mm512_set1_epi32(bits.cast_signed()));
        fn shift_right(a: __m512i, bits: u32) -> __m512i = _mm512_srlv_epi32(a, _mm512_set1_epi32(bits.cast_signed()));
        fn to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn float(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(values: &[f32]) -> __m512 = _mm512_loadu_ps(values[..16].as_ptr());
        fn load_halves(bytes: &[u8]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn sum(a: __m512) -> f32 = _mm512_reduce_add_ps(a);
        fn to_bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn with_bits(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
    }
}
