//! Wire types, validation and cache accounting for the Anthropic Messages API.
