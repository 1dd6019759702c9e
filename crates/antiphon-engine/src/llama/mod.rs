//! The binding to llama.cpp, and the only place in this crate with `unsafe` code.
//!
//! It sits on the `-sys` crate because the abort callback, partial sequence states, the GGUF
//! writer and the quantiser have no safe wrapper.
#![allow(unsafe_code)]

mod context;
pub(crate) mod gguf;
mod machine;
#[cfg(test)]
mod measurements;
mod quantize;
mod vocab;
mod weights;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::sync::Once;

use llama_cpp_sys_2 as sys;

pub(crate) use context::Context;
pub(crate) use machine::{
    build_description, free_gpu_memory, machine_memory, switch_kernels, unused_instructions,
};
pub(crate) use quantize::Quantisation;
pub(crate) use vocab::Vocabulary;
pub(crate) use weights::{Weights, parts};

use crate::error::{Doing, Error};

thread_local! {
    /// llama.cpp reports why a call failed only through its log. The first error names the cause.
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Starts llama.cpp if need be, and forgets earlier errors. Call it before anything that can fail.
fn prepare() {
    static STARTED: Once = Once::new();
    // SAFETY: `log` matches the callback's type, and `Once` keeps the global set-up single-threaded.
    STARTED.call_once(|| unsafe {
        sys::llama_log_set(Some(log), std::ptr::null_mut());
        antiphon_kernels::switch(true);
        sys::llama_backend_init();
    });
    FIRST_ERROR.take();
}

/// The error for a call that just failed, with llama.cpp's own reason.
fn failure(what: impl std::fmt::Display) -> Error {
    match FIRST_ERROR.take() {
        Some(reason) => Error::new(format!("{what}: {reason}")),
        None => Error::new(what.to_string()),
    }
}

unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a NUL-terminated string that lives through the call.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let text = text.trim();
    if level == sys::GGML_LOG_LEVEL_ERROR {
        FIRST_ERROR.with_borrow_mut(|first| _ = first.get_or_insert_with(|| text.to_owned()));
    }
    tracing::debug!(target: "llama", "{text}");
}

fn c_path(path: &Path) -> Result<CString, Error> {
    CString::new(path.as_os_str().as_encoded_bytes()).doing(|| format!("cannot open {}", path.display()))
}
