//! Decides whether the API would accept a request, and if not, answers in the API's words.
//!
//! [`Body::parse`] reads far enough to route by model. [`Body::validate`] then holds the JSON against
//! the table in [`grammar`], types it, and applies the rules that span fields. Nothing is fetched, and
//! time is linear in the size of the body.

mod betas;
mod calls;
mod conversation;
mod grammar;
mod markers;
mod media;
mod parameters;
mod schema;
mod shape;
mod tools;

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

pub use betas::Betas;
pub use media::{image_media_type, pdf_header};

use crate::{ApiError, ApiVersion, ClaudeModel, Feature, JsonObject, ModelTable, Request};

/// The most JSON values in a body: forty for each of 100,000 messages. Each takes about 100 bytes of memory.
const MAX_JSON_VALUES: usize = 4_000_000;

type Verdict = Result<(), ApiError>;

/// Whose rules a request is judged by.
#[derive(Clone, Copy, Debug)]
pub enum Rules<'a> {
    /// The hosted API's, for this model.
    Claude(&'a ClaudeModel),
    /// The hosted API's that hold for every model.
    General,
    /// A model of our own, which takes prefill, forced tools, sampling, system messages anywhere, any
    /// valid schema and any `max_tokens`. Its backend refuses what it cannot honour.
    Local,
}

/// Where a body was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Endpoint {
    /// `/v1/messages`
    #[default]
    Messages,
    /// `/v1/messages/count_tokens`
    CountTokens,
}

/// What a request says outside its body.
#[derive(Clone, Debug, Default)]
pub struct Context {
    /// Its path.
    pub endpoint: Endpoint,
    /// Its `anthropic-version`.
    pub version: ApiVersion,
    /// Its `anthropic-beta`.
    pub betas: Betas,
}

/// A request body that is a JSON object and names a model.
///
/// ```
/// use antiphon_protocol::{Body, Context, ModelTable, Rules};
///
/// let json = r#"{"model": "claude-opus-5", "max_tokens": 9, "messages": [{"role": "user"}]}"#;
/// let body = Body::parse(json.as_bytes())?;
/// let rules = Rules::hosted(ModelTable::builtin(), body.model());
/// let error = body.validate(&Context::default(), rules).unwrap_err();
/// assert_eq!(error.message, "messages.0.content: Field required");
/// # Ok::<(), antiphon_protocol::ApiError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Body(JsonObject);

/// A request that passed.
#[derive(Clone, Debug, PartialEq)]
pub struct Validated {
    /// The request, with old spellings (`output_format`, thinking type `auto`) made current.
    pub request: Request,
    /// The dotted paths of the first few fields that were let through and will have no effect: unknown
    /// ones beside an unknown beta, and hints that a local model has no use for. Safe to log.
    pub ignored: Vec<String>,
}

impl<'a> Rules<'a> {
    /// The hosted API's rules for a model id: the general ones if the table lacks it.
    pub fn hosted(table: &'a ModelTable, id: &str) -> Self {
        table.get(id).map_or(Self::General, Self::Claude)
    }

    pub(crate) fn model(self) -> Option<&'a ClaudeModel> {
        match self {
            Self::Claude(model) => Some(model),
            Self::General | Self::Local => None,
        }
    }

    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::Local)
    }

    fn lacks(self, feature: Feature) -> bool {
        self.model().is_some_and(|model| !model.has(feature))
    }
}

