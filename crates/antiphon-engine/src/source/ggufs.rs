//! Ready-made GGUF files: which of many is meant, and whether all its parts are there.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{convert, default_quant};
use crate::error::{Doing, Error};

/// GGUF files that go with a model but are not one.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix"];

/// `STEM.gguf`, or one part of `STEM-00001-of-00003.gguf`.
#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub stem: &'a str,
    parts: Option<u16>,
}

impl<'a> Name<'a> {
    pub fn parse(file: &'a str) -> Option<Self> {
        let stem = file.strip_suffix(".gguf")?;
        let number =
            |digits: &str| digits.parse().ok().filter(|&number: &u16| digits.len() == 5 && number > 0);
        let split = || {
            let (rest, parts) = stem.rsplit_once("-of-")?;
            let (stem, part) = rest.rsplit_once('-')?;
            number(part).and(Some(Self { stem, parts: Some(number(parts)?) }))
        };
        Some(split().unwrap_or(Self { stem, parts: None }))
    }

    fn files(self) -> Vec<String> {
        match self.parts {
            None => vec![format!("{}.gguf", self.stem)],
            Some(all) => (1..=all).map(|part| format!("{}-{part:05}-of-{all:05}.gguf", self.stem)).collect(),
        }
    }

    /// Whether `quant` is a whole label in the name: `f16` is not in `bf16`, nor `q4_0` in `q4_0_4_8`.
    fn has(self, quant: &str) -> bool {
        let (stem, quant) = (self.stem.to_lowercase(), quant.trim_end_matches(".gguf").to_lowercase());
        stem.match_indices(&quant).any(|(at, _)| {
            let (before, after) = (stem[..at].chars().next_back(), stem[at + quant.len()..].chars().next());
            before.is_none_or(|mark| "-._/".contains(mark)) && after.is_none_or(|mark| "-./".contains(mark))
        })
    }
}

/// The parts of the GGUF model that `quant` means, or `None` if safetensors are to be converted instead.
pub(super) fn choose(
    files: &[String],
    quant: Option<&str>,
    parameters: Option<u64>,
) -> Result<Option<Vec<String>>, Error> {
    // Keyed by stem, because a model may be offered both whole and split.
    let models: BTreeMap<_, _> = files
        .iter()
        .filter(|file| {
            !COMPANIONS.iter().any(|kind| file.rsplit('/').next().is_some_and(|name| name.starts_with(kind)))
        })
        .filter_map(|file| Name::parse(file))
        .map(|name| (name.stem, name))
        .collect();
    let labelled = |quant: &str| models.values().copied().filter(|name| name.has(quant)).collect::<Vec<_>>();
    let candidates = match quant {
        Some(quant) => labelled(quant),
        None => [default_quant(parameters.unwrap_or(u64::MAX)), "q4_k_m", "q4_0", "q8_0"]
            .into_iter()
            .map(labelled)
            .find(|found| !found.is_empty())
            .unwrap_or_else(|| models.values().copied().collect()),
    };
    let refusal = |problem: String, names: Vec<&str>| Error::new(format!("{problem}: {}", names.join(", ")));
    match candidates[..] {
        [only] => Ok(Some(only.files())),
        [] if convert::has_weights(files) => Ok(None),
        [] if models.is_empty() => Err(Error::new("it holds neither a GGUF file nor model.safetensors")),
        [] => Err(refusal(
            format!("no GGUF file is labelled {}; it holds", quant.unwrap_or_default()),
            models.into_keys().collect(),
        )),
        _ => Err(refusal(
            "several GGUF files fit; put one's name after a colon".into(),
            candidates.iter().map(|name| name.stem).collect(),
        )),
    }
}

/// The path that llama.cpp loads, given any part of a model whose parts are all GGUF files.
pub(super) fn first_part(path: &Path) -> Result<PathBuf, Error> {
    let parts = match path.file_name().and_then(|name| Name::parse(name.to_str()?)) {
        Some(name) => name.files().iter().map(|file| path.with_file_name(file)).collect(),
        None => vec![path.to_owned()],
    };
    for part in &parts {
        let mut magic = Vec::new();
        File::open(part)
            .and_then(|file| file.take(4).read_to_end(&mut magic))
            .doing(|| format!("cannot read {}", part.display()))?;
        if magic != b"GGUF" {
            return Err(Error::new(format!(
                "{} is not a GGUF file; for safetensors, name the folder",
                part.display()
            )));
        }
    }
    Ok(parts[0].clone())
}
