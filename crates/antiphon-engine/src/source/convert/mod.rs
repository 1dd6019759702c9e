//! Turns a Llama-architecture model in Hugging Face's layout into a quantised GGUF file.
//!
//! Whatever llama.cpp would run differently from the original is refused, not approximated.

mod config;
mod tensors;
mod tokenizer;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::config::{Config, Generation};
use super::shelf::Shelf;
use super::{Progress, Report, default_quant};
use crate::error::{Doing, Error};
use crate::llama::Quantisation;
use crate::llama::gguf::{Metadata, Value};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";

pub(super) fn has_weights(files: &[String]) -> bool {
    files.iter().any(|file| file == WEIGHTS || file == INDEX)
}

/// Those of `files` that [`Conversion::plan`] reads.
pub(super) fn descriptions(files: &[String]) -> Result<Vec<String>, Error> {
    let listed = |name: &&str| files.iter().any(|file| file == name);
    if let Some(missing) = [CONFIG, TOKENIZER].into_iter().find(|name| !listed(name)) {
        return Err(unsupported(format_args!("safetensors without a {missing}")));
    }
    let all = [CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, INDEX];
    Ok(all.into_iter().filter(listed).map(String::from).collect())
}

/// A conversion that is known to be possible, as far as can be told without the weights.
pub(super) struct Conversion {
    folder: PathBuf,
    descriptions: Vec<String>,
    shards: Vec<String>,
    config: Config,
    metadata: Metadata,
    quantisation: Quantisation,
    name: String,
}

impl Conversion {
    /// `files` lists the source; only its [`descriptions`] need be in `folder` yet.
    pub fn plan(folder: &Path, files: &[String], id: &str, quant: Option<&str>) -> Result<Self, Error> {
        let descriptions = descriptions(files)?;
        let config = Config::read(folder)?;
        let generation: Generation = read_json(folder, GENERATION_CONFIG)?;
        let quantisation: Quantisation =
            quant.unwrap_or(default_quant(tensors::parameters(&config))).parse()?;

        let mut metadata = Metadata::default();
        config.describe(&mut metadata);
        metadata.set("general.name", Value::Text(id.into()));
        generation.describe(&mut metadata);
        tokenizer::describe(folder, &config, &generation, &mut metadata)?;

        let (shards, name) = (shards(folder, files)?, format!("{id}-{}.gguf", quantisation.name));
        Ok(Self { folder: folder.into(), descriptions, shards, config, metadata, quantisation, name })
    }

    /// The files of weights that [`Self::run`] needs.
    pub fn shards(&self) -> &[String] {
        &self.shards
    }

    /// Converts, unless the shelf has the result for the files as they are now.
    pub fn run(&self, shelf: &Shelf, report: &Report) -> Result<PathBuf, Error> {
        shelf.get_or_make(self.edition()?.as_bytes(), &self.name, |path| {
            // The quantiser reads only GGUF, so the weights are first laid out as they are.
            let unquantised = shelf.partial().join("unquantised");
            tensors::write(self, &unquantised, report)?;
            report(Progress::Quantising { to: self.quantisation.name });
            self.quantisation.apply(&unquantised, path)
        })
    }

    /// Changes when any input does. Hashing the weights would take about as long as converting them.
    fn edition(&self) -> Result<String, Error> {
        let stamp = |name: &String| {
            let file =
                fs::metadata(self.folder.join(name)).and_then(|file| Ok((file.len(), file.modified()?)));
            Ok(format!("{name} {:?}\n", file.doing(|| format!("cannot read {name}"))?))
        };
        self.descriptions.iter().chain(&self.shards).map(stamp).collect()
    }
}

fn shards(folder: &Path, files: &[String]) -> Result<Vec<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if files.iter().any(|file| file == WEIGHTS) {
        return Ok(vec![WEIGHTS.into()]);
    }
    let shards: BTreeSet<_> = read_json::<Index>(folder, INDEX)?.weight_map.into_values().collect();
    match shards.iter().find(|shard| !files.contains(shard)) {
        Some(missing) => Err(Error::new(format!("{INDEX} names {missing:?}, which is not there"))),
        None if shards.is_empty() => Err(Error::new(format!("{INDEX} names no files"))),
        None => Ok(shards.into_iter().collect()),
    }
}

/// A file's text without the marks that editors add, or `None` if there is no such file.
fn read_text(folder: &Path, name: &str) -> Result<Option<String>, Error> {
    let path = folder.join(name);
    let text = path.exists().then(|| fs::read_to_string(&path)).transpose();
    let text = text.doing(|| format!("cannot read {name}"))?;
    Ok(text.map(|text| text.trim_start_matches('\u{feff}').replace("\r\n", "\n")))
}

/// A missing file reads as one that sets nothing.
fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T, Error> {
    serde_json::from_str(read_text(folder, name)?.as_deref().unwrap_or("{}"))
        .doing(|| format!("cannot read {name}"))
}

fn unsupported(what: impl Display) -> Error {
    Error::new(format!("antiphon cannot convert {what}; use a GGUF file or repository of this model instead"))
}
