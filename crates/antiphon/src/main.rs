//! The `antiphon` command. Each subcommand is a module with its own `Args` and `run`.

mod accounts;
mod agent;
mod ask;
mod batch;
mod check;
mod completions;
mod config;
mod connection;
mod count;
mod input;
mod launch;
#[cfg(test)]
mod manual_tests;
mod profile;
mod pull;
mod question;
mod send;
mod serve;
mod shell;
mod terminal;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser};

use crate::terminal::forgive_closed_pipe;

/// The exit code when the server answered, but not with all that was asked for.
const INCOMPLETE: u8 = 3;

/// The Anthropic Messages API, both ends.
#[derive(Parser)]
#[command(name = "antiphon", version)]
#[command(after_help = "Examples:
  antiphon serve
  antiphon ask 'Why is the sky blue?'
  antiphon launch claude

Each command's --help has more.")]
enum Command {
    /// Serve the Messages API from local models, upstreams or a script
    Serve(Box<serve::Args>),
    Keys(Box<accounts::keys::Args>),
    Usage(accounts::usage::Args),
    /// Download and convert a model, and print the path of its GGUF file
    Pull(pull::Args),
    /// Say, offline, whether the hosted API would accept a request, and what it would cache
    Check(check::Args),
    Ask(Box<ask::Args>),
    Send(send::Args),
    Count(Box<count::Args>),
    Batch(batch::Args),
    Agent(Box<agent::Args>),
    /// Run another agent on a local model
    Launch(launch::Args),
    Completions(completions::Args),
    /// Run one of the agent's shell commands
    #[command(hide = true)]
    Supervise {
        script: String,
    },
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve(args) => block_on(serve::run(*args))?,
            Self::Keys(args) => block_on(accounts::keys::run(*args)).or_else(forgive_closed_pipe)?,
            Self::Usage(args) => block_on(accounts::usage::run(args)).or_else(forgive_closed_pipe)?,
            Self::Pull(args) => pull::run(&args)?,
            Self::Check(args) => return Ok(check::run(&args)),
            Self::Ask(args) => return block_on(ask::run(*args)).or_else(forgive_closed_pipe),
            Self::Send(args) => block_on(send::run(args)).or_else(forgive_closed_pipe)?,
            Self::Count(args) => block_on(count::run(*args)).or_else(forgive_closed_pipe)?,
            Self::Batch(args) => return block_on(batch::run(args)).or_else(forgive_closed_pipe),
            Self::Agent(args) => return block_on(agent::run(*args)).or_else(forgive_closed_pipe),
            Self::Launch(args) => return block_on(launch::run(args)),
            Self::Completions(args) => {
                completions::run(&args, Self::command()).or_else(forgive_closed_pipe)?
            }
            Self::Supervise { script } => return Ok(shell::supervise(&script)),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn main() -> ExitCode {
    Command::parse().run().unwrap_or_else(|error| {
        terminal::note(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

/// Runs an async command. The others start no runtime.
fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the async runtime")?;
    let outcome = runtime.block_on(command);
    // Blocking work that the command abandoned, such as a download, must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The arguments of `antiphon` in a line of shell.
    fn arguments(example: &str) -> Vec<&str> {
        let pieces = example[example.find("antiphon").unwrap()..].split('\'').enumerate();
        let words = pieces.flat_map(|(index, piece)| match index % 2 {
            0 => piece.split([' ', ')']).filter(|word| !word.is_empty()).collect(),
            _ => vec![piece],
        });
        words.take_while(|word| !["|", "<", ">", "#"].contains(word)).collect()
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let root = Command::command();
        for command in root.get_subcommands().filter(|it| !it.is_hide_set()).chain([&root]) {
            let help = command.get_after_help().map_or_default(ToString::to_string);
            let examples = help.lines().skip_while(|line| *line != "Examples:").skip(1);
            let examples: Vec<_> = examples.take_while(|line| !line.is_empty()).collect();
            assert!(!examples.is_empty(), "{} has no examples", command.get_name());
            for example in examples {
                let fault = Command::try_parse_from(arguments(example)).err();
                assert!(fault.is_none(), "{example}: {}", fault.unwrap());
            }
        }
    }
}
