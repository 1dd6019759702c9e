use half::f16;

use super::{Machine, between};
use crate::attention::{Attend, Attention, Rows, SIZE_STEP};

/// Heads lie next to each other, as in llama.cpp's cache.
fn rows<T>(data: &[T], size: usize, heads: usize, per_value: usize) -> Rows<'_, T> {
    Rows { data, size, position_stride: heads * size * per_value, head_stride: size * per_value }
}

fn halves(rng: &mut fastrand::Rng, count: usize, limit: f32) -> (Vec<f64>, Vec<u8>) {
    let values: Vec<_> = (0..count).map(|_| f16::from_f32(between(rng, limit))).collect();
    (
        values.iter().map(|value| value.to_f64()).collect(),
        values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    )
}

#[test]
fn attention_matches_the_reference() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (machine, case) in Machine::all().flat_map(|machine| (0..80).map(move |case| (machine, case))) {
        let (tokens, cells, heads, group) =
            (rng.usize(2..20), rng.usize(1..150), rng.usize(1..4), rng.usize(1..6));
        let [key_size, value_size] = [(); 2].map(|()| SIZE_STEP * rng.usize(1..6));
        let sharpness = [0.0, 1.0, 1.0, 30.0][case % 4];
        let queries: Vec<_> =
            (0..tokens * heads * group * key_size).map(|_| between(&mut rng, sharpness)).collect();
        let (keys, mut key_bytes) = halves(&mut rng, cells * heads * key_size, 4.0);
        let (values, mut value_bytes) = halves(&mut rng, cells * heads * value_size, 6e4);
        let sinks: Vec<_> = (0..heads * group).map(|_| between(&mut rng, 5.0)).collect();
        let sinks = rng.bool().then_some(&sinks[..]);
        let share = [0.0, 0.02, 0.5, 1.0][rng.usize(..4)];
        let bias = |rng: &mut fastrand::Rng| {
            if rng.f32() < share { [0.0, -1.5][rng.usize(..2)] } else { f32::NEG_INFINITY }
        };
        let mut mask: Vec<_> = (0..tokens * cells).map(|_| f16::from_f32(bias(&mut rng)).to_bits()).collect();
        // A cell may hold anything without harm to the tokens that do not see it.
        let unseen = rng.usize(..cells);
        mask.iter_mut().skip(unseen).step_by(cells).for_each(|bias| *bias = f16::NEG_INFINITY.to_bits());
        let poisoned = tokens - 1;
        mask[poisoned * cells + unseen] = 0;
        key_bytes.chunks_mut(2 * heads * key_size).nth(unseen).unwrap().fill(0xff);
        value_bytes.chunks_mut(2 * heads * value_size).nth(unseen).unwrap().fill(0xff);

        let attention = Attention {
            queries: rows(&queries, key_size, heads * group, 1),
            keys: rows(&key_bytes, key_size, heads, 2),
            values: rows(&value_bytes, value_size, heads, 2),
            mask: rows(&mask, cells, 1, 1),
            sinks,
            scale: 0.125,
            group,
        };
        let (tokens, some_heads) = (rng.usize(..tokens - 1)..tokens, rng.usize(..heads)..heads);
        let mut checked = std::collections::HashSet::new();
        let put = |token: usize, head: usize, result: &[f32]| {
            let query = &queries[(token * heads * group + head) * key_size..][..key_size];
            let score = |cell: usize| {
                let key = &keys[(cell * heads + head / group) * key_size..];
                let dot: f64 = query.iter().zip(key).map(|(&q, k)| f64::from(q) * k).sum();
                dot * 0.125 + f16::from_bits(mask[token * cells + cell]).to_f64()
            };
            let scores: Vec<_> =
                (0..cells).map(score).chain(sinks.map(|sinks| f64::from(sinks[head]))).collect();
            let highest = scores.iter().copied().fold(f64::MIN, f64::max);
            let total: f64 =
                scores.iter().map(|score| (score - highest).exp()).sum::<f64>().max(f64::MIN_POSITIVE);
            for (at, &found) in result.iter().enumerate().filter(|_| token != poisoned) {
                let value = |cell: usize| values[(cell * heads + head / group) * value_size + at];
                let expected: f64 =
                    (0..cells).map(|cell| (scores[cell] - highest).exp() / total * value(cell)).sum();
                assert!(
                    (f64::from(found) - expected).abs() < 1e-4 * 6e4,
                    "{} {case}: {found}, not {expected}",
                    machine.name()
                );
            }
            assert!(result.len() == value_size && checked.insert((token, head)));
        };
        machine.run(Attend { attention: &attention, tokens: tokens.clone(), heads: some_heads.clone(), put });
        assert_eq!(checked.len(), tokens.len() * some_heads.len() * group);
    }
}
