//! Reduces a JSON Schema to what a grammar can enforce.
//!
//! Whatever the reduced schema allows, the original allows too, except for keywords that are reported
//! as relaxed. References are resolved inside the schema only, so nothing is ever fetched.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::formats;

/// Limits on one schema: its subschemas, and their nesting with references followed.
const MAX_NODES: usize = 20_000;
const MAX_DEPTH: usize = 128;
/// Every subschema has copies of its path, which a long key would make huge. Subschemas whose paths
/// agree this far are relaxed together.
const MAX_PATH_BYTES: usize = 512;
/// The lexer has a state for each length up to a bound, so larger bounds are not enforced.
const MAX_COUNT: u64 = 8192;
/// Integers stay within what every JSON reader holds exactly in 64 bits.
const MAX_INTEGER: f64 = 9e18;
/// Trial compilations spent on finding the keywords that keep a schema from compiling.
const MAX_TRIALS: usize = 64;

pub(super) const COMBINATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];
const DEFINITIONS: &str = "#/$defs/";

/// A reduced schema. Its references are indexes into `definitions`, and never loop without nesting.
pub(super) struct Schema {
    pub root: Value,
    pub definitions: Vec<Value>,
    /// The paths of the keywords that are not enforced.
    pub relaxed: Vec<String>,
}

impl Schema {
    /// Keeps as much of `schema` as `compile` accepts. Fails if even its outline is refused.
    pub fn fit(schema: &Value, compile: impl Fn(&Schema) -> Result<(), String>) -> Result<Self, String> {
        let (whole, doubtful) = Reducer::run(schema, &HashSet::new());
        if compile(&whole).is_ok() {
            return Ok(whole);
        }
        let mut left_out: HashSet<&str> = doubtful.iter().map(String::as_str).collect();
        let mut best = Reducer::run(schema, &left_out).0;
        compile(&best)?;
        let mut groups = vec![doubtful.as_slice()];
        for _ in 0..MAX_TRIALS {
            let Some(group) = groups.pop() else { break };
            let mut fewer = left_out.clone();
            group.iter().for_each(|path| _ = fewer.remove(path.as_str()));
            let trial = Reducer::run(schema, &fewer).0;
            if compile(&trial).is_ok() {
                (best, left_out) = (trial, fewer);
            } else if group.len() > 1 {
                let (first, second) = group.split_at(group.len() / 2);
                groups.extend([second, first]);
            }
        }
        Ok(best)
    }

    /// Keeps every keyword that is usually enforceable.
    pub fn reduce(schema: &Value) -> Self {
        Reducer::run(schema, &HashSet::new()).0
    }

    /// The index of the definition that `node` refers to.
    pub fn reference(node: &Value) -> Option<usize> {
        node["$ref"].as_str()?.strip_prefix(DEFINITIONS)?.parse().ok()
    }

    /// `node` as a schema that stands alone, with only the definitions that it reaches.
    pub fn standalone(&self, node: &Value) -> Value {
        let mut alone = if node.is_object() { node.clone() } else { json!({"allOf": [node]}) };
        let (mut pending, mut reached) = (vec![node], Map::new());
        while let Some(part) = pending.pop() {
            pending.extend(part.as_array().into_iter().flatten());
            pending.extend(part.as_object().into_iter().flat_map(|members| members.values()));
            let index = Self::reference(part).filter(|&index| index < self.definitions.len());
            if let Some(index) = index.filter(|index| !reached.contains_key(&index.to_string())) {
                reached.insert(index.to_string(), self.definitions[index].clone());
                pending.push(&self.definitions[index]);
            }
        }
        if !reached.is_empty() {
            alone["$defs"] = Value::Object(reached);
        }
        alone
    }
}

struct Reducer<'a> {
    source: &'a Value,
    left_out: &'a HashSet<&'a str>,
    /// Whether an object may be closed to the properties that it lists.
    closes_objects: bool,
    indexes: HashMap<&'a str, usize>,
    definitions: Vec<Value>,
    relaxed: Vec<String>,
    /// Keywords that were kept, but that the compiler may refuse.
    doubtful: Vec<String>,
    nodes: usize,
}

