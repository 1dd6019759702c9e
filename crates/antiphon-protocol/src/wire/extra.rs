//! What a JSON object holds beyond its typed fields: unknown keys, explicit nulls and key order.

use std::fmt;

use serde::ser::SerializeMap;
use serde_json::Value;

/// A JSON object that keeps its keys in order.
pub type JsonObject = serde_json::Map<String, Value>;

/// The most typed keys that one object may declare, counting its tag.
pub(crate) const MAX_SLOTS: usize = 19;
/// Typed keys are numbered in the order of their declaration, after the `type` tag.
pub(crate) const TAG_SLOT: u8 = 0;

/// The rest of a wire object: the fields that this crate does not know, and how the known ones were
/// written. It allocates only when there are unknown fields.
///
/// Two values are equal when their unknown fields are; order and nulls do not count.
#[derive(Clone, Default)]
pub struct Extra {
    /// The slots of the typed keys that were read, in the order they came.
    order: [u8; MAX_SLOTS],
    seen: u8,
    /// One bit for each slot that is written as `null`, rather than left out, while it is `None`.
    nulls: u32,
    unknown: Option<Box<Unknown>>,
}

#[derive(Clone, Default)]
struct Unknown {
    fields: JsonObject,
    /// For each field, how many typed keys came before it.
    ranks: Vec<u8>,
}

impl Extra {
    /// The value of a field that has no typed counterpart.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.unknown.as_ref()?.fields.get(key)
    }

    /// Sets a field that has no typed counterpart, such as one from a beta.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.insert_at(u8::MAX, key.into(), value.into());
    }

    /// Takes a field out, leaving the others in order.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let unknown = self.unknown.as_mut()?;
        unknown.ranks.remove(unknown.fields.keys().position(|other| other == key)?);
        unknown.fields.shift_remove(key)
    }

    /// The unknown fields, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.unknown.iter().flat_map(|unknown| &unknown.fields)
    }

    /// Whether there are no unknown fields.
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// For an object that always writes all its typed fields, with `null` for `None`.
    pub(crate) fn with_nulls() -> Self {
        Self { nulls: u32::MAX, ..Self::default() }
    }

    #[inline]
    pub(crate) fn read_known(&mut self, slot: u8, is_null: bool) {
        if !self.order().contains(&slot) {
            self.order[usize::from(self.seen)] = slot;
            self.seen += 1;
        }
        self.nulls |= u32::from(is_null) << slot;
    }

    pub(crate) fn read_unknown(&mut self, key: String, value: Value) {
        self.insert_at(self.seen, key, value);
    }

    /// Writes an object's entries: those that were read in their old order, then the rest.
    /// `write_known` is given a slot, and whether `None` in it is written as `null`.
    pub(crate) fn write<M: SerializeMap>(
        &self,
        map: &mut M,
        slots: u8,
        mut write_known: impl FnMut(&mut M, u8, bool) -> Result<(), M::Error>,
    ) -> Result<(), M::Error> {
        let mut unknown =
            self.unknown.iter().flat_map(|unknown| unknown.ranks.iter().zip(&unknown.fields)).peekable();
        // An object that was read without its tag is written without it.
        let first_unread = if self.seen == 0 { TAG_SLOT } else { TAG_SLOT + 1 };
        let unread = (first_unread..slots).filter(|slot| !self.order().contains(slot));
        for (written, slot) in (0..).zip(self.order().iter().copied().chain(unread)) {
            while let Some((_, (key, value))) = unknown.next_if(|(rank, _)| **rank <= written) {
                map.serialize_entry(key, value)?;
            }
            write_known(map, slot, self.nulls & (1 << slot) != 0)?;
        }
        unknown.try_for_each(|(_, (key, value))| map.serialize_entry(key, value))
    }

    #[inline]
    fn order(&self) -> &[u8] {
        &self.order[..usize::from(self.seen)]
    }

    fn insert_at(&mut self, rank: u8, key: String, value: Value) {
        let unknown = self.unknown.get_or_insert_default();
        if unknown.fields.insert(key, value).is_none() {
            unknown.ranks.push(rank);
        }
    }
}

impl PartialEq for Extra {
    fn eq(&self, other: &Self) -> bool {
        self.iter().count() == other.iter().count()
            && self.iter().all(|(key, value)| other.get(key) == Some(value))
    }
}

impl fmt::Debug for Extra {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
