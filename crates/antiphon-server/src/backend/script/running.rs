//! A script that is being served inside a test's own process.

use std::io;
use std::net::Ipv4Addr;

use antiphon_protocol::Request;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::stage::Stage;
use super::{Received, Reply};
use crate::Server;

/// A running [`Script`](super::Script). Dropping it closes its port and its connections.
pub struct ScriptServer {
    url: String,
    stage: Stage,
    _task: AbortOnDropHandle<io::Result<()>>,
}

impl ScriptServer {
    pub(super) async fn start(stage: Stage, server: Server) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let task = tokio::spawn(server.serve(listener, std::future::pending()));
        Ok(Self { url, stage, _task: AbortOnDropHandle::new(task) })
    }

    /// The base URL. Any key is accepted there.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// A client's handle on the current Sonnet, whose rules the server then applies.
    pub fn model(&self) -> antiphon_client::Model {
        antiphon_client::Client::new(&self.url, "test-key")
            .expect("the URL is ours")
            .model("claude-sonnet-5-6")
    }

    /// The requests for a message so far, in order, including those that were refused.
    pub fn requests(&self) -> Vec<Request> {
        let messages = self.received().into_iter().filter(|received| received.path == "/v1/messages");
        messages.filter_map(|received| Request::deserialize(received.body).ok()).collect()
    }

    /// Everything that was posted so far, with its headers.
    pub fn received(&self) -> Vec<Received> {
        self.stage.received()
    }

    /// How many more requests the script will answer.
    pub fn remaining(&self) -> u64 {
        self.stage.remaining()
    }

    /// Adds an answer to the end of the script.
    pub fn push(&self, reply: Reply) {
        self.stage.add(vec![reply]);
    }
}
