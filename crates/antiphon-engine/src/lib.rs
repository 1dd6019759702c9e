//! Runs open-weight models for the Messages API, on llama.cpp.

mod chat;
mod draft;
mod engine;
mod error;
mod fingerprint;
mod llama;
mod model;
mod reader;
mod sampling;
mod scheduler;
mod settings;
pub mod source;
mod store;

pub use engine::{Engine, Generation, Rendered};
pub use error::Error;
pub use scheduler::{Output, Priority};
pub use settings::Settings;

/// An index into a model's vocabulary.
pub(crate) type Token = u32;
