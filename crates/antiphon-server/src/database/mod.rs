//! The one SQLite file of a data folder: keys, usage, batches and files.
//!
//! A process has one connection, used by one blocking thread at a time in order of arrival. Several
//! processes may share the file.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::ApiError;
use rusqlite::{Connection, TransactionBehavior};
use rusqlite_migration::{M, MigrationDefinitionError, Migrations};
use tokio::sync::Mutex;

/// Applied in order. Once released, an entry never changes.
const MIGRATIONS: &[M] =
    &[M::up(include_str!("migrations/accounts.sql")), M::up(include_str!("migrations/storage.sql"))];

const FILE_NAME: &str = "antiphon.db";
/// How long a write waits for that of another process.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a server keeps what must outlive it. Clones share one connection.
#[derive(Clone)]
pub struct Database {
    folder: Option<PathBuf>,
    /// A temporary database is made when it is first used.
    connection: Arc<Mutex<Option<Connection>>>,
}

/// Why stored data could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The file has tables that this program does not know.
    #[error("the database was written by a newer version of antiphon; upgrade, or use another data folder")]
    TooNew,
    /// The file or its folder cannot be used.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// SQLite refused.
    #[error("SQLite: {0}")]
    Sqlite(String),
    /// Redis or Valkey refused, or cannot be reached.
    #[error("Redis: {0}")]
    Redis(String),
}

impl Database {
    /// Opens or creates the database in `folder`, and brings its tables up to date.
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        let path = folder.join(FILE_NAME);
        private_folder().create(folder)?;
        // Neither the switch to WAL nor a migration is safe against another process doing the same.
        let turn = private_file().create(true).open(path.with_extension("lock"))?;
        turn.lock()?;
        if !path.try_exists()? {
            // SQLite gives its side files the mode of this one.
            private_file().create_new(true).open(&path)?;
        }
        let connection = connect(&path)?;
        Ok(Self { folder: Some(folder.to_owned()), connection: Arc::new(Mutex::new(Some(connection))) })
    }

    /// A database that is deleted with its last clone.
    pub(crate) fn temporary() -> Self {
        Self { folder: None, connection: Arc::default() }
    }

    /// The data folder, unless the database is temporary.
    pub(crate) fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Runs `work` off the async workers. Once it has begun it finishes, even if this future is dropped.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let mut slot = self.connection.clone().lock_owned().await;
        let run = move || {
            let connection = match &mut *slot {
                Some(connection) => connection,
                // To SQLite, the empty path is a private file that nothing else can open.
                None => slot.insert(connect(Path::new(""))?),
            };
            Ok(work(connection)?)
        };
        tokio::task::spawn_blocking(run).await.map_err(io::Error::from)?
    }
}

fn connect(path: &Path) -> Result<Connection, StoreError> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    // A transaction that reads first and writes later would fail, not wait, when another process writes.
    connection.set_transaction_behavior(TransactionBehavior::Immediate);
    connection
        .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;")?;
    Migrations::from_slice(MIGRATIONS).to_latest(&mut connection).map_err(|error| match error {
        rusqlite_migration::Error::MigrationDefinition(MigrationDefinitionError::DatabaseTooFarAhead) => {
            StoreError::TooNew
        }
        other => StoreError::Sqlite(other.to_string()),
    })?;
    Ok(connection)
}

/// Makes folders, with their parents, that only their owner may enter.
pub(crate) fn private_folder() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.recursive(true);
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
}

/// Opens files for writing. Only their owner may read those that it creates.
pub(crate) fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error.to_string())
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        Self::internal(format!("The server's storage failed: {error}"))
    }
}
