//! Columns for a terminal, whose cells may hold callers' text.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

/// Writes `rows` to stdout. The columns from `first_number` on are aligned to the right.
pub fn print(rows: &[Vec<String>], first_number: usize) -> io::Result<()> {
    io::stdout().write_all(render(rows, first_number).as_bytes())
}

fn render(rows: &[Vec<String>], first_number: usize) -> String {
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| inert(cell)).collect()).collect();
    let width_of = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width_of).collect();
    let pad = |(column, cell): (usize, &String)| {
        let padding = " ".repeat(widths[column] - cell.width());
        if column < first_number { format!("{cell}{padding}") } else { format!("{padding}{cell}") }
    };
    let line = |row: &Vec<String>| row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

/// A line break would forge a row, and a change of direction would reorder one.
fn inert(text: &str) -> String {
    text.escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_in_its_cell() {
        let rows = [["USER", "N"], ["猫 \"a\"", "10"], ["\x1b[2J\n\u{202e}", "2"]];
        let lines = ["USER                  N", "猫 \"a\"               10", r"\u{1b}[2J\n\u{202e}   2"];
        assert_eq!(render(&rows.map(|row| row.map(String::from).to_vec()), 1), lines.join("\n") + "\n");
    }
}
