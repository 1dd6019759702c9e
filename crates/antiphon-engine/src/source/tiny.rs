//! Tiny models with seeded random weights, one for each way that llama.cpp remembers a sequence.
//!
//! A byte is the token with its own value, and the chat template is ChatML. Greedy sampling never
//! picks a special token, so a reply always runs to its limit.

use std::path::Path;

use crate::Token;
use crate::llama::gguf::{self, Float, Metadata, Tensor, Value};

pub(crate) const END_OF_TURN: Token = 258;
pub(crate) const VOCABULARY: u32 = 260;
/// How far back the sliding-window layers see.
pub(crate) const WINDOW: u32 = 16;
pub(super) const TEMPLATE: &str = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const WIDTH: u32 = 64;
const HEAD: u32 = 32;
const INNER: u32 = 2 * WIDTH;
const STATE: u32 = 16;
const RANK: u32 = 4;
const KERNEL: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Architecture {
    /// Attention over everything.
    Llama,
    /// Mamba: one state, which cannot be wound back.
    Recurrent,
    /// Jamba: a Mamba layer, then an attention layer.
    Hybrid,
    /// Gemma 3: a layer that sees [`WINDOW`] tokens, then one that sees everything.
    SlidingWindow,
}

impl Architecture {
    pub const ALL: [Self; 4] = [Self::Llama, Self::Recurrent, Self::Hybrid, Self::SlidingWindow];

    /// llama.cpp's name for it, and whether each layer attends.
    fn layout(self) -> (&'static str, [bool; 2]) {
        match self {
            Self::Llama => ("llama", [true, true]),
            Self::Recurrent => ("mamba", [false, false]),
            Self::Hybrid => ("jamba", [false, true]),
            Self::SlidingWindow => ("gemma3", [true, true]),
        }
    }
}

/// Writes the same model every time.
pub(crate) fn write(architecture: Architecture, path: &Path) {
    write_with(architecture, path, &[]);
}

/// The same, with more metadata.
pub(crate) fn write_with(architecture: Architecture, path: &Path, more: &[(&str, Value)]) {
    let mut model = Model { random: fastrand::Rng::with_seed(7), tensors: Vec::new(), data: Vec::new() };
    // Gemma multiplies embeddings by the root of the width, which would drown out the context.
    let embedding_gain = if architecture == Architecture::SlidingWindow { 0.5 } else { 4.0 };
    model.matrix("token_embd.weight", VOCABULARY, WIDTH, embedding_gain);
    model.norm("output_norm", WIDTH);
    model.matrix("output.weight", VOCABULARY, WIDTH, 3.0)[256 * WIDTH as usize..].fill(0.0);
    for (layer, attends) in architecture.layout().1.into_iter().enumerate() {
        let block = format!("blk.{layer}");
        model.norm(&format!("{block}.attn_norm"), WIDTH);
        if attends {
            model.attention(&block);
        } else {
            model.state_space(&block);
        }
        if architecture != Architecture::Recurrent {
            model.feed_forward(&block);
        }
        let extra_norms: &[_] = match architecture {
            Architecture::Hybrid if !attends => {
                &[("ssm_dt_norm", RANK), ("ssm_b_norm", STATE), ("ssm_c_norm", STATE)]
            }
            Architecture::SlidingWindow => &[
                ("attn_q_norm", HEAD),
                ("attn_k_norm", HEAD),
                ("post_attention_norm", WIDTH),
                ("post_ffw_norm", WIDTH),
            ],
            _ => &[],
        };
        for (name, size) in extra_norms {
            model.norm(&format!("{block}.{name}"), *size);
        }
    }
    let mut metadata = metadata(architecture);
    more.iter().for_each(|(key, value)| metadata.set(*key, value.clone()));
    gguf::write(path, &metadata, &model.tensors, |index, out| {
        model.data[index].iter().try_for_each(|number| out.write_all(&number.to_le_bytes()))
    })
    .unwrap();
}

/// Every token as GPT-2 spells it: the bytes, three special tokens, and the result of the one merge.
pub(super) fn tokens() -> Vec<String> {
    let mut stand_ins = '\u{100}'..;
    let bytes = (0..=255).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    });
    bytes.chain(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "ÿÿ"].map(String::from)).collect()
}

