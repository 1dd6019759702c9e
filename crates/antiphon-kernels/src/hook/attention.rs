//! ggml's `FLASH_ATTN_EXT`, in its usual form.

use std::slice;

use super::{Tensor, Thread, is_on, isa, shape, source, sys};
use crate::attention::{Attention, Layout, Partial, Plan, Rows, SIZE_STEP, combine};

/// A [`Partial`] waits in the work buffer as its sums, followed by this many floats.
const TRAILER: usize = 2;

pub(super) unsafe extern "C" fn takes(op: &Tensor) -> bool {
    let [Some(queries), Some(keys), Some(values), Some(mask)] = [0, 1, 2, 3].map(|at| source(op, at)) else {
        return false;
    };
    let [_, position_bias, soft_cap] = parameters(op);
    let is_cache =
        |tensor: &Tensor| tensor.type_ == sys::GGML_TYPE_F16 && shape(tensor)[0].is_multiple_of(SIZE_STEP);
    is_on()
        && queries.type_ == sys::GGML_TYPE_F32
        && is_cache(keys)
        && is_cache(values)
        && shape(keys)[1..] == shape(values)[1..]
        && shape(mask)[0] == shape(keys)[1]
        && (shape(queries)[3], shape(mask)[2]) == (1, 1)
        && (position_bias, soft_cap) == (0.0, 0.0)
}

/// In bytes. Fewer threads never need more.
pub(super) fn work_size(op: &Tensor, threads: usize) -> usize {
    let [size, query_heads, tokens, _] = shape(op);
    let parts = plan(op, threads).parts();
    if parts == 1 { 0 } else { tokens * query_heads * parts * (size + TRAILER) * size_of::<f32>() }
}

/// # Safety
/// [`takes`] accepted the operation, its tensors hold their data, and `work` has [`work_size`] bytes.
pub(super) unsafe fn compute(op: &Tensor, thread: &Thread, work: *mut f32) {
    let (plan, [size, query_heads, tokens, _]) = (plan(op, thread.count), shape(op));
    let (parts, record) = (plan.parts(), size + TRAILER);
    // SAFETY: `takes` checked the types; ggml itself requires a mask of f16 and sinks of f32.
    let (attention, sinks) = unsafe {
        let attention = Attention {
            queries: rows(input(op, 0)),
            keys: rows(input(op, 1)),
            values: rows(input(op, 2)),
            mask: rows(input(op, 3)),
            scale: parameters(op)[0],
            group: query_heads / shape(input(op, 1))[2],
        };
        (attention, source(op, 4).map(|sinks| rows::<f32>(sinks).data))
    };
    let sink = |query: usize| sinks.map(|sinks| sinks[query % query_heads]);
    // SAFETY: the result is contiguous, and below, each query's is asked for once.
    let result =
        |query: usize| unsafe { slice::from_raw_parts_mut(op.data.cast::<f32>().add(query * size), size) };

    for item in thread.share(plan.items()) {
        let item = plan.item(item);
        let part = item.part;
        isa().run(attention.attend(item, |token, head, partial: Partial| {
            let query = token * query_heads + head;
            if parts == 1 {
                return combine([partial].into_iter(), sink(query), result(query));
            }
            // SAFETY: each query and part belongs to one item, and has its own record.
            let record =
                unsafe { slice::from_raw_parts_mut(work.add((query * parts + part) * record), record) };
            record[..size].copy_from_slice(partial.sums);
            record[size..].copy_from_slice(&[partial.highest, partial.weight]);
        }));
    }
    if parts > 1 {
        thread.wait();
        for query in thread.even_share(tokens * query_heads) {
            // SAFETY: all threads have written their records.
            let records = unsafe { slice::from_raw_parts(work.add(query * parts * record), parts * record) };
            let partials = records.chunks_exact(record).map(|record| Partial {
                sums: &record[..size],
                highest: record[size],
                weight: record[size + 1],
            });
            combine(partials, sink(query), result(query));
        }
    }
}

fn plan(op: &Tensor, threads: usize) -> Plan {
    let ([value_size, query_heads, tokens, _], [key_size, cells, heads, _]) =
        (shape(op), shape(input(op, 1)));
    Plan::new(
        Layout { tokens, cells, heads, group: query_heads / heads, sizes: key_size + value_size },
        threads,
    )
}

/// The scale, the largest position bias and the soft cap.
fn parameters(op: &Tensor) -> [f32; 3] {
    [0, 1, 2].map(|at| f32::from_bits(op.op_params[at].cast_unsigned()))
}

fn input(op: &Tensor, index: usize) -> &Tensor {
    source(op, index).expect("`takes` found it")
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
