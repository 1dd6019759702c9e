//! The context window: how full it is, and how it is shared out. Every share scales with its size.

use std::borrow::Cow;
use std::time::Duration;

use antiphon_client::protocol::{Document, Role, Source};
use antiphon_client::{Block, Model, Turn};

use crate::History;
use crate::agent::Settings;

/// For a model that nobody knows. If it is too large, the server's refusal corrects it.
const ASSUMED_TOKENS: u64 = 200_000;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// Low for prose, about right for code and Chinese. Only text that the server has not counted is estimated.
const BYTES_PER_TOKEN: u64 = 3;
/// A large image. The size of its file says nothing, and neither does that of a PDF.
const TOKENS_PER_ATTACHMENT: u64 = 2_000;
/// A call's or result's id and markup.
const TOKENS_PER_BLOCK: u64 = 8;
const MAX_RESULT_TOKENS: u64 = 25_000;
const MAX_SUMMARY_TOKENS: u64 = 16_000;
const MAX_TAIL_TOKENS: u64 = 40_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub tokens: u64,
    pub max_tokens: u64,
}

impl Window {
    /// The caller's word counts first, then the server's, then the table of Claude models.
    pub async fn learn(settings: &Settings) -> Self {
        let model = &settings.model;
        let impatient = model.client().clone().timeout(LOOKUP_TIMEOUT);
        let info = impatient.model(model.id()).info().await.ok();
        let (window, max_tokens) = info.map_or_default(|info| (info.max_input_tokens, info.max_tokens));
        let known = model.facts().map(|facts| facts.context_window);
        let default_max_tokens = max_tokens.unwrap_or(u64::MAX).min(Model::DEFAULT_MAX_TOKENS);
        Self {
            tokens: settings.context_window.or(window).or(known).unwrap_or(ASSUMED_TOKENS),
            max_tokens: settings.template.max_tokens.unwrap_or(default_max_tokens),
        }
    }

    /// Whether a prompt leaves too little room for the reply and its results.
    pub fn is_crowded(self, prompt_tokens: u64) -> bool {
        prompt_tokens > self.tokens - self.turn_tokens()
    }

    /// The room kept for one more turn. It is also the least that is worth summarising.
    pub fn turn_tokens(self) -> u64 {
        self.tokens / 4
    }

    /// The most that each result of a turn may take.
    pub fn result_tokens(self, calls: usize) -> u64 {
        (self.turn_tokens() / calls.max(1) as u64).min(MAX_RESULT_TOKENS)
    }

    pub fn summary_tokens(self) -> u64 {
        (self.tokens / 10).min(MAX_SUMMARY_TOKENS)
    }

    /// Where the turns that survive a compaction begin. A result is never parted from its call, and
    /// a question that is still unanswered is kept whatever its size.
    pub fn tail_start(self, turns: &[Turn]) -> usize {
        let can_start = |index: usize| match turns[index].role {
            Role::User => turns[index].content.iter().all(|block| block.as_tool_result().is_none()),
            // Two replies in a row are one that was paused.
            _ => index > 0 && turns[index - 1].role == Role::User,
        };
        let mut room = (self.tokens / 5).min(MAX_TAIL_TOKENS);
        let fitting = (0..turns.len()).rev().map_while(|index| {
            room = room.checked_sub(estimate(&turns[index..=index]))?;
            Some(index)
        });
        let question = turns.len().checked_sub(1).filter(|last| turns[*last].role == Role::User);
        question.into_iter().chain(fitting).filter(|index| can_start(*index)).last().unwrap_or(turns.len())
    }
}

/// The size of the next prompt: what the server counted last time, and an estimate of the rest.
pub(crate) fn prompt_tokens(history: &History) -> u64 {
    let (counted, turns) = match history.measured() {
        Some(measured) => (measured.prompt_tokens, measured.turns),
        None => (preamble_tokens(history), 0),
    };
    counted.saturating_add(estimate(&history.turns()[turns..]))
}

pub(crate) fn preamble_tokens(history: &History) -> u64 {
    history.preamble().map_or(0, json_tokens)
}

pub(crate) fn estimate(turns: &[Turn]) -> u64 {
    turns.iter().flat_map(|turn| &turn.content).map(block_tokens).sum()
}

fn block_tokens(block: &Block) -> u64 {
    TOKENS_PER_BLOCK
        + match block {
            Block::Text(text) => text.text.len() as u64 / BYTES_PER_TOKEN,
            Block::ToolResult(result) => result.content.iter().flatten().map(block_tokens).sum(),
            Block::Document(Document { source: Source::Text { .. } | Source::Content { .. }, .. }) => {
                json_tokens(block)
            }
            Block::Image(_) | Block::Document(_) => TOKENS_PER_ATTACHMENT,
            _ => json_tokens(block),
        }
}

fn json_tokens<T: serde::Serialize>(value: &T) -> u64 {
    serde_json::to_vec(value).map_or(0, |json| json.len() as u64 / BYTES_PER_TOKEN)
}

/// Cuts the middle out of text that is over `tokens`, and says so. Both ends tend to matter.
pub(crate) fn clip(text: &str, tokens: u64) -> Cow<'_, str> {
    let bytes = usize::try_from(tokens.saturating_mul(BYTES_PER_TOKEN)).unwrap_or(usize::MAX);
    if text.len() <= bytes {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(bytes / 2), text.ceil_char_boundary(text.len() - bytes / 2));
    format!("{}\n[{} bytes left out to fit the context]\n{}", &text[..head], tail - head, &text[tail..])
        .into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const WINDOW: Window = Window { tokens: 1000, max_tokens: 100 };

    fn pair(result_bytes: usize) -> [Turn; 2] {
        let call = Turn::assistant(Block::tool_use("t", "read", json!({})));
        [call, Turn::user(Block::tool_result("t", "x".repeat(result_bytes)))]
    }

    #[test]
    fn the_tail_is_whole_pairs_that_fit() {
        for (sizes, start) in [([900, 30, 30], 3), ([30, 30, 900], 7), ([30, 450, 300], 5), ([3, 3, 3], 0)] {
            let turns: Vec<_> =
                [Turn::user("Go")].into_iter().chain(sizes.into_iter().flat_map(pair)).collect();
            assert_eq!(WINDOW.tail_start(&turns), start, "{sizes:?}");
        }
    }

    #[test]
    fn an_unanswered_question_stays_whatever_its_size() {
        let turns = [Turn::user("Hi"), Turn::assistant("Hello"), Turn::user("x".repeat(9000))];
        assert_eq!(WINDOW.tail_start(&turns), 2);
    }

    #[test]
    fn clipping_keeps_both_ends_and_whole_characters() {
        assert_eq!(clip("猫猫猫", 3), "猫猫猫");
        assert_eq!(clip("a猫猫猫猫猫b", 3), "a猫\n[9 bytes left out to fit the context]\n猫b");
        assert_eq!(clip("🦀", 0), "\n[4 bytes left out to fit the context]\n");
    }
}
