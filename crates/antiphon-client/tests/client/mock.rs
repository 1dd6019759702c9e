//! A server that gives fixed HTTP responses in turn, and keeps the requests.

use std::sync::{Arc, Mutex};

use antiphon_client::Client;
use axum::http::Request;
use axum::response::Response;
use serde_json::{Value, json};

pub const KEY: &str = "sk-secret";

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<Request<String>>>>,
}

impl Mock {
    pub async fn start(responses: impl IntoIterator<Item = Response<String>>) -> Self {
        Self::binary(responses.into_iter().map(|response| response.map(String::into_bytes))).await
    }

    pub async fn binary(responses: impl IntoIterator<Item = Response<Vec<u8>>>) -> Self {
        let responses: Arc<Vec<_>> = Arc::new(responses.into_iter().collect());
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let seen = Arc::clone(&requests);
        let answer = async move |parts, body: String| {
            let mut seen = seen.lock().unwrap();
            seen.push(Request::from_parts(parts, body));
            responses[seen.len() - 1].clone().map(axum::body::Body::from)
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self { url, requests }
    }

    pub fn client(&self) -> Client {
        Client::new(&self.url, KEY).unwrap()
    }

    pub fn requests(&self) -> Vec<Request<String>> {
        self.requests.lock().unwrap().clone()
    }

    pub fn uris(&self) -> Vec<String> {
        self.requests().iter().map(|request| request.uri().to_string()).collect()
    }
}

pub fn response(status: u16, headers: &[(&str, &str)], body: impl ToString) -> Response<String> {
    let builder = headers.iter().fold(Response::builder(), |it, (name, value)| it.header(*name, *value));
    builder.status(status).body(body.to_string()).unwrap()
}

pub fn message(content: Value) -> Value {
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    json!({"id": "m", "type": "message", "role": "assistant", "model": "m", "content": content, "usage": usage})
}
