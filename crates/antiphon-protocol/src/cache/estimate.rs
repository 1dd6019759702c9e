//! Token counts for when there is no tokenizer. Claude's is not public.

use serde_json::Value;

use super::layout::{self, Item, OUTPUT_FORMAT, WEB_TOOLS};
use crate::{Block, Position, Request, Rules, Source, Tool};

/// Bytes of English in a token, unless the model table says otherwise.
const BYTES_PER_TOKEN: f64 = 4.0;
/// What frames a block, and what opens the reply.
const FRAME_TOKENS: u64 = 4;
/// The instructions that the API adds for any use of tools.
const TOOL_PREAMBLE_TOKENS: u64 = 500;
/// The same for an output format.
const FORMAT_PREAMBLE_TOKENS: u64 = 150;
/// A built-in tool, an image or a remote document, whose size the request does not show.
const OPAQUE_TOKENS: u64 = 1500;
/// Most of a PDF's bytes are fonts and pictures.
const PDF_BYTES_PER_TOKEN: u64 = 50;

/// A rough count of a request's tokens, from its size in bytes.
#[derive(Clone, Debug)]
pub struct Estimate {
    /// The tokens up to and including each position, in prompt order.
    ends: Vec<(Position, u64)>,
    total: u64,
}

impl Estimate {
    /// Estimates a request.
    pub fn new(request: &Request, rules: Rules) -> Self {
        let scale = Scale(rules.model().and_then(|model| model.bytes_per_token).unwrap_or(BYTES_PER_TOKEN));
        let mut total = if request.tools().is_empty() { 0 } else { TOOL_PREAMBLE_TOKENS };
        let mut ends = Vec::new();
        for part in layout::parts("", request, rules) {
            total = total.saturating_add(match &part.item {
                Item::Setting(OUTPUT_FORMAT, schema) if !schema.is_null() => {
                    FORMAT_PREAMBLE_TOKENS + scale.json(schema)
                }
                Item::Setting(WEB_TOOLS, Value::Array(tools)) => OPAQUE_TOKENS * tools.len() as u64,
                Item::Setting(..) => 0,
                Item::Tool(_, tool) => scale.tool(tool),
                Item::Block(_, block, _, loaded) => {
                    scale.block(block) + loaded.iter().map(|tool| scale.tool(tool)).sum::<u64>()
                }
            });
            ends.extend(part.item.position().map(|position| (position, total)));
        }
        Self { ends, total: total.saturating_add(FRAME_TOKENS) }
    }

    /// The tokens of the prompt up to and including `position`.
    pub fn up_to(&self, position: Position) -> u64 {
        let before = &self.ends[..self.ends.partition_point(|(end, _)| *end <= position)];
        before.last().map_or(0, |(_, tokens)| *tokens)
    }

    /// The tokens of the whole prompt.
    pub fn total(&self) -> u64 {
        self.total
    }
}

/// Bytes in a token.
struct Scale(f64);

impl Scale {
    fn text(&self, text: &str) -> u64 {
        (text.len() as f64 / self.0.max(1.0)).ceil() as u64
    }

    fn json(&self, value: &Value) -> u64 {
        self.text(&value.to_string())
    }

    fn tool(&self, tool: &Tool) -> u64 {
        tool.as_custom().map_or(OPAQUE_TOKENS, |tool| {
            let description = tool.description.as_deref().unwrap_or_default();
            FRAME_TOKENS + self.text(&tool.name) + self.text(description) + self.json(&tool.input_schema)
        })
    }

    fn block(&self, block: &Block) -> u64 {
        let own = match block {
            Block::Text(block) => self.text(&block.text),
            Block::Thinking(block) => self.text(&block.thinking),
            Block::ToolUse(call) => self.text(&call.id) + self.text(&call.name) + self.json(&call.input),
            Block::Image(_) => OPAQUE_TOKENS,
            Block::Document(document) => match &document.source {
                Source::Text { data, .. } => self.text(data),
                Source::Base64 { data, .. } => OPAQUE_TOKENS.max(data.len() as u64 / PDF_BYTES_PER_TOKEN),
                Source::Content { .. } => 0,
                _ => OPAQUE_TOKENS,
            },
            Block::Unknown(object) => {
                object.get("content").or(object.get("input")).map_or(0, |it| self.json(it))
            }
            _ => 0,
        };
        FRAME_TOKENS + own + block.children().iter().map(|child| self.block(child)).sum::<u64>()
    }
}
