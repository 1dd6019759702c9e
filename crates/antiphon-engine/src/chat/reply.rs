//! Follows one reply: thinking, then text, then calls.
//!
//! Thinking and prose are free, and cost no masks. A grammar takes hold where calls begin, and from the
//! start of an answer that has a format.

use std::collections::VecDeque;
use std::sync::Arc;

use antiphon_protocol::{Piece, Stop, StopReason};

use super::calls::CallParser;
use super::cues::{Cue, Cues, Sighting};
use super::family::Family;
use super::grammar::Grammar;
use super::tokenizer::{MARKUP, Tokenizer};
use super::utf8::Decoder;
use crate::reader::Reader;
use crate::{Error, Token};

/// What a request allows its reply.
pub(super) struct Rules {
    pub family: &'static Family,
    pub cues: Cues,
    /// Holds the reply from its first call on.
    pub calls: Option<Grammar>,
    pub must_call: bool,
    /// Holds the reply from the end of its thinking, up to its first call or its free text.
    pub answer: Option<Grammar>,
    pub has_format: bool,
    /// The first tokens of a call, if there are tools that must not be called.
    pub forbidden: Vec<Token>,
    pub thinking_budget: u64,
    /// Closes thinking. Its last `resume` tokens follow the model's own close too.
    pub close_thinking: Vec<Token>,
    pub resume: usize,
    /// Whether space before the text, and space between text and calls, is the template's.
    pub trims_start: bool,
    pub trims_before_calls: bool,
}

/// Where a reply begins.
pub(super) enum Beginning {
    /// In thinking, once these tokens have opened it.
    Thinking(Vec<Token>),
    Answer,
    Prefill,
}

enum Phase {
    Thinking,
    Text,
    Calls(Box<CallParser>),
}

pub(super) struct Reply {
    tokenizer: Arc<Tokenizer>,
    rules: Rules,
    phase: Phase,
    /// Tokens that must come next, and that mean nothing more when they do.
    queue: VecDeque<Token>,
    /// Bytes that may begin a cue.
    held: Vec<u8>,
    decoder: Decoder,
    /// Space that is dropped if thinking ends or calls begin here.
    space: String,
    /// Whether this phase has had only space so far.
    is_blank: bool,
    may_open_thinking: bool,
    thinking_tokens: u64,
    previous: Option<Token>,
}

impl Reply {
    pub fn new(tokenizer: Arc<Tokenizer>, rules: Rules, beginning: Beginning) -> Self {
        let mut reply = Self {
            tokenizer,
            rules,
            phase: Phase::Thinking,
            queue: VecDeque::new(),
            held: Vec::new(),
            decoder: Decoder::default(),
            space: String::new(),
            is_blank: true,
            may_open_thinking: matches!(beginning, Beginning::Answer),
            thinking_tokens: 0,
            previous: None,
        };
        match beginning {
            Beginning::Thinking(opening) => reply.queue.extend(opening),
            Beginning::Answer | Beginning::Prefill => {
                reply.begin_answer();
                reply.is_blank = matches!(beginning, Beginning::Answer);
            }
        }
        reply
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.decoder, self.is_blank) = (phase, Decoder::default(), true);
        self.space.clear();
    }

    fn begin_answer(&mut self) {
        let parser = if self.rules.must_call { self.call_parser() } else { None };
        self.enter(parser.map_or(Phase::Text, Phase::Calls));
    }

    fn call_parser(&self) -> Option<Box<CallParser>> {
        let parameters = Arc::clone(&self.rules.calls.as_ref()?.parameters);
        Some(Box::new(CallParser::new(self.rules.family, &self.tokenizer, parameters)))
    }

    /// The grammar that holds the next token, if any does.
    fn grammar(&mut self) -> Option<&mut Grammar> {
        match self.phase {
            Phase::Thinking => None,
            Phase::Text => self.rules.answer.as_mut(),
            Phase::Calls(_) => self.rules.calls.as_mut(),
        }
    }

    /// Whether `cue` means anything at this offset of the held bytes.
    fn counts(&self, cue: &Cue, at: usize) -> bool {
        let before = &self.held[..at];
        let is_first = self.is_blank && before.trim_ascii().is_empty();
        let starts_line = before.last().map_or(self.space.ends_with('\n'), |&byte| byte == b'\n');
        match (cue, &self.phase) {
            (Cue::CloseThinking | Cue::NamedCall, Phase::Thinking) => true,
            (Cue::CloseThinking, _) => self.rules.resume > 0,
            (_, Phase::Thinking | Phase::Calls(_)) => false,
            (Cue::Stop(_), _) => true,
            (Cue::OpenThinking, _) => is_first && self.may_open_thinking,
            (Cue::Marker, _) if !self.rules.has_format => is_first || starts_line || self.held[at] == MARKUP,
            (Cue::NamedCall, _) => !self.rules.has_format,
            (Cue::Herald, _) => true,
            (Cue::Answer | Cue::Marker, _) => is_first,
        }
    }

    /// Gives out the held bytes up to the next cue, and acts on it.
    fn read_held(&mut self, pieces: &mut Vec<Piece>) -> Result<Option<Stop>, Error> {
        loop {
            let (cue, range) = match self.rules.cues.find(&self.held, |cue, at| self.counts(cue, at)) {
                Sighting::Whole(cue, range) => (cue.clone(), range),
                Sighting::NoneBefore(at) => {
                    self.give(at, pieces);
                    return Ok(None);
                }
            };
            self.give(range.start, pieces);
            let written: Vec<u8> = self.held.drain(..range.len()).collect();
            match (cue, &self.phase) {
                (Cue::Stop(sequence), _) => {
                    self.give_space(pieces);
                    return Ok(Some(Stop { reason: StopReason::StopSequence, sequence: Some(sequence) }));
                }
                (Cue::OpenThinking, _) => {
                    self.may_open_thinking = false;
                    self.enter(Phase::Thinking);
                }
                (Cue::CloseThinking, Phase::Thinking) => self.end_thinking(self.rules.resume),
                (Cue::CloseThinking, _) => return Ok(Some(self.finish(pieces))),
                (Cue::Answer, _) => _ = self.rules.answer.take_if(|_| !self.rules.has_format),
                (Cue::Herald, _) => return self.begin_calls(&[], pieces).map(|()| None),
                (Cue::Marker | Cue::NamedCall, _) => {
                    return self.begin_calls(&written, pieces).map(|()| None);
                }
            }
        }
    }

    /// Goes on to the answer once the last `count` tokens of the close have been written.
    fn end_thinking(&mut self, count: usize) {
        self.queue.extend(&self.rules.close_thinking[self.rules.close_thinking.len() - count..]);
        if self.rules.must_call || self.rules.answer.is_some() || count > 0 {
            self.held.clear();
        }
        self.begin_answer();
    }

    /// The token that completed `opening` may have run on, with bytes that no grammar has passed.
    /// They are dropped if they do not fit.
    fn begin_calls(&mut self, opening: &[u8], pieces: &mut Vec<Piece>) -> Result<(), Error> {
        if !self.rules.trims_before_calls {
            self.give_space(pieces);
        }
        let whole = [opening, &std::mem::take(&mut self.held)].concat();
        if let (Some(mut parser), Some(grammar)) = (self.call_parser(), &mut self.rules.calls) {
            for bytes in [whole.as_slice(), opening] {
                if grammar.catch_up(bytes)? {
                    parser.push(bytes, pieces);
                    self.enter(Phase::Calls(parser));
                    return Ok(());
                }
            }
        }
        Err(Error::new("the start of a tool call does not fit its grammar"))
    }

    /// Gives out the first `count` held bytes, but for trailing space and an unfinished character.
    fn give(&mut self, count: usize, pieces: &mut Vec<Piece>) {
        let text = self.decoder.push(self.held.drain(..count).filter(|&byte| byte != MARKUP));
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let text = std::mem::take(&mut self.space) + words;
            let is_first = std::mem::take(&mut self.is_blank);
            let trimmed = |trims: bool| if trims && is_first { text.trim_start() } else { &text }.to_owned();
            match self.phase {
                Phase::Thinking if self.rules.thinking_budget == 0 => {}
                Phase::Thinking => pieces.push(Piece::Thinking(trimmed(true))),
                _ => pieces.push(Piece::Text(trimmed(self.rules.trims_start))),
            }
        }
        self.space.push_str(space);
    }

    fn give_space(&mut self, pieces: &mut Vec<Piece>) {
        if matches!(self.phase, Phase::Text) && !self.is_blank && !self.space.is_empty() {
            pieces.push(Piece::Text(std::mem::take(&mut self.space)));
        }
    }

    fn finish(&mut self, pieces: &mut Vec<Piece>) -> Stop {
        self.cut_off(pieces);
        Stop::from(match &self.phase {
            Phase::Calls(parser) if parser.is_sound() => StopReason::ToolUse,
            Phase::Calls(_) => StopReason::SchemaEnforcementFailed,
            Phase::Thinking | Phase::Text => StopReason::EndTurn,
        })
    }
}

