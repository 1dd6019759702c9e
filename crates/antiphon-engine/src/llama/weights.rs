//! A loaded GGUF file.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use super::{c_path, failure, machine_memory, prepare, sys};
use crate::Error;
use crate::model::Memory;

/// A model's tensors, vocabulary and metadata.
pub(crate) struct Weights(NonNull<sys::llama_model>);

// SAFETY: a loaded model is never changed, and llama.cpp shares one between contexts and threads.
unsafe impl Send for Weights {}
// SAFETY: as above.
unsafe impl Sync for Weights {}

impl Weights {
    /// Loads a GGUF file, or a split one by its first part.
    pub fn load(path: &Path) -> Result<Self, Error> {
        // Weights are rearranged as they load, so a mapping of the file would only hold a second copy.
        // But it lets a model that barely fits be paged, and a GPU may use it directly.
        let size = parts(path).iter().filter_map(|part| part.metadata().ok()).map(|it| it.len()).sum::<u64>();
        let read_whole = size < machine_memory()? / 2 && super::free_gpu_memory().is_none();
        Self::load_with(path, |params| {
            if read_whole {
                params.load_mode = sys::LLAMA_LOAD_MODE_NONE;
            }
        })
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
        let failed = || failure(format_args!("cannot load {}", path.display()));
        let weights = Self(NonNull::new(model).ok_or_else(failed)?);
        match weights.byte_without_token() {
            None => Ok(weights),
            Some(byte) => Err(Error::new(format!(
                "cannot load {}: its SentencePiece vocabulary has no byte token <0x{byte:02X}>, \
                 so some text cannot be tokenised",
                path.display()
            ))),
        }
    }

    /// llama.cpp spells unknown characters in bytes for SentencePiece, and throws if one has no token.
    /// An exception that reaches Rust aborts the process.
    fn byte_without_token(&self) -> Option<u8> {
        // SAFETY: the model is live, and owns a NUL-terminated text for each token of its vocabulary.
        let spellings: HashSet<&[u8]> = unsafe {
            let vocab = sys::llama_model_get_vocab(self.raw());
            if sys::llama_vocab_type(vocab) != sys::LLAMA_VOCAB_TYPE_SPM {
                return None;
            }
            (0..sys::llama_vocab_n_tokens(vocab))
                .map(|token| CStr::from_ptr(sys::llama_vocab_get_text(vocab, token)).to_bytes())
                .collect()
        };
        unspelled_byte(&spellings)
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

    /// Whether it writes text a token at a time, as opposed to an encoder or a diffusion model.
    pub fn is_generative(&self) -> bool {
        // SAFETY: the model is live.
        let other =
            unsafe { sys::llama_model_has_encoder(self.raw()) || sys::llama_model_is_diffusion(self.raw()) };
        !other && self.architecture_value("attention.causal") != Some(false)
    }

    pub fn memory(&self) -> Memory {
        // SAFETY: the model is live.
        unsafe {
            if sys::llama_model_is_recurrent(self.raw()) || sys::llama_model_is_hybrid(self.raw()) {
                Memory::Recurrent
            } else if sys::llama_model_n_swa(self.raw()) > 0 {
                Memory::Window
            } else {
                Memory::Full
            }
        }
    }

    pub fn trained_context(&self) -> usize {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_n_ctx_train(self.raw()) as usize }
    }

    /// The tokens that the file says must never be sampled. llama.cpp leaves that to its caller.
    pub(super) fn suppressed_tokens(&self) -> Vec<usize> {
        let mut count = 0_i32;
        // SAFETY: the model is live, and owns `count` tokens at the pointer, all within its vocabulary.
        unsafe {
            let vocab = sys::llama_model_get_vocab(self.raw());
            let tokens = sys::llama_vocab_get_suppress_tokens(vocab, &raw mut count);
            (0..count as usize).map(|at| tokens.add(at).read() as usize).collect()
        }
    }

    /// The size of all tensors in bytes.
    pub fn size(&self) -> u64 {
        // SAFETY: the model is live.
        unsafe { sys::llama_model_size(self.raw()) }
    }

    /// What one token takes in the KV pool, if every layer attends. Hybrid models take less.
    pub fn kv_bytes_per_token(&self) -> u64 {
        let sizes = [
            sys::llama_model_n_layer,
            sys::llama_model_n_embd,
            sys::llama_model_n_head,
            sys::llama_model_n_head_kv,
        ];
        // SAFETY: the model is live.
        let [layers, width, heads, kv_heads] = sizes.map(|size| unsafe { size(self.raw()) } as u64);
        let head = |part| self.architecture_value(part).unwrap_or(width / heads.max(1));
        // The counts are the first layer's, which in a hybrid model may have no heads.
        let kv_heads = if kv_heads == 0 { heads.min(2) } else { kv_heads };
        layers
            * kv_heads
            * (head("attention.key_length") + head("attention.value_length"))
            * size_of::<u16>() as u64
    }

    fn architecture_value<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.metadata(&format!("{}.{key}", self.metadata("general.architecture")?))?.parse().ok()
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

/// The first byte that UTF-8 uses and that is among `spellings` neither as `<0xAB>` nor as itself.
fn unspelled_byte(spellings: &HashSet<&[u8]>) -> Option<u8> {
    (0..=0xBF_u8).chain(0xC2..=0xF4).find(|&byte| {
        !spellings.contains(format!("<0x{byte:02X}>").as_bytes()) && !spellings.contains([byte].as_slice())
    })
}

/// The files of a model that may be split as `NAME-00001-of-00003.gguf`.
pub(crate) fn parts(first: &Path) -> Vec<PathBuf> {
    let split = || {
        let (name, count) = first.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-00001-of-")?;
        let part = |number: u16| first.with_file_name(format!("{name}-{number:05}-of-{count}.gguf"));
        Some((1..=count.parse().ok()?).map(part).collect())
    };
    split().unwrap_or_else(|| vec![first.to_owned()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_text_needs_a_token() {
        let names: Vec<String> = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).collect();
        let mut spellings: HashSet<&[u8]> = names.iter().map(String::as_bytes).collect();
        spellings.remove("<0xFF>".as_bytes());
        assert_eq!(unspelled_byte(&spellings), None);
        spellings.remove("<0x09>".as_bytes());
        assert_eq!(unspelled_byte(&spellings), Some(9));
        spellings.insert("\t".as_bytes());
        assert_eq!(unspelled_byte(&spellings), None);
    }
}
