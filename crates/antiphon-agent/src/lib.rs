//! A tool-using agent loop on the Anthropic Messages API.
