//! Reads tool calls as they are generated, and gives their arguments as JSON.
//!
//! The grammar has already passed every byte, so this only finds where each part ends.

use std::collections::HashMap;
use std::sync::Arc;

use antiphon_protocol::Piece;
use serde_json::Value;

use super::family::{Arguments, Family};
use super::kinds::Kinds;
use super::lark::Parameters;
use super::readable::Readable;
use super::tokenizer::Tokenizer;
use super::utf8::Decoder;

/// A family's syntax in the bytes of one vocabulary. Parts that the family lacks are empty.
#[derive(Default)]
struct Syntax {
    before_name: Vec<u8>,
    after_name: Vec<u8>,
    after_arguments: Vec<u8>,
    before_key: Vec<u8>,
    after_key: Vec<u8>,
    /// Ends a bare value, and in the quoted notation also begins it.
    after_value: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    BeforeName,
    Name,
    AfterName,
    Json {
        in_string: bool,
        is_escaped: bool,
    },
    /// Between tagged arguments.
    Tags,
    TaggedKey,
    /// A tagged value that is a string or JSON, or may yet be either.
    TaggedValue(Kinds),
    /// Outside the strings and keys of the quoted notation.
    Quoted,
    QuotedKey,
    BareString,
    AfterArguments,
}

pub(super) struct CallParser {
    style: Arguments,
    syntax: Syntax,
    parameters: Arc<HashMap<String, Parameters>>,
    state: State,
    unread: Vec<u8>,
    decoder: Decoder,
    name: String,
    /// The open call's arguments so far, and how much of them has been given out.
    json: String,
    given: Readable,
    /// The brackets that are open.
    nesting: Vec<u8>,
    is_sound: bool,
}

impl CallParser {
    pub fn new(family: &Family, tokenizer: &Tokenizer, parameters: Arc<HashMap<String, Parameters>>) -> Self {
        let (before_key, after_key, after_value) = match family.arguments {
            Arguments::Json => ("", "", ""),
            Arguments::Tagged { before_key, after_key, after_value } => (before_key, after_key, after_value),
            Arguments::Quoted { quote } => ("", ":", quote),
        };
        let bytes = |syntax| tokenizer.syntax_bytes(syntax);
        let syntax = Syntax {
            before_name: bytes(family.before_name),
            after_name: bytes(family.after_name),
            after_arguments: bytes(family.after_arguments),
            before_key: bytes(before_key),
            after_key: bytes(after_key),
            after_value: bytes(after_value),
        };
        Self {
            style: family.arguments,
            syntax,
            parameters,
            state: State::BeforeName,
            unread: Vec::new(),
            decoder: Decoder::default(),
            name: String::new(),
            json: String::new(),
            given: Readable::default(),
            nesting: Vec::new(),
            is_sound: true,
        }
    }

    pub fn push(&mut self, bytes: &[u8], pieces: &mut Vec<Piece>) {
        let mut unread = std::mem::take(&mut self.unread);
        unread.extend(bytes);
        let mut rest = unread.as_slice();
        while let Some(after) = self.step(rest, pieces) {
            rest = after;
        }
        self.unread = rest.to_vec();
        self.give(pieces);
    }

    /// Whether every call is finished and reads as JSON. The grammar allows `1e999`, but no reader does.
    pub fn is_sound(&self) -> bool {
        self.is_sound && self.state == State::BeforeName && !self.name.is_empty()
    }

    fn give(&mut self, pieces: &mut Vec<Piece>) {
        let json = self.given.advance(&self.json);
        if !json.is_empty() {
            pieces.push(Piece::ToolInput(json.to_owned()));
        }
    }

