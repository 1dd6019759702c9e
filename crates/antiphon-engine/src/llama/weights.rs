//! A loaded GGUF file.

use std::ffi::{CStr, CString};
use std::path::Path;
use std::ptr::NonNull;

use super::{c_path, failure, prepare, sys};
use crate::Error;

/// A model's tensors, vocabulary and metadata.
pub(crate) struct Weights(NonNull<sys::llama_model>);

// SAFETY: a loaded model is never changed, and llama.cpp shares one between contexts and threads.
unsafe impl Send for Weights {}
// SAFETY: as above.
unsafe impl Sync for Weights {}

impl Weights {
    /// Loads a GGUF file, or a split one by its first part.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::load_with(path, |_| {})
    }

    /// Loads the vocabulary and metadata alone.
    #[cfg(test)]
    pub fn load_vocabulary(path: &Path) -> Result<Self, Error> {
        Self::load_with(path, |params| params.vocab_only = true)
    }

    fn load_with(path: &Path, adjust: impl FnOnce(&mut sys::llama_model_params)) -> Result<Self, Error> {
        prepare();
        let name = c_path(path)?;
        // SAFETY: the defaults are valid parameters, and `name` outlives the call.
        let model = unsafe {
            let mut params = sys::llama_model_default_params();
            adjust(&mut params);
            sys::llama_model_load_from_file(name.as_ptr(), params)
        };
        NonNull::new(model).map(Self).ok_or_else(|| failure(format_args!("cannot load {}", path.display())))
    }

    /// A scalar metadata value such as `general.name` or `tokenizer.chat_template`, as text.
    pub fn metadata(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        // SAFETY: llama.cpp writes at most the given length, NUL included, and returns the full length.
        let read = |buffer: &mut [u8]| unsafe {
            sys::llama_model_meta_val_str(self.raw(), key.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
        };
        let mut buffer = vec![0; usize::try_from(read(&mut [0])).ok()? + 1];
        read(&mut buffer);
        Some(CStr::from_bytes_until_nul(&buffer).ok()?.to_string_lossy().into_owned())
    }

    pub(super) fn raw(&self) -> *mut sys::llama_model {
        self.0.as_ptr()
    }
}

impl Drop for Weights {
    fn drop(&mut self) {
        // SAFETY: contexts and vocabularies hold an `Arc` of the weights, so none is left.
        unsafe { sys::llama_model_free(self.raw()) }
    }
}
