//! The sources that answer requests, and how work is shared among those that serve the same model.
//!
//! A `source` knows its models by `names`, and has a `health`. A request's `prefix`es tell the `picker`
//! where its prompt is cached, and `failover` orders the tries.

mod failover;
mod health;
pub(crate) mod names;
mod picker;
mod prefix;
mod source;

pub(crate) use self::failover::{Balancer, Blame, Failure, Tries};
pub(crate) use self::prefix::{Prefix, prefixes};
pub use self::source::Source;
pub(crate) use self::source::{Target, Via, name_of};
