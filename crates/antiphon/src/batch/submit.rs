//! Submits a part exactly once. The API has no idempotency key, so when an answer is lost the
//! batch is looked for in the server's list before anything is sent again.

use std::time::{Duration, Instant};

use antiphon_client::Batches;
use antiphon_protocol::Batch;
use anyhow::{Context, bail};
use jiff::Timestamp;

use super::plan::{Part, Plan};
use super::state::{Attempt, State};
use crate::terminal;

const MAX_ATTEMPTS: u32 = 3;
/// How far a batch's `created_at` may be from the start of its upload, on a clock that is a little off.
const WINDOW_SECONDS: i64 = 15 * 60;
/// A server may still be storing a batch whose sender has gone. It gets this long, and more by size.
const GRACE: Duration = Duration::from_secs(3);
const STORED_BYTES_PER_SECOND: u64 = 4 << 20;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Submits the first part that `state` does not have.
pub async fn next_part(batches: Batches<'_>, plan: &Plan, state: &mut State) -> anyhow::Result<Batch> {
    let part = &plan.parts[state.batches.len()];
    let mut attempts = 0;
    loop {
        // It only narrows a later search, so a server that lists nothing is no reason to stop.
        let newest = batches.list().page_size(1).next().await.ok().flatten();
        let after = newest.map(|batch| (batch.id, batch.created_at));
        state.sending(Attempt { started_at: Timestamp::now().as_second(), after })?;
        attempts += 1;
        match batches.create_from_file(part.body.try_clone()?).await {
            Ok(batch) => return state.settle(Some(&batch.id)).map(|()| batch),
            Err(error) if error.may_have_taken_effect() && attempts < MAX_ATTEMPTS => {
                terminal::note(&format!("warning: {error}"));
                if let Some(batch) = resolve_doubt(batches, plan, state).await? {
                    return Ok(batch);
                }
            }
            Err(error) => {
                if !error.may_have_taken_effect() {
                    state.settle(None)?;
                }
                let place = culprit(&error, plan, part).unwrap_or_else(|| "cannot submit a batch".into());
                return Err(error).context(place);
            }
        }
    }
}

/// Finds out what became of the attempt that is in doubt, if there is one.
pub async fn resolve_doubt(
    batches: Batches<'_>,
    plan: &Plan,
    state: &mut State,
) -> anyhow::Result<Option<Batch>> {
    let (Some(attempt), Some(part)) = (state.in_doubt.clone(), plan.parts.get(state.batches.len())) else {
        return Ok(None);
    };
    terminal::note("Looking for a batch that the server may have accepted without saying so");
    let storing = Duration::from_secs(part.body.metadata()?.len() / STORED_BYTES_PER_SECOND);
    let deadline = Instant::now() + GRACE + storing;
    let mut found = candidates(batches, &attempt, part, state).await?;
    while found.is_empty() && Instant::now() < deadline {
        tokio::time::sleep(LOOK_EVERY).await;
        found = candidates(batches, &attempt, part, state).await?;
    }
    match &found[..] {
        [] => {}
        [batch] => terminal::note(&format!("Going on with {}, whose size and time match", batch.id)),
        _ => {
            let ids: Vec<_> = found.iter().map(|batch| batch.id.as_str()).collect();
            bail!("it could be any of {}: run again with --adopt and the right id", ids.join(", "));
        }
    }
    state.settle(found.first().map(|batch| batch.id.as_str()))?;
    Ok(found.pop())
}

/// The batches of `part`'s size that were made during `attempt`.
async fn candidates(
    batches: Batches<'_>,
    attempt: &Attempt,
    part: &Part,
    state: &State,
) -> anyhow::Result<Vec<Batch>> {
    let time = |text: &str| text.parse::<Timestamp>().context("a batch's created_at is not a time");
    let marker = attempt.after.as_ref().map(|(id, at)| time(at).map(|at| (id, at))).transpose()?;
    let (mut list, mut found) = (batches.list(), Vec::new());
    while let Some(batch) = list.next().await.context("cannot list batches")? {
        let created = time(&batch.created_at)?;
        let delay = created.as_second() - attempt.started_at;
        // The marker is on the server's own clock, so it holds however far ahead ours is.
        if marker.map_or(delay < -WINDOW_SECONDS, |(id, at)| *id == batch.id || created < at) {
            break;
        }
        let fits = batch.request_counts.total() == part.places.len() as u64;
        if fits && delay <= WINDOW_SECONDS && !state.batches.contains(&batch.id) {
            found.push(batch);
        }
    }
    Ok(found)
}

/// The line that a refusal like `requests.7.params: …` is about.
fn culprit(error: &antiphon_client::Error, plan: &Plan, part: &Part) -> Option<String> {
    let path = error.api()?.message.strip_prefix("requests.")?;
    let index = path.split(['.', ':']).next()?.parse::<usize>().ok()?;
    Some(format!("line {}", plan.lines[part.places.clone()].get(index)?))
}
