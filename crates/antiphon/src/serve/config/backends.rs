//! The settings of each kind of backend. A flag gives only the spec, path or URL. So may the file, or it
//! gives a table, or an array of either.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use antiphon_server::EngineKind;
use anyhow::{Context, ensure};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::input;

/// What is left out comes from the settings of the same name in `[serve]`.
#[derive(Clone, Default, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Local {
    pub spec: String,
    pub name: Option<String>,
    pub context: Option<NonZeroUsize>,
    pub threads: Option<NonZeroUsize>,
    pub chat_template: Option<PathBuf>,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<usize>,
    pub parallel: Option<NonZeroUsize>,
    #[serde(default)]
    pub standby: bool,
}

#[derive(Clone, Default, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(deny_unknown_fields)]
pub struct Script {
    pub file: PathBuf,
    pub models: Option<Models>,
}

#[derive(Clone, Default, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(deny_unknown_fields)]
pub struct OpenAi {
    pub url: List,
    pub key: Option<Secret>,
    pub engine: Option<EngineKind>,
    pub context: Option<NonZeroU64>,
    pub models: Option<Models>,
    #[serde(default)]
    pub standby: bool,
}

#[derive(Clone, Default, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(deny_unknown_fields)]
pub struct Anthropic {
    pub url: String,
    pub key: Option<Secret>,
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
    pub models: Option<Models>,
    #[serde(default)]
    pub standby: bool,
}

#[derive(Clone, Default, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Bedrock {
    pub region: String,
    pub url: Option<String>,
    pub key: Option<Secret>,
    pub access_key_id: Option<Secret>,
    pub secret_access_key: Option<Secret>,
    pub session_token: Option<Secret>,
    pub geography: Option<String>,
    #[serde(default)]
    pub mantle: bool,
    pub models: Option<Models>,
    #[serde(default)]
    pub standby: bool,
}

#[derive(Clone, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(deny_unknown_fields)]
pub struct Vertex {
    pub region: String,
    pub project: String,
    pub url: Option<String>,
    pub key: Option<Secret>,
    pub models: Option<Models>,
    #[serde(default)]
    pub standby: bool,
}

impl From<String> for Local {
    fn from(spec: String) -> Self {
        Self { spec, ..Self::default() }
    }
}

impl From<String> for Script {
    fn from(file: String) -> Self {
        Self { file: file.into(), models: None }
    }
}

impl From<String> for OpenAi {
    fn from(url: String) -> Self {
        Self { url: List(vec![url]), ..Self::default() }
    }
}

impl From<String> for Anthropic {
    fn from(url: String) -> Self {
        Self { url, ..Self::default() }
    }
}

impl From<String> for Bedrock {
    fn from(region: String) -> Self {
        Self { region, ..Self::default() }
    }
}

impl TryFrom<String> for Vertex {
    type Error = &'static str;

    fn try_from(_: String) -> Result<Self, Self::Error> {
        Err("expected a table with `region` and `project`")
    }
}

/// A backend as a string or a table gives it.
pub trait Entry: TryFrom<String, Error: fmt::Display> + DeserializeOwned {}

impl<T: TryFrom<String, Error: fmt::Display> + DeserializeOwned> Entry for T {}

/// Reads the backends of one kind. Unlike an untagged enum, this keeps the line and the cause of a fault.
pub fn entries<'de, D: Deserializer<'de>, T: Entry>(from: D) -> Result<Vec<T>, D::Error> {
    struct Entries<T>(PhantomData<T>);

    #[derive(Deserialize)]
    #[serde(transparent, bound = "")]
    struct Nested<T: Entry>(#[serde(deserialize_with = "entries")] Vec<T>);

    impl<'de, T: Entry> Visitor<'de> for Entries<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a string, a table, or an array of them")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            T::try_from(text.to_owned()).map(|entry| vec![entry]).map_err(E::custom)
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
            Ok(vec![T::deserialize(MapAccessDeserializer::new(table))?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            let mut all = Vec::new();
            while let Some(Nested(item)) = items.next_element::<Nested<T>>()? {
                all.extend(item);
            }
            Ok(all)
        }
    }
    from.deserialize_any(Entries(PhantomData))
}

/// One string or more.
#[derive(Clone, Default)]
#[cfg_attr(test, derive(Debug, PartialEq))]
pub struct List(pub Vec<String>);

impl<'de> Deserialize<'de> for List {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let strings = crate::config::one_or_many(from)?.filter(|strings| !strings.is_empty());
        strings.map(Self).ok_or_else(|| de::Error::custom("the array is empty"))
    }
}

/// Pairs of a name here and an id at the backend.
#[derive(Clone)]
#[cfg_attr(test, derive(Debug, PartialEq))]
pub struct Models(pub Vec<(String, String)>);

impl<'de> Deserialize<'de> for Models {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(
            untagged,
            expecting = "expected ids, or a table of names and ids; a name with a dot needs quotes"
        )]
        enum Written {
            Same(List),
            Renamed(BTreeMap<String, String>),
        }
        let pairs: Vec<_> = match Written::deserialize(from)? {
            Written::Same(List(ids)) => ids.into_iter().map(|id| (id.clone(), id)).collect(),
            Written::Renamed(table) => table.into_iter().collect(),
        };
        let check = || {
            ensure!(!pairs.is_empty(), "the table is empty");
            pairs.iter().try_for_each(|(name, id)| {
                ensure!(is_pattern(name)? || !is_pattern(id)?, "{id:?} ends in `*`, so {name:?} must too");
                Ok(())
            })
        };
        check().map(|()| Self(pairs)).map_err(de::Error::custom)
    }
}

pub fn is_pattern(name: &str) -> anyhow::Result<bool> {
    let start = name.strip_suffix('*');
    ensure!(!start.unwrap_or(name).contains('*'), "{name:?}: a `*` can only stand at the end of a name");
    Ok(start.is_some())
}

/// A key, or where to find it.
#[derive(Clone, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(untagged, expecting = r#"expected a string, { env = "VARIABLE" } or { file = "PATH" }"#)]
pub enum Secret {
    Stated(String),
    Elsewhere(Place),
}

#[derive(Clone, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Env(String),
    File(PathBuf),
}

impl From<String> for Secret {
    fn from(secret: String) -> Self {
        Self::Stated(secret)
    }
}

impl Secret {
    /// A relative path starts at `folder`.
    pub fn reveal(&self, folder: &Path) -> anyhow::Result<String> {
        let text = match self {
            Self::Stated(text) => text.clone(),
            // The error would quote a value that is not Unicode.
            Self::Elsewhere(Place::Env(env)) => std::env::var(env).ok().with_context(|| unset(env))?,
            Self::Elsewhere(Place::File(file)) => input::text(&folder.join(file))?,
        };
        ensure!(!text.trim().is_empty(), "a key is empty");
        Ok(text.trim().to_owned())
    }
}

/// What cannot be a variable's name is likely the key itself, so it is not repeated.
fn unset(variable: &str) -> String {
    let is_name = variable.starts_with(|first: char| !first.is_ascii_digit())
        && variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_name {
        format!("{variable} is not set")
    } else {
        "`env` takes the name of an environment variable, not its value".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_place_of_a_variables_name_is_not_repeated() {
        let error = Secret::Elsewhere(Place::Env("sk-secret".into())).reveal(Path::new("")).unwrap_err();
        assert_eq!(format!("{error:#}"), "`env` takes the name of an environment variable, not its value");
    }
}
