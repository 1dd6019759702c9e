//! The KV store: any prefix that was computed once is found again, in the pool, in RAM or on disk.
//!
//! A request opens a sequence, which starts with as much of its prompt as any level holds, and parks
//! it when it is done. Parked sequences give way when cells or sequences run short. No lookup ever
//! crosses a workspace.

mod archive;
mod disk;
mod persist;
mod pool;
mod tree;

use std::collections::VecDeque;

use archive::{Archive, Level};
pub(crate) use disk::Disk;
use disk::Header;
use pool::Pool;

use crate::model::{Abandoned, Memory, Model, Run, Seq, Shape, common_prefix};
use crate::{Error, Token};

/// The most tokens in one saved segment, where the model's memory can be cut up. It bounds the
/// buffers and the pause that saving takes.
const SEGMENT: usize = 256;
/// Fewer tokens than this are not worth a trip out of the pool or back.
const WORTH_MOVING: usize = 16;

/// The boundary within which requests share prefixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Workspace(blake3::Hash);

impl Workspace {
    pub fn named(name: &str) -> Self {
        Self(blake3::hash(name.as_bytes()))
    }
}

pub(crate) struct Store<M> {
    shape: Shape,
    pool: Pool<M>,
    /// By sequence; `None` where it is free.
    holders: Vec<Option<Holder>>,
    archive: Archive,
    /// Rises to the worth of each evicted sequence, so that what is not used loses its lead in time.
    inflation: usize,
    unsaved: VecDeque<persist::Unsaved>,
}

#[derive(Clone, Copy)]
struct Holder {
    workspace: Workspace,
    /// The inflation when it was last used; `None` while a request runs on it.
    parked: Option<usize>,
    /// How many requests have started from it.
    hits: usize,
}

/// What a new sequence starts with.
pub(crate) struct Opened {
    pub seq: Seq,
    /// How far some other sequence agreed, whether or not the model could use that much of it.
    pub agreed: usize,
}

