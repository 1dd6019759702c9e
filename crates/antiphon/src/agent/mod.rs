//! `antiphon agent`: a coding agent on the library's loop, in a terminal or as one command.

mod config;
mod conversation;
mod folder;
mod permission;
mod prompt;
mod repl;
mod saved;
mod setup;
mod tools;
mod ui;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;

use antiphon_agent::Client;
use anyhow::{Context, ensure};

pub use self::config::Config;
use self::conversation::{Audience, Conversation};
use self::folder::Folder;
use self::permission::Gate;
use self::saved::{Saved, Shelf};
use self::setup::Setup;
use self::ui::View;
use crate::config::Location;
use crate::connection::Connection;
use crate::{input, terminal};

/// Put a model to work in this folder
#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon agent
  antiphon agent 'Which port does the server listen on?'
  antiphon agent --allow write --allow-command 'cargo test' 'Fix the failing test'
  antiphon agent --continue")]
pub struct Args {
    /// Do this, print the answer and exit. What is piped in goes ahead of it
    task: Option<String>,
    /// Go on with this folder's latest conversation
    #[arg(short = 'c', long = "continue", conflicts_with = "resume")]
    latest: bool,
    /// Go on with one of this folder's conversations, or with the one in a file
    #[arg(long, value_name = "ID|FILE")]
    resume: Option<String>,
    /// Print each event as a line of JSON, and ask nothing
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    config: Config,
    #[command(flatten)]
    file: Location,
    #[command(flatten)]
    connection: Connection,
}

/// All that is known before a server is asked anything.
struct Start {
    config: Config,
    folder: Arc<Folder>,
    shelf: Shelf,
    resumed: Option<Saved>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let file = args.file.load()?;
    let config = args.config.over(file.agent, &file.folder)?;
    let data = crate::config::data_dir().context("this user has no data folder for conversations")?;
    let folder = Folder::new(&std::env::current_dir()?, args.file.candidates().chain([data.clone()]))?;
    let shelf = Shelf::new(&data, folder.root());
    let resumed = match &args.resume {
        Some(name) => Some(shelf.open(name)?),
        None => args.latest.then(|| shelf.latest()).transpose()?,
    };

    let interactive =
        args.task.is_none() && !args.json && io::stdin().is_terminal() && io::stdout().is_terminal();
    let task = if interactive { String::new() } else { input::prompt(args.task.as_deref())? };
    let unfinished = resumed.as_ref().is_some_and(Saved::is_unfinished);
    ensure!(interactive || unfinished || !task.is_empty(), "give a task, or pipe one in");

    let start = Start { config, folder: folder.into(), shelf, resumed };
    let work = async |client| match interactive {
        true => repl::run(start, client).await,
        false => headless(start, client, &task, args.json).await,
    };
    args.connection.with_client(&args.file, work).await
}

async fn headless(start: Start, client: Client, task: &str, json: bool) -> anyhow::Result<ExitCode> {
    let mut gate = Gate::new(Arc::clone(&start.folder), &start.config);
    let setup = Setup::prepare(client, start.config, start.folder).await?;
    let mut conversation = Conversation::new(&setup, start.resumed.map_or_else(|| start.shelf.create(), Ok)?);
    let mut audience = if json { Audience::Program } else { Audience::Person(View::new().into()) };
    let report = conversation.turn(task, &mut gate, &mut audience).await?;
    // A terminal has shown the answer already.
    if let Some(answer) = report.answer.as_ref().filter(|_| !json && !io::stdout().is_terminal()) {
        terminal::print_text(&format!("{}\n", answer.trim_end()))?;
    }
    Ok(report.status.exit_code())
}
