//! `antiphon batch`: a JSON Lines file goes out as batches, and their results come back in its order.

mod plan;
mod progress;
mod results;
mod state;
mod submit;

use std::io::{self, BufReader};
use std::path::PathBuf;
use std::process::ExitCode;

use antiphon_client::Batches;
use antiphon_protocol::Batch;
use anyhow::{Context, ensure};

use self::plan::{Capacity, Plan};
use self::results::Results;
use self::state::State;
use crate::connection::Connection;
use crate::{INCOMPLETE, input, terminal};

/// Run a JSON Lines file as a batch, and print the results in its order
///
/// A line holds {"custom_id": …, "params": REQUEST}, or a request alone. After an interrupt, the
/// same command goes on with the batches that were submitted.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon batch requests.jsonl > results.jsonl
  antiphon batch requests.jsonl | jq -r '.result.message.content[-1].text'
  antiphon batch --cancel requests.jsonl > partial.jsonl")]
pub struct Args {
    /// The requests, or - for stdin
    file: PathBuf,
    /// Where to note what was submitted, until the results are out [default: FILE.batch]
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// The most requests in one batch
    #[arg(long, value_name = "N", default_value_t = Batch::MAX_REQUESTS as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=Batch::MAX_REQUESTS as i64))]
    batch_size: u32,
    /// Cancel the batches of an interrupted run, and print their results
    #[arg(long)]
    cancel: bool,
    /// Take this batch as the next part of the file, instead of submitting it
    #[arg(long, value_name = "ID")]
    adopt: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    fn plan(&self) -> anyhow::Result<Plan> {
        let capacity = Capacity { requests: self.batch_size as usize, bytes: Capacity::BYTES };
        Plan::read(BufReader::new(input::open(&self.file)?), capacity)
            .with_context(|| input::name(&self.file))
    }

    /// A pipe has nowhere beside it to keep one.
    fn state(&self, plan: &Plan) -> anyhow::Result<State> {
        let beside = || self.file.is_file().then(|| self.file.with_added_extension("batch"));
        let path = self.state.clone().or_else(beside);
        path.map_or_else(|| Ok(State::default()), |path| State::open(&path, &plan.digest))
    }
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.connection.client()?;
    let (batches, plan) = (client.batches(), args.plan()?);
    let mut state = args.state(&plan)?;
    let mut known = resume(batches, &plan, &mut state, args.adopt.as_deref()).await?;
    if args.cancel {
        ensure!(!known.is_empty(), "no batch from {} is under way", input::name(&args.file));
        for batch in known.iter_mut().filter(|batch| !batch.has_ended()) {
            *batch = batches.cancel(&batch.id).await?;
        }
    } else {
        submit_rest(batches, &plan, &mut state, &mut known).await?;
        if let Some(path) = state.path() {
            terminal::note(&format!("Waiting. If this is interrupted, {} lets it resume", path.display()));
        }
    }
    progress::wait(batches, &mut known).await?;
    let succeeded = print_results(batches, &plan, &known).await?;
    state.finish();
    terminal::note(&format!("{succeeded} of {} requests succeeded", plan.lines.len()));
    Ok(if succeeded == plan.lines.len() { ExitCode::SUCCESS } else { ExitCode::from(INCOMPLETE) })
}

/// The batches that earlier runs submitted.
async fn resume(
    batches: Batches<'_>,
    plan: &Plan,
    state: &mut State,
    adopt: Option<&str>,
) -> anyhow::Result<Vec<Batch>> {
    let mut known = Vec::new();
    for id in &state.batches {
        let place = state.path().map_or_default(|path| path.display().to_string());
        let advice =
            || format!("cannot resume {id}: name its server and key, or delete {place} to start anew");
        known.push(batches.get(id).await.with_context(advice)?);
        terminal::note(&format!("Resuming {id}"));
    }
    if let Some(id) = adopt.filter(|id| known.iter().all(|batch| batch.id != *id)) {
        let part = plan.parts.get(known.len()).context("every request is in a batch already")?;
        let batch = batches.get(id).await?;
        let (size, expected) = (batch.request_counts.total(), part.places.len() as u64);
        ensure!(size == expected, "{id} has {size} requests, and the next part of the file has {expected}");
        state.settle(Some(id))?;
        known.push(batch);
    }
    known.extend(submit::resolve_doubt(batches, plan, state).await?);
    Ok(known)
}

async fn submit_rest(
    batches: Batches<'_>,
    plan: &Plan,
    state: &mut State,
    known: &mut Vec<Batch>,
) -> anyhow::Result<()> {
    let is_rate_limit = |error: &antiphon_client::Error| error.status() == Some(429);
    while let Some(part) = plan.parts.get(known.len()) {
        match submit::next_part(batches, plan, state).await {
            Ok(batch) => {
                let lines = [part.places.start, part.places.end - 1].map(|place| plan.lines[place]);
                terminal::note(&format!("Submitted lines {} to {} as {}", lines[0], lines[1], batch.id));
                known.push(batch);
            }
            // An account may have only so many requests queued.
            Err(error)
                if error.downcast_ref().is_some_and(is_rate_limit) && !known.iter().all(Batch::has_ended) =>
            {
                terminal::note("The server takes no more for now, so the rest waits for these to end");
                progress::wait(batches, known).await?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Returns how many requests succeeded.
async fn print_results(batches: Batches<'_>, plan: &Plan, known: &[Batch]) -> anyhow::Result<usize> {
    let mut succeeded = 0;
    for (batch, part) in known.iter().zip(&plan.parts) {
        let fetch = async || Results::fetch(batches, &batch.id, plan, part).await;
        let mut results = progress::outlast_outage(fetch).await?;
        results.write_in_order(io::stdout().lock())?;
        results.described.iter().for_each(|(line, why)| terminal::note(&format!("line {line}: {why}")));
        succeeded += part.places.len() - results.failures;
    }
    Ok(succeeded)
}
