//! AVX-512's width in plain Rust, so that any machine checks the 16-lane layouts.

use std::array::from_fn;

use crate::isa::{Isa, Task};

#[derive(Clone, Copy)]
pub struct Emulated;

type Int = [u32; 16];
type Float = [f32; 16];

macro_rules! by_lane {
    ($lane:ident: $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        fn $name(self, $($argument: $kind),*) -> $result {
            from_fn(|$lane| {
                _ = $lane;
                $body
            })
        }
    )*};
}

fn dot(codes: u32, values: i32) -> i32 {
    let pairs = codes.to_le_bytes().into_iter().zip(values.to_le_bytes());
    pairs.map(|(code, value)| i32::from(code) * i32::from(value.cast_signed())).sum()
}

impl Isa for Emulated {
    const LANES: usize = 16;
    type Int = Int;
    type Float = Float;

    fn run(self, task: impl Task) {
        task.run(self);
    }

    fn store_low_bytes(self, a: Int, bytes: &mut [u8]) {
        bytes[..16].copy_from_slice(&a.map(|lane| lane as u8));
    }

    fn sum(self, a: Float) -> f32 {
        a.iter().sum()
    }

    fn dot<const N: usize>(self, codes: &[Int; N], values: &[i32; N], _: [i16; 2], _: u32) -> Int {
        from_fn(|i| {
            codes.iter().zip(values).map(|(code, &value)| dot(code[i], value)).sum::<i32>().cast_unsigned()
        })
    }

    by_lane! { i:
        fn int(value: u32) -> Int = value;
        fn load_words(bytes: &[u8]) -> Int = u32::from_le_bytes(bytes.as_chunks().0[i]);
        fn and(a: Int, b: Int) -> Int = a[i] & b[i];
        fn xor(a: Int, b: Int) -> Int = a[i] ^ b[i];
        fn shift_left(a: Int, bits: u32) -> Int = a[i] << bits;
        fn shift_right(a: Int, bits: u32) -> Int = a[i] >> bits;
        fn to_float(a: Int) -> Float = a[i].cast_signed() as f32;
        fn float(value: f32) -> Float = value;
        fn load(values: &[f32]) -> Float = values[i];
        fn load_halves(bytes: &[u8]) -> Float = half::f16::from_le_bytes(bytes.as_chunks().0[i]).to_f32();
        fn add(a: Float, b: Float) -> Float = a[i] + b[i];
        fn sub(a: Float, b: Float) -> Float = a[i] - b[i];
        fn mul(a: Float, b: Float) -> Float = a[i] * b[i];
        fn max(a: Float, b: Float) -> Float = if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: Float, b: Float) -> Float = a[i].min(b[i]);
        fn mul_add(a: Float, b: Float, c: Float) -> Float = a[i].mul_add(b[i], c[i]);
        fn to_bits(a: Float) -> Int = a[i].to_bits();
        fn with_bits(a: Int) -> Float = f32::from_bits(a[i]);
    }
}
