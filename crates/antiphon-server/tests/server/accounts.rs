//! A server with a data folder, beside the handles that `antiphon keys` and `antiphon usage` would have.

use std::num::NonZeroU64;
use std::time::Duration;

use antiphon_server::{Database, Grant, Key, Keys, Limits, Server};
use serde_json::json;
use tempfile::TempDir;

use crate::fake::{MODEL, Rig};
use crate::http::{Http, Response, ask};

pub struct Site {
    pub rig: Rig,
    pub database: Database,
    pub keys: Keys,
    pub folder: TempDir,
}

impl Site {
    pub async fn new() -> Self {
        Self::start(TempDir::new().unwrap(), None, |server| server).await
    }

    /// With the key `operator` in its settings.
    pub async fn keyed() -> Self {
        Self::start(TempDir::new().unwrap(), None, |server| server.api_key("operator")).await
    }

    pub async fn start(
        folder: TempDir,
        redis: Option<&str>,
        configure: impl FnOnce(Server) -> Server,
    ) -> Self {
        let [database, served] = [(); 2].map(|()| Database::open(folder.path()).unwrap());
        let followed = Keys::open(served.clone(), redis).await.unwrap();
        let rig = Rig::with(|server| configure(server.database(served).keys(followed))).await;
        Self { rig, keys: Keys::open(database.clone(), redis).await.unwrap(), database, folder }
    }

    pub async fn stop(self) -> TempDir {
        self.rig.stop.cancel();
        self.rig.served.await.unwrap().unwrap();
        self.folder
    }

    pub async fn key(&self, grant: Grant) -> (Key, Http) {
        let (key, secret) = self.keys.create(grant).await.unwrap();
        (key, self.holding(&secret))
    }

    pub fn holding(&self, secret: &str) -> Http {
        self.rig.http.with("x-api-key", secret)
    }

    /// One input token, and two of output.
    pub async fn ask(&self, http: &Http) -> Response {
        self.rig.answering(http.post(&ask(MODEL, json!({}))), 0).await
    }
}

/// Zero stands for no limit.
pub fn limited(requests: u64, input_tokens: u64, output_tokens: u64) -> Grant {
    let [requests, input_tokens, output_tokens] =
        [requests, input_tokens, output_tokens].map(NonZeroU64::new);
    Grant { limits: Limits { requests, input_tokens, output_tokens }, ..Grant::default() }
}

/// Waits for a server's next look at its stores.
pub async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..500 {
        if holds().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    assert!(holds().await, "not within ten seconds");
}

pub async fn becomes(http: &Http, status: u16) {
    eventually(async || http.get("/v1/models").await.status == status).await;
}
