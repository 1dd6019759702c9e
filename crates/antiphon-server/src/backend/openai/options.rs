//! The body of a chat completion: a conversation, and the request's settings in the engine's terms.

use std::borrow::Cow;

use antiphon_protocol::open_weight::{self, refusal, wording};
use antiphon_protocol::{ApiError, CustomTool, Request, Thinking, ToolChoice};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::conversation::{Conversation, Message};
use super::engine::{EngineKind, Offer};

/// The most stop sequences that vLLM takes by default. SGLang takes 32.
const MAX_ENGINE_STOPS: usize = 4;

/// The fields that may have to change between attempts. They go last, so the rest is written only once.
#[derive(Clone, Serialize)]
pub(super) struct Dials {
    model: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_salt: Option<String>,
    /// How much to think, for a model that has such a setting.
    #[serde(flatten)]
    pub hints: Map<String, Value>,
}

/// The fields that stay as they are.
#[derive(Serialize)]
pub(super) struct Options<'a> {
    messages: &'a [Message<'a>],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Definition<'a>>,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Definition<'a> {
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    name: &'a str,
    description: Cow<'a, str>,
    parameters: &'a Value,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    strict: bool,
}

/// Whether the reply may hold thinking.
pub(super) fn thinks(request: &Request, conversation: &Conversation) -> bool {
    request.thinking.as_ref().is_some_and(Thinking::is_on) && !conversation.is_prefilled
}

impl Dials {
    pub fn new(request: &Request, thinks: bool, offer: &Offer) -> Self {
        let budget = request.thinking.as_ref().and_then(Thinking::budget).filter(|_| thinks);
        let budget_key = match offer.engine {
            EngineKind::Vllm => Some("thinking_token_budget"),
            EngineKind::LlamaServer => Some("thinking_budget_tokens"),
            _ => None,
        };
        let effort = if thinks {
            let from_budget = budget.filter(|_| budget_key.is_none()).map(open_weight::effort_within);
            from_budget.or(open_weight::template_effort(request))
        } else {
            (offer.engine == EngineKind::Ollama).then_some("none")
        };
        let mut hints = Map::new();
        hints.extend(budget_key.zip(budget).map(|(key, tokens)| (key.into(), tokens.into())));
        hints.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        // Not every engine takes a limit of 0, or one beyond the window.
        let max_tokens = request.max_tokens.map(|limit| limit.max(1));
        let is_idle =
            |limit: &u64| offer.engine.is_like_vllm() && offer.own_window.is_some_and(|it| *limit >= it);
        Self {
            model: offer.id.clone(),
            max_tokens: max_tokens.filter(|it| !is_idle(it)),
            cache_salt: None,
            hints,
        }
    }

    /// Completes `head`, which is what [`Options::write`] gave.
    pub fn complete(&self, mut head: Vec<u8>) -> Result<Vec<u8>, ApiError> {
        let seam = head.len();
        write(&mut head, self)?;
        head[seam] = b',';
        Ok(head)
    }
}

impl<'a> Options<'a> {
    pub fn new(
        request: &Request,
        conversation: &'a Conversation,
        engine: EngineKind,
    ) -> Result<Self, ApiError> {
        let mut options = Self { messages: &conversation.messages, tools: Vec::new(), settings: Map::new() };
        options.offer_tools(request, &conversation.tools, engine)?;
        options.hold_to_format(request, engine)?;
        options.sample(request, engine)?;
        let thinks = thinks(request, conversation);
        if engine.opens_template() {
            // Templates know the switch by one name or the other.
            options.set("chat_template_kwargs", json!({"enable_thinking": thinks, "thinking": thinks}));
        }
        if conversation.is_prefilled {
            options.set("continue_final_message", true);
            // SGLang needs no telling, and refuses to count a prefill if it is told.
            if engine != EngineKind::Sglang {
                options.set("add_generation_prompt", false);
            }
        }
        // A count has no reply to steer.
        if request.max_tokens.is_some() {
            options.deliver(request, thinks, conversation.is_prefilled, engine);
        }
        Ok(options)
    }

    /// Whether the upstream is asked for a stream.
    pub fn is_streamed(&self) -> bool {
        self.settings.contains_key("stream")
    }

    /// The JSON, less its closing brace.
    pub fn write(&self, capacity: usize) -> Result<Vec<u8>, ApiError> {
        let mut head = Vec::with_capacity(capacity);
        write(&mut head, self)?;
        head.pop();
        Ok(head)
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.settings.insert(key.into(), value.into());
    }

