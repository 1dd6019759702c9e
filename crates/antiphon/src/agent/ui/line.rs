//! Styled text, measured and broken in terminal columns.

use crossterm::style::ContentStyle;
use unicode_width::UnicodeWidthChar;

use crate::terminal::printable;

#[derive(Clone, Debug, Default)]
pub struct Line(Vec<Cell>);

type Cell = (char, ContentStyle);

impl Line {
    pub fn new(text: &str, style: ContentStyle) -> Self {
        Self::default().and(text, style)
    }

    pub fn and(mut self, text: &str, style: ContentStyle) -> Self {
        self.push(text, style);
        self
    }

    pub fn then(mut self, rest: &Self) -> Self {
        self.0.extend(&rest.0);
        self
    }

    /// Control codes become visible, and so do the codes that would show a command in another order.
    pub fn push(&mut self, text: &str, style: ContentStyle) {
        let reorders = |it| matches!(it, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let text = printable(text).replace('\t', "    ").replace(reorders, "\u{fffd}");
        self.0.extend(text.chars().map(|character| (character, style)));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ends_with(&self, text: &str) -> bool {
        let mut cells = self.0.iter().rev();
        text.chars().rev().all(|character| cells.next().is_some_and(|cell| cell.0 == character))
    }

    pub fn width(&self) -> usize {
        width(&self.0)
    }

    /// One row of at most `columns`, with an ellipsis for what is missing.
    pub fn cut(mut self, columns: usize) -> Self {
        let first_row = self.0.iter().position(|cell| cell.0 == '\n').unwrap_or(self.0.len());
        if fitting(&self.0[..first_row], columns) < self.0.len() {
            self.0.truncate(fitting(&self.0[..first_row], columns.saturating_sub(1)));
            self.push("…", self.0.last().map_or_default(|cell| cell.1));
        }
        self
    }

    /// Rows that are filled to the last column, as code must be.
    pub fn fold(&self, columns: usize) -> Vec<Self> {
        self.0.split(|cell| cell.0 == '\n').flat_map(|cells| fold(cells, columns)).collect()
    }

    /// Rows that end where Unicode allows a break: between words, or between Chinese characters.
    pub fn wrap(&self, columns: usize) -> Vec<Self> {
        let text: String = self.0.iter().map(|cell| cell.0).collect();
        let (mut rows, mut row, mut used) = (Vec::new(), Vec::new(), 0);
        let (mut rest, mut start) = (&self.0[..], 0);
        for (end, _) in unicode_linebreak::linebreaks(&text) {
            let word;
            (word, rest) = rest.split_at(text[start..end].chars().count());
            start = end;
            if used > 0 && used + width(trimmed(word)) > columns {
                rows.extend(fold(trimmed(&std::mem::take(&mut row)), columns));
                used = 0;
            }
            row.extend(word);
            used += width(word);
            if word.last().is_some_and(|cell| cell.0 == '\n') || rest.is_empty() {
                rows.extend(fold(trimmed(&std::mem::take(&mut row)), columns));
                used = 0;
            }
        }
        rows
    }

    pub fn paint(&self, styled: bool) -> String {
        let paint = |run: &[Cell]| {
            let text: String = run.iter().map(|cell| cell.0).collect();
            if styled { run[0].1.apply(text).to_string() } else { text }
        };
        self.0.chunk_by(|one, next| one.1 == next.1).map(paint).collect()
    }
}

fn width(cells: &[Cell]) -> usize {
    cells.iter().map(|cell| cell.0.width().unwrap_or(0)).sum()
}

fn trimmed(cells: &[Cell]) -> &[Cell] {
    &cells[..cells.iter().rposition(|cell| !matches!(cell.0, ' ' | '\n')).map_or(0, |last| last + 1)]
}

/// How many of the first cells fit.
fn fitting(cells: &[Cell], columns: usize) -> usize {
    let mut used = 0;
    let fits = |cell: &&Cell| {
        used += cell.0.width().unwrap_or(0);
        used <= columns
    };
    cells.iter().take_while(fits).count()
}

fn fold(mut cells: &[Cell], columns: usize) -> Vec<Line> {
    let mut rows = Vec::new();
    loop {
        let (row, rest) = cells.split_at(fitting(cells, columns).max(1).min(cells.len()));
        rows.push(Line(row.to_vec()));
        cells = rest;
        if rest.is_empty() {
            return rows;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(text: &str) -> Line {
        Line::new(text, ContentStyle::new())
    }

    fn plain(rows: Vec<Line>) -> Vec<String> {
        rows.iter().map(|row| row.paint(false)).collect()
    }

    #[test]
    fn rows_break_between_words_and_never_before_chinese_punctuation() {
        assert_eq!(
            plain(line("one two three\n\nabcdefghi").wrap(7)),
            ["one two", "three", "", "abcdefg", "hi"]
        );
        assert_eq!(plain(line("今天很好。明天").wrap(8)), ["今天很", "好。明天"]);
    }

    #[test]
    fn a_cut_counts_columns_and_shows_that_more_follows() {
        let cuts = ["猫猫猫", "猫猫a", "ls\nrm"].map(|text| line(text).cut(5));
        assert_eq!(plain(cuts.into()), ["猫猫…", "猫猫a", "ls…"]);
    }

    #[test]
    fn no_row_is_too_wide_and_no_text_is_lost() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let text: String =
                (0..40).map(|_| ["a", "猫", "。", " ", "\n", "-"][random.usize(..6)]).collect();
            let columns = random.usize(2..12);
            for rows in [line(&text).wrap(columns), line(&text).fold(columns)] {
                assert!(rows.iter().all(|row| row.width() <= columns && !row.paint(false).contains('\n')));
                assert_eq!(plain(rows).concat().replace(' ', ""), text.replace([' ', '\n'], ""));
            }
        }
    }
}
