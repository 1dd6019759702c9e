//! A server for the Anthropic Messages API, as an axum `Router`.
//!
//! A request goes one way: guard, route, validate, [`backend`], event writer, and then out as
//! server-sent events or folded into one message. A [`Relay`] passes it on instead, and a [`Catalog`]
//! holds any number of both.
//!
//! ```no_run
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let server = antiphon_server::Script::new().says("Hello.").into_server().api_key("secret");
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8787").await?;
//! server.serve(listener, std::future::pending()).await
//! # }
//! ```
//!
//! To test an application, start with [`Script`]. The `local` feature adds the backend that runs
//! open-weight models, and only it compiles llama.cpp.

mod access;
pub mod backend;
mod batches;
mod body;
mod caller;
mod catalog;
mod database;
mod dialect;
mod dispatch;
mod documents;
mod exchange;
mod files;
mod fleet;
mod generation;
mod inspector;
mod intake;
mod keys;
mod limits;
mod listen;
mod log;
mod metrics;
mod model;
mod outline;
mod refusal;
mod relay;
mod routes;
mod server;
mod shared;
mod storage;
mod usage;

#[cfg(feature = "local")]
pub use backend::local::Local;
pub use backend::openai::{EngineKind, OpenAi, OpenAiSettings};
pub use backend::script::{Received, Reply, Script, ScriptError, ScriptServer};
pub use catalog::Catalog;
pub use database::{Database, StoreError};
pub use fleet::Source;
pub use inspector::Inspection;
pub use inspector::routes::PATH as INSPECTOR_PATH;
pub use keys::{Grant, Key, Keys};
pub use limits::Limits;
pub use listen::MAX_CONNECTIONS;
pub use model::{Abilities, Model};
pub use refusal::Refusal;
pub use relay::Relay;
pub use server::{Server, check_exposure};
pub use usage::{Dimension, Spent, UsageQuery, UsageRow};
