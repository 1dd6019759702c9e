//! The page's files, which hold no data, and the list that it polls, which needs an admin.

use std::sync::Arc;

use antiphon_protocol::ApiError;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderName, header};
use axum::response::{IntoResponse, Redirect};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;

use super::Inspection;
use super::report::Report;
use crate::caller::Caller;
use crate::{Refusal, Server};

/// Where a server has its inspector.
pub const PATH: &str = "/inspector";

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Each file's path under [`PATH`], its type and its content.
const FILES: [(&str, &str, &str); 9] = [
    ("", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/main.js", SCRIPT, include_str!("page/main.js")),
    ("/feed.js", SCRIPT, include_str!("page/feed.js")),
    ("/overview.js", SCRIPT, include_str!("page/overview.js")),
    ("/plot.js", SCRIPT, include_str!("page/plot.js")),
    ("/list.js", SCRIPT, include_str!("page/list.js")),
    ("/parts.js", SCRIPT, include_str!("page/parts.js")),
];

/// With trusted types and no policy, the browser itself refuses to turn a string into markup.
const HEADERS: [(HeaderName, &str); 3] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

#[derive(Deserialize)]
struct Poll {
    #[serde(default)]
    since: u64,
}

/// Goes outside the guard: a browser that opens a page cannot send a key, so the page asks for one.
pub(crate) fn page(server: &Arc<Server>) -> Router {
    let files = FILES.into_iter().fold(Router::new(), |router, (name, kind, content)| {
        let serve = async move |State(server): State<Arc<Server>>, headers: HeaderMap| {
            if !server.access.has_keys() {
                server.access.identify(&headers).await?;
            }
            require_on(&server).map(|()| (HEADERS, [(header::CONTENT_TYPE, kind)], content))
        };
        router.route(&format!("{PATH}{name}"), get(serve))
    });
    let unslashed = get(async || Redirect::permanent(&format!("..{PATH}")));
    files.route(&format!("{PATH}/"), unslashed).with_state(server.clone())
}

/// Goes inside the guard.
pub(crate) fn data() -> Router<Arc<Server>> {
    Router::new().route(&format!("{PATH}/requests"), get(requests))
}

async fn requests(
    State(server): State<Arc<Server>>,
    caller: Caller,
    poll: Result<Query<Poll>, QueryRejection>,
) -> Result<impl IntoResponse, Refusal> {
    require_on(&server)?;
    caller.require_admin()?;
    let Query(poll) = poll.map_err(|_| ApiError::invalid_at("since", "Input should be a valid integer"))?;
    Ok((HEADERS, Json(Report::new(&server, poll.since))))
}

fn require_on(server: &Server) -> Result<(), Refusal> {
    match server.inspector.keeps {
        Inspection::Off => Err(ApiError::not_found("The inspector is turned off").into()),
        Inspection::Hashes | Inspection::Text => Ok(()),
    }
}
