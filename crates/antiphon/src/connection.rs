//! The flags that client commands share, and the server that they lead to.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use antiphon_client::{ApiVersion, Client};
use anyhow::{Context, bail};

use crate::config::Location;
use crate::serve::{DEFAULT_PORT, Embedded};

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
        if let Some(client) = self.named()? {
            return Ok(client);
        }
        match probe()? {
            (address, true) => self.local(&format!("http://{address}")),
            (address, false) => bail!(
                "no server is running on {address}. Start one with `antiphon serve`, \
                 name another with --base-url, or set ANTHROPIC_API_KEY to use Anthropic's"
            ),
        }
    }

    /// Like [`Connection::client`], but where there is no server one runs for as long as `work` does.
    pub async fn with_client<T>(
        &self,
        file: &Location,
        work: impl AsyncFnOnce(Client) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        match self.named()? {
            Some(client) => work(client).await,
            None => with_local_server(file, async |url| work(self.local(url)?).await).await,
        }
    }

    fn named(&self) -> anyhow::Result<Option<Client>> {
        Ok(Client::configured(self.base_url.as_deref(), self.api_key.as_deref())?.map(|it| self.adjust(it)))
    }

    /// Only used when there is no key, so a key never goes to whatever happens to listen on the port.
    fn local(&self, url: &str) -> anyhow::Result<Client> {
        Ok(self.adjust(Client::new(url, Client::NO_KEY)?))
    }

    fn adjust(&self, mut client: Client) -> Client {
        if let Some(retries) = self.retries {
            client = client.max_retries(retries);
        }
        if let Some(limit) = self.timeout.map(Duration::from_secs) {
            client = client.timeout(limit).idle_timeout(limit);
        }
        self.beta.iter().fold(client.api_version(self.api_version), Client::beta)
    }
}

/// Gives `work` the URL of the server on this machine, which is started in this process if need be.
pub async fn with_local_server<T>(
    file: &Location,
    work: impl AsyncFnOnce(&str) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    if let (address, true) = probe()? {
        return work(&format!("http://{address}")).await;
    }
    let server = Embedded::start(file).await?;
    let outcome = work(server.url()).await;
    server.stop().await?;
    outcome
}

/// Where a local server would be, and whether anything listens there.
fn probe() -> anyhow::Result<(SocketAddr, bool)> {
    let port = match std::env::var("ANTIPHON_PORT") {
        Ok(port) => {
            port.parse().with_context(|| format!("ANTIPHON_PORT is {port:?}, which is not a port"))?
        }
        Err(_) => DEFAULT_PORT,
    };
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    Ok((address, TcpStream::connect_timeout(&address, PROBE_TIMEOUT).is_ok()))
}
