//! `antiphon send`: a request body goes out untouched, and the whole message comes back.

use std::path::PathBuf;

use crate::connection::Connection;
use crate::{input, terminal};

/// Send a request body as it is, and print the final message as JSON
#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon send body.json | jq .usage
  jq '.max_tokens = 50' body.json | antiphon send --base-url http://gpu-box:8787 -")]
pub struct Args {
    /// The request body, or - for stdin
    file: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.connection.client()?;
    let message = client.send_json(input::text(&args.file)?).await?;
    Ok(terminal::print_json(&message)?)
}
