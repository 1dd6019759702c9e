//! Attention over an f16 KV cache.
//!
//! Only the cells that some query can see are visited: cached prefixes of other sequences cost one look
//! at the mask. Cells are the outer loop and heads the inner one, because the heads of a cell are next
//! to each other in memory. A cell that many queries see is best served by [`wide`], and one that few
//! see by [`narrow`].

mod block;
mod narrow;
mod plan;
mod softmax;
mod wide;

use half::f16;
use plan::Item;
pub(crate) use plan::{Layout, Plan};
pub(crate) use softmax::{Partial, combine};

use crate::isa::{Isa, MAX_LANES, Task};

/// How many cells are taken at a time.
const BLOCK: usize = 32;
/// The sizes of keys and values must be multiples of this.
pub(crate) const SIZE_STEP: usize = MAX_LANES;
const HIDDEN: u16 = f16::NEG_INFINITY.to_bits();

/// Rows of `size` values, by position and head. Strides count in `T`s.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T> {
    pub data: &'a [T],
    pub size: usize,
    pub position_stride: usize,
    pub head_stride: usize,
}

impl<'a, T> Rows<'a, T> {
    #[inline(always)]
    fn row(&self, position: usize, head: usize) -> &'a [T] {
        &self.data[position * self.position_stride + head * self.head_stride..][..self.size]
    }
}

/// The bytes of a 16-bit float.
pub(crate) type Half = [u8; 2];

pub(crate) struct Attention<'a> {
    pub queries: Rows<'a, f32>,
    pub keys: Rows<'a, Half>,
    pub values: Rows<'a, Half>,
    /// For each token, a 16-bit float to add to its score for each cell.
    pub mask: Rows<'a, u16>,
    pub scale: f32,
    /// How many query heads share each key head.
    pub group: usize,
}

impl Attention<'_> {
    /// The work on one item. `put` gets a token, a query head and what the item adds to its result.
    pub fn attend(&self, item: Item, put: impl FnMut(usize, usize, Partial)) -> impl Task {
        Attend { attention: self, item, put }
    }

    /// The cells that any of the tokens sees, and how often a token sees one.
    #[inline(always)]
    fn visible_cells(&self, item: &Item) -> (Vec<usize>, usize) {
        let mut viewers = vec![0_u16; self.mask.size];
        for token in item.tokens.clone() {
            for (viewers, &bias) in viewers.iter_mut().zip(self.mask.row(token, 0)) {
                *viewers += u16::from(bias != HIDDEN);
            }
        }
        let sightings = viewers.iter().map(|&viewers| usize::from(viewers)).sum();
        ((0..viewers.len()).filter(|&cell| viewers[cell] != 0).collect(), sightings)
    }
}

struct Attend<'a, P> {
    attention: &'a Attention<'a>,
    item: Item,
    put: P,
}

impl<P: FnMut(usize, usize, Partial)> Task for Attend<'_, P> {
    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self { attention, item, put } = self;
        let (visible, sightings) = attention.visible_cells(&item);
        let [start, end] = [item.part, item.part + 1].map(|part| visible.len() * part / item.parts);
        // As measured, widening a cell and each vector of queries cost what a quarter of a vector does singly.
        let vectors = (item.tokens.len() * attention.group).div_ceil(I::LANES);
        if sightings * attention.group <= visible.len() * (1 + vectors) * I::LANES / 4 {
            narrow::attend(isa, attention, &item, &visible[start..end], put);
        } else {
            wide::attend(isa, attention, &item, &visible[start..end], put);
        }
    }
}
