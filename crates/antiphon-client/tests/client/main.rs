//! The client over real sockets: against the script backend, and a mock for what that cannot play.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod bulk;
mod calls;
mod clouds;
mod examples;
mod faults;
mod mock;
mod recordings;
mod run_example;
