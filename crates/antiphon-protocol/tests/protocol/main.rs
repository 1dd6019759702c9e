//! The crate's behaviour, through its public items. One binary, so that it links once.
#![cfg(test)]

mod cache;
mod fuzz;
mod misses;
mod models;
mod recordings;
mod streams;
mod validation;
mod wire;

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

/// Property tests try the same cases on every run.
fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A small valid body with `fields` laid over it.
fn body(fields: Value) -> Value {
    let mut body = json!({"model": "claude-sonnet-4-6", "max_tokens": 2000, "messages": [user("Hi")]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({"role": "assistant", "content": content.into()})
}

fn system(content: impl Into<Value>) -> Value {
    json!({"role": "system", "content": content.into()})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn call(id: &str) -> Value {
    json!({"type": "tool_use", "id": id, "name": "clock", "input": {}})
}

fn result(id: &str) -> Value {
    json!({"type": "tool_result", "tool_use_id": id, "content": "Noon"})
}

fn thinking(signature: &str) -> Value {
    json!({"type": "thinking", "thinking": "Hm", "signature": signature})
}

fn tool(name: &str) -> Value {
    json!({"name": name, "input_schema": {"type": "object"}})
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

fn marked(object: Value, ttl: &str) -> Value {
    with(object, "cache_control", json!({"type": "ephemeral", "ttl": ttl}))
}
