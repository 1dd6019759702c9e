//! The flags that client commands share, and the server that they lead to.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use antiphon_client::{ApiVersion, Client};
use anyhow::{Context, bail};

use crate::serve::DEFAULT_PORT;

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server, without /v1 [default: $ANTHROPIC_BASE_URL; with a key, Anthropic; else a local server]
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The API key [default: $ANTHROPIC_API_KEY, or $ANTHROPIC_AUTH_TOKEN]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The anthropic-version header
    #[arg(long, value_name = "DATE", default_value_t)]
    api_version: ApiVersion,
    /// The anthropic-beta header: names with commas between them
    #[arg(long, value_name = "LIST")]
    beta: Vec<String>,
    /// How often a failed request is sent again [default: 2]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// How long to wait for a reply, or for more of a stream [default: 600 and 300]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    timeout: Option<u64>,
}

impl Connection {
    pub fn client(&self) -> anyhow::Result<Client> {
        let mut client = match Client::configured(self.base_url.as_deref(), self.api_key.as_deref())? {
            Some(client) => client,
            None => local_server()?,
        };
        if let Some(retries) = self.retries {
            client = client.max_retries(retries);
        }
        if let Some(limit) = self.timeout.map(Duration::from_secs) {
            client = client.timeout(limit).idle_timeout(limit);
        }
        Ok(self.beta.iter().fold(client.api_version(self.api_version), Client::beta))
    }
}

/// Only looked for when there is no key, so a key never goes to whatever happens to listen there.
fn local_server() -> anyhow::Result<Client> {
    let port = match std::env::var("ANTIPHON_PORT") {
        Ok(port) => {
            port.parse().with_context(|| format!("ANTIPHON_PORT is {port:?}, which is not a port"))?
        }
        Err(_) => DEFAULT_PORT,
    };
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    if TcpStream::connect_timeout(&address, PROBE_TIMEOUT).is_err() {
        bail!(
            "no server is running on {address}. Start one with `antiphon serve`, \
             name another with --base-url, or set ANTHROPIC_API_KEY to use Anthropic's"
        );
    }
    Ok(Client::new(&format!("http://{address}"), Client::NO_KEY)?)
}
