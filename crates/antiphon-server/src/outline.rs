//! The little of a body that routing needs, found without building the rest in memory.

use std::ops::Range;

use antiphon_protocol::{ApiError, Body};
use axum::body::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

/// A body that is a JSON object and names one model.
#[derive(Clone)]
pub(crate) struct Outline {
    /// Without a byte order mark.
    pub json: Bytes,
    pub model: String,
    /// Where the model's name stands, with its quotes.
    pub model_span: Range<usize>,
    pub user: Option<String>,
}

impl Outline {
    pub fn read(body: &Bytes) -> Result<Self, ApiError> {
        let json = body.slice_ref(body.trim_prefix("\u{feff}".as_bytes()));
        // The full parser has the API's words for each fault, but it lets a second `model` through. That
        // could show a key's rules one model and an upstream another.
        Self::skim(&json).map_err(|fault| {
            let invalid = || ApiError::invalid(format!("The request body is not valid JSON: {fault}"));
            Body::parse(&json).err().unwrap_or_else(invalid)
        })
    }

    fn skim(json: &Bytes) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Fields<'a> {
            #[serde(borrow)]
            model: &'a RawValue,
            #[serde(borrow)]
            metadata: Option<&'a RawValue>,
        }
        #[derive(Deserialize)]
        struct Metadata {
            user_id: String,
        }
        // serde would take the fields from an array too.
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err(serde::de::Error::custom("expected an object"));
        }
        let Fields { model, metadata } = serde_json::from_slice(json)?;
        let metadata = metadata.and_then(|it| serde_json::from_str::<Metadata>(it.get()).ok());
        Ok(Self {
            json: json.clone(),
            model: serde_json::from_str(model.get())?,
            model_span: span(json, model),
            user: metadata.map(|it| it.user_id),
        })
    }
}

/// Where a value stands in the JSON that it was borrowed from.
pub(crate) fn span(json: &[u8], value: &RawValue) -> Range<usize> {
    let start = value.get().as_ptr().addr() - json.as_ptr().addr();
    start..start + value.get().len()
}

/// Replaces spans, which come in order and do not overlap.
pub(crate) fn splice<'a>(json: &[u8], edits: impl IntoIterator<Item = (Range<usize>, &'a str)>) -> Vec<u8> {
    let (mut edited, mut copied) = (Vec::with_capacity(json.len()), 0);
    for (span, text) in edits {
        edited.extend_from_slice(&json[copied..span.start]);
        edited.extend_from_slice(text.as_bytes());
        copied = span.end;
    }
    edited.extend_from_slice(&json[copied..]);
    edited
}
