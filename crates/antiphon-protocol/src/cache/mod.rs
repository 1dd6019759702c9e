//! The API's prompt cache as bookkeeping: which prefixes a request reads and writes, and what `usage` says.
//!
//! The [`Ledger`] holds hashes and token counts, never prompts or model state. Whether tokens are really
//! reused is the backend's business, and the ledger reports no more than the backend confirms.

mod estimate;
mod keys;
mod layout;
mod ledger;
mod store;

pub use estimate::Estimate;
pub use keys::CacheKeys;
pub use layout::{Difference, Tier};
pub use ledger::{CachePlan, Ledger, Mark};
