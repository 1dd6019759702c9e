//! What a chat template can express, found by rendering small conversations with it.
//!
//! Templates silently drop what they do not know, so nothing is given to one that it was not seen to show.

use serde_json::{Map, Value, json};

use super::family::{self, CALL_ID, Family, Thinking};
use super::marks::STAND_IN;
use super::template::{Inputs, Template};

pub(super) struct Dialect {
    pub family: &'static Family,
    /// Whether the template renders tools, calls and results. Otherwise they are given to it as text.
    pub native_tools: bool,
    pub tools_before_system: bool,
    pub text_before_calls: bool,
    pub user_after_results: bool,
    pub leading_system: bool,
    pub later_system: bool,
    pub leading_assistant: bool,
    pub thinking: Option<Thinker>,
}

/// How a template treats thinking.
pub(super) struct Thinker {
    pub syntax: &'static Thinking,
    /// Whether the model was trained to think, and may therefore be made to.
    pub is_trained: bool,
    /// Whether the template takes thinking in a field of its own. Otherwise it goes in the content.
    pub has_field: bool,
    /// Whether a reply without thinking follows an empty block, which history must then have too.
    pub has_empty_block: bool,
    space_before_open: String,
    space_before_close: String,
}

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub(super) fn result_message(name: &str, content: &str) -> Value {
    json!({"role": "tool", "content": content, "name": name, "tool_call_id": CALL_ID})
}

pub(super) fn stand_in_input() -> Map<String, Value> {
    Map::from_iter([(STAND_IN.to_owned(), STAND_IN.into())])
}

pub(super) fn stand_in_call(name: &str) -> Value {
    json!({"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": stand_in_input()}})
}

/// Puts thinking under each name that templates look for.
pub(super) fn with_thinking(mut message: Value, thinking: &str) -> Value {
    for field in ["reasoning_content", "thinking"] {
        message[field] = thinking.into();
    }
    message
}

const SYSTEM: &str = "ProbeSystem";
const USER: &str = "ProbeUser";
const LATER: &str = "ProbeLater";
const REPLY: &str = "ProbeReply";
const THOUGHT: &str = "ProbeThought";
const TOOL: &str = "probe_tool";
const PURPOSE: &str = "ProbePurpose";
const RESULT: &str = "ProbeResult";

impl Dialect {
    pub fn of(template: &Template, source: &str) -> Result<Self, minijinja::Error> {
        template.render(Inputs { messages: &[message("user", USER)], ..Inputs::default() })?;
        let parameters =
            json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}});
        let function = json!({"name": TOOL, "description": PURPOSE, "parameters": parameters});
        let tools = [json!({"type": "function", "function": function})];
        let probe = Probe { template, tools: &tools };
        let (system, user, reply) =
            (message("system", SYSTEM), message("user", USER), message("assistant", REPLY));
        let (later, result) = (message("user", LATER), result_message(TOOL, RESULT));

        let native = family::NATIVE.iter().find(|family| probe.speaks(family));
        if native.is_none() && probe.with_tools(&[&user]).contains(TOOL) {
            tracing::warn!("the chat template has a tool format that is not known; using the generic format");
        }
        let text_and_call = with_thinking(calling(REPLY, 1), THOUGHT);
        let late_system = [&user, &message("system", SYSTEM), &reply, &later];
        Ok(Self {
            family: native.unwrap_or(&family::GENERIC),
            native_tools: native.is_some(),
            tools_before_system: native.is_none()
                || in_order(&probe.with_tools(&[&system, &user]), &[PURPOSE, SYSTEM]),
            text_before_calls: native.is_some()
                && in_order(&probe.with_tools(&[&user, &text_and_call, &result]), &[REPLY, STAND_IN]),
            user_after_results: in_order(
                &probe.with_tools(&[&user, &calling("", 1), &result, &later]),
                &[RESULT, LATER],
            ),
            leading_system: probe.plain(&[&system, &user], false).contains(SYSTEM),
            later_system: in_order(&probe.plain(&late_system, false), &[USER, SYSTEM, REPLY, LATER]),
            leading_assistant: in_order(&probe.plain(&[&reply, &user], false), &[REPLY, USER]),
            thinking: family::THINKING
                .iter()
                .find_map(|syntax| probe.thinker(syntax, source, native.is_some())),
        })
    }
}

