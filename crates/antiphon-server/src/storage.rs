//! What files and batches share: a place on disk, a quota, ids, times and pages.

use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use antiphon_protocol::{ApiError, fresh_id};
use jiff::Timestamp;
use rusqlite::types::{FromSql, FromSqlResult, ToSqlOutput, ValueRef};
use rusqlite::{Connection, Row, ToSql, Transaction, named_params};
use tempfile::TempDir;

use crate::database::{Database, StoreError, private_folder};

const DEFAULT_QUOTA: u64 = 10 << 30;

pub(crate) struct Storage {
    /// The bytes that the files and unfinished batches of one workspace may take.
    pub quota: u64,
    /// For a server without a data folder. It is made when it is first needed.
    temporary: Mutex<Option<TempDir>>,
}

impl Default for Storage {
    fn default() -> Self {
        Self { quota: DEFAULT_QUOTA, temporary: Mutex::default() }
    }
}

impl Storage {
    /// A folder beside the database, which exists once this returns.
    pub fn folder(&self, database: &Database, name: &str) -> io::Result<PathBuf> {
        let folder =
            match (database.folder(), &mut *self.temporary.lock().unwrap_or_else(PoisonError::into_inner)) {
                (Some(folder), _) => folder.join(name),
                (None, Some(temporary)) => temporary.path().join(name),
                (None, none) => none.insert(TempDir::with_prefix("antiphon-")?).path().join(name),
            };
        private_folder().create(&folder)?;
        Ok(folder)
    }

    pub fn quota_exceeded(&self) -> ApiError {
        let message = format!(
            "This workspace may store {} bytes of files and unfinished batches. Delete some to make room.",
            self.quota
        );
        ApiError::invalid(message).with_code("storage_quota_exceeded")
    }
}

/// How much of `quota` a workspace has left.
pub(crate) fn room(connection: &Connection, workspace: &str, quota: u64) -> rusqlite::Result<u64> {
    let used: i64 = connection.query_row(
        "SELECT (SELECT coalesce(sum(bytes), 0) FROM files WHERE workspace = ?1 AND (expires_at IS NULL OR expires_at > ?2))
              + (SELECT coalesce(sum(bytes), 0) FROM batches WHERE stage = 'open' AND +workspace = ?1)",
        (workspace, Time::now()),
        |row| row.get(0),
    )?;
    Ok(quota.saturating_sub(used.unsigned_abs()))
}

/// A transaction that outlasts a power cut too, for what a caller is told has been stored.
pub(crate) fn durably<T>(
    connection: &mut Connection,
    work: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    let usual: i64 = connection.pragma_query_value(None, "synchronous", |row| row.get(0))?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    let outcome = connection.transaction().and_then(|transaction| {
        let value = work(&transaction)?;
        transaction.commit().map(|()| value)
    });
    connection.pragma_update(None, "synchronous", usual)?;
    outcome
}

/// The 500 for a fault of the disk or the database.
pub(crate) fn failed(error: impl Into<StoreError>) -> ApiError {
    error.into().into()
}

/// Runs `work` off the async workers.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| failed(io::Error::from(error)))?
}

/// A moment, to the microsecond. It displays in RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(i64);

impl Time {
    pub fn now() -> Self {
        Self(Timestamp::now().as_microsecond())
    }

    pub fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_micros() as i64))
    }

    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_micros() as i64))
    }

    /// An id that sorts by this time. So it still marks a place in a list once what it names is deleted.
    pub fn id(self, prefix: &str) -> String {
        format!("{prefix}{:014x}{:.10}", self.0, fresh_id(""))
    }
}

impl std::fmt::Display for Time {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.6}", Timestamp::from_microsecond(self.0).unwrap_or(Timestamp::MAX))
    }
}

impl ToSql for Time {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        self.0.to_sql()
    }
}

impl FromSql for Time {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_i64().map(Self)
    }
}

/// A stretch of a list whose newest entry comes first.
pub(crate) struct Window {
    pub limit: usize,
    pub cursor: Option<Cursor>,
}

pub(crate) enum Cursor {
    After(String),
    Before(String),
}

impl Window {
    /// The rows in the window, and whether more lie beyond it. `select` ends in its `WHERE` clause.
    pub fn read<T>(
        &self,
        connection: &Connection,
        select: &str,
        parameters: &[(&str, &dyn ToSql)],
        entry: fn(&Row) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<(Vec<T>, bool)> {
        let (range, cursor) = match &self.cursor {
            Some(Cursor::Before(id)) => ("id > :cursor ORDER BY id", id.as_str()),
            Some(Cursor::After(id)) => ("id < :cursor ORDER BY id DESC", id.as_str()),
            None => ("id > :cursor ORDER BY id DESC", ""),
        };
        let mut statement = connection.prepare(&format!("{select} AND {range}"))?;
        let rows = statement.query_map(&*[parameters, named_params! {":cursor": cursor}].concat(), entry)?;
        let mut entries = rows.take(self.limit + 1).collect::<Result<Vec<_>, _>>()?;
        let has_more = entries.len() > self.limit;
        entries.truncate(self.limit);
        if matches!(self.cursor, Some(Cursor::Before(_))) {
            entries.reverse();
        }
        Ok((entries, has_more))
    }
}
