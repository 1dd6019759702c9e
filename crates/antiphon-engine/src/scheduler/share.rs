//! How callers share the engine: who gets a place in the queue, who goes first, and who makes way.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use super::Job;
use crate::store::Workspace;

/// Whether anybody is waiting for a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Somebody is.
    #[default]
    Interactive,
    /// Nobody is: the request uses what interactive ones leave, and is paused to make room for them.
    Background,
}

/// Requests that are served in the order of their arrival. Lanes of one priority get equal shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub workspace: Workspace,
    pub priority: Priority,
}

/// Bounds the requests that run or wait.
pub(crate) struct Places {
    /// For each priority.
    total: usize,
    /// What a lane gets even when others have taken the total.
    assured: usize,
    /// Each request holds a clone of its lane's place.
    lanes: Mutex<HashMap<Lane, Place>>,
}

/// Held by a request until it ends.
pub(crate) type Place = Arc<()>;

impl Places {
    pub fn new(parallel: usize, queue: usize) -> Self {
        Self { total: parallel.saturating_add(queue), assured: parallel, lanes: Mutex::default() }
    }

    pub fn take(&self, lane: Lane) -> Option<Place> {
        let held = |place: &Place| Arc::strong_count(place) - 1;
        let mut lanes = self.lanes.lock().unwrap_or_else(PoisonError::into_inner);
        lanes.retain(|_, place| held(place) > 0);
        let rivals = lanes.iter().filter(|(other, _)| other.priority == lane.priority);
        let taken: usize = rivals.map(|(_, place)| held(place)).sum();
        let place = lanes.entry(lane).or_default();
        (taken < self.total || held(place) < self.assured).then(|| Arc::clone(place))
    }
}

/// Orders the queue so that the lanes take turns, those with the fewest running requests first.
pub(super) fn take_turns(waiting: &mut VecDeque<Job>, running: &[Lane]) {
    let mut ahead = HashMap::new();
    let ranked = waiting.drain(..).map(|job| {
        let turn = ahead.entry(job.lane).or_insert_with(|| count(running, job.lane));
        *turn += 1;
        ((job.lane.priority, *turn), job)
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    waiting.extend(ranked.into_iter().map(|(_, job)| job));
}

/// Which of the running requests, given oldest first, should be paused for one that waits in `lane`.
pub(super) fn who_makes_way(running: &[Lane], lane: Lane) -> Option<usize> {
    let claim = |lane: Lane| (lane.priority, count(running, lane));
    let at = (0..running.len()).max_by_key(|&at| claim(running[at]))?;
    // With a lead of only one, the two would swap places for ever.
    (claim(running[at]) > (lane.priority, count(running, lane) + 1)).then_some(at)
}

fn count(lanes: &[Lane], lane: Lane) -> usize {
    lanes.iter().filter(|other| **other == lane).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_that_fills_the_queue_shuts_out_only_itself() {
        let lane = |name, priority| Lane { workspace: Workspace::named(name), priority };
        let places = Places::new(2, 3);
        let flood = |lane| std::iter::from_fn(|| places.take(lane)).collect::<Vec<_>>();
        let batch = flood(lane("red", Priority::Background));
        let red = flood(lane("red", Priority::Interactive));
        let blue = flood(lane("blue", Priority::Interactive));
        assert_eq!((batch.len(), red.len(), blue.len()), (5, 5, 2));
        drop(red);
        assert_eq!(flood(lane("blue", Priority::Interactive)).len(), 3);
    }
}
