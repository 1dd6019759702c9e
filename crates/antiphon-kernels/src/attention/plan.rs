//! Cuts one attention into items that threads can take in any order.

use std::ops::Range;

/// How many queries share one reading of the cache.
const MAX_QUERIES: usize = 64;
/// The queries and sums of an item should stay in the L2 cache.
const STATE_BYTES: usize = 128 << 10;
/// Fewer cells than this are not worth a part of their own.
const MIN_CELLS: usize = 256;

pub(crate) struct Layout {
    pub tokens: usize,
    pub cells: usize,
    /// Key heads.
    pub heads: usize,
    pub group: usize,
    /// The size of a key plus that of a value.
    pub sizes: usize,
}

/// Some tokens and key heads, over one of `parts` equal runs of the cells that they see.
pub(crate) struct Item {
    pub tokens: Range<usize>,
    pub heads: Range<usize>,
    pub part: usize,
    pub parts: usize,
}

pub(crate) struct Plan {
    tokens: Cut,
    heads: Cut,
    parts: usize,
}

impl Plan {
    pub fn new(Layout { tokens, cells, heads, group, sizes }: Layout, threads: usize) -> Self {
        let tokens = Cut::new(tokens, MAX_QUERIES / group);
        let heads_that_fit = STATE_BYTES / (tokens.each * group * sizes * size_of::<f32>());
        let (tiles, sets) = (tokens.pieces().max(1), Cut::new(heads, heads_that_fit).pieces());
        // Spare threads get cells rather than heads: a model may have few, and whole cells are read fastest.
        let parts = (threads / (tiles * sets)).min(cells / MIN_CELLS).max(1);
        let even_sets = sets.next_multiple_of((threads / (tiles * parts)).max(1));
        Self { tokens, heads: Cut::new(heads, heads.div_ceil(even_sets)), parts }
    }

    pub fn parts(&self) -> usize {
        self.parts
    }

    pub fn items(&self) -> usize {
        self.tokens.pieces() * self.heads.pieces() * self.parts
    }

    pub fn item(&self, number: usize) -> Item {
        let (rest, part) = (number / self.parts, number % self.parts);
        // Later tokens see more cells, and the longest work should start first.
        let tokens = self.tokens.piece(self.tokens.pieces() - 1 - rest / self.heads.pieces());
        Item { tokens, heads: self.heads.piece(rest % self.heads.pieces()), part, parts: self.parts }
    }
}

/// `0..len`, in pieces of `each`.
struct Cut {
    len: usize,
    each: usize,
}

impl Cut {
    fn new(len: usize, most: usize) -> Self {
        Self { len, each: most.min(len).max(1) }
    }

    fn pieces(&self) -> usize {
        self.len.div_ceil(self.each)
    }

    fn piece(&self, number: usize) -> Range<usize> {
        number * self.each..self.len.min((number + 1) * self.each)
    }
}
