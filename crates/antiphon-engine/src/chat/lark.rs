//! Writes a family's call syntax and a schema as a grammar in llguidance's Lark notation.
//!
//! llguidance compiles whatever is JSON. The rest of this file is for families that write strings bare.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::family::Arguments;
use super::kinds::Kinds;
use super::schema::{self, COMBINATORS, Schema};
use super::tokenizer::{Segment, Tokenizer};
use super::{formats, json};

const ANYTHING: &str = "/(?s:.*)/";
/// A key that the schema does not list.
const FREE_KEY: &str = r"/[\p{L}\p{N}_.$@-]{1,64}/";
const ANY_VALUE: &Value = &Value::Bool(true);
/// Each argument that is JSON repeats the definitions that it uses, so a grammar can dwarf its schema.
const MAX_GRAMMAR_BYTES: usize = 16 << 20;

/// An expression of the grammar, or why there is none.
type Expression = Result<String, String>;

/// The kinds of value that each argument of a tool may have.
#[derive(Clone, Default)]
pub(super) struct Parameters {
    listed: HashMap<String, Kinds>,
    others: Kinds,
}

impl Parameters {
    pub fn kinds(&self, key: &str) -> Kinds {
        self.listed.get(key).copied().unwrap_or(self.others)
    }
}

pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    text: String,
    names: usize,
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, text: String::new(), names: 0 }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.text)
    }

    /// Names with a lower-case `prefix` are rules, and those with an upper-case one are terminals.
    fn reserve(&mut self, prefix: char) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn define(&mut self, name: String, body: &str) -> String {
        _ = writeln!(self.text, "{name}: {body}");
        name
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.reserve('r');
        self.define(name, body)
    }

    fn terminal(&mut self, body: &str) -> String {
        let name = self.reserve('T');
        self.define(name, body)
    }

    /// A piece of a family's syntax.
    pub fn syntax(&self, syntax: &str) -> String {
        match syntax {
            "" => string(""),
            _ => self.tokenizer.segments(syntax).iter().map(segment).collect::<Vec<_>>().join(" "),
        }
    }

    /// JSON that matches `node`, spaced as rendered history is.
    pub fn json(&mut self, node: &Value, schema: &Schema) -> String {
        let ((item, key), mut alone) = (json::SEPARATORS, schema.standalone(node));
        alone["x-guidance"] =
            json!({"item_separator": item, "key_separator": key, "whitespace_flexible": false});
        self.rule(&format!("%json {alone}"))
    }

    /// The arguments of one tool.
    pub fn arguments(&mut self, style: Arguments, schema: &Schema) -> Result<(String, Parameters), String> {
        let root = if matches!(style, Arguments::Json) { Value::Null } else { inlined_root(schema)? };
        let mut bare = Bare { lark: self, schema, kinds: HashMap::new(), named: HashMap::new() };
        let mut parameters = Parameters::default();
        let expression = match style {
            Arguments::Json => self.json(&schema.root, schema),
            Arguments::Quoted { quote } => bare.quoted_object(&root, quote)?,
            Arguments::Tagged { before_key, after_key, after_value } => {
                let members = members(&root, after_key.trim_end())?;
                for member in &members {
                    match member.key {
                        Some(key) => _ = parameters.listed.insert(key.to_owned(), bare.kinds(member.value)),
                        None => parameters.others = bare.kinds(member.value),
                    }
                }
                bare.sequence(&members, [before_key, after_key, ""], |bare, value| {
                    bare.tagged(value, after_value)
                })?
            }
        };
        Ok((expression, parameters))
    }
}

/// Text that may come from a request, so never markup.
pub(super) fn string(text: &str) -> String {
    // Lark's strings are JSON's, except that DEL must be escaped too.
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

pub(super) fn either(options: &[String]) -> String {
    format!("({})", options.join(" | "))
}

fn segment(segment: &Segment) -> String {
    match segment {
        Segment::Text(text) => string(text),
        Segment::Markup(token) => format!("<[{token}]>"),
    }
}

fn regex(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(pattern, "dw"))
}

