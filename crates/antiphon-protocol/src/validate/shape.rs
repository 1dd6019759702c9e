//! Walks a body beside the [`grammar`], and names the first field that is missing, unknown or mistyped.

use std::fmt;

use serde_json::Value;

use super::{Context, Endpoint, Excerpt, Verdict, grammar};
use crate::{ApiError, ApiVersion, JsonObject};

/// How many ignored fields are reported.
const MAX_IGNORED: usize = 16;

/// What a JSON value must be. Nothing is coerced.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    Any,
    Bool,
    Number,
    Integer {
        min: i64,
    },
    Text,
    Matching(Pattern),
    Choice(&'static [&'static str]),
    /// A choice to which betas add values, given with the family of each.
    BetaChoice(&'static [&'static str], &'static [(&'static str, &'static str)]),
    Role,
    /// An object with any fields.
    Object,
    Record(&'static [Field]),
    Tagged(&'static [Variant]),
    /// Like `Tagged`, but an unknown beta may add variants.
    Block(&'static [Variant]),
    Tool,
    List(&'static Shape),
    TextOr(&'static Shape),
}

/// A prefix, then one or more ASCII letters, digits and `symbols`.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    pub prefix: &'static str,
    pub symbols: &'static str,
    pub max: Option<usize>,
}

/// When a field or variant exists. At other times it is unknown.
#[derive(Clone, Copy)]
pub(super) enum Gate {
    Open,
    /// Not in `count_tokens`.
    Generating,
    /// Not in `count_tokens`, and only in the first version of the API.
    Sampling,
    /// With a beta whose name begins with one of these.
    Beta(&'static [&'static str]),
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Required,
    Optional,
    Nullable,
}

#[derive(Clone, Copy)]
pub(super) struct Field {
    key: &'static str,
    shape: Shape,
    presence: Presence,
    gate: Gate,
}

#[derive(Clone, Copy)]
pub(super) struct Variant {
    tag: &'static str,
    /// `None` if its fields are not checked.
    fields: Option<&'static [Field]>,
    gate: Gate,
}

pub(super) const fn required(key: &'static str, shape: Shape) -> Field {
    Field { key, shape, presence: Presence::Required, gate: Gate::Open }
}

pub(super) const fn optional(key: &'static str, shape: Shape) -> Field {
    Field { presence: Presence::Optional, ..required(key, shape) }
}

pub(super) const fn nullable(key: &'static str, shape: Shape) -> Field {
    Field { presence: Presence::Nullable, ..required(key, shape) }
}

pub(super) const fn variant(tag: &'static str, fields: &'static [Field]) -> Variant {
    Variant { tag, fields: Some(fields), gate: Gate::Open }
}

impl Field {
    pub const fn when(self, gate: Gate) -> Self {
        Self { gate, ..self }
    }
}

impl Variant {
    pub const fn opaque(tag: &'static str, gate: Gate) -> Self {
        Self { tag, fields: None, gate }
    }
}

/// Checks a whole body, and returns the paths of the unknown fields that an unknown beta let through.
pub(super) fn check(body: &JsonObject, context: &Context) -> Result<Vec<String>, ApiError> {
    let mut walker =
        Walker { context, tolerant: context.betas.unknown().next().is_some(), ignored: Vec::new() };
    walker.record(body, grammar::REQUEST, &Path::Root, |_| false)?;
    Ok(walker.ignored)
}

struct Walker<'a> {
    context: &'a Context,
    tolerant: bool,
    ignored: Vec<String>,
}

impl Walker<'_> {
    fn value(&mut self, value: &Value, shape: &Shape, path: &Path) -> Verdict {
        let text = || value.as_str().ok_or_else(|| path.should_be("a valid string"));
        let object = || value.as_object().ok_or_else(|| path.should_be("an object"));
        let expect = |holds: bool, what: &str| holds.ok_or_else(|| path.should_be(what));
        match *shape {
            Shape::Any => Ok(()),
            Shape::Bool => expect(value.is_boolean(), "a valid boolean"),
            Shape::Number => expect(value.is_number(), "a valid number"),
            Shape::Integer { min } => match value.as_i64() {
                Some(number) if number < min => {
                    Err(path.should_be(format!("greater than or equal to {min}")))
                }
                number => expect(number.is_some(), "a valid integer"),
            },
            Shape::Text => text().map(drop),
            Shape::Matching(pattern) if pattern.matches(text()?) => Ok(()),
            Shape::Matching(pattern) => Err(path.fault(format!("String should match pattern '{pattern}'"))),
            Shape::Choice(choices) | Shape::BetaChoice(choices, _)
                if choices.iter().any(|it| value == it) =>
            {
                Ok(())
            }
            Shape::Choice(choices) => Err(path.should_be(one_of(choices))),
            Shape::BetaChoice(choices, added) => {
                let text = text()?;
                if added.iter().any(|(it, beta)| text == *it && self.context.betas.has_family(beta)) {
                    return Ok(());
                }
                self.tolerate(path, || path.should_be(one_of(choices)))
            }
            Shape::Role => match text()? {
                "user" | "assistant" | "system" => Ok(()),
                role => Err(path.fault(format!(
                    r#"Unexpected role "{}". Allowed roles are "user", "assistant" or "system"."#,
                    Excerpt(role)
                ))),
            },
            Shape::Object => object().map(drop),
            Shape::Record(fields) => self.record(object()?, fields, path, |_| false),
            Shape::Tagged(variants) => self.tagged(object()?, variants, path, false),
            Shape::Block(variants) => self.tagged(object()?, variants, path, true),
            Shape::Tool => self.tool(object()?, path),
            Shape::List(item) => {
                let mut items =
                    value.as_array().ok_or_else(|| path.should_be("a valid array"))?.iter().enumerate();
                items.try_for_each(|(index, value)| self.value(value, item, &Path::Index(path, index)))
            }
            Shape::TextOr(_) if value.is_string() => Ok(()),
            Shape::TextOr(other) => self.value(value, other, path),
        }
    }

    /// `is_exempt` says which keys may appear besides `fields`.
    fn record(
        &mut self,
        object: &JsonObject,
        fields: &[Field],
        path: &Path,
        is_exempt: fn(&str) -> bool,
    ) -> Verdict {
        let context = self.context;
        let required =
            fields.iter().filter(|it| it.presence == Presence::Required && it.gate.is_open(context));
        if let Some(missing) = required.map(|field| field.key).find(|key| !object.contains_key(*key)) {
            return Err(Path::Key(path, missing).fault("Field required"));
        }
        for (key, value) in object {
            let path = Path::Key(path, key);
            let unknown = || path.fault("Extra inputs are not permitted");
            let Some(field) = fields.iter().find(|field| field.key == key) else {
                if !is_exempt(key) {
                    self.tolerate(&path, unknown)?;
                }
                continue;
            };
            match field.gate {
                gate if gate.is_open(context) => {}
                Gate::Beta(_) => self.tolerate(&path, unknown)?,
                // No beta brings back a field that this endpoint or version lacks.
                _ => return Err(unknown()),
            }
            if !(value.is_null() && field.presence == Presence::Nullable) {
                self.value(value, &field.shape, &path)?;
            }
        }
        Ok(())
    }

    fn tagged(&mut self, object: &JsonObject, variants: &[Variant], path: &Path, may_grow: bool) -> Verdict {
        let tag = object.get("type").ok_or_else(|| Path::Key(path, "type").fault("Field required"))?;
        let tag = tag.as_str().ok_or_else(|| Path::Key(path, "type").should_be("a valid string"))?;
        let context = self.context;
        let known = || variants.iter().filter(|variant| variant.gate.is_open(context));
        let unknown = || path.unknown_tag(tag, &quoted(known().map(|variant| variant.tag)));
        match known().find(|variant| variant.tag == tag).map(|variant| variant.fields) {
            Some(Some(fields)) => self.record(object, fields, &Path::Key(path, tag), |key| key == "type"),
            Some(None) => Ok(()),
            None if may_grow => self.tolerate(&Path::Key(path, tag), unknown),
            None => Err(unknown()),
        }
    }

    /// Built-in tools come and go with models, so any dated `type` counts as one.
    fn tool(&mut self, tool: &JsonObject, path: &Path) -> Verdict {
        let is_date = |date: &str| date.len() == 8 && date.bytes().all(|byte| byte.is_ascii_digit());
        match tool.get("type").and_then(Value::as_str) {
            None | Some("custom") => {
                self.record(tool, grammar::CUSTOM_TOOL, &Path::Key(path, "custom"), |_| false)
            }
            Some(tag)
                if tag == "mcp_toolset" || tag.rsplit_once('_').is_some_and(|(_, date)| is_date(date)) =>
            {
                self.record(tool, grammar::BUILTIN_TOOL, &Path::Key(path, tag), |_| true)
            }
            Some(tag) => {
                Err(path.unknown_tag(tag, "'custom', or a built-in tool such as 'web_search_20250305'"))
            }
        }
    }

    /// Lets something unknown through if an unknown beta may have brought it.
    fn tolerate(&mut self, path: &Path, fault: impl FnOnce() -> ApiError) -> Verdict {
        if !self.tolerant {
            return Err(fault());
        }
        if self.ignored.len() < MAX_IGNORED {
            self.ignored.push(path.to_string());
        }
        Ok(())
    }
}