impl<'a> Reducer<'a> {
    fn run(source: &'a Value, left_out: &'a HashSet<&'a str>) -> (Schema, Vec<String>) {
        let mut reducer = Self {
            source,
            left_out,
            closes_objects: !merges_objects(source),
            indexes: HashMap::new(),
            definitions: Vec::new(),
            relaxed: Vec::new(),
            doubtful: Vec::new(),
            nodes: 0,
        };
        let root = reducer.schema(source, "", 0);
        (Schema { root, definitions: reducer.definitions, relaxed: reducer.relaxed }, reducer.doubtful)
    }

    fn schema(&mut self, schema: &'a Value, path: &str, depth: usize) -> Value {
        self.nodes += 1;
        let path = &path[..path.floor_char_boundary(MAX_PATH_BYTES)];
        let Some(keywords) = schema.as_object() else { return Value::Bool(*schema != false) };
        let mut kept = Map::new();
        for (keyword, value) in keywords {
            if !asserts(keyword, value) {
                continue;
            }
            let path = format!("{path}.{keyword}");
            let is_left_out = self.left_out.contains(path.as_str());
            if !matches!(
                keyword.as_str(),
                "type" | "properties" | "required" | "additionalProperties" | "items"
            ) {
                self.doubtful.push(path.clone());
            }
            let has_room = depth < MAX_DEPTH && self.nodes < MAX_NODES;
            if is_left_out && keyword == "oneOf" && has_room && !keywords.contains_key("anyOf") {
                let options = self.keyword(keyword, value, &path, depth);
                kept.extend(options.map(|options| ("anyOf".to_owned(), options)));
            }
            match (has_room && !is_left_out).then(|| self.keyword(keyword, value, &path, depth)).flatten() {
                Some(value) => _ = kept.insert(keyword.clone(), value),
                None => self.relaxed.push(path),
            }
        }
        if kept.get("items").is_some_and(Value::is_array) {
            rename(&mut kept, "items", "prefixItems");
            rename(&mut kept, "additionalItems", "items");
        }
        kept.shift_remove("additionalItems");
        self.narrow(&mut kept, depth == 0);
        match kept.get("allOf").and_then(Value::as_array).map(Vec::as_slice) {
            Some([only]) if kept.len() == 1 => only.clone(),
            _ => kept.into(),
        }
    }