impl<M: Model> Store<M> {
    pub fn new(model: M, ram_budget: u64, disk: Option<Disk>) -> Self {
        let shape = model.shape();
        Self {
            shape,
            pool: Pool::new(model),
            holders: vec![None; shape.sequences],
            archive: Archive::new(shape.memory, ram_budget, disk),
            inflation: 0,
            unsaved: VecDeque::new(),
        }
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// How many tokens of a sequence are computed.
    pub fn len(&self, seq: Seq) -> usize {
        self.pool.tokens(seq).len()
    }

    /// The cells that running requests hold, which no eviction can free.
    pub fn busy_cells(&self) -> usize {
        self.pool.cells_of(self.held().filter(|(_, holder)| holder.parked.is_none()).map(|(seq, _)| seq))
    }

    /// A sequence holding the longest start of `tokens` that is known. `None` if all are running.
    pub fn open(&mut self, workspace: Workspace, tokens: &[Token]) -> Option<Opened> {
        let seq = self.claim(Holder { workspace, parked: None, hits: 0 })?;
        let agreed = self.agreeing(workspace, tokens).map(|(_, common)| common).max().unwrap_or(0);
        if let Some((source, len)) = self.best_in_pool(workspace, tokens) {
            self.pool.share(source, seq, len);
            if let Some(Holder { parked: Some(used), hits, .. }) = &mut self.holders[source] {
                (*used, *hits) = (self.inflation, *hits + 1);
            }
        }
        self.restore(seq, workspace, tokens);
        Some(Opened { seq, agreed })
    }

    /// Ends a request's use of a sequence, and keeps its tokens for later ones.
    pub fn park(&mut self, seq: Seq) {
        let Some(Holder { workspace, .. }) = self.holders[seq] else { return };
        self.holders[seq] = Some(Holder { workspace, parked: Some(self.inflation), hits: 0 });
        let tokens = self.pool.tokens(seq);
        let covers = |holder: Seq, common, len| self.shape.memory.usable(common, self.len(holder)) == len;
        let others: Vec<_> = self
            .agreeing(workspace, tokens)
            .filter(|&(other, _)| other != seq && self.is_parked(other))
            .collect();
        if tokens.is_empty() || others.iter().any(|&(other, common)| covers(other, common, tokens.len())) {
            return self.release(seq);
        }
        let superseded = others.into_iter().filter(|&(other, common)| covers(seq, common, self.len(other)));
        for (other, _) in superseded.collect::<Vec<_>>() {
            self.release(other);
        }
    }

    /// Keeps a sequence as it is now, for a model that cannot step back to this point later.
    pub fn checkpoint(&mut self, seq: Seq) {
        if let Some(copy) = self.holders[seq].and_then(|holder| self.claim(holder)) {
            self.pool.share(seq, copy, self.len(seq));
            self.park(copy);
        }
    }

    /// Evicts parked tokens until this many cells are free. False if running requests hold too many.
    pub fn make_room(&mut self, cells: usize) -> bool {
        while self.pool.free_cells() < cells {
            let Some(victim) = self.victim() else { return false };
            // Where it can, only the tail goes, so that a small request displaces little.
            let tail = (cells - self.pool.free_cells()).max(SEGMENT);
            self.evict(victim, self.len(victim).saturating_sub(tail));
        }
        true
    }

    pub fn pass(&mut self, runs: &[Run], abandoned: Abandoned) -> Result<bool, Error> {
        self.pool.pass(runs, abandoned)
    }

    pub fn logits(&mut self, index: usize) -> &mut [f32] {
        self.pool.model.logits(index)
    }

    /// Takes back the rejected part of a draft.
    pub fn truncate(&mut self, seq: Seq, len: usize) {
        self.pool.truncate(seq, len);
    }

    fn is_parked(&self, seq: Seq) -> bool {
        self.holders[seq].is_some_and(|holder| holder.parked.is_some())
    }

    fn held(&self) -> impl Iterator<Item = (Seq, Holder)> {
        self.pool.seqs().filter_map(|seq| Some((seq, self.holders[seq]?)))
    }

    /// The workspace's sequences that start like `tokens`, with the length of the common start.
    fn agreeing(&self, workspace: Workspace, tokens: &[Token]) -> impl Iterator<Item = (Seq, usize)> {
        let own = self.held().filter(move |(_, holder)| holder.workspace == workspace);
        own.map(|(seq, _)| (seq, common_prefix(self.pool.tokens(seq), tokens)))
            .filter(|&(_, common)| common > 0)
    }

    fn best_in_pool(&self, workspace: Workspace, tokens: &[Token]) -> Option<(Seq, usize)> {
        let usable = |(seq, common)| (seq, self.shape.memory.usable(common, self.len(seq)));
        let sources = self.agreeing(workspace, tokens).map(usable).filter(|&(_, len)| len > 0);
        // Of equals, a parked one is taken, so that it gets the credit for being of use.
        sources.max_by_key(|&(seq, len)| (len, self.is_parked(seq)))
    }

    /// Extends a sequence from RAM and disk.
    fn restore(&mut self, seq: Seq, workspace: Workspace, tokens: &[Token]) {
        'plan: loop {
            let chain = self.archive.chain(workspace, tokens, self.len(seq), Level::Any);
            if chain.last().is_none_or(|last| last.reach < self.len(seq) + WORTH_MOVING) {
                return;
            }
            self.archive.touch(&chain);
            for link in &chain {
                let Some(state) = self.archive.read(link) else {
                    self.archive.forget(link);
                    continue 'plan;
                };
                if self.shape.memory != Memory::Full {
                    self.pool.truncate(seq, 0);
                }
                if !self.make_room(link.positions.len()) {
                    return;
                }
                if !self.pool.load(seq, &tokens[self.len(seq)..link.reach], &state) {
                    return self.archive.forget(link);
                }
            }
            return;
        }
    }