    fn offer_tools(
        &mut self,
        request: &Request,
        tools: &'a [Cow<CustomTool>],
        engine: EngineKind,
    ) -> Result<(), ApiError> {
        self.tools = tools.iter().map(|tool| Definition { function: Function::of(tool) }).collect();
        let choice = request.tool_choice.clone().unwrap_or_else(ToolChoice::auto);
        let fits = |tool: &Definition| match &choice {
            ToolChoice::Tool { name, .. } => tool.function.name == name,
            _ => true,
        };
        if choice.is_forced() && !self.tools.iter().any(fits) {
            return Err(open_weight::nothing_to_force());
        }
        match (&choice, engine) {
            _ if self.tools.is_empty() => return Ok(()),
            // Ollama reads neither `tool_choice` nor `strict`.
            (ToolChoice::None { .. }, EngineKind::Ollama) => self.tools.clear(),
            (_, EngineKind::Ollama) if choice.is_forced() => {
                return Err(refusal("tool_choice", "runs on Ollama, which cannot force a call"));
            }
            (_, EngineKind::Ollama) if self.tools.iter().any(|tool| tool.function.strict) => {
                return Err(refusal(
                    "tools",
                    "runs on Ollama, which cannot hold a `strict` tool to its schema",
                ));
            }
            (ToolChoice::None { .. }, _) => self.set("tool_choice", "none"),
            // llama-server takes a choice by name for `auto`.
            (ToolChoice::Any { .. }, _) | (ToolChoice::Tool { .. }, EngineKind::LlamaServer) => {
                self.tools.retain(fits);
                self.set("tool_choice", "required");
            }
            (ToolChoice::Tool { name, .. }, _) => {
                self.set("tool_choice", json!({"type": "function", "function": {"name": name}}));
            }
            _ => {}
        }
        if !choice.allows_parallel() {
            self.set("parallel_tool_calls", false);
        }
        Ok(())
    }

    fn hold_to_format(&mut self, request: &Request, engine: EngineKind) -> Result<(), ApiError> {
        let Some(schema) = request.output_schema() else { return Ok(()) };
        let may_call = match &request.tool_choice {
            // The reply has no text to hold.
            Some(choice) if choice.is_forced() => return Ok(()),
            Some(ToolChoice::None { .. }) => false,
            _ => !self.tools.is_empty(),
        };
        if may_call && engine != EngineKind::Other {
            let reason = "holds the whole reply to a format, which would rule out every call to `tools`";
            return Err(refusal("output_config.format", reason));
        }
        let format = json!({"name": "output", "schema": schema, "strict": true});
        self.set("response_format", json!({"type": "json_schema", "json_schema": format}));
        Ok(())
    }

    fn sample(&mut self, request: &Request, engine: EngineKind) -> Result<(), ApiError> {
        let top_k = request.top_k.filter(|&tokens| tokens > 0);
        if top_k.is_some() && engine == EngineKind::Ollama {
            return Err(refusal("top_k", "runs on Ollama, which takes `top_k` only in a Modelfile"));
        }
        // vLLM and SGLang refuse a `top_p` of 0.
        let top_p = request.top_p.map(|share| share.max(1e-6));
        let given =
            [("temperature", json!(request.temperature)), ("top_p", json!(top_p)), ("top_k", json!(top_k))];
        given.into_iter().filter(|(_, value)| !value.is_null()).for_each(|(key, value)| self.set(key, value));
        Ok(())
    }

    /// An engine would match stop sequences in thinking and in calls too, and most do not say which one it
    /// was. There the reply is streamed and watched here, and hanging up is what stops it.
    fn deliver(&mut self, request: &Request, thinks: bool, is_prefilled: bool, engine: EngineKind) {
        let stops = request.stop_sequences();
        let is_all_text = !thinks && self.tools.is_empty();
        let engine_stops = engine.is_like_vllm() && is_all_text && stops.len() <= MAX_ENGINE_STOPS;
        let is_watched = !stops.is_empty() && !engine_stops;
        if !stops.is_empty() && engine_stops {
            self.set("stop", stops);
        }
        // llama-server repeats a prefill in a whole reply, but not in a stream.
        let would_echo = engine == EngineKind::LlamaServer && is_prefilled;
        if !request.is_streamed() && !is_watched && !would_echo {
            return;
        }
        self.set("stream", true);
        // `message_start` wants the size of the prompt, and a reply that is cut short its own size.
        let mut usage = json!({"include_usage": true});
        if engine.is_like_vllm() {
            usage["continuous_usage_stats"] = true.into();
        } else if engine == EngineKind::LlamaServer {
            self.set("return_progress", true);
            self.set("timings_per_token", is_watched);
        }
        self.set("stream_options", usage);
    }
}

impl<'a> Function<'a> {
    fn of(tool: &'a CustomTool) -> Self {
        let mut description = Cow::from(tool.description.as_deref().unwrap_or_default());
        if let Some(examples) = tool.input_examples.as_ref().filter(|examples| !examples.is_empty()) {
            let examples = wording::examples(&json!(examples).to_string());
            description = format!("{description}\n\n{examples}").trim_start().to_owned().into();
        }
        Self {
            name: &tool.name,
            description,
            parameters: &tool.input_schema,
            strict: tool.strict == Some(true),
        }
    }
}

fn write(bytes: &mut Vec<u8>, value: &impl Serialize) -> Result<(), ApiError> {
    serde_json::to_writer(bytes, value).map_err(|why| ApiError::internal(why.to_string()))
}
