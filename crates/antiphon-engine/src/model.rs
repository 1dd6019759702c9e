//! The little that scheduling and caching need from a model, so that tests can run on a fake one.

use std::ops::Range;

use crate::{Error, Token};

/// Names one of the sequences that a model holds state for.
pub(crate) type Seq = usize;

/// How a model remembers a sequence, which decides what can be taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    /// A cell for every token: any range can be shared, saved or removed.
    Full,
    /// Some layers forget old tokens: only the tokens of the latest pass can be taken back.
    Window,
    /// Some layers fold all tokens into one state: nothing can be taken back.
    Recurrent,
}

impl Memory {
    /// How many tokens of a state of `len` tokens serve a prompt that agrees with the first `common`.
    pub fn usable(self, common: usize, len: usize) -> usize {
        if self == Self::Full || common == len { common } else { 0 }
    }
}

/// The fixed sizes of a model's context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub memory: Memory,
    /// Tokens held over all sequences. A shared token counts once.
    pub cells: usize,
    pub sequences: usize,
}

/// One sequence's part in a pass.
#[derive(Debug, PartialEq)]
pub(crate) struct Run {
    pub seq: Seq,
    /// The sequence's length before the pass.
    pub position: usize,
    pub tokens: Vec<Token>,
    /// How many of the last tokens get logits.
    pub outputs: usize,
}

/// Asked during a pass whether its result is still wanted.
pub(crate) type Abandoned<'a> = &'a (dyn Fn() -> bool + Sync);

pub(crate) trait Model {
    fn shape(&self) -> Shape;

    /// Extends each sequence. Returns false if the pass was abandoned, which leaves them as they were.
    /// After an error the sequences hold nothing of use.
    fn pass(&mut self, runs: &[Run], abandoned: Abandoned) -> Result<bool, Error>;

    /// The logits after the latest pass's token number `index`, counted over all its runs.
    fn logits(&mut self, index: usize) -> &mut [f32];

    /// Lets `to` use some positions of `from` without a copy. Part of a sequence needs [`Memory::Full`].
    fn share(&mut self, from: Seq, to: Seq, positions: Range<usize>);

    /// Keeps the first `len` tokens, within what the [`Memory`] allows. Keeping none always works.
    fn truncate(&mut self, seq: Seq, len: usize);

    /// `None` if the state would take more than `limit` bytes.
    fn save(&mut self, seq: Seq, limit: u64) -> Option<Vec<u8>>;

    /// Fills an empty sequence from a saved state. On failure it stays empty.
    fn load(&mut self, seq: Seq, state: &[u8]) -> bool;
}

/// The length of the longest common prefix.
pub(crate) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
