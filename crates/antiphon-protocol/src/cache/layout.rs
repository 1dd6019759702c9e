//! A request as the cache sees it: a row of parts, where a change to one loses all that follow.
//!
//! Settings are parts too. Where each stands in the row is the API's whole invalidation table.

use std::collections::HashMap;
use std::fmt;

use serde_json::{Value, json};

use crate::{Block, Position, Request, Role, Rules, Thinking, Tool, ToolChoice, Turn};

pub(super) const WEB_TOOLS: &str = "web tools";
pub(super) const OUTPUT_FORMAT: &str = "output_config.format";

/// A stretch of the prompt. Losing one loses those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// The tool definitions.
    Tools,
    /// The system prompt.
    System,
    /// The conversation.
    Messages,
}

pub(super) struct Part<'a> {
    pub tier: Tier,
    pub item: Item<'a>,
}

pub(super) enum Item<'a> {
    Setting(&'static str, Value),
    Tool(Position, &'a Tool),
    /// A block, with its turn unless it is in `system`, and the deferred tools that it loads.
    Block(Position, &'a Block, Option<&'a Turn>, Vec<&'a Tool>),
}

/// The parts of a request, in order. `model` is the one that answers, whatever alias was asked for.
pub(super) fn parts<'a>(model: &str, request: &'a Request, rules: Rules) -> impl Iterator<Item = Part<'a>> {
    let claude = rules.model();
    let in_tier = |tier| move |item| Part { tier, item };

    let tools = request.tools().iter().enumerate().filter(|(_, tool)| !tool.is_deferred());
    let (web_tools, tools): (Vec<_>, Vec<_>) = tools.partition(|(_, tool)| is_web_tool(tool));
    let web_tools: Vec<_> = web_tools.into_iter().map(|(_, tool)| tool).collect();
    let tools = tools.into_iter().map(|(index, tool)| Item::Tool(Position::Tool(index), tool));
    let tools = [Item::Setting("model", json!(model))].into_iter().chain(tools);

    // Web tools, citations and an output format work by adding to the system text.
    let system_settings = [
        Item::Setting(WEB_TOOLS, canonical(json!(web_tools))),
        Item::Setting("speed", json!(is_fast(request))),
        Item::Setting("citations", json!(request.asks_for_citations())),
        Item::Setting(OUTPUT_FORMAT, json!(request.output_schema())),
    ];
    let skipped = usize::from(rules.is_local() && request.has_billing_block());
    let system = request.system().iter().enumerate().skip(skipped);
    let system = system.map(|(index, block)| Item::Block(Position::System(index), block, None, Vec::new()));
    let system = system_settings.into_iter().chain(system);

    let thinks = claude.is_some_and(|model| model.thinks_by_default);
    let thinking =
        request.thinking.clone().unwrap_or_else(if thinks { Thinking::adaptive } else { Thinking::disabled });
    let choice = request.tool_choice.clone().unwrap_or_else(ToolChoice::auto);
    let effort = request.effort().or(claude.and_then(|model| model.default_effort.as_ref()));
    let message_settings = [
        Item::Setting("tool_choice", canonical(json!(choice))),
        Item::Setting(
            "images",
            json!(request.nested_blocks().any(|(_, block)| matches!(block, Block::Image(_)))),
        ),
        Item::Setting("thinking", json!({"type": thinking.tag(), "budget_tokens": thinking.budget()})),
        Item::Setting("output_config.effort", json!(effort)),
    ];
    let messages = message_blocks(request, claude.is_some_and(|model| model.strips_old_thinking));
    let messages = message_settings.into_iter().chain(messages);

    let parts = tools.map(in_tier(Tier::Tools)).chain(system.map(in_tier(Tier::System)));
    parts.chain(messages.map(in_tier(Tier::Messages)))
}

pub(super) fn is_fast(request: &Request) -> bool {
    request.extra.get("speed").is_some_and(|speed| speed == "fast")
}

fn is_web_tool(tool: &Tool) -> bool {
    let Tool::Builtin(tool) = tool else { return false };
    tool.kind.starts_with("web_search_") || tool.kind.starts_with("web_fetch_")
}

fn message_blocks(request: &Request, strips_old_thinking: bool) -> impl Iterator<Item = Item<'_>> {
    let is_question =
        |turn: &Turn| turn.role == Role::User && turn.content.iter().any(|it| it.as_tool_result().is_none());
    let thinking_from =
        request.messages.iter().rposition(is_question).filter(|_| strips_old_thinking).unwrap_or(0);
    let deferred = request.tools().iter().filter(|tool| tool.is_deferred());
    let mut unloaded: HashMap<_, _> = deferred.filter_map(|tool| Some((tool.name()?, tool))).collect();
    request.blocks().filter_map(move |(position, block)| {
        let Position::Message { message, .. } = position else { return None };
        if message < thinking_from && matches!(block, Block::Thinking(_) | Block::RedactedThinking(_)) {
            return None;
        }
        let loaded = block.children().iter().filter_map(|child| match child {
            Block::ToolReference(reference) => unloaded.remove(reference.tool_name.as_str()),
            _ => None,
        });
        Some(Item::Block(position, block, Some(&request.messages[message]), loaded.collect()))
    })
}

impl Item<'_> {
    pub fn position(&self) -> Option<Position> {
        match self {
            Self::Setting(..) => None,
            Self::Tool(position, _) | Self::Block(position, ..) => Some(*position),
        }
    }

    /// What reaches the prompt, in one spelling.
    pub fn content(&self) -> Value {
        match self {
            Self::Setting(_, value) => value.clone(),
            Self::Tool(_, tool) => canonical(json!(tool)),
            Self::Block(position, block, turn, loaded) => {
                let mut content = canonical(json!(block));
                if let Some(turn) = turn {
                    content["role"] = json!(turn.role);
                    if matches!(position, Position::Message { block: 0, .. }) {
                        turn.extra.iter().for_each(|(key, value)| content[key] = value.clone());
                    }
                }
                if !loaded.is_empty() {
                    content["tools"] = canonical(json!(loaded));
                }
                content
            }
        }
    }
}

/// Drops markers, nulls and stated defaults, makes string content a block, and sorts keys. The caller's
/// own JSON is left alone: there, key order reaches the prompt.
fn canonical(mut value: Value) -> Value {
    match &mut value {
        Value::Array(items) => items.iter_mut().for_each(|item| *item = canonical(item.take())),
        Value::Object(object) => {
            object.retain(|key, value| match key.as_str() {
                "cache_control" => false,
                "type" => value != "custom",
                "caller" => value["type"] != "direct",
                _ => !value.is_null() && *value != false && value.as_array().is_none_or(|it| !it.is_empty()),
            });
            object.sort_keys();
            for (key, value) in object {
                *value = match (key.as_str(), value.take()) {
                    ("input" | "input_schema" | "input_examples", value) => value,
                    ("content", Value::String(text)) => json!([{"text": text, "type": "text"}]),
                    (_, value) => canonical(value),
                };
            }
        }
        _ => {}
    }
    value
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tools => "tools",
            Self::System => "system",
            Self::Messages => "messages",
        })
    }
}
