//! Answers the calls of one reply. Each step is in the history before it can have an effect.

use antiphon_client::Block;
use antiphon_client::protocol::{ToolResult, ToolUse};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::steer::Loop;
use crate::history::Step;
use crate::tool::Outcome;
use crate::window::clip;
use crate::{Approval, Event, Output, Result, Tool};

const MAX_CONCURRENT_CALLS: usize = 16;

impl<'a> Loop<'a> {
    /// Neighbouring calls run together, except those of an exclusive tool.
    pub(super) async fn run_calls(&mut self, calls: &[ToolUse]) -> Result<()> {
        let tools = &self.settings.tools;
        let shares = |call: &ToolUse| tools.get(&call.name).is_none_or(|tool| !tool.exclusive);
        let groups = calls.chunk_by(|one, next| shares(one) && shares(next));
        let batches: Vec<_> = groups.flat_map(|group| group.chunks(MAX_CONCURRENT_CALLS)).collect();
        let tokens = self.window.result_tokens(calls.len());
        for batch in batches {
            self.run_batch(batch, tokens).await?;
        }
        Ok(())
    }

    /// Answers calls without running them.
    pub(super) async fn decline(&mut self, calls: &[ToolUse], why: &str) -> Result<()> {
        for call in calls {
            self.answer(call, Err(why.to_owned()), u64::MAX).await?;
        }
        Ok(())
    }

    /// Every approval comes first, so that no timeout runs while a person decides.
    async fn run_batch(&mut self, calls: &[ToolUse], tokens: u64) -> Result<()> {
        let mut approved = Vec::new();
        for call in calls {
            match self.admit(call).await {
                Ok(tool) => approved.push((call, tool)),
                Err(why) => self.answer(call, Err(why), tokens).await?,
            }
        }
        for (call, _) in &approved {
            self.scope.emit(Event::ToolCall { call: (*call).clone() }).await;
        }
        let mut running = FuturesUnordered::new();
        for (call, tool) in approved {
            self.history.record(Step::Started(call.id.clone()))?;
            let scope = self.scope.within(call);
            running.push(async move { (call, tool.call(call.input.clone(), scope).await) });
        }
        while let Some((call, outcome)) = running.next().await {
            self.answer(call, outcome, tokens).await?;
        }
        Ok(())
    }

    async fn admit(&self, call: &ToolUse) -> Result<&'a Tool, String> {
        let tools = &self.settings.tools;
        let Some(tool) = tools.get(&call.name) else {
            return Err(format!("There is no tool named {:?}. The tools are {:?}.", call.name, tools.keys()));
        };
        match self.scope.approval(call).await {
            Approval::Allow => Ok(tool),
            Approval::Deny(why) => Err(format!("Not run: {why}")),
        }
    }

    async fn answer(&mut self, call: &ToolUse, outcome: Outcome, tokens: u64) -> Result<()> {
        let is_error = outcome.is_err().then_some(true);
        let content = Some(fit(outcome.unwrap_or_else(Output::from), tokens).into());
        let result = ToolResult { tool_use_id: call.id.clone(), content, is_error, ..ToolResult::default() };
        self.history.record(Step::Result(result.clone()))?;
        self.scope.emit(Event::ToolResult { result }).await;
        Ok(())
    }
}

/// Shortens the text to about `tokens`, and leaves nothing blank, which the API would refuse.
fn fit(Output(mut blocks): Output, tokens: u64) -> Vec<Block> {
    blocks.retain(|block| block.as_text().is_none_or(|text| !text.trim().is_empty()));
    let total: usize = blocks.iter().filter_map(Block::as_text).map(str::len).sum();
    for block in &mut blocks {
        if let Block::Text(block) = block {
            let share = (tokens as f64 * block.text.len() as f64 / total as f64).ceil();
            block.text = clip(&block.text, share as u64).into_owned();
        }
    }
    if blocks.is_empty() { vec![Block::text("(no output)")] } else { blocks }
}