impl Thinker {
    pub fn opening(&self) -> String {
        [&self.space_before_open, self.syntax.open].concat()
    }

    pub fn closing(&self) -> String {
        [&self.space_before_close, self.syntax.close, self.syntax.resume].concat()
    }

    /// Whether a rendered prompt leaves the model inside a thinking block.
    pub fn is_open_after(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.syntax.open.trim_end())
    }
}

fn calling(text: &str, calls: usize) -> Value {
    json!({"role": "assistant", "content": text, "tool_calls": vec![stand_in_call(TOOL); calls]})
}

fn in_order(mut text: &str, parts: &[&str]) -> bool {
    parts.iter().all(|part| text.split_once(part).map(|(_, rest)| text = rest).is_some())
}

struct Probe<'a> {
    template: &'a Template,
    tools: &'a [Value],
}

impl Probe<'_> {
    /// A conversation that the template refuses renders to nothing.
    fn render(&self, messages: &[&Value], tools: &[Value], thinking: bool) -> String {
        let messages: Vec<Value> = messages.iter().copied().cloned().collect();
        self.template
            .render(Inputs { messages: &messages, tools, thinking, effort: None })
            .unwrap_or_default()
    }

    fn plain(&self, messages: &[&Value], thinking: bool) -> String {
        self.render(messages, &[], thinking)
    }

    fn with_tools(&self, messages: &[&Value]) -> String {
        self.render(messages, self.tools, false)
    }

    /// Whether the template shows tools and results, and writes calls exactly as `family` does.
    fn speaks(&self, family: &Family) -> bool {
        let count = if family.between.is_some() { 2 } else { 1 };
        let (user, calls, result) = (message("user", USER), calling("", count), result_message(TOOL, RESULT));
        let rendered = self.with_tools(&[vec![&user, &calls], vec![&result; count]].concat());
        let expected = family.join(&vec![family.call_in_template(TOOL, &stand_in_input()); count]);
        rendered.contains(PURPOSE) && in_order(&rendered, &[&expected, RESULT])
    }

    fn thinker(&self, syntax: &'static Thinking, source: &str, native_tools: bool) -> Option<Thinker> {
        if !(source.contains(syntax.open.trim_end()) || syntax.is_inherited && source.contains(syntax.close))
        {
            return None;
        }
        let (user, result) = (message("user", USER), result_message(TOOL, RESULT));
        let (on, off) = (self.plain(&[&user], true), self.plain(&[&user], false));
        let history = |thinking: &str, on: bool| match native_tools {
            true => self.render(&[&user, &with_thinking(calling("", 1), thinking), &result], self.tools, on),
            false => self.plain(&[&user, &with_thinking(message("assistant", REPLY), thinking)], on),
        };
        let thought = history(THOUGHT, true);
        let (before, after) = thought.split_once(THOUGHT).unwrap_or_default();
        let before = before.rsplit_once(syntax.open).unwrap_or_default().0;
        let prompt = self.render(&[&user], if native_tools { self.tools } else { &[] }, false);
        let mut thinker = Thinker {
            syntax,
            is_trained: !syntax.is_inherited || on != off,
            has_field: thought.contains(THOUGHT),
            has_empty_block: history("\n", false).starts_with(&prompt)
                && !history("", false).starts_with(&prompt),
            space_before_open: match on.ends_with(char::is_whitespace) {
                true => String::new(),
                false => before[before.trim_end().len()..].to_owned(),
            },
            space_before_close: after[..after.len() - after.trim_start().len()].to_owned(),
        };
        thinker.is_trained |= thinker.is_open_after(&on);
        Some(thinker)
    }
}
