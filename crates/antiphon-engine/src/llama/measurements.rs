//! Our kernels beside ggml's on real weights. These switch the kernels for the whole process, so
//! each is run alone; docs/benchmarks.md has the commands.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::{Context, Vocabulary, Weights, switch_kernels};
use crate::Token;
use crate::chat::Vocab;
use crate::model::{Model, Run, Shape};
use crate::scheduler::{Chunks, MAX_OUTPUTS};

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set"))
}

/// A context, and English text in its tokens.
fn start(path: &str, kernels: bool, cells: usize) -> (Context, Vec<Token>) {
    switch_kernels(kernels);
    let weights = Arc::new(Weights::load(Path::new(path)).unwrap());
    let text = Vocabulary::new(Arc::clone(&weights)).tokenize(include_str!("../../../../LICENSE-APACHE"));
    let shape = Shape { memory: weights.memory(), cells: cells.max(512), sequences: 1 };
    (Context::new(weights, shape, num_cpus::get()).unwrap(), text.into_iter().cycle().take(cells).collect())
}

fn pass(context: &mut Context, position: usize, tokens: &[Token], outputs: usize) -> f64 {
    let began = Instant::now();
    assert!(context.pass(&[Run { seq: 0, position, tokens: tokens.to_vec(), outputs }], &|| false).unwrap());
    began.elapsed().as_secs_f64()
}

#[test]
#[ignore = "a benchmark: needs ANTIPHON_BENCH_MODEL, ANTIPHON_BENCH_DEPTH and ANTIPHON_KERNELS"]
fn time_passes() {
    let depth: usize = setting("ANTIPHON_BENCH_DEPTH").parse().unwrap();
    let (mut context, text) =
        start(&setting("ANTIPHON_BENCH_MODEL"), setting("ANTIPHON_KERNELS") == "on", depth + 16);
    pass(&mut context, 0, &text[..1], 1);
    context.truncate(0, 0);
    let chunks = (0..).step_by(Chunks::CPU.alone).zip(text[..depth].chunks(Chunks::CPU.alone));
    let seconds: f64 = chunks.map(|(position, tokens)| pass(&mut context, position, tokens, 1)).sum();
    print!("prefill of {depth}: {:.1} tokens/s; then, in ms, a pass of", depth as f64 / seconds);
    for size in [1, 2, 4, 8, 16] {
        let mut times = [(); 5].map(|()| {
            context.truncate(0, depth);
            pass(&mut context, depth, &text[depth..][..size], size)
        });
        times.sort_by(f64::total_cmp);
        print!("  {size}: {:.0}", times[2] * 1e3);
    }
    println!();
}

/// The log-probabilities after each token of the text.
fn predictions(path: &str, kernels: bool) -> Vec<Vec<f32>> {
    let (mut context, text) = start(path, kernels, 1024);
    let mut rows = Vec::new();
    for tokens in text.chunks(MAX_OUTPUTS) {
        pass(&mut context, rows.len(), tokens, tokens.len());
        rows.extend((0..tokens.len()).map(|index| {
            let logits = context.logits(index);
            let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
            logits.iter().map(|logit| logit - total).collect()
        }));
    }
    rows
}

#[test]
#[ignore = "needs an unquantised ANTIPHON_BENCH_REFERENCE, and its quantisations in ANTIPHON_BENCH_MODEL"]
fn divergence_from_the_unquantised_model_is_that_of_ggml() {
    let reference = predictions(&setting("ANTIPHON_BENCH_REFERENCE"), false);
    for path in setting("ANTIPHON_BENCH_MODEL").split(',') {
        let [ours, stock] = [true, false].map(|kernels| {
            let found = predictions(path, kernels);
            let pairs = reference.iter().flatten().zip(found.iter().flatten());
            pairs.map(|(&p, &q)| f64::from(p.exp() * (p - q))).sum::<f64>() / reference.len() as f64
        });
        println!("{path}: mean KL divergence {ours:.5}, with ggml's kernels {stock:.5}");
        assert!(ours <= stock * 1.05);
    }
}
