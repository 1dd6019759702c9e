//! The server through real sockets, on a backend that each test drives by hand, and on scripts.
#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod accounts;
mod batches;
mod caching;
mod fake;
mod files;
mod guards;
mod http;
mod inspector;
mod keys;
mod lifecycle;
mod limits;
mod messages;
mod models;
mod openai;
#[cfg(unix)]
mod redis;
mod routing;
mod script;
mod sharing;
mod usage;
