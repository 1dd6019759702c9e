//! The Models API of a relay. For an upstream that has none, the table of Claude models stands in.

use std::time::Duration;

use antiphon_protocol::{ApiError, ModelInfo, Page};
use axum::Json;
use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout;

use super::{Relay, headers, reply, with_query};
use crate::catalog::renamed;
use crate::log::clip;
use crate::{Abilities, Model, Refusal, Server, Source};

/// How long one upstream may hold up the list of all.
const PATIENCE: Duration = Duration::from_secs(5);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

impl Relay {
    pub(crate) fn has_models_api(&self) -> bool {
        !self.is_cloud
    }

    pub(crate) async fn list_verbatim(
        &self,
        server: &Server,
        headers: &HeaderMap,
        query: Option<&str>,
    ) -> Result<Response, Refusal> {
        Ok(self.get(server, headers, &with_query("/v1/models", query)).await?.0)
    }

    /// Its models, under the names that `source` gives them.
    pub(crate) async fn list(&self, server: &Server, headers: &HeaderMap, source: &Source) -> Vec<ModelInfo> {
        let stated = if self.is_cloud { None } else { self.stated(server, headers).await };
        let theirs =
            stated.unwrap_or_else(|| server.prices.table().iter().map(|it| Model::claude(it).info).collect());
        let known = theirs
            .iter()
            .flat_map(|info| source.names.ours(&info.id).into_iter().map(|name| renamed(info, &name)));
        known.chain(source.names.exact().map(|name| assumed(server, name))).collect()
    }

    /// The model that is `name` here and `id` there.
    pub(crate) async fn describe(
        &self,
        server: &Server,
        headers: &HeaderMap,
        name: &str,
        id: &str,
    ) -> Result<Response, Refusal> {
        if self.is_cloud {
            return Ok(Json(assumed(server, name)).into_response());
        }
        // Dots would lead to other paths, and our key would go along.
        if id == "." || id.contains("..") {
            return Err(ApiError::not_found(format!("model: {}", clip(name))).into());
        }
        Ok(self.get(server, headers, &format!("/v1/models/{}", utf8_percent_encode(id, ESCAPED))).await?.0)
    }

    async fn stated(&self, server: &Server, headers: &HeaderMap) -> Option<Vec<ModelInfo>> {
        let (_, json) =
            timeout(PATIENCE, self.get(server, headers, "/v1/models?limit=1000")).await.ok()?.ok()?;
        Some(serde_json::from_slice::<Page<ModelInfo>>(&json).ok()?.data)
    }

    async fn get(
        &self,
        server: &Server,
        headers: &HeaderMap,
        path: &str,
    ) -> Result<(Response, Bytes), ApiError> {
        let account = self.account(server);
        let answer = self.client.forward_get(path, headers::for_upstream(headers, account)).await;
        reply::whole(answer.map_err(reply::outage)?, account).await
    }
}

/// What the table says of a model, if anything.
fn assumed(server: &Server, name: &str) -> ModelInfo {
    match server.prices.table().get(name) {
        Some(model) => renamed(&Model::claude(model).info, name),
        None => ModelInfo { capabilities: None, ..Model::upstream(name, None, Abilities::default()).info },
    }
}