fn metadata(architecture: Architecture) -> Metadata {
    let (name, attends) = architecture.layout();
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::Text(name.into()));
    let mut set = |key: &str, value| metadata.set(format!("{name}.{key}"), value);
    for (key, size) in [
        ("context_length", 4096),
        ("block_count", 2),
        ("embedding_length", WIDTH),
        ("feed_forward_length", INNER),
        ("attention.head_count", if attends[1] { WIDTH / HEAD } else { 0 }),
        ("ssm.conv_kernel", KERNEL),
        ("ssm.inner_size", INNER),
        ("ssm.state_size", STATE),
        ("ssm.time_step_rank", RANK),
    ] {
        set(key, Value::U32(size));
    }
    set("attention.head_count_kv", Value::I32s(attends.map(i32::from).into()));
    set("attention.layer_norm_rms_epsilon", Value::F32(1e-5));
    if architecture == Architecture::SlidingWindow {
        set("attention.sliding_window", Value::U32(WINDOW));
        set("attention.sliding_window_pattern", Value::U32(2));
    }
    let kinds = (0..VOCABULARY).map(|token| if (256..=END_OF_TURN).contains(&token) { 3 } else { 1 });
    for (key, value) in [
        ("ggml.model", Value::Text("gpt2".into())),
        ("ggml.pre", Value::Text("gpt-2".into())),
        ("ggml.tokens", Value::Texts(tokens())),
        ("ggml.token_type", Value::I32s(kinds.collect())),
        // Valid UTF-8 never holds this pair.
        ("ggml.merges", Value::Texts(vec!["ÿ ÿ".into()])),
        ("ggml.bos_token_id", Value::U32(256)),
        ("ggml.eos_token_id", Value::U32(END_OF_TURN)),
        ("ggml.add_bos_token", Value::Bool(false)),
        ("chat_template", Value::Text(TEMPLATE.into())),
    ] {
        metadata.set(format!("tokenizer.{key}"), value);
    }
    metadata
}

struct Model {
    random: fastrand::Rng,
    tensors: Vec<Tensor>,
    data: Vec<Vec<f32>>,
}

impl Model {
    fn filled(&mut self, name: &str, rows: u32, columns: u32, value: f32) {
        self.tensors.push(Tensor { name: name.into(), float: Float::F32, rows, columns });
        self.data.push(vec![value; (rows * columns) as usize]);
    }

    fn norm(&mut self, name: &str, size: u32) {
        self.filled(&format!("{name}.weight"), 1, size, 1.0);
    }

    /// A random matrix that multiplies the size of its input by about `gain`.
    fn matrix(&mut self, name: &str, rows: u32, columns: u32, gain: f32) -> &mut [f32] {
        self.filled(name, rows, columns, gain * (3.0 / columns as f32).sqrt());
        let data = self.data.last_mut().unwrap();
        data.iter_mut().for_each(|number| *number *= 2.0 * self.random.f32() - 1.0);
        data
    }

    fn attention(&mut self, block: &str) {
        for (name, rows, gain) in
            [("q", WIDTH, 1.0), ("k", HEAD, 1.0), ("v", HEAD, 2.0), ("output", WIDTH, 2.0)]
        {
            self.matrix(&format!("{block}.attn_{name}.weight"), rows, WIDTH, gain);
        }
    }

    fn feed_forward(&mut self, block: &str) {
        self.norm(&format!("{block}.ffn_norm"), WIDTH);
        for (name, rows, columns) in [("gate", INNER, WIDTH), ("up", INNER, WIDTH), ("down", WIDTH, INNER)] {
            self.matrix(&format!("{block}.ffn_{name}.weight"), rows, columns, 1.0);
        }
    }

    fn state_space(&mut self, block: &str) {
        for (name, rows, columns) in [
            ("in", 2 * INNER, WIDTH),
            ("conv1d", INNER, KERNEL),
            ("x", RANK + 2 * STATE, INNER),
            ("dt", INNER, RANK),
            ("out", WIDTH, INNER),
        ] {
            self.matrix(&format!("{block}.ssm_{name}.weight"), rows, columns, 1.0);
        }
        self.filled(&format!("{block}.ssm_conv1d.bias"), 1, INNER, 0.0);
        self.filled(&format!("{block}.ssm_d"), 1, INNER, 1.0);
        // Short steps and a slow decay make the state last for thousands of tokens.
        self.filled(&format!("{block}.ssm_dt.bias"), 1, INNER, -2.0);
        self.filled(&format!("{block}.ssm_a"), INNER, STATE, -0.005);
    }
}
