//! A server inside a client command's own process, for when there is no other.

use std::io;
use std::net::Ipv4Addr;

use antiphon_server::Inspection;
use clap::Parser;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::{Config, backend};
use crate::config::Location;
use crate::terminal;

/// What `antiphon serve` would run, but on a free loopback port and without keys, a log or an inspector.
pub struct Embedded {
    url: String,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<io::Result<()>>,
}

/// The settings of `serve` when it is given no flag.
#[derive(Parser)]
struct Environment {
    #[command(flatten)]
    config: Config,
}

impl Embedded {
    pub async fn start(file: &Location) -> anyhow::Result<Self> {
        let config = Environment::try_parse_from(["serve"])?.config.with_file(file.load()?)?;
        terminal::note("Loading the model for this run. `antiphon serve` would keep it loaded.");
        let server = backend(config).await?.inspector(Inspection::Off);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let (stop, stopped) = oneshot::channel();
        let serving = tokio::spawn(server.serve(listener, async { _ = stopped.await }));
        Ok(Self { url, stop, serving })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Waits until cached prompts are on disk, where the next command finds them.
    pub async fn stop(self) -> anyhow::Result<()> {
        drop(self.stop);
        Ok(self.serving.await??)
    }
}
