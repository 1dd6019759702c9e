//! What a running script shares with the test that drives it: replies to come and requests received.
//! `/script` offers both over HTTP.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use antiphon_protocol::ApiError;
use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Reply, format};
use crate::{Refusal, body};

/// The oldest requests are forgotten beyond either of these, though never the latest.
const MAX_RECORDS: usize = 10_000;
const MAX_RECORDED_BYTES: usize = 64 << 20;

/// A request as it arrived, whether it was then answered or refused.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Received {
    /// Such as `/v1/messages`, without the query.
    pub path: String,
    /// By lower-case name. The headers that carry a key are left out.
    pub headers: BTreeMap<String, String>,
    /// The JSON, or a string if it was not JSON.
    pub body: Value,
}

#[derive(Clone, Default)]
pub(super) struct Stage(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    replies: VecDeque<Reply>,
    /// Bodies are parsed only when somebody asks for them.
    records: VecDeque<(Received, Bytes)>,
    recorded_bytes: usize,
}

impl Stage {
    pub fn add(&self, replies: Vec<Reply>) {
        self.lock().replies.extend(replies.into_iter().filter(|reply| reply.times > 0));
    }

    pub fn next_reply(&self) -> Option<Reply> {
        let replies = &mut self.lock().replies;
        let next = replies.front_mut()?;
        next.times -= 1;
        if next.times == 0 { replies.pop_front() } else { Some(next.clone()) }
    }

    pub fn remaining(&self) -> u64 {
        self.lock().replies.iter().fold(0, |sum, reply| sum.saturating_add(reply.times))
    }

    pub fn received(&self) -> Vec<Received> {
        let records = self.lock().records.clone();
        let parse = |(record, bytes): (Received, Bytes)| {
            let body =
                serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
            Received { body, ..record }
        };
        records.into_iter().map(parse).collect()
    }

    /// Records what is posted to `api`, and adds `/script` beside it.
    pub fn mount(&self, api: Router) -> Router {
        let control = get(show).post(append).delete(reset).with_state(self.clone());
        api.route_layer(from_fn_with_state(self.clone(), record)).route("/script", control)
    }

    fn keep(&self, record: Received, body: Bytes) {
        let mut shared = self.lock();
        shared.recorded_bytes += body.len();
        while (shared.records.len() >= MAX_RECORDS || shared.recorded_bytes > MAX_RECORDED_BYTES)
            && let Some((_, oldest)) = shared.records.pop_front()
        {
            shared.recorded_bytes -= oldest.len();
        }
        shared.records.push_back((record, body));
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn record(State(stage): State<Stage>, request: Request, next: Next) -> Result<Response, Refusal> {
    if request.method() != "POST" {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let body = body::read(&parts.headers, body).await?;
    let names = parts.headers.keys().filter(|name| **name != "x-api-key" && **name != AUTHORIZATION);
    let headers = names.map(|name| {
        let values =
            parts.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        (name.to_string(), values.collect::<Vec<_>>().join(","))
    });
    let path = parts.uri.path().to_owned();
    stage.keep(Received { path, headers: headers.collect(), body: Value::Null }, body.clone());
    Ok(next.run(Request::from_parts(parts, body.into())).await)
}

async fn show(State(stage): State<Stage>) -> Json<Value> {
    Json(json!({"remaining": stage.remaining(), "requests": stage.received()}))
}

async fn append(State(stage): State<Stage>, request: Request) -> Result<Json<Value>, Refusal> {
    let (parts, body) = request.into_parts();
    let replies = format::parse(&body::read(&parts.headers, body).await?);
    stage.add(replies.map_err(|error| ApiError::invalid(error.to_string()))?);
    Ok(Json(json!({"remaining": stage.remaining()})))
}

async fn reset(State(stage): State<Stage>) -> Json<Value> {
    *stage.lock() = Shared::default();
    Json(json!({"remaining": 0}))
}
