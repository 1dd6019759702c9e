//! A llama.cpp context as a [`Model`].

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::{Weights, failure, prepare, sys};
use crate::Error;
use crate::model::{Abandoned, Memory, Model, Run, Seq, Shape};
use crate::scheduler::{MAX_OUTPUTS, MAX_PASS};

/// The KV pool and the buffers to compute in.
pub(crate) struct Context {
    raw: NonNull<sys::llama_context>,
    shape: Shape,
    weights: Arc<Weights>,
    suppressed: Vec<usize>,
}

// SAFETY: a context is tied to no thread, and every call on it takes `&mut self`.
unsafe impl Send for Context {}

impl Context {
    pub fn new(weights: Arc<Weights>, shape: Shape, threads: usize) -> Result<Self, Error> {
        prepare();
        // SAFETY: the defaults are valid parameters, and `weights` is kept for as long as the context.
        let raw = unsafe {
            let params = sys::llama_context_params {
                n_ctx: shape.cells as u32,
                n_batch: MAX_PASS as u32,
                n_ubatch: MAX_PASS as u32,
                n_seq_max: shape.sequences as u32,
                // llama.cpp reserves a row for each sequence, and aborts if that is more.
                n_outputs_max: MAX_OUTPUTS.max(shape.sequences) as u32,
                n_outputs_max_per_seq: 0,
                n_threads: threads as i32,
                n_threads_batch: threads as i32,
                // Sequences can share cells only within one pool.
                kv_unified: true,
                // A smaller pool for sliding-window layers could fill up unseen by our count of cells.
                swa_full: true,
                no_perf: true,
                ..sys::llama_context_default_params()
            };
            sys::llama_init_from_model(weights.raw(), params)
        };
        let raw = NonNull::new(raw)
            .ok_or_else(|| failure(format_args!("cannot make a context of {} tokens", shape.cells)))?;
        let mut context = Self { raw, shape, suppressed: weights.suppressed_tokens(), weights };
        // Without one, llama.cpp runs each pass as an encoder would, with no sight of earlier ones.
        if context.memory().is_null() {
            return Err(Error::new("the model keeps no memory of its context, so it cannot continue text"));
        }
        Ok(context)
    }

    fn memory(&mut self) -> sys::llama_memory_t {
        // SAFETY: the context is live.
        unsafe { sys::llama_get_memory(self.raw.as_ptr()) }
    }

    /// llama.cpp aborts the process on a sequence that it does not have.
    fn id(&self, seq: Seq) -> sys::llama_seq_id {
        assert!(seq < self.shape.sequences);
        seq as sys::llama_seq_id
    }
}

unsafe extern "C" fn is_abandoned(data: *mut c_void) -> bool {
    // SAFETY: `pass` registers a pointer to its argument, and removes it before it returns.
    unsafe { (*data.cast::<Abandoned>())() }
}

impl Model for Context {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn pass(&mut self, runs: &[Run], mut abandoned: Abandoned) -> Result<bool, Error> {
        prepare();
        let (mut tokens, mut positions, mut seqs, mut wanted) = (vec![], vec![], vec![], vec![]);
        for run in runs {
            for (offset, &token) in run.tokens.iter().enumerate() {
                tokens.push(token as sys::llama_token);
                positions.push((run.position + offset) as sys::llama_pos);
                seqs.push(self.id(run.seq));
                wanted.push(i8::from(offset + run.outputs >= run.tokens.len()));
            }
        }
        let mut seq_counts = vec![1; seqs.len()];
        let mut seq_lists: Vec<_> = seqs.iter_mut().map(std::ptr::from_mut).collect();
        let batch = sys::llama_batch {
            n_tokens: tokens.len() as i32,
            token: tokens.as_mut_ptr(),
            embd: null_mut(),
            pos: positions.as_mut_ptr(),
            n_seq_id: seq_counts.as_mut_ptr(),
            seq_id: seq_lists.as_mut_ptr(),
            logits: wanted.as_mut_ptr(),
        };
        // SAFETY: every array has `n_tokens` entries and outlives the call, as does `abandoned`.
        let status = unsafe {
            // A recurrent state that is left half updated cannot be put back.
            if self.shape.memory != Memory::Recurrent {
                sys::llama_set_abort_callback(
                    self.raw.as_ptr(),
                    Some(is_abandoned),
                    (&raw mut abandoned).cast(),
                );
            }
            let status = sys::llama_decode(self.raw.as_ptr(), batch);
            sys::llama_synchronize(self.raw.as_ptr());
            sys::llama_set_abort_callback(self.raw.as_ptr(), None, null_mut());
            status
        };
        match status {
            0 => Ok(true),
            2 => {
                runs.iter().for_each(|run| self.truncate(run.seq, run.position));
                Ok(false)
            }
            _ => Err(failure(format_args!("the model failed with status {status}"))),
        }
    }

    fn logits(&mut self, index: usize) -> &mut [f32] {
        // SAFETY: a row has one logit for each token and lasts until the next pass, which needs `&mut self`.
        unsafe {
            let row = sys::llama_get_logits_ith(self.raw.as_ptr(), index as i32);
            assert!(!row.is_null(), "token {index} of the pass has no logits");
            let size = sys::llama_vocab_n_tokens(sys::llama_model_get_vocab(self.weights.raw()));
            let logits = std::slice::from_raw_parts_mut(row, size as usize);
            self.suppressed.iter().for_each(|&token| logits[token] = f32::NEG_INFINITY);
            logits
        }
    }

    fn share(&mut self, from: Seq, to: Seq, positions: Range<usize>) {
        let (start, end) = (positions.start as sys::llama_pos, positions.end as sys::llama_pos);
        // SAFETY: both sequences exist, in a unified pool.
        unsafe { sys::llama_memory_seq_cp(self.memory(), self.id(from), self.id(to), start, end) }
    }

    fn truncate(&mut self, seq: Seq, len: usize) {
        // SAFETY: the sequence exists.
        let removed =
            unsafe { sys::llama_memory_seq_rm(self.memory(), self.id(seq), len as sys::llama_pos, -1) };
        assert!(removed, "this model cannot step back to token {len}");
    }

    fn save(&mut self, seq: Seq, limit: u64) -> Option<Vec<u8>> {
        // SAFETY: the sequence exists, and llama.cpp writes no more than the length that it is given.
        unsafe {
            let size = sys::llama_state_seq_get_size(self.raw.as_ptr(), self.id(seq));
            let mut state = (size as u64 <= limit).then(|| vec![0; size])?;
            let written = sys::llama_state_seq_get_data(
                self.raw.as_ptr(),
                state.as_mut_ptr(),
                state.len(),
                self.id(seq),
            );
            (written > 0 && written == state.len()).then_some(state)
        }
    }

    fn load(&mut self, seq: Seq, state: &[u8]) -> bool {
        // SAFETY: the sequence exists, and llama.cpp reads no more than the length that it is given.
        let read = unsafe {
            sys::llama_state_seq_set_data(self.raw.as_ptr(), state.as_ptr(), state.len(), self.id(seq))
        };
        let whole = read > 0 && read == state.len();
        if !whole {
            self.truncate(seq, 0);
        }
        whole
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the context.
        unsafe { sys::llama_free(self.raw.as_ptr()) }
    }
}
