//! The one thread that owns the model and drives the scheduler.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{Job, Scheduler};
use crate::Error;
use crate::error::Doing;
use crate::model::Model;

/// Saving takes CPU time from requests, so it waits until there have been none for this long.
const SAVE_WHEN_IDLE_FOR: Duration = Duration::from_secs(1);
/// A server that is never idle saves between passes once a prefix has waited this long.
const SAVE_ANYWAY_AFTER: Duration = Duration::from_secs(120);
/// How often an idle scheduler looks whether the writer can take more.
const WRITER_POLL: Duration = Duration::from_millis(10);

/// A handle to the scheduler's thread. Dropping it stops the thread.
pub(crate) struct Worker {
    /// `None` asks the thread to stop.
    inbox: Sender<Option<Job>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    pub fn spawn<M: Model + Send + 'static>(scheduler: Scheduler<M>) -> Result<Self, Error> {
        let (inbox, jobs) = mpsc::channel();
        let thread = thread::Builder::new().name("scheduler".into()).spawn(move || drive(scheduler, &jobs));
        let thread = thread.doing(|| "cannot start the scheduler".into())?;
        Ok(Self { inbox, thread: Mutex::new(Some(thread)) })
    }

    /// Returns false if the thread has stopped.
    pub fn submit(&self, job: Job) -> bool {
        self.inbox.send(Some(job)).is_ok()
    }

    /// Whether the thread has ended without being asked to.
    pub fn has_crashed(&self) -> bool {
        self.thread.try_lock().is_ok_and(|thread| thread.as_ref().is_some_and(JoinHandle::is_finished))
    }

    /// Blocks until the thread has saved what it should and ended.
    pub fn stop(&self) {
        _ = self.inbox.send(None);
        if let Ok(mut thread) = self.thread.lock() {
            _ = thread.take().map(JoinHandle::join);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

fn drive<M: Model>(mut scheduler: Scheduler<M>, inbox: &Receiver<Option<Job>>) {
    let mut last_pass = Instant::now();
    let mut last_all_saved = Instant::now();
    loop {
        let wait = match (scheduler.is_idle(), scheduler.store.has_unsaved()) {
            (false, _) => Duration::ZERO,
            (true, true) => WRITER_POLL,
            (true, false) => Duration::MAX,
        };
        match inbox.recv_timeout(wait) {
            Ok(Some(job)) => {
                scheduler.submit(job);
                continue;
            }
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return scheduler.close(),
            Err(RecvTimeoutError::Timeout) => {}
        }
        let quiet = scheduler.is_idle() && last_pass.elapsed() >= SAVE_WHEN_IDLE_FOR;
        if !scheduler.store.has_unsaved() {
            last_all_saved = Instant::now();
        } else if quiet || last_all_saved.elapsed() >= SAVE_ANYWAY_AFTER {
            scheduler.store.save_some();
        }
        if !scheduler.is_idle() {
            scheduler.step();
            last_pass = Instant::now();
        }
    }
}
