//! A model's vocabulary and tokenizer, as llama.cpp implements them.

use std::sync::Arc;

use super::{Weights, sys};
use crate::Token;
use crate::chat::{Entry, Kind, Vocab};

/// The vocabulary of loaded weights.
pub(crate) struct Vocabulary(Arc<Weights>);

impl Vocabulary {
    pub fn new(weights: Arc<Weights>) -> Self {
        Self(weights)
    }

    fn raw(&self) -> *const sys::llama_vocab {
        // SAFETY: the model is alive, and so is its vocabulary for as long as `self` is.
        unsafe { sys::llama_model_get_vocab(self.0.raw()) }
    }
}

/// Calls a function that returns how much it wrote, or minus the room that it needs.
fn fill<T: Copy + Default>(guess: usize, write: impl Fn(*mut T, i32) -> i32) -> Vec<T> {
    let mut buffer = vec![T::default(); guess];
    loop {
        let written = write(buffer.as_mut_ptr(), i32::try_from(buffer.len()).unwrap_or(i32::MAX));
        buffer.resize(written.unsigned_abs() as usize, T::default());
        if written >= 0 {
            return buffer;
        }
    }
}

impl Vocab for Vocabulary {
    fn size(&self) -> Token {
        // SAFETY: the vocabulary is alive.
        unsafe { sys::llama_vocab_n_tokens(self.raw()) }.cast_unsigned()
    }

    fn entry(&self, token: Token) -> Entry {
        assert!(token < self.size(), "llama.cpp aborts on a token outside the vocabulary");
        let (vocab, token) = (self.raw(), token.cast_signed());
        // SAFETY: the token is in range, and llama.cpp writes no more than the room that it is told of.
        let (bytes, attributes, ends_reply) = unsafe {
            (
                fill(32, |to: *mut u8, room| {
                    sys::llama_token_to_piece(vocab, token, to.cast(), room, 0, true)
                }),
                sys::llama_vocab_get_attr(vocab, token),
                sys::llama_vocab_is_eog(vocab, token),
            )
        };
        let has = |attribute| attributes & attribute != 0;
        let kind = if has(sys::LLAMA_TOKEN_ATTR_CONTROL | sys::LLAMA_TOKEN_ATTR_UNKNOWN) {
            Kind::Control
        } else if has(sys::LLAMA_TOKEN_ATTR_USER_DEFINED) {
            Kind::Added
        } else {
            Kind::Text
        };
        Entry {
            bytes,
            kind,
            ends_reply,
            eats_space_before: has(sys::LLAMA_TOKEN_ATTR_LSTRIP),
            eats_space_after: has(sys::LLAMA_TOKEN_ATTR_RSTRIP),
        }
    }

    fn bos(&self) -> Option<Token> {
        // SAFETY: the vocabulary is alive.
        unsafe { sys::llama_vocab_bos(self.raw()) }.try_into().ok()
    }

    fn eos(&self) -> Option<Token> {
        // SAFETY: the vocabulary is alive.
        unsafe { sys::llama_vocab_eos(self.raw()) }.try_into().ok()
    }

    fn starts_with_bos(&self) -> bool {
        // SAFETY: the vocabulary is alive.
        unsafe { sys::llama_vocab_get_add_bos(self.raw()) }
    }

    fn tokenize(&self, text: &str) -> Vec<Token> {
        self.tokenize_with(text, false)
    }
}

impl Vocabulary {
    /// With `control`, the spelling of a control token becomes that token.
    pub fn tokenize_with(&self, text: &str, control: bool) -> Vec<Token> {
        let length = i32::try_from(text.len()).unwrap_or(i32::MAX);
        // SAFETY: `text` has at least `length` bytes, and llama.cpp writes no more than the room that it is
        // told of. Its tokens are never negative, so they read the same as `Token`s.
        fill(text.len() + 4, |to: *mut Token, room| unsafe {
            sys::llama_tokenize(self.raw(), text.as_ptr().cast(), length, to.cast(), room, false, control)
        })
    }
}
