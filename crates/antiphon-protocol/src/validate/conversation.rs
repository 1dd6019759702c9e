//! The rules on the turns of a conversation, and on the blocks that each role may hold.

use std::collections::HashSet;

use super::{Context, Endpoint, Rules, Verdict, calls, ensure};
use crate::signature::{self, Signature};
use crate::{ApiError, ApiVersion, Block, Feature, Position, Request, Role, ThinkingBlock, Turn};

const MAX_MESSAGES: usize = 100_000;

pub(super) fn check(request: &Request, context: &Context, rules: Rules) -> Verdict {
    let turns = &request.messages;
    let continues_thread = request.extra.get("thread").is_some_and(|thread| thread["type"] == "continue");
    ensure(
        !continues_thread || (request.system.is_none() && request.tools.is_none()),
        "thread: `system` and `tools` cannot be sent when continuing a thread.",
    )?;
    ensure(continues_thread || !turns.is_empty(), "messages: at least one message is required")?;
    ensure(
        turns.len() <= MAX_MESSAGES,
        format_args!("messages: at most {MAX_MESSAGES} messages are allowed"),
    )?;
    request.system().iter().try_for_each(|block| text("system", block, false))?;
    for (message, turn) in turns.iter().enumerate() {
        ensure(
            turn.role != Role::User || !turn.content.is_empty(),
            format_args!("messages.{message}: user messages must have non-empty content"),
        )?;
        if turn.role == Role::System {
            system_turn(turns, message, rules)?;
        }
        let has_calls = turn.content.iter().any(|block| block.as_tool_use().is_some());
        for (index, block) in turn.content.iter().enumerate() {
            let at = Position::Message { message, block: index };
            text("messages", block, has_calls)?;
            role_of(block, &turn.role, context.version).map_err(|fault| ApiError::invalid_at(at, fault))?;
            if let Block::Thinking(thinking) = block {
                signed(thinking, at, rules)?;
            }
        }
    }
    calls::check(request, continues_thread)?;
    compaction(request)?;
    if !rules.is_local() {
        thinking_order(turns)?;
    }
    if context.endpoint == Endpoint::Messages { prefill(request, rules) } else { Ok(()) }
}

/// The API takes blank text beside a tool call, where clients put it as a placeholder.
fn text(tier: &str, block: &Block, may_be_blank: bool) -> Verdict {
    let Block::Text(block) = block else { return Ok(()) };
    ensure(
        !block.text.is_empty() || block.cache_control.is_none(),
        format_args!("{tier}: cache_control cannot be set for empty text blocks"),
    )?;
    ensure(!block.text.is_empty(), format_args!("{tier}: text content blocks must be non-empty"))?;
    ensure(
        may_be_blank || !block.text.trim().is_empty(),
        format_args!("{tier}: text content blocks must contain non-whitespace text"),
    )
}

fn system_turn(turns: &[Turn], index: usize, rules: Rules) -> Verdict {
    const FIRST: &str = "messages.0: use the top-level 'system' parameter for the initial system prompt; \
                         role 'system' is for instructions in mid-conversation";
    if rules.is_local() {
        return ensure(index > 0 || turns.iter().any(|turn| turn.role != Role::System), FIRST);
    }
    ensure(index > 0, FIRST)?;
    let before = &turns[index - 1];
    ensure(
        before.role != Role::Assistant || ends_in_server_tool(before),
        format_args!(
            "messages.{index}: role 'system' must follow a 'user' message or an 'assistant' message \
             that ends in a server tool result"
        ),
    )?;
    ensure(
        turns.get(index + 1).is_none_or(|after| after.role != Role::User),
        format_args!("messages.{index}: role 'system' must precede an 'assistant' message or end the array"),
    )?;
    ensure(!rules.lacks(Feature::SystemRole), "role 'system' is not supported on this model")
}

/// Whether a turn stopped inside the server's own tool loop, as one does at `pause_turn`.
fn ends_in_server_tool(turn: &Turn) -> bool {
    turn.content
        .last()
        .is_some_and(|it| it.tag().ends_with("_tool_result") || it.tag().ends_with("_tool_use"))
}

