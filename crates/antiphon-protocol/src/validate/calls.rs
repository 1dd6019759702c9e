//! Pairs tool calls with their results. Neighbouring turns of one role count as one, in the paths of
//! these faults too, as they do in the API's.

use std::collections::HashSet;

use super::{Excerpt, Verdict, ensure};
use crate::{ApiError, Block, Position, Request, Role, Tool, ToolResult};

#[derive(Default)]
struct Pairing<'a> {
    /// The calls of the previous turn, in order.
    calls: Vec<&'a str>,
    /// Asynchronous calls whose last result said `running`.
    running: HashSet<&'a str>,
    has_wait_tool: bool,
    /// Whether the previous turn is stored on the server, where its calls cannot be seen.
    follows_thread: bool,
}

pub(super) fn check(request: &Request, continues_thread: bool) -> Verdict {
    let is_wait = |tool: &Tool| matches!(tool, Tool::Builtin(tool) if tool.kind.starts_with("wait_"));
    let has_wait_tool = continues_thread || request.tools().iter().any(is_wait);
    let mut pairing = Pairing { has_wait_tool, follows_thread: continues_thread, ..Pairing::default() };
    let mut merged = 0;
    for turns in request.messages.chunk_by(|one, next| one.role == next.role) {
        let blocks = turns.iter().flat_map(|turn| &turn.content);
        if turns[0].role == Role::Assistant {
            pairing.ask(merged, blocks)
        } else {
            pairing.answer(merged, blocks)
        }?;
        pairing.follows_thread = false;
        merged += 1;
    }
    pairing.answer(merged, std::iter::empty())
}

impl<'a> Pairing<'a> {
    /// An id may come again in a later turn, once its call is answered.
    fn ask(&mut self, message: usize, blocks: impl Iterator<Item = &'a Block>) -> Verdict {
        let mut ids = HashSet::new();
        for (index, block) in blocks.enumerate() {
            let Block::ToolUse(call) = block else { continue };
            let at = Position::Message { message, block: index };
            ensure(ids.insert(&call.id), format_args!("{at}: `tool_use` ids must be unique"))?;
            self.calls.push(&call.id);
        }
        Ok(())
    }

    fn answer(&mut self, message: usize, blocks: impl Iterator<Item = &'a Block>) -> Verdict {
        let mut calls = std::mem::take(&mut self.calls);
        let asked: HashSet<_> = calls.iter().copied().collect();
        let (mut answered, mut answered_first) = (HashSet::new(), HashSet::new());
        let mut is_first = true;
        for (index, block) in blocks.enumerate() {
            let Block::ToolResult(result) = block else {
                is_first = false;
                continue;
            };
            let (at, id) = (Position::Message { message, block: index }, result.tool_use_id.as_str());
            let was_running = self.running.remove(id);
            ensure(
                asked.contains(id) || was_running || self.follows_thread,
                format_args!(
                    "{at}: unexpected `tool_use_id` found in `tool_result` blocks: {}. Each `tool_result` \
                     block must have a corresponding `tool_use` block in the previous message.",
                    Excerpt(id)
                ),
            )?;
            ensure(
                answered.insert(id) || was_running,
                format_args!(
                    "{at}: each tool_use must have a single result. Found multiple `tool_result` blocks \
                     with id: {}",
                    Excerpt(id)
                ),
            )?;
            self.outcome(result, at)?;
            answered_first.extend(is_first.then_some(id));
        }
        calls.retain(|id| !answered_first.contains(id));
        if calls.is_empty() {
            return Ok(());
        }
        Err(ApiError::invalid(format!(
            "messages.{}: `tool_use` ids were found without `tool_result` blocks immediately after: {}. \
             Each `tool_use` block must have a corresponding `tool_result` block in the next message.",
            message - 1,
            Excerpt(&calls.join(", "))
        )))
    }

    fn outcome(&mut self, result: &'a ToolResult, at: Position) -> Verdict {
        let content = result.content.as_ref().map_or(&[][..], |content| content);
        if result.is_error == Some(true) {
            ensure(
                !content.is_empty(),
                format_args!("{at}.tool_result: content cannot be empty if `is_error` is true"),
            )?;
            ensure(
                content.iter().all(|block| block.as_text().is_some()),
                format_args!("{at}.tool_result: all content must be type `text` if `is_error` is true"),
            )?;
        }
        ensure(
            result.status.is_none() || result.is_error.is_none(),
            format_args!("{at}.tool_result: `status` and `is_error` cannot both be set"),
        )?;
        if result.status.as_deref() == Some("running") {
            ensure(
                self.has_wait_tool,
                format_args!("{at}.tool_result: status 'running' requires the `wait` tool"),
            )?;
            self.running.insert(&result.tool_use_id);
        }
        Ok(())
    }
}
