//! Runs open-weight models for the Messages API, on llama.cpp.

mod error;
mod llama;
pub mod source;

pub use error::Error;

/// An index into a model's vocabulary.
pub type Token = u32;
