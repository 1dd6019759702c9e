//! Which engine an upstream is, and what it says of its models.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use antiphon_protocol::open_weight::refusal;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use super::OpenAiSettings;
use super::errors::{self, Sizes};
use super::upstream::{self, Upstream};
use crate::{Abilities, Refusal};

/// How long a question about the upstream may take.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a router may take to load a model.
const LOAD_PATIENCE: Duration = Duration::from_secs(600);

/// The program behind an OpenAI-compatible URL. Each has its own additions to that API, and its own gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EngineKind {
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// llama.cpp's server.
    LlamaServer,
    /// Ollama.
    Ollama,
    /// Any other. It is sent none of the additions.
    Other,
}

impl EngineKind {
    /// Where a whole conversation is counted, relative to the base URL.
    pub(super) fn counter(self) -> Option<&'static str> {
        match self {
            Self::Vllm => Some("../tokenize"),
            Self::Sglang => Some("tokenize"),
            Self::LlamaServer => Some("chat/completions/input_tokens"),
            Self::Ollama | Self::Other => None,
        }
    }

    /// Whether a request can steer the chat template, to continue a turn or to switch thinking.
    pub(super) fn opens_template(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang | Self::LlamaServer)
    }

    /// Whether it has the additions that vLLM and SGLang share: a salt for the prefix cache, usage in every
    /// chunk, and the name of the stop sequence that matched.
    pub(super) fn is_like_vllm(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }
}

/// One model of an upstream. What the engine does not deny, it is taken to have.
pub(super) struct Offer {
    pub id: String,
    pub engine: EngineKind,
    pub window: Option<u64>,
    /// The window at which the engine itself ends a reply, whatever the settings say.
    pub own_window: Option<u64>,
    /// The length to which the engine cuts a longer prompt, where it would then answer.
    pub cuts_at: Option<u64>,
    pub abilities: Abilities,
    /// Why it cannot use tools, where the engine would take them all the same and answer in text.
    pub bar_to_tools: Option<&'static str>,
    pub routed: Option<Arc<Routed>>,
}

/// A model behind llama-server's router. Asking for its properties loads it, which may unload another, so
/// that waits for the first request with tools.
pub(super) struct Routed {
    /// Where its properties are.
    path: String,
    bar_to_tools: OnceLock<Option<&'static str>>,
}

impl Routed {
    fn new(id: &str) -> Self {
        let path = format!("../props?model={}", utf8_percent_encode(id, NON_ALPHANUMERIC));
        Self { path, bar_to_tools: OnceLock::new() }
    }

    pub async fn require_tools(&self, upstream: &Upstream) -> Result<(), Refusal> {
        if self.bar_to_tools.get().is_none() {
            let properties: Value = match upstream.send(&self.path, None, LOAD_PATIENCE).await? {
                Ok(response) => upstream::read_json(response).await?,
                Err(fault) if fault.lacks_path() => Value::Null,
                Err(fault) => return Err(fault.into_refusal(Sizes::default())),
            };
            self.bar_to_tools.get_or_init(|| bar_to_tools(&properties));
        }
        match self.bar_to_tools.get().copied().flatten() {
            Some(reason) => Err(refusal("tools", format_args!("cannot use tools: {reason}")).into()),
            None => Ok(()),
        }
    }
}

#[derive(Deserialize)]
struct Listing {
    data: Option<Vec<Value>>,
}

/// The entries of `GET /models`.
pub(super) async fn list(upstream: &Upstream) -> Result<Vec<Value>, Refusal> {
    let models = get::<Listing>(upstream, "models").await?.data.unwrap_or_default();
    if models.is_empty() { Err(errors::down("lists no models").into()) } else { Ok(models) }
}

pub(super) async fn discover(upstream: &Upstream, settings: &OpenAiSettings) -> Result<Vec<Offer>, Refusal> {
    let models = list(upstream).await?;
    let named = models.iter().find_map(|model| match model["owned_by"].as_str()? {
        "vllm" => Some(EngineKind::Vllm),
        "sglang" => Some(EngineKind::Sglang),
        "llamacpp" => Some(EngineKind::LlamaServer),
        // The namespace of Ollama's own models.
        "library" => Some(EngineKind::Ollama),
        _ => None,
    });
    let engine = settings.engine.or(named).unwrap_or(EngineKind::Other);
    if engine == EngineKind::Ollama && settings.context.is_none() {
        tracing::warn!("Ollama cuts a long prompt without a word: set `context` for it to have that refused");
    }
    let properties: Value = match (engine, models.len()) {
        // With several models it is a router, whose properties are not theirs.
        (EngineKind::LlamaServer, 1) => get(upstream, "../props").await.unwrap_or_default(),
        (EngineKind::Sglang, _) => get(upstream, "../model_info").await.unwrap_or_default(),
        _ => Value::Null,
    };
    let launch: Value = match engine {
        EngineKind::Sglang => get(upstream, "../server_info").await.unwrap_or_default(),
        _ => Value::Null,
    };
    let is_router = engine == EngineKind::LlamaServer && (models.len() > 1 || properties["role"] == "router");
    let offer = |model: &Value| {
        let id = model["id"].as_str()?;
        let windows = [&model["max_model_len"], &model["meta"]["n_ctx"], &model["context_length"]];
        let served = windows.into_iter().chain([&properties["default_generation_settings"]["n_ctx"]]);
        let own_window = served.filter_map(Value::as_u64).find(|&tokens| tokens > 0);
        Some(Offer {
            id: id.to_owned(),
            engine,
            window: settings.context.or(own_window),
            own_window,
            cuts_at: launch["max_req_input_len"].as_u64().filter(|_| launch["allow_auto_truncate"] == true),
            abilities: Abilities { thinking: true, images: properties["modalities"]["vision"] != false },
            bar_to_tools: bar_to_tools(&properties),
            routed: is_router.then(|| Arc::new(Routed::new(id))),
        })
    };
    let offers: Option<_> = models.iter().map(offer).collect();
    Ok(offers.ok_or_else(|| errors::malformed(&"a model has no `id`"))?)
}

fn bar_to_tools(properties: &Value) -> Option<&'static str> {
    let template = &properties["chat_template_caps"];
    // llama-server learns how to parse a call from how the template writes one.
    if template["supports_tools"] == false || template["supports_tool_calls"] == false {
        return Some("its upstream's chat template has no place for them");
    }
    let lacks_parser = properties.get("tool_call_parser").is_some_and(Value::is_null);
    lacks_parser.then_some("its upstream was started without `--tool-call-parser`")
}

async fn get<T: DeserializeOwned>(upstream: &Upstream, path: &str) -> Result<T, Refusal> {
    let asking = async {
        match upstream.send(path, None, PATIENCE).await? {
            Ok(response) => Ok(upstream::read_json(response).await?),
            Err(fault) => {
                Err(errors::down(format_args!("answered `GET {path}` with {}", fault.status)).into())
            }
        }
    };
    timeout(PATIENCE, asking).await.map_err(|_| errors::silent(PATIENCE))?
}
