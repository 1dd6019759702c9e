//! ggml's `FLASH_ATTN_EXT`, in its usual form.

use std::slice;

use super::{Tensor, Thread, is_on, isa, shape, source, sys};
use crate::attention::{Attend, Attention, Rows, SIZE_STEP};

/// How many queries share one reading of the cache.
const MAX_QUERIES: usize = 64;
/// The state of the heads that a thread takes together should stay in its L2 cache.
const STATE_BYTES: usize = 128 << 10;

/// Returns false, on every thread, for a form that ggml has to do.
///
/// # Safety
/// The operation is attention, and its tensors hold their data.
pub(super) unsafe fn compute(op: &Tensor, thread: &Thread) -> bool {
    // SAFETY: the caller's promise.
    let Some(attention) = (unsafe { describe(op) }) else { return false };
    let [size, query_heads, tokens, _] = shape(op);
    let heads = query_heads / attention.group;
    let tokens_each = (MAX_QUERIES / attention.group).clamp(1, tokens);
    let tiles = tokens.div_ceil(tokens_each);
    let queries = (tokens_each * attention.group).next_multiple_of(isa().lanes());
    let head_bytes = queries * (attention.keys.size + size) * size_of::<f32>();
    let heads_each = (STATE_BYTES / head_bytes).min(heads * tiles / thread.count).clamp(1, heads);
    let sets = heads.div_ceil(heads_each);

    for item in thread.share(tiles * sets) {
        // Later tokens see more cells, and the longest work should start first.
        let (tile, set) = (tiles - 1 - item / sets, item % sets);
        // SAFETY: the result is contiguous, and each token and head belongs to one item.
        let put = |token: usize, head: usize, result: &[f32]| unsafe {
            let place = op.data.cast::<f32>().add((token * query_heads + head) * size);
            place.copy_from_nonoverlapping(result.as_ptr(), size);
        };
        let tokens = tile * tokens_each..tokens.min((tile + 1) * tokens_each);
        let heads = set * heads_each..heads.min((set + 1) * heads_each);
        isa().run(Attend { attention: &attention, tokens, heads, put });
    }
    true
}

/// # Safety
/// As for [`compute`].
unsafe fn describe(op: &Tensor) -> Option<Attention<'_>> {
    let (queries, keys, values, mask) = (source(op, 0)?, source(op, 1)?, source(op, 2)?, source(op, 3)?);
    let [scale, position_bias, soft_cap] =
        [0, 1, 2].map(|at| f32::from_bits(op.op_params[at].cast_unsigned()));
    let [_, _, query_heads, streams] = shape(queries);
    let group = query_heads / shape(keys)[2];
    let is_cache =
        |tensor: &Tensor| tensor.type_ == sys::GGML_TYPE_F16 && shape(tensor)[0].is_multiple_of(SIZE_STEP);
    let usual = queries.type_ == sys::GGML_TYPE_F32
        && is_cache(keys)
        && is_cache(values)
        && shape(keys)[1..] == shape(values)[1..]
        && shape(mask)[0] == shape(keys)[1]
        && (streams, shape(mask)[2]) == (1, 1)
        && (position_bias, soft_cap) == (0.0, 0.0);
    // SAFETY: the types were checked; ggml itself requires a mask of f16 and sinks of f32.
    (is_on() && usual).then(|| unsafe {
        let sinks = source(op, 4).map(|sinks| rows(sinks).data);
        Attention {
            queries: rows(queries),
            keys: rows(keys),
            values: rows(values),
            mask: rows(mask),
            sinks,
            scale,
            group,
        }
    })
}

/// # Safety
/// The tensor holds data that is valid as `T`s, and nothing writes to it meanwhile.
unsafe fn rows<T>(tensor: &Tensor) -> Rows<'_, T> {
    // SAFETY: `ggml_nbytes` spans from the first element to the last.
    let data =
        unsafe { slice::from_raw_parts(tensor.data.cast(), sys::ggml_nbytes(tensor) / size_of::<T>()) };
    let [_, position_stride, head_stride, _] = tensor.nb.map(|bytes| bytes / size_of::<T>());
    Rows { data, size: shape(tensor)[0], position_stride, head_stride }
}
