//! Runs one batch until every item has a result.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::item::Sender;
use super::table::{self, Item, LIFETIME, Settled, Stored, Verdict};
use crate::Server;
use crate::database::StoreError;
use crate::storage::Time;

/// How soon a running batch notices that it has been canceled, has expired or has lost its key.
const LOOK: Duration = Duration::from_millis(200);
/// No further item starts while those that are running take this much.
const MAX_RUNNING_BYTES: usize = 16 << 20;
/// This many stalled items leave their places in the window to others. More than that suggests an outage.
const MAX_SET_ASIDE: usize = 64;
const STORE_AGAIN: Duration = Duration::from_secs(2);

/// What becomes of the items that are left, if the batch is not to go on.
pub(super) fn stop(server: &Server, batch: &Stored) -> Option<Verdict> {
    let is_revoked = || server.access.stored.as_ref().is_some_and(|keys| keys.is_revoked(&batch.key));
    if batch.cancel_initiated_at.is_some() || is_revoked() {
        Some(Verdict::Canceled)
    } else {
        (batch.created_at.plus(LIFETIME) <= Time::now()).then_some(Verdict::Expired)
    }
}

/// The caller must hold the batch's claim. Returns whether the batch has ended.
pub(super) async fn run(server: &Arc<Server>, mut batch: Stored) -> Result<bool, StoreError> {
    let number = batch.number;
    if let (None, Some(caller)) = (stop(server, &batch), server.access.caller(&batch.key)) {
        answer(server, number, Arc::new(Sender::new(server.clone(), caller, &batch))).await?;
        batch = server.database.call(move |connection| table::get(connection, number)).await?;
    }
    if let Some(verdict) = stop(server, &batch) {
        if verdict == Verdict::Canceled {
            server.database.call(move |connection| table::cancel(connection, number)).await?;
        }
        close_out(server, number, verdict).await?;
    }
    Ok(server.database.call(move |connection| table::end(connection, number)).await? == 1)
}

/// Returns when no item is left, or the batch is to stop. Items that are running then are dropped.
async fn answer(server: &Server, number: i64, sender: Arc<Sender>) -> Result<(), StoreError> {
    let (mut queue, mut running) = (Queue::new(number), JoinSet::new());
    // The first item goes alone, so that the rest find its prefix cached. Then the window opens for as long
    // as nothing pushes back.
    let (mut window, mut bytes, mut look) = (1, 0, Instant::now() + LOOK);
    loop {
        while running.len() < window + sender.stalled().min(MAX_SET_ASIDE)
            && bytes < MAX_RUNNING_BYTES
            && let Some(item) = queue.next(server).await?
        {
            bytes += item.params.len();
            running.spawn(sender.clone().settle(item));
        }
        if running.is_empty() {
            return Ok(());
        }
        let first = timeout_at(look, running.join_next()).await.ok().flatten();
        let mut settled = Vec::new();
        for done in first.into_iter().chain(std::iter::from_fn(|| running.try_join_next())) {
            let (result, has_waited) = done.map_err(std::io::Error::from)?;
            window = if has_waited { window / 2 } else { window + 1 }.clamp(1, server.batches.concurrency);
            bytes -= result.item.params.len();
            settled.push(result);
        }
        store(server, number, settled).await;
        if Instant::now() >= look {
            let batch = server.database.call(move |connection| table::get(connection, number)).await?;
            if stop(server, &batch).is_some() || server.access.caller(&batch.key).is_none() {
                return Ok(());
            }
            look = Instant::now() + LOOK;
        }
    }
}

/// Answers have been paid for, so they are kept until the disk takes them, and the batch stands still.
async fn store(server: &Server, number: i64, settled: Vec<Settled>) {
    let settled = Arc::new(settled);
    while !settled.is_empty() {
        let settled = settled.clone();
        match server.database.call(move |connection| table::settle(connection, number, &settled)).await {
            Ok(()) => return,
            Err(error) => tracing::error!("a batch is held up, since its results cannot be stored: {error}"),
        }
        sleep(STORE_AGAIN).await;
    }
}

async fn close_out(server: &Server, number: i64, verdict: Verdict) -> Result<(), StoreError> {
    let some = move |connection: &mut rusqlite::Connection| {
        let items = table::pending(connection, number, &[])?;
        let settled: Vec<_> = items.into_iter().map(|item| Settled::new(item, verdict, "")).collect();
        table::settle(connection, number, &settled).map(|()| settled.len())
    };
    while server.database.call(some).await? > 0 {}
    Ok(())
}

/// The items that have not been started, read ahead a piece at a time.
struct Queue {
    number: i64,
    ahead: std::vec::IntoIter<Item>,
    /// The rank of the last item read, until there are no more.
    after: Option<Vec<u8>>,
}

impl Queue {
    fn new(number: i64) -> Self {
        Self { number, ahead: Vec::new().into_iter(), after: Some(Vec::new()) }
    }

    async fn next(&mut self, server: &Server) -> Result<Option<Item>, StoreError> {
        if let Some(after) = self.after.take_if(|_| self.ahead.len() == 0) {
            let number = self.number;
            let items =
                server.database.call(move |connection| table::pending(connection, number, &after)).await?;
            self.after = items.last().map(|item| item.rank.clone());
            self.ahead = items.into_iter();
        }
        Ok(self.ahead.next())
    }
}
