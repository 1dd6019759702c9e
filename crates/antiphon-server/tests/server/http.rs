//! A bare HTTP client that retries nothing and repairs nothing.

use std::io;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::http::{HeaderMap, HeaderName, Request};
use futures_util::StreamExt;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone)]
pub struct Http {
    pub address: String,
    headers: HeaderMap,
}

/// Dropping it closes the connection.
pub struct Response {
    pub status: u16,
    headers: HeaderMap,
    body: BodyDataStream,
    unread: Vec<u8>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

/// A small request with `fields` added or replaced.
pub fn ask(model: &str, fields: Value) -> Value {
    let mut body =
        json!({"model": model, "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]});
    body.as_object_mut().unwrap().extend(serde_json::from_value::<serde_json::Map<_, _>>(fields).unwrap());
    body
}

/// Moves the server's timers on, without waiting.
pub async fn skip(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

impl Http {
    pub fn new(url: &str) -> Self {
        LazyLock::force(&LOG);
        let address = url.trim_start_matches("http://");
        let bare = Self { address: address.into(), headers: HeaderMap::new() };
        bare.with("host", address).with("anthropic-version", "2023-06-01")
    }

    /// Serves until the test ends.
    pub async fn serve(server: antiphon_server::Server) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let http = Self::new(&listener.local_addr().unwrap().to_string());
        tokio::spawn(server.serve(listener, std::future::pending()));
        http
    }

    pub fn with(&self, name: &'static str, value: &str) -> Self {
        let mut http = self.clone();
        http.headers.insert(HeaderName::from_static(name), value.parse().unwrap());
        http
    }

    pub fn without(&self, name: &str) -> Self {
        let mut http = self.clone();
        http.headers.remove(name);
        http
    }

    pub async fn get(&self, path: &str) -> Response {
        self.send("GET", path, Body::empty()).await
    }

    pub async fn post(&self, body: &Value) -> Response {
        self.send("POST", "/v1/messages", body.to_string()).await
    }

    pub async fn count(&self, mut body: Value) -> Response {
        body.as_object_mut().unwrap().remove("max_tokens");
        self.send("POST", "/v1/messages/count_tokens", body.to_string()).await
    }

    pub async fn send(&self, method: &str, path: &str, body: impl Into<Body>) -> Response {
        let socket = TokioIo::new(TcpStream::connect(&self.address).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let mut request = Request::builder().method(method).uri(path).body(body.into()).unwrap();
        *request.headers_mut() = self.headers.clone();
        let (parts, body) = sender.send_request(request).await.unwrap().into_parts();
        let body = Body::new(body).into_data_stream();
        Response {
            status: parts.status.as_u16(),
            headers: parts.headers,
            body,
            unread: Vec::new(),
            _connection,
        }
    }
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn id(&self) -> String {
        self.header("request-id").unwrap().into()
    }

    pub async fn try_json(mut self) -> Result<Value, axum::Error> {
        assert_eq!(self.header("content-type"), Some("application/json"));
        while let Some(chunk) = self.body.next().await {
            self.unread.extend(chunk?);
        }
        Ok(serde_json::from_slice(&self.unread).unwrap())
    }

    pub async fn text(mut self) -> String {
        while let Some(chunk) = self.body.next().await {
            self.unread.extend(chunk.unwrap());
        }
        String::from_utf8(self.unread).unwrap()
    }

    pub async fn ok(self) -> Value {
        let (status, body) = (self.status, self.try_json().await.unwrap());
        assert_eq!(status, 200, "{body}");
        body
    }

    /// Checks the status and the envelope, and returns the message.
    pub async fn refused(self, status: u16, kind: &str) -> String {
        let (got, id, body) = (self.status, self.id(), self.try_json().await.unwrap());
        assert_eq!((got, &body["error"]["type"]), (status, &json!(kind)), "{body}");
        assert_eq!((&body["type"], &body["request_id"]), (&json!("error"), &json!(id)));
        body["error"]["message"].as_str().unwrap().into()
    }

    pub async fn invalid(self) -> String {
        self.refused(400, "invalid_request_error").await
    }

    /// The next event; `{"type": "cut"}` if the connection breaks, and `None` at a clean end.
    pub async fn event(&mut self) -> Option<Value> {
        assert_eq!(self.header("content-type"), Some("text/event-stream"));
        let end = loop {
            if let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") {
                break end;
            }
            match self.body.next().await? {
                Ok(chunk) => self.unread.extend(chunk),
                Err(_) => return Some(json!({"type": "cut"})),
            }
        };
        let frame = String::from_utf8(self.unread.drain(..end + 2).collect()).unwrap();
        let (name, data) = frame.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let event: Value = serde_json::from_str(data).unwrap();
        assert_eq!(event["type"], name);
        Some(event)
    }

    /// The remaining events, without pings.
    pub async fn events(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.event().await {
            events.extend((event["type"] != "ping").then_some(event));
        }
        events
    }
}

/// The types of some events, with runs of one type made one.
pub fn outline(events: &[Value]) -> String {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types.join(" ")
}

/// Input tokens as uncached, written and read.
pub fn split(usage: &Value) -> [u64; 3] {
    ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]
        .map(|key| usage[key].as_u64().unwrap())
}

/// The log of every test, since a subscriber belongs to the process.
static LOG: LazyLock<Mutex<Vec<u8>>> = LazyLock::new(|| {
    tracing_subscriber::fmt().with_ansi(false).with_writer(|| LogWriter).init();
    Mutex::default()
});

struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn whole_log() -> String {
    String::from_utf8(LOG.lock().unwrap().clone()).unwrap()
}

/// The one line of the log that holds `text`.
pub fn logged(text: &str) -> String {
    let log = whole_log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains(text)).collect();
    assert_eq!(lines.len(), 1, "{lines:?}");
    lines[0].into()
}
