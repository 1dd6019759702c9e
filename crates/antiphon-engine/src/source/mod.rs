//! From what a user calls a model to a GGUF file on this machine.
//!
//! A path that is handed out is always a whole file, however many processes ask at once and
//! wherever an earlier one was killed.

mod convert;
mod ggufs;
mod hub;
mod shelf;
mod spec;
#[cfg(test)]
mod tests;
#[cfg(test)]
pub(crate) mod tiny;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf_hub::HFClientBuilder;

use self::convert::Conversion;
use self::hub::Repository;
use self::shelf::Shelf;
use self::spec::{Place, Spec};
use crate::error::{Doing, Error};

/// The model that is served when none is named.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";

/// A model that is ready to load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetched {
    /// The GGUF file, or the first part of a split one.
    pub path: PathBuf,
    /// A short name, such as `SmolLM2-1.7B-Instruct`.
    pub id: String,
}

/// What [`fetch`] is busy with. Amounts are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields say what they are")]
pub enum Progress {
    /// Another process is fetching the same model.
    Waiting,
    Downloading {
        file: String,
        done: u64,
        total: u64,
    },
    Converting {
        done: u64,
        total: u64,
    },
    Quantising {
        to: &'static str,
    },
}

type Report = Arc<dyn Fn(Progress) + Send + Sync>;

/// Finds, downloads or converts a model, and blocks until it is ready.
///
/// `spec` is a GGUF file, a folder or a Hugging Face repository; the last two may end in `:QUANT`.
/// A model that was fetched before costs no network request and reports no progress.
pub fn fetch(spec: &str, progress: impl Fn(Progress) + Send + Sync + 'static) -> Result<Fetched, Error> {
    let shelves = dirs::cache_dir().map(|cache| cache.join("antiphon").join("models"));
    Fetcher { shelves, hub: HFClientBuilder::new(), report: Arc::new(progress) }.fetch(spec)
}

/// Everything that fetching takes from its surroundings.
struct Fetcher {
    shelves: Option<PathBuf>,
    hub: HFClientBuilder,
    report: Report,
}

impl Fetcher {
    fn fetch(self, spec: &str) -> Result<Fetched, Error> {
        let Spec { place, id, quant } = Spec::parse(spec)?;
        let path = match place {
            Place::File(path) => ggufs::first_part(&path),
            Place::Folder(path) => self.folder(&path, &id, quant),
            Place::Repository(name) => self.repository(name, &id, quant),
        };
        Ok(Fetched { path: path.doing(|| format!("cannot use the model {spec}"))?, id })
    }

    fn folder(self, folder: &Path, id: &str, quant: Option<&str>) -> Result<PathBuf, Error> {
        let entries = fs::read_dir(folder).doing(|| "cannot list the folder".into())?;
        let files: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
        if let Some(parts) = ggufs::choose(&files, quant, None)? {
            return ggufs::first_part(&folder.join(&parts[0]));
        }
        let conversion = Conversion::plan(folder, &files, id, quant)?;
        let shelf = self.shelf(id, folder.as_os_str().as_encoded_bytes())?;
        shelf.hold(&self.report, || conversion.run(&shelf, &self.report))
    }

    fn repository(self, name: &str, id: &str, quant: Option<&str>) -> Result<PathBuf, Error> {
        let shelf = self.shelf(id, name.as_bytes())?;
        if let Some(path) = shelf.recall(quant) {
            return Ok(path);
        }
        let repository = Repository::open(self.hub, name, &self.report)?;
        shelf.hold(&self.report, || {
            let path = match ggufs::choose(&repository.files, quant, repository.parameters)? {
                Some(parts) => ggufs::first_part(&repository.download(&parts)?.join(&parts[0]))?,
                None => {
                    // The small files come first, so that a refusal costs no download of weights.
                    let folder = repository.download(&convert::descriptions(&repository.files)?)?;
                    let conversion = Conversion::plan(&folder, &repository.files, id, quant)?;
                    repository.download(conversion.shards())?;
                    conversion.run(&shelf, &self.report)?
                }
            };
            shelf.remember(quant, &path)?;
            Ok(path)
        })
    }

    fn shelf(&self, id: &str, origin: &[u8]) -> Result<Shelf, Error> {
        let shelves =
            self.shelves.as_ref().ok_or_else(|| Error::new("there is no cache folder; set HOME"))?;
        Ok(Shelf::new(shelves, id, origin))
    }
}

/// Small models lose too much at four bits, and are quick enough at eight.
fn default_quant(parameters: u64) -> &'static str {
    if parameters < 1_000_000_000 { "q8_0" } else { "q4_0" }
}
