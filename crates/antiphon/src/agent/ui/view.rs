//! Shows a turn to a person: the model's text as it comes, each call with its result, and the cost.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::Duration;

use antiphon_agent::{Event, Message, ToolResult, ToolUse};
use antiphon_client::protocol::Role;
use crossterm::style::{ContentStyle, Stylize};
use serde::Deserialize;

use super::line::Line;
use super::screen::Screen;
use super::{Answer, markdown};
use crate::agent::Saved;
use crate::agent::conversation::{Report, Status};
use crate::agent::permission::{Evidence, Question};
use crate::agent::tools::todo;

const SPINNER: [&str; 10] = ["⠋", "⠙", "⠹", "⠸", "⠼", "⠴", "⠦", "⠧", "⠇", "⠏"];
/// How many rows of a result are shown.
const RESULT_ROWS: usize = 5;

pub struct View {
    screen: Screen,
    /// Off where the answer goes to a pipe, and is not to be shown twice.
    streams: bool,
    /// What the model has written and is not on the screen for good yet.
    text: String,
    thinking: bool,
    /// The calls without a result, by id, with how deep in subagents each is.
    calls: HashMap<String, (ToolUse, usize)>,
    running: Vec<String>,
    /// The call whose heading is the latest thing on the screen.
    current: Option<String>,
}

fn plain() -> ContentStyle {
    ContentStyle::new()
}

impl View {
    pub fn new() -> Self {
        Self {
            screen: Screen::new(),
            streams: io::stdout().is_terminal(),
            text: String::new(),
            thinking: false,
            calls: HashMap::new(),
            running: Vec::new(),
            current: None,
        }
    }

    pub fn note(&mut self, text: &str) -> io::Result<()> {
        self.say(text, plain().dim())
    }

    /// The last task and answer of a conversation that is being resumed.
    pub fn recap(&mut self, saved: &Saved) -> io::Result<()> {
        let last = |role| {
            let turns = saved.history.turns().iter().filter(|turn| turn.role == role);
            turns.flat_map(|turn| &turn.content).filter_map(|block| block.as_text()).next_back()
        };
        let task = Line::new(&format!("> {}", last(Role::User).unwrap_or_default()), plain().dim());
        self.screen.print([Line::default(), task.cut(self.screen.columns())])?;
        if saved.is_unfinished() {
            return self.note("That turn did not finish. Say how to go on.");
        }
        self.text = last(Role::Assistant).unwrap_or_default().into();
        self.settle(self.text.len())
    }

