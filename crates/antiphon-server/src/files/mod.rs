//! Uploaded files: their content in a folder, and what is known about them in the database.
//!
//! A file exists once it has a row, and the row is written only when the content is safely on disk. Content
//! without a row is what a crash left behind, and is swept away.

mod inline;
mod upload;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{ApiError, FileInfo};
use rusqlite::{Connection, OptionalExtension, Row, named_params};
use tokio::time::sleep;

pub(crate) use self::inline::{Foreign, inline};
pub(crate) use self::upload::upload;
use crate::Server;
use crate::caller::Caller;
use crate::log::clip;
use crate::storage::{Time, Window, blocking, durably, failed};

/// Content that nothing has written to for this long is no upload in progress.
const ABANDONED: Duration = Duration::from_hours(1);
const SELECT: &str = "SELECT * FROM files WHERE workspace = :workspace";

struct File {
    id: String,
    filename: String,
    mime_type: String,
    bytes: u64,
    created_at: Time,
    expires_at: Option<Time>,
}

impl File {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            filename: row.get("filename")?,
            mime_type: row.get("mime_type")?,
            bytes: row.get::<_, i64>("bytes")?.unsigned_abs(),
            created_at: row.get("created_at")?,
            expires_at: row.get("expires_at")?,
        })
    }

    fn find(connection: &Connection, workspace: &str, id: &str) -> rusqlite::Result<Option<Self>> {
        let mut statement = connection.prepare_cached(&format!("{SELECT} AND id = :id"))?;
        statement.query_row(named_params! {":workspace": workspace, ":id": id}, Self::read).optional()
    }

    fn unless_expired(self) -> Result<Self, ApiError> {
        match self.expires_at.filter(|at| *at <= Time::now()) {
            Some(at) => {
                Err(ApiError::not_found(format!("File `{}` expired at {at}.", self.id))
                    .with_code("file_expired"))
            }
            None => Ok(self),
        }
    }

    fn info(self) -> FileInfo {
        let info =
            FileInfo::new(self.id, self.filename, self.mime_type, self.bytes, self.created_at.to_string());
        FileInfo { expires_at: self.expires_at.map(|at| at.to_string()), ..info }
    }
}

pub(crate) async fn retrieve(server: &Server, caller: &Caller, id: &str) -> Result<FileInfo, ApiError> {
    let file = find_each(server, caller, vec![id.into()]).await?.pop().flatten();
    Ok(file.ok_or_else(|| not_found(id))?.unless_expired()?.info())
}

/// Those of `ids` that the caller can see, newest first.
pub(crate) async fn select(
    server: &Server,
    caller: &Caller,
    ids: Vec<String>,
) -> Result<Vec<FileInfo>, ApiError> {
    let files = find_each(server, caller, ids).await?.into_iter();
    let mut files: Vec<_> = files.filter_map(|file| Some(file?.unless_expired().ok()?.info())).collect();
    files.sort_by(|one, other| other.id.cmp(&one.id));
    Ok(files)
}

pub(crate) async fn list(
    server: &Server,
    caller: &Caller,
    window: Window,
) -> Result<(Vec<FileInfo>, bool), ApiError> {
    let workspace = caller.workspace().clone();
    let page = server.database.call(move |connection| {
        let select = format!("{SELECT} AND (expires_at IS NULL OR expires_at > :now)");
        let parameters = named_params! {":workspace": workspace, ":now": Time::now()};
        window.read(connection, &select, parameters, |row| File::read(row).map(File::info))
    });
    Ok(page.await?)
}

pub(crate) async fn delete(server: &Server, caller: &Caller, id: &str) -> Result<(), ApiError> {
    let row = (caller.workspace().clone(), id.to_owned());
    let deleted = server.database.call(move |connection| {
        durably(connection, |it| it.execute("DELETE FROM files WHERE workspace = ?1 AND id = ?2", row))
    });
    if deleted.await? == 0 {
        return Err(not_found(id));
    }
    tokio::fs::remove_file(folder(server)?.join(id)).await.map_err(failed)
}

/// Never returns. A data folder may hold what an earlier server left, so that is swept at once.
pub(crate) async fn keep_tidy(server: Arc<Server>) {
    if server.database.folder().is_none() {
        sleep(ABANDONED).await;
    }
    loop {
        if let Err(error) = sweep(&server).await {
            tracing::error!("cannot remove expired files: {error}");
        }
        sleep(ABANDONED).await;
    }
}

/// Removes expired files, and content that has no row.
async fn sweep(server: &Server) -> Result<(), ApiError> {
    let expire = |connection: &mut Connection| {
        connection.execute("DELETE FROM files WHERE expires_at <= ?1", [Time::now()])
    };
    server.database.call(expire).await?;
    let folder = folder(server)?;
    let mut entries = tokio::fs::read_dir(&folder).await.map_err(failed)?;
    while let Some(entry) = entries.next_entry().await.map_err(failed)? {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_known = server.database.call(move |connection| {
            connection.prepare_cached("SELECT 1 FROM files WHERE id = ?1")?.exists([name])
        });
        if !is_known.await? {
            // Another server may be sweeping too, so an entry that is gone is no fault.
            blocking(move || Ok(remove_if_abandoned(&entry.path()).ok())).await?;
        }
    }
    Ok(())
}

fn remove_if_abandoned(path: &std::path::Path) -> io::Result<()> {
    let is_abandoned = path.metadata()?.modified()?.elapsed().is_ok_and(|age| age >= ABANDONED);
    if is_abandoned { std::fs::remove_file(path) } else { Ok(()) }
}

async fn find_each(
    server: &Server,
    caller: &Caller,
    ids: Vec<String>,
) -> Result<Vec<Option<File>>, ApiError> {
    let workspace = caller.workspace().clone();
    let find = move |connection: &mut Connection| {
        ids.iter().map(|id| File::find(connection, &workspace, id)).collect()
    };
    Ok(server.database.call(find).await?)
}

fn folder(server: &Server) -> Result<PathBuf, ApiError> {
    server.storage.folder(&server.database, "files").map_err(failed)
}

fn not_found(id: &str) -> ApiError {
    ApiError::not_found(format!("File `{}` not found.", clip(id)))
}
