//! `antiphon serve`: turns settings into a running server.

mod catalog;
mod config;
mod connections;
mod embedded;
mod local;
mod signal;

use std::io::{self, IsTerminal, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use antiphon_server::{INSPECTOR_PATH, Inspection, MAX_CONNECTIONS, Server, check_exposure};
use anyhow::Context;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};
use tracing_subscriber::EnvFilter;

pub use self::config::Config;
pub use self::embedded::Embedded;
use crate::accounts::Accounts;
use crate::config::Location;
use crate::input;

const DEFAULT_HOST: &str = "127.0.0.1";
pub const DEFAULT_PORT: u16 = 8787;
/// Connections that may wait to be accepted. Past the usual 128, each of a burst would lose a second.
const BACKLOG: u32 = 4096;

/// The model in the greeting's example, when the server has no default.
const EXAMPLE_MODEL: &str = "claude-sonnet-5-6";
const EXAMPLES: &str = "\
Examples:
  antiphon serve --model HuggingFaceTB/SmolLM2-360M-Instruct
  antiphon serve --openai http://gpu-1:8000/v1 --openai http://gpu-2:8000/v1
  antiphon serve --anthropic https://api.anthropic.com

Flags come first, then the environment, then the `serve` table of the config file.
Bedrock, Vertex AI, routes and fallbacks are set in that file.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    file: Location,
    #[command(flatten)]
    config: Config,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut config = args.config.with_file(args.file.load()?)?;
    let keys = config.api_key.take().unwrap_or_default();
    start_logging()?;
    let accounts = Accounts::open(config.data_dir.as_deref(), config.redis.as_deref()).await?;
    let has_keys = !keys.is_empty() || accounts.keys.are_required();

    // Loading a model can take minutes, so a busy port has to be found first.
    let (host, port) = (config.host.as_deref().unwrap_or(DEFAULT_HOST), config.port.unwrap_or(DEFAULT_PORT));
    let listener = bind(host, port, has_keys).await;
    let listener = listener.with_context(|| format!("cannot listen on {host} port {port}"))?;
    let table = input::model_table(config.model_table.as_deref())?;
    let prices = std::mem::take(&mut config.prices);
    let connections = config.max_connections.map_or(MAX_CONNECTIONS, usize::from);
    let inspection = config.inspector.unwrap_or_default();
    let server = backend(config).await?.database(accounts.database).keys(accounts.keys);
    let server = server.price_table(table).inspector(inspection);
    let server = server.max_connections(connections::make_room(connections));
    let server = prices.into_iter().fold(server, |server, (model, prices)| server.price(model, prices));
    let server = keys.iter().fold(server, |server, key| server.api_key(key));

    let stop = signal::stop().context("cannot listen for signals")?;
    let model = server.default_model();
    // A server whose output nobody reads is still a server.
    _ = write!(io::stdout(), "{}", greeting(listener.local_addr()?, model.as_deref(), has_keys, inspection));
    Ok(server.serve(listener, stop).await?)
}

async fn backend(config: Config) -> anyhow::Result<Server> {
    let server = Server::new(catalog::open(&config).await?);
    let server = config.batch_concurrency.into_iter().fold(server, Server::batch_concurrency);
    let quota = config.storage_quota_mib.map(|mib| mib.saturating_mul(1 << 20));
    let server = quota.into_iter().fold(server, Server::storage_quota);
    Ok(config.alias.into_iter().flatten().fold(server, Server::alias))
}

fn start_logging() -> anyhow::Result<()> {
    let filter = std::env::var("ANTIPHON_LOG").unwrap_or_else(|_| "warn,antiphon=info".into());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(filter).context("ANTIPHON_LOG")?)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    Ok(())
}

async fn bind(host: &str, port: u16, has_keys: bool) -> io::Result<TcpListener> {
    let addresses = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?;
    // `localhost` has an address of each kind, and more clients try IPv4.
    let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
    check_exposure(address, has_keys)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // This lets a restart take the port at once. On Windows it would let anyone take it.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// The first line ends with the URL, for programs that asked for any free port.
fn greeting(mut address: SocketAddr, model: Option<&str>, has_keys: bool, inspection: Inspection) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let (hint, key) = match has_keys {
        true => (", with your key in ANTIPHON_API_KEY", r#" -H "x-api-key: $ANTIPHON_API_KEY""#),
        false => ("", ""),
    };
    let inspector = match inspection {
        Inspection::Off => String::new(),
        _ => format!("See where its tokens go at http://{address}{INSPECTOR_PATH}\n"),
    };
    let example = model.unwrap_or(EXAMPLE_MODEL);
    let body =
        json!({"model": example, "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]});
    format!(
        "Serving {} at http://{address}\nTry it{hint}:\n  curl 'http://{address}/v1/messages'{key} \
         -H 'anthropic-version: 2023-06-01' -H 'content-type: application/json' -d '{}'\n{inspector}",
        model.unwrap_or("upstream models").escape_debug(),
        body.to_string().replace('\'', r"'\''"),
    )
}
