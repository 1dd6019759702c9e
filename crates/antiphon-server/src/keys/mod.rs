//! Keys that are made and revoked while servers run.
//!
//! A key never changes, except that it is revoked once, and it is never deleted. So any two copies of the
//! keys merge without conflict. A process answers from its own copy in memory, and exchanges news with
//! the database and with Redis. No loss or rollback of either brings a revoked key back to it.

mod key;
mod stores;

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use self::key::{Grant, Key};
pub(crate) use self::key::{PREFIX, id_of};
use self::stores::Table;
use crate::caller::Caller;
use crate::shared::Shared;
use crate::{Database, StoreError};

/// How often a server looks for news.
const POLL: Duration = Duration::from_millis(250);
/// An unknown key makes the server look at once, but wrong keys cannot make it look more often than this.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// How long such a request waits for slow stores before it is refused.
const MAX_LOOK: Duration = Duration::from_secs(1);

/// The keys of a data folder, and those that it shares with other servers through Redis or Valkey.
#[derive(Clone)]
pub struct Keys(Arc<Inner>);

struct Inner {
    table: Table,
    shared: Option<Arc<Shared>>,
    ring: RwLock<Ring>,
    /// Held for the length of a refresh.
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Ring {
    keys: HashMap<String, Key>,
    /// Those that are not revoked.
    holders: HashMap<blake3::Hash, Caller>,
    /// Rows that this version cannot read count too.
    has_rows: bool,
}

/// What the stores looked like when they were last read.
struct Seen {
    at: Instant,
    tally: i64,
    version: Option<String>,
}

impl Keys {
    /// The time in which running servers hear of a change, if their stores answer promptly.
    pub const DELAY: Duration = POLL.saturating_mul(2);

    /// Reads the keys. With a `redis://`, `rediss://` or `redis+unix://` URL, new keys are shared through
    /// that store, and so are rate limits. If it cannot be reached, the last copy of its keys is used.
    pub async fn open(database: Database, redis: Option<&str>) -> Result<Self, StoreError> {
        let shared = redis.map(Shared::new).transpose()?.map(Arc::new);
        let table = Table::new(database, shared.as_ref().map_or("", |shared| shared.address()));
        let seen = Mutex::new(Seen { at: Instant::now(), tally: 0, version: None });
        let keys = Self(Arc::new(Inner { table, shared, ring: RwLock::default(), seen }));
        keys.poll().await?;
        Ok(keys)
    }

    /// Whether callers need a key. This never goes back to false: revoking every key locks everyone out.
    pub fn are_required(&self) -> bool {
        self.0.shared.is_some() || self.ring().has_rows
    }

    /// Makes a key, and returns it with its secret, which is stored nowhere.
    pub async fn create(&self, grant: Grant) -> Result<(Key, String), StoreError> {
        let (key, secret) = Key::new(grant, self.0.shared.is_some())?;
        if let Some(shared) = &self.0.shared {
            stores::publish(shared, std::slice::from_ref(&key)).await?;
        }
        self.0.table.save(vec![key.clone()]).await?;
        self.learn([key.clone()]);
        Ok((key, secret))
    }

    /// Every key as of the last refresh, oldest first, including those that are revoked.
    pub fn list(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.ring().keys.values().cloned().collect();
        keys.sort_by(|a, b| (&a.created, &a.id).cmp(&(&b.created, &b.id)));
        keys
    }

    /// Revokes a key for good.
    ///
    /// # Errors
    /// After [`StoreError::Redis`] the key is revoked in this data folder all the same, and a server that
    /// runs on the folder passes that on when it can.
    pub async fn revoke(&self, key: &Key) -> Result<(), StoreError> {
        self.0.table.save(vec![key.clone().into_revoked()]).await?;
        self.refresh().await
    }

    /// Exchanges news with the database and with Redis.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        self.exchange(&mut *self.0.seen.lock().await).await
    }

