//! Google's Vertex AI: the model goes in the path and the version in the body.

use std::sync::Arc;

use antiphon_protocol::ApiError;
use gcp_auth::TokenProvider;
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use tokio::sync::OnceCell;

use super::{Action, Gaps, Inbound, check_region, locate, model_id, post, refusal, restate};
use crate::client::{bearer, setting};
use crate::platform::Platform;
use crate::transport::{Link, within};
use crate::{Client, Error, ErrorKind, RawResponse, Result};

const OLDEST_VERSION: &str = "vertex-2023-10-16";
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const GAPS: Gaps = Gaps {
    cloud: "Vertex AI",
    max_body_mib: 30,
    // It has the first version of web search, `web_search_20250305`.
    tools: &["code_execution_", "mcp_toolset", "web_fetch_", "web_search_2026"],
};

/// Where Claude is on Vertex AI. What is `None` comes from the environment, as in the official SDKs.
///
/// ```no_run
/// # use antiphon_client::{Client, Vertex};
/// # fn example() -> antiphon_client::Result<()> {
/// let client = Client::vertex(Vertex { region: Some("global".into()), ..Vertex::default() })?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Vertex {
    /// Such as `global`, `eu` or `us-east5`. Otherwise `CLOUD_ML_REGION`.
    pub region: Option<String>,
    /// The project's id. Otherwise `ANTHROPIC_VERTEX_PROJECT_ID`.
    pub project: Option<String>,
    /// A URL that ends in `/v1`. Otherwise `ANTHROPIC_VERTEX_BASE_URL`, or the region's own.
    pub base_url: Option<String>,
    /// An OAuth access token. Otherwise Application Default Credentials, which the first request looks for.
    pub token: Option<String>,
}

impl Client {
    /// A client for Claude on Vertex AI. It takes Anthropic's ids of models as well as Google's.
    pub fn vertex(settings: Vertex) -> Result<Self> {
        let region = check_region(setting(settings.region.as_deref(), "CLOUD_ML_REGION"), "CLOUD_ML_REGION")?;
        let project =
            setting(settings.project.as_deref(), "ANTHROPIC_VERTEX_PROJECT_ID").ok_or_else(|| {
                Error::new(
                    ErrorKind::Setup,
                    "no project is given: state one, or set ANTHROPIC_VERTEX_PROJECT_ID",
                )
            })?;
        let given = setting(settings.base_url.as_deref(), "ANTHROPIC_VERTEX_BASE_URL");
        let (base, root) = locate(given, format!("https://{}/v1", host(&region)))?;
        let token = settings.token.as_deref().map(bearer).transpose()?;
        let endpoint = Endpoint { base, project, region, token, discovered: OnceCell::new() };
        Self::on(root, Platform::Vertex(Box::new(endpoint)))
    }
}

pub(crate) struct Endpoint {
    base: Url,
    project: String,
    region: String,
    token: Option<HeaderValue>,
    /// It keeps its token, and renews it in time.
    discovered: OnceCell<Arc<dyn TokenProvider>>,
}

impl Endpoint {
    pub async fn send(&self, link: Link<'_>, request: reqwest::Request) -> Result<RawResponse> {
        let mut request = match Inbound::read(&request, &GAPS) {
            Ok(inbound) => self.rewrite(inbound),
            Err(fault) => return Ok(refusal(fault, HeaderMap::new())),
        };
        request.headers_mut().insert(AUTHORIZATION, within(link.for_headers, self.authorization()).await?);
        let answer = link.send(request).await?;
        if answer.status.is_success() {
            return Ok(answer);
        }
        // Google wraps the error of a streaming call in a list.
        let restated = restate(answer, |_, body, class| {
            Some(ApiError::new(class, body.get(0).unwrap_or(body)["error"]["message"].as_str()?))
        });
        Ok(restated.await)
    }

    fn rewrite(&self, mut inbound: Inbound<'_>) -> reqwest::Request {
        let model = match model_id::split(&inbound.model) {
            Some((name, Some(date))) => format!("{name}@{date}"),
            _ => inbound.model.clone(),
        };
        inbound.fields.remove("model");
        let method = match inbound.action {
            Action::Create => format!("{model}:rawPredict"),
            Action::Stream => format!("{model}:streamRawPredict"),
            Action::Count => {
                inbound.fields.set("model", &model.into());
                "count-tokens:rawPredict".into()
            }
        };
        inbound.state_version(OLDEST_VERSION);
        let (project, region) = (self.project.as_str(), self.region.as_str());
        let path = ["projects", project, "locations", region, "publishers", "anthropic", "models", &method];
        post(&self.base, &path, inbound.headers, inbound.fields.to_json())
    }

    async fn authorization(&self) -> Result<HeaderValue> {
        if let Some(token) = &self.token {
            return Ok(token.clone());
        }
        let failed = |cause| Error::new(ErrorKind::Setup, "cannot get Google credentials").because(cause);
        let provider = self.discovered.get_or_try_init(gcp_auth::provider).await.map_err(failed)?;
        bearer(provider.token(&[SCOPE]).await.map_err(failed)?.as_str())
    }
}

fn host(region: &str) -> String {
    match region {
        "global" => "aiplatform.googleapis.com".into(),
        "us" | "eu" => format!("aiplatform.{region}.rep.googleapis.com"),
        _ => format!("{region}-aiplatform.googleapis.com"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_kind_of_region_has_its_host() {
        assert_eq!(
            ["global", "eu", "us-east5"].map(super::host),
            [
                "aiplatform.googleapis.com",
                "aiplatform.eu.rep.googleapis.com",
                "us-east5-aiplatform.googleapis.com"
            ]
        );
    }
}
