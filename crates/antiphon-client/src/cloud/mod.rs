//! Claude on Amazon Bedrock and Google's Vertex AI. Each takes a request in Anthropic's format,
//! sends it the cloud's way, and gives the answer in Anthropic's format again.

#[cfg(feature = "bedrock")]
pub(crate) mod bedrock;
mod fields;
mod gaps;
mod model_id;
#[cfg(feature = "vertex")]
pub(crate) mod vertex;

use antiphon_protocol::{ApiError, ApiVersion, ErrorEnvelope, ErrorKind as Class, Extra};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap};
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};

use self::fields::Fields;
use self::gaps::Gaps;
use crate::client::parse_url;
use crate::payload::JSON;
use crate::platform::VERSION;
use crate::response::describe;
use crate::transport::header;
use crate::{Body, Error, ErrorKind, RawResponse, Result};

/// What is escaped in a segment of a path. An ARN's `/` is, and its `:` is not.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b':').remove(b'@');

/// What a request asks for.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Create,
    Stream,
    Count,
}

/// A request that the cloud can serve, taken apart.
struct Inbound<'a> {
    action: Action,
    model: String,
    version: String,
    headers: HeaderMap,
    fields: Fields<'a>,
}

impl<'a> Inbound<'a> {
    fn read(request: &'a reqwest::Request, gaps: &Gaps) -> Result<Self, ApiError> {
        let counting = match (request.method(), request.url().path()) {
            (&Method::POST, "/v1/messages") => false,
            (&Method::POST, "/v1/messages/count_tokens") => true,
            (_, path) => return Err(gaps.no_endpoint(path)),
        };
        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default();
        gaps.check_size(body.len())?;
        let fields = Fields::parse(body)?;
        gaps.check(&fields)?;
        let model = fields.get::<String>("model")?.filter(|id| !matches!(id.as_str(), "" | "." | ".."));
        let action = match fields.get("stream")? {
            _ if counting => Action::Count,
            Some(true) => Action::Stream,
            _ => Action::Create,
        };
        Ok(Self {
            action,
            model: model.ok_or_else(|| ApiError::invalid_at("model", "Field required"))?,
            version: header(request.headers(), VERSION)
                .ok_or_else(|| ApiError::invalid_at(VERSION, "header is required"))?,
            headers: request.headers().clone(),
            fields,
        })
    }

    /// Moves the version from its header to the body. `oldest` is the cloud's name for `2023-06-01`.
    fn state_version(&mut self, oldest: &str) {
        let version = if self.version == ApiVersion::V2023_06_01.as_str() { oldest } else { &self.version };
        self.fields.set_default("anthropic_version", &json!(version));
        self.headers.remove(VERSION);
    }
}

/// The URL that `given` states or else `standard`, and its root, which is the client's own base.
fn locate(given: Option<String>, standard: String) -> Result<(Url, Url)> {
    let base = parse_url(&given.unwrap_or(standard))?;
    let mut root = base.clone();
    root.set_path("");
    Ok((base, root))
}

/// A region becomes part of a host's name, where a stray character would send credentials elsewhere.
fn check_region(region: Option<String>, variable: &str) -> Result<String> {
    let is_plain = |region: &String| region.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    let what = match region {
        Some(region) if is_plain(&region) => return Ok(region),
        Some(region) => format!("{region:?} is not the name of a region"),
        None => format!("no region is given: state one, or set {variable}"),
    };
    Err(Error::new(ErrorKind::Setup, what))
}

fn post(base: &Url, segments: &[&str], headers: HeaderMap, body: String) -> reqwest::Request {
    let path: String = segments.iter().map(|it| format!("/{}", utf8_percent_encode(it, ESCAPED))).collect();
    let mut url = base.clone();
    url.set_path(&format!("{}{path}", base.path().trim_end_matches('/')));
    let mut request = reqwest::Request::new(Method::POST, url);
    *request.headers_mut() = headers;
    *request.body_mut() = Some(body.into());
    request
}

/// Restates a cloud's own refusal as Anthropic's, and leaves one that is Anthropic's alone.
/// `read` finds the fault in the cloud's JSON, given the class that the status suggests.
async fn restate(
    mut answer: RawResponse,
    read: impl FnOnce(&HeaderMap, &Value, Class) -> Option<ApiError>,
) -> RawResponse {
    let bytes = answer.body.bytes().await.unwrap_or_default();
    if serde_json::from_slice::<ErrorEnvelope>(&bytes).is_ok() {
        return with_json(answer.status, answer.headers, bytes);
    }
    let class = match answer.status.as_u16() {
        408 => Class::Timeout,
        503 => Class::Overloaded,
        status => Class::from_status(status),
    };
    let fault = read(&answer.headers, &serde_json::from_slice(&bytes).unwrap_or_default(), class.clone());
    refusal(fault.unwrap_or_else(|| ApiError::new(class, describe(&answer, &bytes))), answer.headers)
}

fn refusal(error: ApiError, headers: HeaderMap) -> RawResponse {
    let status = StatusCode::from_u16(error.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let envelope =
        ErrorEnvelope { error, request_id: header(&headers, "request-id"), extra: Extra::default() };
    with_json(status, headers, json!(envelope).to_string().into())
}

fn with_json(status: StatusCode, mut headers: HeaderMap, body: Vec<u8>) -> RawResponse {
    headers.insert(CONTENT_TYPE, JSON);
    headers.insert(CONTENT_LENGTH, body.len().into());
    RawResponse { status, headers, body: Body::new(futures_util::stream::iter([Ok(body.into())])) }
}
