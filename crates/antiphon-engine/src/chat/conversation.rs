//! A request as plain turns of text, before any template has a say.
//!
//! All text here is inert and carries a mark at the end of each block. A block that a local model
//! cannot take is refused by name.

use std::collections::HashMap;

use antiphon_protocol::open_weight::{self, ToolChange, unsupported};
use antiphon_protocol::{ApiError, Block, CustomTool, Position, Request, Role, ToolResult};
use serde_json::{Map, Value, json};

use super::dialect::Dialect;
use super::tokenizer::Tokenizer;
use super::{json, marks, wording};

#[derive(Default)]
pub(super) struct Conversation {
    /// Definitions for a template that renders tools. For any other they open `system`.
    pub tools: Vec<Value>,
    pub system: String,
    /// Neighbours differ in role.
    pub turns: Vec<Turn>,
    /// The tools that the reply may call, and where each is defined.
    pub callable: Vec<(Position, CustomTool)>,
    /// The block that each numbered mark ends.
    pub places: Vec<Position>,
}

pub(super) struct Turn {
    pub role: Role,
    pub thinking: String,
    pub text: String,
    pub calls: Vec<Call>,
}

pub(super) struct Call {
    pub name: String,
    /// The call in the syntax of the model's family.
    pub written: String,
    pub result: String,
}

impl Conversation {
    pub fn of(request: &Request, dialect: &Dialect, tokenizer: &Tokenizer) -> Result<Self, ApiError> {
        open_weight::refuse_hosted_fields(request)?;
        let mut builder = Builder {
            dialect,
            tokenizer,
            conversation: Self::default(),
            declared: HashMap::new(),
            callable: HashMap::new(),
            calls: HashMap::new(),
            has_met_tools: false,
        };
        builder.head(request)?;
        for (message, turn) in open_weight::visible_turns(request) {
            for (block, content) in turn.content.iter().enumerate() {
                builder.block(&turn.role, content, Position::Message { message, block })?;
            }
        }
        let mut conversation = builder.conversation;
        conversation.callable = builder.callable.into_values().collect();
        conversation.callable.sort_by_key(|(position, _)| *position);
        let thoughts = conversation.turns.iter_mut().rev().filter(|turn| !turn.thinking.is_empty());
        thoughts.skip(open_weight::thinking_turns_kept(request)?).for_each(|turn| turn.thinking.clear());
        if let Some(prefill) = conversation.turns.last().filter(|last| last.role == Role::Assistant) {
            open_weight::check_prefill(request, !prefill.calls.is_empty())?;
        }
        Ok(conversation)
    }
}

/// Adds a paragraph.
pub(super) fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}

struct Builder<'a> {
    dialect: &'a Dialect,
    tokenizer: &'a Tokenizer,
    conversation: Conversation,
    declared: HashMap<&'a str, (Position, &'a CustomTool)>,
    callable: HashMap<String, (Position, CustomTool)>,
    /// The turn and index of each call, by id.
    calls: HashMap<&'a str, (usize, usize)>,
    /// Whether the model has been told how to call tools.
    has_met_tools: bool,
}

impl<'a> Builder<'a> {
    /// Marks the end of a block, ahead of any space that a template might trim.
    fn marked(&mut self, mut text: String, at: Position) -> String {
        let end = text.trim_end().len();
        if end > 0 {
            marks::insert_place(&mut text, end, self.conversation.places.len());
            self.conversation.places.push(at);
        }
        text
    }

    fn head(&mut self, request: &'a Request) -> Result<(), ApiError> {
        let mut definitions = Vec::new();
        for (index, tool) in request.tools().iter().enumerate() {
            let at = Position::Tool(index);
            let custom = open_weight::callable(tool, at)?;
            self.declared.insert(&custom.name, (at, custom));
            if tool.is_deferred() {
                continue;
            }
            self.callable.insert(custom.name.clone(), (at, custom.clone()));
            self.has_met_tools = true;
            let mut definition = self.definition(custom);
            if !self.dialect.native_tools {
                definitions.push(self.marked(json::spaced(&definition), at));
                continue;
            }
            if let (Value::String(description), true) =
                (&mut definition["description"], self.dialect.tools_before_system)
            {
                *description = self.marked(std::mem::take(description), at);
            }
            self.conversation.tools.push(json!({"type": "function", "function": definition}));
        }
        if !definitions.is_empty() {
            self.conversation.system = wording::tools(&definitions, self.dialect.family);
        }
        for (index, block) in
            request.system().iter().enumerate().skip(usize::from(request.has_billing_block()))
        {
            let at = Position::System(index);
            let text =
                self.marked(self.tokenizer.hide(block.as_text().ok_or_else(|| unsupported(block, at))?), at);
            append(&mut self.conversation.system, &text);
        }
        if let Some(schema) = request.output_schema() {
            append(&mut self.conversation.system, &self.tokenizer.hide(&wording::output_format(schema)));
        }
        Ok(())
    }

