//! What a converted model holds, and what is refused.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::Machine;
use super::fixture::{Checkpoint, Files};
use crate::llama::Weights;

fn converted(files: &Files) -> Vec<u8> {
    let machine = Machine::new();
    fs::read(machine.fetch(&format!("{}:f32", machine.save(files))).unwrap().path).unwrap()
}

fn metadata<const N: usize>(checkpoint: &Checkpoint, keys: [&str; N]) -> [String; N] {
    let machine = Machine::new();
    let weights = Weights::load(&machine.fetch(&machine.save(&checkpoint.files())).unwrap().path).unwrap();
    keys.map(|key| weights.metadata(key).unwrap_or_default())
}

#[test]
fn precision_and_sharding_do_not_change_the_result() {
    let expected = converted(&Checkpoint::new().files());
    for (dtype, shards) in [(Dtype::F32, 1), (Dtype::F16, 2), (Dtype::BF16, 5)] {
        assert!(converted(&Checkpoint { dtype, shards, ..Checkpoint::new() }.files()) == expected, "{dtype}");
    }
}

#[test]
fn byte_order_marks_and_crlf_do_not_change_the_result() {
    let mut files = Checkpoint { shards: 2, ..Checkpoint::new() }.files();
    files.insert("chat_template.jinja".into(), "one\ntwo".into());
    let expected = converted(&files);
    for (_, bytes) in files.iter_mut().filter(|(name, _)| !name.ends_with(".safetensors")) {
        *bytes = format!("\u{feff}{}", str::from_utf8(bytes).unwrap().replace('\n', "\r\n")).into();
    }
    assert!(converted(&files) == expected);
}

#[test]
fn sampling_defaults_end_tokens_and_the_default_template_are_kept() {
    let mut checkpoint = Checkpoint::new();
    checkpoint.generation =
        json!({"temperature": 0.5, "top_p": 0.75, "top_k": 20, "eos_token_id": [256, 258]});
    checkpoint.tokenizer_config["chat_template"] =
        json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    let sampling = [
        "general.sampling.temp",
        "general.sampling.top_p",
        "general.sampling.top_k",
        "general.sampling.min_p",
    ];
    assert_eq!(metadata(&checkpoint, sampling), ["0.500000", "0.750000", "20", ""]);
    assert_eq!(
        metadata(&checkpoint, ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"]),
        ["258", "256"]
    );
    assert_eq!(metadata(&checkpoint, ["tokenizer.chat_template"]), ["plain"]);
}

#[test]
fn a_tokenizer_is_recognised_by_its_rules() {
    let keys = ["tokenizer.ggml.pre", "tokenizer.ggml.add_bos_token", "tokenizer.ggml.bos_token_id"];
    let bytes = |splits| json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": splits});
    let mut checkpoint = Checkpoint::new();
    assert_eq!(metadata(&checkpoint, keys), ["gpt-2", "false", ""]);

    let digits = json!({"type": "Digits", "individual_digits": true});
    checkpoint.tokenizer["pre_tokenizer"] =
        json!({"type": "Sequence", "pretokenizers": [digits, bytes(true)]});
    assert_eq!(metadata(&checkpoint, keys), ["smollm", "false", ""]);

    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split =
        json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    let start = json!({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<|endoftext|>"}}]});
    checkpoint.tokenizer["pre_tokenizer"]["pretokenizers"] = json!([split, bytes(false)]);
    checkpoint.tokenizer["post_processor"] = json!({"type": "Sequence", "processors": [bytes(true), start]});
    checkpoint.tokenizer["model"]["ignore_merges"] = json!(true);
    assert_eq!(metadata(&checkpoint, keys), ["llama-bpe", "true", "256"]);
}

#[test]
fn a_billion_parameters_default_to_four_bits() {
    use crate::source::default_quant;
    assert_eq!([361_821_120, 1_000_000_000, 1_711_376_384].map(default_quant), ["q8_0", "q4_0", "q4_0"]);
}

#[track_caller]
fn refused(change: impl FnOnce(&mut Checkpoint), because: &str) {
    let (machine, mut checkpoint) = (Machine::new(), Checkpoint::new());
    change(&mut checkpoint);
    machine.refuses(&machine.save(&checkpoint.files()), because);
}

#[test]
fn a_config_that_cannot_be_honoured_is_refused_by_name() {
    for (key, value, because) in [
        ("hidden_act", json!("gelu"), "the activation \"gelu\"; use a GGUF"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 2.0}), "\"dynamic\" rope scaling; use a GGUF"),
        ("rope_parameters", json!({"rope_type": "yarn"}), "\"yarn\" rope scaling; use a GGUF"),
        ("rope_scaling", json!({"rope_type": "llama3"}), "missing field `factor`"),
        ("quantization_config", json!({"bits": 4}), "already quantised; use a GGUF"),
        ("auto_map", json!({"AutoModelForCausalLM": "own.Model"}), "its own code; use a GGUF"),
        ("num_attention_heads", json!(0), "num_attention_heads in config.json is 0"),
        ("num_hidden_layers", json!(4_000_000_000u32), "it must be from 1 to 512"),
        ("num_key_value_heads", json!(3), "share key/value heads evenly"),
        ("vocab_size", json!(200), "the model has only 200 tokens"),
        ("eos_token_id", json!(999), "token 999 is not in the vocabulary"),
        ("eos_token_id", json!([1, 2, 3]), "4 end tokens; use a GGUF"),
        ("intermediate_size", json!(32), "has the shape [96, 64], but config.json calls for [32, 64]"),
        ("tie_word_embeddings", json!(false), "the weights lack lm_head.weight"),
    ] {
        refused(|checkpoint| checkpoint.config[key] = value, because);
    }
}

#[test]
fn a_tokenizer_that_would_cut_text_differently_is_refused() {
    let changes: [(fn(&mut Value), _); 6] = [
        (|json| json["model"]["byte_fallback"] = json!(true), "not byte-level BPE"),
        (|json| json["normalizer"] = json!({"type": "NFC"}), "normalises text"),
        (|json| json["pre_tokenizer"]["add_prefix_space"] = json!(true), "a pre-tokenizer other than"),
        (|json| json["model"]["ignore_merges"] = json!(true), "a pre-tokenizer other than"),
        (|json| json["added_tokens"][0]["rstrip"] = json!(true), "depends on the text around it"),
        (|json| json["added_tokens"][0]["content"] = json!("a"), "holds \"a\" twice"),
    ];
    for (change, because) in changes {
        refused(|checkpoint| change(&mut checkpoint.tokenizer), because);
    }
}

#[test]
fn weights_that_would_be_dropped_or_misread_are_refused() {
    refused(
        |checkpoint| checkpoint.add("model.layers.0.self_attn.q_norm.weight", &[16]),
        "q_norm.weight\"; use a GGUF",
    );
    refused(|checkpoint| checkpoint.dtype = Dtype::I32, "weights stored as I32; use a GGUF");

    let (machine, mut files) = (Machine::new(), Checkpoint { shards: 2, ..Checkpoint::new() }.files());
    let shard = "model-00002-of-00002.safetensors";
    let whole = files.remove(shard).unwrap();
    machine.refuses(&machine.save(&files), "which is not there");
    for (bytes, because) in
        [(&whole[..whole.len() - 1], "its header calls for"), (b"version https://git-lfs", "git lfs pull")]
    {
        files.insert(shard.into(), bytes.into());
        machine.refuses(&machine.save(&files), because);
    }
}
