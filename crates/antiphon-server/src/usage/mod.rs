//! Tokens and cost by day, key, model and user. A request only adds to sums in memory, and those go to the
//! database every second and at shutdown.

mod prices;
mod report;
mod shares;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rusqlite::{Connection, params};
use serde::Serialize;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub(crate) use self::prices::PriceList;
pub use self::report::{Dimension, UsageQuery, UsageRow};
use self::shares::shares;
use crate::Database;
use crate::log::{Record, clip};

/// How much usage a crash can lose.
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// While the database cannot be written, sums past this many are no longer kept apart by user.
const MAX_PENDING: usize = 50_000;
/// The API's limit for `metadata.user_id`, in bytes of ASCII. A relay does not enforce it.
const MAX_USER: usize = 512;
/// No count is believed beyond this, so that no upstream can overflow a column.
const MAX_TOKENS: u64 = u32::MAX as u64;
const SECONDS_IN_A_DAY: i64 = 24 * 3600;

/// What some requests spent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Spent {
    /// Those that a model took on, including any that failed or were abandoned later.
    pub requests: i64,
    /// Input that was neither read from the cache nor written to it.
    pub input_tokens: i64,
    /// Input written to the cache.
    pub cache_write_tokens: i64,
    /// Input read from the cache.
    pub cache_read_tokens: i64,
    /// Output, with thinking.
    pub output_tokens: i64,
    /// The cost of those whose model had a price; `None` if none had.
    pub dollars: Option<f64>,
}

#[derive(PartialEq, Eq, Hash)]
struct Account {
    /// Since the epoch.
    day: i64,
    key: Arc<str>,
    model: String,
    user: String,
}

type Sums = HashMap<Account, Spent>;

/// The sums that are not in the database yet. Without a database it keeps nothing.
#[derive(Clone, Default)]
pub(crate) struct Meter {
    pub database: Option<Database>,
    pending: Arc<Mutex<Sums>>,
}

impl Meter {
    pub fn add(&self, record: &Record, prices: &PriceList) {
        let facts = record.facts;
        let (Some(_), Some(caller), Some(usage)) = (&self.database, &facts.caller, &facts.usage) else {
            return;
        };
        let count = |tokens: u64| tokens.min(MAX_TOKENS) as i64;
        let user = facts.user.as_deref().unwrap_or_default();
        let requested = facts.model.as_deref().unwrap_or_default();
        for (index, (model, usage)) in shares(requested, usage).enumerate() {
            let spent = Spent {
                requests: i64::from(index == 0),
                input_tokens: count(usage.input_tokens),
                cache_write_tokens: count(usage.cache_written()),
                cache_read_tokens: count(usage.cache_read()),
                output_tokens: count(usage.output_tokens),
                dollars: prices.cost(model, &usage),
            };
            let mut account = Account {
                day: jiff::Timestamp::now().as_second() / SECONDS_IN_A_DAY,
                key: caller.id().clone(),
                model: clip(model).into(),
                user: user[..user.floor_char_boundary(MAX_USER)].into(),
            };
            let mut pending = self.pending();
            if pending.len() >= MAX_PENDING && !pending.contains_key(&account) {
                account.user.clear();
            }
            *pending.entry(account).or_default() += spent;
        }
    }

    pub async fn flush_until(self, closing: CancellationToken) {
        while !closing.is_cancelled() {
            let _ = timeout(FLUSH_INTERVAL, closing.cancelled()).await;
            self.flush().await;
        }
    }

    /// Writes the sums. If that fails they are kept for the next time, even if this future is dropped.
    pub async fn flush(&self) {
        let Some(database) = &self.database else { return };
        let meter = self.clone();
        let written = database.call(move |db| {
            let sums = std::mem::take(&mut *meter.pending());
            write(db, &sums).inspect_err(|_| {
                let mut pending = meter.pending();
                sums.into_iter().for_each(|(account, spent)| *pending.entry(account).or_default() += spent);
            })
        });
        if let Err(error) = written.await {
            tracing::error!("cannot record usage: {error}");
        }
    }

    fn pending(&self) -> MutexGuard<'_, Sums> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn write(db: &mut Connection, sums: &Sums) -> rusqlite::Result<()> {
    const ADD: &str = "INSERT INTO usage VALUES (date(?, 'unixepoch'), ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT DO UPDATE SET
            requests = requests + excluded.requests,
            input_tokens = input_tokens + excluded.input_tokens,
            cache_write_tokens = cache_write_tokens + excluded.cache_write_tokens,
            cache_read_tokens = cache_read_tokens + excluded.cache_read_tokens,
            output_tokens = output_tokens + excluded.output_tokens,
            dollars = coalesce(dollars + excluded.dollars, dollars, excluded.dollars)";
    if sums.is_empty() {
        return Ok(());
    }
    let change = db.transaction()?;
    for (Account { day, key, model, user }, spent) in sums {
        change.prepare_cached(ADD)?.execute(params![
            day * SECONDS_IN_A_DAY,
            key,
            model,
            user,
            spent.requests,
            spent.input_tokens,
            spent.cache_write_tokens,
            spent.cache_read_tokens,
            spent.output_tokens,
            spent.dollars,
        ])?;
    }
    change.commit()
}

impl std::ops::AddAssign for Spent {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.input_tokens += other.input_tokens;
        self.cache_write_tokens += other.cache_write_tokens;
        self.cache_read_tokens += other.cache_read_tokens;
        self.output_tokens += other.output_tokens;
        self.dollars = self.dollars.into_iter().chain(other.dollars).reduce(|a, b| a + b);
    }
}
