//! Whether a source is worth asking first. One that is down is still asked when nothing else is left.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use antiphon_protocol::ApiError;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::log::clip;

/// How long an outage counts unless it is seen again. This is how a source that has no probe gets back.
const REST: Duration = Duration::from_secs(15);

pub(crate) struct Health {
    /// What the log calls the source.
    pub name: String,
    last_outage: Mutex<Option<Instant>>,
    lost: Notify,
}

impl Health {
    pub fn new(name: String) -> Self {
        Self { name, last_outage: Mutex::default(), lost: Notify::new() }
    }

    pub fn is_up(&self) -> bool {
        self.last_outage().is_none_or(|at| at.elapsed() > REST)
    }

    pub fn mark_up(&self) {
        if self.last_outage().take().is_some() {
            tracing::info!("{} is up", self.name.escape_debug());
        }
    }

    pub fn mark_down(&self, why: &ApiError) {
        if self.last_outage().replace(Instant::now()).is_none() {
            tracing::warn!(error = clip(&why.message), "{} is down", self.name.escape_debug());
        }
    }

    /// A machine that loses power closes no connection, so its requests have to be told.
    pub fn mark_lost(&self) {
        self.lost.notify_waiters();
    }

    pub async fn lost(&self) {
        self.lost.notified().await;
    }

    fn last_outage(&self) -> MutexGuard<'_, Option<Instant>> {
        self.last_outage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
