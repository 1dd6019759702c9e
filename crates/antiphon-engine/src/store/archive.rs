//! The levels below the pool: states kept in RAM and on disk.
//!
//! A segment holds the state of a range of positions under one prefix. Segments stand alone, and a
//! prefix is put together from whichever ones line up. So a shared start is stored once, and a
//! conversation that grows adds only its new tokens.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::Workspace;
use super::disk::{Disk, Header};
use super::tree::PrefixTree;
use crate::Token;
use crate::model::Memory;

/// Bounds the index where states are tiny.
const MAX_SEGMENTS_IN_RAM: usize = 4096;

type SegmentId = u64;

pub(super) struct Archive {
    memory: Memory,
    trees: HashMap<Workspace, PrefixTree<SegmentId>>,
    segments: HashMap<SegmentId, Segment>,
    ram_budget: u64,
    disk: Option<Disk>,
    /// Counts uses, and so names new segments too.
    clock: u64,
}

struct Segment {
    positions: Range<usize>,
    place: Place,
    used: u64,
}

enum Place {
    Ram(Arc<Vec<u8>>),
    Disk(blake3::Hash),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Level {
    Any,
    Disk,
}

/// A segment as one step in putting a prefix together.
pub(super) struct Link {
    id: SegmentId,
    /// All that the segment holds.
    pub positions: Range<usize>,
    /// How long the prefix is after this step.
    pub reach: usize,
}

impl Archive {
    pub fn new(memory: Memory, ram_budget: u64, disk: Option<Disk>) -> Self {
        let mut archive = Self {
            memory,
            trees: HashMap::new(),
            segments: HashMap::new(),
            ram_budget,
            disk: None,
            clock: 0,
        };
        for (name, header) in disk.iter().flat_map(Disk::headers) {
            archive.insert(&header, Place::Disk(name));
        }
        Self { disk, ..archive }
    }

    pub fn disk(&self) -> Option<&Disk> {
        self.disk.as_ref()
    }

    pub fn ram_budget(&self) -> u64 {
        self.ram_budget
    }

    /// The fewest segments that extend the first `len` of `tokens` as far as possible.
    pub fn chain(&self, workspace: Workspace, tokens: &[Token], mut len: usize, level: Level) -> Vec<Link> {
        let matches = self.trees.get(&workspace).map_or_default(|tree| tree.matches(tokens));
        let mut links: Vec<_> = (matches.into_iter())
            .map(|(id, common)| (id, common, &self.segments[&id]))
            .filter(|(_, _, segment)| level == Level::Any || matches!(segment.place, Place::Disk(_)))
            .map(|(id, common, segment)| {
                let reach = self.memory.usable(common, segment.positions.end);
                (
                    Link { id, positions: segment.positions.clone(), reach },
                    matches!(segment.place, Place::Ram(_)),
                )
            })
            .collect();
        links.sort_unstable_by_key(|(link, _)| (link.positions.start, link.id));
        let mut links = links.into_iter().peekable();
        let mut chain = Vec::new();
        loop {
            let in_range = std::iter::from_fn(|| links.next_if(|(link, _)| link.positions.start <= len));
            match in_range.max_by_key(|(link, in_ram)| (link.reach, *in_ram)) {
                Some((link, _)) if link.reach > len => {
                    len = link.reach;
                    chain.push(link);
                }
                _ => return chain,
            }
        }
    }

    /// Marks a chain as just used. Its start counts as newest, because the rest is useless without it.
    pub fn touch(&mut self, chain: &[Link]) {
        for link in chain.iter().rev() {
            let Some(segment) = self.segments.get_mut(&link.id) else { continue };
            self.clock += 1;
            segment.used = self.clock;
            if let (Place::Disk(name), Some(disk)) = (&segment.place, &self.disk) {
                disk.touch(*name);
            }
        }
    }

    /// `None` if the segment has gone or is damaged.
    pub fn read(&self, link: &Link) -> Option<Arc<Vec<u8>>> {
        match &self.segments.get(&link.id)?.place {
            Place::Ram(state) => Some(Arc::clone(state)),
            Place::Disk(name) => self.disk.as_ref()?.read(*name),
        }
    }

    pub fn forget(&mut self, link: &Link) {
        self.retain(|id, _| id != link.id);
    }

    /// Forgets the segments whose files were swept or never got written.
    pub fn forget_missing_files(&mut self) {
        let disk = self.disk.take();
        self.retain(|_, segment| match (&segment.place, &disk) {
            (Place::Disk(name), Some(disk)) => disk.size(*name).is_some(),
            _ => true,
        });
        self.disk = disk;
    }

    pub fn keep_in_ram(&mut self, header: &Header, state: Vec<u8>) {
        self.insert(header, Place::Ram(Arc::new(state)));
        let in_ram = self.segments.values().filter_map(|segment| match &segment.place {
            Place::Ram(state) => Some((segment.used, state.len() as u64)),
            Place::Disk(_) => None,
        });
        let mut newest_first: Vec<_> = in_ram.collect();
        newest_first.sort_unstable_by_key(|&(used, _)| Reverse(used));
        let mut total = 0;
        let first_over = newest_first.iter().enumerate().find(|&(count, &(_, size))| {
            total += size;
            total > self.ram_budget || count >= MAX_SEGMENTS_IN_RAM
        });
        if let Some((_, &(cutoff, _))) = first_over {
            self.retain(|_, segment| segment.used > cutoff || matches!(segment.place, Place::Disk(_)));
        }
    }

    /// Starts writing the segment that follows `before`. Returns false if the disk level is too small.
    pub fn keep_on_disk(&mut self, header: &Header, state: Vec<u8>, before: &[Link]) -> bool {
        let Some(disk) = &mut self.disk else { return false };
        let needed = before.iter().filter(|_| header.start > 0);
        let sizes = needed.filter_map(|link| match self.segments.get(&link.id)?.place {
            Place::Disk(name) => disk.size(name),
            Place::Ram(_) => None,
        });
        let before = sizes.sum();
        let name = disk.write(header, state, before);
        name.map(|name| self.insert(header, Place::Disk(name))).is_some()
    }

    fn insert(&mut self, header: &Header, place: Place) {
        self.clock += 1;
        let positions = header.start..header.tokens.len();
        self.segments.insert(self.clock, Segment { positions, place, used: self.clock });
        self.trees.entry(header.workspace).or_default().insert(&header.tokens, self.clock);
    }

    fn retain(&mut self, keep: impl Fn(SegmentId, &Segment) -> bool) {
        let before = self.segments.len();
        self.segments.retain(|&id, segment| keep(id, segment));
        if self.segments.len() < before {
            self.trees.values_mut().for_each(|tree| tree.retain(|id| self.segments.contains_key(id)));
        }
    }

    #[cfg(test)]
    pub fn ram_bytes(&self) -> u64 {
        let size =
            |segment: &Segment| if let Place::Ram(state) = &segment.place { state.len() as u64 } else { 0 };
        self.segments.values().map(size).sum()
    }
}
