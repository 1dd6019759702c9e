//! One key, in the form that is stored.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::Limits;

/// Lets people and secret scanners tell our keys from Anthropic's.
pub(crate) const PREFIX: &str = "sk-antiphon-";

/// What the holder of a key may do. A field from a later version might narrow that, so it is an error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// For people. It need not be unique.
    pub name: String,
    /// Keys in one workspace share cached prompts, batches and files. By default a key has its own.
    pub workspace: Option<String>,
    /// Ids or aliases of the models allowed, where a final `*` stands for any ending. Empty allows all.
    pub models: Vec<String>,
    /// Its rate limits, over all models.
    pub limits: Limits,
    /// Whether it may see the metrics and the inspector, which cover every workspace.
    pub admin: bool,
}

/// A key, without its secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    /// Names it in the log and in the usage table.
    pub id: String,
    /// What it allows.
    pub grant: Grant,
    /// When it was made, in RFC 3339.
    pub created: String,
    /// When it was revoked.
    pub revoked: Option<String>,
    /// Whether it is kept in Redis, for every server.
    pub shared: bool,
    /// A secret has 256 random bits, so a fast hash protects it as well as a slow one.
    blake3: String,
}

impl Key {
    pub(super) fn new(grant: Grant, shared: bool) -> io::Result<(Self, String)> {
        let mut random = [0; 32];
        getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
        let secret = format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(random));
        let blake3 = blake3::hash(secret.as_bytes()).to_string();
        Ok((Self { id: id_of(&secret), grant, created: now(), revoked: None, shared, blake3 }, secret))
    }

    /// Whether this is the key that a caller would send as `secret`.
    pub fn has_secret(&self, secret: &str) -> bool {
        self.hash() == Some(blake3::hash(secret.as_bytes()))
    }

    pub(super) fn into_revoked(self) -> Self {
        Self { revoked: self.revoked.or_else(|| Some(now())), ..self }
    }

    pub(super) fn hash(&self) -> Option<blake3::Hash> {
        self.blake3.parse().ok()
    }

    /// Whether this is news to whoever has `known` under the same id.
    pub(super) fn supersedes(&self, known: Option<&Self>) -> bool {
        known.is_none_or(|known| known.revoked.is_none() && self.revoked.is_some())
    }
}

/// The same on every server and after a restart, as workspaces and the usage table need.
pub(crate) fn id_of(secret: &str) -> String {
    let digest = blake3::Hash::from(blake3::derive_key("antiphon id of a key", secret.as_bytes()));
    format!("key_{}", &digest.to_hex()[..16])
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
