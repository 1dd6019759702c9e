//! A server for the Anthropic Messages API, as an axum Router.
