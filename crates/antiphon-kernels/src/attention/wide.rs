//! Attention for many queries to a cell, as in a prompt, where the cost is that of the arithmetic.
//!
//! Each lane of a vector is one query, so nothing works across lanes. A block of cells is widened to
//! 32-bit floats once, and then meets every query of its head.

use std::f32::consts::LOG2_E;

use super::block::{Block, Strip};
use super::{Attention, BLOCK, HIDDEN, Item, Partial, Rows};
use crate::isa::{Isa, MAX_LANES};

#[inline(always)]
pub(super) fn attend<I: Isa>(
    isa: I,
    attention: &Attention,
    item: &Item,
    visible: &[usize],
    mut put: impl FnMut(usize, usize, Partial),
) {
    let Attention { values, mask, group, .. } = attention;
    let per_head = (item.tokens.len() * group).div_ceil(I::LANES);
    // The token and query head in each lane of a strip. The last strip may be short.
    let lanes = |head: usize, strip: usize| {
        let rows = strip * I::LANES..(item.tokens.len() * group).min((strip + 1) * I::LANES);
        rows.map(move |row| (item.tokens.start + row / group, head * group + row % group))
    };
    let mut strips = Vec::new();
    for head in item.heads.clone() {
        for strip in 0..per_head {
            strips.push(Strip::new(isa, attention, lanes(head, strip)));
        }
    }
    let mut block = Block::new(attention);
    let mut biases = vec![[isa.float(0.0); BLOCK]; per_head];
    let mut sees_any = vec![false; per_head];
    for (number, cells) in visible.chunks(BLOCK).enumerate() {
        for (strip, bias) in biases.iter_mut().enumerate() {
            sees_any[strip] = fill_bias(isa, mask, lanes(0, strip), cells, bias);
        }
        for (head, strips) in item.heads.clone().zip(strips.chunks_exact_mut(per_head)) {
            block.load(isa, cells, head);
            let (next, next_head) =
                if head + 1 < item.heads.end { (number, head + 1) } else { (number + 1, item.heads.start) };
            block.announce(visible.chunks(BLOCK).nth(next).unwrap_or_default(), next_head);
            let (pairs, odd) = strips.as_chunks_mut();
            for (at, pair) in pairs.iter_mut().enumerate() {
                if sees_any[2 * at] || sees_any[2 * at + 1] {
                    block.meet::<I, 2, 4>(isa, pair, &biases.as_chunks().0[at]);
                }
            }
            if let Some(odd) = odd.as_mut_array()
                && sees_any[per_head - 1]
            {
                block.meet::<I, 1, 8>(isa, odd, &biases.as_chunks().0[per_head - 1]);
            }
        }
    }
    let mut sums = vec![0.0; values.size];
    for (at, strip) in strips.iter().enumerate() {
        for (lane, (token, head)) in lanes(item.heads.start + at / per_head, at % per_head).enumerate() {
            for (sum, column) in sums.iter_mut().zip(strip.sums.as_flattened()) {
                *sum = I::lanes(column)[lane];
            }
            put(token, head, strip.softmax.partial(lane, &sums));
        }
    }
}

/// Returns whether the lanes see any of the cells. Spare lanes and cells are hidden.
#[inline(always)]
fn fill_bias<I: Isa>(
    isa: I,
    mask: &Rows<u16>,
    lanes: impl Iterator<Item = (usize, usize)>,
    cells: &[usize],
    bias: &mut [I::Float; BLOCK],
) -> bool {
    let mut halves = [[HIDDEN.to_le_bytes(); MAX_LANES]; BLOCK];
    let mut seen = 0;
    for (lane, (token, _)) in lanes.enumerate() {
        let row = mask.row(token, 0);
        for (halves, &cell) in halves.iter_mut().zip(cells) {
            halves[lane] = row[cell].to_le_bytes();
            seen |= row[cell] ^ HIDDEN;
        }
    }
    for (bias, halves) in bias.iter_mut().zip(&halves) {
        *bias = isa.mul(isa.load_halves(halves.as_flattened()), isa.float(LOG2_E));
    }
    seen != 0
}
