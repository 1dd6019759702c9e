//! A small Llama model in Hugging Face's layout, as files that a test can change before they are used.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::source::tiny;

pub(super) type Files = BTreeMap<String, Vec<u8>>;

pub(super) const WIDTH: usize = 64;
pub(super) const HEAD: usize = 16;
/// Above what the tokenizer uses, as in models whose embedding is padded.
pub(super) const VOCABULARY: usize = 264;

pub(super) struct Checkpoint {
    pub config: Value,
    pub generation: Value,
    pub tokenizer: Value,
    pub tokenizer_config: Value,
    /// Shapes, and numbers that every float format holds exactly.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub dtype: Dtype,
    pub shards: usize,
}

impl Checkpoint {
    pub fn new() -> Self {
        let vocab: BTreeMap<_, _> = tiny::tokens().into_iter().zip(0..).collect();
        let added = |id, content, special| json!({"id": id, "content": content, "special": special});
        let mut checkpoint = Self {
            config: json!({
                "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": WIDTH,
                "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
                "rms_norm_eps": 1e-5, "rope_theta": 500.0, "tie_word_embeddings": true, "eos_token_id": 256,
            }),
            generation: json!({}),
            tokenizer: json!({
                "model": {"type": "BPE", "vocab": vocab, "merges": [["ÿ", "ÿ"]]},
                "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
                "added_tokens": [added(256, "<|endoftext|>", true), added(257, "<|im_start|>", false), added(258, "<|im_end|>", true)],
            }),
            tokenizer_config: json!({"eos_token": {"content": "<|im_end|>"}, "chat_template": tiny::TEMPLATE}),
            tensors: BTreeMap::new(),
            dtype: Dtype::BF16,
            shards: 1,
        };
        checkpoint.add("model.embed_tokens.weight", &[VOCABULARY, WIDTH]);
        checkpoint.add("model.norm.weight", &[WIDTH]);
        for layer in 0..2 {
            for (name, shape) in [
                ("input_layernorm", &[WIDTH][..]),
                ("self_attn.q_proj", &[WIDTH, WIDTH]),
                ("self_attn.k_proj", &[2 * HEAD, WIDTH]),
                ("self_attn.v_proj", &[2 * HEAD, WIDTH]),
                ("self_attn.o_proj", &[WIDTH, WIDTH]),
                ("post_attention_layernorm", &[WIDTH]),
                ("mlp.gate_proj", &[96, WIDTH]),
                ("mlp.up_proj", &[96, WIDTH]),
                ("mlp.down_proj", &[WIDTH, 96]),
            ] {
                checkpoint.add(&format!("model.layers.{layer}.{name}.weight"), shape);
            }
        }
        checkpoint
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) {
        let mut random = fastrand::Rng::with_seed(self.tensors.len() as u64);
        let step = if shape.len() == 1 { 64.0 } else { 512.0 };
        let numbers = (0..shape.iter().product()).map(|_| f32::from(random.i8(..)) / step).collect();
        self.tensors.insert(name.into(), (shape.into(), numbers));
    }

    pub fn files(&self) -> Files {
        let mut files = Files::new();
        let mut put =
            |name: &str, json: &Value| files.insert(name.into(), format!("{json:#}\n").into_bytes());
        put("config.json", &self.config);
        put("generation_config.json", &self.generation);
        put("tokenizer.json", &self.tokenizer);
        put("tokenizer_config.json", &self.tokenizer_config);
        let shard_of = |index: usize| match self.shards {
            1 => "model.safetensors".to_owned(),
            all => format!("model-{:05}-of-{all:05}.safetensors", index % all + 1),
        };
        if self.shards > 1 {
            let map: BTreeMap<_, _> = self.tensors.keys().zip((0..).map(shard_of)).collect();
            put("model.safetensors.index.json", &json!({"weight_map": map}));
        }
        for shard in 0..self.shards {
            let own = self.tensors.iter().skip(shard).step_by(self.shards);
            let own: Vec<_> =
                own.map(|(name, (shape, numbers))| (name, shape, self.encode(numbers))).collect();
            let views = own.iter().map(|(name, shape, bytes)| {
                (name, TensorView::new(self.dtype, shape.to_vec(), bytes).unwrap())
            });
            files.insert(shard_of(shard), safetensors::serialize(views, None).unwrap());
        }
        files
    }

    fn encode(&self, numbers: &[f32]) -> Vec<u8> {
        let encode = |&number| match self.dtype {
            Dtype::F16 => f16::from_f32(number).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(number).to_le_bytes().to_vec(),
            _ => f32::to_le_bytes(number).to_vec(),
        };
        numbers.iter().flat_map(encode).collect()
    }
}

pub(super) fn save(files: &Files, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for (name, bytes) in files {
        fs::write(folder.join(name), bytes).unwrap();
    }
}

/// Files that pass for GGUF files until they are loaded.
pub(super) fn ggufs(names: &[&str]) -> Files {
    names.iter().map(|name| (name.to_string(), format!("GGUF {name}").into_bytes())).collect()
}
