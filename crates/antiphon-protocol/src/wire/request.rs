//! The body of `POST /v1/messages` and of `count_tokens`.

use std::fmt;

use serde_json::Value;

use crate::{Block, CacheControl, Content, Document, Extra, Message, SearchResult, Tool, ToolChoice, Ttl};

record! {
    /// A request for a message, or for its token count. The fields of betas are in `extra`.
    #[derive(Default)]
    pub struct Request {
        /// Who should answer.
        pub model: String,
        /// The most tokens to generate. Required, except by `count_tokens`, which refuses it.
        pub max_tokens: Option<u64>,
        /// The tools that the model may call.
        pub tools: Option<Vec<Tool>>,
        /// The system prompt.
        pub system: Option<Content>,
        /// The conversation so far.
        pub messages: Vec<Turn>,
        /// Whether the model must call a tool.
        pub tool_choice: Option<ToolChoice>,
        /// Whether the model reasons first.
        pub thinking: Option<Thinking>,
        /// Effort and structured output.
        pub output_config: Option<OutputConfig>,
        /// Text that ends the reply.
        pub stop_sequences: Option<Vec<String>>,
        /// Whether the reply comes as events.
        pub stream: Option<bool>,
        /// Sampling temperature, from 0 to 1.
        pub temperature: Option<f64>,
        /// Nucleus sampling, from 0 to 1.
        pub top_p: Option<f64>,
        /// Samples among this many tokens; -1 is no limit.
        pub top_k: Option<i64>,
        /// Who the request is for.
        pub metadata: Option<Metadata>,
        /// Marks the last block that can be marked.
        pub cache_control: Option<CacheControl>,
        /// Asks why the cache missed.
        pub diagnostics: Option<DiagnosticsRequest>,
    }
}

record! {
    /// One of a request's `messages`.
    pub struct Turn {
        /// Who speaks.
        pub role: Role,
        /// What they say.
        pub content: Content,
    }
}

open_enum! {
    /// Who speaks in a turn.
    pub enum Role {
        /// The user, or a tool's result.
        User = "user",
        /// The model.
        Assistant = "assistant",
        /// The application, in mid-conversation.
        System = "system",
    }
}

union! {
    /// A request's `thinking` setting.
    pub enum Thinking {
        /// The model decides how much to think.
        Adaptive {
            /// How much of the reasoning is shown.
            display: Option<ThinkingDisplay>,
        } = "adaptive",
        /// The model thinks within a budget.
        Enabled {
            /// The budget.
            budget_tokens: u64,
            /// How much of the reasoning is shown.
            display: Option<ThinkingDisplay>,
        } = "enabled",
        /// The model does not think.
        Disabled {} = "disabled",
        /// The model only writes short notes between tool calls.
        BetweenTools {} = "between_tools",
    }
}

open_enum! {
    /// How much of the reasoning a reply shows.
    pub enum ThinkingDisplay {
        /// Readable text.
        Summarized = "summarized",
        /// Only the signature.
        Omitted = "omitted",
    }
}

record! {
    /// A request's `output_config`.
    #[derive(Default)]
    pub struct OutputConfig {
        /// How hard the model tries.
        pub effort: Option<Effort>,
        /// The shape of the reply's text.
        pub format: Option<OutputFormat>,
    }
}

open_enum! {
    /// How hard the model tries.
    pub enum Effort {
        /// `low`
        Low = "low",
        /// `medium`
        Medium = "medium",
        /// `high`
        High = "high",
        /// `xhigh`
        XHigh = "xhigh",
        /// `max`
        Max = "max",
    }
}

record! {
    /// Structured output: the reply's text is JSON that matches a schema.
    #[derive(Default)]
    pub struct OutputFormat = "json_schema" {
        /// The JSON Schema.
        pub schema: Value,
    }
}

record! {
    /// A request's `metadata`.
    #[derive(Default)]
    pub struct Metadata {
        /// An opaque id for the end user.
        pub user_id: Option<String>,
    }
}

record! {
    /// A request's `diagnostics`.
    #[derive(Default)]
    pub struct DiagnosticsRequest {
        /// The reply whose request this one is compared with.
        pub previous_message_id: Option<String>,
    }
}

/// A tool or block of a request. Positions sort as the API lays out a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Position {
    /// An index into `tools`.
    Tool(usize),
    /// An index into `system`.
    System(usize),
    /// A block of a turn.
    Message {
        /// An index into `messages`.
        message: usize,
        /// An index into its content.
        block: usize,
    },
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tool(index) => write!(f, "tools.{index}"),
            Self::System(index) => write!(f, "system.{index}"),
            Self::Message { message, block } => write!(f, "messages.{message}.content.{block}"),
        }
    }
}

impl Request {
    /// A request with only the required fields.
    pub fn new(model: impl Into<String>, max_tokens: u64, messages: impl Into<Vec<Turn>>) -> Self {
        Self {
            model: model.into(),
            max_tokens: Some(max_tokens),
            messages: messages.into(),
            ..Self::default()
        }
    }

    /// The tools, or none.
    pub fn tools(&self) -> &[Tool] {
        self.tools.as_deref().unwrap_or_default()
    }

    /// The blocks of the system prompt, or none.
    pub fn system(&self) -> &[Block] {
        self.system.as_ref().map_or(&[], |content| content)
    }

