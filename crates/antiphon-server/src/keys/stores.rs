//! Keys as SQLite and Redis hold them. In both, a write can add a key or revoke one, and nothing else.

use std::collections::HashMap;
use std::sync::Arc;

use antiphon_protocol::fresh_id;
use rusqlite::params;
use serde_json::json;

use super::Key;
use crate::shared::Shared;
use crate::{Database, StoreError};

/// A Redis hash from id to key.
const HASH: &str = "antiphon:keys";
/// One more field of it, which every write sets at random. Unlike a counter, it never repeats after a loss.
const VERSION: &str = "version";

/// The folder's own keys, and its copy of those in one Redis. Copies from any other are left alone, so
/// that a folder never carries keys from one group of servers to the next.
pub(super) struct Table {
    database: Database,
    store: Arc<str>,
}

impl Table {
    pub fn new(database: Database, store: &str) -> Self {
        Self { database, store: store.into() }
    }

    /// A number that rises with every change.
    pub async fn tally(&self) -> Result<i64, StoreError> {
        const TALLY: &str = "SELECT coalesce(sum(1 + revoked), 0) FROM keys WHERE store IN ('', ?)";
        let store = self.store.clone();
        self.database.call(move |db| db.prepare_cached(TALLY)?.query_row([store], |row| row.get(0))).await
    }

    pub async fn load(&self) -> Result<Vec<Key>, StoreError> {
        let store = self.store.clone();
        let rows = self.database.call(move |db| {
            let mut select = db.prepare("SELECT id, json FROM keys WHERE store IN ('', ?)")?;
            select
                .query_map([store], |row| row.try_into())?
                .collect::<rusqlite::Result<Vec<(String, String)>>>()
        });
        Ok(rows.await?.into_iter().filter_map(parse).collect())
    }

    pub async fn save(&self, keys: Vec<Key>) -> Result<(), StoreError> {
        const SAVE: &str = "INSERT INTO keys VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE
            SET revoked = 1, json = excluded.json WHERE excluded.revoked > revoked";
        if keys.is_empty() {
            return Ok(());
        }
        let store = self.store.clone();
        let saved = self.database.call(move |db| {
            let change = db.transaction()?;
            for key in keys {
                let (store, json) = (if key.shared { &*store } else { "" }, json!(key).to_string());
                change.prepare_cached(SAVE)?.execute(params![store, key.id, key.revoked.is_some(), json])?;
            }
            change.commit()
        });
        saved.await
    }
}

pub(super) async fn version(shared: &Shared) -> Result<Option<String>, StoreError> {
    shared.run(|mut redis| async move { redis::Cmd::hget(HASH, VERSION).query_async(&mut redis).await }).await
}

pub(super) async fn fetch(shared: &Shared) -> Result<HashMap<String, Key>, StoreError> {
    let fields =
        shared.run(|mut redis| async move { redis::Cmd::hgetall(HASH).query_async(&mut redis).await });
    let mut fields: HashMap<String, String> = fields.await?;
    fields.remove(VERSION);
    Ok(fields.into_iter().filter_map(parse).map(|key| (key.id.clone(), key)).collect())
}

pub(super) async fn publish(shared: &Shared, keys: &[Key]) -> Result<(), StoreError> {
    if keys.is_empty() {
        return Ok(());
    }
    let mut change = redis::pipe();
    for key in keys {
        let command = if key.revoked.is_some() { "HSET" } else { "HSETNX" };
        change.cmd(command).arg(HASH).arg(&key.id).arg(json!(key).to_string());
    }
    change.atomic().hset(HASH, VERSION, fresh_id(""));
    shared.run(|mut redis| async move { change.exec_async(&mut redis).await }).await
}

fn parse((id, json): (String, String)) -> Option<Key> {
    let warn =
        |error: &serde_json::Error| tracing::warn!(id, "this key is refused, as it cannot be read: {error}");
    serde_json::from_str(&json).inspect_err(warn).ok()
}
