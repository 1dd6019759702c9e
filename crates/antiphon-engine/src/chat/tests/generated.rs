//! Random schemas, and an independent judge of what matches them.

use fastrand::Rng;
use serde_json::{Map, Value, json};

pub(super) fn matches(schema: &Value, value: &Value) -> bool {
    jsonschema::options().should_validate_formats(true).build(schema).unwrap().is_valid(value)
}

/// The schema of a tool, whose values are mostly short.
pub(super) fn tool_schema(random: &mut Rng) -> Value {
    let mut schema = object(random, 2);
    schema["$defs"] = json!({"shared": leaf(random)});
    schema
}

fn object(random: &mut Rng, depth: u8) -> Value {
    let mut names = ["id", "name", "name_2", "größe", "a.b", "type"];
    random.shuffle(&mut names);
    let names = &names[..random.usize(1..=3)];
    let properties: Map<_, _> = names.iter().map(|&name| (name.to_owned(), value(random, depth))).collect();
    let required: Vec<_> = names.iter().filter(|_| random.u8(..4) > 0).collect();
    let mut schema = json!({"type": "object", "properties": properties, "required": required});
    if random.bool() {
        schema["additionalProperties"] = false.into();
    }
    schema
}

fn value(random: &mut Rng, depth: u8) -> Value {
    match if depth == 0 { 9 } else { random.u8(..10) } {
        0 => object(random, depth - 1),
        1 => {
            json!({"type": "array", "items": value(random, depth - 1), "minItems": random.u8(..2), "maxItems": 2})
        }
        2 => json!({"anyOf": [value(random, depth - 1), value(random, depth - 1)]}),
        3 => json!({"$ref": "#/$defs/shared"}),
        4 => {
            json!({"type": "array", "prefixItems": [leaf(random), leaf(random)], "minItems": 2, "items": false})
        }
        _ => leaf(random),
    }
}

fn leaf(random: &mut Rng) -> Value {
    let (low, span) = (random.i32(-200..200), random.i32(8..500));
    match random.u8(..11) {
        0 => json!({"type": "boolean"}),
        1 => json!({"type": "integer", "minimum": low, "maximum": low + span}),
        2 => json!({"type": "integer", "exclusiveMinimum": low, "maximum": low + span, "multipleOf": 7}),
        3 => json!({"type": "number", "minimum": f64::from(low) / 4.0, "maximum": low.abs() + span}),
        4 => json!({"type": "string", "minLength": random.u8(..3), "maxLength": random.u8(3..9)}),
        5 => json!({"type": ["string", "null", "boolean"], "maxLength": 5}),
        6 => json!({"type": "string", "pattern": random.choice(["^[A-Z]{2}-\\d{1,3}$", "^(a|b/c){1,2}$"])}),
        7 => json!({"type": "string", "format": random.choice(["date", "ipv4"])}),
        8 => json!({"enum": ["red", "red \"wine\"", "北京", 3, null]}),
        9 => json!({"const": "a\nb"}),
        _ => json!({"type": "null"}),
    }
}
