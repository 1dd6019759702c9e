//! A request's turns and tools as chat messages and functions. Text is borrowed wherever it can be.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Display;

use antiphon_protocol::open_weight::{self, ToolChange, refusal, unsupported, wording};
use antiphon_protocol::{ApiError, Block, CustomTool, Position, Request, Role, Source, ToolResult};
use serde::{Serialize, Serializer};

use super::engine::{EngineKind, Offer};

const PARAGRAPH: &str = "\n\n";

pub(super) struct Conversation<'a> {
    pub messages: Vec<Message<'a>>,
    /// The tools that the reply may call. Those loaded on the way come last, in the order of their loading.
    pub tools: Vec<Cow<'a, CustomTool>>,
    /// Whether the reply continues the last message.
    pub is_prefilled: bool,
}

#[derive(Default, Serialize)]
pub(super) struct Message<'a> {
    role: Speaker,
    content: Content<'a>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    /// The same, for the engines that know it by this name.
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<&'a str>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Call<'a> {
    id: &'a str,
    function: Invocation<'a>,
}

#[derive(Serialize)]
struct Invocation<'a> {
    name: &'a str,
    arguments: String,
}

/// Written as a string unless it holds an image, since not every template takes parts.
#[derive(Default)]
struct Content<'a>(Vec<Part<'a>>);

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: Cow<'a, str> },
    ImageUrl { image_url: Link<'a> },
}

#[derive(Serialize)]
struct Link<'a> {
    url: Cow<'a, str>,
}

impl<'a> Conversation<'a> {
    pub fn of(request: &'a Request, offer: &Offer) -> Result<Self, ApiError> {
        open_weight::refuse_hosted_fields(request)?;
        let mut builder = Builder::new(request, offer)?;
        builder.system(request)?;
        for (message, turn) in open_weight::visible_turns(request) {
            for (block, content) in turn.content.iter().enumerate() {
                builder.block(&turn.role, content, Position::Message { message, block })?;
            }
        }
        builder.close_results();
        let Builder { mut messages, tools, .. } = builder;

        let kept = open_weight::thinking_turns_kept(request)?;
        let thinkers = messages.iter_mut().rev().filter(|message| !message.reasoning.is_empty());
        for (newer, message) in thinkers.enumerate() {
            if newer >= kept {
                message.reasoning.clear();
            } else if !matches!(offer.engine, EngineKind::Vllm | EngineKind::Ollama) {
                message.reasoning_content = std::mem::take(&mut message.reasoning);
            }
        }
        let prefill = messages.last().filter(|last| last.role == Speaker::Assistant);
        if let Some(prefill) = prefill {
            open_weight::check_prefill(request, !prefill.tool_calls.is_empty())?;
            if !offer.engine.opens_template() {
                return Err(refusal("messages", "cannot continue a prefill: end with a user message"));
            }
        }
        let is_prefilled = prefill.is_some();
        Ok(Self { messages, tools: tools.into_iter().flatten().collect(), is_prefilled })
    }

    /// Whether the template has tools or calls to write.
    pub fn has_tools(&self) -> bool {
        !self.tools.is_empty() || self.messages.iter().any(|message| !message.tool_calls.is_empty())
    }
}

struct Builder<'a, 'o> {
    offer: &'o Offer,
    messages: Vec<Message<'a>>,
    declared: HashMap<&'a str, &'a CustomTool>,
    /// A withdrawn tool leaves a gap.
    tools: Vec<Option<Cow<'a, CustomTool>>>,
    /// Where in `tools` each name is.
    slots: HashMap<String, usize>,
    /// The place of each call among those of its turn, by id.
    ranks: HashMap<&'a str, usize>,
    /// The results of the current turn, each with the place of its call and with its images.
    results: Vec<(usize, Message<'a>, Content<'a>)>,
}

impl<'a, 'o> Builder<'a, 'o> {
    fn new(request: &'a Request, offer: &'o Offer) -> Result<Self, ApiError> {
        let mut builder = Self {
            offer,
            messages: Vec::with_capacity(request.messages.len() + 1),
            declared: HashMap::new(),
            tools: Vec::new(),
            slots: HashMap::new(),
            ranks: HashMap::new(),
            results: Vec::new(),
        };
        for (index, tool) in request.tools().iter().enumerate() {
            let custom = open_weight::callable(tool, Position::Tool(index))?;
            builder.declared.insert(&custom.name, custom);
            if !tool.is_deferred() {
                builder.load(Cow::Borrowed(custom), &"tools")?;
            }
        }
        Ok(builder)
    }

    fn system(&mut self, request: &'a Request) -> Result<(), ApiError> {
        for (index, block) in request.system().iter().enumerate().skip(request.has_billing_block().into()) {
            let text = block.as_text().ok_or_else(|| unsupported(block, Position::System(index)))?;
            self.message(Speaker::System).content.add_text(text.into(), PARAGRAPH);
        }
        if let Some(schema) = request.output_schema() {
            self.message(Speaker::System).content.add_text(wording::output_format(schema).into(), PARAGRAPH);
        }
        Ok(())
    }

