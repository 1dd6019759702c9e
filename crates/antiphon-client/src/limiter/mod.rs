//! Queues requests so that they stay within the limits that the server's headers announce.
//!
//! Each model has its own queue, served in order of arrival. Until a limit is known, a burst is only
//! spread out a little.

mod budget;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use antiphon_protocol::Usage;
use reqwest::header::HeaderMap;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::budget::{Announced, Budget, Cost};
use crate::transport::header;

#[derive(Default)]
pub(crate) struct Limiter(Mutex<HashMap<String, Arc<Queue>>>);

#[derive(Default)]
struct Queue {
    /// Held by the request at the front. Tokio's mutex is fair, which makes it a queue.
    front: tokio::sync::Mutex<()>,
    budget: Mutex<Budget>,
    changed: Notify,
}

/// A request's share of the limits. Dropped before it is settled, it counts as spent.
pub(crate) struct Permit {
    queue: Arc<Queue>,
    body_bytes: usize,
    reserved: Cost,
    answered: bool,
}

impl Limiter {
    /// Waits until a request of this size may go.
    pub async fn admit(&self, model: &str, body_bytes: usize) -> Permit {
        let queue = Arc::clone(lock(&self.0).entry(model.to_owned()).or_default());
        let front = queue.front.lock().await;
        let reserved = loop {
            let wait = match lock(&queue.budget).reserve(body_bytes, Instant::now()) {
                Ok(reserved) => break reserved,
                Err(wait) => wait,
            };
            // Whether the time ran out or tokens came back, the budget is asked again.
            let _ = tokio::time::timeout(wait, queue.changed.notified()).await;
        };
        drop(front);
        Permit { queue, body_bytes, reserved, answered: false }
    }
}

impl Permit {
    /// The server took the request.
    pub fn accepted(&mut self, headers: &HeaderMap) {
        self.answer();
        self.update(|budget, now| budget.learn(announced(headers), now));
    }

    /// The server refused the request, which then costs nothing. A `pause` holds back the whole queue.
    pub fn refused(mut self, headers: &HeaderMap, pause: Option<Duration>) {
        self.answer();
        self.update(|budget, now| {
            budget.settle(self.reserved, Cost::default(), now);
            budget.learn(announced(headers), now);
            pause.into_iter().for_each(|pause| budget.pause(pause, now));
        });
    }

    /// Replaces the guess by what the reply really spent. Cache reads are free.
    pub fn settle(self, usage: &Usage) {
        let input = usage.input_tokens.saturating_add(usage.cache_written());
        let spent = [1.0, input as f64, usage.output_tokens as f64];
        self.update(|budget, now| {
            budget.settle(self.reserved, spent, now);
            budget.observe(self.body_bytes, spent);
        });
    }

    fn answer(&mut self) {
        if !std::mem::replace(&mut self.answered, true) {
            lock(&self.queue.budget).answered(self.reserved);
        }
    }

    fn update(&self, change: impl FnOnce(&mut Budget, Instant)) {
        change(&mut lock(&self.queue.budget), Instant::now());
        self.queue.changed.notify_one();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.answer();
    }
}

fn announced(headers: &HeaderMap) -> [Option<Announced>; 3] {
    ["requests", "input-tokens", "output-tokens"].map(|name| {
        let number = |part| header(headers, &format!("anthropic-ratelimit-{name}-{part}"));
        Announced::new(number("limit")?, number("remaining")?)
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
