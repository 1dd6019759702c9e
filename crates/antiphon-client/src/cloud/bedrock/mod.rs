//! Amazon Bedrock. Its runtime endpoint wants the model in the path, and the version and betas in
//! the body; its Mantle endpoint differs from Anthropic's only in ids and authentication.

mod auth;
mod events;
mod fault;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Url;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use serde_json::{Value, json};

use self::auth::Auth;
pub use self::auth::AwsCredentials;
use super::{Action, Gaps, Inbound, check_region, locate, model_id, post, refusal, restate, with_json};
use crate::client::setting;
use crate::platform::{BETA, Platform};
use crate::response::malformed;
use crate::transport::{Link, header, within};
use crate::{Client, RawResponse, Result};

const OLDEST_VERSION: &str = "bedrock-2023-05-31";
const USER_PROFILE: &str = "anthropic-user-profile-id";
/// The `max_tokens` that a request is counted with. Bedrock wants one, and one above any thinking budget.
const COUNTED_MAX_TOKENS: u64 = 1024;
const GAPS: Gaps = Gaps {
    cloud: "Amazon Bedrock",
    max_body_mib: 20,
    tools: &["code_execution_", "mcp_toolset", "web_fetch_", "web_search_"],
};

/// Where Claude is on Amazon Bedrock. What is `None` comes from the environment, as in the official SDKs.
///
/// ```no_run
/// # use antiphon_client::{Bedrock, Client};
/// # fn example() -> antiphon_client::Result<()> {
/// let client = Client::bedrock(Bedrock { region: Some("eu-west-1".into()), ..Bedrock::default() })?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Bedrock {
    /// Such as `us-east-1`. Otherwise `AWS_REGION` or `AWS_DEFAULT_REGION`.
    pub region: Option<String>,
    /// Otherwise `ANTHROPIC_BEDROCK_BASE_URL` (or `…_MANTLE_BASE_URL`), or the region's own.
    pub base_url: Option<String>,
    /// Otherwise `AWS_BEARER_TOKEN_BEDROCK`, or AWS's usual chain, which the first request walks.
    pub credentials: Option<AwsCredentials>,
    /// Where a model that is named by Anthropic's id may run: `global`, `us`, `eu`, `jp` and so on, or
    /// empty for this region alone. Otherwise the region's own part of the world if that is the US or
    /// the EU, and else `global`.
    pub geography: Option<String>,
    /// Whether to use the Mantle endpoint, which serves the newer models, instead of the runtime one.
    pub mantle: bool,
}

impl Client {
    /// A client for Claude on Amazon Bedrock. It takes Anthropic's ids of models as well as Amazon's.
    pub fn bedrock(settings: Bedrock) -> Result<Self> {
        let Bedrock { region, base_url, credentials, geography, mantle } = settings;
        let region = setting(region.as_deref(), "AWS_REGION").or_else(|| setting(None, "AWS_DEFAULT_REGION"));
        let region = check_region(region, "AWS_REGION")?;
        let (service, variable, standard) = if mantle {
            let standard = format!("https://bedrock-mantle.{region}.api.aws/anthropic");
            ("bedrock-mantle", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", standard)
        } else {
            (
                "bedrock",
                "ANTHROPIC_BEDROCK_BASE_URL",
                format!("https://bedrock-runtime.{region}.amazonaws.com"),
            )
        };
        let (base, root) = locate(setting(base_url.as_deref(), variable), standard)?;
        let home = || ["us-gov", "us", "eu"].into_iter().find(|part| region.starts_with(&format!("{part}-")));
        let geography = geography.unwrap_or_else(|| home().unwrap_or("global").into());
        let auth = Auth::new(credentials, region, service)?;
        Self::on(root, Platform::Bedrock(Box::new(Endpoint { base, geography, mantle, auth })))
    }
}

pub(crate) struct Endpoint {
    base: Url,
    geography: String,
    mantle: bool,
    auth: Auth,
}

impl Endpoint {
    pub async fn send(&self, link: Link<'_>, request: reqwest::Request) -> Result<RawResponse> {
        let (action, mut request) = match Inbound::read(&request, &GAPS) {
            Ok(inbound) if self.mantle => (inbound.action, self.for_mantle(inbound)),
            Ok(inbound) => (inbound.action, self.for_runtime(inbound)),
            Err(fault) => return Ok(refusal(fault, HeaderMap::new())),
        };
        within(link.for_headers, self.auth.authorize(&mut request)).await?;
        let mut answer = link.send(request).await?;
        if let Some(id) = answer.headers.get("x-amzn-requestid").cloned() {
            answer.headers.entry("request-id").or_insert(id);
        }
        match action {
            _ if !answer.status.is_success() => Ok(restate(answer, fault::in_response).await),
            Action::Count if !self.mantle => restate_count(answer).await,
            Action::Stream if !self.mantle => {
                answer.headers.remove(CONTENT_LENGTH);
                answer.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
                Ok(RawResponse { body: events::to_sse(answer.body), ..answer })
            }
            _ => Ok(answer),
        }
    }

