//! The content of a turn, which the wire gives in two forms.

use std::fmt;
use std::ops::{Deref, DerefMut};

use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Block, Text};

/// A string or an array of blocks on the wire, and always a `Vec<Block>` to read and edit.
///
/// A string is one text block, and `""` is none. It is written as a string again for as long as a
/// string can say it. The two forms of the same blocks are equal.
#[derive(Clone, Debug, Default)]
pub struct Content {
    blocks: Vec<Block>,
    was_string: bool,
}

impl Content {
    /// The text blocks, joined.
    pub fn text(&self) -> String {
        self.iter().filter_map(Block::as_text).collect()
    }

    /// The blocks.
    pub fn into_blocks(self) -> Vec<Block> {
        self.blocks
    }

    /// The string that this is written as, unless it is written as an array.
    pub fn as_string(&self) -> Option<&str> {
        match &self.blocks[..] {
            _ if !self.was_string => None,
            [] => Some(""),
            [Block::Text(Text { text, citations: None, cache_control: None, extra })] if extra.is_empty() => {
                Some(text)
            }
            _ => None,
        }
    }
}

impl PartialEq for Content {
    fn eq(&self, other: &Self) -> bool {
        self.blocks == other.blocks
    }
}

impl Deref for Content {
    type Target = Vec<Block>;

    fn deref(&self) -> &Vec<Block> {
        &self.blocks
    }
}

impl DerefMut for Content {
    fn deref_mut(&mut self) -> &mut Vec<Block> {
        &mut self.blocks
    }
}

impl<'a> IntoIterator for &'a Content {
    type Item = &'a Block;
    type IntoIter = std::slice::Iter<'a, Block>;

    fn into_iter(self) -> Self::IntoIter {
        self.blocks.iter()
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        let blocks = if text.is_empty() { Vec::new() } else { vec![Block::text(text)] };
        Self { blocks, was_string: true }
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<&String> for Content {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<Vec<Block>> for Content {
    fn from(blocks: Vec<Block>) -> Self {
        Self { blocks, was_string: false }
    }
}

impl<const N: usize> From<[Block; N]> for Content {
    fn from(blocks: [Block; N]) -> Self {
        Vec::from(blocks).into()
    }
}

impl From<Block> for Content {
    fn from(block: Block) -> Self {
        vec![block].into()
    }
}

impl Serialize for Content {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.as_string() {
            Some(text) => serializer.serialize_str(text),
            None => self.blocks.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or an array of content blocks")
    }

    fn visit_str<E>(self, text: &str) -> Result<Content, E> {
        Ok(text.into())
    }

    fn visit_string<E>(self, text: String) -> Result<Content, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, blocks: A) -> Result<Content, A::Error> {
        Vec::<Block>::deserialize(SeqAccessDeserializer::new(blocks)).map(Content::from)
    }
}
