//! JSON Schemas from Rust types, in the forms that the API takes.

use antiphon_protocol::{CustomTool, Tool};
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema};
use serde_json::Value;

/// What structured output cannot enforce. The model is told these instead.
const UNENFORCED: [&str; 11] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "maxItems",
    "uniqueItems",
    "minProperties",
    "maxProperties",
];
/// The string formats that it can enforce.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"];

/// A tool whose arguments are a `T`, which must be a struct with braces. Its doc comment describes the tool.
pub fn tool<T: JsonSchema>(name: impl Into<String>) -> Tool {
    let mut schema = generate::<T>();
    let description = schema.remove("description").and_then(|it| it.as_str().map(str::to_owned));
    let input_schema = schema.to_value();
    Tool::Custom(CustomTool { name: name.into(), description, input_schema, ..CustomTool::default() })
}

/// The schema of `T` in the subset that structured output enforces: objects are closed, and bounds move
/// into descriptions. Maps and recursive types are left as they are, for the server to judge.
pub fn strict<T: JsonSchema>() -> Value {
    let mut schema = generate::<T>();
    RecursiveTransform(restrict).transform(&mut schema);
    schema.to_value()
}

/// Nested types are written in place, because small models do not follow a `$ref`.
fn generate<T: JsonSchema>() -> Schema {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.meta_schema = None;
        settings.inline_subschemas = true;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema
}

fn restrict(schema: &mut Schema) {
    let Some(keywords) = schema.as_object_mut() else { return };
    let is_object = |kind: &Value| kind == "object";
    let kinds = keywords.get("type").map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    if kinds.unwrap_or_default().iter().any(is_object) {
        keywords.entry("additionalProperties").or_insert(false.into());
    }
    // The variants of an enum exclude each other anyway.
    if let Some(variants) = keywords.shift_remove("oneOf") {
        keywords.insert("anyOf".into(), variants);
    }
    let mut notes = Vec::new();
    keywords.retain(|keyword, value| {
        if UNENFORCED.contains(&keyword.as_str()) || (keyword == "minItems" && value.as_u64() > Some(1)) {
            notes.push(format!("{keyword}: {value}"));
            return false;
        }
        keyword != "format" || FORMATS.iter().any(|format| value == format)
    });
    if !notes.is_empty() {
        let description = keywords.get("description").and_then(Value::as_str).unwrap_or_default();
        let description = format!("{description} ({})", notes.join(", "));
        keywords.insert("description".into(), description.trim_start().into());
    }
}

#[cfg(test)]
#[allow(dead_code, reason = "the types exist for their schemas")]
mod tests {
    use serde_json::json;

    use super::*;

    /// An order.
    #[derive(JsonSchema)]
    struct Order {
        /// How many.
        minimum: u8,
        address: Option<Address>,
    }

    #[derive(JsonSchema)]
    enum Address {
        Street { name: String },
    }

    #[test]
    fn a_strict_schema_is_closed_and_states_its_bounds_in_words() {
        let street = json!({
            "type": "object",
            "properties": {"name": {"type": "string"}},
            "required": ["name"],
            "additionalProperties": false,
        });
        let variant = json!({
            "type": "object",
            "properties": {"Street": street},
            "required": ["Street"],
            "additionalProperties": false,
        });
        let order = json!({
            "description": "An order.",
            "type": "object",
            "properties": {
                "minimum": {"description": "How many. (minimum: 0, maximum: 255)", "type": "integer"},
                "address": {"anyOf": [{"anyOf": [variant]}, {"type": "null"}]},
            },
            "required": ["minimum"],
            "additionalProperties": false,
        });
        assert_eq!(strict::<Order>(), order);
    }

    #[test]
    fn the_doc_comment_describes_the_tool() {
        /// The time.
        #[derive(JsonSchema)]
        struct Clock {}

        assert_eq!(tool::<Clock>("clock"), Tool::new("clock", "The time.", json!({"type": "object"})));
    }
}