fn quoted<'a>(words: impl Iterator<Item = &'a str>) -> String {
    words.map(|word| format!("'{word}'")).collect::<Vec<_>>().join(", ")
}

fn one_of(choices: &[&str]) -> String {
    match choices {
        [others @ .., last] if !others.is_empty() => {
            format!("{} or '{last}'", quoted(others.iter().copied()))
        }
        _ => quoted(choices.iter().copied()),
    }
}

impl Gate {
    fn is_open(self, context: &Context) -> bool {
        match self {
            Self::Open => true,
            Self::Generating => context.endpoint == Endpoint::Messages,
            Self::Sampling => Self::Generating.is_open(context) && context.version == ApiVersion::V2023_06_01,
            Self::Beta(families) => families.iter().any(|family| context.betas.has_family(family)),
        }
    }
}

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        text.strip_prefix(self.prefix).is_some_and(|rest| {
            (1..=self.max.unwrap_or(usize::MAX)).contains(&rest.len())
                && rest.chars().all(|char| char.is_ascii_alphanumeric() || self.symbols.contains(char))
        })
    }
}

/// As a regular expression.
impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.max.map_or("+".into(), |max| format!("{{1,{max}}}"));
        write!(f, "^{}[a-zA-Z0-9{}]{count}$", self.prefix, self.symbols)
    }
}

/// The way to a value. It lives on the stack, and becomes text only in a message.
enum Path<'a> {
    Root,
    Key(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
}

impl Path<'_> {
    fn fault(&self, message: impl fmt::Display) -> ApiError {
        ApiError::invalid_at(self, message)
    }

    fn should_be(&self, what: impl fmt::Display) -> ApiError {
        self.fault(format_args!("Input should be {what}"))
    }

    fn unknown_tag(&self, tag: &str, expected: &str) -> ApiError {
        let tag = Excerpt(tag);
        self.fault(format!(
            "Input tag '{tag}' found using 'type' does not match any of the expected tags: {expected}"
        ))
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Key(Self::Root, key) => write!(f, "{}", Excerpt(key)),
            Self::Key(parent, key) => write!(f, "{parent}.{}", Excerpt(key)),
            Self::Index(parent, index) => write!(f, "{parent}.{index}"),
        }
    }
}
