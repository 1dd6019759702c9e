//! JSON as Python writes it, which is how models saw it in training.

use std::io::{Result, Write};

use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

/// What follows an item, and what follows a key. Grammars and rendered history both use these.
pub(super) const SEPARATORS: (&str, &str) = (", ", ": ");

pub(super) fn spaced(value: &impl Serialize) -> String {
    separated(value, SEPARATORS)
}

pub(super) fn separated(value: &impl Serialize, (item, key): (&str, &str)) -> String {
    write(value, Separators { item, key })
}

pub(super) fn indented(value: &impl Serialize, indent: &str) -> String {
    write(value, PrettyFormatter::with_indent(indent.as_bytes()))
}

fn write(value: &impl Serialize, formatter: impl Formatter) -> String {
    let mut bytes = Vec::new();
    // Only keys that are not strings can fail, and neither JSON values nor requests have any.
    _ = value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter));
    String::from_utf8_lossy_owned(bytes)
}

struct Separators<'a> {
    item: &'a str,
    key: &'a str,
}

impl Formatter for Separators<'_> {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> Result<()> {
        if first { Ok(()) } else { writer.write_all(self.item.as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> Result<()> {
        writer.write_all(self.key.as_bytes())
    }
}
