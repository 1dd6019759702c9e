//! `antiphon count`: the size of a prompt, as the server counts it.

use std::path::PathBuf;

use crate::connection::Connection;
use crate::question::Question;
use crate::{input, terminal};

/// Count the tokens of a prompt, without generating anything
#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon count < README.md
  antiphon count --request body.json")]
pub struct Args {
    #[command(flatten)]
    question: Question,
    /// Count a request body instead, with the model that it names; - for stdin
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "system", "file", "schema", "effort"])]
    request: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.connection.client()?;
    let call = match &args.request {
        Some(path) => client.call(input::json(path, "a request")?),
        None => args.question.call(&args.question.model(&client), args.question.prompt()?)?,
    };
    Ok(terminal::print_json(&call.count_tokens().await?)?)
}
