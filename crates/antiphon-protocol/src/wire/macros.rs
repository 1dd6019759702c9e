//! Declares wire types: [`record!`] for an object, [`union!`] for objects told apart by `type`, and
//! [`open_enum!`] for a string with known values.
//!
//! serde's derives cannot keep key order or tell null from absent, and they buffer tagged enums.
//! In these macros an `Option` field may be absent or null, any other is required, and
//! `= "key"` gives a field, variant or struct its name on the wire.

/// A struct with public fields and an [`Extra`](crate::Extra).
macro_rules! record {
    (
        $(#[$meta:meta])*
        pub struct $name:ident $(<$item:ident>)? $(= $tag:literal)? {
            $($(#[$field_meta:meta])* pub $field:ident: $type:ty $(= $key:literal)?,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name $(<$item>)? {
            $($(#[$field_meta])* pub $field: $type,)*
            /// Unknown fields, and how the known ones were written.
            pub extra: $crate::Extra,
        }

        impl $(<$item: serde::de::DeserializeOwned>)? $crate::wire::read::Record for $name $(<$item>)? {
            #[inline]
            fn read<'de, A: serde::de::MapAccess<'de>>(
                mut map: A,
                mut extra: $crate::Extra,
            ) -> Result<Self, A::Error> {
                read_fields!(map, extra, [$($tag)?], $($field: $type $(= $key)?,)*);
                Ok(Self { $($field,)* extra })
            }
        }

        impl<'de $(, $item: serde::de::DeserializeOwned)?> serde::Deserialize<'de> for $name $(<$item>)? {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_map($crate::wire::read::RecordVisitor(std::marker::PhantomData))
            }
        }

        impl $(<$item: serde::Serialize>)? serde::Serialize for $name $(<$item>)? {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let Self { $($field,)* extra } = self;
                write_fields!(serializer, extra, [$($tag)?], $($field: $type $(= $key)?,)*)
            }
        }
    };
}

/// An enum tagged by `type`. A variant wraps a tagged [`record!`] or has fields of its own.
macro_rules! union {
    (
        $(#[$meta:meta])*
        pub enum $name:ident {$(
            $(#[$variant_meta:meta])*
            $variant:ident
            $(($record:ty))?
            $({ $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })?
            = $tag:literal,
        )*}
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub enum $name {
            $(
                $(#[$variant_meta])*
                $variant $(($record))? $({
                    $($(#[$field_meta])* $field: $type,)*
                    /// Unknown fields, and how the known ones were written.
                    extra: $crate::Extra,
                })?,
            )*
            /// A `type` that this crate does not model, kept whole.
            Unknown($crate::JsonObject),
        }

        impl $name {
            /// The `type` on the wire.
            pub fn tag(&self) -> &str {
                match self {
                    $(Self::$variant { .. } => $tag,)*
                    Self::Unknown(object) => {
                        object.get("type").and_then(serde_json::Value::as_str).unwrap_or_default()
                    }
                }
            }
        }

        impl $crate::wire::read::Union for $name {
            #[inline]
            #[allow(unused_mut, reason = "only variants with fields of their own need it")]
            fn read<'de, A: serde::de::MapAccess<'de>>(
                tag: &str,
                mut map: A,
                mut extra: $crate::Extra,
            ) -> Result<Option<Self>, A::Error> {
                Ok(Some(match tag {
                    $($tag => {
                        $(Self::$variant(<$record as $crate::wire::read::Record>::read(map, extra)?))?
                        $(
                            read_fields!(map, extra, [$tag], $($field: $type,)*);
                            Self::$variant { $($field,)* extra }
                        )?
                    })*
                    _ => return Ok(None),
                }))
            }

            fn knows(tag: &str) -> bool {
                [$($tag),*].contains(&tag)
            }

            fn unknown(object: $crate::JsonObject) -> Self {
                Self::Unknown(object)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            #[inline]
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_map($crate::wire::read::UnionVisitor(std::marker::PhantomData))
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match self {
                    $(
                        $(Self::$variant(record) => <$record>::serialize(record, serializer),)?
                        $(Self::$variant { $($field,)* extra } => {
                            write_fields!(serializer, extra, [$tag], $($field: $type,)*)
                        })?
                    )*
                    Self::Unknown(object) => object.serialize(serializer),
                }
            }
        }
    };
}

/// An enum written as a string, with a variant for the values that the API adds later.
macro_rules! open_enum {
    (
        $(#[$meta:meta])*
        pub enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[serde(from = "String", into = "String")]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)*
            /// A value that this crate does not know.
            Other(String),
        }

        impl $name {
            /// The value on the wire.
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => $text,)*
                    Self::Other(text) => text,
                }
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                match text {
                    $($text => Self::$variant,)*
                    _ => Self::Other(text.to_owned()),
                }
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                text.as_str().into()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.as_str().to_owned()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

/// Reads the rest of `$map`, leaving a local variable for each field.
macro_rules! read_fields {
    ($map:ident, $extra:ident, [$($tag:literal)?], $($field:ident: $type:ty $(= $key:literal)?,)*) => {
        slots!($($field)*);
        $(let mut $field: Option<$type> = None;)*
        while let Some($crate::wire::read::Word(key)) = $map.next_key()? {
            match &*key {
                $(key!($field $($key)?) => {
                    let value = $field.insert($map.next_value()?);
                    $extra.read_known(Slot::$field as u8, Field::<$type>::is_none(value));
                })*
                $("type" => {
                    let $crate::wire::read::Word(tag) = $map.next_value()?;
                    if tag != $tag {
                        return Err(serde::de::Error::unknown_variant(&tag, &[$tag]));
                    }
                    $extra.read_known(Slot::Tag as u8, false);
                })?
                _ => $extra.read_unknown(key.into_owned(), $map.next_value()?),
            }
        }
        $(let $field = match $field {
            Some(value) => value,
            None => Field::<$type>::when_absent::<A::Error>(key!($field $($key)?))?,
        };)*
    };
}

/// Writes an object from local variables that borrow its fields.
macro_rules! write_fields {
    ($serializer:ident, $extra:ident, [$($tag:literal)?], $($field:ident: $type:ty $(= $key:literal)?,)*) => {{
        use serde::ser::SerializeMap;
        slots!($($field)*);
        let mut map = $serializer.serialize_map(None)?;
        $extra.write(&mut map, Slot::End as u8, |map, slot, _write_null| {
            $(if slot == Slot::Tag as u8 {
                map.serialize_entry("type", $tag)?;
            })?
            $(if slot == Slot::$field as u8 && (_write_null || !Field::<$type>::is_none($field)) {
                map.serialize_entry(key!($field $($key)?), $field)?;
            })*
            Ok(())
        })?;
        map.end()
    }};
}

/// Numbers an object's typed keys for [`Extra`](crate::Extra).
macro_rules! slots {
    ($($field:ident)*) => {
        #[allow(unused_imports, reason = "an object may have no fields, or only optional ones")]
        use $crate::wire::read::{Field, Required};

        #[allow(non_camel_case_types, dead_code, reason = "variants are named after fields")]
        enum Slot {
            Tag = $crate::wire::extra::TAG_SLOT as isize,
            $($field,)*
            End,
        }
        const _: () = assert!(Slot::End as usize <= $crate::wire::extra::MAX_SLOTS);
    };
}

macro_rules! key {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $key:literal) => {
        $key
    };
}