/// The root with its `$ref` replaced by the definition, so that [`members`] sees the keywords of both.
fn inlined_root(schema: &Schema) -> Result<Value, String> {
    let mut root = schema.root.clone();
    while let Some(index) = Schema::reference(&root) {
        let definition = &schema.definitions[index];
        let mut merged = definition.as_object().cloned().unwrap_or_default();
        for (keyword, value) in root.as_object().into_iter().flatten() {
            match keyword.as_str() {
                "$ref" if *definition != false => {}
                "additionalProperties" if *value == true || *value == json!({}) => {}
                // These would hold the definition's properties to two schemas at once.
                "properties" | "additionalProperties" | "$ref" => {
                    return Err("`$ref` cannot be enforced in this model's tool format".to_owned());
                }
                "required" => {
                    let both = [definition.get("required"), Some(value)];
                    merged.insert(keyword.clone(), both.into_iter().flat_map(schema::required).collect());
                }
                _ => _ = merged.insert(keyword.clone(), value.clone()),
            }
        }
        root = Value::Object(merged);
    }
    Ok(root)
}

/// A property, or with no key, any number of properties that are not listed.
struct Member<'a> {
    key: Option<&'a str>,
    value: &'a Value,
    is_required: bool,
}

/// The members of an object whose keys are written bare and end at `key_end`.
fn members<'a>(object: &'a Value, key_end: &str) -> Result<Vec<Member<'a>>, String> {
    let plain = ["type", "properties", "required", "additionalProperties"];
    let concerns_objects = |key: &str| key.ends_with("Properties") || ["enum", "const"].contains(&key);
    let mut keywords = object.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str());
    if let Some(keyword) =
        keywords.find(|k| !plain.contains(k) && (concerns_objects(k) || COMBINATORS.contains(k)))
    {
        return Err(format!("`{keyword}` cannot be enforced in this model's tool format"));
    }
    let mut is_required: HashSet<&str> = HashSet::new();
    let required: Vec<&str> =
        schema::required(object.get("required")).filter(|&key| is_required.insert(key)).collect();
    let others = object.get("additionalProperties").unwrap_or(ANY_VALUE);
    let listed =
        object["properties"].as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value));
    let unlisted =
        required.iter().filter(|key| object["properties"].get(key).is_none()).map(|&key| (key, others));
    let mut members = Vec::new();
    for (key, value) in listed.chain(unlisted) {
        if key.contains(key_end) || key.starts_with('}') {
            return Err(format!("the key {key:?} cannot be written in this model's tool format"));
        }
        members.push(Member { key: Some(key), value, is_required: is_required.contains(key) });
    }
    members.push(Member { key: None, value: others, is_required: false });
    Ok(members)
}

/// Writes one schema for a family whose strings are bare.
struct Bare<'a, 't> {
    lark: &'a mut Lark<'t>,
    schema: &'a Schema,
    kinds: HashMap<usize, Kinds>,
    /// The rule (`r`) or terminal (`T`) of each definition, and with no index, the rule for any value.
    named: HashMap<(char, Option<usize>), String>,
}

