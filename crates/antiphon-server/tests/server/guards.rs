//! Keys, foreign callers, odd routes and odd bodies.

use std::io::{ErrorKind, Write};

use antiphon_server::Script;
use axum::body::Body;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::fake::{MODEL, Rig};
use crate::http::{ask, skip};

#[tokio::test]
async fn either_header_carries_a_key_on_every_route() {
    let rig = Rig::with(|server| server.api_key("one").api_key("two")).await;
    let body = ask(MODEL, json!({}));
    let bearer = rig.http.with("authorization", "Bearer two");
    for http in [rig.http.with("x-api-key", "one"), bearer.with("x-api-key", ""), bearer.clone()] {
        rig.answering(http.post(&body), 0).await.ok().await;
        http.count(body.clone()).await.ok().await;
        http.get("/v1/models").await.ok().await;
        http.get("/v1/models/team/tiny").await.ok().await;
    }
    let wrong = [
        (rig.http.clone(), "x-api-key header is required"),
        (rig.http.with("authorization", "Basic one"), "x-api-key header is required"),
        (rig.http.with("authorization", "Bearer on"), "invalid x-api-key"),
        (bearer.with("x-api-key", "three"), "invalid x-api-key"),
    ];
    for (http, message) in wrong {
        for response in [http.post(&body).await, http.get("/v1/models").await, http.get("/other").await] {
            assert_eq!(response.header("x-should-retry"), Some("false"));
            assert_eq!(response.refused(401, "authentication_error").await, message);
        }
        assert_eq!(http.get("/health").await.ok().await, json!({"status": "ok"}));
    }
}

#[tokio::test]
async fn without_keys_only_this_machine_is_answered() {
    let (open, keyed) = (Rig::new().await, Rig::with(|server| server.api_key("key")).await);
    let local = [
        ("host", "LOCALHOST:1"),
        ("host", "[::1]:8787"),
        ("origin", "http://localhost:3000"),
        ("x-api-key", "anything"),
    ];
    for (name, value) in local {
        open.http.with(name, value).get("/v1/models").await.ok().await;
    }
    let foreign = [
        ("host", "example.com"),
        ("host", "localhost.example.com"),
        ("host", "127.0.0.1.example.com:8787"),
        ("origin", "https://example.com"),
        ("origin", "http://localhost@example.com"),
        ("origin", "null"),
    ];
    for (name, value) in foreign {
        let message =
            open.http.with(name, value).get("/v1/models").await.refused(403, "permission_error").await;
        assert!(message.starts_with(name) && message.contains(value), "{message}");
        keyed.http.with("x-api-key", "key").with(name, value).get("/v1/models").await.ok().await;
    }
}

#[tokio::test]
async fn a_server_without_keys_refuses_to_face_the_network() {
    let listener = TcpListener::bind("0.0.0.0:0").await.unwrap();
    let served = Script::new().into_server().serve(listener, async {}).await;
    assert_eq!(served.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[tokio::test]
async fn every_rejection_has_the_envelope_and_a_fresh_id() {
    let http = Rig::new().await.http;
    let (first, second) = (http.get("/v1/other").await, http.get("/").await);
    assert!(first.id().starts_with("req_") && first.id() != second.id());
    assert_eq!(first.refused(404, "not_found_error").await, "Not found");
    for (method, path, allowed) in [("GET", "/v1/messages", "POST"), ("DELETE", "/health", "GET,HEAD")] {
        let response = http.send(method, path, "").await;
        assert_eq!(response.header("allow"), Some(allowed));
        response.refused(405, "invalid_request_error").await;
    }
    http.get("/v1/models/%ff").await.invalid().await;
    assert!(
        http.send("POST", "/v1/messages", r#"{"model":"#).await.invalid().await.contains("not valid JSON")
    );
    for http in [http.without("anthropic-version"), http.with("anthropic-version", "2020")] {
        for response in [http.post(&ask(MODEL, json!({}))).await, http.get("/v1/models").await] {
            assert!(response.invalid().await.starts_with("anthropic-version: "));
        }
    }
    let panics = ask(MODEL, json!({"metadata": {"user_id": "panic"}}));
    http.post(&panics).await.refused(500, "api_error").await;
}

fn gzip(parts: &[&[u8]]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    parts.iter().for_each(|part| encoder.write_all(part).unwrap());
    encoder.finish().unwrap()
}

#[tokio::test]
async fn compressed_bodies_are_decoded_or_refused_by_code() {
    let rig = Rig::new().await;
    let (http, plain) = (rig.http.with("content-encoding", "gzip"), ask(MODEL, json!({})).to_string());
    let packed = gzip(&[plain.as_bytes()]);
    rig.answering(http.send("POST", "/v1/messages", packed.clone()), 0).await.ok().await;
    let faults = [
        (http.clone(), plain.into_bytes(), "request_body_encoding_invalid"),
        (http.clone(), packed[..packed.len() - 12].to_vec(), "request_body_encoding_invalid"),
        (http.with("content-encoding", "lzma"), packed, "request_body_encoding_unsupported"),
    ];
    for (http, body, code) in faults {
        let response = http.send("POST", "/v1/messages", body).await;
        assert_eq!(response.status, 400);
        assert_eq!(response.try_json().await.unwrap()["error"]["details"]["error_code"], code);
    }
}

#[tokio::test]
async fn the_size_limit_holds_for_the_declared_and_the_decoded_length() {
    let http = Rig::new().await.http;
    let never_sent = Body::from_stream(stream::pending::<std::io::Result<String>>());
    let declared = http.with("content-length", "140000000").send("POST", "/v1/messages", never_sent).await;
    let spaces = vec![b' '; 1 << 20];
    let bomb = gzip(&[&spaces[..]; 129]);
    let inflated = http.with("content-encoding", "gzip").send("POST", "/v1/messages", bomb).await;
    for response in [declared, inflated] {
        let message = response.refused(413, "request_too_large").await;
        assert_eq!(message, "Request exceeds the maximum allowed size of 128 MB");
    }
}

#[tokio::test]
async fn requests_that_stall_are_ended() {
    let http = Rig::new().await.http;
    let mut half_a_head = TcpStream::connect(&http.address).await.unwrap();
    half_a_head.write_all(b"POST /v1/messages HTTP/1.1\r\n").await.unwrap();
    let half_a_body = Body::from_stream(stream::iter([std::io::Result::Ok("{")]).chain(stream::pending()));
    let mut sending = std::pin::pin!(http.send("POST", "/v1/messages", half_a_body));
    let response = loop {
        tokio::select! {
            response = &mut sending => break response,
            _ = http.get("/health") => skip(121).await,
        }
    };
    response.refused(408, "invalid_request_error").await;
    assert_eq!(half_a_head.read(&mut [0; 64]).await.unwrap(), 0);
}
