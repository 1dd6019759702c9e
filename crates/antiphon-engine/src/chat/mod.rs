//! Everything between a request and tokens, and between tokens and the pieces of a reply.
//!
//! On the way in, a request becomes a `conversation` of inert text, which `render` lays out in the
//! template's `dialect` and the `tokenizer` encodes. On the way out, a `reply` watches free text for
//! `cues`, holds calls and formatted answers to a `grammar`, and parses `calls`. Both ways go by the
//! description of the model's `family`, so a reply that is sent back renders as it was generated.

mod calls;
mod conversation;
mod cues;
mod dialect;
mod family;
mod formats;
mod grammar;
mod json;
mod kinds;
mod lark;
mod marks;
mod readable;
mod render;
mod reply;
mod schema;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod utf8;
mod wording;

use std::collections::HashMap;
use std::sync::Arc;

use antiphon_protocol::{ApiError, Position, Request, ToolChoice, open_weight};

use self::conversation::Conversation;
use self::cues::{Cue, Cues};
use self::dialect::Dialect;
use self::grammar::{Callable, Grammars};
use self::render::Start;
use self::reply::{Beginning, Reply, Rules};
use self::template::{Inputs, Template};
use self::tokenizer::Tokenizer;
pub(crate) use self::tokenizer::{Entry, Kind, Vocab};
use crate::error::Doing;
use crate::reader::Reader;
use crate::{Error, Token};

/// No template spends less on a turn, so a longer conversation is refused without being rendered.
const MIN_TOKENS_PER_TURN: usize = 2;
/// For the count in that refusal.
const USUAL_TOKENS_PER_TURN: usize = 5;
const USUAL_BYTES_PER_TOKEN: usize = 4;

/// One model's chat format.
pub(crate) struct Chat {
    tokenizer: Arc<Tokenizer>,
    template: Template,
    dialect: Dialect,
    grammars: Grammars,
}

/// A request in tokens.
pub(crate) struct Prompt {
    pub tokens: Vec<Token>,
    /// Ascending offsets where a later prompt is likely to part from this one: the end of the tools and
    /// system text, and the end of the last turn.
    pub turn_ends: Vec<usize>,
    /// Ascending in both parts.
    places: Vec<(Position, usize)>,
    callable: Vec<Callable>,
    start: Start,
}

impl Prompt {
    /// How many leading tokens a later request starts with if its content is the same up to `position`.
    pub fn tokens_through(&self, position: Position) -> usize {
        self.places[..self.places.partition_point(|(place, _)| *place <= position)]
            .last()
            .map_or(0, |it| it.1)
    }
}

impl Chat {
    /// `template` is the Jinja source.
    pub fn new(vocab: Arc<dyn Vocab>, template: &str) -> Result<Self, Error> {
        let (source, tokenizer) = (template, Arc::new(Tokenizer::new(vocab, template)?));
        let [bos, eos] = tokenizer.bos_and_eos();
        let unusable = || "cannot use the chat template".to_owned();
        let template = Template::new(source, &bos, &eos).doing(unusable)?;
        let dialect = Dialect::of(&template, source).doing(unusable)?;
        tracing::debug!(family = dialect.family.name, "chose the tool format");
        Ok(Self {
            grammars: Grammars::new(Arc::clone(&tokenizer), dialect.family),
            tokenizer,
            template,
            dialect,
        })
    }

    pub fn can_think(&self) -> bool {
        self.dialect.thinking.as_ref().is_some_and(|thinker| thinker.is_trained)
    }

    /// Renders and tokenises a validated request. A prompt of more than `limit` tokens is refused.
    pub fn prompt(&self, request: &Request, limit: Option<usize>) -> Result<Prompt, ApiError> {
        let limit = limit.unwrap_or(usize::MAX);
        let too_long = |tokens: usize| ApiError::prompt_too_long(tokens as u64, limit as u64);
        let mut conversation = Conversation::of(request, &self.dialect, &self.tokenizer)?;
        let turns = &mut conversation.turns;
        if turns.len() > limit / MIN_TOKENS_PER_TURN {
            let blocks = request.blocks().filter_map(|(_, block)| block.as_text());
            let bytes: usize = blocks.map(str::len).sum();
            return Err(too_long(turns.len() * USUAL_TOKENS_PER_TURN + bytes / USUAL_BYTES_PER_TOKEN));
        }
        let head_end = conversation.places.len();
        if let Some(first) = turns.first_mut().filter(|first| !first.text.trim().is_empty()) {
            let start = first.text.len() - first.text.trim_start().len();
            marks::insert_place(&mut first.text, start, head_end);
        }

        let thinking = open_weight::thinking_budget(request) > 0;
        let settings =
            Inputs { thinking, effort: open_weight::template_effort(request), ..Inputs::default() };
        let (text, start) =
            render::render(&conversation, &self.template, &self.dialect, settings).map_err(|why| {
                ApiError::invalid_at("messages", format_args!("the model's chat template failed: {why}"))
            })?;
        let encoded = self.tokenizer.encode(&text, limit).map_err(too_long)?;

        let places = ascending(&conversation.places, &encoded.places);
        let mut turn_ends: Vec<_> =
            encoded.places.get(&head_end).into_iter().chain(places.last().map(|it| &it.1)).copied().collect();
        turn_ends.retain(|&end| end > 0);
        turn_ends.dedup_by(|later, earlier| later <= earlier);
        Ok(Prompt { tokens: encoded.tokens, turn_ends, places, callable: conversation.callable, start })
    }