    pub fn show(&mut self, mut event: &Event) -> io::Result<()> {
        let mut depth = 0;
        while let Event::Subagent { event: inner, .. } = event {
            (event, depth) = (inner, depth + 1);
        }
        self.thinking = matches!(event, Event::Thinking { .. });
        match event {
            Event::Text { text } if depth == 0 => self.text.extend(text.split('\r')),
            Event::Reply { message, .. } => self.reply(message, depth)?,
            Event::ToolCall { call } => {
                self.running.push(call.id.clone());
                if call.name == "task" {
                    self.heading(&call.id)?;
                }
            }
            Event::ToolResult { result } => self.result(result)?,
            Event::Retry { reason } => {
                self.text.clear();
                self.warn(&format!("Asking again: {reason}"))?;
            }
            Event::CacheMiss { tokens, cause } => {
                self.note(&format!("{tokens} tokens missed the cache: {cause}"))?
            }
            Event::Repeating { times } => {
                self.warn(&format!("The model made the same calls {times} times"))?
            }
            Event::Compacted { tokens_before, tokens_after } => {
                self.note(&format!(
                    "Summarised older turns: about {tokens_before} tokens became {tokens_after}"
                ))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Draws the text that is still growing, and what is being waited for.
    pub fn draw(&mut self, elapsed: Duration) -> io::Result<()> {
        let mut rows = Vec::new();
        if self.streams {
            self.settle(markdown::settled(&self.text))?;
            rows = markdown::render(&self.text, self.screen.columns());
        }
        let idle = if self.thinking { "Thinking" } else { "Working" };
        let call = self.running.last().and_then(|id| self.calls.get(id));
        let doing = call.map_or_else(|| Line::new(idle, plain().dim()), |(call, _)| title(call));
        let spinner = SPINNER[(elapsed.as_millis() / 100) as usize % SPINNER.len()];
        let status = Line::new(&format!("{spinner} {} s  ", elapsed.as_secs()), plain().dim()).then(&doing);
        rows.extend([Line::default(), status.cut(self.screen.columns())]);
        self.screen.redraw(&rows)
    }

    pub fn can_ask(&self) -> bool {
        self.screen.is_terminal && io::stdin().is_terminal()
    }

    /// Nothing of what the user agrees to is cut off.
    pub async fn ask(&mut self, call: &ToolUse, question: &Question) -> io::Result<Answer> {
        self.heading(&call.id)?;
        let (Evidence::Text(text) | Evidence::Diff(text)) = &question.evidence;
        let style = |line: &str| match (&question.evidence, line.chars().next()) {
            (Evidence::Diff(_), Some('+')) => plain().dark_green(),
            (Evidence::Diff(_), Some('-')) => plain().dark_red(),
            (Evidence::Diff(_), Some('@')) => plain().dim(),
            _ => plain(),
        };
        let (bar, room) = (self.margin(&call.id).and("│ ", plain().dark_yellow()), self.room(&call.id));
        let rows = text.split_terminator('\n').flat_map(|line| Line::new(line, style(line)).fold(room));
        self.screen.print(rows.map(|row| bar.clone().then(&row)))?;

        let (words, always) = question.words();
        let keys = format!("y yes · n no · a always {always}");
        let gap = if words.chars().count() + keys.len() < room { "  " } else { "\n" };
        let prompt = Line::new(&words, plain().bold()).and(gap, plain()).and(&keys, plain().dim());
        self.under(&call.id, prompt.wrap(room))?;
        let answer = Answer::read().await?;
        if let Answer::Always = answer {
            self.under(&call.id, [Line::new(&format!("Allowed {always} until you leave"), plain().dim())])?;
        }
        Ok(answer)
    }

    pub fn finish(&mut self, report: &Report) -> io::Result<()> {
        self.settle(self.text.len())?;
        for id in std::mem::take(&mut self.running) {
            self.heading(&id)?;
            self.under(&id, [Line::new("Stopped. It may have had effects.", plain().dark_yellow())])?;
        }
        self.screen.print([Line::default()])?;
        match (report.status, &report.error) {
            (Status::Interrupted, _) => self.warn("Interrupted")?,
            (_, Some(error)) => self.say(&format!("error: {error}"), plain().dark_red())?,
            (_, None) => {}
        }
        let Report { model, prompt_tokens, output_tokens, seconds, .. } = report;
        let cached = report.cache_read_tokens.saturating_mul(100).checked_div(*prompt_tokens).unwrap_or(0);
        let cost = if report.cost > 0.0 { format!(" · ${:.4}", report.cost) } else { String::new() };
        let model = model.rsplit('/').next().unwrap_or(model);
        self.note(&format!(
            "{model} · {prompt_tokens} in, {cached}% cached · {output_tokens} out{cost} · {seconds:.1} s"
        ))
    }

    fn reply(&mut self, message: &Message, depth: usize) -> io::Result<()> {
        self.calls.extend(message.tool_uses().map(|call| (call.id.clone(), (call.clone(), depth))));
        if !self.streams && message.tool_uses().next().is_none() {
            self.text.clear();
        }
        self.settle(self.text.len())
    }

    /// Puts the first `length` bytes of the model's text on the screen for good.
    fn settle(&mut self, length: usize) -> io::Result<()> {
        if length == 0 {
            return Ok(());
        }
        self.current = None;
        let rows = markdown::render(self.text.drain(..length).as_str(), self.screen.columns());
        self.screen.print(rows)
    }

    /// A heading comes with its result, since calls that run together end in any order.
    fn heading(&mut self, id: &str) -> io::Result<()> {
        let Some((call, depth)) = self.calls.get(id).filter(|_| self.current.as_deref() != Some(id)) else {
            return Ok(());
        };
        let heading =
            Line::new(&format!("{}● ", "  ".repeat(*depth)), plain().dark_blue()).then(&title(call));
        self.current = Some(id.into());
        self.screen
            .print((*depth == 0).then(Line::default).into_iter().chain([heading.cut(self.screen.columns())]))
    }

    fn result(&mut self, result: &ToolResult) -> io::Result<()> {
        let id = &result.tool_use_id;
        self.heading(id)?;
        let (call, room) = (self.calls.get(id).map(|(call, _)| call), self.room(id));
        let text = result.content.as_ref().map_or_default(|content| content.text());
        let rows = match call.map(|call| (call.name.as_str(), &call.input)) {
            _ if result.is_error == Some(true) => excerpt(&text, plain().dark_red(), room),
            Some(("todo", input)) => {
                todo::List::deserialize(input).map_or(Vec::new(), |it| checklist(&it, room))
            }
            _ => excerpt(&text, plain().dim(), room),
        };
        self.under(id, rows)?;
        self.running.retain(|running| running != id);
        self.calls.remove(id);
        Ok(())
    }

    fn margin(&self, id: &str) -> Line {
        Line::new(&"  ".repeat(self.calls.get(id).map_or(0, |(_, depth)| *depth) + 1), plain())
    }

    fn room(&self, id: &str) -> usize {
        self.screen.columns().saturating_sub(self.margin(id).width() + 2)
    }

    fn under(&mut self, id: &str, rows: impl IntoIterator<Item = Line>) -> io::Result<()> {
        let margin = self.margin(id);
        self.screen.print(rows.into_iter().map(|row| margin.clone().then(&row)))
    }

    fn warn(&mut self, text: &str) -> io::Result<()> {
        self.say(text, plain().dark_yellow())
    }

    fn say(&mut self, text: &str, style: ContentStyle) -> io::Result<()> {
        self.current = None;
        // In a log, a message is one line to search for.
        let columns = if self.screen.is_terminal { self.screen.columns() } else { usize::MAX };
        self.screen.print(Line::new(text, style).wrap(columns))
    }
}

/// The tool, and the argument that says most about the call.
fn title(call: &ToolUse) -> Line {
    let key = match call.name.as_str() {
        "bash" => Some("command"),
        "edit" | "read" | "todo" | "write" => Some("path"),
        "glob" | "grep" => Some("pattern"),
        "task" => Some("task"),
        _ => None,
    };
    let subject =
        key.map_or_else(|| call.input.to_string(), |key| call.input[key].as_str().unwrap_or("").into());
    Line::new(&call.name, plain().bold()).and(format!(" {subject}").trim_end(), plain())
}

/// The first and last lines of a result. One that is a single line is shown whole, if it is short.
fn excerpt(text: &str, style: ContentStyle, room: usize) -> Vec<Line> {
    let lines: Vec<_> = text.trim_end().lines().collect();
    let row = |line: &&str| Line::new(line, style).cut(room);
    match lines[..] {
        [line] if line.len() <= room * 2 => Line::new(line, style).wrap(room),
        _ if lines.len() <= RESULT_ROWS => lines.iter().map(row).collect(),
        _ => {
            let (ends, hidden) = (RESULT_ROWS / 2, lines.len() - RESULT_ROWS / 2 * 2);
            let gap = Line::new(&format!("… {hidden} more lines"), plain().dim());
            lines[..ends].iter().map(row).chain([gap]).chain(lines[ends + hidden..].iter().map(row)).collect()
        }
    }
}

fn checklist(list: &todo::List, room: usize) -> Vec<Line> {
    let row = |item: &todo::Item| {
        let (mark, style) = match item.status {
            todo::Status::Pending => ("[ ] ", plain()),
            todo::Status::Active => ("[>] ", plain().bold()),
            todo::Status::Done => ("[x] ", plain().dim()),
        };
        Line::new(mark, style).and(&item.text, style).cut(room)
    };
    list.items.iter().map(row).collect()
}
