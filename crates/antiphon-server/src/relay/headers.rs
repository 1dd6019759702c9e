//! Which headers cross the relay. All do, unless they are about one connection or one account.

use axum::http::{HeaderMap, HeaderName, HeaderValue};

use crate::access;

/// Names, and beginnings of names, that are about the connection or the site rather than the API.
const OF_THE_HOP: [&str; 24] = [
    "accept-encoding",
    "access-control-",
    "alt-svc",
    "cf-",
    "connection",
    "content-length",
    "cookie",
    "date",
    "expect",
    "forwarded",
    "host",
    "keep-alive",
    "origin",
    "proxy-",
    "referer",
    "server",
    "set-cookie",
    "strict-transport-security",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "x-forwarded-",
    "x-real-ip",
];

/// Those that prove or choose an account.
const OF_THE_ACCOUNT: [&str; 7] = [
    "anthropic-organization-id",
    "anthropic-workspace-id",
    "api-key",
    "authorization",
    "x-amz-",
    "x-api-key",
    "x-goog-",
];

/// Whose account at the upstream a request uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Account {
    Callers,
    Ours,
}

pub(super) fn for_upstream(headers: &HeaderMap, account: Account) -> HeaderMap {
    // Some clients repeat their key under a name of their own.
    let withheld = access::key(headers).filter(|_| account == Account::Ours);
    let is_key = |value: &HeaderValue| value.as_bytes().rsplit(|byte| *byte == b' ').next() == withheld;
    // The body has been decompressed.
    crossing(headers, account, |name, value| name == "content-encoding" || is_key(value))
}

pub(super) fn for_caller(headers: &HeaderMap, account: Account) -> HeaderMap {
    crossing(headers, account, |_, _| false)
}

pub(crate) fn request_id(headers: &HeaderMap) -> Option<String> {
    Some(headers.get("request-id")?.to_str().ok()?.to_owned())
}

fn crossing(
    headers: &HeaderMap,
    account: Account,
    stays: impl Fn(&HeaderName, &HeaderValue) -> bool,
) -> HeaderMap {
    let crosses = |(name, value): &(&HeaderName, &HeaderValue)| {
        let is_private = account == Account::Ours && is_among(name, &OF_THE_ACCOUNT);
        !(is_private || is_among(name, &OF_THE_HOP) || stays(name, value))
    };
    headers.iter().filter(crosses).map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn is_among(name: &HeaderName, list: &[&str]) -> bool {
    list.iter()
        .any(|listed| if listed.ends_with('-') { name.as_str().starts_with(listed) } else { name == listed })
}