    /// The last message if it is this speaker's, and otherwise a new one: many templates want turns to alternate.
    fn message(&mut self, role: Speaker) -> &mut Message<'a> {
        self.close_results();
        if self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message { role, ..Message::default() });
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    fn block(&mut self, role: &Role, block: &'a Block, at: Position) -> Result<(), ApiError> {
        let speaker = match role {
            Role::Assistant => Speaker::Assistant,
            Role::System if self.messages.last().is_none_or(|last| last.role == Speaker::System) => {
                Speaker::System
            }
            // Templates refuse a later system message, or move it to the top, which loses the cache.
            _ => Speaker::User,
        };
        match block {
            Block::Thinking(thinking) => {
                let reasoning = &mut self.message(speaker).reasoning;
                if !reasoning.is_empty() {
                    reasoning.push_str(PARAGRAPH);
                }
                reasoning.push_str(&open_weight::reasoning(thinking, at)?);
            }
            // Only Anthropic can read it, and the API too drops thinking that another model wrote.
            Block::RedactedThinking(_) => {}
            Block::ToolUse(call) => {
                self.require_tools(&at)?;
                let function = Invocation { name: &call.name, arguments: call.input.to_string() };
                let calls = &mut self.message(speaker).tool_calls;
                calls.push(Call { id: &call.id, function });
                let rank = calls.len();
                self.ranks.insert(&call.id, rank);
            }
            Block::ToolResult(result) => self.result(result, at)?,
            _ => {
                let part = self.part(block, at, &at)?;
                // Citations split a reply into blocks in mid-sentence.
                let continues =
                    speaker == Speaker::Assistant && matches!(at, Position::Message { block: 1.., .. });
                self.message(speaker).content.add(part, if continues { "" } else { PARAGRAPH });
            }
        }
        Ok(())
    }

    /// A `tool` message holds only text, so its images follow the turn's results as the user's.
    fn result(&mut self, result: &'a ToolResult, at: Position) -> Result<(), ApiError> {
        let id = result.tool_use_id.as_str();
        let (mut content, mut images) = (Content::default(), Content::default());
        if open_weight::has_failed(result, at)? {
            content.add_text(wording::failure("").into(), "");
        }
        for (index, block) in result.content.iter().flatten().enumerate() {
            let gap = if index == 0 { "" } else { PARAGRAPH };
            match self.part(block, at, &format_args!("{at}.content.{index}"))? {
                Part::Text { text } => content.add_text(text, gap),
                image => {
                    let label = format!("[Image {} from {id}]", images.0.len() / 2 + 1);
                    content.add_text(format!("{label} follows.").into(), gap);
                    images.0.extend([Part::Text { text: label.into() }, image]);
                }
            }
        }
        let message = Message { role: Speaker::Tool, content, tool_call_id: Some(id), ..Message::default() };
        self.results.push((self.ranks.get(id).copied().unwrap_or(0), message, images));
        Ok(())
    }

    /// Most templates leave ids out, so results must stand in the order of their calls.
    fn close_results(&mut self) {
        self.results.sort_by_key(|(rank, ..)| *rank);
        let mut content = Content::default();
        for (_, message, images) in self.results.drain(..) {
            self.messages.push(message);
            content.0.extend(images.0);
        }
        if !content.0.is_empty() {
            self.messages.push(Message { role: Speaker::User, content, ..Message::default() });
        }
    }

    /// A block that reaches the model as text or as an image. `path` is `at`, or a place inside it.
    fn part(&mut self, block: &'a Block, at: Position, path: &dyn Display) -> Result<Part<'a>, ApiError> {
        let text = match block {
            Block::Text(text) => text.text.as_str().into(),
            Block::Image(_) if !self.offer.abilities.images => return Err(unsupported(block, path)),
            Block::Image(image) => {
                let url = match &image.source {
                    Source::Base64 { media_type, data, .. } => {
                        format!("data:{media_type};base64,{data}").into()
                    }
                    Source::Url { url, .. } if self.offer.engine != EngineKind::Ollama => url.as_str().into(),
                    other => {
                        return Err(refusal(path, format_args!("cannot take an image by `{}`", other.tag())));
                    }
                };
                return Ok(Part::ImageUrl { image_url: Link { url } });
            }
            _ => match ToolChange::of(block, |name| self.declared.get(name).copied(), at, path)? {
                ToolChange::Load(tool) => {
                    self.load(Cow::Borrowed(tool), path).map(|()| wording::tool_added(&tool.name))?
                }
                ToolChange::Define(tool) => {
                    let text = wording::tool_added(&tool.name);
                    self.load(Cow::Owned(*tool), path).map(|()| text)?
                }
                ToolChange::Remove(name) => {
                    if let Some(slot) = self.slots.remove(name) {
                        self.tools[slot] = None;
                    }
                    wording::tool_removed(name)
                }
            }
            .into(),
        };
        Ok(Part::Text { text })
    }

    /// Engines parse and constrain only calls to what `tools` lists, so a definition in the text is not enough.
    fn load(&mut self, tool: Cow<'a, CustomTool>, path: &dyn Display) -> Result<(), ApiError> {
        self.require_tools(path)?;
        let slot = *self.slots.entry(tool.name.clone()).or_insert(self.tools.len());
        match self.tools.get_mut(slot) {
            Some(loaded) => *loaded = Some(tool),
            None => self.tools.push(Some(tool)),
        }
        Ok(())
    }

    fn require_tools(&self, path: &dyn Display) -> Result<(), ApiError> {
        match self.offer.bar_to_tools {
            Some(reason) => Err(refusal(path, format_args!("cannot use tools: {reason}"))),
            None => Ok(()),
        }
    }
}

impl<'a> Content<'a> {
    fn add(&mut self, part: Part<'a>, gap: &str) {
        match (self.0.last_mut(), part) {
            (Some(Part::Text { text }), Part::Text { text: more }) => text.to_mut().extend([gap, &more]),
            (_, part) => self.0.push(part),
        }
    }

    fn add_text(&mut self, text: Cow<'a, str>, gap: &str) {
        self.add(Part::Text { text }, gap);
    }
}

impl Serialize for Content<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [] => serializer.serialize_str(""),
            [Part::Text { text }] => serializer.serialize_str(text),
            parts => parts.serialize(serializer),
        }
    }
}
