//! Reads a model's SPEC. What exists on disk wins over a repository of the same name.

use std::path::{Path, PathBuf};

use super::ggufs;
use crate::error::{Doing, Error};

#[derive(Debug, PartialEq)]
pub(super) struct Spec<'a> {
    pub place: Place<'a>,
    pub id: String,
    pub quant: Option<&'a str>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Place<'a> {
    File(PathBuf),
    Folder(PathBuf),
    /// `owner/name` on the hub.
    Repository(&'a str),
}

impl<'a> Spec<'a> {
    pub fn parse(spec: &'a str) -> Result<Self, Error> {
        let (name, quant) = match spec.rsplit_once(':') {
            Some((name, quant)) if is_word(quant) && !Path::new(spec).exists() => (name, Some(quant)),
            _ => (spec, None),
        };
        let path = Path::new(name);
        let unreadable = || format!("cannot read {name}");
        let (place, id) = if path.is_dir() {
            let folder = path.canonicalize().doing(unreadable)?;
            let id = short_id(&folder);
            (Place::Folder(folder), id)
        } else if path.exists() {
            if quant.is_some() {
                return Err(Error::new(format!(
                    "{name} is served as it is; only a folder or repository takes :QUANT"
                )));
            }
            // Links stay unresolved: the other parts of a split file lie beside the link.
            (Place::File(std::path::absolute(path).doing(unreadable)?), short_id(path))
        } else if let Some(repository) = repository(name) {
            (Place::Repository(repository), short_id(Path::new(repository)))
        } else {
            return Err(Error::new(format!(
                "{name:?} is not a file, a folder or a Hugging Face repository such as {}",
                super::DEFAULT_MODEL
            )));
        };
        Ok(Self { place, id, quant })
    }
}

fn repository(name: &str) -> Option<&str> {
    let name = name.trim_start_matches("https://huggingface.co/");
    let (owner, model) = name.split_once('/')?;
    (is_word(owner) && is_word(model) && !model.ends_with(".gguf")).then_some(name)
}

fn is_word(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// The last name in a path, without what only says how the model is stored.
fn short_id(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = ggufs::Name::parse(&name).map_or(&*name, |gguf| gguf.stem);
    name.trim_end_matches("-GGUF").trim_end_matches("-gguf").to_owned()
}
