//! Takes a multipart upload to disk, a piece at a time.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use antiphon_protocol::{ApiError, ErrorKind, FileInfo};
use axum::body::{Body, Bytes};
use axum::extract::multipart::{Field, MultipartError};
use axum::extract::{FromRequest, Multipart, Request};
use futures_util::StreamExt;
use tempfile::TempPath;
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{File, folder};
use crate::caller::Caller;
use crate::database::private_file;
use crate::log::clip;
use crate::storage::{Time, blocking, durably, failed, room};
use crate::{Refusal, Server, body};

const MAX_MB: usize = 500;
/// The parser keeps in memory whatever is not a file's content: boundaries, headers and other fields.
const MAX_FRAMING_MB: usize = 4;
const LIFETIMES: RangeInclusive<u64> = 3_600..=7_776_000;
const MAX_NAME: usize = 255;
const RESERVED: &str = "<>:\"|?*";

/// The route must have lifted axum's own limit on bodies.
pub(crate) async fn upload(server: &Server, caller: &Caller, request: Request) -> Result<FileInfo, Refusal> {
    let feed = Arc::new(Feed::default());
    let form = Multipart::from_request(feed.clone().watch(request)?, &()).await;
    let mut form =
        form.map_err(|_| ApiError::invalid_at("content-type", "Send a file as multipart/form-data"))?;
    let (mut stored, mut lifetime) = (None, None);
    while let Some(field) = form.next_field().await.map_err(|error| feed.blame(&error))? {
        match field.name().unwrap_or_default() {
            "file" if stored.is_none() => stored = Some(store(server, caller, field, &feed).await?),
            "file" => return Err(ApiError::invalid_at("file", "Send one file in each request").into()),
            "expires_in_seconds" => {
                lifetime = Some(seconds(&field.text().await.map_err(|it| feed.blame(&it))?)?)
            }
            other => return Err(ApiError::invalid_at(clip(other), "Extra inputs are not permitted").into()),
        }
    }
    let (file, content) = stored.ok_or_else(|| ApiError::invalid_at("file", "Field required"))?;
    let file = File { expires_at: lifetime.map(|lifetime| file.created_at.plus(lifetime)), ..file };
    Ok(record(server, caller, file, content).await?.info())
}

/// The content is removed again when its path is dropped.
async fn store(
    server: &Server,
    caller: &Caller,
    mut field: Field<'_>,
    feed: &Feed,
) -> Result<(File, TempPath), Refusal> {
    let mime_type = clip(field.content_type().unwrap_or("application/octet-stream")).to_owned();
    let (filename, created_at) = (filename(field.file_name())?, Time::now());
    let (workspace, quota) = (caller.workspace().clone(), server.storage.quota);
    let room =
        server.database.call(move |connection| room(connection, &workspace, quota)).await.map_err(failed)?;
    let (id, folder) = (created_at.id("file_"), folder(server)?);
    let content = private_file().create_new(true).open(folder.join(&id)).map_err(failed)?;
    let path = TempPath::try_from_path(folder.join(&id)).map_err(failed)?;
    let (mut content, mut bytes) =
        (BufWriter::with_capacity(256 << 10, tokio::fs::File::from_std(content)), 0);
    while let Some(piece) = field.chunk().await.map_err(|error| feed.blame(&error))? {
        feed.framing.store(0, Ordering::Relaxed);
        bytes += piece.len() as u64;
        if bytes > room {
            return Err(server.storage.quota_exceeded().into());
        }
        content.write_all(&piece).await.map_err(failed)?;
    }
    content.flush().await.map_err(failed)?;
    content.get_ref().sync_all().await.map_err(failed)?;
    blocking(move || sync_folder(&folder).map_err(failed)).await?;
    Ok((File { id, filename, mime_type, bytes, created_at, expires_at: None }, path))
}

/// Checks the quota again, since other uploads may have ended meanwhile.
async fn record(
    server: &Server,
    caller: &Caller,
    file: File,
    mut content: TempPath,
) -> Result<File, ApiError> {
    let (workspace, quota) = (caller.workspace().clone(), server.storage.quota);
    let recorded = server.database.call(move |connection| {
        let File { id, filename, mime_type, bytes, created_at, expires_at } = &file;
        let fits = durably(connection, |transaction| {
            let row = (id, &workspace, filename, mime_type, *bytes as i64, created_at, expires_at);
            Ok(*bytes <= room(transaction, &workspace, quota)?
                && transaction.execute("INSERT INTO files VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)", row)? == 1)
        })?;
        // Decided here, because the caller may hang up while this runs.
        content.disable_cleanup(fits);
        Ok(fits.then_some(file))
    });
    recorded.await?.ok_or_else(|| server.storage.quota_exceeded())
}

fn sync_folder(folder: &Path) -> std::io::Result<()> {
    if cfg!(unix) { std::fs::File::open(folder)?.sync_all() } else { Ok(()) }
}

fn filename(given: Option<&str>) -> Result<String, ApiError> {
    let name = given.and_then(|path| path.rsplit(['/', '\\']).next()).filter(|name| !name.is_empty());
    let name = name.unwrap_or("unnamed");
    if name.chars().count() > MAX_NAME || name.contains(|it: char| it.is_control() || RESERVED.contains(it)) {
        let rule =
            format!("A filename has 1 to {MAX_NAME} characters, no control codes and none of {RESERVED}");
        return Err(ApiError::invalid_at("file", rule));
    }
    Ok(name.into())
}

fn seconds(text: &str) -> Result<Duration, ApiError> {
    let seconds = text.trim().parse().ok().filter(|seconds| LIFETIMES.contains(seconds));
    seconds.map(Duration::from_secs).ok_or_else(|| {
        let rule = format!("Input should be an integer from {} to {}", LIFETIMES.start(), LIFETIMES.end());
        ApiError::invalid_at("expires_in_seconds", rule)
    })
}

/// The body on its way into the multipart parser, which would lose the reason why it was cut off.
#[derive(Default)]
struct Feed {
    /// Bytes since the last piece of the file came out.
    framing: AtomicUsize,
    refusal: OnceLock<Refusal>,
}

impl Feed {
    fn watch(self: Arc<Self>, request: Request) -> Result<Request, Refusal> {
        let (parts, body) = request.into_parts();
        let chunks = body::chunks(MAX_MB, &parts.headers, body)?.map(move |chunk| {
            let chunk = chunk.and_then(|chunk| self.count(chunk));
            chunk.map_err(|refusal| self.refusal.get_or_init(|| refusal).error.clone())
        });
        Ok(Request::from_parts(parts, Body::from_stream(chunks)))
    }

    fn count(&self, chunk: Bytes) -> Result<Bytes, Refusal> {
        if self.framing.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_FRAMING_MB << 20 {
            let message =
                format!("The form holds over {MAX_FRAMING_MB} MB besides the content of its `file`");
            return Err(ApiError::new(ErrorKind::RequestTooLarge, message).into());
        }
        Ok(chunk)
    }

    fn blame(&self, error: &MultipartError) -> Refusal {
        let malformed =
            || ApiError::invalid(format!("The form is malformed: {}", clip(&error.body_text()))).into();
        self.refusal.get().cloned().unwrap_or_else(malformed)
    }
}
