//! The model's sequences, with the tokens and cells that each holds.
//!
//! llama.cpp does not say how full its pool is, so every change goes through here and is counted.

use std::ops::Range;

use crate::model::{Abandoned, Model, Run, Seq};
use crate::{Error, Token};

/// Kept empty, to pick out or take in part of a sequence.
const SCRATCH: Seq = 0;

pub(super) struct Pool<M> {
    pub model: M,
    sequences: Vec<Sequence>,
    /// How many sequences use each cell.
    users: Vec<u16>,
    free: Vec<usize>,
}

#[derive(Clone, Default)]
struct Sequence {
    tokens: Vec<Token>,
    cells: Vec<usize>,
}

impl<M: Model> Pool<M> {
    pub fn new(model: M) -> Self {
        let shape = model.shape();
        let sequences = vec![Sequence::default(); shape.sequences];
        Self { model, sequences, users: vec![0; shape.cells], free: (0..shape.cells).collect() }
    }

    /// The sequences that callers may use.
    pub fn seqs(&self) -> Range<Seq> {
        SCRATCH + 1..self.sequences.len()
    }

    pub fn tokens(&self, seq: Seq) -> &[Token] {
        &self.sequences[seq].tokens
    }

    pub fn free_cells(&self) -> usize {
        self.free.len()
    }

    /// How many cells these sequences hold between them.
    pub fn cells_of(&self, seqs: impl Iterator<Item = Seq>) -> usize {
        let mut seen = vec![false; self.users.len()];
        let cells = seqs.flat_map(|seq| &self.sequences[seq].cells);
        cells.filter(|&&cell| !std::mem::replace(&mut seen[cell], true)).count()
    }

    /// How many of the first tokens another sequence uses too. Only prefixes are ever shared.
    pub fn shared_len(&self, seq: Seq) -> usize {
        self.sequences[seq].cells.partition_point(|&cell| self.users[cell] > 1)
    }

    /// Needs a free cell for each token. After an error the sequences are empty.
    pub fn pass(&mut self, runs: &[Run], abandoned: Abandoned) -> Result<bool, Error> {
        let outcome = self.model.pass(runs, abandoned);
        for run in runs {
            match outcome {
                Ok(true) => self.append(run.seq, &run.tokens),
                Ok(false) => {}
                Err(_) => {
                    self.model.truncate(run.seq, 0);
                    self.truncate(run.seq, 0);
                }
            }
        }
        outcome
    }

    /// Starts the empty sequence `to` with the first `len` tokens of `from`.
    pub fn share(&mut self, from: Seq, to: Seq, len: usize) {
        self.model.share(from, to, 0..len);
        let Sequence { tokens, cells } = &self.sequences[from];
        cells[..len].iter().for_each(|&cell| self.users[cell] += 1);
        self.sequences[to] = Sequence { tokens: tokens[..len].to_vec(), cells: cells[..len].to_vec() };
    }

    pub fn truncate(&mut self, seq: Seq, len: usize) {
        let Sequence { tokens, cells } = &mut self.sequences[seq];
        if len >= tokens.len() {
            return;
        }
        self.model.truncate(seq, len);
        tokens.truncate(len);
        for cell in cells.drain(len..) {
            self.users[cell] -= 1;
            if self.users[cell] == 0 {
                self.free.push(cell);
            }
        }
    }

    /// The state of some positions of a sequence.
    pub fn save(&mut self, seq: Seq, positions: Range<usize>, limit: u64) -> Option<Vec<u8>> {
        self.model.share(seq, SCRATCH, positions);
        let state = self.model.save(SCRATCH, limit);
        self.model.truncate(SCRATCH, 0);
        state
    }

    /// Extends a sequence by `tokens`, from a state that covers at least their positions.
    /// Needs a free cell for every position in the state.
    pub fn load(&mut self, seq: Seq, tokens: &[Token], state: &[u8]) -> bool {
        let loaded = self.model.load(SCRATCH, state);
        if loaded {
            let len = self.tokens(seq).len();
            self.model.share(SCRATCH, seq, len..len + tokens.len());
            self.model.truncate(SCRATCH, 0);
            self.append(seq, tokens);
        }
        loaded
    }

    fn append(&mut self, seq: Seq, tokens: &[Token]) {
        let sequence = &mut self.sequences[seq];
        sequence.tokens.extend(tokens);
        for cell in self.free.drain(self.free.len() - tokens.len()..) {
            self.users[cell] = 1;
            sequence.cells.push(cell);
        }
    }
}
