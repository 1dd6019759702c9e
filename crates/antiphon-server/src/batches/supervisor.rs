//! Finds the batches that nobody is working on, and works on those that this server can.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::ApiError;
use rusqlite::OptionalExtension;
use tokio::task::{Id, JoinSet};
use tokio::time::sleep;

use super::claim::Claim;
use super::run::{run, stop};
use super::table::{self, Stage, Stored};
use crate::Server;
use crate::database::StoreError;

/// How soon a batch is taken over from a server that has died.
const LOOK: Duration = Duration::from_secs(1);
const AFTER_A_FAILURE: Duration = Duration::from_secs(5);
/// Later batches of a workspace wait, so that it cannot crowd out the others.
const MAX_RUNNING_PER_WORKSPACE: usize = 8;

/// Never returns. Dropping it stops all work, which the next server takes up again.
pub(crate) async fn supervise(server: Arc<Server>) {
    let mut crew = Crew { server: server.clone(), tasks: JoinSet::new(), batches: HashMap::new() };
    // Nothing comes into a temporary database but through this server, and it is not made until it is used.
    let is_shared = server.database.folder().is_some();
    if !is_shared {
        server.batches.news.notified().await;
    }
    loop {
        if let Err(error) = crew.take_on_work().await {
            tracing::error!("cannot look for batches to run: {error}");
        }
        tokio::select! {
            () = sleep(LOOK) => {}
            () = server.batches.news.notified() => {}
            Some(done) = crew.tasks.join_next_with_id() => {
                crew.batches.remove(&done.map_or_else(|panic| panic.id(), |(id, ())| id));
            }
        }
    }
}

/// The id of the model that answers to `name` here, if any does.
///
/// # Errors
/// If it would need the caller's own key, which is never stored.
pub(super) fn answerer(server: &Server, name: &str) -> Result<Option<String>, ApiError> {
    let Some(choice) = server.catalog.find(name).into_iter().flatten().next() else { return Ok(None) };
    if choice.targets.iter().any(|target| target.source.relay().is_some_and(|relay| !relay.has_credentials)) {
        return Err(ApiError::invalid(format!(
            "`{name}` is relayed with the caller's own key, which is never stored, so a batch cannot use it. \
             Give the server a key to the upstream, or send the batch there."
        )));
    }
    Ok(Some(choice.id))
}

struct Crew {
    server: Arc<Server>,
    tasks: JoinSet<()>,
    /// The number of the batch that each task has.
    batches: HashMap<Id, i64>,
}

impl Crew {
    async fn take_on_work(&mut self) -> Result<(), StoreError> {
        let unfinished = self.server.database.call(|connection| table::unfinished(connection)).await?;
        // Running a batch, and tidying up after one, each have their own allowance.
        let mut taken = HashMap::new();
        for batch in &unfinished {
            let needs_models = batch.stage == Stage::Open && stop(&self.server, batch).is_none();
            let taken: &mut usize = taken.entry((&batch.workspace, needs_models)).or_default();
            if *taken == MAX_RUNNING_PER_WORKSPACE {
                continue;
            }
            if !self.batches.values().any(|number| *number == batch.number) {
                let is_able = !needs_models || self.can_run(batch);
                let claim = if is_able { Claim::take(&self.server, &batch.id)? } else { None };
                let Some(claim) = claim else { continue };
                let task = self.tasks.spawn(attend(self.server.clone(), batch.number, claim));
                self.batches.insert(task.id(), batch.number);
            }
            *taken += 1;
        }
        Ok(())
    }

    /// Servers that share a folder need not have the same keys and models, and neither need one that has
    /// been restarted. A batch waits for one that would answer it as the one that accepted it would.
    fn can_run(&self, batch: &Stored) -> bool {
        let is_same = |(name, id): (&String, &String)| {
            answerer(&self.server, name).is_ok_and(|it| it.as_ref() == Some(id))
        };
        self.server.access.caller(&batch.key).is_some() && batch.models.iter().all(is_same)
    }
}

async fn attend(server: Arc<Server>, number: i64, claim: Claim) {
    match work(&server, number).await {
        Ok(true) => return claim.finish(),
        Ok(false) => {}
        Err(error) => tracing::error!("a batch is held up: {error}"),
    }
    drop(claim);
    sleep(AFTER_A_FAILURE).await;
}

/// Returns whether nothing is left to do.
async fn work(server: &Arc<Server>, number: i64) -> Result<bool, StoreError> {
    let Some(batch) = server.database.call(move |it| table::get(it, number).optional()).await? else {
        return Ok(true);
    };
    match batch.stage {
        Stage::Open => run(server, batch).await,
        Stage::Ended if !batch.is_due_for_archive() => Ok(true),
        Stage::Arriving | Stage::Ended | Stage::Deleted => {
            while server.database.call(move |connection| table::thin_out(connection, number)).await? {}
            server.database.call(move |connection| table::retire(connection, number)).await.map(|_| true)
        }
    }
}
