//! A server for the Anthropic Messages API, as an axum Router.
#![allow(dead_code)]

pub mod backend;
mod model;
mod refusal;

pub use model::{Abilities, Model};
pub use refusal::Refusal;
