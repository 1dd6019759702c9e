//! A script as JSON: the contents of a file, or the body of `POST /script`.

use std::time::Duration;

use antiphon_protocol::{ApiError, ErrorKind, JsonObject, Stop, StopReason};
use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Reply;

/// Why a script could not be read. It names the entry at fault, counting from 0.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ScriptError(String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    #[serde(default)]
    content: Value,
    stop_reason: Option<StopReason>,
    stop_sequence: Option<String>,
    error: Option<ApiError>,
    #[serde(default)]
    cut: bool,
    #[serde(default)]
    delay_ms: u64,
    times: Option<u64>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    ToolUse {
        name: String,
        #[serde(default)]
        input: JsonObject,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Failure {
    status: u16,
    message: Option<String>,
    /// In seconds.
    retry_after: Option<f64>,
    times: Option<u64>,
}

type Fault = Box<dyn std::error::Error>;

pub(super) fn parse(json: &[u8]) -> Result<Vec<Reply>, ScriptError> {
    let json = json.trim_prefix("\u{feff}".as_bytes());
    let entries: Vec<Value> = serde_json::from_slice(json)
        .map_err(|error| ScriptError(format!("a script is a JSON array of replies: {error}")))?;
    let entry = |(index, entry)| reply(entry).map_err(|fault| ScriptError(format!("reply {index}: {fault}")));
    entries.into_iter().enumerate().map(entry).collect()
}

fn reply(entry: Value) -> Result<Reply, Fault> {
    match entry {
        Value::String(text) => Ok(Reply::new().says(text)),
        Value::Object(fields) if fields.contains_key("status") => {
            read::<Failure>(fields.into())?.into_reply()
        }
        Value::Object(fields) => read::<Answer>(fields.into())?.into_reply(),
        _ => Err("expected a string or an object".into()),
    }
}

/// Faults open with the path of their field.
fn read<T: DeserializeOwned>(value: Value) -> Result<T, Fault> {
    Ok(serde_path_to_error::deserialize(value)?)
}

impl Answer {
    fn into_reply(self) -> Result<Reply, Fault> {
        let blocks = match self.content {
            Value::Null => Vec::new(),
            Value::String(text) => vec![Block::Text { text }],
            blocks => read(blocks).map_err(|fault| format!("content: {fault}"))?,
        };
        let reply = blocks.into_iter().fold(Reply::new(), |reply, block| match block {
            Block::Text { text } => reply.says(text),
            Block::Thinking { thinking } => reply.thinks(thinking),
            Block::ToolUse { name, input } => reply.calls(name, input.into()),
        });
        if self.stop_sequence.is_some() && self.stop_reason != Some(StopReason::StopSequence) {
            return Err(r#"stop_sequence needs "stop_reason": "stop_sequence""#.into());
        }
        let reply = match (self.stop_reason, self.error, self.cut) {
            (None, None, false) => reply,
            (Some(reason), None, false) => reply.stops(Stop { reason, sequence: self.stop_sequence }),
            (None, Some(error), false) => reply.fails(error),
            (None, None, true) => reply.cut(),
            _ => return Err("a reply ends in only one of stop_reason, error and cut".into()),
        };
        Ok(reply.slowly(Duration::from_millis(self.delay_ms)).times(self.times.unwrap_or(1)))
    }
}

impl Failure {
    fn into_reply(self) -> Result<Reply, Fault> {
        let status = StatusCode::from_u16(self.status).ok().filter(|_| (400..600).contains(&self.status));
        let status = status.ok_or("status: expected an error status, from 400 to 599")?;
        let wait = self.retry_after.map(Duration::try_from_secs_f64).transpose();
        let wait = wait.map_err(|error| format!("retry_after: {error}"))?;
        let message =
            self.message.unwrap_or_else(|| format!("Scripted {}", ErrorKind::from_status(self.status)));
        Ok(Reply::with_status(status, message, wait).times(self.times.unwrap_or(1)))
    }
}
