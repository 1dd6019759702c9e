//! The vocabulary, special tokens and chat template, as GGUF keys.
//!
//! llama.cpp does not read a tokenizer's rules: it has named ones built in. So a tokenizer is taken
//! only if its rules are exactly one of those.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::config::{Config, Generation};
use super::{TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, read_json, read_text, unsupported};
use crate::error::{Doing, Error};
use crate::llama::gguf::{Metadata, Value};

const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The keys under which llama.cpp looks for tokens that end a reply.
const END_KEYS: [&str; 3] = ["eos", "eot", "eom"];

/// llama.cpp's `llama_token_type`.
#[derive(Clone, Copy)]
enum Kind {
    Normal = 1,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
}

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<Added>,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Added {
    id: u32,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

pub(super) fn describe(
    folder: &Path,
    config: &Config,
    generation: &Generation,
    metadata: &mut Metadata,
) -> Result<(), Error> {
    let (json, settings): (Json, Json) =
        (read_json(folder, TOKENIZER)?, read_json(folder, TOKENIZER_CONFIG)?);
    metadata.set("tokenizer.ggml.model", Value::Text("gpt2".into()));
    metadata.set("tokenizer.ggml.pre", Value::Text(rules(&json)?.into()));
    let added_start = added_start(&json["post_processor"]).map(str::to_owned);
    let Tokenizer { model, added_tokens } =
        Tokenizer::deserialize(json).doing(|| format!("cannot read {TOKENIZER}"))?;
    let (tokens, kinds) = vocabulary(model.vocab, added_tokens, config.vocab_size)?;

    let id_of = |text: &str| tokens.iter().position(|token| token == text).map(|id| id as u32);
    let named = |name: &str| id_of(settings[name].as_str().or(settings[name]["content"].as_str())?);
    metadata.set("tokenizer.ggml.add_bos_token", Value::Bool(added_start.is_some()));
    let start = added_start.and_then(|text| id_of(&text)).or(named("bos_token")).or(config.bos_token_id);
    let mut ends = Vec::from_iter(named("eos_token"));
    for id in generation
        .eos_token_id
        .as_ref()
        .or(config.eos_token_id.as_ref())
        .map_or(&[][..], |ids| ids.as_slice())
    {
        if !ends.contains(id) {
            ends.push(*id);
        }
    }
    if !(1..=END_KEYS.len()).contains(&ends.len()) {
        return Err(unsupported(format_args!("a model with {} end tokens", ends.len())));
    }
    for (key, id) in END_KEYS.into_iter().zip(ends).chain(start.map(|id| ("bos", id))) {
        if id >= config.vocab_size {
            return Err(Error::new(format!("the {key} token {id} is not in the vocabulary")));
        }
        metadata.set(format!("tokenizer.ggml.{key}_token_id"), Value::U32(id));
    }

    let merges = model.merges.into_iter().map(|merge| match merge {
        Merge::Joined(both) => both,
        Merge::Pair(left, right) => format!("{left} {right}"),
    });
    metadata.set("tokenizer.ggml.tokens", Value::Texts(tokens));
    metadata
        .set("tokenizer.ggml.token_type", Value::I32s(kinds.into_iter().map(|kind| kind as i32).collect()));
    metadata.set("tokenizer.ggml.merges", Value::Texts(merges.collect()));
    let file = read_text(folder, TEMPLATE)?;
    if let Some(template) = file.as_deref().or(default_template(&settings["chat_template"])) {
        metadata.set("tokenizer.chat_template", Value::Text(template.into()));
    }
    Ok(())
}

/// llama.cpp's name for the way that this tokenizer cuts text into words.
fn rules(tokenizer: &Json) -> Result<&'static str, Error> {
    let model = &tokenizer["model"];
    let unset = |value: &Json| value.is_null() || *value == "" || *value == false;
    let plain = ["byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"]
        .iter()
        .all(|key| unset(&model[key]));
    if model["type"] != "BPE" || !plain {
        return Err(unsupported("a tokenizer that is not byte-level BPE"));
    }
    if !steps(&tokenizer["normalizer"], "normalizers").is_empty() {
        return Err(unsupported("a tokenizer that normalises text"));
    }
    let bytes = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel"
            && unset(&step["add_prefix_space"])
            && step["use_regex"].as_bool().unwrap_or(true) == splits
    };
    let digits = |step: &Json| step["type"] == "Digits" && step["individual_digits"] == true;
    let llama3 = |step: &Json| {
        step["pattern"]["Regex"] == LLAMA3_WORDS && step["behavior"] == "Isolated" && unset(&step["invert"])
    };
    match (steps(&tokenizer["pre_tokenizer"], "pretokenizers"), model["ignore_merges"] == true) {
        ([only], false) if bytes(only, true) => Ok("gpt-2"),
        ([first, second], false) if digits(first) && bytes(second, true) => Ok("smollm"),
        ([first, second], true) if llama3(first) && bytes(second, false) => Ok("llama-bpe"),
        _ => Err(unsupported("a pre-tokenizer other than GPT-2's, SmolLM's or Llama 3's")),
    }
}

/// A stage of a tokenizer is nothing, one step, or a sequence of steps under `key`.
fn steps<'a>(stage: &'a Json, key: &str) -> &'a [Json] {
    match stage[key].as_array() {
        Some(steps) => steps,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

/// The token that the tokenizer puts before every text.
fn added_start(post_processor: &Json) -> Option<&str> {
    steps(post_processor, "processors")
        .iter()
        .find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str())
}

/// Every token by id. Rows of the embedding that no token uses get a placeholder.
fn vocabulary(
    learnt: HashMap<String, u32>,
    added: Vec<Added>,
    size: u32,
) -> Result<(Vec<String>, Vec<Kind>), Error> {
    if let Some(token) = added.iter().find(|token| token.lstrip || token.rstrip || token.single_word) {
        return Err(unsupported(format_args!(
            "the token {:?}, which depends on the text around it",
            token.content
        )));
    }
    let added = added.into_iter().map(|token| {
        // Fine-tunes often forget to mark their turn markers, which a request's text must never produce.
        let marker = token.content.starts_with("<|") && token.content.ends_with("|>");
        (token.content, token.id, if token.special || marker { Kind::Control } else { Kind::UserDefined })
    });
    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
    for (text, id, kind) in learnt.into_iter().map(|(text, id)| (text, id, Kind::Normal)).chain(added) {
        let outside =
            || Error::new(format!("the token {text:?} has id {id}, but the model has only {size} tokens"));
        let slot = tokens.get_mut(id as usize).ok_or_else(outside)?;
        *slot = (text, kind);
    }
    let mut seen = HashSet::new();
    match tokens.iter().find(|(text, _)| !seen.insert(text)) {
        Some((text, _)) => Err(unsupported(format_args!("a vocabulary that holds {text:?} twice"))),
        None => Ok(tokens.into_iter().unzip()),
    }
}

/// `templates` is one template, or a list of named ones.
fn default_template(templates: &Json) -> Option<&str> {
    match templates.as_array() {
        Some(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        None => templates.as_str(),
    }
}
