//! The two places where backlogs are kept. Each applies three draws or none, and returns what it found.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use redis::Script;

use super::bucket::{Draw, outcome};
use crate::StoreError;
use crate::shared::Shared;

static DRAW: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("draw.lua")));

/// When each bucket of each key is full. Only valid keys get here, which bounds it.
#[derive(Default)]
pub(super) struct Memory(HashMap<Arc<str>, [i64; 3]>);

impl Memory {
    pub fn draw(&mut self, key: &Arc<str>, draws: [Draw; 3], now: i64) -> [i64; 3] {
        let found = self.0.get(key).map_or([0; 3], |full_at| full_at.map(|at| (at - now).max(0)));
        self.set(key, outcome(draws, found), now);
        found
    }

    pub fn set(&mut self, key: &Arc<str>, backlogs: [i64; 3], now: i64) {
        self.0.insert(key.clone(), backlogs.map(|backlog| now + backlog));
    }
}

/// Without `now`, the store's clock is used, so that those of the servers need not agree.
pub(super) async fn draw_shared(
    shared: &Shared,
    key: &str,
    draws: [Draw; 3],
    now: Option<i64>,
) -> Result<[i64; 3], StoreError> {
    let mut call = DRAW.key(format!("antiphon:limits:{key}"));
    for draw in draws {
        call.arg(draw.cost).arg(draw.allowance);
    }
    call.arg(now);
    shared.run(|mut redis| async move { call.invoke_async(&mut redis).await }).await
}
