//! Offers the kernels to ggml, and spreads their work over its threads.
//!
//! ggml calls these functions with tensors that are valid for the call. It calls `compute` on all its
//! threads at once, and waits for all of them before the next operation.

mod attention;
mod product;

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use llama_cpp_sys_2::{self as sys, ggml_tensor as Tensor};

use crate::isa::Detected;

static ISA: OnceLock<Option<Detected>> = OnceLock::new();
static ON: AtomicBool = AtomicBool::new(false);

/// Mirrors `antiphon_callbacks` in shim.cpp.
#[repr(C)]
struct Callbacks {
    takes_product: unsafe extern "C" fn(&Tensor) -> bool,
    takes_attention: unsafe extern "C" fn(&Tensor) -> bool,
    packed_size: unsafe extern "C" fn(&Tensor) -> usize,
    pack: unsafe extern "C" fn(&Tensor, *const u8),
    work_size: unsafe extern "C" fn(&Tensor, c_int) -> usize,
    compute: unsafe extern "C" fn(&Tensor, c_int, c_int, *mut c_void, *mut c_void),
}

unsafe extern "C" {
    fn antiphon_register_kernels(callbacks: Callbacks);
    fn ggml_barrier(pool: *mut c_void);
    fn ggml_threadpool_chunk_set(pool: *mut c_void, value: c_int);
    fn ggml_threadpool_chunk_add(pool: *mut c_void, value: c_int) -> c_int;
}

pub(crate) fn switch(on: bool) -> Option<&'static str> {
    let isa = ISA.get_or_init(|| {
        let callbacks = Callbacks {
            takes_product: product::takes,
            takes_attention: attention::takes,
            packed_size: product::packed_size,
            pack: product::pack,
            work_size,
            compute,
        };
        // SAFETY: the struct matches the shim's, and this runs once.
        Detected::all().next().inspect(|_| unsafe { antiphon_register_kernels(callbacks) })
    });
    ON.store(on, Ordering::Relaxed);
    isa.filter(|_| on).map(Detected::name)
}

fn is_on() -> bool {
    ON.load(Ordering::Relaxed)
}

fn isa() -> Detected {
    ISA.get().copied().flatten().expect("ggml knows of the kernels only once an instruction set is found")
}

/// One of the threads that compute an operation together.
struct Thread {
    index: usize,
    count: usize,
    pool: *mut c_void,
}

impl Thread {
    /// Waits for the other threads, which must all call it too.
    fn wait(&self) {
        // SAFETY: the pool is the one running this operation.
        unsafe { ggml_barrier(self.pool) }
    }

    /// This thread's share of `0..items`, for items that cost the same.
    fn even_share(&self, items: usize) -> Range<usize> {
        items * self.index / self.count..items * (self.index + 1) / self.count
    }

    /// Waits for the other threads, then yields this one's share of `0..items` as it gets to them.
    /// Every thread must call it, once.
    fn share(&self, items: usize) -> impl Iterator<Item = usize> {
        if self.index == 0 {
            // SAFETY: the pool is the one running this operation, and its counter is free for each operation's use.
            unsafe { ggml_threadpool_chunk_set(self.pool, self.count as c_int) };
        }
        self.wait();
        // SAFETY: as above.
        let later = std::iter::repeat_with(|| unsafe { ggml_threadpool_chunk_add(self.pool, 1) } as usize);
        std::iter::once(self.index).chain(later).take_while(move |&item| item < items)
    }
}

extern "C" fn work_size(op: &Tensor, threads: c_int) -> usize {
    match op.op {
        sys::GGML_OP_FLASH_ATTN_EXT => attention::work_size(op, threads as usize),
        _ => product::work_size(op),
    }
}

unsafe extern "C" fn compute(op: &Tensor, index: c_int, count: c_int, work: *mut c_void, pool: *mut c_void) {
    let thread = Thread { index: index as usize, count: count as usize, pool };
    // SAFETY: the shim passes on only what we said that we take, with a buffer of `work_size` bytes.
    unsafe {
        match op.op {
            sys::GGML_OP_FLASH_ATTN_EXT => attention::compute(op, &thread, work.cast()),
            _ => product::compute(op, &thread, work.cast()),
        }
    }
}

/// A tensor's lengths, innermost first.
fn shape(tensor: &Tensor) -> [usize; 4] {
    tensor.ne.map(|len| len as usize)
}

/// An operation's input, if it has one at this place.
fn source(op: &Tensor, index: usize) -> Option<&Tensor> {
    // SAFETY: sources are null or live for as long as the operation.
    unsafe { op.src[index].as_ref() }
}
