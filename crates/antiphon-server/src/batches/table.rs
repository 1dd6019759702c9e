//! Batches in the database. Every function here is short work, however large the batch, so that the one
//! connection soon passes to whoever is next.

use std::collections::BTreeMap;
use std::time::Duration;

use antiphon_protocol::{Batch, BatchStatus, RequestCounts};
use axum::body::Bytes;
use rusqlite::{Connection, OptionalExtension, Result, Row, named_params};

use super::intake::Terms;
use crate::storage::{Time, Window, durably, room};

pub(super) const LIFETIME: Duration = Duration::from_hours(24);
const RETENTION: Duration = Duration::from_hours(29 * 24);
/// What one call reads or writes: it stops at whichever of these it reaches first.
pub(super) const PIECE_ROWS: usize = 256;
pub(super) const PIECE_BYTES: usize = 1 << 20;
const VISIBLE: &str = "SELECT * FROM batches WHERE workspace = :workspace AND +stage IN ('open', 'ended')";

/// For each model name in a batch, the id of the model that it stands for.
pub(super) type Models = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Its items are still being stored, or its server died meanwhile.
    Arriving,
    Open,
    Ended,
    /// Its rows are yet to be removed.
    Deleted,
}

/// The row of a batch.
pub(crate) struct Stored {
    pub(super) number: i64,
    pub id: String,
    pub(super) workspace: String,
    pub(super) key: String,
    pub(super) terms: Terms,
    pub(super) models: Models,
    pub(super) stage: Stage,
    pub(super) size: u64,
    /// By [`Verdict`].
    counts: [u64; 4],
    pub(super) created_at: Time,
    pub(super) cancel_initiated_at: Option<Time>,
    ended_at: Option<Time>,
    pub(super) archived_at: Option<Time>,
}

/// A request that has no result yet.
pub(super) struct Item {
    pub rank: Vec<u8>,
    pub custom_id: String,
    pub params: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Succeeded,
    Errored,
    Canceled,
    Expired,
}

/// An item with its line of the results.
pub(super) struct Settled {
    pub item: Item,
    pub verdict: Verdict,
    pub line: Vec<u8>,
}

impl Stored {
    fn read(row: &Row) -> Result<Self> {
        let count = |name: &str| row.get(name).map(i64::unsigned_abs);
        Ok(Self {
            number: row.get("number")?,
            id: row.get("id")?,
            workspace: row.get("workspace")?,
            key: row.get("key")?,
            terms: Terms { version: row.get("version")?, betas: row.get("betas")? },
            models: serde_json::from_str(&row.get::<_, String>("models")?).unwrap_or_default(),
            stage: match &*row.get::<_, String>("stage")? {
                "arriving" => Stage::Arriving,
                "open" => Stage::Open,
                "ended" => Stage::Ended,
                _ => Stage::Deleted,
            },
            size: count("size")?,
            counts: [count("succeeded")?, count("errored")?, count("canceled")?, count("expired")?],
            created_at: row.get("created_at")?,
            cancel_initiated_at: row.get("cancel_initiated_at")?,
            ended_at: row.get("ended_at")?,
            archived_at: row.get("archived_at")?,
        })
    }

    /// The batch as a caller sees it, who reaches batches under `url`.
    pub fn wire(&self, url: &str) -> Batch {
        let text = |time: Option<Time>| time.map(|time| time.to_string());
        let [succeeded, errored, canceled, expired] = self.counts;
        let expires_at = self.created_at.plus(LIFETIME);
        let mut batch = Batch::new(&self.id, self.size, self.created_at.to_string(), expires_at.to_string());
        [batch.cancel_initiated_at, batch.ended_at, batch.archived_at] =
            [self.cancel_initiated_at, self.ended_at, self.archived_at].map(text);
        if self.stage == Stage::Ended {
            batch.processing_status = BatchStatus::Ended;
            batch.request_counts =
                RequestCounts { succeeded, errored, canceled, expired, ..Default::default() };
            batch.results_url = self.archived_at.is_none().then(|| format!("{url}/{}/results", self.id));
        } else if self.cancel_initiated_at.is_some() {
            batch.processing_status = BatchStatus::Canceling;
        }
        batch
    }