impl<'a> Bare<'a, '_> {
    fn kinds(&mut self, node: &Value) -> Kinds {
        Kinds::allowed(node, self.schema, &mut self.kinds)
    }

    fn shared(
        &mut self,
        key: (char, Option<usize>),
        body: impl FnOnce(&mut Self) -> Expression,
    ) -> Expression {
        if let Some(name) = self.named.get(&key) {
            return Ok(name.clone());
        }
        let name = self.lark.reserve(key.0);
        self.named.insert(key, name.clone());
        let body = body(self)?;
        Ok(self.lark.define(name, &body))
    }

    /// Members in their order, with the optional ones free to be left out.
    fn sequence(
        &mut self,
        members: &[Member<'a>],
        [before_key, after_key, separator]: [&str; 3],
        mut value: impl FnMut(&mut Self, &'a Value) -> Expression,
    ) -> Expression {
        let [before_key, after_key, separator] =
            [before_key, after_key, separator].map(|s| self.lark.syntax(s));
        let listed: Vec<String> = members.iter().filter_map(|member| member.key).map(string).collect();
        // What may follow when nothing has been written yet, and when something has.
        let (mut first, mut rest) = (string(""), string(""));
        for member in members.iter().rev().filter(|member| *member.value != false || member.is_required) {
            let key = match member.key {
                Some(key) => string(key),
                None if listed.is_empty() => FREE_KEY.to_owned(),
                None => self.lark.terminal(&format!("{FREE_KEY} & ~{}", either(&listed))),
            };
            let value = value(self, member.value)?;
            let item = self.lark.rule(&format!("{before_key} {key} {after_key} {value}"));
            let count = if member.is_required { "" } else { member.key.map_or("*", |_| "?") };
            let with_this = self.lark.rule(&format!("({separator} {item}){count} {rest}"));
            let starting_here = format!("{item} {}", if member.key.is_some() { &rest } else { &with_this });
            first = self.lark.rule(&if member.is_required {
                starting_here
            } else {
                either(&[starting_here, first])
            });
            rest = with_this;
        }
        Ok(first)
    }

    /// JSON that matches `node` and is of one of `kinds`.
    fn json(&mut self, node: &Value, kinds: Kinds) -> Expression {
        if self.lark.text.len() > MAX_GRAMMAR_BYTES {
            return Err("it is too large for this model's tool format".to_owned());
        }
        Ok(match self.kinds(node) == kinds {
            true => self.lark.json(node, self.schema),
            false => self.lark.json(&json!({"allOf": [{"type": kinds.names()}, node]}), self.schema),
        })
    }

    /// A bare string or JSON, and then `end`. A string may not look like another kind that is allowed.
    fn tagged(&mut self, node: &'a Value, end: &str) -> Expression {
        let (kinds, mut options) = (self.kinds(node), Vec::new());
        if kinds.has_any(Kinds::STRING) {
            let lookalikes = [
                (Kinds::NULL, r"/\s*null(\s(?s:.*))?/"),
                (Kinds::BOOLEAN, r"/\s*(true|false)(\s(?s:.*))?/"),
                (Kinds::NUMBER, r"/\s*-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?(\n(?s:.*)|\s*)/"),
                (Kinds::ARRAY, r"/\s*\[(?s:.*)/"),
                (Kinds::OBJECT, r"/\s*\{(?s:.*)/"),
            ];
            let mut text = vec![self.text(node)?];
            text.extend(
                lookalikes.iter().filter(|(kind, _)| kinds.has_any(*kind)).map(|(_, it)| format!("~{it}")),
            );
            options.push(self.text_until(&text.join(" & "), end));
        }
        if kinds != Kinds::STRING {
            let json = self.json(node, kinds & (Kinds::SCALARS | Kinds::CONTAINERS))?;
            options.push(format!("{json} {}", self.lark.syntax(end)));
        }
        Ok(either(&options))
    }

    /// `text` and then `end`. The lexer never steps back, so an `end` in ordinary tokens joins the terminal.
    fn text_until(&mut self, text: &str, end: &str) -> String {
        let segments = self.lark.tokenizer.segments(end);
        let (terminal, rest) = match segments.as_slice() {
            [Segment::Text(end), rest @ ..] => {
                let early_end = format!("{ANYTHING} {} {ANYTHING}", string(end.trim_end()));
                (format!("({text} & ~({early_end})) {}", string(end)), rest)
            }
            all => (text.to_owned(), all),
        };
        rest.iter().map(segment).fold(self.lark.terminal(&terminal), |all, next| format!("{all} {next}"))
    }

    /// A terminal for the strings that `node` allows.
    fn text(&mut self, node: &'a Value) -> Expression {
        let mut conditions = vec![ANYTHING.to_owned()];
        for (keyword, value) in node.as_object().into_iter().flatten() {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter();
            conditions.push(match (keyword.as_str(), value.as_str()) {
                ("enum" | "const", _) => {
                    either(&list.filter_map(Value::as_str).map(string).collect::<Vec<_>>())
                }
                ("minLength", _) => format!("/(?s:.{{{value},}})/"),
                ("maxLength", _) => format!("/(?s:.{{0,{value}}})/"),
                ("pattern", Some(pattern)) => regex(&whole_match(pattern)),
                ("format", Some(format)) => regex(&formats::pattern(format).unwrap_or_default()),
                ("allOf" | "anyOf" | "oneOf", _) => {
                    let parts: Vec<_> = list.filter(|part| self.kinds(part).has_any(Kinds::STRING)).collect();
                    if keyword == "oneOf" && parts.len() > 1 && !are_distinct_constants(&parts) {
                        return Err("the strings of a `oneOf` may overlap".to_owned());
                    }
                    let parts =
                        parts.into_iter().map(|part| self.text(part)).collect::<Result<Vec<_>, _>>()?;
                    format!("({})", parts.join(if keyword == "allOf" { " & " } else { " | " }))
                }
                ("$ref", _) => {
                    let (index, schema) = (Schema::reference(node).unwrap_or_default(), self.schema);
                    self.shared(('T', Some(index)), |bare| bare.text(&schema.definitions[index]))?
                }
                _ => continue,
            });
        }
        Ok(format!("({})", conditions[usize::from(conditions.len() > 1)..].join(" & ")))
    }

    /// A value in the notation of [`Arguments::Quoted`].
    fn quoted(&mut self, node: &'a Value, quote: &str) -> Expression {
        if node.as_object().map_or(*node == true, |keywords| keywords.is_empty()) {
            return self.shared(('r', None), |bare| bare.quoted_by_kind(ANY_VALUE, quote));
        }
        let (kinds, schema) = (self.kinds(node), self.schema);
        let keywords =
            node.as_object().map_or(0, |all| all.keys().filter(|keyword| *keyword != "type").count());
        if kinds.has_any(Kinds::CONTAINERS) && keywords == 1 {
            if let Some(index) =
                Schema::reference(node).filter(|&i| self.kinds(&schema.definitions[i]) == kinds)
            {
                return self
                    .shared(('r', Some(index)), |bare| bare.quoted(&schema.definitions[index], quote));
            }
            let options = node["anyOf"].as_array();
            if let Some(options) =
                options.filter(|all| all.iter().all(|one| self.kinds(one) | kinds == kinds))
            {
                let options = options.iter().map(|option| self.quoted(option, quote));
                return Ok(either(&options.collect::<Result<Vec<_>, _>>()?));
            }
        }
        self.quoted_by_kind(node, quote)
    }

    fn quoted_by_kind(&mut self, node: &'a Value, quote: &str) -> Expression {
        let (kinds, mut options) = (self.kinds(node), Vec::new());
        if kinds.has_any(Kinds::STRING) {
            let text = self.text(node)?;
            options.push(format!("{} {}", self.lark.syntax(quote), self.text_until(&text, quote)));
        }
        if kinds.has_any(Kinds::SCALARS) {
            options.push(self.json(node, kinds & Kinds::SCALARS)?);
        }
        if kinds.has_any(Kinds::ARRAY) {
            options.push(self.quoted_array(node, quote)?);
        }
        if kinds.has_any(Kinds::OBJECT) {
            options.push(self.quoted_object(node, quote)?);
        }
        if options.is_empty() {
            Err("no value matches".to_owned())
        } else {
            Ok(self.lark.rule(&either(&options)))
        }
    }

    fn quoted_object(&mut self, node: &'a Value, quote: &str) -> Expression {
        let mut members = members(node, ":")?;
        members.sort_by_key(|member| (member.key.is_none(), member.key.map(str::to_lowercase)));
        let members = self.sequence(&members, ["", ":", ","], |bare, value| bare.quoted(value, quote))?;
        Ok(format!(r#""{{" {members} "}}""#))
    }

    fn quoted_array(&mut self, node: &'a Value, quote: &str) -> Expression {
        let (least, most) = (node["minItems"].as_u64().unwrap_or(0), node["maxItems"].as_u64());
        let fits = |count: u64| least <= count && count <= most.unwrap_or(u64::MAX);
        let is_plain =
            COMBINATORS.iter().chain(&["enum", "const"]).all(|keyword| node.get(keyword).is_none());
        let items = match node["prefixItems"].as_array() {
            Some(tuple) if is_plain && fits(tuple.len() as u64) => tuple
                .iter()
                .map(|item| self.quoted(item, quote))
                .collect::<Result<Vec<_>, _>>()?
                .join(r#" "," "#),
            None if is_plain && fits(0) && (most == Some(0) || node["items"] == false) => String::new(),
            None if is_plain && fits(least) => {
                let item = self.quoted(node.get("items").unwrap_or(ANY_VALUE), quote)?;
                let more =
                    format!("{},{}", least.max(1) - 1, most.map_or(String::new(), |n| (n - 1).to_string()));
                format!(r#"({item} ("," {item}){{{more}}}){}"#, if least == 0 { "?" } else { "" })
            }
            _ => return Err("the array cannot be enforced in this model's tool format".to_owned()),
        };
        Ok(format!(r#""[" {items} "]""#))
    }
}

fn are_distinct_constants(schemas: &[&Value]) -> bool {
    let constants: HashSet<_> = schemas.iter().filter_map(|schema| schema["const"].as_str()).collect();
    constants.len() == schemas.len()
}

/// A schema's pattern may match anywhere, but a terminal matches the whole string.
fn whole_match(pattern: &str) -> String {
    let (start, pattern) = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
    let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (pattern, end) = anchored.map_or((pattern, "(?s:.*)"), |rest| (rest, ""));
    format!("{start}(?:{pattern}){end}")
}
