//! Judges the JSON Schemas in a request. A `$ref` is only ever followed inside its own schema.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::Excerpt;
use crate::open_weight::Schema;

/// The deepest that schemas may nest once their references are written out.
const MAX_EXPANDED_DEPTH: usize = 256;
/// Examples are not matched against a schema with more parts than this once its references are written
/// out, since a few lines of references can stand for billions.
const MAX_EXPANDED_PARTS: u64 = 10_000;

/// Keywords whose value is a schema, or an array of schemas.
const APPLICATORS: &[&str] = &[
    "additionalProperties",
    "allOf",
    "anyOf",
    "contains",
    "contentSchema",
    "else",
    "if",
    "items",
    "not",
    "oneOf",
    "prefixItems",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
];
/// Keywords whose value maps names to schemas that apply.
const SCHEMA_MAPS: &[&str] = &["properties", "patternProperties", "dependentSchemas"];
/// Keywords whose value maps names to schemas that apply only where a `$ref` says so.
const DEFINITIONS: &[&str] = &["$defs", "definitions"];
const NUMERIC_BOUNDS: &[&str] = &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const OTHER_KEYWORDS: &[&str] = &[
    "const",
    "contentEncoding",
    "contentMediaType",
    "default",
    "dependentRequired",
    "deprecated",
    "description",
    "enum",
    "examples",
    "format",
    "maxContains",
    "maxItems",
    "maxLength",
    "maxProperties",
    "minContains",
    "minItems",
    "minLength",
    "minProperties",
    "pattern",
    "readOnly",
    "required",
    "title",
    "type",
    "uniqueItems",
    "writeOnly",
];

/// The parameters that make a grammar costly, which are limited for a whole request.
#[derive(Default)]
pub(super) struct Complexity {
    pub optional: usize,
    pub unions: usize,
}

/// Holds a schema against draft 2020-12, whatever its `$schema` says.
pub(super) fn check_valid(schema: &Value) -> Result<(), String> {
    jsonschema::draft202012::meta::validate(schema).map_err(|error| {
        format!("JSON schema is invalid. It must match JSON Schema draft 2020-12: {}", describe(&error))
    })
}

/// The first example that misses the schema, and why. A recursive or huge schema is given the benefit
/// of the doubt.
pub(super) fn first_mismatch(schema: &Value, examples: &[Value]) -> Option<(usize, String)> {
    if examples.is_empty() || expanded_parts(schema).ok()? > MAX_EXPANDED_PARTS {
        return None;
    }
    let validator = jsonschema::draft202012::options().offline().build(schema).ok()?;
    examples.iter().enumerate().find_map(|(index, example)| {
        let error = validator.validate(example).err()?;
        Some((index, format!("Example does not match input_schema: {}", describe(&error))))
    })
}

impl Schema {
    /// Compiles a schema as draft 2020-12, or says why it cannot. It may be recursive. Nothing is fetched.
    pub fn new(schema: &Value) -> Result<Self, String> {
        let mut expansion = Expansion { may_recur: true, ..Expansion::of(schema) };
        if expansion.parts(schema, 0)? > MAX_EXPANDED_PARTS {
            return Err("Schema is too complex for compilation.".into());
        }
        let mut schema = schema.clone();
        if let Some(keywords) = schema.as_object_mut() {
            // The API takes `null` for a tool's `properties` and `required`.
            keywords.retain(|key, value| match key.as_str() {
                "properties" | "required" => !value.is_null(),
                other => other != "$schema",
            });
        }
        let validator = jsonschema::draft202012::options().offline().build(&schema);
        validator.map(Self).map_err(|error| describe(&error))
    }

    /// Whether `json` is one JSON value that meets the schema.
    pub fn admits(&self, json: &str) -> bool {
        serde_json::from_str::<Value>(json).is_ok_and(|value| self.0.is_valid(&value))
    }
}

/// Holds a schema to the subset that the hosted API can enforce, and adds its parameters to `total`.
pub(super) fn check_strict(
    schema: &Value,
    standard_only: bool,
    total: &mut Complexity,
) -> Result<(), String> {
    let mut pending = vec![schema];
    while let Some(part) = pending.pop() {
        check_keywords(part, standard_only)?;
        let required: HashSet<_> =
            part["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        for (name, property) in part["properties"].as_object().into_iter().flatten() {
            total.optional += usize::from(!required.contains(name.as_str()));
            total.unions += usize::from(property["type"].is_array() || property.get("anyOf").is_some());
        }
        pending.extend(applied(part).chain(named(part, DEFINITIONS)));
    }
    expanded_parts(schema).map(drop)
}

fn describe(error: &jsonschema::ValidationError) -> String {
    format!("{} at '{}'", Excerpt(&error.masked().to_string()), Excerpt(error.instance_path().as_str()))
}

