use half::f16;
use llama_cpp_sys_2 as sys;

use super::{Machine, between};
use crate::formats::{Format, GROUP};
use crate::input::{Input, Quantise};
use crate::product::{Multiply, TILE};

const FORMATS: [(Format, sys::ggml_type); 4] = [
    (Format::Q4_0, sys::GGML_TYPE_Q4_0),
    (Format::Q8_0, sys::GGML_TYPE_Q8_0),
    (Format::Q4_K, sys::GGML_TYPE_Q4_K),
    (Format::Q6_K, sys::GGML_TYPE_Q6_K),
];

/// Blocks of any bits, or of the largest or smallest codes throughout.
fn weights(rng: &mut fastrand::Rng, format: Format, values: usize) -> Vec<u8> {
    let mut bytes = vec![0; format.row_bytes(values)];
    for block in bytes.chunks_exact_mut(format.bytes()) {
        match [0x00, 0xff, 0x7f, 0x80].get(rng.usize(..8)) {
            Some(&extreme) => block.fill(extreme),
            None => rng.fill(block),
        }
        for half in block[format.halves()].as_chunks_mut().0 {
            let limit = [0.0, 1e-6, 0.01, 0.01, 0.01, 6e4][rng.usize(..6)];
            *half = f16::from_f32(between(rng, limit)).to_le_bytes();
        }
    }
    bytes
}

/// What ggml says that the weights are.
fn decode(kind: sys::ggml_type, bytes: &[u8], count: usize) -> Vec<f32> {
    let mut values = vec![0.0; count];
    // SAFETY: `bytes` holds whole blocks for `count` values.
    unsafe {
        (*sys::ggml_get_type_traits(kind)).to_float.expect("ggml can decode it")(
            bytes.as_ptr().cast(),
            values.as_mut_ptr(),
            count as i64,
        )
    };
    values
}

/// Values that bytes hold exactly, so that only the kernel's own error is left.
fn exact_inputs(rng: &mut fastrand::Rng, count: usize, limits_pairs: bool) -> Vec<f32> {
    let mut values = Vec::new();
    while values.len() < count {
        let (scale, all) = ([0.0, 1e-20, 1.0, 0.03, 1e15][rng.usize(..5)], [127, -127].get(rng.usize(..4)));
        let mut group: [i8; GROUP] = std::array::from_fn(|_| all.copied().unwrap_or(rng.i8(-127..=127)));
        group[rng.usize(..GROUP)] = all.copied().unwrap_or(-127);
        let mut scales = [scale; 2];
        if limits_pairs {
            // First pairs and second pairs each have a scale, which their sums must not widen.
            scales[rng.usize(..2)] /= f32::from(1_u8 << rng.u8(..=6));
            (group[0], group[2]) = (127, -127);
            for [first, second] in group.as_chunks_mut().0 {
                *second = first.saturating_add(*second).clamp(-126, 126) - *first;
            }
        }
        values.extend(group.iter().enumerate().map(|(at, &code)| f32::from(code) * scales[at / 2 % 2]));
    }
    values
}

/// The results by token, then by row.
fn multiply(
    machine: Machine,
    format: Format,
    weights: &[u8],
    inputs: &[f32],
    columns: usize,
) -> Vec<Vec<f32>> {
    let (rows, tokens) = (weights.len() / format.row_bytes(columns), inputs.len() / columns);
    let padded = rows.next_multiple_of(machine.lanes());
    let mut panels = vec![0xee; padded * format.row_bytes(columns)];
    format.pack(weights, columns, machine.lanes(), &mut panels);
    let mut tile = vec![Input::default(); inputs.len() / GROUP];
    for (token, values) in inputs.chunks(columns).enumerate() {
        machine.run(Quantise { format, values, put: |group, input| tile[group * tokens + token] = input });
    }
    let mut results = vec![vec![f32::NAN; padded]; tokens];
    let put = |token: usize, row: usize, values: &[f32]| {
        results[token][row..][..values.len()].copy_from_slice(values)
    };
    machine.run(Multiply { format, columns, panels: &panels, tile: &tile, put });
    results
}

#[test]
fn products_match_the_reference() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (machine, (format, kind)) in Machine::all().flat_map(|machine| FORMATS.map(|it| (machine, it))) {
        for _ in 0..60 {
            let (rows, tokens) = (rng.usize(1..40), rng.usize(1..=TILE));
            let columns = format.values() * rng.usize(1..4);
            let weights = weights(&mut rng, format, rows * columns);
            let inputs = exact_inputs(&mut rng, tokens * columns, machine.limits_pairs(format));
            let decoded = decode(kind, &weights, rows * columns);
            let results = multiply(machine, format, &weights, &inputs, columns);
            for (input, results) in inputs.chunks(columns).zip(results) {
                let rows = decoded.chunks(columns).zip(weights.chunks(format.row_bytes(columns)));
                for ((row, blocks), result) in rows.zip(results) {
                    let expected: f64 =
                        row.iter().zip(input).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
                    // Codes and offsets are summed apart, so rounding goes by the scales, not the result.
                    let close =
                        (f64::from(result) - expected).abs() <= 1e-6 * largest_result(format, blocks, input);
                    assert!(close, "{format:?} on {}: {result}, not {expected}", machine.name());
                }
            }
        }
    }
}

