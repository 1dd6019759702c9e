//! A tool-using agent loop on the Anthropic Messages API.
//!
//! ```no_run
//! use antiphon_agent::{Agent, Client};
//!
//! /// The weather in a city right now.
//! #[derive(serde::Deserialize, schemars::JsonSchema)]
//! struct Weather {
//!     city: String,
//! }
//!
//! async fn weather(at: Weather) -> anyhow::Result<String> {
//!     Ok(format!("Rain in {}", at.city))
//! }
//!
//! # async fn example() -> anyhow::Result<()> {
//! let model = Client::from_env()?.model("claude-sonnet-5-6");
//! let mut agent = Agent::new(model).tool("weather", weather);
//! println!("{}", agent.run("Do I need an umbrella in Paris?").await?);
//! # Ok(()) }
//! ```
//!
//! An [`Agent`] is settings and a [`History`]. A [`Run`] is awaited for the answer, or read as
//! [`Event`]s. However a run ends, even by being dropped, the history is one that the API accepts.

mod agent;
mod error;
mod event;
mod history;
#[cfg(feature = "mcp")]
pub mod mcp;
mod prompt;
mod run;
mod scope;
mod tool;
mod window;

pub use antiphon_client as client;
pub use antiphon_client::protocol::{ToolResult, ToolUse};
pub use antiphon_client::{Block, Client, Content, Message, Model, Turn};

pub use agent::Agent;
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, MissCause};
pub use history::History;
pub use run::Run;
pub use scope::{Approval, Spend};
pub use tool::{Output, Tool};
