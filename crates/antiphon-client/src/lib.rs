//! A client for the Anthropic Messages API.