    pub(super) fn is_due_for_archive(&self) -> bool {
        self.created_at.plus(RETENTION) <= Time::now()
    }
}

pub(super) fn find(connection: &Connection, workspace: &str, id: &str) -> Result<Option<Stored>> {
    let mut statement = connection.prepare_cached(&format!("{VISIBLE} AND id = :id"))?;
    statement.query_row(named_params! {":workspace": workspace, ":id": id}, Stored::read).optional()
}

pub(super) fn get(connection: &Connection, number: i64) -> Result<Stored> {
    connection.prepare_cached("SELECT * FROM batches WHERE number = ?1")?.query_row([number], Stored::read)
}

pub(super) fn list(connection: &Connection, workspace: &str, window: &Window) -> Result<(Vec<Stored>, bool)> {
    window.read(connection, VISIBLE, named_params! {":workspace": workspace}, Stored::read)
}

/// Those that some server has to do something about, oldest first.
pub(super) fn unfinished(connection: &Connection) -> Result<Vec<Stored>> {
    let mut statement = connection.prepare_cached(
        "SELECT * FROM batches WHERE stage IN ('arriving', 'open', 'deleted')
         UNION ALL SELECT * FROM batches WHERE stage = 'ended' AND archived_at IS NULL AND created_at <= ?1",
    )?;
    let mut batches =
        statement.query_map([Time::now().minus(RETENTION)], Stored::read)?.collect::<Result<Vec<_>>>()?;
    batches.sort_by_key(|batch| batch.number);
    Ok(batches)
}

pub(super) fn count_open(connection: &Connection, workspace: &str) -> Result<i64> {
    let count = "SELECT count(*) FROM batches WHERE stage = 'open' AND +workspace = ?1";
    connection.query_row(count, [workspace], |row| row.get(0))
}

pub(super) fn begin(
    connection: &Connection,
    id: &str,
    owner: [&str; 2],
    terms: &Terms,
    at: Time,
) -> Result<i64> {
    connection.query_row(
        "INSERT INTO batches (id, workspace, key, version, betas, created_at, stage)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, 'arriving') RETURNING number",
        (id, owner[0], owner[1], &terms.version, &terms.betas, at),
        |row| row.get(0),
    )
}

pub(super) fn add(connection: &mut Connection, number: i64, items: &[Item]) -> Result<()> {
    let transaction = connection.transaction()?;
    let mut bytes = 0;
    for Item { rank, custom_id, params } in items {
        let mut insert = transaction.prepare_cached("INSERT INTO batch_items VALUES (?1, ?2, ?3, ?4)")?;
        insert.execute((number, rank, custom_id, &params[..]))?;
        bytes += params.len() as i64;
    }
    let tally = "UPDATE batches SET size = size + ?2, bytes = bytes + ?3 WHERE number = ?1";
    transaction.execute(tally, (number, items.len() as i64, bytes))?;
    transaction.commit()
}

/// Makes a batch visible and runnable, unless it would take its workspace over `quota`.
pub(super) fn open(
    connection: &mut Connection,
    number: i64,
    models: &Models,
    quota: u64,
) -> Result<Option<Stored>> {
    durably(connection, |transaction| {
        let room = i64::try_from(room(transaction, &get(transaction, number)?.workspace, quota)?)
            .unwrap_or(i64::MAX);
        let open =
            "UPDATE batches SET stage = 'open', models = ?2 WHERE number = ?1 AND bytes <= ?3 RETURNING *";
        transaction
            .query_row(open, (number, serde_json::json!(models).to_string(), room), Stored::read)
            .optional()
    })
}

pub(super) fn cancel(connection: &mut Connection, number: i64) -> Result<Stored> {
    durably(connection, |transaction| {
        transaction.execute(
            "UPDATE batches SET cancel_initiated_at = ?2
             WHERE number = ?1 AND stage = 'open' AND cancel_initiated_at IS NULL",
            (number, Time::now()),
        )?;
        get(transaction, number)
    })
}