    /// Reads a little and returns the rest, or `None` if more bytes are needed.
    fn step<'a>(&mut self, bytes: &'a [u8], pieces: &mut Vec<Piece>) -> Option<&'a [u8]> {
        let (state, rest) = match self.state {
            State::BeforeName => (State::Name, split(bytes, &self.syntax.before_name)?.1),
            State::Name => {
                let (name, rest) = bytes.split_at(bytes.iter().position(|&byte| !is_name_byte(byte))?);
                self.name = String::from_utf8_lossy(name).into_owned();
                pieces.push(Piece::ToolCall { name: self.name.clone() });
                (State::AfterName, rest)
            }
            State::AfterName => {
                let rest = bytes.get(self.syntax.after_name.len()..)?;
                match self.style {
                    Arguments::Json => (State::Json { in_string: false, is_escaped: false }, rest),
                    Arguments::Quoted { .. } => (State::Quoted, rest),
                    Arguments::Tagged { .. } => (self.write("{", State::Tags), rest),
                }
            }
            State::Json { in_string, is_escaped } => {
                let (&byte, rest) = bytes.split_first()?;
                self.json.push_str(&self.decoder.push([byte]));
                let (in_string, is_escaped) =
                    (in_string != (byte == b'"' && !is_escaped), byte == b'\\' && !is_escaped);
                let is_over = !in_string && self.nest(byte);
                (if is_over { State::AfterArguments } else { State::Json { in_string, is_escaped } }, rest)
            }
            State::Tags => match bytes.strip_prefix(self.syntax.before_key.as_slice()) {
                Some(rest) => {
                    (self.write(if self.json.len() > 1 { ", " } else { "" }, State::TaggedKey), rest)
                }
                None if bytes.starts_with(&self.syntax.after_arguments) => {
                    (self.write("}", State::AfterArguments), bytes)
                }
                None => return None,
            },
            State::TaggedKey => {
                let (key, rest) = self.key(bytes)?;
                match self.parameters.get(&self.name)?.kinds(&key) {
                    Kinds::STRING => (self.write("\"", State::BareString), rest),
                    kinds => (State::TaggedValue(kinds), rest),
                }
            }
            State::TaggedValue(kinds) => self.tagged_value(bytes, kinds)?,
            State::Quoted => self.quoted(bytes)?,
            State::QuotedKey if bytes.starts_with(b"}") => (State::Quoted, bytes),
            State::QuotedKey => (State::Quoted, self.key(bytes)?.1),
            State::BareString => {
                let (text, rest, is_over) = read_until(bytes, &self.syntax.after_value)?;
                let escaped = Value::from(self.decoder.push(text.iter().copied())).to_string();
                self.json.push_str(&escaped[1..escaped.len() - usize::from(!is_over)]);
                let next =
                    if matches!(self.style, Arguments::Quoted { .. }) { State::Quoted } else { State::Tags };
                (if is_over { next } else { State::BareString }, rest)
            }
            State::AfterArguments => {
                let rest = bytes.get(self.syntax.after_arguments.len()..)?;
                self.give(pieces);
                self.is_sound &= serde_json::from_str::<Value>(&std::mem::take(&mut self.json)).is_ok();
                self.given = Readable::default();
                (State::BeforeName, rest)
            }
        };
        self.state = state;
        Some(rest)
    }

    fn write(&mut self, json: &str, next: State) -> State {
        self.json.push_str(json);
        next
    }

    /// Follows brackets. Returns whether `byte` closes the outermost.
    fn nest(&mut self, byte: u8) -> bool {
        match byte {
            b'{' | b'[' => self.nesting.push(byte),
            b'}' | b']' => return self.nesting.pop().is_some() && self.nesting.is_empty(),
            _ => {}
        }
        false
    }

    fn key<'a>(&mut self, bytes: &'a [u8]) -> Option<(String, &'a [u8])> {
        let (key, rest) = split(bytes, &self.syntax.after_key)?;
        let key = String::from_utf8_lossy(key).into_owned();
        self.json.push_str(&format!("{}: ", Value::from(key.as_str())));
        Some((key, rest))
    }

    fn tagged_value<'a>(&mut self, bytes: &'a [u8], kinds: Kinds) -> Option<(State, &'a [u8])> {
        if !kinds.has_any(Kinds::STRING) {
            return self.tagged_json(bytes);
        }
        // The grammar keeps a string from looking like any other kind that is allowed.
        let kind = match bytes.first()? {
            b'[' => Kinds::ARRAY,
            b'{' => Kinds::OBJECT,
            b'n' | b't' | b'f' | b'-' | b'0'..=b'9' => {
                let (value, _, is_over) = read_until(bytes, &self.syntax.after_value)?;
                let may_be_scalar = !value.iter().any(u8::is_ascii_whitespace);
                if may_be_scalar && !is_over {
                    return None;
                }
                let scalar = serde_json::from_slice(value).ok().filter(|_| may_be_scalar);
                scalar.as_ref().map_or(Kinds::STRING, Kinds::of)
            }
            _ => Kinds::STRING,
        };
        Some(match kinds.has_any(kind) && kind != Kinds::STRING {
            true => (State::TaggedValue(kind), bytes),
            false => (self.write("\"", State::BareString), bytes),
        })
    }

    fn tagged_json<'a>(&mut self, bytes: &'a [u8]) -> Option<(State, &'a [u8])> {
        let (json, rest, is_over) = read_until(bytes, &self.syntax.after_value)?;
        self.json.push_str(&self.decoder.push(json.iter().copied()));
        Some((if is_over { State::Tags } else { self.state }, rest))
    }

    fn quoted<'a>(&mut self, bytes: &'a [u8]) -> Option<(State, &'a [u8])> {
        let (&byte, rest) = bytes.split_first()?;
        if self.syntax.after_value.first() == Some(&byte) {
            let rest = bytes.get(self.syntax.after_value.len()..)?;
            return Some((self.write("\"", State::BareString), rest));
        }
        self.json.push(char::from(byte));
        let is_over = self.nest(byte);
        Some(match byte {
            _ if is_over => (State::AfterArguments, rest),
            b'{' | b',' if self.nesting.last() == Some(&b'{') => (State::QuotedKey, rest),
            _ => (State::Quoted, rest),
        })
    }
}

pub(super) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

fn split<'a>(bytes: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = bytes.windows(separator.len()).position(|window| window == separator)?;
    Some((&bytes[..at], &bytes[at + separator.len()..]))
}

/// What surely comes before `end`, the rest, and whether `end` was reached. `None` if that is nothing yet.
fn read_until<'a>(bytes: &'a [u8], end: &[u8]) -> Option<(&'a [u8], &'a [u8], bool)> {
    if let Some((before, after)) = split(bytes, end) {
        return Some((before, after, true));
    }
    let sure = (0..=bytes.len()).find(|&at| end.starts_with(&bytes[at..])).filter(|&at| at > 0)?;
    Some((&bytes[..sure], &bytes[sure..], false))
}
