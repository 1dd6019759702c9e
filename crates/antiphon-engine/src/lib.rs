//! Runs open-weight models for the Messages API, on llama.cpp.

mod chat;
mod error;
mod llama;
mod reader;
pub mod source;

pub use error::Error;

/// An index into a model's vocabulary.
pub type Token = u32;
