//! Who may call: holders of a key or, when no key is set, programs on this machine.

use std::net::IpAddr;
use std::sync::Arc;

use antiphon_protocol::{ApiError, ErrorKind};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, HeaderValue, header};

/// The callers that share a cache.
#[derive(Clone)]
pub(crate) struct Workspace(pub Arc<str>);

/// The keys that are accepted. Only their hashes are kept, and those compare in constant time.
#[derive(Default)]
pub(crate) struct Access {
    keys: Vec<(blake3::Hash, Workspace)>,
}

impl Access {
    /// Each key is a workspace of its own, so that the speed of a reply tells nothing about the prompts
    /// of others. Its name survives a restart, as the disk cache needs.
    pub fn add_key(&mut self, key: &str) {
        let name = blake3::Hash::from(blake3::derive_key("antiphon workspace of a key", key.as_bytes()));
        self.keys.push((blake3::hash(key.as_bytes()), Workspace(name.to_hex()[..16].into())));
    }

    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    pub fn admit(&self, headers: &HeaderMap) -> Result<Workspace, ApiError> {
        if !self.has_keys() {
            return require_local(headers).map(|()| Workspace("default".into()));
        }
        let refuse = |message| ApiError::new(ErrorKind::Authentication, message);
        let offered = blake3::hash(key(headers).ok_or_else(|| refuse("x-api-key header is required"))?);
        let (_, workspace) =
            self.keys.iter().find(|(key, _)| *key == offered).ok_or_else(|| refuse("invalid x-api-key"))?;
        Ok(workspace.clone())
    }
}

/// As at Anthropic, `x-api-key` decides when both headers are there. Some clients send the one that
/// they do not use empty.
fn key(headers: &HeaderMap) -> Option<&[u8]> {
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
