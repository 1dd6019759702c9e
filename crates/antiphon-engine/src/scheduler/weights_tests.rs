//! Every kind of restore on llama.cpp itself: the logits must match those of a fresh prefill.

use std::path::Path;
use std::sync::{Arc, Mutex};

use antiphon_protocol::{Piece, Stop};

use super::Scheduler;
use super::rig::{self, Ask, run_dry, text};
use crate::llama::{Context, Weights};
use crate::model::{Memory, Shape};
use crate::reader::Reader;
use crate::source::tiny::{self, Architecture};
use crate::{Error, Token};

const CELLS: usize = 512;

/// Keeps the logits that it is shown.
struct Spy(Arc<Mutex<Vec<f32>>>);

impl Reader for Spy {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        *self.0.lock().unwrap() = logits.to_vec();
        Ok(())
    }

    fn forced(&mut self) -> Vec<Token> {
        Vec::new()
    }

    fn accept(&mut self, token: Token, pieces: &mut Vec<Piece>) -> Result<Option<Stop>, Error> {
        pieces.push(Piece::Text(token.to_string()));
        Ok(None)
    }

    fn cut_off(&mut self, _: &mut Vec<Piece>) {}
}

/// The tokens reused, and the logits after the prompt.
fn observe(scheduler: &mut Scheduler<Context>, prompt: &[Token]) -> (usize, Vec<f32>) {
    let logits = Arc::default();
    let mut answer = Ask::new(prompt, 1).submit_to_reader(scheduler, Box::new(Spy(Arc::clone(&logits))));
    run_dry(scheduler);
    (answer.read().reused.unwrap(), logits.lock().unwrap().clone())
}

/// The root mean square difference, as a share of the spread of `fresh`.
fn distance(fresh: &[f32], other: &[f32]) -> f32 {
    let mean = fresh.iter().sum::<f32>() / fresh.len() as f32;
    let spread: f32 = fresh.iter().map(|logit| (logit - mean).powi(2)).sum();
    (fresh.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / spread).sqrt()
}

fn check_restores(path: &Path, memory: Memory, tolerance: f32, text: impl Fn(u64, usize) -> Vec<Token>) {
    let weights = Arc::new(Weights::load(path).unwrap());
    assert_eq!(weights.memory(), memory);
    let shape = Shape { memory, cells: CELLS, sequences: rig::SEQUENCES };
    let start = |ram, disk| rig::scheduler(Context::new(Arc::clone(&weights), shape, 2).unwrap(), ram, disk);
    // Later turns rewrite the end of the first, as templates do. With 64 new tokens they take the same
    // path through ggml as a fresh prefill; smaller passes round differently, restored or not.
    let first = Ask { drafts: true, ..Ask::new(&text(1, 303), 30).marked() };
    let later = |start: &[Token], seed| [&start[..300], &text(seed, 64)].concat();
    let check = |scheduler: &mut Scheduler<Context>, level: &str, seed| {
        let prompt = later(&first.prompt, seed);
        let (reused, logits) = observe(scheduler, &prompt);
        let distance = distance(&observe(&mut start(0, None), &prompt).1, &logits);
        println!("{memory:?} from {level}: {reused} tokens reused, distance {distance}");
        assert!(reused >= 300 && distance < tolerance, "{memory:?} from {level}: {reused}, {distance}");
    };

    let folder = tempfile::tempdir().unwrap();
    let mut running = start(1 << 30, Some(folder.path()));
    first.run(&mut running);
    check(&mut running, "the pool", 2);
    Ask::new(&text(3, CELLS - 2), 1).run(&mut running);
    check(&mut running, "RAM", 4);
    running.close();
    check(&mut start(0, Some(folder.path())), "disk", 5);

    let [right, wrong] = [1, 6].map(|seed| observe(&mut start(0, None), &later(&text(seed, 300), 2)).1);
    let wrong = distance(&right, &wrong);
    println!("{memory:?} after another prefix: distance {wrong}");
    assert!(wrong > 2.0 * tolerance, "a wrong prefix would go unnoticed: {wrong}");
}

#[test]
fn restored_logits_match_a_fresh_prefill_on_each_architecture() {
    let folder = tempfile::tempdir().unwrap();
    for (architecture, memory) in [
        (Architecture::Llama, Memory::Full),
        (Architecture::SlidingWindow, Memory::Window),
        (Architecture::Recurrent, Memory::Recurrent),
        (Architecture::Hybrid, Memory::Recurrent),
    ] {
        let path = folder.path().join(format!("{architecture:?}.gguf"));
        tiny::write(architecture, &path);
        check_restores(&path, memory, 0.005, text);
    }
}

#[test]
#[ignore = "needs a model in ANTIPHON_TEST_MODEL"]
fn restored_logits_match_a_fresh_prefill_on_real_weights() {
    let path = std::env::var("ANTIPHON_TEST_MODEL").unwrap();
    // Words from the body of the vocabulary, different for each seed.
    let words = |seed, len| text(seed, len).iter().map(|token| 1000 + 500 * seed as Token + token).collect();
    check_restores(Path::new(&path), Memory::Full, 0.2, words);
}
