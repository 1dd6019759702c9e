//! ggml's `MUL_MAT`, for weights that were loaded into our buffer.

use std::slice;

use super::{Tensor, Thread, is_on, isa, shape, source, sys};
use crate::formats::{Format, GROUP};
use crate::input::{Input, Quantise};
use crate::product::{Multiply, TILE};

/// A thread takes about this many bytes of weights at a time: they stay in its L2 cache while every
/// tile of tokens passes over them.
const CHUNK_BYTES: usize = 128 << 10;
/// With fewer chunks than this for each thread, some threads would end long before others.
const CHUNKS_PER_THREAD: usize = 4;

fn format(weights: &Tensor) -> Option<Format> {
    match weights.type_ {
        sys::GGML_TYPE_Q4_0 => Some(Format::Q4_0),
        sys::GGML_TYPE_Q8_0 => Some(Format::Q8_0),
        sys::GGML_TYPE_Q4_K => Some(Format::Q4_K),
        sys::GGML_TYPE_Q6_K => Some(Format::Q6_K),
        _ => None,
    }
}

pub(super) unsafe extern "C" fn takes(op: &Tensor) -> bool {
    let (Some(weights), Some(inputs)) = (source(op, 0), source(op, 1)) else { return false };
    let is_packed_already = !weights.data.is_null();
    let is_matrix = shape(weights)[2..] == [1, 1] && weights.view_src.is_null();
    let has_plain_inputs = inputs.type_ == sys::GGML_TYPE_F32 && inputs.nb[0] == size_of::<f32>();
    (is_on() || is_packed_already) && is_matrix && has_plain_inputs && format(weights).is_some()
}

pub(super) unsafe extern "C" fn packed_size(weights: &Tensor) -> usize {
    shape(weights)[1].next_multiple_of(isa().lanes()) * weights.nb[1]
}

pub(super) unsafe extern "C" fn pack(weights: &Tensor, rows: *const u8) {
    let Some(format) = format(weights) else { return };
    let [columns, count, ..] = shape(weights);
    // SAFETY: `rows` is the whole tensor as the file has it, and its place was made with `packed_size`.
    let (rows, panels) = unsafe {
        let panels = slice::from_raw_parts_mut(weights.data.cast(), packed_size(weights));
        (slice::from_raw_parts(rows, count * weights.nb[1]), panels)
    };
    format.pack(rows, columns, isa().lanes(), panels);
}

pub(super) fn work_size(op: &Tensor) -> usize {
    source(op, 1).map_or(0, |inputs| shape(inputs).iter().product::<usize>() / GROUP * size_of::<Input>())
}

/// # Safety
/// [`takes`] accepted the operation, and `work` has [`work_size`] bytes.
pub(super) unsafe fn compute(op: &Tensor, thread: &Thread, work: *mut Input) {
    let (Some(weights), Some(inputs)) = (source(op, 0), source(op, 1)) else { return };
    let Some(format) = format(weights) else { return };
    let (isa, [columns, rows, ..], [_, first, second, third]) = (isa(), shape(weights), shape(inputs));
    let (tokens, groups) = (first * second * third, columns / GROUP);
    let tile_of = |token: usize| token / TILE * TILE..tokens.min((token / TILE + 1) * TILE);

    for token in thread.even_share(tokens) {
        let place = [0, token % first, token / first % second, token / first / second];
        let offset: usize = place.iter().zip(inputs.nb).map(|(index, stride)| index * stride).sum();
        let tile = tile_of(token);
        // SAFETY: the offset is that of a row of floats. Each token has its own places in `work`.
        let task = unsafe {
            let start = work.add(tile.start * groups + token - tile.start);
            let values = slice::from_raw_parts(inputs.data.byte_add(offset).cast(), columns);
            Quantise { format, values, put: move |group, input| start.add(group * tile.len()).write(input) }
        };
        isa.run(task);
    }

    // SAFETY: `pack` filled the tensor's place, and nothing writes to it again.
    let packed: &[u8] = unsafe { slice::from_raw_parts(weights.data.cast(), packed_size(weights)) };
    let panel_bytes = isa.lanes() * weights.nb[1];
    let chunk_panels =
        (CHUNK_BYTES.min(packed.len() / (CHUNKS_PER_THREAD * thread.count)) / panel_bytes).max(1);
    let chunk_bytes = chunk_panels * panel_bytes;
    for chunk in thread.share(packed.len().div_ceil(chunk_bytes)) {
        let panels = &packed[chunk * chunk_bytes..packed.len().min((chunk + 1) * chunk_bytes)];
        for tile in (0..tokens).step_by(TILE).map(tile_of) {
            // SAFETY: `share` waited until all threads had written their tokens.
            let inputs = unsafe { slice::from_raw_parts(work.add(tile.start * groups), tile.len() * groups) };
            let put = |token: usize, row: usize, results: &[f32]| {
                let row = chunk * chunk_panels * results.len() + row;
                // SAFETY: the result is contiguous, and these rows belong to this chunk alone.
                unsafe {
                    let place = op.data.cast::<f32>().add((tile.start + token) * rows + row);
                    // A whole panel is one vector store, where a copy of any length would be a call.
                    if row + results.len() <= rows {
                        place.copy_from_nonoverlapping(results.as_ptr(), results.len());
                    } else {
                        copy_last_rows(results, slice::from_raw_parts_mut(place, rows - row));
                    }
                }
            };
            isa.run(Multiply { format, columns, panels, tile: inputs, put });
        }
    }
}

#[cold]
#[inline(never)]
fn copy_last_rows(results: &[f32], rows: &mut [f32]) {
    rows.copy_from_slice(&results[..rows.len()]);
}
