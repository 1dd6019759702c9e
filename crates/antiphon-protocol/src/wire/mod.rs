//! The JSON that crosses the wire, declared with the three macros in [`macros`].

#[macro_use]
mod macros;

pub(crate) mod batch;
pub(crate) mod block;
pub(crate) mod content;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod extra;
pub(crate) mod file;
pub(crate) mod message;
pub(crate) mod model;
mod read;
pub(crate) mod request;
pub(crate) mod tool;
pub(crate) mod version;
