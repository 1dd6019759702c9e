//! Decides which replica takes a request: the one that holds most of its prompt, unless that one is so
//! much busier than another that computing the prompt again costs less than waiting.
//!
//! What a replica holds is inferred from what it was sent, since engines do not say.

use std::collections::HashSet;

use super::prefix::{Prefix, hash};

/// A prefix this long, about 500 tokens, is worth sharing a replica with one more request.
const BYTES_PER_REQUEST: u64 = 2048;
/// No prefix is worth more requests than this.
const MAX_LEAD: u64 = 8;
/// A replica is remembered to hold at least this many of the latest prefixes, and at most twice as many.
const MEMORY: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Picker {
    replicas: Vec<Replica>,
}

#[derive(Default)]
struct Replica {
    /// Requests in flight.
    load: u64,
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

/// A request's place on a replica.
pub(super) struct Placement {
    pub replica: usize,
    /// The prefixes that the replica had not seen before.
    novel: Vec<u64>,
}

impl Picker {
    pub fn add_replica(&mut self) {
        self.replicas.push(Replica::default());
    }

    /// Places a prompt on one of the `candidates`. That one runs at most a quarter more requests than the
    /// idlest, and [`MAX_LEAD`] beyond that.
    pub fn place(&mut self, candidates: &[usize], prompt: &[Prefix]) -> Option<Placement> {
        let standings: Vec<_> = candidates
            .iter()
            .map(|&index| (index, self.replicas[index].load, self.replicas[index].held(prompt)))
            .collect();
        let least = standings.iter().map(|(_, load, _)| *load).min()?;
        let held_by_idlest = standings.iter().filter(|it| it.1 == least).map(|(.., held)| *held).max()?;
        let is_within_bound = |(_, load, held): &&(usize, u64, u64)| {
            let lead = held.saturating_sub(held_by_idlest) / BYTES_PER_REQUEST;
            *load <= least + least / 4 + lead.min(MAX_LEAD)
        };
        // Among equals, the first prefix that is new to them draws the lot. So conversations that share
        // an opening spread out, and a server that has just started finds the same homes as before.
        let lot = |index, held| hash((index, prompt.iter().find(|it| it.bytes > held).map(|it| it.hash)));
        let &(replica, ..) = standings
            .iter()
            .filter(is_within_bound)
            .max_by_key(|&&(index, _, held)| (held, lot(index, held)))?;
        Some(Placement { replica, novel: self.replicas[replica].take(prompt) })
    }

    /// The replica turned the request away, so it has not learnt the prompt after all.
    pub fn retract(&mut self, placement: &Placement) {
        let Replica { recent, older, .. } = &mut self.replicas[placement.replica];
        for hash in &placement.novel {
            recent.remove(hash);
            older.remove(hash);
        }
    }

    pub fn release(&mut self, placement: &Placement) {
        self.replicas[placement.replica].load -= 1;
    }
}

impl Replica {
    fn holds(&self, prefix: &Prefix) -> bool {
        self.recent.contains(&prefix.hash) || self.older.contains(&prefix.hash)
    }

    /// How many bytes of the prompt it need not compute.
    fn held(&self, prompt: &[Prefix]) -> u64 {
        prompt.iter().rfind(|prefix| self.holds(prefix)).map_or(0, |prefix| prefix.bytes)
    }

    fn take(&mut self, prompt: &[Prefix]) -> Vec<u64> {
        let novel = prompt.iter().filter(|prefix| !self.holds(prefix)).map(|prefix| prefix.hash).collect();
        if self.recent.len() >= MEMORY {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.extend(prompt.iter().map(|prefix| prefix.hash));
        self.load += 1;
        novel
    }
}

#[cfg(test)]
mod tests;
