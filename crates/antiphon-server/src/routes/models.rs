//! `GET /v1/models` and `GET /v1/models/{id}`.

use std::sync::Arc;

use antiphon_protocol::{ApiError, ModelInfo, Page};
use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};

use super::Dialect;
use crate::{Refusal, Server};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 1000;

pub(super) async fn list(
    State(server): State<Arc<Server>>,
    _: Dialect,
    query: Result<Query<Vec<(String, String)>>, QueryRejection>,
) -> Result<Json<Page<ModelInfo>>, Refusal> {
    let Query(query) = query.map_err(|rejection| ApiError::invalid(rejection.body_text()))?;
    let models = server.catalog.models().iter().map(|model| &model.info);
    Ok(Json(page(models.collect(), &query)?))
}

pub(super) async fn retrieve(
    State(server): State<Arc<Server>>,
    _: Dialect,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelInfo>, Refusal> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid(rejection.body_text()))?;
    Ok(Json(server.catalog.find(&id)?.info.clone()))
}

fn page(mut models: Vec<&ModelInfo>, query: &[(String, String)]) -> Result<Page<ModelInfo>, ApiError> {
    let values =
        |name: &'static str| query.iter().filter(move |(key, _)| key == name).map(|(_, value)| value);
    let limit = values("limit").next().map_or(Some(DEFAULT_LIMIT), |limit| limit.parse().ok());
    let limit = limit.filter(|limit| (1..=MAX_LIMIT).contains(limit)).ok_or_else(|| {
        ApiError::invalid_at("limit", format_args!("Input should be an integer from 1 to {MAX_LIMIT}"))
    })?;
    let stages: Vec<_> = values("lifecycle[]").chain(values("lifecycle")).collect();
    if !stages.is_empty() {
        models.retain(|model| model.lifecycle.as_ref().is_some_and(|stage| stages.contains(&stage)));
    }
    let cursor = |name| {
        let index_of = |id: &String| models.iter().position(|model| model.id == *id);
        let unknown = || ApiError::invalid_at(name, "no listed model has this id");
        values(name).next().map(|id| index_of(id).ok_or_else(unknown)).transpose()
    };
    let (range, has_more) = match (cursor("after_id")?, cursor("before_id")?) {
        (Some(_), Some(_)) => return Err(ApiError::invalid("after_id and before_id cannot both be given")),
        (None, Some(end)) => (end.saturating_sub(limit)..end, end > limit),
        (after, None) => {
            let start = after.map_or(0, |index| index + 1);
            (start..models.len().min(start + limit), start + limit < models.len())
        }
    };
    Ok(Page::new(models[range].iter().copied().cloned().collect(), has_more, |model| &model.id))
}