    fn for_mantle(&self, mut inbound: Inbound<'_>) -> reqwest::Request {
        if let Some((name, _)) = model_id::split(&inbound.model) {
            inbound.fields.set("model", &json!(format!("anthropic.{name}")));
        }
        state_user_profile(&mut inbound);
        let path = ["v1", "messages", "count_tokens"];
        let path = if inbound.action == Action::Count { &path[..] } else { &path[..2] };
        post(&self.base, path, inbound.headers, inbound.fields.to_json())
    }

    fn for_runtime(&self, mut inbound: Inbound<'_>) -> reqwest::Request {
        let mut model = runtime_id(&inbound.model, &self.geography);
        inbound.fields.remove("model");
        inbound.fields.remove("stream");
        if predates_new_versions(&model) {
            inbound.version = OLDEST_VERSION.into();
        }
        inbound.state_version(OLDEST_VERSION);
        state_betas(&mut inbound);
        if inbound.action == Action::Count {
            inbound.headers.remove(USER_PROFILE);
            model = without_geography(&model).into();
        }
        state_user_profile(&mut inbound);
        let (method, body) = match inbound.action {
            Action::Create => ("invoke", inbound.fields.to_json()),
            Action::Stream => ("invoke-with-response-stream", inbound.fields.to_json()),
            Action::Count => ("count-tokens", count_body(&mut inbound)),
        };
        post(&self.base, &["model", &model, method], inbound.headers, body)
    }
}

fn runtime_id(id: &str, geography: &str) -> String {
    let name = match model_id::split(id) {
        None => return id.into(),
        Some((name, Some(date))) => format!("{name}-{date}-v1:0"),
        Some((name @ "claude-opus-4-6", None)) => format!("{name}-v1"),
        Some((name, None)) => name.into(),
    };
    format!("{geography}.anthropic.{name}").trim_start_matches('.').into()
}

/// Tokens are counted by a model, and not by a profile that routes to one.
fn without_geography(id: &str) -> &str {
    match id.split_once('.') {
        Some((geography, model)) if model.starts_with("anthropic.") && !geography.contains(':') => model,
        _ => id,
    }
}

/// Models up to 4.6 know only the oldest version. All but one of their ids has a revision.
fn predates_new_versions(id: &str) -> bool {
    let name = id.rsplit_once("anthropic.claude").map_or("", |(_, name)| name);
    name.contains("-v") || name == "-sonnet-4-6"
}

fn state_betas(inbound: &mut Inbound<'_>) {
    let mut betas: Vec<String> = inbound.fields.get("anthropic_beta").ok().flatten().unwrap_or_default();
    let lists = inbound.headers.get_all(BETA).iter().filter_map(|list| list.to_str().ok());
    betas.extend(lists.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()));
    let mut seen = std::collections::HashSet::new();
    let betas: Vec<_> = betas.iter().filter(|name| !name.is_empty() && seen.insert(*name)).collect();
    if inbound.headers.remove(BETA).is_some() && !betas.is_empty() {
        inbound.fields.set("anthropic_beta", &json!(betas));
    }
}

fn state_user_profile(inbound: &mut Inbound<'_>) {
    if let Some(id) = header::<String>(&inbound.headers, USER_PROFILE) {
        inbound.fields.set_default("user_profile_id", &id.into());
        inbound.headers.remove(USER_PROFILE);
    }
}

fn count_body(inbound: &mut Inbound<'_>) -> String {
    let thinking: Value = inbound.fields.get("thinking").ok().flatten().unwrap_or_default();
    let above_budget = thinking["budget_tokens"].as_u64().unwrap_or(0).saturating_add(1);
    inbound.fields.set_default("max_tokens", &COUNTED_MAX_TOKENS.max(above_budget).into());
    json!({"input": {"invokeModel": {"body": BASE64_STANDARD.encode(inbound.fields.to_json())}}}).to_string()
}

async fn restate_count(mut answer: RawResponse) -> Result<RawResponse> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Count {
        input_tokens: u64,
    }

    let Count { input_tokens } = serde_json::from_slice(&answer.body.bytes().await?).map_err(malformed)?;
    Ok(with_json(answer.status, answer.headers, json!({"input_tokens": input_tokens}).to_string().into()))
}
