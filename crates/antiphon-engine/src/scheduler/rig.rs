//! Drives a scheduler by hand, for tests.

use std::path::Path;

use antiphon_protocol::{Piece, StopReason};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::fake::FakeReader;
use super::{Chunks, Job, Lane, Order, Output, Priority, Scheduler};
use crate::Token;
use crate::model::Model;
use crate::reader::Reader;
use crate::sampling::{Sampler, Sampling};
use crate::store::{Disk, Store, Workspace};

pub const PARALLEL: usize = 4;
pub const SEQUENCES: usize = 10;

pub fn scheduler<M: Model>(model: M, ram: u64, disk: Option<&Path>) -> Scheduler<M> {
    let disk = disk.map(|folder| Disk::open(folder, blake3::hash(b"engine"), 1 << 30).unwrap());
    Scheduler::new(Store::new(model, ram, disk), PARALLEL, Chunks::CPU)
}

/// Tokens that two seeds are very unlikely to share.
pub fn text(seed: u64, len: usize) -> Vec<Token> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(1..super::fake::VOCABULARY)).collect()
}

#[derive(Clone, Debug, Default)]
pub struct Ask {
    pub workspace: &'static str,
    pub priority: Priority,
    pub prompt: Vec<Token>,
    pub turn_ends: Vec<usize>,
    pub marks: Vec<usize>,
    pub max_tokens: usize,
    pub temperature: f32,
    pub grammar: bool,
    pub drafts: bool,
}

impl Ask {
    /// Its turn ends three tokens early, as if a generation prompt followed.
    pub fn new(prompt: &[Token], max_tokens: usize) -> Self {
        let turn_ends = vec![prompt.len().saturating_sub(3)];
        Self { prompt: prompt.to_vec(), turn_ends, max_tokens, ..Self::default() }
    }

    pub fn marked(self) -> Self {
        Self { marks: self.turn_ends.clone(), ..self }
    }

    pub fn sampler(&self) -> Sampler {
        Sampler::new(
            Sampling { temperature: self.temperature, top_p: 1.0, top_k: 0 },
            self.prompt.len() as u64,
        )
    }

    pub fn submit<M: Model>(&self, scheduler: &mut Scheduler<M>) -> Answer {
        self.submit_to_reader(scheduler, Box::new(FakeReader::new(self.grammar)))
    }

    pub fn submit_to_reader<M: Model>(
        &self,
        scheduler: &mut Scheduler<M>,
        reader: Box<dyn Reader>,
    ) -> Answer {
        let order = Order {
            lane: Lane { workspace: Workspace::named(self.workspace), priority: self.priority },
            prompt: self.prompt.clone(),
            turn_ends: self.turn_ends.clone(),
            marks: self.marks.clone(),
            max_tokens: self.max_tokens,
            window: scheduler.store.shape().cells,
            drafts: self.drafts,
            sampler: self.sampler(),
            reader,
        };
        let (sender, outputs) = mpsc::unbounded_channel();
        scheduler.submit(Job::new(order, sender, Default::default()));
        Answer { outputs, reused: None, tokens: Vec::new(), stop: None }
    }

    pub fn run<M: Model>(&self, scheduler: &mut Scheduler<M>) -> Answer {
        let mut answer = self.submit(scheduler);
        run_dry(scheduler);
        answer.read();
        answer
    }
}

/// Dropping it is a disconnect.
pub struct Answer {
    outputs: UnboundedReceiver<Output>,
    pub reused: Option<usize>,
    pub tokens: Vec<Token>,
    pub stop: Option<StopReason>,
}

impl Answer {
    pub fn read(&mut self) -> &Self {
        while let Ok(output) = self.outputs.try_recv() {
            match output {
                Output::Started { reused } => assert_eq!(self.reused.replace(reused), None),
                Output::Piece(Piece::Text(token)) => self.tokens.push(token.parse().unwrap()),
                Output::Finished { stop, output_tokens } => {
                    assert_eq!(output_tokens, self.tokens.len());
                    self.stop = Some(stop.reason);
                }
                other => panic!("{other:?}"),
            }
        }
        self
    }
}

pub fn run_dry<M: Model>(scheduler: &mut Scheduler<M>) {
    for _ in 0..100_000 {
        if scheduler.is_idle() {
            return;
        }
        scheduler.step();
    }
    panic!("the scheduler is stuck");
}
