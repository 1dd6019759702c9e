//! A model and a reader for tests. The model's logits depend on every token before them, so any wrong
//! reuse changes the output, and it panics on whatever llama.cpp could not do.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use antiphon_protocol::{Piece, Stop, StopReason};

use crate::model::{Abandoned, Memory, Model, Run, Seq, Shape};
use crate::reader::Reader;
use crate::{Error, Token};

pub const VOCABULARY: Token = 24;
/// Ends a reply.
pub const END: Token = 0;
/// The reader forces [`FORCED`] after this token.
pub const TRIGGER: Token = 7;
pub const FORCED: [Token; 3] = [1, 2, 3];

#[derive(Clone, Copy)]
struct Cell {
    id: u64,
    token: Token,
    /// A hash of this token and all before it.
    state: u64,
}

pub struct FakeModel {
    shape: Shape,
    sequences: Vec<BTreeMap<usize, Cell>>,
    /// Each sequence's length before its latest pass.
    before_pass: Vec<usize>,
    rows: Vec<Option<Vec<f32>>>,
    next_id: u64,
    pub passes: usize,
    pub computed: usize,
    pub saves: usize,
}

impl FakeModel {
    pub fn new(shape: Shape) -> Self {
        let (sequences, before_pass) = (vec![BTreeMap::new(); shape.sequences], vec![0; shape.sequences]);
        Self { shape, sequences, before_pass, rows: Vec::new(), next_id: 0, passes: 0, computed: 0, saves: 0 }
    }

    pub fn cells_in_use(&self) -> usize {
        self.sequences.iter().flat_map(BTreeMap::values).map(|cell| cell.id).collect::<HashSet<_>>().len()
    }

    fn put(&mut self, seq: Seq, position: usize, token: Token, state: u64) {
        self.next_id += 1;
        assert!(self.sequences[seq].insert(position, Cell { id: self.next_id, token, state }).is_none());
    }
}

pub fn next_state(state: u64, token: Token) -> u64 {
    fastrand::Rng::with_seed(state.rotate_left(7) ^ u64::from(token)).u64(..)
}

/// Mostly repeats what followed the last two tokens before, so that drafts are often right.
pub fn logits(state: u64, tokens: &[Token]) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(state);
    let mut logits: Vec<_> = (0..VOCABULARY).map(|_| rng.f32() * 4.0).collect();
    logits[END as usize] -= 1.5;
    let earlier = tokens.windows(3).rev().find(|window| tokens.ends_with(&window[..2]));
    if let Some(window) = earlier.filter(|_| rng.f32() < 0.93) {
        logits[window[2] as usize] += 12.0;
    }
    logits
}

impl Model for FakeModel {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn pass(&mut self, runs: &[Run], abandoned: Abandoned) -> Result<bool, Error> {
        assert!(runs.iter().map(|run| run.tokens.len()).sum::<usize>() <= super::MAX_PASS);
        assert!(runs.iter().map(|run| run.outputs).sum::<usize>() <= super::MAX_OUTPUTS);
        if abandoned() {
            return Ok(false);
        }
        self.passes += 1;
        self.rows.clear();
        for run in runs {
            assert!(self.sequences[run.seq].keys().copied().eq(0..run.position), "a gap in a sequence");
            self.before_pass[run.seq] = run.position;
            self.computed += run.tokens.len();
            let mut tokens: Vec<_> = self.sequences[run.seq].values().map(|cell| cell.token).collect();
            let mut state = self.sequences[run.seq].values().last().map_or(0, |cell| cell.state);
            for (offset, &token) in run.tokens.iter().enumerate() {
                state = next_state(state, token);
                self.put(run.seq, tokens.len(), token, state);
                tokens.push(token);
                self.rows.push((offset + run.outputs >= run.tokens.len()).then(|| logits(state, &tokens)));
            }
        }
        assert!(self.cells_in_use() <= self.shape.cells, "the pool overflowed");
        Ok(true)
    }

    fn logits(&mut self, index: usize) -> &mut [f32] {
        self.rows[index].as_mut().unwrap()
    }

    fn share(&mut self, from: Seq, to: Seq, positions: Range<usize>) {
        assert!(self.shape.memory == Memory::Full || positions == (0..self.sequences[from].len()));
        let cells: Vec<_> =
            self.sequences[from].range(positions.clone()).map(|(&at, &cell)| (at, cell)).collect();
        assert_eq!(cells.len(), positions.len());
        self.before_pass[to] = positions.end;
        for (position, cell) in cells {
            assert!(self.sequences[to].insert(position, cell).is_none());
        }
    }

    fn truncate(&mut self, seq: Seq, len: usize) {
        let window_allows = self.shape.memory == Memory::Window && len >= self.before_pass[seq];
        assert!(len == 0 || self.shape.memory == Memory::Full || window_allows, "cannot step back");
        self.sequences[seq].split_off(&len);
    }

    fn save(&mut self, seq: Seq, limit: u64) -> Option<Vec<u8>> {
        let cells =
            self.sequences[seq].iter().flat_map(|(&at, cell)| [at as u64, cell.token.into(), cell.state]);
        self.saves += 1;
        Some(cells.flat_map(u64::to_le_bytes).collect::<Vec<_>>()).filter(|state| state.len() as u64 <= limit)
    }

    fn load(&mut self, seq: Seq, state: &[u8]) -> bool {
        assert!(self.sequences[seq].is_empty());
        let numbers: Vec<_> = state.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect();
        for &[position, token, state] in numbers.as_chunks().0 {
            self.put(seq, position as usize, token as Token, state);
        }
        assert!(self.cells_in_use() <= self.shape.cells, "the pool overflowed");
        true
    }
}

/// Reports each token as its number. With `grammar`, it also forces and forbids some.
pub struct FakeReader {
    grammar: bool,
    last: Option<Token>,
}

impl FakeReader {
    pub fn new(grammar: bool) -> Self {
        Self { grammar, last: None }
    }
}

impl Reader for FakeReader {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        let forbidden = if self.grammar { self.last } else { Some(END) };
        if let Some(token) = forbidden {
            logits[token as usize] = f32::NEG_INFINITY;
        }
        Ok(())
    }

    fn forced(&mut self) -> Vec<Token> {
        if self.grammar && self.last.is_none_or(|last| last == TRIGGER) {
            FORCED.to_vec()
        } else {
            Vec::new()
        }
    }

    fn accept(&mut self, token: Token, pieces: &mut Vec<Piece>) -> Result<Option<Stop>, Error> {
        self.last = Some(token);
        pieces.push(Piece::Text(token.to_string()));
        Ok((token == END).then(|| StopReason::EndTurn.into()))
    }

    fn cut_off(&mut self, _: &mut Vec<Piece>) {}
}
