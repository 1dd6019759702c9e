//! Who may call: holders of a key or, when there has never been one, programs on this machine.

use std::collections::HashMap;
use std::net::IpAddr;

use antiphon_protocol::{ApiError, ErrorKind};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, HeaderValue, header};

use crate::caller::Caller;
use crate::keys::{self, Grant, Keys, id_of};

/// Only the hashes of keys are kept, so the time of a look-up tells nothing about them.
pub(crate) struct Access {
    /// Keys from the server's settings.
    fixed: HashMap<blake3::Hash, Caller>,
    pub stored: Option<Keys>,
    local: Caller,
}

impl Default for Access {
    fn default() -> Self {
        let grant = Grant { workspace: Some("default".into()), admin: true, ..Grant::default() };
        Self { fixed: HashMap::new(), stored: None, local: Caller::new("local", grant) }
    }
}

impl Access {
    /// Whoever writes the settings runs the server, so these keys are admins and have no limits.
    pub fn add_key(&mut self, key: &str) {
        let caller = Caller::new(&id_of(key), Grant { admin: true, ..Grant::default() });
        self.fixed.insert(blake3::hash(key.as_bytes()), caller);
    }

    pub fn has_keys(&self) -> bool {
        !self.fixed.is_empty() || self.stored.as_ref().is_some_and(Keys::are_required)
    }

    pub async fn identify(&self, headers: &HeaderMap) -> Result<Caller, ApiError> {
        if let Some(stored) = self.stored.as_ref().filter(|_| !self.has_keys())
            && let Some(key) = key(headers).filter(|key| key.starts_with(keys::PREFIX.as_bytes()))
        {
            // It may be the first key, made a moment ago. Looking for it brings the keys up to date.
            stored.holder(&blake3::hash(key)).await;
        }
        if !self.has_keys() {
            return require_local(headers).map(|()| self.local.clone());
        }
        let refuse = |message| ApiError::new(ErrorKind::Authentication, message);
        let offered = blake3::hash(key(headers).ok_or_else(|| refuse("x-api-key header is required"))?);
        let caller = match (self.fixed.get(&offered), &self.stored) {
            (None, Some(stored)) => stored.holder(&offered).await,
            (fixed, _) => fixed.cloned(),
        };
        caller.ok_or_else(|| refuse("invalid x-api-key"))
    }

    /// The caller with this id, if it would still be let in. This is for work that outlives its request.
    pub fn caller(&self, id: &str) -> Option<Caller> {
        let local = (!self.has_keys()).then_some(&self.local);
        let fixed = self.fixed.values().chain(local).find(|caller| **caller.id() == *id);
        fixed.cloned().or_else(|| self.stored.as_ref()?.caller(id))
    }
}

/// As at Anthropic, `x-api-key` decides when both headers are there. Some clients send the one that
/// they do not use empty.
pub(crate) fn key(headers: &HeaderMap) -> Option<&[u8]> {
    let bearer = || {
        let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii())
    };
    headers.get("x-api-key").map(HeaderValue::as_bytes).filter(|key| !key.is_empty()).or_else(bearer)
}

/// Any web page can make a browser call a loopback port. `Origin` gives it away, or else `Host` does,
/// when the page has pointed its own name at this machine.
fn require_local(headers: &HeaderMap) -> Result<(), ApiError> {
    let foreign = |name: &str, authority: fn(&[u8]) -> Option<Authority>| {
        let is_local =
            |value: &&HeaderValue| authority(value.as_bytes()).is_some_and(|it| is_loopback(it.host()));
        let value = headers.get_all(name).iter().find(|value| !is_local(value))?;
        Some(format!(
            "{name}: {value:?} is not this machine. Give the server an API key to accept other callers."
        ))
    };
    foreign("host", |host| Authority::try_from(host).ok())
        .or_else(|| foreign("origin", |origin| Uri::try_from(origin).ok()?.into_parts().authority))
        .map_or(Ok(()), |message| Err(ApiError::new(ErrorKind::Permission, message)))
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}
