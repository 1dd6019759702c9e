//! The client over real sockets: against the script backend, and a mock for what that cannot play.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod calls;
mod examples;
mod faults;
mod mock;
mod run_example;
