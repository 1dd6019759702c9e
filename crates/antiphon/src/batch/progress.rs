//! Waits for batches, and shows how far they are: a bar on a terminal, a line now and then in a log.

use std::time::{Duration, Instant};

use antiphon_client::Batches;
use antiphon_protocol::Batch;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::terminal;

const BAR: &str = "{elapsed} {wide_bar} {pos}/{len} done";
/// The pause between two looks is this share of the wait so far, within the bounds that follow.
const PAUSE_DIVISOR: u32 = 20;
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(15);
const LOG_EVERY: Duration = Duration::from_secs(10);
/// How long a server may be away, as when it restarts, before the run gives up.
const MAX_OUTAGE: Duration = Duration::from_secs(600);

/// Returns once every batch in `known` has ended, and keeps it up to date meanwhile.
pub async fn wait(batches: Batches<'_>, known: &mut [Batch]) -> anyhow::Result<()> {
    let total = known.iter().map(|batch| batch.request_counts.total()).sum();
    let bar = ProgressBar::new(total).with_style(ProgressStyle::with_template(BAR)?);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    let mut logged = (Instant::now(), 0);
    while !known.iter().all(Batch::has_ended) {
        let done = total.saturating_sub(known.iter().map(|batch| batch.request_counts.processing).sum());
        bar.set_position(done);
        if bar.is_hidden() && done != logged.1 && logged.0.elapsed() >= LOG_EVERY {
            terminal::note(&format!("{done}/{total} done"));
            logged = (Instant::now(), done);
        }
        tokio::time::sleep(pause(bar.elapsed())).await;
        for batch in known.iter_mut().filter(|batch| !batch.has_ended()) {
            *batch = outlast_outage(async || Ok(batches.get(&batch.id).await?)).await?;
        }
    }
    Ok(())
}

/// Repeats `work` for as long as it fails in a way that passes.
pub async fn outlast_outage<T>(work: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let mut since = None;
    loop {
        let error = match work().await {
            Err(error) if error.downcast_ref().is_some_and(antiphon_client::Error::is_retryable) => error,
            outcome => return outcome,
        };
        let since = since.get_or_insert_with(|| {
            terminal::note(&format!("warning: {error}; trying for {} minutes", MAX_OUTAGE.as_secs() / 60));
            Instant::now()
        });
        if since.elapsed() > MAX_OUTAGE {
            return Err(error);
        }
        tokio::time::sleep(pause(since.elapsed())).await;
    }
}

fn pause(waited: Duration) -> Duration {
    (waited / PAUSE_DIVISOR).clamp(MIN_PAUSE, MAX_PAUSE)
}
