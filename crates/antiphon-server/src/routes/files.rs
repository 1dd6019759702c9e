//! `/v1/files`.

use std::collections::BTreeSet;
use std::sync::Arc;

use antiphon_protocol::{ApiError, CursorPage, DeletedFile, FileInfo, Page};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};

use super::Dialect;
use super::paging::{Id, Listing};
use crate::caller::Caller;
use crate::storage::{Cursor, Window};
use crate::{Refusal, Server, files};

/// With this header, files are listed as models and batches are.
const BETA: &str = "files-api-2025-04-14";
const MAX_IDS: usize = 100;

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/files", get(list).post(upload).layer(DefaultBodyLimit::disable()))
        .route("/v1/files/{id}", get(retrieve).delete(delete))
        .route("/v1/files/{id}/content", get(download))
}

async fn upload(
    State(server): State<Arc<Server>>,
    _: Dialect,
    caller: Caller,
    request: Request,
) -> Result<Json<FileInfo>, Refusal> {
    Ok(Json(files::upload(&server, &caller, request).await?))
}

async fn list(
    State(server): State<Arc<Server>>,
    dialect: Dialect,
    caller: Caller,
    listing: Listing,
) -> Result<Response, Refusal> {
    if listing.value("scope_id").is_some() {
        return Err(ApiError::invalid_at("scope_id", "This server's files have no scopes").into());
    }
    let (data, has_more) = match listing.value("ids") {
        Some(_) => (files::select(&server, &caller, ids(&listing)?).await?, false),
        None => files::list(&server, &caller, window(&listing)?).await?,
    };
    // SDKs from before the beta ended name it; a caller who sends an id as its cursor expects ids back too.
    if dialect.betas.contains(BETA) || listing.value("after_id").or(listing.value("before_id")).is_some() {
        return Ok(Json(Page::new(data, has_more, |file| &file.id)).into_response());
    }
    let next_page = data.last().filter(|_| has_more).map(|last| format!("page_{}", last.id));
    Ok(Json(CursorPage::new(data, next_page)).into_response())
}

fn window(listing: &Listing) -> Result<Window, ApiError> {
    let window = listing.window_of("file_")?;
    let Some(page) = listing.value("page") else { return Ok(window) };
    let last = page.strip_prefix("page_").filter(|id| id.starts_with("file_") && window.cursor.is_none());
    let last = last.ok_or_else(|| ApiError::invalid_at("page", "Give a `next_page`, and no other cursor"))?;
    Ok(Window { cursor: Some(Cursor::After(last.into())), ..window })
}

fn ids(listing: &Listing) -> Result<Vec<String>, ApiError> {
    let ids: BTreeSet<_> = listing.values("ids").collect();
    let is_paged =
        ["limit", "page", "after_id", "before_id"].iter().any(|name| listing.value(name).is_some());
    if is_paged || ids.len() > MAX_IDS {
        return Err(ApiError::invalid_at(
            "ids",
            format_args!("Give at most {MAX_IDS}, and no limit or cursor"),
        ));
    }
    Ok(ids.into_iter().map(str::to_owned).collect())
}

async fn retrieve(
    State(server): State<Arc<Server>>,
    _: Dialect,
    caller: Caller,
    Id(id): Id,
) -> Result<Json<FileInfo>, Refusal> {
    Ok(Json(files::retrieve(&server, &caller, &id).await?))
}

async fn delete(
    State(server): State<Arc<Server>>,
    _: Dialect,
    caller: Caller,
    Id(id): Id,
) -> Result<Json<DeletedFile>, Refusal> {
    files::delete(&server, &caller, &id).await?;
    Ok(Json(DeletedFile::new(id)))
}

async fn download(
    State(server): State<Arc<Server>>,
    _: Dialect,
    caller: Caller,
    Id(id): Id,
) -> Result<(), Refusal> {
    files::retrieve(&server, &caller, &id).await?;
    let message = format!("File `{id}` is not downloadable: as at the hosted API, no upload is.");
    Err(ApiError::invalid(message).with_code("file_not_downloadable").into())
}
