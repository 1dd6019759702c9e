//! The server through real sockets, on a backend that each test drives by hand, and on scripts.
#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod batches;
mod accounts;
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
mod routing;
mod script;
#[cfg(unix)]
mod redis;
mod sharing;
mod usage;