    /// Keeps the keys up to date, and the connection to Redis alive.
    pub(crate) async fn follow(self) {
        let mut was_failing = false;
        loop {
            sleep(POLL).await;
            let outcome = self.poll().await;
            if let (Err(error), false) = (&outcome, was_failing) {
                tracing::error!("cannot bring the keys up to date: {error}");
            }
            was_failing = outcome.is_err();
        }
    }

    pub(crate) fn shared(&self) -> Option<&Arc<Shared>> {
        self.0.shared.as_ref()
    }

    /// The holder of a secret. A key works from the moment that it is made.
    pub(crate) async fn holder(&self, hash: &blake3::Hash) -> Option<Caller> {
        let find = || self.ring().holders.get(hash).cloned();
        if let Some(caller) = find() {
            return Some(caller);
        }
        // A store that fails is reported by `follow`.
        let _ = timeout(MAX_LOOK, self.catch_up(Instant::now())).await;
        find()
    }

    pub(crate) fn caller(&self, id: &str) -> Option<Caller> {
        let ring = self.ring();
        ring.holders.get(&ring.keys.get(id)?.hash()?).cloned()
    }

    pub(crate) fn is_revoked(&self, id: &str) -> bool {
        self.ring().keys.get(id).is_some_and(|key| key.revoked.is_some())
    }

    async fn catch_up(&self, asked: Instant) -> Result<(), StoreError> {
        let mut seen = self.0.seen.lock().await;
        if seen.at > asked {
            return Ok(());
        }
        sleep_until(seen.at + MIN_INTERVAL).await;
        self.exchange(&mut seen).await
    }

    async fn poll(&self) -> Result<(), StoreError> {
        if let Some(shared) = &self.0.shared {
            shared.reconnect().await;
        }
        match self.refresh().await {
            // The connection reports its own outage, once.
            Err(StoreError::Redis(_)) => Ok(()),
            outcome => outcome,
        }
    }

    /// Neither store's failure keeps the other's revocations from being heard.
    async fn exchange(&self, seen: &mut Seen) -> Result<(), StoreError> {
        seen.at = Instant::now();
        let read = self.read_table(seen).await;
        let Some(shared) = &self.0.shared else { return read };
        let exchanged = self.exchange_with(shared, seen).await;
        read.and(exchanged)
    }

    async fn read_table(&self, seen: &mut Seen) -> Result<(), StoreError> {
        let tally = self.0.table.tally().await?;
        if tally != seen.tally {
            self.learn(self.0.table.load().await?);
            self.0.ring.write().unwrap_or_else(PoisonError::into_inner).has_rows = true;
            // The news may be news to Redis too.
            (seen.tally, seen.version) = (tally, None);
        }
        Ok(())
    }

    async fn exchange_with(&self, shared: &Shared, seen: &mut Seen) -> Result<(), StoreError> {
        let version = stores::version(shared).await?;
        if version.is_some() && version == seen.version {
            return Ok(());
        }
        let theirs = stores::fetch(shared).await?;
        self.learn(theirs.values().cloned());
        let is_news = |key: &&Key| key.shared && key.supersedes(theirs.get(&key.id));
        let news: Vec<_> = self.ring().keys.values().filter(is_news).cloned().collect();
        let saved = self.0.table.save(theirs.into_values().collect()).await;
        stores::publish(shared, &news).await.and(saved)?;
        seen.version = version;
        Ok(())
    }

    fn learn(&self, keys: impl IntoIterator<Item = Key>) {
        let mut ring = self.0.ring.write().unwrap_or_else(PoisonError::into_inner);
        for key in keys {
            ring.has_rows = true;
            let Some(hash) = key.hash().filter(|_| key.supersedes(ring.keys.get(&key.id))) else { continue };
            match key.revoked {
                Some(_) => ring.holders.remove(&hash),
                None => ring.holders.insert(hash, Caller::new(&key.id, key.grant.clone())),
            };
            ring.keys.insert(key.id.clone(), key);
        }
    }

    fn ring(&self) -> RwLockReadGuard<'_, Ring> {
        self.0.ring.read().unwrap_or_else(PoisonError::into_inner)
    }
}