/// The next items in the queue.
pub(super) fn pending(connection: &Connection, number: i64, after: &[u8]) -> Result<Vec<Item>> {
    let select =
        "SELECT rank, custom_id, params FROM batch_items WHERE batch = ?1 AND rank > ?2 ORDER BY rank";
    let item = |row: &Row| {
        Ok(Item { rank: row.get(0)?, custom_id: row.get(1)?, params: row.get::<_, Vec<u8>>(2)?.into() })
    };
    piece(connection.prepare_cached(select)?.query_map((number, after), item)?, |item| item.params.len())
}

/// Turns items into results. One that has a result already keeps it.
pub(super) fn settle(connection: &mut Connection, number: i64, settled: &[Settled]) -> Result<()> {
    let transaction = connection.transaction()?;
    let run = |sql, values: &[&dyn rusqlite::ToSql]| transaction.prepare_cached(sql)?.execute(values);
    let mut counts = [0_i64; 4];
    for Settled { item, verdict, line } in settled {
        if run("DELETE FROM batch_items WHERE batch = ?1 AND rank = ?2", &[&number, &item.rank])? == 1 {
            run("INSERT INTO batch_results VALUES (?1, ?2, ?3)", &[&number, &item.custom_id, line])?;
            counts[*verdict as usize] += 1;
        }
    }
    let tally = "UPDATE batches SET succeeded = succeeded + ?2, errored = errored + ?3,
                 canceled = canceled + ?4, expired = expired + ?5 WHERE number = ?1";
    run(tally, &[&number, &counts[0], &counts[1], &counts[2], &counts[3]])?;
    transaction.commit()
}

/// Ends a batch if every item has its result.
pub(super) fn end(connection: &mut Connection, number: i64) -> Result<usize> {
    let end = "UPDATE batches SET stage = 'ended', ended_at = ?2
               WHERE number = ?1 AND stage = 'open' AND succeeded + errored + canceled + expired = size";
    durably(connection, |transaction| transaction.execute(end, (number, Time::now())))
}

/// The next lines of the results, each with its `custom_id`.
pub(super) fn results(connection: &Connection, number: i64, after: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let select =
        "SELECT custom_id, line FROM batch_results WHERE batch = ?1 AND custom_id > ?2 ORDER BY custom_id";
    let mut statement = connection.prepare_cached(select)?;
    let lines = statement.query_map((number, after), |row| row.try_into())?;
    piece(lines, |(_, line): &(String, Vec<u8>)| line.len())
}

pub(super) fn delete(connection: &mut Connection, number: i64) -> Result<usize> {
    durably(connection, |it| it.execute("UPDATE batches SET stage = 'deleted' WHERE number = ?1", [number]))
}

/// Removes some of a batch's items and results, and says whether there were any.
pub(super) fn thin_out(connection: &Connection, number: i64) -> Result<bool> {
    let mut removed = 0;
    for table in ["batch_items", "batch_results"] {
        let some = format!(
            "DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE batch = ?1 LIMIT 64)"
        );
        removed += connection.prepare_cached(&some)?.execute([number])?;
    }
    Ok(removed > 0)
}

/// The last step for a batch that has been emptied: one that has ended stays on the list, as archived.
pub(super) fn retire(connection: &Connection, number: i64) -> Result<usize> {
    connection.execute("DELETE FROM batches WHERE number = ?1 AND stage != 'ended'", [number])?;
    connection.execute("UPDATE batches SET archived_at = ?2 WHERE number = ?1", (number, Time::now()))
}

fn piece<T>(rows: impl Iterator<Item = Result<T>>, size: impl Fn(&T) -> usize) -> Result<Vec<T>> {
    let (mut piece, mut bytes) = (Vec::new(), 0);
    for row in rows.take(PIECE_ROWS) {
        let row = row?;
        bytes += size(&row);
        piece.push(row);
        if bytes >= PIECE_BYTES {
            break;
        }
    }
    Ok(piece)
}