fn role_of(block: &Block, role: &Role, version: ApiVersion) -> Result<(), String> {
    let tag = block.tag();
    let is_strict = version >= ApiVersion::V2026_10_21;
    let only_in = |home: &str| Err(format!("`{tag}` blocks can only be in `{home}` messages"));
    let not_permitted = || Err(format!("'{tag}' blocks are not permitted within {role} turns."));
    match (tag, role) {
        ("thinking" | "redacted_thinking", Role::User | Role::System) => {
            Err("thinking blocks may only be in `assistant` messages".into())
        }
        ("tool_use" | "server_tool_use", Role::User | Role::System) => only_in("assistant"),
        ("tool_result" | "search_result", Role::Assistant | Role::System) => only_in("user"),
        ("tool_addition" | "tool_removal", Role::User | Role::Assistant) => only_in("system"),
        ("image", Role::Assistant | Role::System) | ("document", Role::System) => not_permitted(),
        ("document", Role::Assistant) if is_strict => not_permitted(),
        ("text", Role::User) if is_strict && has_citations(block) => {
            Err("`citations` can only be on text in `assistant` messages".into())
        }
        _ => Ok(()),
    }
}

fn has_citations(block: &Block) -> bool {
    matches!(block, Block::Text(text) if text.citations.as_ref().is_some_and(|all| !all.is_empty()))
}

/// Only Anthropic can verify its signatures. A local model also takes unsigned thinking, which clients
/// replay from other servers.
fn signed(thinking: &ThinkingBlock, at: Position, rules: Rules) -> Verdict {
    let given = thinking.signature.as_deref();
    ensure(given.is_some() || rules.is_local(), format_args!("{at}.thinking.signature: Field required"))?;
    let is_valid = match given.unwrap_or_default() {
        "" => rules.is_local(),
        given => signature::open(given) != Signature::Altered,
    };
    ensure(is_valid, format_args!("{at}: Invalid `signature` in `thinking` block"))
}

fn thinking_order(turns: &[Turn]) -> Verdict {
    for (index, turn) in turns.iter().enumerate() {
        let is_continued = turns.get(index + 1).is_some_and(|next| next.role == Role::Assistant);
        ensure(
            is_continued || !matches!(turn.content.last(), Some(Block::Thinking(_))),
            format_args!("messages.{index}: The final block in an assistant message cannot be `thinking`."),
        )?;
    }
    let Some(message) = turns.iter().rposition(|turn| turn.role == Role::Assistant) else { return Ok(()) };
    let mut signatures = HashSet::new();
    turns[message].content.iter().enumerate().try_for_each(|(index, block)| {
        ensure(
            !matches!(block, Block::Thinking(it) if !signatures.insert(&it.signature) && is_anthropics(it)),
            format_args!(
                "messages.{message}.content.{index}: `thinking` or `redacted_thinking` blocks in the \
                 latest assistant message cannot be modified. These blocks must remain as they were in the \
                 original response."
            ),
        )
    })
}

/// Our signatures repeat when the reasoning does. Anthropic's never do.
fn is_anthropics(thinking: &ThinkingBlock) -> bool {
    signature::open(thinking.signature.as_deref().unwrap_or_default()) == Signature::Foreign
}

/// A signed summary stands for everything before it, so it comes once and first.
fn compaction(request: &Request) -> Verdict {
    let is_summary = |block: &Block| {
        let Block::Unknown(fields) = block else { return false };
        block.tag() == "compaction" && fields.get("signature").is_some_and(|it| it.is_string())
    };
    let mut summaries = request.blocks().filter(|(_, block)| is_summary(block)).map(|(position, _)| position);
    let fault = |at, message, code| Err(ApiError::invalid_at(at, message).with_code(code));
    match (summaries.next(), summaries.next()) {
        (_, Some(at)) => fault(at, "only one `compaction` block is allowed", "compaction_block_ambiguous"),
        (Some(at), _) if at != (Position::Message { message: 0, block: 0 }) => {
            fault(at, "a `compaction` block must come first", "compaction_block_misplaced")
        }
        _ => Ok(()),
    }
}

fn prefill(request: &Request, rules: Rules) -> Verdict {
    let last = request.messages.last().filter(|turn| turn.role == Role::Assistant);
    let Some((turn, block)) = last.and_then(|turn| Some((turn, turn.content.last()?))) else { return Ok(()) };
    let resumes = request.extra.get("resumption").is_some_and(|it| it["token"].is_string());
    if resumes || ends_in_server_tool(turn) || block.tag() == "compaction" {
        return Ok(());
    }
    ensure(
        !rules.lacks(Feature::Prefill),
        "This model does not support assistant message prefill. \
         The conversation must end with a user message.",
    )?;
    ensure(
        !block.as_text().is_some_and(|text| text.ends_with(char::is_whitespace)),
        "messages: final assistant content cannot end with trailing whitespace",
    )
}
