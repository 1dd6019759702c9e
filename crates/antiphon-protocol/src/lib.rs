//! The Anthropic Messages API as values: no sockets, files or clocks.
//!
//! The wire types are lossless. Unknown variants and fields, explicit nulls and the order of keys
//! all survive a parse and write, so parsing refuses only what is broken. What the API itself would
//! refuse is a separate step.
//!
//! ```
//! use antiphon_protocol::{Block, Turn};
//!
//! let json = r#"{"content":[{"text":"Hi","type":"text","new":1},{"type":"hologram"}],"role":"user"}"#;
//! let turn: Turn = serde_json::from_str(json)?;
//! assert!(matches!(turn.content[..], [Block::Text(_), Block::Unknown(_)]));
//! assert_eq!(serde_json::to_string(&turn)?, json);
//! # Ok::<(), serde_json::Error>(())
//! ```
//!
//! The `server` feature adds what only the answering end needs: validation (`Body`), prompt cache
//! accounting (`Ledger`) and the writing of replies (`EventWriter`).

mod accumulator;
#[cfg(feature = "server")]
mod cache;
mod models;
#[cfg(feature = "server")]
pub mod open_weight;
mod partial_json;
#[cfg(feature = "server")]
pub mod signature;
#[cfg(feature = "server")]
mod validate;
mod wire;
#[cfg(feature = "server")]
mod writer;

pub use accumulator::{Accumulator, StreamError};
#[cfg(feature = "server")]
pub use cache::{
    CacheKeys, CachePlan, Cause, Comparison, Difference, Earlier, Estimate, Excerpt, Fingerprint, Ledger,
    Mark, Miss, Relation, Tier,
};
pub use models::{ClaudeModel, Feature, ModelTable, ModelTableError, Prices};
#[cfg(feature = "server")]
pub use validate::{Betas, Body, Context, Endpoint, Rules, Validated, image_media_type, pdf_header};
pub use wire::batch::{
    Batch, BatchOutcome, BatchRequest, BatchResult, BatchStatus, DeletedBatch, RequestCounts, is_custom_id,
};
pub use wire::block::{
    Block, CacheControl, Document, Image, RedactedThinking, SearchResult, Source, Text, ThinkingBlock,
    ToolReference, ToolResult, ToolUse, Ttl,
};
pub use wire::content::Content;
pub use wire::error::{ApiError, ErrorEnvelope, ErrorKind};
pub use wire::event::{Delta, Event, MessageDelta, UsageDelta};
pub use wire::extra::{Extra, JsonObject};
pub use wire::file::{CursorPage, DeletedFile, FileInfo};
pub use wire::message::{
    CacheCreation, CacheMiss, CacheMissKind, Diagnostics, Message, StopReason, TokenCount, Usage,
};
pub use wire::model::{ModelInfo, Page};
pub use wire::request::{
    DiagnosticsRequest, Effort, Metadata, OutputConfig, OutputFormat, Position, Request, Role, Thinking,
    ThinkingDisplay, Turn,
};
pub use wire::tool::{BuiltinTool, CustomTool, Tool, ToolChoice};
pub use wire::version::ApiVersion;
#[cfg(feature = "server")]
pub use writer::{EventWriter, Piece, Stop, fresh_id};