    /// The stop sequences, or none.
    pub fn stop_sequences(&self) -> &[String] {
        self.stop_sequences.as_deref().unwrap_or_default()
    }

    /// Whether the reply comes as events.
    pub fn is_streamed(&self) -> bool {
        self.stream == Some(true)
    }

    /// The effort that is asked for.
    pub fn effort(&self) -> Option<&Effort> {
        self.output_config.as_ref()?.effort.as_ref()
    }

    /// The schema that the reply's text must match.
    pub fn output_schema(&self) -> Option<&Value> {
        Some(&self.output_config.as_ref()?.format.as_ref()?.schema)
    }

    /// `metadata.user_id`.
    pub fn user_id(&self) -> Option<&str> {
        self.metadata.as_ref()?.user_id.as_deref()
    }

    /// Whether the first system block is Claude Code's billing line. It differs between runs and means
    /// nothing to a model, so a local model's prompt and cache keys leave it out.
    pub fn has_billing_block(&self) -> bool {
        let first = self.system().first().and_then(Block::as_text);
        // Anything after the first line would be a real instruction.
        first.is_some_and(|text| {
            text.starts_with("x-anthropic-billing-header:") && !text.trim_end().contains('\n')
        })
    }

    /// The blocks of the system prompt and of every turn, in order.
    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = (Position, &Block)> {
        let system = self.system().iter().enumerate().map(|(index, block)| (Position::System(index), block));
        system.chain(self.messages.iter().enumerate().flat_map(|(message, turn)| {
            turn.content.iter().enumerate().map(move |(block, it)| (Position::Message { message, block }, it))
        }))
    }

    /// Like [`Self::blocks`], with the blocks inside each one following it under its position.
    pub fn nested_blocks(&self) -> impl Iterator<Item = (Position, &Block)> {
        let mut top = self.blocks();
        let mut inner: Vec<(Position, &Block)> = Vec::new();
        std::iter::from_fn(move || {
            let (position, block) = inner.pop().or_else(|| top.next())?;
            inner.extend(block.children().iter().rev().map(|child| (position, child)));
            Some((position, block))
        })
    }

    /// Whether any document or search result asks to be cited.
    pub fn asks_for_citations(&self) -> bool {
        self.nested_blocks().any(|(_, block)| match block {
            Block::Document(Document { citations, .. })
            | Block::SearchResult(SearchResult { citations, .. }) => {
                citations.as_ref().is_some_and(|citations| citations["enabled"] == true)
            }
            _ => false,
        })
    }

    /// The cache markers in order, with the top-level one placed on the last block that can take it.
    pub fn markers(&self) -> Vec<(Position, Ttl)> {
        let tools =
            self.tools().iter().enumerate().map(|(index, tool)| (Position::Tool(index), tool.marker()));
        let blocks = self.blocks().map(|(position, block)| (position, block.marker()));
        let mut markers: Vec<_> = tools.chain(blocks).filter_map(|(at, ttl)| Some((at, ttl?))).collect();
        if let Some(automatic) = &self.cache_control
            && let Some(last) = self.last_markable()
            && markers.last().is_none_or(|(position, _)| *position < last)
        {
            markers.push((last, automatic.lifetime()));
        }
        markers
    }

    fn last_markable(&self) -> Option<Position> {
        let block = self.blocks().rfind(|(_, block)| block.is_markable()).map(|(position, _)| position);
        block.or_else(|| self.tools().iter().rposition(|tool| !tool.is_deferred()).map(Position::Tool))
    }
}

impl Turn {
    /// A turn.
    pub fn new(role: Role, content: impl Into<Content>) -> Self {
        Self { role, content: content.into(), extra: Extra::default() }
    }

    /// A user turn.
    pub fn user(content: impl Into<Content>) -> Self {
        Self::new(Role::User, content)
    }

    /// An assistant turn.
    pub fn assistant(content: impl Into<Content>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// A system message in mid-conversation.
    pub fn system(content: impl Into<Content>) -> Self {
        Self::new(Role::System, content)
    }
}

/// A reply as the next request sends it back: every block, untouched.
impl From<Message> for Turn {
    fn from(message: Message) -> Self {
        Self::assistant(message.content)
    }
}

impl Thinking {
    /// The model decides how much to think.
    pub fn adaptive() -> Self {
        Self::Adaptive { display: None, extra: Extra::default() }
    }

    /// The model thinks within a budget.
    pub fn enabled(budget_tokens: u64) -> Self {
        Self::Enabled { budget_tokens, display: None, extra: Extra::default() }
    }

    /// The model does not think.
    pub fn disabled() -> Self {
        Self::Disabled { extra: Extra::default() }
    }

    /// Whether the model may think before it answers.
    pub fn is_on(&self) -> bool {
        matches!(self, Self::Adaptive { .. } | Self::Enabled { .. })
    }

    /// The budget, if there is one.
    pub fn budget(&self) -> Option<u64> {
        match self {
            Self::Enabled { budget_tokens, .. } => Some(*budget_tokens),
            _ => None,
        }
    }

    /// How much of the reasoning is shown, if that is stated.
    pub fn display(&self) -> Option<&ThinkingDisplay> {
        match self {
            Self::Adaptive { display, .. } | Self::Enabled { display, .. } => display.as_ref(),
            _ => None,
        }
    }
}

impl OutputFormat {
    /// Output that matches `schema`.
    pub fn new(schema: Value) -> Self {
        Self { schema, ..Self::default() }
    }
}
