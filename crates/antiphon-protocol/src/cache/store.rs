//! A bounded map whose entries expire.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use super::keys::Key;

/// The most entries in a store, which then takes some tens of megabytes. Past it, those that are nearest
/// their end go first.
pub(super) const CAPACITY: usize = 100_000;

#[derive(Debug)]
pub(super) struct Store<T> {
    entries: HashMap<Key, (Instant, T)>,
    by_expiry: BTreeSet<(Instant, Key)>,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { entries: HashMap::new(), by_expiry: BTreeSet::new() }
    }
}

impl<T> Store<T> {
    pub fn get(&self, key: &Key, now: Instant) -> Option<&T> {
        self.entries.get(key).filter(|(expires, _)| now < *expires).map(|(_, value)| value)
    }

    /// Adds or replaces an entry. Its life is never shortened, since requests settle out of order.
    pub fn insert(&mut self, key: Key, value: T, now: Instant, mut expires: Instant) {
        if let Some((old, _)) = self.entries.remove(&key) {
            self.by_expiry.remove(&(old, key));
            expires = expires.max(old);
        }
        while let Some(&(soonest, evicted)) = self.by_expiry.first()
            && (soonest <= now || self.entries.len() >= CAPACITY)
        {
            self.by_expiry.pop_first();
            self.entries.remove(&evicted);
        }
        self.entries.insert(key, (expires, value));
        self.by_expiry.insert((expires, key));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_full_store_drops_what_expires_soonest() {
        let (mut store, now) = (Store::default(), Instant::now());
        let key = |number: usize| (number as u128).to_le_bytes();
        for number in 0..CAPACITY + 2 {
            store.insert(key(number), (), now, now + Duration::from_secs(1 + number as u64));
        }
        assert_eq!((store.entries.len(), store.by_expiry.len()), (CAPACITY, CAPACITY));
        assert_eq!([1, 2].map(|number| store.get(&key(number), now).is_some()), [false, true]);
    }
}
