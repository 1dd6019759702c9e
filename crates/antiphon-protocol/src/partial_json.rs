//! Reads as much as there is of a JSON text that was cut off.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::JsonObject;

/// The values that were complete before the text broke off, with open arrays and objects closed.
pub(crate) fn parse(text: &str) -> Option<Value> {
    let mut value = None;
    // The error is the cut itself.
    let _ = Keep(&mut value).deserialize(&mut serde_json::Deserializer::from_str(text));
    value
}

/// Reads a value into a place that outlives an error.
struct Keep<'a>(&'a mut Option<Value>);

impl Keep<'_> {
    fn keep<E>(self, value: impl Into<Value>) -> Result<(), E> {
        *self.0 = Some(value.into());
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Keep<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Keep<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.keep(())
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<(), A::Error> {
        let mut items = Vec::new();
        loop {
            let mut item = None;
            let read = seq.next_element_seed(Keep(&mut item));
            items.extend(item);
            if !matches!(read, Ok(Some(()))) {
                return self.keep(items).and(read.map(drop));
            }
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut object = JsonObject::new();
        let mut read_all = || {
            while let Some(key) = map.next_key::<String>()? {
                let mut value = None;
                let read = map.next_value_seed(Keep(&mut value));
                object.extend(value.map(|value| (key, value)));
                read?;
            }
            Ok(())
        };
        let read = read_all();
        self.keep(object).and(read)
    }
}
