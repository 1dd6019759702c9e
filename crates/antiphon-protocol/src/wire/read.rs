//! The parts of reading wire objects that need no macro.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde_json::Value;

use super::extra::{Extra, JsonObject, TAG_SLOT};

/// A struct that is read from the entries of an object, of which `extra` notes any already taken.
pub(crate) trait Record: Sized {
    fn read<'de, A: MapAccess<'de>>(map: A, extra: Extra) -> Result<Self, A::Error>;
}

/// An enum whose variant is named by the object's `type`.
pub(crate) trait Union: Sized {
    /// Reads the variant for `tag`, or `None`, with the map untouched, if there is no such variant.
    fn read<'de, A: MapAccess<'de>>(tag: &str, map: A, extra: Extra) -> Result<Option<Self>, A::Error>;
    fn knows(tag: &str) -> bool;
    fn unknown(object: JsonObject) -> Self;
}

pub(crate) struct RecordVisitor<T>(pub PhantomData<T>);

impl<'de, T: Record> Visitor<'de> for RecordVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::read(map, Extra::default())
    }
}

pub(crate) struct UnionVisitor<T>(pub PhantomData<T>);

impl<'de, T: Union> Visitor<'de> for UnionVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with a `type`")
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<T, A::Error> {
        let Word(key) = map.next_key()?.ok_or_else(|| A::Error::missing_field("type"))?;
        if key != "type" {
            let value = map.next_value()?;
            return read_buffered(key.into_owned(), value, map);
        }
        // The API puts the tag first, so its objects are read in one pass.
        let Word(tag) = map.next_value()?;
        let mut extra = Extra::default();
        extra.read_known(TAG_SLOT, false);
        match T::read(&tag, &mut map, extra)? {
            Some(known) => Ok(known),
            None => read_buffered(key.into_owned(), tag.into(), map),
        }
    }
}

#[cold]
fn read_buffered<'de, T: Union, A: MapAccess<'de>>(
    first_key: String,
    first_value: Value,
    mut map: A,
) -> Result<T, A::Error> {
    let mut object = JsonObject::from_iter([(first_key, first_value)]);
    while let Some((key, value)) = map.next_entry()? {
        object.insert(key, value);
    }
    let tag = object.get("type").and_then(Value::as_str).ok_or_else(|| A::Error::missing_field("type"))?;
    if !T::knows(tag) {
        return Ok(T::unknown(object));
    }
    let tag = tag.to_owned();
    let known = T::read(&tag, MapDeserializer::new(object.into_iter()), Extra::default());
    known.map_err(A::Error::custom)?.ok_or_else(|| A::Error::missing_field("type"))
}

/// A key or tag, borrowed from the input where it can be.
pub(crate) struct Word<'de>(pub Cow<'de, str>);

impl<'de> Deserialize<'de> for Word<'de> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(WordVisitor)
    }
}

struct WordVisitor;

impl<'de> Visitor<'de> for WordVisitor {
    type Value = Word<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    #[inline]
    fn visit_borrowed_str<E>(self, word: &'de str) -> Result<Word<'de>, E> {
        Ok(Word(word.into()))
    }

    fn visit_str<E>(self, word: &str) -> Result<Word<'de>, E> {
        Ok(Word(word.to_owned().into()))
    }

    fn visit_string<E>(self, word: String) -> Result<Word<'de>, E> {
        Ok(Word(word.into()))
    }
}

/// Tells the macros whether a field's type is an `Option`. An inherent function wins over a trait's,
/// so `Field<Option<T>>` gets the two below and every other `Field<T>` gets [`Required`]'s.
pub(crate) struct Field<T>(PhantomData<T>);

impl<T> Field<Option<T>> {
    pub fn is_none(value: &Option<T>) -> bool {
        value.is_none()
    }

    pub fn when_absent<E>(_key: &'static str) -> Result<Option<T>, E> {
        Ok(None)
    }
}

pub(crate) trait Required<T> {
    fn is_none(_value: &T) -> bool {
        false
    }

    fn when_absent<E: Error>(key: &'static str) -> Result<T, E> {
        Err(E::missing_field(key))
    }
}

impl<T> Required<T> for Field<T> {}
