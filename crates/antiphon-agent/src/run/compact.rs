//! Replaces older turns by a summary before the window fills. It frees room, or stops the run.

use std::fmt::Write;

use antiphon_client::protocol::{Thinking, ToolChoice};
use antiphon_client::{Block, Request, StopReason, Turn};

use super::steer::Loop;
use crate::history::Step;
use crate::window::{self, clip, estimate};
use crate::{Error, ErrorKind, Event, Result};

/// The shares of the window that a transcript is cut to, in turn, until the server takes it.
const TRANSCRIPT_SHARES: [u64; 3] = [2, 4, 8];

impl Loop<'_> {
    /// `overflowed` means that the server has found the window full.
    pub(super) async fn make_room(&mut self, overflowed: bool) -> Result<()> {
        let tokens_before = window::prompt_tokens(self.history);
        if !overflowed && !self.window.is_crowded(tokens_before) {
            return Ok(());
        }
        let turns = self.history.turns();
        let (head, tail) = turns.split_at(self.window.tail_start(turns));
        // When the rest is what fills the window, summarising this little would recur on every turn.
        let prompt_without_head = window::preamble_tokens(self.history) + estimate(tail);
        if !overflowed && tokens_before.saturating_sub(prompt_without_head) < self.window.turn_tokens() {
            return Ok(());
        }
        if head.is_empty() {
            return if overflowed { Err(self.context_full()) } else { Ok(()) };
        }

        let budget = self.window.summary_tokens();
        let fits = !overflowed && tokens_before.saturating_add(budget) < self.window.tokens;
        let summary = self.summarise(head, fits).await?;
        let mut text = format!("The conversation so far, in summary:\n\n{}", clip(&summary, budget));
        if !self.task.is_empty() && tail.iter().all(|turn| turn.content != self.task) {
            let _ = write!(text, "\n\nGo on with this request:\n\n{}", clip(&self.task.text(), budget));
        }
        let summary = [Turn::user(text)];
        if estimate(&summary) >= estimate(head) {
            return Err(self.context_full());
        }
        self.history.record(Step::Compacted([&summary, tail].concat()))?;
        let tokens_after = window::prompt_tokens(self.history);
        self.scope.emit(Event::Compacted { tokens_before, tokens_after }).await;
        Ok(())
    }

    pub(super) fn context_full(&self) -> Error {
        let what = format!(
            "the conversation does not fit the window of {} tokens, and compaction cannot make it: \
             shorten the prompt, the system prompt or the list of tools",
            self.window.tokens
        );
        Error::new(ErrorKind::ContextFull, what)
    }

    /// Asks within the conversation if that `fits`, since it is read from the cache. Otherwise, or
    /// if the model calls a tool instead, it is shown `head` as plain text, cut to size.
    async fn summarise(&self, head: &[Turn], fits: bool) -> Result<String> {
        let budget = self.window.summary_tokens();
        let instruction = format!(
            "Summarise the conversation so far in at most {} words, for an assistant that will go on \
             from your summary alone. Keep the user's requests, what was done and found, exact names \
             and values, and what is left to do. Reply with the summary only, and call no tool.",
            budget / 2
        );
        if fits {
            let mut request = self.request();
            request.messages.push(Turn::user(instruction.as_str()));
            request.stop_sequences = None;
            request.tool_choice.take_if(|choice| ToolChoice::is_forced(choice));
            request.output_config.iter_mut().for_each(|config| config.format = None);
            if let Some(summary) = self.try_summary(request).await? {
                return Ok(summary);
            }
        }
        let transcript = transcript(head, budget);
        for share in TRANSCRIPT_SHARES {
            let shown = clip(&transcript, self.window.tokens / share);
            let turn = Turn::user(format!("<conversation>\n{shown}</conversation>\n\n{instruction}"));
            let request = Request::new(&self.settings.template.model, budget, [turn]);
            if let Some(summary) = self.try_summary(request).await? {
                return Ok(summary);
            }
        }
        Err(self.context_full())
    }

    /// `None` if the request was too long, or the reply is no summary.
    async fn try_summary(&self, mut request: Request) -> Result<Option<String>> {
        self.scope.check_budgets()?;
        let thinking = request.thinking.as_ref().and_then(Thinking::budget).unwrap_or(0);
        request.max_tokens =
            Some((self.window.summary_tokens() + thinking).min(self.window.max_tokens).max(1));
        request.stream = Some(true);
        let reply = match self.settings.model.client().call(request).await {
            Err(error) if error.is_prompt_too_long() => return Ok(None),
            other => other?,
        };
        self.charge(&reply);
        let usable = reply.tool_uses().next().is_none() && reply.stop_reason != Some(StopReason::Refusal);
        Ok(Some(reply.text()).filter(|summary| usable && !summary.trim().is_empty()))
    }
}

/// The turns as plain text, with no block over `tokens`.
fn transcript(turns: &[Turn], tokens: u64) -> String {
    let mut transcript = String::new();
    for turn in turns {
        for block in &turn.content {
            let line = match block {
                Block::Text(block) => format!("{}: {}", turn.role, block.text),
                Block::ToolUse(call) => format!("call: {} {}", call.name, call.input),
                Block::ToolResult(result) => {
                    let label = if result.is_error == Some(true) { "error" } else { "result" };
                    format!("{label}: {}", result.content.as_ref().map_or_default(|it| it.text()))
                }
                Block::Thinking(_) | Block::RedactedThinking(_) => continue,
                other => format!("{}: [{}]", turn.role, other.tag()),
            };
            let _ = writeln!(transcript, "{}", clip(&line, tokens));
        }
    }
    transcript
}