    fn claim(&mut self, holder: Holder) -> Option<Seq> {
        let seq = self.pool.seqs().find(|&seq| self.holders[seq].is_none()).or_else(|| {
            let victim = self.victim()?;
            self.evict(victim, 0);
            Some(victim)
        })?;
        self.holders[seq] = Some(holder);
        Some(seq)
    }

    /// The parked sequence of least worth: what would be lost with it, plus how lately it was used.
    /// So a stream of short side requests evicts itself, not a long conversation.
    fn victim(&mut self) -> Option<Seq> {
        let worths = self.held().filter_map(|(seq, holder)| {
            // A conversation starts from each of its turns once. More often means a common start.
            let weight = if holder.hits > 1 { 2 } else { 1 };
            Some((holder.parked? + weight * (self.len(seq) - self.kept_by_others(seq)), seq))
        });
        let (worth, seq) = worths.min()?;
        self.inflation = self.inflation.max(worth);
        Some(seq)
    }

    /// How many of a sequence's tokens would still be usable without it.
    fn kept_by_others(&self, seq: Seq) -> usize {
        if self.shape.memory == Memory::Full { self.pool.shared_len(seq) } else { 0 }
    }

    /// Moves a parked sequence to RAM, all but the first `keep` tokens if the model can step back.
    fn evict(&mut self, seq: Seq, keep: usize) {
        let shared = self.kept_by_others(seq);
        let stays = self.shape.memory == Memory::Full && keep > shared;
        self.spill(seq, if stays { keep } else { shared });
        if stays { self.pool.truncate(seq, keep) } else { self.release(seq) }
    }

    fn spill(&mut self, seq: Seq, from: usize) {
        let budget = self.archive.ram_budget();
        let Some(Holder { workspace, .. }) =
            self.holders[seq].filter(|_| budget > 0 && !self.is_outdated(seq))
        else {
            return;
        };
        let mut tokens = self.pool.tokens(seq).to_vec();
        let known = self.archive.chain(workspace, &tokens, from, Level::Any);
        let reach = known.last().map_or(from, |link| link.reach);
        // A few tokens are still kept if they join what follows them to what comes before.
        if tokens.len() - reach >= WORTH_MOVING || (reach < tokens.len() && tokens.len() >= SEGMENT) {
            // Last first: RAM drops the oldest, and a start is worth more than an end.
            while tokens.len() > reach {
                let start = match self.shape.memory {
                    Memory::Full => reach.max(tokens.len().saturating_sub(SEGMENT)),
                    _ => 0,
                };
                let Some(state) = self.pool.save(seq, start..tokens.len(), budget) else { break };
                self.archive.keep_in_ram(&Header { workspace, start, tokens: tokens.clone() }, state);
                tokens.truncate(start);
            }
        }
        self.archive.touch(&known);
    }

    /// Whether this is a checkpoint with two or more later ones in its conversation. Each would be
    /// saved whole, so saving them all would take time quadratic in the conversation.
    fn is_outdated(&self, seq: Seq) -> bool {
        let Some(Holder { workspace, hits, .. }) = self.holders[seq] else { return false };
        let extending = |seq: Seq| {
            let agreeing = self.agreeing(workspace, self.pool.tokens(seq));
            agreeing.filter(move |&(other, common)| other != seq && common == self.len(seq))
        };
        let later_checkpoints = extending(seq).filter(|&(later, _)| extending(later).next().is_some());
        self.shape.memory != Memory::Full && hits <= 1 && later_checkpoints.count() >= 2
    }

    fn release(&mut self, seq: Seq) {
        self.pool.truncate(seq, 0);
        self.holders[seq] = None;
    }
}

#[cfg(test)]
impl<M: Model> Store<M> {
    pub fn model(&self) -> &M {
        &self.pool.model
    }

    pub fn free_cells(&self) -> usize {
        self.pool.free_cells()
    }

    pub fn ram_bytes(&self) -> u64 {
        self.archive.ram_bytes()
    }
}
