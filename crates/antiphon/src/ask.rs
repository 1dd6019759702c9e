//! `antiphon ask`: the answer on stdout as it comes, and everything else on stderr.

use std::process::ExitCode;

use antiphon_client::{Client, Message, Model, Reply, StopReason};

use crate::config::Location;
use crate::connection::Connection;
use crate::question::Question;
use crate::{INCOMPLETE, terminal};

/// Ask one question, and stream the answer
#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon ask 'Why is the sky blue?'
  git diff | antiphon ask 'Write a commit message'
  antiphon ask -f receipt.png --schema total.json 'What was paid?' | jq .total")]
pub struct Args {
    #[command(flatten)]
    question: Question,
    /// The longest answer, thinking included
    #[arg(long, value_name = "N", default_value_t = Model::DEFAULT_MAX_TOKENS)]
    max_tokens: u64,
    /// The sampling temperature, from 0 to 1. Recent Claude models refuse it
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Print the whole message as JSON instead of its text
    #[arg(long)]
    json: bool,
    /// Do not print usage and cost
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(args.temperature.is_none_or(f64::is_finite), "--temperature must be from 0 to 1");
    let prompt = args.question.prompt()?;
    args.connection.with_client(&args.location, async |client| ask(&args, &client, prompt).await).await
}

async fn ask(args: &Args, client: &Client, prompt: String) -> anyhow::Result<ExitCode> {
    let model = args.question.model(client);
    let call = args.question.call(&model, prompt)?.max_tokens(args.max_tokens);
    let mut reply = call.with(|request| request.temperature = args.temperature).stream().await?;
    if !args.json {
        print_answer(&mut reply).await?;
    }
    let message = reply.finish().await?;
    if args.json {
        terminal::print_json(&message)?;
    }
    if !args.quiet {
        terminal::note(&usage_line(&message, model.cost(&message)));
    }
    let why = match &message.stop_reason {
        None | Some(StopReason::EndTurn | StopReason::StopSequence) => return Ok(ExitCode::SUCCESS),
        Some(StopReason::MaxTokens) => "the answer was cut off: raise --max-tokens".into(),
        Some(StopReason::Refusal) => "the model refused".into(),
        Some(other) => format!("the answer stopped with `{other}`"),
    };
    terminal::note(&format!("warning: {why}"));
    Ok(ExitCode::from(INCOMPLETE))
}

/// Ends the last line even if the stream breaks, so that what follows starts on its own.
async fn print_answer(reply: &mut Reply) -> anyhow::Result<()> {
    let mut in_line = false;
    loop {
        match reply.next_text().await {
            Ok(Some(text)) => {
                terminal::print_text(&text)?;
                in_line = text.chars().next_back().map_or(in_line, |last| last != '\n');
            }
            end => {
                terminal::print_text(if in_line { "\n" } else { "" })?;
                return Ok(end.map(drop)?);
            }
        }
    }
}

fn usage_line(message: &Message, cost: Option<f64>) -> String {
    let usage = &message.usage;
    let cached = match usage.cache_read() {
        0 => String::new(),
        tokens => format!(" ({tokens} from cache)"),
    };
    let cost = cost.map_or_default(|dollars| format!(", ${dollars:.6}"));
    format!(
        "{}: {} tokens in{cached}, {} out{cost}",
        message.model,
        usage.prompt_tokens(),
        usage.output_tokens
    )
}
