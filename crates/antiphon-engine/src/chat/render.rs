//! Lays a conversation out for one template, in the forms that it was seen to accept.
//!
//! The template frames every call, but is given a stand-in for its content. The family's own writing
//! then takes the stand-in's place, so that history holds a call exactly as the model generated it.

use antiphon_protocol::Role;
use serde_json::Value;

use super::conversation::{Call, Conversation, Turn, append};
use super::dialect::{self, Dialect, Thinker, message};
use super::template::{Inputs, Template};
use super::wording;

/// How a prompt leaves the model.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Start {
    /// Before the reply.
    #[default]
    Reply,
    /// Inside a thinking block that the template opened.
    Thinking,
    /// Inside text that the request began.
    Prefill,
}

/// Renders a whole prompt. `settings` holds the inputs other than messages and tools.
pub(super) fn render(
    conversation: &Conversation,
    template: &Template,
    dialect: &Dialect,
    settings: Inputs,
) -> Result<(String, Start), String> {
    let (prefill, turns) = match conversation.turns.split_last() {
        Some((last, earlier)) if last.role == Role::Assistant => (Some(last), earlier),
        _ => (None, conversation.turns.as_slice()),
    };
    let mut layout =
        Layout { dialect, thinks: settings.thinking, messages: Vec::new(), stand_ins: Vec::new() };
    layout.head(&conversation.system, turns.first());
    turns.iter().for_each(|turn| layout.turn(turn));
    let inputs = Inputs { messages: &layout.messages, tools: &conversation.tools, ..settings };
    let rendered =
        template.render(inputs).map_err(|error| error.detail().map_or(error.to_string(), str::to_owned))?;
    let mut prompt = replace_in_order(&rendered, &layout.stand_ins).ok_or("a tool call was left out")?;

    let mut start = if prefill.is_some() { Start::Prefill } else { Start::Reply };
    if let Some(thinker) = &dialect.thinking {
        let thought = prefill.map_or("", |turn| &turn.thinking);
        match (thinker.is_open_after(&prompt), settings.thinking && prefill.is_none()) {
            (true, true) => start = Start::Thinking,
            (true, false) => prompt.extend([thought, &thinker.closing()]),
            (false, _) => prompt.push_str(&inline(thinker, thought)),
        }
        prompt.extend(prefill.map(|_| thinker.syntax.answer));
    }
    prompt.extend(prefill.map(|turn| turn.text.as_str()));
    Ok((prompt, start))
}

fn inline(thinker: &Thinker, thinking: &str) -> String {
    if thinking.is_empty() {
        String::new()
    } else {
        [&thinker.opening(), thinking, &thinker.closing()].concat()
    }
}

fn replace_in_order(mut text: &str, replacements: &[(String, String)]) -> Option<String> {
    let mut replaced = String::with_capacity(text.len());
    for (old, new) in replacements {
        let (before, after) = text.split_once(old)?;
        replaced.extend([before, new]);
        text = after;
    }
    Some(replaced + text)
}

struct Layout<'a> {
    dialect: &'a Dialect,
    thinks: bool,
    messages: Vec<Value>,
    /// What the template will write for each call, and what belongs there.
    stand_ins: Vec<(String, String)>,
}

impl Layout<'_> {
    fn head(&mut self, system: &str, first: Option<&Turn>) {
        if !system.is_empty() {
            self.messages.push(message(if self.dialect.leading_system { "system" } else { "user" }, system));
        }
        let opens_well =
            first.is_some_and(|turn| turn.role != Role::Assistant || self.dialect.leading_assistant);
        if !opens_well && !self.last_is("user") {
            self.messages.push(message("user", ""));
        }
    }

    fn last_is(&self, role: &str) -> bool {
        self.messages.last().is_some_and(|last| last["role"] == role)
    }

    fn turn(&mut self, turn: &Turn) {
        match turn.role {
            Role::Assistant if turn.calls.is_empty() => self.assistant(&turn.thinking, &turn.text),
            Role::Assistant if self.dialect.native_tools => self.native_calls(turn),
            Role::Assistant => self.generic_calls(turn),
            Role::System if self.dialect.later_system => self.messages.push(message("system", &turn.text)),
            _ => self.user(&turn.text),
        }
    }

    /// Text on the user's side. It joins the last message if the template wants roles to alternate.
    fn user(&mut self, text: &str) {
        let joins = self.last_is("user")
            || self.last_is("tool") && (text.is_empty() || !self.dialect.user_after_results);
        match self.messages.last_mut().map(|last| &mut last["content"]) {
            Some(Value::String(content)) if joins => append(content, text),
            _ => self.messages.push(message("user", text)),
        }
    }

    fn assistant(&mut self, thinking: &str, text: &str) {
        let plain = message("assistant", text);
        self.messages.push(match &self.dialect.thinking {
            Some(thinker) if !thinker.has_field => message("assistant", &(inline(thinker, thinking) + text)),
            Some(_) if !thinking.is_empty() => dialect::with_thinking(plain, thinking),
            Some(thinker) if thinker.has_empty_block && !self.thinks => dialect::with_thinking(plain, "\n"),
            _ => plain,
        });
    }

    fn generic_calls(&mut self, turn: &Turn) {
        let calls: Vec<_> = turn.calls.iter().map(|call| call.written.clone()).collect();
        self.assistant(&turn.thinking, &(turn.text.clone() + &self.dialect.family.join(&calls)));
        self.user(&wording::results(turn.calls.iter().map(|call| call.result.as_str())));
    }

    /// A family that makes one call at a time gets parallel calls as a run of turns.
    fn native_calls(&mut self, turn: &Turn) {
        let together = if self.dialect.family.between.is_some() { turn.calls.len() } else { 1 };
        let (mut thinking, mut text) = (turn.thinking.as_str(), turn.text.as_str());
        for calls in turn.calls.chunks(together) {
            self.calls_and_results(std::mem::take(&mut thinking), std::mem::take(&mut text), calls);
        }
    }

    fn calls_and_results(&mut self, thinking: &str, text: &str, calls: &[Call]) {
        let family = self.dialect.family;
        let (shown, aside) = match text {
            _ if self.dialect.text_before_calls => (text, String::new()),
            "" => ("", String::new()),
            _ => ("", [family.aside.0, text, family.aside.1].concat()),
        };
        self.assistant(thinking, shown);
        if let Some(last) = self.messages.last_mut() {
            last["tool_calls"] = calls.iter().map(|call| dialect::stand_in_call(&call.name)).collect();
        }
        for (index, call) in calls.iter().enumerate() {
            let (aside, open) = if index == 0 { (aside.as_str(), family.open) } else { ("", "") };
            let stand_in = family.call_in_template(&call.name, &dialect::stand_in_input());
            self.stand_ins.push(([open, &stand_in].concat(), [aside, open, &call.written].concat()));
            self.messages.push(dialect::result_message(&call.name, &call.result));
        }
    }
}