    /// A reader for the reply to `prompt`. Compiling its grammars may take a while.
    pub fn reader(&self, request: &Request, prompt: &Prompt) -> Result<Box<dyn Reader>, ApiError> {
        let (family, thinker) = (self.dialect.family, self.dialect.thinking.as_ref());
        let tokens = |syntax: &str| self.tokenizer.syntax_tokens(syntax);
        let thinking_budget = open_weight::thinking_budget(request);
        let beginning = match (prompt.start, thinker.filter(|it| it.is_trained && thinking_budget > 0)) {
            (Start::Prefill, _) => Beginning::Prefill,
            (Start::Thinking, _) => Beginning::Thinking(Vec::new()),
            (Start::Reply, Some(thinker)) => Beginning::Thinking(tokens(&thinker.opening())),
            (Start::Reply, None) => Beginning::Answer,
        };

        let choice = request.tool_choice.clone().unwrap_or_else(ToolChoice::auto);
        let (tools, must_call) = (offered(&choice, &prompt.callable)?, choice.is_forced());
        let header = thinker.filter(|_| prompt.start != Start::Prefill).map_or("", |it| it.syntax.answer);
        // Models break the line after thinking, unless the prompt has done it for them.
        let ends_line = prompt.tokens.last().is_some_and(|&last| self.tokenizer.bytes(last).ends_with(b"\n"));
        let thinks = matches!(beginning, Beginning::Thinking(_));
        let after_breaks = thinker.is_some_and(|it| it.syntax.answer.is_empty()) && (thinks || !ends_line);
        let format = request.output_schema();
        let calls = || self.grammars.calls(&tools, choice.allows_parallel(), after_breaks && must_call);
        let answer = || self.grammars.answer(header, format, !tools.is_empty(), after_breaks);
        let forbidden =
            family.marker.or(family.herald).filter(|_| tools.is_empty() && !prompt.callable.is_empty());

        let rules = Rules {
            family,
            cues: self.cues(request, &tools),
            calls: (!tools.is_empty()).then(calls).transpose()?,
            must_call,
            answer: (!must_call && (format.is_some() || !header.is_empty())).then(answer).transpose()?,
            has_format: format.is_some(),
            forbidden: forbidden.map_or_default(tokens),
            thinking_budget,
            close_thinking: thinker.map_or_default(|it| tokens(&it.closing())),
            resume: thinker.map_or(0, |it| tokens(it.syntax.resume).len()),
            trims_start: thinker.is_some() || self.tokenizer.adds_space(),
            trims_before_calls: self.dialect.text_before_calls,
        };
        Ok(Box::new(Reply::new(Arc::clone(&self.tokenizer), rules, beginning)))
    }

    fn cues(&self, request: &Request, tools: &[&Callable]) -> Cues {
        let (mut cues, family) = (Cues::default(), self.dialect.family);
        for sequence in request.stop_sequences() {
            cues.add(sequence.clone().into_bytes(), Cue::Stop(sequence.clone()));
        }
        let mut add = |syntax: &str, cue| cues.add(self.tokenizer.syntax_bytes(syntax), cue);
        if let Some(thinker) = &self.dialect.thinking {
            add(thinker.syntax.open, Cue::OpenThinking);
            add(thinker.syntax.close, Cue::CloseThinking);
            add(thinker.syntax.answer, Cue::Answer);
        }
        if !tools.is_empty() {
            add(family.marker.unwrap_or_default(), Cue::Marker);
            add(family.herald.unwrap_or_default(), Cue::Herald);
            add(&family.opening(), Cue::NamedCall);
        }
        cues.tools = tools.iter().map(|(_, tool)| tool.name.clone()).collect();
        cues
    }
}

/// The tools that `choice` lets the reply call.
fn offered<'a>(choice: &ToolChoice, callable: &'a [Callable]) -> Result<Vec<&'a Callable>, ApiError> {
    let tools: Vec<_> = match choice {
        ToolChoice::None { .. } => Vec::new(),
        ToolChoice::Tool { name, .. } => callable.iter().filter(|(_, tool)| tool.name == *name).collect(),
        _ => callable.iter().collect(),
    };
    if choice.is_forced() && tools.is_empty() {
        return Err(open_weight::nothing_to_force());
    }
    Ok(tools)
}

/// Pairs each block with its offset, leaving out blocks that the template put after later ones.
fn ascending(positions: &[Position], offsets: &HashMap<usize, usize>) -> Vec<(Position, usize)> {
    let mut places: Vec<(Position, usize)> = Vec::new();
    for (number, &position) in positions.iter().enumerate().rev() {
        let offset =
            offsets.get(&number).filter(|&&offset| places.last().is_none_or(|later| offset <= later.1));
        places.extend(offset.map(|&offset| (position, offset)));
    }
    places.reverse();
    places
}