impl Body {
    /// Reads JSON of at most 128 levels and four million values.
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        if has_too_many_values(bytes) {
            let message = format!("The request body holds more than {MAX_JSON_VALUES} JSON values.");
            return Err(ApiError::invalid(message).with_code("request_json_values_limit_exceeded"));
        }
        let json = serde_json::from_slice(bytes.trim_prefix("\u{feff}".as_bytes()));
        let json =
            json.map_err(|error| ApiError::invalid(format!("The request body is not valid JSON: {error}")))?;
        let got = match json {
            Value::Object(object) => {
                return match object.get("model") {
                    Some(Value::String(_)) => Ok(Self(object)),
                    Some(_) => Err(ApiError::invalid("model: Input should be a valid string")),
                    None => Err(ApiError::invalid("model: Field required")),
                };
            }
            Value::Array(_) => "list",
            Value::String(_) => "str",
            Value::Number(_) => "number",
            Value::Bool(_) => "bool",
            Value::Null => "null",
        };
        Err(ApiError::invalid(format!("The request body must be a JSON object, got {got}.")))
    }

    /// The id in `model`.
    pub fn model(&self) -> &str {
        self.0.get("model").and_then(Value::as_str).unwrap_or_default()
    }

    /// The request, or the first fault in it.
    pub fn validate(self, context: &Context, rules: Rules) -> Result<Validated, ApiError> {
        let Self(mut object) = self;
        if rules.is_local() {
            refuse_hosted_services(&object)?;
        }
        let mut ignored = shape::check(&object, context)?;
        respell(&mut object, context)?;
        let request = Request::deserialize(object).map_err(|error| ApiError::invalid(error.to_string()))?;
        parameters::check(&request, context, rules)?;
        tools::check(&request, rules)?;
        conversation::check(&request, context, rules)?;
        markers::check(&request)?;
        media::check(&request, rules)?;
        if rules.is_local() {
            ignored.extend(unused_hints(&request));
            ignored.sort_unstable();
            ignored.dedup();
        }
        Ok(Validated { request, ignored })
    }
}

/// Counts separators before anything is allocated, since two bytes of `0,` become a hundred in memory.
fn has_too_many_values(json: &[u8]) -> bool {
    if json.len() <= 2 * MAX_JSON_VALUES {
        return false;
    }
    let (mut values, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            b',' | b'[' | b'{' if !in_string => values += 1,
            _ => {}
        }
    }
    values > MAX_JSON_VALUES
}

/// Refuses the fields that ask Anthropic's servers to keep or run something.
fn refuse_hosted_services(body: &JsonObject) -> Verdict {
    let asks_for = |key: &str| {
        body.get(key).is_some_and(|it| !it.is_null() && it.as_array().is_none_or(|it| !it.is_empty()))
    };
    ensure(!asks_for("thread"), "thread: This server keeps no threads. Send the whole conversation.")
        .map_err(|error| error.with_code("thread_unsupported_request"))?;
    for key in ["mcp_servers", "container", "compaction"] {
        ensure(!asks_for(key), format_args!("{key}: This model does not support `{key}`."))?;
    }
    Ok(())
}

/// The paths of the fields that only advise the server, and that a local model does nothing about.
fn unused_hints(request: &Request) -> impl Iterator<Item = String> {
    let is_set = move |key: &&str| request.extra.get(key).is_some_and(|value| !value.is_null());
    ["fallbacks", "speed"].into_iter().filter(is_set).map(str::to_owned)
}

/// Gives each setting one spelling, so that no backend can overlook the other.
fn respell(body: &mut JsonObject, context: &Context) -> Verdict {
    if let Some(kind) = body.get_mut("thinking").and_then(|it| it.get_mut("type")).filter(|it| **it == "auto")
    {
        *kind = "adaptive".into();
    }
    if let Some(format) = body.shift_remove("output_format").filter(|format| !format.is_null()) {
        let config = body.entry("output_config").or_insert(Value::Null);
        ensure(
            context.betas.contains("structured-outputs-2025-11-13") && config["format"].is_null(),
            "output_format: This field is deprecated. Use 'output_config.format' instead.",
        )?;
        config["format"] = format;
    }
    Ok(())
}

/// A 400 with `message`, unless the condition holds.
fn ensure(holds: bool, message: impl fmt::Display) -> Verdict {
    holds.ok_or_else(|| ApiError::invalid(message.to_string()))
}

/// The caller's text as a message or log line may hold it: short, and without control characters.
struct Excerpt<'a>(&'a str);

impl fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CHARS: usize = 200;

        let mut chars = self.0.chars();
        for char in chars.by_ref().take(MAX_CHARS) {
            if char.is_control() { write!(f, "{}", char.escape_default()) } else { write!(f, "{char}") }?;
        }
        chars.next().map_or(Ok(()), |_| f.write_str("..."))
    }
}
