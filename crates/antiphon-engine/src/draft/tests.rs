use std::time::Duration;

use super::*;
use crate::Token;

/// Milliseconds by size, as on a CPU whose kernels take tokens in fours.
fn in_fours(size: usize) -> u64 {
    (12 + 28 * (size / 4) + 24 * (size % 4)) as u64
}

/// How many times faster than a token a pass `reply` is generated, on a machine with these costs.
fn speed_up(prompt: &[Token], reply: &[Token], millis: fn(usize) -> u64) -> f32 {
    let (mut tokens, mut lookup, mut costs) = (prompt.to_vec(), Lookup::new(prompt), PassCosts::default());
    let (mut rest, mut spent) = (reply, 0);
    while !rest.is_empty() {
        let drafts = [lookup.draft(&tokens, rest.len() - 1)];
        let len = lengths(&drafts, 1, costs.at(tokens.len()))[0];
        spent += millis(1 + len);
        costs.record(1 + len, tokens.len(), Duration::from_millis(millis(1 + len)));
        let right =
            drafts[0][..len].iter().zip(rest).take_while(|(guess, token)| guess.token == **token).count();
        for &token in rest.split_off(..=right).unwrap() {
            tokens.push(token);
            lookup.advance(&tokens);
        }
    }
    (reply.len() as u64 * millis(1)) as f32 / spent as f32
}

fn random(seed: u64, len: usize, vocabulary: Token) -> Vec<Token> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..vocabulary)).collect()
}

#[test]
fn a_copy_is_drafted_and_found_again_after_each_edit() {
    let source = random(1, 400, 5000);
    assert!(speed_up(&source, &source, in_fours) > 3.5);
    let edited: Vec<_> = source.chunks(25).flat_map(|line| [&line[..23], &[9999]].concat()).collect();
    assert!(speed_up(&source, &edited, in_fours) > 2.0);
}

#[test]
fn text_that_only_seems_to_repeat_is_not_slowed() {
    for vocabulary in [4, 12, 100] {
        let speed_up = speed_up(&random(1, 400, vocabulary), &random(2, 1000, vocabulary), in_fours);
        assert!(speed_up > 0.99, "{speed_up} with {vocabulary} tokens");
    }
}

#[test]
fn drafting_stops_on_a_machine_where_batches_gain_nothing() {
    let source = random(1, 2000, 5000);
    let edited: Vec<_> = source.chunks(10).flat_map(|line| [&line[..9], &[9999]].concat()).collect();
    let speed_up = speed_up(&source, &edited, |size| 30 * size as u64);
    assert!(speed_up > 0.97, "{speed_up}");
}
