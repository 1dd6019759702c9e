//! Anthropic's ids of models, taken apart so that each cloud can write them its own way.

/// The aliases from before ids lost their dates. A cloud may serve a model that Anthropic has
/// retired, so these do not come from the table of models.
const ALIASES: [(&str, &str); 6] = [
    ("claude-haiku-4-5", "claude-haiku-4-5-20251001"),
    ("claude-opus-4-0", "claude-opus-4-20250514"),
    ("claude-opus-4-1", "claude-opus-4-1-20250805"),
    ("claude-opus-4-5", "claude-opus-4-5-20251101"),
    ("claude-sonnet-4-0", "claude-sonnet-4-20250514"),
    ("claude-sonnet-4-5", "claude-sonnet-4-5-20250929"),
];

/// The name and the date in one of Anthropic's ids or aliases. `None` for an id that is a cloud's already.
pub(super) fn split(id: &str) -> Option<(&str, Option<&str>)> {
    if !id.starts_with("claude-") || id.contains('@') {
        return None;
    }
    let id = ALIASES.iter().find(|(alias, _)| *alias == id).map_or(id, |(_, dated)| dated);
    let dated =
        id.rsplit_once('-').filter(|(_, end)| end.len() == 8 && end.bytes().all(|it| it.is_ascii_digit()));
    Some(dated.map_or((id, None), |(name, date)| (name, Some(date))))
}
