//! The models that a request names beside its own, which the upstream runs on the same account: its
//! `fallbacks`, and those of tools such as the advisor.

use antiphon_protocol::ApiError;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::caller::Caller;
use crate::log::clip;

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    fallbacks: Option<&'a RawValue>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    #[serde(borrow)]
    messages: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Turn<'a> {
    role: Option<String>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

/// A block of a system turn, which may add a tool.
#[derive(Deserialize)]
struct Block {
    tool: Option<Addition>,
}

#[derive(Deserialize)]
struct Addition {
    definition: Option<Entry>,
}

/// A fallback or a tool.
#[derive(Deserialize)]
struct Entry {
    model: Option<String>,
}

/// A 403 unless the caller may use each of them.
pub(super) fn require_allowed(caller: &Caller, json: &[u8]) -> Result<(), ApiError> {
    if caller.may_use_any_model() {
        return Ok(());
    }
    // The upstream may well read what is unreadable here, such as a field that comes twice.
    let entries = entries(json).map_err(|fault| {
        ApiError::invalid(format!("The request body is not valid: {}", clip(&fault.to_string())))
    })?;
    let mut models = entries.into_iter().filter_map(|entry| entry.model);
    models.try_for_each(|model| caller.require_model(&model, &[]))
}

fn entries(json: &[u8]) -> serde_json::Result<Vec<Entry>> {
    let Request { fallbacks, tools, messages } = serde_json::from_slice(json)?;
    let mut entries = items::<Entry>(fallbacks)?;
    entries.extend(items::<Entry>(tools)?);
    for Turn { role, content } in items::<Turn>(messages)? {
        if role.as_deref() == Some("system") {
            entries.extend(items::<Block>(content)?.into_iter().filter_map(|block| block.tool?.definition));
        }
    }
    Ok(entries)
}

/// What is not a list has none.
fn items<'a, T: Deserialize<'a>>(value: Option<&'a RawValue>) -> serde_json::Result<Vec<T>> {
    match value.map(RawValue::get) {
        Some(list) if list.starts_with('[') => serde_json::from_str(list),
        _ => Ok(Vec::new()),
    }
}
