//! Continuous batching: admits waiting requests, and runs all the admitted ones a pass at a time.
//!
//! The oldest request always makes progress. When replies outgrow the pool, the newest request is
//! parked in the store like any finished one, and picks up from there when its turn comes again.

mod job;
mod plan;
mod share;
mod thread;

use std::collections::VecDeque;
use std::time::Instant;

pub use job::Output;
pub(crate) use job::{Job, Order};
use plan::Demand;
pub(crate) use plan::{Chunks, MAX_OUTPUTS, MAX_PASS};
pub use share::Priority;
pub(crate) use share::{Lane, Places};
pub(crate) use thread::Worker;

use crate::Error;
use crate::draft::{self, MAX_DRAFT_PASS, PassCosts};
use crate::model::{Memory, Model, Run, Seq, common_prefix};
use crate::store::Store;

/// Cells set aside for a reply when its request is admitted. `max_tokens` is no guide: clients ask
/// for far more than they use.
const REPLY_ROOM: usize = 256;
/// A common start of this length is worth waiting for, or keeping a checkpoint for.
const WORTH_SHARING: usize = 32;
/// How many later requests may start ahead of one that is waiting for room.
const MAX_OVERTAKES: usize = 16;
/// One pass in this many serves the oldest prompt first.
const OLDEST_FIRST_EVERY: u64 = 4;
/// Beside interactive requests, background ones take part in one pass in this many.
const BACKGROUND_EVERY: u64 = 32;

pub(crate) struct Scheduler<M> {
    store: Store<M>,
    parallel: usize,
    chunks: Chunks,
    waiting: VecDeque<Job>,
    /// By priority, then oldest first.
    running: Vec<(Seq, Job)>,
    /// Whether anything has happened that could let a waiting request start.
    may_admit: bool,
    costs: PassCosts,
    passes: u64,
}

impl<M: Model> Scheduler<M> {
    pub fn new(store: Store<M>, parallel: usize, chunks: Chunks) -> Self {
        let (waiting, running, costs) = Default::default();
        Self { store, parallel, chunks, waiting, running, may_admit: false, costs, passes: 0 }
    }

