//! Servers with several sources, in front of upstreams that each test answers by hand.

mod fleet;
mod relay;

use std::io;

use antiphon_server::{Catalog, Database, Grant, Keys, Relay, Server};
use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::stream;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::fake::Rig;
use crate::http::Http;

const CLAUDE: &str = "claude-sonnet-5-6";

/// A server of the Messages API that does only what the test says.
struct Upstream {
    url: String,
    calls: Mutex<mpsc::Receiver<Call>>,
}

/// A request that has reached an [`Upstream`].
struct Call {
    uri: String,
    headers: HeaderMap,
    body: String,
    answer: oneshot::Sender<Response>,
}

impl Upstream {
    async fn new() -> Self {
        let (sender, calls) = mpsc::channel(8);
        let router = Router::new().fallback(async move |request: Request| {
            let ((parts, body), (answer, answered)) = (request.into_parts(), oneshot::channel());
            let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
            _ = sender.send(Call { uri: parts.uri.to_string(), headers: parts.headers, body, answer }).await;
            answered.await.unwrap_or_else(|_| Response::default())
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { url, calls: Mutex::new(calls) }
    }

    fn relay(&self, key: Option<&str>) -> Relay {
        Relay::anthropic(&self.url, key).unwrap()
    }

    async fn call(&self) -> Call {
        self.calls.lock().await.recv().await.unwrap()
    }

    /// Lets `answer` deal with the call that `sending` leads to.
    async fn taking<T>(
        &self,
        sending: impl Future<Output = crate::http::Response>,
        answer: impl AsyncFnOnce(Call) -> T,
    ) -> (crate::http::Response, T) {
        tokio::join!(sending, async { answer(self.call().await).await })
    }

    async fn is_idle(&self) -> bool {
        self.calls.lock().await.is_empty()
    }
}

impl Call {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    fn respond(self, status: u16, headers: &[(&str, &str)], body: impl Into<Body>) {
        let response = headers
            .iter()
            .fold(Response::builder().status(status), |it, (name, value)| it.header(*name, *value));
        self.answer.send(response.body(body.into()).unwrap()).unwrap();
    }

    fn json(self, status: u16, body: &Value) {
        self.respond(status, &[JSON], body.to_string());
    }

    /// Begins a stream, which ends when the result is dropped.
    async fn stream(self, opening: &str) -> mpsc::Sender<io::Result<Bytes>> {
        let (sender, mut chunks) = mpsc::channel(1);
        sender.send(Ok(opening.to_owned().into())).await.unwrap();
        let body = Body::from_stream(stream::poll_fn(move |task| chunks.poll_recv(task)));
        self.respond(200, &[("content-type", "text/event-stream")], body);
        sender
    }
}

const JSON: (&str, &str) = ("content-type", "application/json");

fn message() -> Value {
    let usage = json!({"input_tokens": 5, "cache_read_input_tokens": 700, "output_tokens": 1});
    json!({"id": "msg_1", "type": "message", "role": "assistant", "model": CLAUDE, "content": [], "usage": usage})
}

fn error(kind: &str) -> Value {
    json!({"type": "error", "error": {"type": kind, "message": "As the upstream put it"}, "request_id": "req_up"})
}

fn event(event: Value) -> String {
    format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())
}

fn start() -> String {
    event(json!({"type": "message_start", "message": message()}))
}

async fn serve(catalog: impl Into<Catalog>) -> Http {
    Rig::with(|_| Server::new(catalog)).await.http
}

/// A server with one stored key, and a caller who holds it.
async fn serve_for(grant: Grant, catalog: impl Into<Catalog>) -> (Http, TempDir) {
    let folder = TempDir::new().unwrap();
    let keys = Keys::open(Database::open(folder.path()).unwrap(), None).await.unwrap();
    let (_, secret) = keys.create(Grant { name: "test".into(), ..grant }).await.unwrap();
    (Rig::with(|_| Server::new(catalog).keys(keys)).await.http.with("x-api-key", &secret), folder)
}

/// A relay to a port that nothing listens on.
async fn dead_relay() -> Relay {
    let address = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    Relay::anthropic(&format!("http://{address}"), Some("key")).unwrap()
}
