//! Rows that stay, and below them a live area that is redrawn. A log gets only the former, unstyled.

use std::io::{self, IsTerminal, Write};

use crossterm::cursor::MoveUp;
use crossterm::queue;
use crossterm::terminal::{Clear, ClearType, DisableLineWrap, EnableLineWrap};

use super::line::Line;

const LOG_SIZE: (u16, u16) = (120, 24);

pub struct Screen {
    out: Box<dyn Write>,
    /// Whether a person is watching it.
    pub is_terminal: bool,
    can_redraw: bool,
    /// The live area as it was last painted. The cursor is at its end.
    live: Vec<String>,
}

impl Screen {
    /// On stdout if that is a terminal. Otherwise stdout is kept for the answer.
    pub fn new() -> Self {
        let out: Box<dyn Write> =
            if io::stdout().is_terminal() { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
        let is_terminal = io::stdout().is_terminal() || io::stderr().is_terminal();
        let can_redraw = is_terminal && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        Self { out, is_terminal, can_redraw, live: Vec::new() }
    }

    /// The last column stays empty, since terminals differ on where the cursor goes after it.
    pub fn columns(&self) -> usize {
        self.size().0 - 1
    }

    fn size(&self) -> (usize, usize) {
        let size = self.is_terminal.then(crossterm::terminal::size).and_then(Result::ok);
        let (columns, rows) = size.filter(|(columns, rows)| *columns > 1 && *rows > 1).unwrap_or(LOG_SIZE);
        (columns.into(), rows.into())
    }

    /// Adds rows for good, and clears the live area.
    pub fn print(&mut self, rows: impl IntoIterator<Item = Line>) -> io::Result<()> {
        let mut frame = self.erase()?;
        for row in rows {
            writeln!(frame, "{}", row.paint(self.can_redraw))?;
        }
        self.send(&frame)
    }

    /// Replaces the live area. The cursor cannot reach what has scrolled away, so only the last rows show.
    pub fn redraw(&mut self, rows: &[Line]) -> io::Result<()> {
        let hidden = rows.len().saturating_sub(self.size().1 - 1);
        let painted: Vec<_> = rows[hidden..].iter().map(|row| row.paint(true)).collect();
        if !self.can_redraw || painted == self.live {
            return Ok(());
        }
        let mut frame = self.erase()?;
        // A row that the terminal finds wider than we do must not become two.
        queue!(frame, DisableLineWrap, crossterm::style::Print(painted.join("\n")), EnableLineWrap)?;
        self.live = painted;
        self.send(&frame)
    }

    fn erase(&mut self) -> io::Result<Vec<u8>> {
        let mut frame = Vec::new();
        // Row by row: some terminals take clearing from the top corner as a cue to save the screen.
        for row in (0..std::mem::take(&mut self.live).len()).rev() {
            frame.push(b'\r');
            queue!(frame, Clear(ClearType::UntilNewLine))?;
            if row > 0 {
                queue!(frame, MoveUp(1))?;
            }
        }
        Ok(frame)
    }

    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.out.write_all(frame)?;
        self.out.flush()
    }
}
