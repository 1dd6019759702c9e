//! `config.json` and `generation_config.json`, and the GGUF keys that they become.

use std::f64::consts::TAU;
use std::path::Path;

use serde::Deserialize;

use super::{CONFIG, read_json, unsupported};
use crate::error::{Doing, Error};
use crate::llama::gguf::{Metadata, Value};

/// llama.cpp's own limit.
const MAX_LAYERS: u32 = 512;
/// For every width and the vocabulary: eight times the largest in use.
const MAX_SIZE: u32 = 1 << 21;

/// Defaults are those of `LlamaConfig` in transformers.
#[derive(Deserialize)]
pub(super) struct Config {
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: Option<u32>,
    rms_norm_eps: Option<f32>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Where transformers 5 keeps the two fields above.
    rope_parameters: Option<Rope>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    pub bos_token_id: Option<u32>,
    pub eos_token_id: Option<Ids>,
    #[serde(skip)]
    scaling: Scaling,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    #[serde(flatten)]
    settings: serde_json::Value,
}

/// How positions are stretched beyond the length that the model was first trained on.
#[derive(Default)]
enum Scaling {
    #[default]
    None,
    Linear(Linear),
    Llama3(Llama3),
}

#[derive(Deserialize)]
struct Linear {
    factor: f32,
}

#[derive(Deserialize)]
struct Llama3 {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl Ids {
    pub fn as_slice(&self) -> &[u32] {
        match self {
            Self::One(id) => std::slice::from_ref(id),
            Self::Many(ids) => ids,
        }
    }
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let json: serde_json::Value = read_json(folder, CONFIG)?;
        refuse_other_architectures(&json)?;
        let mut config = Self::deserialize(json).doing(|| format!("cannot read {CONFIG}"))?;
        config.check_sizes()?;
        if let Some(rope) = config.rope_scaling.take().or(config.rope_parameters.take()) {
            config.rope_theta = rope.rope_theta.or(config.rope_theta);
            config.scaling = match rope.rope_type.or(rope.r#type).as_deref() {
                None | Some("default") => Ok(Scaling::None),
                Some("linear") => Linear::deserialize(rope.settings).map(Scaling::Linear),
                Some("llama3") => Llama3::deserialize(rope.settings).map(Scaling::Llama3),
                Some(other) => return Err(unsupported(format_args!("{other:?} rope scaling"))),
            }
            .doing(|| format!("cannot read the rope scaling in {CONFIG}"))?;
        }
        Ok(config)
    }

    /// llama.cpp ends the process on sizes that make no sense.
    fn check_sizes(&self) -> Result<(), Error> {
        let within = |name: &str, size: u32, most: u32| match size {
            1.. if size <= most => Ok(()),
            _ => Err(Error::new(format!("{name} in {CONFIG} is {size}; it must be from 1 to {most}"))),
        };
        within("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS)?;
        within("vocab_size", self.vocab_size, MAX_SIZE)?;
        within("hidden_size", self.hidden_size, MAX_SIZE)?;
        within("intermediate_size", self.intermediate_size, MAX_SIZE)?;
        within("num_attention_heads", self.num_attention_heads, self.hidden_size)?;
        within("num_key_value_heads", self.key_value_heads(), self.num_attention_heads)?;
        within("head_dim", self.head_size(), MAX_SIZE / self.num_attention_heads)?;
        if self.head_size().is_multiple_of(2)
            && self.num_attention_heads.is_multiple_of(self.key_value_heads())
        {
            return Ok(());
        }
        Err(Error::new(format!("in {CONFIG}, heads must have an even size and share key/value heads evenly")))
    }

    pub fn key_value_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> u32 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn rope_base(&self) -> f32 {
        self.rope_theta.unwrap_or(10_000.0)
    }

    /// What Llama 3 divides each rotary frequency by: slow ones by the whole factor, fast ones not at all.
    pub fn rope_divisors(&self) -> Option<Vec<f32>> {
        let Scaling::Llama3(rope) = &self.scaling else { return None };
        let divisor = |dimension: u32| {
            let wavelength =
                TAU * f64::from(self.rope_base()).powf(f64::from(dimension) / f64::from(self.head_size()));
            let turns = rope.original_max_position_embeddings / wavelength;
            let kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor))
                .clamp(0.0, 1.0);
            (1.0 / ((1.0 - kept) / rope.factor + kept)) as f32
        };
        Some((0..self.head_size()).step_by(2).map(divisor).collect())
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        metadata.set("general.architecture", Value::Text("llama".into()));
        for (key, size) in [
            ("vocab_size", self.vocab_size),
            ("context_length", self.max_position_embeddings.unwrap_or(2048)),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("block_count", self.num_hidden_layers),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.key_value_heads()),
            ("attention.key_length", self.head_size()),
            ("attention.value_length", self.head_size()),
            ("rope.dimension_count", self.head_size()),
        ] {
            metadata.set(format!("llama.{key}"), Value::U32(size));
        }
        metadata.set("llama.attention.layer_norm_rms_epsilon", Value::F32(self.rms_norm_eps.unwrap_or(1e-6)));
        metadata.set("llama.rope.freq_base", Value::F32(self.rope_base()));
        if let Scaling::Linear(Linear { factor }) = self.scaling {
            metadata.set("llama.rope.scaling.type", Value::Text("linear".into()));
            metadata.set("llama.rope.scaling.factor", Value::F32(factor));
        }
    }
}

fn refuse_other_architectures(config: &serde_json::Value) -> Result<(), Error> {
    let architecture = config["architectures"][0].as_str().or(config["model_type"].as_str());
    if !matches!(architecture, Some("LlamaForCausalLM" | "llama")) {
        return Err(unsupported(format_args!("the architecture {:?}", architecture.unwrap_or("unnamed"))));
    }
    if config["hidden_act"].as_str().is_some_and(|activation| activation != "silu") {
        return Err(unsupported(format_args!("the activation {}", config["hidden_act"])));
    }
    if !config["quantization_config"].is_null() {
        return Err(unsupported("weights that are already quantised"));
    }
    if !config["auto_map"]["AutoModelForCausalLM"].is_null() {
        return Err(unsupported("a model that brings its own code"));
    }
    Ok(())
}

/// How the model's makers say to sample from it.
#[derive(Deserialize)]
pub(super) struct Generation {
    pub eos_token_id: Option<Ids>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

impl Generation {
    pub fn describe(&self, metadata: &mut Metadata) {
        for (key, value) in [
            ("temp", self.temperature.map(Value::F32)),
            ("top_p", self.top_p.map(Value::F32)),
            ("top_k", self.top_k.map(Value::I32)),
            ("min_p", self.min_p.map(Value::F32)),
            ("penalty_repeat", self.repetition_penalty.map(Value::F32)),
        ] {
            if let Some(value) = value {
                metadata.set(format!("general.sampling.{key}"), value);
            }
        }
    }
}
