//! Edits the top level of a JSON object, and leaves the bytes of every other field as they are.

use std::borrow::Cow;
use std::fmt;

use antiphon_protocol::ApiError;
use serde::de::{DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// Many times what the API defines. It bounds the memory that a body of tiny fields takes.
const MAX_FIELDS: usize = 1000;

pub(super) struct Fields<'a>(Vec<Field<'a>>);

struct Field<'a> {
    name: String,
    /// The name as it was written, with its colon and the space around them.
    label: Cow<'a, str>,
    value: Cow<'a, str>,
}

impl<'a> Fields<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, ApiError> {
        let invalid =
            |why: &dyn fmt::Display| ApiError::invalid(format!("The request body is not valid JSON: {why}"));
        let text = str::from_utf8(body).map_err(|cause| invalid(&cause))?;
        let mut reader = serde_json::Deserializer::from_str(text);
        let fields = reader.deserialize_map(Splitter(text));
        fields.and_then(|fields| reader.end().map(|()| fields)).map_err(|cause| invalid(&cause))
    }

    /// A field's JSON, unless it is absent or null. Of two with one name, the last counts.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|field| field.name == name).map(|field| &*field.value).filter(|it| *it != "null")
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.text(name).map(serde_json::from_str).transpose();
        value.map_err(|_| ApiError::invalid_at(name, "Input has the wrong type"))
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|field| field.name != name);
    }

    pub fn set(&mut self, name: &str, value: &Value) {
        self.remove(name);
        let label = format!("{}:", Value::from(name)).into();
        self.0.push(Field { name: name.into(), label, value: value.to_string().into() });
    }

    pub fn set_default(&mut self, name: &str, value: &Value) {
        if self.text(name).is_none() {
            self.set(name, value);
        }
    }

    pub fn to_json(&self) -> String {
        let mut pieces = vec!["{"];
        for (index, field) in self.0.iter().enumerate() {
            pieces.extend([if index == 0 { "" } else { "," }, &field.label, &field.value]);
        }
        pieces.push("}");
        pieces.concat()
    }
}

/// Reads the object that is the whole of this text.
struct Splitter<'a>(&'a str);

impl<'a> Visitor<'a> for Splitter<'a> {
    type Value = Fields<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Fields<'a>, A::Error> {
        let (mut fields, mut read) = (Vec::new(), 0);
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            if fields.len() == MAX_FIELDS {
                return Err(serde::de::Error::custom(format!("more than {MAX_FIELDS} fields")));
            }
            let value = value.get();
            let start = value.as_ptr().addr() - self.0.as_ptr().addr();
            let after_brace_or_comma = &self.0[read..start].trim_start()[1..];
            fields.push(Field { name, label: after_brace_or_comma.into(), value: value.into() });
            read = start + value.len();
        }
        Ok(Fields(fields))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn other_fields_keep_their_bytes() {
        let body =
            r#" { "model": "a", "z" : [1.50, 1e400, "\u00e9\ud800"], "mod\u0065l":"b",  "a":{"model":1}} "#;
        let mut fields = Fields::parse(body.as_bytes()).unwrap();
        assert_eq!(fields.get::<String>("model").unwrap().unwrap(), "b");
        fields.remove("model");
        fields.set_default("z", &json!(0));
        fields.set_default("new", &json!("\""));
        assert_eq!(
            fields.to_json(),
            r#"{ "z" : [1.50, 1e400, "\u00e9\ud800"],  "a":{"model":1},"new":"\""}"#
        );
    }

    #[test]
    fn any_text_is_refused_or_rewritten_to_the_same_object() {
        let pieces = ["{", "}", ",", ":", " ", "\n", "\"a\"", "\"é,\"", "\"b\":", "1", "[]", "{}", "null"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut objects = 0;
        for _ in 0..20_000 {
            let inner: String =
                (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let text = format!("{{\"c\":0,{inner}}}");
            let expected = serde_json::from_str::<Value>(&text).ok();
            let written = Fields::parse(text.as_bytes()).ok().map(|fields| fields.to_json());
            assert_eq!(written.map(|it| serde_json::from_str(&it).unwrap()), expected, "{text}");
            objects += usize::from(expected.is_some());
        }
        assert!(objects > 50, "{objects}");
    }
}