impl Reader for Reply {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        if let Some(&next) = self.queue.front() {
            logits.fill(f32::NEG_INFINITY);
            logits[next as usize] = 0.0;
            return Ok(());
        }
        if let Some(grammar) = self.grammar() {
            return grammar.restrict(logits);
        }
        let mut forbid = |token: Token| logits[token as usize] = f32::NEG_INFINITY;
        if self.rules.must_call || self.rules.has_format {
            self.tokenizer.ends.iter().copied().for_each(&mut forbid);
        }
        match self.rules.forbidden[..] {
            [only] => forbid(only),
            [first, second, ..] if self.previous == Some(first) => forbid(second),
            _ => {}
        }
        Ok(())
    }

    fn forced(&mut self) -> Vec<Token> {
        match self.queue.is_empty() {
            true => self.grammar().map_or_default(Grammar::forced),
            false => self.queue.iter().copied().collect(),
        }
    }

    fn accept(&mut self, token: Token, pieces: &mut Vec<Piece>) -> Result<Option<Stop>, Error> {
        self.previous = Some(token);
        if self.queue.pop_front().is_some() {
            return Ok(None);
        }
        if let Some(grammar) = self.grammar() {
            grammar.accept(token)?;
        }
        if self.tokenizer.ends.contains(&token) {
            return Ok(Some(self.finish(pieces)));
        }
        let bytes = self.tokenizer.bytes(token);
        if let Phase::Calls(parser) = &mut self.phase {
            parser.push(bytes, pieces);
        } else {
            self.thinking_tokens += u64::from(matches!(self.phase, Phase::Thinking));
            if !self.tokenizer.is_control(token) || self.rules.cues.include(bytes) {
                self.held.extend(bytes);
            }
            if let Some(stop) = self.read_held(pieces)? {
                return Ok(Some(stop));
            }
        }
        if matches!(self.phase, Phase::Thinking) && self.thinking_tokens >= self.rules.thinking_budget {
            self.end_thinking(self.rules.close_thinking.len());
        }
        let is_finished = self.grammar().is_some_and(|grammar| grammar.is_finished());
        Ok(is_finished.then(|| self.finish(pieces)))
    }

    fn cut_off(&mut self, pieces: &mut Vec<Piece>) {
        self.give(self.held.len(), pieces);
        self.give_space(pieces);
    }
}
