//! The server in front of an OpenAI-compatible upstream that answers as each test tells it to.

mod errors;
mod replies;
mod requests;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use antiphon_server::{OpenAi, OpenAiSettings, Server};
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::http::{self, Http, ask};

const MODEL: &str = "qwen";
const WINDOW: u64 = 8192;
const PIXEL: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";

/// A request that reached the upstream.
struct Seen {
    path: String,
    headers: HeaderMap,
    body: Value,
}

#[derive(Default)]
struct Shared {
    answers: VecDeque<Response>,
    seen: Vec<Seen>,
}

struct Rig {
    http: Http,
    shared: Arc<Mutex<Shared>>,
    _servers: [AbortOnDropHandle<std::io::Result<()>>; 2],
}

impl Rig {
    /// `owner` is how the engine signs its list of models.
    async fn new(owner: &str) -> Self {
        Self::with(owner, json!({}), OpenAiSettings::default()).await
    }

    /// `properties` are llama-server's, or SGLang's. Those of a router's model are under their query.
    async fn with(owner: &str, properties: Value, settings: OpenAiSettings) -> Self {
        let shared = Arc::<Mutex<Shared>>::default();
        let window = matches!(owner, "vllm" | "sglang" | "llamacpp").then_some(WINDOW);
        let models = json!({"data": [{"id": MODEL, "owned_by": owner, "max_model_len": window}]});
        let (state, info, launch) = (shared.clone(), properties.clone(), properties.clone());
        let props =
            async move |uri: Uri| Json(uri.query().map_or(&properties, |query| &properties[query]).clone());
        let engine = Router::new()
            .route("/v1/models", get(async move || Json(models)))
            .route("/props", get(props))
            .route("/model_info", get(async move || Json(info)))
            .route("/server_info", get(async move || Json(launch)))
            .fallback(async move |uri: Uri, headers: HeaderMap, body: Bytes| {
                let mut state = state.lock().unwrap();
                state.seen.push(Seen {
                    path: uri.path().into(),
                    headers,
                    body: serde_json::from_slice(&body).unwrap(),
                });
                state.answers.pop_front().unwrap_or_else(|| whole(json!({"content": "Hello"}), "stop"))
            });
        let (inner, outer) = (listen().await, listen().await);
        let url = format!("http://{}/v1", inner.local_addr().unwrap());
        let engine = tokio::spawn(axum::serve(inner, engine).into_future());
        let backend = OpenAi::connect(&url, settings).await.unwrap();
        let http = Http::new(&outer.local_addr().unwrap().to_string()).with("x-api-key", "first-key");
        let server = Server::new(backend).api_key("first-key").api_key("second-key");
        let server = tokio::spawn(server.serve(outer, std::future::pending()));
        Self { http, shared, _servers: [engine, server].map(AbortOnDropHandle::new) }
    }

    /// Sets the upstream's next answer. Without one it says "Hello".
    fn answers(&self, answer: impl IntoResponse) -> &Self {
        self.shared.lock().unwrap().answers.push_back(answer.into_response());
        self
    }

    fn seen(&self) -> Vec<Seen> {
        std::mem::take(&mut self.shared.lock().unwrap().seen)
    }

    async fn post(&self, fields: Value) -> http::Response {
        self.http.post(&ask(MODEL, fields)).await
    }

    /// What the upstream is sent for a request.
    async fn sends(&self, fields: Value) -> Value {
        assert_eq!(self.post(fields).await.status, 200);
        self.seen().pop().unwrap().body
    }
}

async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

fn whole(message: Value, finish_reason: &str) -> Response {
    Json(json!({"choices": [{"message": message, "finish_reason": finish_reason}]})).into_response()
}

fn delta(delta: Value) -> Value {
    json!({"choices": [{"delta": delta}]})
}

fn finish(reason: &str) -> Value {
    json!({"choices": [{"delta": {}, "finish_reason": reason}]})
}

fn events(chunks: &[Value]) -> String {
    chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn streaming(body: impl IntoResponse) -> Response {
    ([("content-type", "text/event-stream")], body).into_response()
}

fn stream(chunks: &[Value]) -> Response {
    streaming(events(chunks) + "data: [DONE]\n\n")
}

fn fault(status: u16, message: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(json!({"error": {"message": message}}))).into_response()
}

fn tool(name: &str) -> Value {
    json!({"name": name, "input_schema": {"type": "object"}})
}