fn check_keywords(schema: &Value, standard_only: bool) -> Result<(), String> {
    let Some(keywords) = schema.as_object() else { return Ok(()) };
    let kind = &schema["type"];
    let is =
        |name: &str| kind == name || kind.as_array().is_some_and(|kinds| kinds.iter().any(|it| it == name));
    if is("object") && schema["additionalProperties"] != false {
        return Err("For 'object' type, 'additionalProperties' must be explicitly set to false".into());
    }
    for (keyword, value) in keywords {
        let keyword = keyword.as_str();
        let unsupported =
            |kind: &str| Err(format!("For '{kind}' type, property '{keyword}' is not supported"));
        match keyword {
            _ if NUMERIC_BOUNDS.contains(&keyword) => {
                return unsupported(if is("integer") { "integer" } else { "number" });
            }
            "maxItems" => return unsupported("array"),
            "minItems" if value.as_u64() > Some(1) => {
                return Err("For 'array' type, 'minItems' values other than 0 or 1 are not supported".into());
            }
            "pattern" if value.as_str().is_some_and(looks_around) => {
                return Err("For 'string' type, look-around in 'pattern' is not supported".into());
            }
            _ if standard_only && !is_standard(keyword) => {
                return Err(format!("Invalid schema: keyword '{}' is not supported", Excerpt(keyword)));
            }
            _ => {}
        }
    }
    Ok(())
}

fn is_standard(keyword: &str) -> bool {
    let lists = [APPLICATORS, SCHEMA_MAPS, DEFINITIONS, NUMERIC_BOUNDS, OTHER_KEYWORDS];
    keyword.starts_with('$') || lists.iter().any(|list| list.contains(&keyword))
}

fn looks_around(pattern: &str) -> bool {
    let unescaped = pattern.replace(r"\\", "").replace(r"\(", "");
    ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|opening| unescaped.contains(opening))
}

/// The schemas directly inside `schema` that apply to a value or its parts.
fn applied(schema: &Value) -> impl Iterator<Item = &Value> {
    let direct = entries(schema, APPLICATORS);
    let direct = direct.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    direct.chain(named(schema, SCHEMA_MAPS))
}

fn named<'a>(schema: &'a Value, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    entries(schema, keywords).filter_map(Value::as_object).flat_map(|schemas| schemas.values())
}

fn entries<'a>(schema: &'a Value, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    let entries = schema.as_object().into_iter().flatten();
    entries.filter(|(key, _)| keywords.contains(&key.as_str())).map(|(_, value)| value)
}

/// How many parts a schema would have with its references written out, or why they cannot be.
fn expanded_parts(schema: &Value) -> Result<u64, String> {
    Expansion::of(schema).parts(schema, 0)
}

struct Expansion<'a> {
    root: &'a Value,
    /// The references that are being written out, outermost first.
    open: Vec<&'a str>,
    sizes: HashMap<&'a str, u64>,
    /// Whether a reference back to an open one counts as one part, and not as a fault.
    may_recur: bool,
}

impl<'a> Expansion<'a> {
    fn of(root: &'a Value) -> Self {
        Self { root, open: Vec::new(), sizes: HashMap::new(), may_recur: false }
    }

    fn parts(&mut self, schema: &'a Value, depth: usize) -> Result<u64, String> {
        if depth > MAX_EXPANDED_DEPTH {
            return Err("Schema is too complex for compilation.".into());
        }
        let own = schema["$ref"].as_str().map_or(Ok(1), |reference| self.follow(reference, depth))?;
        applied(schema).try_fold(own, |sum, part| Ok(sum.saturating_add(self.parts(part, depth + 1)?)))
    }

    fn follow(&mut self, reference: &'a str, depth: usize) -> Result<u64, String> {
        if let Some(size) = self.sizes.get(reference) {
            return Ok(*size);
        }
        if let Some(start) = self.open.iter().position(|open| *open == reference) {
            if self.may_recur {
                return Ok(1);
            }
            let cycle = self.open[start..].iter().chain([&reference]);
            let names: Vec<_> = cycle.filter_map(|reference| reference.rsplit('/').next()).collect();
            return Err(format!(
                "Invalid schema: Circular reference detected in schema definitions: {}. \
                 Self-referencing or mutually-referencing definitions are not supported.",
                Excerpt(&names.join(" -> "))
            ));
        }
        let target =
            reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer)).ok_or_else(|| {
                format!("Invalid schema: $ref '{}' does not point into this schema.", Excerpt(reference))
            })?;
        self.open.push(reference);
        let size = self.parts(target, depth + 1)?;
        self.open.pop();
        self.sizes.insert(reference, size);
        Ok(size)
    }
}
