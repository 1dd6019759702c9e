//! `antiphon serve`: turns settings into a running server.

mod config;
mod embedded;
mod local;
mod signal;

use std::io::{self, IsTerminal, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use antiphon_protocol::ModelTable;
use antiphon_server::{Script, Server, check_exposure};
use anyhow::Context;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};
use tracing_subscriber::EnvFilter;

pub use self::config::Config;
pub use self::embedded::Embedded;
use crate::config::{Location, read};

const DEFAULT_HOST: &str = "127.0.0.1";
pub const DEFAULT_PORT: u16 = 8787;
/// Connections that may wait to be accepted. Past the usual 128, each of a burst would lose a second.
const BACKLOG: u32 = 4096;

#[derive(clap::Args)]
#[command(after_help = "Flags come first, then the environment, then the `serve` table of the config file.")]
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

    // Loading a model can take minutes, so a busy port has to be found first.
    let (host, port) = (config.host.as_deref().unwrap_or(DEFAULT_HOST), config.port.unwrap_or(DEFAULT_PORT));
    let listener = bind(host, port, !keys.is_empty()).await;
    let listener = listener.with_context(|| format!("cannot listen on {host} port {port}"))?;
    let server = backend(config).await?;
    let server = keys.iter().fold(server, |server, key| server.api_key(key));

    let stop = signal::stop().context("cannot listen for signals")?;
    let model = server.default_model().unwrap_or_default();
    // A server whose output nobody reads is still a server.
    _ = write!(io::stdout(), "{}", greeting(listener.local_addr()?, model, !keys.is_empty()));
    Ok(server.serve(listener, stop).await?)
}

async fn backend(mut config: Config) -> anyhow::Result<Server> {
    let aliases = config.alias.take().unwrap_or_default();
    let server = match &config.script {
        Some(path) => script(path, config.model_table.as_deref())?,
        None => tokio::task::spawn_blocking(move || local::load(&config)).await??,
    };
    Ok(aliases.into_iter().fold(server, Server::alias))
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

fn script(path: &Path, model_table: Option<&Path>) -> anyhow::Result<Server> {
    let mut script = Script::from_json(read(path)?).with_context(|| path.display().to_string())?;
    if let Some(path) = model_table {
        let table = ModelTable::builtin().extended(&read(path)?);
        script = script.models(table.with_context(|| path.display().to_string())?);
    }
    Ok(script.into_server())
}

/// The first line ends with the URL, for programs that asked for any free port.
fn greeting(mut address: SocketAddr, model: &str, has_keys: bool) -> String {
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
    let body = json!({"model": model, "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]});
    format!(
        "Serving {} at http://{address}\nTry it{hint}:\n  curl 'http://{address}/v1/messages'{key} \
         -H 'anthropic-version: 2023-06-01' -H 'content-type: application/json' -d '{}'\n",
        model.escape_debug(),
        body.to_string().replace('\'', r"'\''"),
    )
}
