//! The user's config file, which has a table for each command that keeps settings.
//!
//! It is never looked for in the working folder, so a checkout cannot bring settings with it.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Deserializer};

use crate::{agent, input, serve};

/// Where the file is.
#[derive(clap::Args)]
pub struct Location {
    /// A TOML file of settings [default: antiphon/config.toml in the user's config folder]
    #[arg(long, env = "ANTIPHON_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub serve: serve::Config,
    pub agent: agent::Config,
    /// Where its relative paths start, so that they mean the same wherever a command is run.
    #[serde(skip)]
    pub folder: PathBuf,
}

impl Location {
    /// The files that this run, or a later one, takes settings from. They need not exist.
    pub fn candidates(&self) -> impl Iterator<Item = PathBuf> {
        self.config.clone().into_iter().chain(dirs::config_dir().map(|it| it.join("antiphon/config.toml")))
    }

    /// The named file, or else the user's own if there is one.
    pub fn load(&self) -> anyhow::Result<File> {
        let Some(path) = self.candidates().next().filter(|path| self.config.is_some() || path.exists())
        else {
            return Ok(File::default());
        };
        let file = File::parse(&input::text(&path)?).with_context(|| path.display().to_string())?;
        let mut folder = std::path::absolute(path)?;
        folder.pop();
        Ok(File { folder, ..file })
    }
}

impl File {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        // The error's own display quotes the line, which may hold a key.
        toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let (line, message) = (before.split('\n').count(), error.message().trim_end());
            // So may a string that stands where a table should, such as one of headers.
            match message.strip_prefix("invalid type: string ").and_then(|it| it.rsplit_once("\", ")) {
                Some((_, expected)) => anyhow!("line {line}: invalid type: string, {expected}"),
                None => anyhow!("line {line}: {message}"),
            }
        })
    }
}

/// Where caches and conversations are kept unless a setting says otherwise.
pub fn data_dir() -> Option<PathBuf> {
    Some(dirs::data_local_dir()?.join("antiphon"))
}

pub fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or an array of strings")]
    enum Strings {
        One(String),
        Many(Vec<String>),
    }
    Ok(Some(match Strings::deserialize(deserializer)? {
        Strings::One(one) => vec![one],
        Strings::Many(many) => many,
    }))
}
