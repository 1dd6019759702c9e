//! Which models spent a reply's tokens. The hosted API may run several for one request, and lists their
//! passes in `usage.iterations`.

use std::borrow::Cow;

use antiphon_protocol::Usage;
use serde::Deserialize;
use serde_json::Value;

/// The passes that a reply's own counts leave out.
const UNCOUNTED: [&str; 2] = ["advisor_message", "compaction"];

/// Each model with what it spent, starting with the one that answered a request for `requested`.
pub(super) fn shares<'a>(
    requested: &'a str,
    usage: &'a Usage,
) -> impl Iterator<Item = (&'a str, Cow<'a, Usage>)> {
    let passes = usage.extra.get("iterations").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let fallback = passes.iter().rfind(|pass| pass["type"] == "fallback_message");
    let answering = fallback.and_then(|pass| pass["model"].as_str()).unwrap_or(requested);
    let uncounted = passes.iter().filter(|pass| UNCOUNTED.iter().any(|kind| pass["type"] == *kind));
    let others = uncounted.filter_map(move |pass| {
        let mut spent = Usage::deserialize(pass).ok()?;
        // These bear on the price, and are stated only for the whole reply.
        spent.service_tier.clone_from(&usage.service_tier);
        if let Some(geo) = usage.extra.get("inference_geo") {
            spent.extra.insert("inference_geo", geo.clone());
        }
        Some((pass["model"].as_str().unwrap_or(requested), Cow::Owned(spent)))
    });
    std::iter::once((answering, Cow::Borrowed(usage))).chain(others)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pass(kind: &str, model: Option<&str>, input: u64) -> Value {
        json!({"type": kind, "model": model, "input_tokens": input, "output_tokens": 1})
    }

    fn inputs(passes: &[Value]) -> Vec<String> {
        let mut usage = Usage::new(30, 2);
        usage.extra.insert("iterations", passes.to_vec());
        shares("asked", &usage).map(|(model, spent)| format!("{model} {}", spent.input_tokens)).collect()
    }

    #[test]
    fn advice_and_compaction_come_on_top_of_the_reply() {
        let passes = [
            pass("compaction", None, 900),
            pass("message", None, 10),
            pass("advisor_message", Some("advisor"), 50),
            pass("message", None, 20),
        ];
        assert_eq!(inputs(&passes), ["asked 30", "asked 900", "advisor 50"]);
    }

    #[test]
    fn a_fallbacks_reply_is_its_own() {
        let passes = [pass("message", Some("asked"), 30), pass("fallback_message", Some("other"), 30)];
        assert_eq!(inputs(&passes), ["other 30"]);
    }
}
