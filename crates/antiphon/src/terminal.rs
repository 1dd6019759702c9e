//! Output that holds other people's text. No control code gets through: a pipe may end in a terminal too.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};

/// Where Unicode keeps a visible picture of each C0 control code.
const CONTROL_PICTURES: u32 = 0x2400;

/// The text with each control code but newline and tab made visible: ESC becomes `␛`.
pub fn printable(text: &str) -> String {
    text.chars().map(visible).collect()
}

fn visible(character: char) -> char {
    match character {
        '\n' | '\t' => character,
        ..' ' => char::from_u32(CONTROL_PICTURES + u32::from(character)).unwrap_or_default(),
        _ if character.is_control() => char::REPLACEMENT_CHARACTER,
        _ => character,
    }
}

/// Writes a piece of a model's text to stdout at once. A carriage return would overwrite a
/// terminal's line, but in a file it is data.
pub fn print_text(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let lines: Vec<_> = text.split('\r').map(printable).collect();
    let carriage_return = if stdout.is_terminal() { "" } else { "\r" };
    stdout.write_all(lines.join(carriage_return).as_bytes())?;
    stdout.flush()
}

/// Writes a value to stdout without loss.
pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escape_controls(&serde_json::to_string_pretty(value)?))
}

/// The same on one line.
pub fn print_json_line(value: &impl serde::Serialize) -> io::Result<()> {
    io::stdout().write_all(json_line(value)?.as_bytes())
}

/// What [`print_json_line`] writes.
pub fn json_line(value: &impl serde::Serialize) -> serde_json::Result<String> {
    Ok(escape_controls(&serde_json::to_string(value)?) + "\n")
}

/// JSON escapes only the C0 codes, and some terminals obey the C1 codes too.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character > ' ' && character.is_control() {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Writes a line to stderr, which may be closed.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

/// A reader of stdout that leaves early, as `head` does, is no failure.
pub fn forgive_closed_pipe<T: Default>(error: anyhow::Error) -> anyhow::Result<T> {
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(T::default()),
        _ => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_code_is_printable() {
        assert_eq!(printable("\x1b[2J\x07\r\u{9b}\x7f\t猫\n"), "␛[2J␇␍��\t猫\n");
    }

    #[test]
    fn json_keeps_control_codes_as_escapes() {
        let text = "\x1b\u{9b}\x7f猫";
        let json = escape_controls(&serde_json::to_string(text).unwrap());
        assert_eq!(json, r#""\u001b\u009b\u007f猫""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
