//! `GET /v1/models` and `GET /v1/models/{id}`. A key sees the models that it may use.

use std::sync::Arc;

use antiphon_protocol::{ApiError, ModelInfo, Page};
use axum::Json;
use axum::extract::{RawQuery, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;

use super::paging::{Id, Listing};
use crate::caller::Caller;
use crate::catalog::renamed;
use crate::dialect::Dialect;
use crate::fleet::Via;
use crate::storage::{Cursor, Window};
use crate::{Refusal, Server};

pub(super) async fn list(
    State(server): State<Arc<Server>>,
    _: Dialect,
    caller: Caller,
    headers: HeaderMap,
    RawQuery(query): RawQuery,
    listing: Listing,
) -> Result<Response, Refusal> {
    if let Some(relay) = server.catalog.sole_relay().filter(|_| caller.may_use_any_model()) {
        return relay.list_verbatim(&server, &headers, query.as_deref()).await;
    }
    let asking = server.catalog.relays().map(|(source, relay)| relay.list(&server, &headers, source));
    let mut models = server.catalog.list(join_all(asking).await.concat());
    models.retain(|model| {
        let choices = server.catalog.find(&model.id).unwrap_or_default();
        choices.first().is_some_and(|choice| caller.may_use(&choice.id, &choice.aliases))
    });
    Ok(Json(page(models, &listing)?).into_response())
}

pub(super) async fn retrieve(
    State(server): State<Arc<Server>>,
    _: Dialect,
    caller: Caller,
    headers: HeaderMap,
    Id(id): Id,
) -> Result<Response, Refusal> {
    let choices = server.catalog.find(&id)?;
    caller.require_model(&choices[0].id, &choices[0].aliases)?;
    let served = choices.iter().find_map(|choice| Some((&choice.id, &choice.targets.first()?.via)));
    match served.ok_or_else(|| ApiError::not_found("model"))? {
        (name, Via::Backend(_, model)) => Ok(Json(renamed(&model.info, name)).into_response()),
        (name, Via::Relay(relay, id)) => relay.describe(&server, &headers, name, id).await,
    }
}

fn page(mut models: Vec<ModelInfo>, listing: &Listing) -> Result<Page<ModelInfo>, ApiError> {
    let Window { limit, cursor } = listing.window()?;
    let stages: Vec<_> = listing.values("lifecycle").collect();
    if !stages.is_empty() {
        models.retain(|model| model.lifecycle.as_deref().is_some_and(|stage| stages.contains(&stage)));
    }
    let index_of = |name, id: String| {
        let unknown = || ApiError::invalid_at(name, "no listed model has this id");
        models.iter().position(|model| model.id == id).ok_or_else(unknown)
    };
    let from = |start: usize| (start..models.len().min(start + limit), start + limit < models.len());
    let (range, has_more) = match cursor {
        None => from(0),
        Some(Cursor::After(id)) => from(index_of("after_id", id)? + 1),
        Some(Cursor::Before(id)) => {
            index_of("before_id", id).map(|end| (end.saturating_sub(limit)..end, end > limit))?
        }
    };
    Ok(Page::new(models.drain(range).collect(), has_more, |model| &model.id))
}
