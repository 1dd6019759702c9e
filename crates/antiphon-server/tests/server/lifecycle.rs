//! Long waits, callers who leave or dawdle, and shutting down.

use std::sync::atomic::Ordering;
use std::time::Duration;

use antiphon_protocol::{ApiError, Piece, Request};
use antiphon_server::backend::{Backend, Prompt, Step};
use antiphon_server::{Model, Server};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::fake::{MODEL, Rig};
use crate::http::{Http, ask, logged, outline, skip};

#[tokio::test]
async fn a_waiting_stream_starts_at_once_and_pings() {
    let (_work, response) = Rig::new().await.begin(&ask(MODEL, json!({"stream": true}))).await;
    let mut response = response.await.unwrap();
    assert_eq!(response.event().await.unwrap()["type"], "message_start");
    for _ in 0..3 {
        skip(3).await;
        assert_eq!(response.event().await, Some(json!({"type": "ping"})));
    }
}

#[tokio::test]
async fn a_crashed_backend_fails_the_health_check() {
    struct Crashed;

    impl Backend for Crashed {
        fn models(&self) -> Vec<Model> {
            Vec::new()
        }

        fn prepare(&self, _: &Request, _: &Model) -> Result<Box<dyn Prompt>, ApiError> {
            Err(ApiError::internal("crashed"))
        }

        fn has_crashed(&self) -> bool {
            true
        }
    }
    let health = Http::serve(Server::new(Crashed)).await.get("/health").await;
    assert_eq!(health.refused(500, "api_error").await, "A model has crashed. Restart the server.");
}

#[tokio::test]
async fn hanging_up_cancels_the_work_and_is_logged() {
    let rig = Rig::new().await;
    for (stream, started) in [(false, false), (false, true), (true, false), (true, true)] {
        let user = format!("leaver-{stream}-{started}");
        let (work, response) =
            rig.begin(&ask(MODEL, json!({"stream": stream, "metadata": {"user_id": user}}))).await;
        if started {
            work.send(Step::Started { reused: 0 }).await;
            work.say("Half").await;
        }
        response.abort();
        drop(response.await);
        // Shorter than the time to a ping, whose failure would also give the caller away.
        timeout(Duration::from_secs(2), work.steps.closed()).await.unwrap();
        assert!(logged(&user).contains(" disconnected "));
    }
}

#[tokio::test]
async fn a_caller_who_does_not_read_holds_the_backend_back() {
    const CHUNK: usize = 64 << 10;
    // Far more than the sockets' buffers hold.
    const TOO_MUCH: usize = 128 << 20;

    let (work, response) = Rig::new().await.begin(&ask(MODEL, json!({"stream": true}))).await;
    let _unread = response.await.unwrap();
    let (piece, mut sent) = (Step::Piece(Piece::Text("x".repeat(CHUNK))), 0);
    while timeout(Duration::from_millis(200), work.send(piece.clone())).await.is_ok() {
        sent += CHUNK;
        assert!(sent < TOO_MUCH);
    }
}

#[tokio::test]
async fn shutdown_lets_short_replies_finish_and_ends_long_ones_with_an_error() {
    let rig = Rig::new().await;
    let _idle = TcpStream::connect(&rig.http.address).await.unwrap();
    let (short, finishing) = rig.begin(&ask(MODEL, json!({}))).await;
    let (plain, refused) = rig.begin(&ask(MODEL, json!({}))).await;
    let (long, interrupted) = rig.begin(&ask(MODEL, json!({"stream": true}))).await;
    rig.stop.cancel();
    short.answer(0).await;
    assert_eq!(finishing.await.unwrap().ok().await["stop_reason"], "end_turn");
    assert!(TcpStream::connect(&rig.http.address).await.is_err());
    assert!(!rig.shut_down.load(Ordering::SeqCst));

    skip(3).await;
    let events = interrupted.await.unwrap().events().await;
    assert_eq!(outline(&events), "message_start error");
    assert_eq!(events[1]["error"]["type"], "overloaded_error");
    refused.await.unwrap().refused(529, "overloaded_error").await;
    rig.served.await.unwrap().unwrap();
    assert!(plain.steps.is_closed() && long.steps.is_closed() && rig.shut_down.load(Ordering::SeqCst));
}

#[tokio::test]
async fn the_router_can_be_mounted_under_a_prefix() {
    let api = antiphon_server::Script::new().says("Hello").into_server().router();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let http = crate::http::Http::new(&listener.local_addr().unwrap().to_string());
    tokio::spawn(axum::serve(listener, axum::Router::new().nest("/llm", api)).into_future());
    let message =
        http.send("POST", "/llm/v1/messages", ask("script", json!({})).to_string()).await.ok().await;
    assert_eq!(message["content"][0]["text"], "Hello");
    http.get("/llm/other").await.refused(404, "not_found_error").await;
}
