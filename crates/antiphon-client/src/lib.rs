//! A client for the Anthropic Messages API, at Anthropic or at any server that speaks it.
//!
//! ```no_run
//! use antiphon_client::Client;
//!
//! # async fn example() -> antiphon_client::Result<()> {
//! let model = Client::from_env()?.model("claude-sonnet-5-6");
//! println!("{}", model.ask("Why is the sky blue?").await?);
//!
//! let mut reply = model.ask("Tell a story").max_tokens(300).stream().await?;
//! while let Some(text) = reply.next_text().await? {
//!     print!("{text}");
//! }
//! let message = reply.finish().await?;
//! # Ok(()) }
//! ```
//!
//! A [`Client`] holds the connections, the key and the rate limiter, and its clones share them.
//! A [`Model`] starts a [`Call`], which is awaited for a [`Message`] or streamed as a [`Reply`].
//! [`Client::batches`] and [`Client::files`] lead to those APIs. The features `bedrock` and `vertex`
//! add a constructor for each cloud.

mod attachment;
mod batches;
#[cfg(feature = "blocking")]
pub mod blocking;
mod call;
mod client;
#[cfg(any(feature = "bedrock", feature = "vertex"))]
mod cloud;
mod error;
mod files;
mod limiter;
mod listing;
mod model;
mod payload;
mod platform;
mod reply;
mod response;
mod retry;
pub mod schema;
mod transport;

pub use antiphon_protocol as protocol;
pub use antiphon_protocol::{
    ApiVersion, Block, Content, Effort, Event, Message, Request, StopReason, Thinking, Turn, Usage,
};

pub use attachment::attachment;
pub use batches::{BatchResults, Batches};
pub use call::Call;
pub use client::Client;
#[cfg(feature = "bedrock")]
pub use cloud::bedrock::{AwsCredentials, Bedrock};
#[cfg(feature = "vertex")]
pub use cloud::vertex::Vertex;
pub use error::{Error, ErrorKind, Result};
pub use files::{Files, Upload};
pub use listing::Listing;
pub use model::Model;
pub use reply::Reply;
pub use response::{Body, RawResponse};
// For `antiphon-server`, which passes on how long an upstream asks it to wait.
#[doc(hidden)]
pub use retry::Advice;
// For the MCP client of `antiphon-agent`, which needs the same TLS.
#[doc(hidden)]
pub use transport::pool as http_pool;
