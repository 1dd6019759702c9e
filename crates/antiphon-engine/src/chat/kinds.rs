//! Which kinds of JSON value a schema allows.
//!
//! Families that write strings bare need this twice: to build the grammar of an argument, and to tell
//! afterwards whether `12` was a string or a number.

use std::collections::HashMap;
use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::schema::Schema;

/// A set of JSON kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Kinds(u8);

const NAMES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const NUMBER: Self = Self(4);
    pub const STRING: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const SCALARS: Self = Self(1 | 2 | 4);
    pub const CONTAINERS: Self = Self(16 | 32);
    pub const ALL: Self = Self(63);

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// `known` remembers the kinds of the definitions, which many references may share.
    pub fn allowed(node: &Value, schema: &Schema, known: &mut HashMap<usize, Self>) -> Self {
        let mut kinds = if *node == false { Self::NONE } else { Self::ALL };
        for (keyword, value) in node.as_object().into_iter().flatten() {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
            let allowed = match (keyword.as_str(), Schema::reference(node)) {
                ("type", _) => list.map(Self::named).fold(Self::NONE, BitOr::bitor),
                ("enum", _) => list.map(Self::of).fold(Self::NONE, BitOr::bitor),
                ("const", _) => Self::of(value),
                ("anyOf" | "oneOf", _) => {
                    list.fold(Self::NONE, |all, one| all | Self::allowed(one, schema, known))
                }
                ("allOf", _) => list.fold(Self::ALL, |all, one| all & Self::allowed(one, schema, known)),
                ("$ref", Some(index)) => known.get(&index).copied().unwrap_or_else(|| {
                    let found = Self::allowed(&schema.definitions[index], schema, known);
                    *known.entry(index).or_insert(found)
                }),
                _ => Self::ALL,
            };
            kinds = kinds & allowed;
        }
        kinds
    }

    fn named(name: &Value) -> Self {
        match NAMES.iter().position(|known| name == known) {
            Some(bit) => Self(1 << bit),
            None if name == "integer" => Self::NUMBER,
            None => Self::ALL,
        }
    }

    pub fn names(self) -> Vec<&'static str> {
        (0..NAMES.len()).filter(|bit| self.0 & 1 << bit != 0).map(|bit| NAMES[bit]).collect()
    }

    pub fn has_any(self, others: Self) -> bool {
        self & others != Self::NONE
    }
}

impl BitAnd for Kinds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
