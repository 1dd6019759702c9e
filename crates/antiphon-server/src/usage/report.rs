//! Reads the usage table.

use jiff::civil::Date;
use rusqlite::Row;

use super::Spent;
use crate::{Database, StoreError};

/// Something by which usage is kept apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// The date in UTC on which a request ended.
    Day,
    /// The id of the key; `local` on a server without keys.
    Key,
    /// The model that answered.
    Model,
    /// The request's `metadata.user_id`, or the empty string.
    User,
}

/// Which usage to sum, and how.
#[derive(Clone, Debug, Default)]
pub struct UsageQuery {
    /// One row for each combination of these, in their order.
    pub by: Vec<Dimension>,
    /// The first day.
    pub since: Option<Date>,
    /// The last day.
    pub until: Option<Date>,
}

/// One line of the answer to a [`UsageQuery`].
#[derive(Clone, Debug, PartialEq)]
pub struct UsageRow {
    /// A value for each dimension that was asked for. Models and users are callers' text.
    pub labels: Vec<String>,
    /// The sum.
    pub spent: Spent,
}

impl Dimension {
    /// The name of its column.
    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Key => "key",
            Self::Model => "model",
            Self::User => "user",
        }
    }
}

impl Database {
    /// The usage that servers on this database have recorded, up to about a second ago.
    pub async fn usage(&self, query: UsageQuery) -> Result<Vec<UsageRow>, StoreError> {
        let UsageQuery { by, since, until } = query;
        // The constant makes one group when there are no dimensions.
        let columns = by.iter().map(|by| by.name()).chain(["NULL"]).collect::<Vec<_>>().join(", ");
        let select = format!(
            "SELECT sum(requests), sum(input_tokens), sum(cache_write_tokens), sum(cache_read_tokens),
                sum(output_tokens), sum(dollars), {columns}
            FROM usage WHERE day BETWEEN ? AND ? GROUP BY {columns} ORDER BY {columns}"
        );
        let days = [since.unwrap_or(Date::ZERO), until.unwrap_or(Date::MAX)].map(|day| day.to_string());
        self.call(move |db| db.prepare(&select)?.query_map(days, |row| read(row, by.len()))?.collect()).await
    }
}

fn read(row: &Row, dimensions: usize) -> rusqlite::Result<UsageRow> {
    let spent = Spent {
        requests: row.get(0)?,
        input_tokens: row.get(1)?,
        cache_write_tokens: row.get(2)?,
        cache_read_tokens: row.get(3)?,
        output_tokens: row.get(4)?,
        dollars: row.get(5)?,
    };
    Ok(UsageRow { labels: (0..dimensions).map(|i| row.get(6 + i)).collect::<Result<_, _>>()?, spent })
}
