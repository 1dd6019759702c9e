use antiphon_protocol::{Feature, ModelTable, Usage};
use serde_json::json;

fn cost(model: &str, usage: serde_json::Value) -> f64 {
    let usage: Usage = serde_json::from_value(usage).unwrap();
    (ModelTable::builtin().get(model).unwrap().prices.cost(&usage) * 1e6).round() / 1e6
}

#[test]
fn aliases_resolve_and_retired_ids_are_told_from_unknown_ones() {
    let table = ModelTable::builtin();
    assert_eq!(table.get("claude-haiku-4-5").unwrap().id, "claude-haiku-4-5-20251001");
    let retired =
        ["claude-3-5-haiku-latest", "claude-opus-4-6", "claude-opus-9"].map(|id| table.is_retired(id));
    assert_eq!(retired, [true, false, false]);
}

#[test]
fn cost_applies_cache_batch_region_and_long_prompt_multipliers() {
    let usage = json!({
        "input_tokens": 1000, "output_tokens": 1000, "cache_read_input_tokens": 10_000,
        "cache_creation_input_tokens": 3000,
        "cache_creation": {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 1000},
    });
    assert_eq!(cost("claude-opus-5-6", usage.clone()), 0.044);
    assert_eq!(cost("claude-opus-5-6", crate::with(usage.clone(), "service_tier", "batch")), 0.022);
    assert_eq!(cost("claude-opus-5-6", crate::with(usage, "inference_geo", "us")), 0.0484);
    assert_eq!(cost("claude-haiku-5-5", json!({"input_tokens": 100_000, "output_tokens": 0})), 0.01);
    assert_eq!(cost("claude-haiku-5-5", json!({"input_tokens": 200_000, "output_tokens": 0})), 0.1);
}

#[test]
fn an_entry_for_a_known_model_changes_only_what_it_gives() {
    let toml = "retired = ['claude-opus-4-5']\n[[model]]\nid = 'claude-haiku-4-5'\nprices.input = 9\nremoved = ['prefill']";
    let table = ModelTable::builtin().extended(toml).unwrap();
    let haiku = table.get("claude-haiku-4-5-20251001").unwrap();
    assert_eq!((haiku.prices.input, haiku.prices.output, haiku.has(Feature::Prefill)), (9.0, 5.0, false));
    assert_eq!(table.get("claude-opus-4-6"), ModelTable::builtin().get("claude-opus-4-6"));
    assert!(table.is_retired("claude-opus-4-5"));
}

#[test]
fn a_faulty_entry_is_refused_by_name() {
    for (entry, cause) in [
        ("id = 'a'\nlike = 'b'", "`like` names no earlier model"),
        ("id = 'a'\nlike = 'claude-opus-5'\nwindow = 1", "unknown field `window`"),
        ("id = 'a'", "missing field `context_window`"),
        ("like = 'claude-opus-5'", "needs an `id`"),
    ] {
        let error = ModelTable::builtin().extended(&format!("[[model]]\n{entry}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