    pub fn submit(&mut self, job: Job) {
        self.waiting.push_back(job);
        self.may_admit = true;
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Runs at most one pass of the model.
    pub fn step(&mut self) {
        self.retire();
        if std::mem::take(&mut self.may_admit) {
            self.admit();
        }
        let runs = self.plan();
        if !runs.is_empty() {
            self.carry_out(&runs);
        }
        self.retire();
    }

    /// Drops all requests, keeps what they computed, and writes the marked prefixes to disk.
    pub fn close(mut self) {
        for (seq, _) in self.running.drain(..) {
            self.store.park(seq);
        }
        self.waiting.clear();
        self.store.save_all();
    }

    /// Lets go of the requests that are over or that nobody listens to any more.
    fn retire(&mut self) {
        let before = self.waiting.len() + self.running.len();
        self.waiting.retain(|job| !job.is_cancelled());
        for at in (0..self.running.len()).rev() {
            let (seq, job) = &self.running[at];
            let complete = job.has_ended() && self.store.len(*seq) >= job.prompt_len;
            if complete || job.has_failed() || job.is_cancelled() {
                let (seq, job) = self.running.remove(at);
                self.store.park(seq);
                job.finish();
            }
        }
        self.may_admit |= self.waiting.len() + self.running.len() < before;
    }

    fn admit(&mut self) {
        self.make_way();
        let mut short_of_room = Vec::new();
        let mut spare = self.spare_cells();
        let mut at = 0;
        while at < self.waiting.len() && self.running.len() < self.parallel {
            if self.follows_a_running_prompt(at) {
                at += 1;
            } else if self.running.is_empty() || self.cells_wanted(&self.waiting[at]) <= spare {
                let Some(job) = self.waiting.remove(at) else { return };
                self.start(job);
                short_of_room.iter().for_each(|&at: &usize| self.waiting[at].overtaken += 1);
                spare = self.spare_cells();
            } else if self.waiting[at].overtaken < MAX_OVERTAKES {
                short_of_room.push(at);
                at += 1;
            } else {
                return;
            }
        }
    }

    /// Orders the queue, and pauses requests that hold more than their share until its first can start.
    fn make_way(&mut self) {
        loop {
            let lanes: Vec<_> = self.running.iter().map(|(_, job)| job.lane).collect();
            share::take_turns(&mut self.waiting, &lanes);
            let Some(first) = self.waiting.front() else { return };
            let Some(at) = share::who_makes_way(&lanes, first.lane) else { return };
            let has_room = lanes.len() < self.parallel && self.cells_wanted(first) <= self.spare_cells();
            if has_room || self.follows_a_running_prompt(0) {
                return;
            }
            self.pause(at);
        }
    }

    fn pause(&mut self, at: usize) {
        let (seq, job) = self.running.remove(at);
        self.store.park(seq);
        self.waiting.push_front(job);
    }

    /// Whether a running request is about to compute the start of this waiting one.
    fn follows_a_running_prompt(&mut self, at: usize) -> bool {
        let job = &self.waiting[at];
        let may_lead =
            |lane: Lane| lane.workspace == job.lane.workspace && lane.priority <= job.lane.priority;
        for (seq, leader) in self.running.iter_mut().filter(|(_, leader)| may_lead(leader.lane)) {
            let common = common_prefix(&leader.tokens[..leader.prompt_len], job.reusable());
            if common >= WORTH_SHARING && common > self.store.len(*seq) {
                if !leader.awaited.contains(&common) {
                    leader.awaited.push(common);
                    leader.checkpoints.push(common);
                }
                return true;
            }
        }
        false
    }

    /// The cells that running requests neither hold nor are about to need.
    fn spare_cells(&self) -> usize {
        let promised =
            self.running.iter().map(|(seq, job)| final_len(job).saturating_sub(self.store.len(*seq)));
        self.store.shape().cells.saturating_sub(self.store.busy_cells() + promised.sum::<usize>())
    }

    fn cells_wanted(&self, job: &Job) -> usize {
        let can_share = self.store.shape().memory == Memory::Full;
        let sources =
            self.running.iter().filter(|(_, other)| can_share && other.lane.workspace == job.lane.workspace);
        let shared =
            sources.map(|(seq, other)| common_prefix(&other.tokens[..self.store.len(*seq)], job.reusable()));
        final_len(job) - shared.max().unwrap_or(0)
    }

    fn start(&mut self, mut job: Job) {
        let Some(opened) = self.store.open(job.lane.workspace, job.reusable()) else {
            job.fail(Error::new("the engine has no sequence left"));
            return job.finish();
        };
        let reused = self.store.len(opened.seq);
        if opened.agreed >= reused + WORTH_SHARING {
            // Two prompts have parted here, so a third probably will.
            job.checkpoints.push(opened.agreed);
        }
        job.start(reused);
        job.overtaken = 0;
        // The next in the queue may now be the one to make way for.
        self.may_admit = true;
        let at = self.running.partition_point(|(_, other)| other.lane.priority <= job.lane.priority);
        self.running.insert(at, (opened.seq, job));
    }

    /// One run for each request that gets tokens in this pass, with cells free for them all.
    fn plan(&mut self) -> Vec<Run> {
        self.passes += 1;
        loop {
            let demands: Vec<_> = self.running.iter().map(|(seq, job)| self.demand(*seq, job)).collect();
            let grants = plan::grants(&demands, self.chunks, self.passes.is_multiple_of(OLDEST_FIRST_EVERY));
            if self.store.make_room(grants.iter().sum()) {
                let mut runs: Vec<_> = (self.running.iter().zip(&grants))
                    .map(|((seq, job), &grant)| {
                        let position = self.store.len(*seq);
                        let outputs = usize::from(position + grant == job.tokens.len() && !job.has_ended());
                        Run { seq: *seq, position, tokens: job.tokens[position..][..grant].to_vec(), outputs }
                    })
                    .collect();
                if demands.iter().all(|demand| demand.is_short()) {
                    self.add_drafts(&mut runs);
                }
                // Requests may be waiting for these prompts.
                self.may_admit |= self.running.iter().any(|(seq, job)| self.store.len(*seq) < job.prompt_len);
                runs.retain(|run| !run.tokens.is_empty());
                return runs;
            }
            let Some(newest) = self.running.len().checked_sub(1) else { return Vec::new() };
            self.pause(newest);
        }
    }

    fn demand(&self, seq: Seq, job: &Job) -> Demand {
        let is_outranked =
            self.running.first().is_some_and(|(_, first)| first.lane.priority < job.lane.priority);
        if is_outranked && !self.passes.is_multiple_of(BACKGROUND_EVERY) {
            return Demand::default();
        }
        let len = self.store.len(seq);
        let pending = job.due().len() - len;
        let needs_checkpoints = self.store.shape().memory != Memory::Full;
        let ahead = job.checkpoints.iter().filter(|&&at| needs_checkpoints && at > len);
        let awaited = job.awaited.iter().filter(|&&at| at > len);
        let nearest = |best: usize, at: &usize| best.min(at - len);
        Demand { pending, allowed: ahead.fold(pending, nearest), to_go: awaited.fold(pending, nearest) }
    }

    /// `runs` has one entry for each running request.
    fn add_drafts(&mut self, runs: &mut [Run]) {
        if self.store.shape().memory == Memory::Recurrent || runs.is_empty() {
            return;
        }
        let drafts: Vec<_> = (self.running.iter().zip(&*runs))
            .map(|((_, job), run)| job.draft(if run.outputs > 0 { MAX_DRAFT_PASS } else { 0 }))
            .collect();
        let (size, depth) = size_and_depth(runs);
        let lengths = draft::lengths(&drafts, size, self.costs.at(depth));
        if self.store.make_room(size + lengths.iter().sum::<usize>()) {
            for ((run, draft), len) in runs.iter_mut().zip(drafts).zip(lengths) {
                run.tokens.extend(draft[..len].iter().map(|guess| guess.token));
                run.outputs += len;
            }
        }
    }

    fn carry_out(&mut self, runs: &[Run]) {
        let takes_part = |seq: &Seq| runs.iter().any(|run| run.seq == *seq);
        let listeners: Vec<_> =
            self.running.iter().filter(|(seq, _)| takes_part(seq)).map(|(_, job)| job.outputs()).collect();
        let began = Instant::now();
        let outcome = self.store.pass(runs, &|| listeners.iter().all(|listener| listener.is_closed()));
        let took = began.elapsed();
        let jobs = self.running.iter_mut().filter(|(seq, _)| takes_part(seq)).map(|(_, job)| job);
        match outcome {
            Ok(true) => {
                let (size, depth) = size_and_depth(runs);
                self.costs.record(size, depth, took);
                let mut first_index = 0;
                for (job, run) in jobs.zip(runs) {
                    commit(&mut self.store, job, run, first_index);
                    first_index += run.tokens.len();
                }
            }
            Ok(false) => {}
            Err(error) => jobs.for_each(|job| job.fail(Error::new(error.to_string()))),
        }
    }
}

/// Takes a finished run, and keeps what later requests will want.
fn commit<M: Model>(store: &mut Store<M>, job: &mut Job, run: &Run, first_index: usize) {
    let verified =
        if run.outputs > 0 { sample_along(store, job, run, first_index) } else { run.tokens.len() };
    let len = run.position + verified;
    store.truncate(run.seq, len);

    if store.shape().memory != Memory::Full && job.checkpoints.contains(&len) {
        store.checkpoint(run.seq);
    }
    for mark in job.marks.extract_if(.., |mark| *mark <= len) {
        store.mark(job.lane.workspace, &job.tokens[..mark]);
    }
    if len >= job.prompt_len {
        job.send_pieces();
    }
}

/// Samples for as long as the run's draft holds. Returns how many of its tokens are the job's own.
fn sample_along<M: Model>(store: &mut Store<M>, job: &mut Job, run: &Run, first_index: usize) -> usize {
    let mut verified = run.tokens.len() + 1 - run.outputs;
    loop {
        job.sample(store.logits(first_index + verified - 1));
        verified += common_prefix(&run.tokens[verified..], &job.tokens[run.position + verified..]);
        if job.has_ended() || run.position + verified < job.tokens.len() {
            return verified;
        }
    }
}

/// The length that a request is expected to reach soon.
fn final_len(job: &Job) -> usize {
    job.due().len() + job.remaining().min(REPLY_ROOM)
}

fn size_and_depth(runs: &[Run]) -> (usize, usize) {
    (runs.iter().map(|run| run.tokens.len()).sum(), runs.iter().map(|run| run.position).max().unwrap_or(0))
}

#[cfg(test)]
mod fake;
#[cfg(test)]
mod rig;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod weights_tests;