    /// The reduced value of a keyword, or `None` if it cannot be enforced.
    fn keyword(&mut self, keyword: &str, value: &'a Value, path: &str, depth: usize) -> Option<Value> {
        let mut child = |schema, name: &str| self.schema(schema, &format!("{path}{name}"), depth + 1);
        Some(match (keyword, value) {
            ("properties" | "patternProperties", Value::Object(members)) => members
                .iter()
                .map(|(name, schema)| (name.clone(), child(schema, &format!(".{name}"))))
                .collect(),
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(schemas)) => schemas
                .iter()
                .enumerate()
                .map(|(index, schema)| child(schema, &format!(".{index}")))
                .collect(),
            ("items" | "additionalItems" | "additionalProperties", schema) => child(schema, ""),
            ("$ref", Value::String(reference)) => {
                format!("{DEFINITIONS}{}", self.define(reference, depth)?).into()
            }
            ("minLength" | "maxLength" | "minItems" | "maxItems" | "maxProperties", count) => {
                count.as_u64().filter(|&count| count <= MAX_COUNT)?.into()
            }
            // A grammar cannot keep a key from being written twice, which would count once.
            ("minProperties", count) => count.as_u64().filter(|&count| count <= 1)?.into(),
            ("format", Value::String(format)) => formats::pattern(format).map(|_| value.clone())?,
            ("required", Value::Array(_))
            | ("type" | "enum" | "const" | "pattern" | "multipleOf", _)
            | ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _) => value.clone(),
            _ => return None,
        })
    }

    fn define(&mut self, reference: &'a str, depth: usize) -> Option<usize> {
        if let Some(&index) = self.indexes.get(reference) {
            return Some(index);
        }
        let target = self.resolve(reference).filter(|target| !self.refers_to_itself(target))?;
        let index = self.definitions.len();
        self.indexes.insert(reference, index);
        self.definitions.push(Value::Bool(true));
        self.definitions[index] = self.schema(target, &reference[1..].replace('/', "."), depth + 1);
        Some(index)
    }

    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        let pointer =
            percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?;
        self.source.pointer(&pointer)
    }

    /// Whether `start` leads back to itself without going into an array or object.
    fn refers_to_itself(&mut self, start: &'a Value) -> bool {
        let (mut pending, mut seen) = (vec![start], HashSet::new());
        while let Some(schema) = pending.pop() {
            self.nodes += 1;
            pending.extend(COMBINATORS.iter().filter_map(|keyword| schema[keyword].as_array()).flatten());
            let Some(reference) = schema["$ref"].as_str() else { continue };
            let target = self.resolve(reference);
            if target.is_some_and(|target| std::ptr::eq(target, start)) || self.nodes >= MAX_NODES {
                return true;
            }
            pending.extend(target.filter(|_| seen.insert(reference)));
        }
        false
    }

    /// Rules out what is valid but never wanted: invented keys, and integers that lose digits when read.
    /// Required properties move to the front, as in the hosted API.
    fn narrow(&self, schema: &mut Map<String, Value>, is_root: bool) {
        if schema.get("type").is_some_and(|kind| kind == "integer") && !schema.contains_key("enum") {
            schema.entry("minimum").or_insert((-MAX_INTEGER).into());
            schema.entry("maximum").or_insert(MAX_INTEGER.into());
        }
        let required: HashSet<String> = required(schema.get("required")).map(str::to_owned).collect();
        let Some(Value::Object(properties)) = schema.get_mut("properties") else { return };
        let (first, rest): (Vec<_>, Vec<_>) =
            std::mem::take(properties).into_iter().partition(|(name, _)| required.contains(name));
        let is_complete = first.len() == required.len() && (is_root || first.len() + rest.len() > 0);
        properties.extend(first.into_iter().chain(rest));
        if self.closes_objects && is_complete && !schema.contains_key("minProperties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
    }
}

/// The names in the value of a `required` keyword.
pub(super) fn required(names: Option<&Value>) -> impl Iterator<Item = &str> {
    names.and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

fn rename(schema: &mut Map<String, Value>, from: &str, to: &str) {
    if let Some(value) = schema.shift_remove(from) {
        schema.insert(to.to_owned(), value);
    }
}

/// Whether a keyword rules any value out. Unknown ones are annotations, as the standard says.
fn asserts(keyword: &str, value: &Value) -> bool {
    const ASSERTIONS: &str = "type enum const $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if \
        properties patternProperties additionalProperties unevaluatedProperties required minProperties \
        maxProperties dependencies dependentRequired dependentSchemas items prefixItems additionalItems \
        unevaluatedItems contains minItems maxItems minLength maxLength pattern minimum maximum \
        exclusiveMinimum exclusiveMaximum multipleOf";
    match keyword {
        "format" => value.as_str().is_some_and(formats::is_standard),
        "uniqueItems" => *value == true,
        "propertyNames" => *value != true && *value != json!({"type": "string"}),
        _ => ASSERTIONS.split_ascii_whitespace().any(|assertion| assertion == keyword),
    }
}

/// Whether some object is described by several schemas together, none of which lists all its properties.
fn merges_objects(schema: &Value) -> bool {
    let shapes =
        |schema: &Value| ["properties", "required", "items"].iter().any(|key| schema.get(key).is_some());
    let combinators = |schema: &Value| COMBINATORS.iter().filter(|key| schema.get(key).is_some()).count();
    let parts = schema["allOf"].as_array().into_iter().flatten();
    match schema {
        Value::Object(members) => {
            usize::from(shapes(schema)) + combinators(schema) > 1
                || parts.filter(|part| shapes(part) || combinators(part) > 0).count() > 1
                || members.values().any(merges_objects)
        }
        Value::Array(items) => items.iter().any(merges_objects),
        _ => false,
    }
}
