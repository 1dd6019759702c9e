//! What a request means to an open-weight model, whether it runs in this process or on an upstream.
//! Each field is honoured, or refused by name.

pub mod wording;

use std::borrow::Cow;
use std::fmt::Display;

use serde::Deserialize;
use serde_json::Value;

use crate::signature::{self, Signature};
use crate::{
    ApiError, Block, CustomTool, Effort, Position, Request, Role, ThinkingBlock, Tool, ToolResult, Turn,
};

/// The tokens of thinking that stand for a low effort, and for a medium one.
const LOW_BUDGET: u64 = 1024;
const MEDIUM_BUDGET: u64 = 8192;

/// Fields that ask for work which only the hosted API does.
const HOSTED_FIELDS: [(&str, &str); 4] = [
    ("mcp_servers", "cannot connect to MCP servers; run their tools in the client"),
    ("container", "has no code execution container"),
    ("compaction", "does not compact conversations; summarise them in the client"),
    ("resumption", "cannot resume a reply"),
];

/// The compiled schema of a strict tool or an output format, for a reply that is generated elsewhere.
#[derive(Debug)]
pub struct Schema(pub(crate) jsonschema::Validator);

/// The 400 for what is at `path`. `reason` continues "this model".
pub fn refusal(path: impl Display, reason: impl Display) -> ApiError {
    ApiError::invalid_at(path, format_args!("this model {reason}"))
}

/// The 400 for a kind of block that the model cannot take.
pub fn unsupported(block: &Block, path: impl Display) -> ApiError {
    refusal(path, format_args!("cannot take `{}` blocks", block.tag()))
}

/// Refuses the fields that only the hosted API can act on.
pub fn refuse_hosted_fields(request: &Request) -> Result<(), ApiError> {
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
pub fn visible_turns(request: &Request) -> impl Iterator<Item = (usize, &Turn)> {
    let last_user = request.messages.iter().rposition(|turn| turn.role == Role::User);
    request.messages.iter().enumerate().filter(move |&(index, turn)| {
        turn.extra.get("clear_at").is_none_or(|when| when != "next_user_message") || last_user < Some(index)
    })
}

/// The definition of a tool that the model can call.
pub fn callable(tool: &Tool, at: Position) -> Result<&CustomTool, ApiError> {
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
pub fn thinking_turns_kept(request: &Request) -> Result<usize, ApiError> {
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
pub fn thinking_budget(request: &Request) -> u64 {
    let Some(thinking) = request.thinking.as_ref().filter(|thinking| thinking.is_on()) else { return 0 };
    thinking.budget().unwrap_or(match current_effort(request) {
        Some("low") => LOW_BUDGET,
        Some("medium") => MEDIUM_BUDGET,
        _ => u64::MAX,
    })
}

/// The effort in the three levels that templates know.
pub fn template_effort(request: &Request) -> Option<&'static str> {
    current_effort(request).map(|effort| match effort {
        "low" => "low",
        "medium" => "medium",
        _ => "high",
    })
}

/// The effort of the latest message that sets one, or else the request's.
fn current_effort(request: &Request) -> Option<&str> {
    let latest =
        request.messages.iter().rev().find_map(|turn| turn.extra.get("output_config")?["effort"].as_str());
    latest.or(request.effort().map(Effort::as_str))
}

/// The level of effort that is nearest to a budget, for a model that takes no budget.
pub fn effort_within(budget: u64) -> &'static str {
    match budget {
        ..=LOW_BUDGET => "low",
        _ if budget <= MEDIUM_BUDGET => "medium",
        _ => "high",
    }
}

/// The reasoning behind a block: what our signature holds, or else what is shown.
pub fn reasoning(block: &ThinkingBlock, at: Position) -> Result<Cow<'_, str>, ApiError> {
    match signature::open(block.signature.as_deref().unwrap_or_default()) {
        Signature::Intact(reasoning) => Ok(reasoning.into()),
        Signature::Foreign => Ok(block.thinking.as_str().into()),
        Signature::Altered => Err(ApiError::invalid_at(at, "Invalid `signature` in `thinking` block")),
    }
}

/// Whether a result reports a failure. One that is still to come is refused.
pub fn has_failed(result: &ToolResult, at: Position) -> Result<bool, ApiError> {
    match result.status.as_deref() {
        Some("running") => {
            Err(refusal(format_args!("{at}.status"), "cannot wait for a tool that is still running"))
        }
        status => Ok(result.is_error == Some(true) || status == Some("failed")),
    }
}

/// Refuses a final assistant turn that no model can continue.
pub fn check_prefill(request: &Request, has_calls: bool) -> Result<(), ApiError> {
    if has_calls {
        return Err(refusal("messages", "cannot continue a prefilled `tool_use`"));
    }
    match request.output_schema() {
        Some(_) => Err(refusal("output_config.format", "cannot hold a prefilled reply to a format")),
        None => Ok(()),
    }
}

/// The 400 for a `tool_choice` that no callable tool meets.
pub fn nothing_to_force() -> ApiError {
    ApiError::invalid_at("tool_choice", "it forces a call, but no such tool has been loaded")
}

/// What a block in mid-conversation does to the tools that can be called.
#[derive(Debug)]
pub enum ToolChange<'a> {
    /// Loads one of the request's `tools`.
    Load(&'a CustomTool),
    /// Brings a tool of its own.
    Define(Box<CustomTool>),
    /// Withdraws the tool with this name.
    Remove(&'a str),
}

impl<'a> ToolChange<'a> {
    /// Reads a block at `path`, which is `at` or inside it, and refuses one of any other kind.
    /// `declared` finds one of the request's `tools` by name.
    pub fn of(
        block: &'a Block,
        declared: impl Fn(&str) -> Option<&'a CustomTool>,
        at: Position,
        path: &dyn Display,
    ) -> Result<Self, ApiError> {
        let load = |name: &str| {
            declared(name).map(Self::Load).ok_or_else(|| {
                ApiError::invalid_at(
                    path,
                    format_args!("Tool reference '{name}' not found in available tools"),
                )
            })
        };
        let tool = match block {
            Block::ToolReference(reference) => return load(&reference.tool_name),
            Block::Unknown(change) if matches!(block.tag(), "tool_addition" | "tool_removal") => {
                change.get("tool").unwrap_or(&Value::Null)
            }
            _ => return Err(unsupported(block, path)),
        };
        let name = tool["name"].as_str().unwrap_or_default();
        match (block.tag(), tool["type"].as_str().unwrap_or_default()) {
            ("tool_removal", "tool_reference") => Ok(Self::Remove(name)),
            (_, "tool_reference") => load(name),
            (_, "tool_definition") => {
                let tool =
                    Tool::deserialize(&tool["definition"]).map_err(|why| ApiError::invalid_at(path, why))?;
                Ok(Self::Define(Box::new(callable(&tool, at)?.clone())))
            }
            (_, other) => Err(refusal(path, format_args!("has no `{other}` tools"))),
        }
    }
}
