//! The API's prompt cache as bookkeeping: which prefixes a request reads and writes, and what `usage` says.
//!
//! The [`Ledger`] holds hashes and token counts, never prompts or model state. Whether tokens are really
//! reused is the backend's business, and the ledger reports no more than the backend confirms.
//! A [`Fingerprint`] of each of two requests explains what the later one missed.

mod difference;
mod estimate;
mod fingerprint;
mod keys;
mod layout;
mod ledger;
mod miss;
mod store;

pub use difference::{Difference, Excerpt};
pub use estimate::Estimate;
pub use fingerprint::{Fingerprint, Relation};
pub use keys::CacheKeys;
pub use layout::Tier;
pub use ledger::{CachePlan, Ledger, Mark};
pub use miss::{Cause, Comparison, Earlier, Miss};
