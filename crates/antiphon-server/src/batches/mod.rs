//! Message Batches: a queue in the database, whose items are answered like any other request.
//!
//! [`intake`] stores a batch. Whichever server holds its [`claim`] then [`run`]s it, one [`item`] at a time
//! or several, and the [`supervisor`] sees to it that one does. An item may be answered twice, if a server
//! dies before it has stored the answer, but it gets exactly one result.

mod claim;
mod intake;
mod item;
mod order;
mod run;
mod supervisor;
mod table;

use std::num::NonZeroU16;
use std::sync::Arc;

use antiphon_protocol::ApiError;
use axum::body::Bytes;
use futures_util::{Stream, stream};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

pub(crate) use self::intake::create;
pub(crate) use self::supervisor::supervise;
use self::table::Stage;
pub(crate) use self::table::Stored;
use crate::Server;
use crate::caller::Caller;
use crate::log::clip;
use crate::storage::Window;

pub(crate) const ID_PREFIX: &str = "msgbatch_";
const DEFAULT_CONCURRENCY: NonZeroU16 = NonZeroU16::new(16).expect("it is not zero");
/// Each holds up to one whole item in memory.
const INTAKES_AT_ONCE: usize = 2;

/// What the batches on one server share.
pub(crate) struct Batches {
    concurrency: usize,
    /// One for each item that is being answered. They are granted in order of asking, so batches take turns.
    slots: Semaphore,
    /// Cloned by each request that somebody is waiting for, and only ever counted.
    interactive: Arc<()>,
    intakes: Semaphore,
    /// Tells the supervisor that there is work, before it would look by itself.
    news: Notify,
}

impl Batches {
    pub fn new(concurrency: NonZeroU16) -> Self {
        let concurrency = concurrency.get().into();
        let (slots, intakes) = (Semaphore::new(concurrency), Semaphore::new(INTAKES_AT_ONCE));
        Self { concurrency, slots, interactive: Arc::default(), intakes, news: Notify::new() }
    }

    /// Batches make way for as long as the result is kept.
    pub fn make_way(&self) -> Arc<()> {
        self.interactive.clone()
    }

    /// Waits for an item's turn. Beside N interactive requests it takes N more slots, so that fewer items
    /// run at once, down to one.
    async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        let slots = Arc::strong_count(&self.interactive).min(self.concurrency);
        self.slots.acquire_many(slots as u32).await.ok()
    }
}

impl Default for Batches {
    fn default() -> Self {
        Self::new(DEFAULT_CONCURRENCY)
    }
}

pub(crate) async fn retrieve(server: &Server, caller: &Caller, id: &str) -> Result<Stored, ApiError> {
    let (workspace, wanted) = (caller.workspace().clone(), id.to_owned());
    let found = server.database.call(move |connection| table::find(connection, &workspace, &wanted)).await?;
    found.ok_or_else(|| ApiError::not_found(format!("Message Batch {} not found.", clip(id))))
}

pub(crate) async fn list(
    server: &Server,
    caller: &Caller,
    window: Window,
) -> Result<(Vec<Stored>, bool), ApiError> {
    let workspace = caller.workspace().clone();
    Ok(server.database.call(move |connection| table::list(connection, &workspace, &window)).await?)
}

/// A batch that has ended already stays as it is.
pub(crate) async fn cancel(server: &Server, caller: &Caller, id: &str) -> Result<Stored, ApiError> {
    let number = retrieve(server, caller, id).await?.number;
    let canceling = server.database.call(move |connection| table::cancel(connection, number)).await?;
    server.batches.news.notify_one();
    Ok(canceling)
}

pub(crate) async fn delete(server: &Server, caller: &Caller, id: &str) -> Result<(), ApiError> {
    let batch = retrieve(server, caller, id).await?;
    if batch.stage != Stage::Ended {
        return Err(ApiError::invalid(format!("Message Batch {id} has not ended. Cancel it, or wait.")));
    }
    server.database.call(move |connection| table::delete(connection, batch.number)).await?;
    server.batches.news.notify_one();
    Ok(())
}

/// The results as JSON Lines, read a piece at a time as the caller takes them.
pub(crate) async fn results(
    server: Arc<Server>,
    caller: &Caller,
    id: &str,
) -> Result<impl Stream<Item = Result<Bytes, ApiError>> + use<>, ApiError> {
    let Stored { number, stage, archived_at, size, .. } = retrieve(&server, caller, id).await?;
    if stage != Stage::Ended || archived_at.is_some() {
        return Err(ApiError::not_found(format!("Message Batch {id} has no available results.")));
    }
    Ok(stream::try_unfold((server, String::new(), size), move |(server, after, left)| async move {
        if left == 0 {
            return Ok(None);
        }
        let lines =
            server.database.call(move |connection| table::results(connection, number, &after)).await?;
        // An error breaks the connection, so that half of the results cannot pass for all.
        let (last, _) = lines.last().ok_or_else(|| ApiError::not_found("The batch has been deleted"))?;
        let text: Vec<&[u8]> = lines.iter().flat_map(|(_, line)| [&line[..], b"\n"]).collect();
        Ok(Some((text.concat().into(), (server, last.clone(), left - lines.len() as u64))))
    }))
}
