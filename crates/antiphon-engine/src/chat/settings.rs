//! The request fields that steer a local model. Each is honoured, or refused by name.

use antiphon_protocol::{ApiError, CustomTool, Effort, Position, Request, Role, Tool, Turn};
use serde_json::Value;

/// Fields that ask for work which only the hosted API does.
const HOSTED_FIELDS: [(&str, &str); 5] = [
    ("mcp_servers", "cannot connect to MCP servers; run their tools in the client"),
    ("container", "has no code execution container"),
    ("compaction", "does not compact conversations; summarise them in the client"),
    ("resumption", "cannot resume a reply"),
    ("output_format", "takes the format in `output_config.format`"),
];

pub(super) fn refusal(path: impl std::fmt::Display, reason: impl std::fmt::Display) -> ApiError {
    ApiError::invalid_at(path, format_args!("this model {reason}"))
}

pub(super) fn refuse_hosted_fields(request: &Request) -> Result<(), ApiError> {
    let is_set = |value: &Value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty());
    if let Some((field, reason)) =
        HOSTED_FIELDS.iter().find(|(it, _)| request.extra.get(it).is_some_and(is_set))
    {
        return Err(refusal(field, reason));
    }
    if request.output_config.as_ref().and_then(|config| config.extra.get("task_budget")).is_some_and(is_set) {
        return Err(refusal("output_config.task_budget", "was not trained to pace itself; use `max_tokens`"));
    }
    Ok(())
}

/// The turns that the model sees, with their indexes. A system message can ask to be seen only until the
/// user speaks again.
pub(super) fn visible_turns(request: &Request) -> impl Iterator<Item = (usize, &Turn)> {
    let last_user = request.messages.iter().rposition(|turn| turn.role == Role::User);
    request.messages.iter().enumerate().filter(move |&(index, turn)| {
        turn.extra.get("clear_at").is_none_or(|when| when != "next_user_message") || last_user < Some(index)
    })
}

/// The definition of a tool that the model can call.
pub(super) fn callable(tool: &Tool, at: Position) -> Result<&CustomTool, ApiError> {
    let tool = match tool {
        Tool::Custom(tool) => tool,
        Tool::Builtin(tool) => {
            let reason =
                format!("has no `{}` tool; define a custom tool and run it in the client", tool.kind);
            return Err(refusal(at, reason));
        }
    };
    match tool.extra.get("allowed_callers").and_then(Value::as_array) {
        Some(callers) if !callers.contains(&"direct".into()) => Err(refusal(
            format_args!("{at}.allowed_callers"),
            "cannot run code, so it only calls tools directly",
        )),
        _ => Ok(tool),
    }
}

/// How many of the latest assistant turns with thinking keep it, by `context_management`.
pub(super) fn thinking_turns_kept(request: &Request) -> Result<usize, ApiError> {
    let edits = request.extra.get("context_management").and_then(|settings| settings["edits"].as_array());
    let mut kept = usize::MAX;
    for (index, edit) in edits.into_iter().flatten().enumerate() {
        let kind = edit["type"].as_str().unwrap_or_default();
        if !kind.starts_with("clear_thinking_") {
            let reason = format!("does not apply `{kind}`; shorten the conversation in the client");
            return Err(refusal(format_args!("context_management.edits.{index}"), reason));
        }
        if edit["keep"] != "all" && edit["keep"]["type"] != "all" {
            kept = edit["keep"]["value"].as_u64().map_or(1, |turns| turns as usize);
        }
    }
    Ok(kept)
}

/// The most tokens of thinking, which is 0 when thinking is off.
pub(super) fn thinking_budget(request: &Request) -> u64 {
    let Some(thinking) = request.thinking.as_ref().filter(|thinking| thinking.is_on()) else { return 0 };
    let latest =
        request.messages.iter().rev().find_map(|turn| turn.extra.get("output_config")?["effort"].as_str());
    thinking.budget().unwrap_or(match latest.or(request.effort().map(Effort::as_str)) {
        Some("low") => 1024,
        Some("medium") => 8192,
        _ => u64::MAX,
    })
}

/// The effort in the three levels that templates know.
pub(super) fn template_effort(request: &Request) -> Option<&'static str> {
    request.effort().map(|effort| match effort {
        Effort::Low => "low",
        Effort::Medium => "medium",
        _ => "high",
    })
}