#[test]
fn the_largest_codes_times_any_inputs_do_not_saturate() {
    let weights: Vec<u8> = f16::ONE.to_le_bytes().into_iter().chain([127; GROUP]).collect();
    let mut rng = fastrand::Rng::with_seed(3);
    for machine in Machine::all() {
        for (middle, spread) in [(1.0, 0.0), (-1.0, 0.01), (0.5, 0.5), (0.0, 1.0)] {
            let inputs: Vec<_> = (0..TILE * GROUP).map(|_| middle + between(&mut rng, spread)).collect();
            let results = multiply(machine, Format::Q8_0, &weights, &inputs, GROUP);
            for (input, results) in inputs.chunks(GROUP).zip(results) {
                // Each input is within half a step of at most 2.02 / 127.
                let error = results[0] - 127.0 * input.iter().sum::<f32>();
                assert!(error.abs() <= 1.02 * GROUP as f32, "{error} on {}", machine.name());
            }
        }
    }
}

/// What the product could come to with these scales, whatever the codes.
fn largest_result(format: Format, blocks: &[u8], input: &[f32]) -> f64 {
    let largest_code = match format {
        Format::Q4_0 => 8.0,
        Format::Q8_0 => 128.0,
        Format::Q4_K => 63.0 * 15.0,
        Format::Q6_K => 128.0 * 32.0,
    };
    let block = |(block, inputs): (&[u8], &[f32])| {
        let scales =
            block[format.halves()].as_chunks().0.iter().map(|&half| f16::from_le_bytes(half).to_f64().abs());
        largest_code * scales.sum::<f64>() * inputs.iter().map(|input| f64::from(input.abs())).sum::<f64>()
    };
    blocks.chunks(format.bytes()).zip(input.chunks(format.values())).map(block).sum()
}

/// `q8_0` weights whose row `n` picks out value `n`.
fn identity() -> Vec<u8> {
    let row =
        |row| f16::ONE.to_le_bytes().into_iter().chain((0..GROUP).map(move |column| u8::from(row == column)));
    (0..GROUP).flat_map(row).collect()
}

/// A model's activations have outliers.
#[test]
fn inputs_with_outliers_lose_no_more_than_with_ggmls_rounding() {
    let mut rng = fastrand::Rng::with_seed(5);
    for machine in Machine::all() {
        let (mut ours, mut ggmls) = (0.0, 0.0);
        for _ in 0..300 {
            let inputs = [(); GROUP].map(|()| between(&mut rng, 1.0) / (0.02 + rng.f32()));
            let step = inputs.iter().fold(0.0, |largest, input| input.abs().max(largest)) / 127.0;
            let results = multiply(machine, Format::Q8_0, &identity(), &inputs, GROUP).concat();
            for (input, result) in inputs.into_iter().zip(results) {
                ours += (input - result).powi(2);
                ggmls += (input - (input / step).round() * step).powi(2);
            }
        }
        assert!(ours <= 1.01 * ggmls, "{ours} against {ggmls} on {}", machine.name());
    }
}

#[test]
fn inputs_are_rounded_to_the_nearest_of_255_steps_and_a_nan_spreads() {
    let identity = identity();
    let mut rng = fastrand::Rng::with_seed(2);
    for machine in Machine::all() {
        for limit in [1e-44, 1e-30, 1.0, 1e30] {
            let inputs: Vec<_> = (0..TILE * GROUP).map(|_| between(&mut rng, limit)).collect();
            let results = multiply(machine, Format::Q8_0, &identity, &inputs, GROUP).concat();
            let range = if machine.limits_pairs(Format::Q8_0) { 2.0 * limit } else { limit };
            let tolerance = (range * 0.505 / 127.0).max(1e-40);
            assert!(
                inputs.iter().zip(results).all(|(input, result)| (input - result).abs() <= tolerance),
                "{limit}"
            );
        }
        let mut inputs = [1.0; GROUP];
        inputs[7] = f32::NAN;
        assert!(
            multiply(machine, Format::Q8_0, &identity, &inputs, GROUP)[0]
                .iter()
                .all(|result| result.is_nan())
        );
    }
}
