//! What Anthropic serves and a cloud does not. It is refused here, since the cloud's own words
//! mislead, and since a tool runner does without threads only if it gets their error code.

use antiphon_protocol::{ApiError, ErrorKind};
use serde_json::Value;

use super::fields::Fields;

/// Fields of a request that no cloud takes.
const FIELDS: [(&str, &str); 5] = [
    ("container", "containers and skills"),
    ("diagnostics", "cache diagnostics"),
    ("fallbacks", "fallback models"),
    ("inference_geo", "a choice of geography in the request"),
    ("mcp_servers", "the MCP connector"),
];

pub(super) struct Gaps {
    pub cloud: &'static str,
    pub max_body_mib: usize,
    /// How the `type` of each tool that it lacks begins.
    pub tools: &'static [&'static str],
}

impl Gaps {
    pub fn no_endpoint(&self, path: &str) -> ApiError {
        let what = match path {
            _ if path.starts_with("/v1/messages/batches") => "the Message Batches API",
            _ if path.starts_with("/v1/files") => "the Files API",
            _ if path.starts_with("/v1/models") => "the Models API",
            _ => path,
        };
        ApiError::not_found(format!("{} does not offer {what}", self.cloud))
    }

    pub fn check_size(&self, bytes: usize) -> Result<(), ApiError> {
        if bytes > self.max_body_mib << 20 {
            let what = format!("{} takes requests of at most {} MB", self.cloud, self.max_body_mib);
            return Err(ApiError::new(ErrorKind::RequestTooLarge, what));
        }
        Ok(())
    }

    /// What is malformed is left for the cloud to refuse.
    pub fn check(&self, fields: &Fields<'_>) -> Result<(), ApiError> {
        if fields.text("thread").is_some() {
            return Err(self.lacks("thread", "message threads").with_code("thread_unsupported_request"));
        }
        if fields.text("speed") == Some(r#""fast""#) {
            return Err(self.lacks("speed", "fast mode"));
        }
        let is_used = |name| fields.text(name).is_some_and(|json| json != "[]");
        if let Some((name, what)) = FIELDS.into_iter().find(|(name, _)| is_used(name)) {
            return Err(self.lacks(name, what));
        }
        for (index, tool) in suspects(fields, "tools", self.tools).iter().enumerate() {
            let kind = tool["type"].as_str().unwrap_or_default();
            if self.tools.iter().any(|lacking| kind.starts_with(lacking)) {
                return Err(self.lacks(&format!("tools.{index}"), &format!("the tool {kind}")));
            }
        }
        match first_reference(&suspects(fields, "messages", &[r#""url""#, r#""file""#])) {
            Some((path, kind)) => {
                Err(self
                    .lacks(&format!("messages.{path}"), &format!("{kind} sources; send the bytes in base64")))
            }
            None => Ok(()),
        }
    }

    fn lacks(&self, path: &str, what: &str) -> ApiError {
        ApiError::invalid_at(path, format_args!("{} does not offer {what}", self.cloud))
    }
}

/// The items of a list, parsed only if its text holds one of `signs`.
fn suspects(fields: &Fields<'_>, name: &str, signs: &[&str]) -> Vec<Value> {
    let json = fields.text(name).filter(|json| signs.iter().any(|sign| json.contains(sign)));
    json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// The path and type of the first source, among turns or blocks, that is a URL or an uploaded file.
fn first_reference(items: &[Value]) -> Option<(String, &str)> {
    items.iter().enumerate().find_map(|(index, item)| {
        if let Some(kind @ ("url" | "file")) = item["source"]["type"].as_str() {
            return Some((format!("{index}.source"), kind));
        }
        let inner = [("content", &item["content"]), ("source.content", &item["source"]["content"])];
        inner.into_iter().find_map(|(name, blocks)| {
            let (path, kind) = first_reference(blocks.as_array()?)?;
            Some((format!("{index}.{name}.{path}"), kind))
        })
    })
}