    fn definition(&self, tool: &CustomTool) -> Value {
        let mut description = tool.description.clone().unwrap_or_default();
        if let Some(examples) = tool.input_examples.as_ref().filter(|examples| !examples.is_empty()) {
            append(&mut description, &wording::examples(&json::spaced(examples)));
        }
        let definition =
            json!({"name": tool.name, "description": description, "parameters": tool.input_schema});
        self.tokenizer.hide_json(&definition)
    }

    fn turn(&mut self, role: &Role) -> &mut Turn {
        let turns = &mut self.conversation.turns;
        if turns.last().is_none_or(|last| last.role != *role) {
            turns.push(Turn {
                role: role.clone(),
                thinking: String::new(),
                text: String::new(),
                calls: Vec::new(),
            });
        }
        let last = turns.len() - 1;
        &mut turns[last]
    }

    fn block(&mut self, role: &Role, block: &'a Block, at: Position) -> Result<(), ApiError> {
        match block {
            Block::Thinking(thinking) => {
                let thinking = self.tokenizer.hide(&open_weight::reasoning(thinking, at)?);
                append(&mut self.turn(role).thinking, &thinking);
            }
            // Only Anthropic can read it, and the API too drops thinking that another model wrote.
            Block::RedactedThinking(_) => {}
            Block::ToolUse(call) => {
                let (no_input, hide) = (Map::new(), |text: &str| self.tokenizer.hide(text));
                let written =
                    self.dialect.family.call(&call.name, call.input.as_object().unwrap_or(&no_input), &hide);
                let (name, written) = (hide(&call.name), self.marked(written, at));
                let calls = &mut self.turn(role).calls;
                calls.push(Call { name, written, result: String::new() });
                let index = calls.len() - 1;
                self.calls.insert(&call.id, (self.conversation.turns.len() - 1, index));
            }
            Block::ToolResult(result) => {
                let text = self.result(result, at)?;
                let &(turn, index) = (self.calls.get(result.tool_use_id.as_str()))
                    .ok_or_else(|| ApiError::invalid_at(at, "no `tool_use` block has this `tool_use_id`"))?;
                self.conversation.turns[turn].calls[index].result = self.marked(text, at);
                self.turn(role);
            }
            _ => {
                let text = self.text(block, at, &at)?;
                let text = self.marked(text, at);
                match (role, at) {
                    // Citations split a reply into blocks in mid-sentence.
                    (Role::Assistant, Position::Message { block: 1.., .. }) => {
                        self.turn(role).text.push_str(&text)
                    }
                    _ => append(&mut self.turn(role).text, &text),
                }
            }
        }
        Ok(())
    }

    fn result(&mut self, result: &ToolResult, at: Position) -> Result<String, ApiError> {
        let has_failed = open_weight::has_failed(result, at)?;
        let mut text = String::new();
        for (index, block) in result.content.iter().flatten().enumerate() {
            append(&mut text, &self.text(block, at, &format_args!("{at}.content.{index}"))?);
        }
        Ok(if has_failed { wording::failure(&text) } else { text })
    }

    /// A block that reaches the model as text. `path` is `at`, or a place inside it.
    fn text(
        &mut self,
        block: &Block,
        at: Position,
        path: &dyn std::fmt::Display,
    ) -> Result<String, ApiError> {
        if let Block::Text(text) = block {
            return Ok(self.tokenizer.hide(&text.text));
        }
        let declared = |name: &str| self.declared.get(name).map(|&(_, tool)| tool);
        let (at, tool) = match ToolChange::of(block, declared, at, path)? {
            ToolChange::Load(tool) => (self.declared[tool.name.as_str()].0, tool.clone()),
            ToolChange::Define(tool) => (at, *tool),
            ToolChange::Remove(name) => {
                self.callable.remove(name);
                return Ok(wording::tool_removed(&self.tokenizer.hide(name)));
            }
        };
        let definition = json::spaced(&self.definition(&tool));
        self.callable.insert(tool.name.clone(), (at, tool));
        Ok(match std::mem::replace(&mut self.has_met_tools, true) {
            true => wording::tool_added(&definition),
            false => wording::tools(&[definition], self.dialect.family),
        })
    }
}
