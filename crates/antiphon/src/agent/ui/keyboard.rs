//! What the user types: tasks, and answers to questions.

use std::borrow::Cow;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal::{disable_raw_mode, enable_raw_mode};
use reedline::{
    EditCommand, Emacs, FileBackedHistory, Prompt, PromptEditMode, PromptHistorySearch, Reedline,
    ReedlineEvent, Signal, SimpleMatchHighlighter, default_emacs_keybindings,
};
#[cfg(unix)]
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

const REMEMBERED_TASKS: usize = 1000;
/// A key counts as an answer only after the keyboard has been still for this long.
const STILLNESS: Duration = Duration::from_millis(200);

pub struct Editor(Reedline);

impl Editor {
    pub fn new(history: PathBuf) -> anyhow::Result<Self> {
        let mut keys = default_emacs_keybindings();
        let newline = ReedlineEvent::Edit(vec![EditCommand::InsertNewline]);
        keys.add_binding(KeyModifiers::CONTROL, KeyCode::Char('j'), newline);
        let editor = Reedline::create()
            .use_bracketed_paste(true)
            .with_edit_mode(Box::new(Emacs::new(keys)))
            .with_highlighter(Box::<SimpleMatchHighlighter>::default())
            .with_history(Box::new(FileBackedHistory::with_file(REMEMBERED_TASKS, history)?));
        Ok(Self(editor))
    }

    /// Blocks for the next entry. `None` is Ctrl-D.
    pub fn read(&mut self) -> anyhow::Result<Option<String>> {
        loop {
            match self.0.read_line(&Chevron)? {
                Signal::Success(entry) => {
                    self.0.sync_history()?;
                    return Ok(Some(entry));
                }
                Signal::CtrlD => return Ok(None),
                _ => {}
            }
        }
    }
}

struct Chevron;

impl Prompt for Chevron {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        "\n".into()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        "> ".into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        "  ".into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        format!("(search: {}) ", search.term).into()
    }
}

#[derive(Clone, Copy)]
pub enum Answer {
    Yes,
    Always,
    No,
    Stop,
}

impl Answer {
    /// Waits for one key. What was typed ahead of the question is no answer to it.
    pub async fn read() -> io::Result<Self> {
        enable_raw_mode()?;
        let answer = tokio::task::spawn_blocking(Self::next).await;
        disable_raw_mode()?;
        answer?
    }

    fn next() -> io::Result<Self> {
        while event::poll(STILLNESS)? {
            event::read()?;
        }
        loop {
            let Event::Key(key) = event::read()? else { continue };
            return Ok(match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
                (KeyCode::Char('c' | 'd'), true) | (KeyCode::Esc, _) => Self::Stop,
                (KeyCode::Char('y' | 'Y'), false) => Self::Yes,
                (KeyCode::Char('a' | 'A'), false) => Self::Always,
                (KeyCode::Char('n' | 'N'), false) => Self::No,
                _ => continue,
            });
        }
    }
}

/// While it lives, typing is kept for the next prompt instead of being echoed into the live area.
pub struct Unechoed(#[cfg(unix)] Option<Termios>);

#[cfg(unix)]
impl Unechoed {
    pub fn new() -> Self {
        let before = tcgetattr(io::stdin()).ok();
        if let Some(mut quiet) = before.clone() {
            quiet.local_modes.remove(LocalModes::ECHO | LocalModes::ICANON);
            _ = tcsetattr(io::stdin(), OptionalActions::Now, &quiet);
        }
        Self(before)
    }
}

#[cfg(unix)]
impl Drop for Unechoed {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            _ = tcsetattr(io::stdin(), OptionalActions::Now, before);
        }
    }
}

/// Windows echoes only what a program is reading.
#[cfg(windows)]
impl Unechoed {
    pub fn new() -> Self {
        Self()
    }
}
