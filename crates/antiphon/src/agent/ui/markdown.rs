//! Markdown as rows of styled text, a finished block at a time.

use std::mem::take;

use crossterm::style::{ContentStyle, Stylize};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::line::Line;

/// Deeper lists and quotes are indented no further.
const MAX_INDENTS: usize = 8;
const MIN_COLUMNS: usize = 4;
const GUTTER: usize = 2;

fn parser(source: &str) -> Parser<'_> {
    Parser::new_ext(
        source,
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS,
    )
}

/// How much of a text that is still growing can no longer change: all that comes before its last block.
pub fn settled(source: &str) -> usize {
    // Half a line may look like a new block, and then turn out to go on with the old one.
    let line_start = |at: usize| source[..at].rfind('\n').map_or(0, |newline| newline + 1);
    let (mut depth, mut last_block) = (0, 0);
    for (event, range) in parser(&source[..line_start(source.len())]).into_offset_iter() {
        if depth == 0 {
            last_block = range.start;
        }
        depth += i32::from(matches!(event, Event::Start(_))) - i32::from(matches!(event, Event::End(_)));
    }
    line_start(last_block)
}

/// Each block comes after an empty row.
pub fn render(source: &str, columns: usize) -> Vec<Line> {
    let mut page = Page { columns, ..Page::default() };
    let mut events = parser(source);
    events.by_ref().for_each(|event| page.add(event));
    // A definition may belong to a link that was shown before it came.
    let mut definitions: Vec<_> = events.reference_definitions().iter().collect();
    definitions.sort_by_key(|(_, definition)| definition.span.start);
    for (label, definition) in definitions {
        page.rows.extend(Line::new(&format!("[{label}]: {}", definition.dest), dim()).fold(columns));
    }
    page.rows
}

#[derive(Default)]
struct Page {
    columns: usize,
    rows: Vec<Line>,
    /// The text of the paragraph or cell in progress.
    text: Line,
    /// One for each open tag.
    styles: Vec<ContentStyle>,
    indents: Vec<Indent>,
    /// The next number of each open list, if it has numbers.
    lists: Vec<Option<u64>>,
    links: Vec<String>,
    table: Vec<Vec<Line>>,
}

struct Indent {
    /// Until the first row has taken it.
    marker: Option<Line>,
    rest: Line,
}

fn dim() -> ContentStyle {
    ContentStyle::new().dim()
}

impl Page {
    fn add(&mut self, event: Event) {
        let style = self.styles.last().copied().unwrap_or_default();
        if self.styles.is_empty() {
            self.rows.push(Line::default());
        }
        match event {
            Event::Start(tag) => {
                let style = self.open(tag, style);
                self.styles.push(style);
            }
            Event::End(tag) => {
                self.styles.pop();
                self.close(tag);
            }
            Event::Code(code) => self.text.push(&code, style.dark_cyan()),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => self.text.push(&text, style),
            Event::SoftBreak | Event::HardBreak => self.text.push("\n", style),
            Event::TaskListMarker(done) => self.text.push(if done { "[x] " } else { "[ ] " }, style),
            Event::Rule => {
                self.flush();
                self.emit(vec![Line::new(&"─".repeat(self.room().min(40)), dim())]);
            }
            _ => {}
        }
    }

    /// Returns the style of what the tag holds.
    fn open(&mut self, tag: Tag, style: ContentStyle) -> ContentStyle {
        match tag {
            Tag::Strong | Tag::Heading { .. } => return style.bold(),
            Tag::Emphasis => return style.italic(),
            Tag::Strikethrough => return style.crossed_out(),
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                self.links.push(dest_url.into_string());
                return style.underlined();
            }
            Tag::TableHead => {
                self.table.push(Vec::new());
                return style.bold();
            }
            Tag::TableRow => self.table.push(Vec::new()),
            Tag::CodeBlock(_) => {
                self.indent(None, Line::new("  ", style));
                return style.dark_cyan();
            }
            Tag::BlockQuote(_) => self.indent(None, Line::new("│ ", dim())),
            Tag::List(first) => self.lists.push(first),
            Tag::Item => {
                let number = self.lists.last_mut().and_then(|next| next.replace((*next)? + 1));
                let marker = Line::new(&number.map_or("• ".into(), |number| format!("{number}. ")), style);
                let rest = Line::new(&" ".repeat(marker.width()), style);
                self.indent(Some(marker), rest);
            }
            Tag::Paragraph | Tag::Table(_) | Tag::HtmlBlock => self.flush(),
            _ => {}
        }
        style
    }

    fn close(&mut self, tag: TagEnd) {
        match tag {
            TagEnd::Paragraph | TagEnd::Heading(_) | TagEnd::HtmlBlock => self.flush(),
            TagEnd::Item | TagEnd::BlockQuote(_) => {
                self.flush();
                self.indents.pop();
            }
            TagEnd::CodeBlock => {
                let mut rows = take(&mut self.text).fold(self.room());
                rows.pop_if(|row| row.is_empty());
                self.emit(rows);
                self.indents.pop();
            }
            TagEnd::List(_) => _ = self.lists.pop(),
            TagEnd::Link | TagEnd::Image => {
                let url = self.links.pop().filter(|url| !self.text.ends_with(url));
                self.text.push(&url.map_or_default(|url| format!(" ({url})")), dim());
            }
            TagEnd::TableCell => {
                if let Some(row) = self.table.last_mut() {
                    row.push(take(&mut self.text));
                }
            }
            TagEnd::Table => {
                let rows = table(&take(&mut self.table), self.room());
                self.emit(rows);
            }
            _ => {}
        }
    }

    fn indent(&mut self, marker: Option<Line>, rest: Line) {
        self.flush();
        self.indents.push(Indent { marker, rest });
    }

    fn room(&self) -> usize {
        let indent = self.indents.iter().rev().take(MAX_INDENTS).map(|indent| indent.rest.width()).sum();
        self.columns.saturating_sub(indent).max(MIN_COLUMNS)
    }

    fn flush(&mut self) {
        let rows = take(&mut self.text).wrap(self.room());
        self.emit(rows);
    }

    fn emit(&mut self, rows: Vec<Line>) {
        let hidden = self.indents.len().saturating_sub(MAX_INDENTS);
        for row in rows {
            let margin = self.indents[hidden..].iter_mut().fold(Line::default(), |margin, indent| {
                margin.then(indent.marker.take().as_ref().unwrap_or(&indent.rest))
            });
            self.rows.push(margin.then(&row));
        }
    }
}

/// The widest columns give way until the table fits, and their cells wrap.
fn table(cells: &[Vec<Line>], columns: usize) -> Vec<Line> {
    let widest = |column| cells.iter().filter_map(|row| row.get(column)).map(Line::width).max().unwrap_or(0);
    let natural: Vec<usize> = (0..cells.first().map_or(0, Vec::len)).map(widest).collect();
    let total = |cap: usize| natural.iter().map(|width| cap.min(*width) + GUTTER).sum::<usize>();
    let cap = (MIN_COLUMNS..=columns).rfind(|cap| total(*cap) <= columns + GUTTER).unwrap_or(MIN_COLUMNS);
    let widths: Vec<_> = natural.iter().map(|width| cap.min(*width)).collect();
    let rule = widths.iter().map(|width| Line::new(&"─".repeat(*width), dim())).collect();

    let mut rows = Vec::new();
    for row in cells.iter().take(1).chain([&rule]).chain(cells.iter().skip(1)) {
        let wrapped: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| cell.wrap(*width)).collect();
        for height in 0..wrapped.iter().map(Vec::len).max().unwrap_or(0) {
            let (mut line, mut used, mut start) = (Line::default(), 0, 0);
            for (cell, width) in wrapped.iter().zip(&widths) {
                if let Some(part) = cell.get(height) {
                    line = line.and(&" ".repeat(start - used), ContentStyle::new()).then(part);
                    used = start + part.width();
                }
                start += width + GUTTER;
            }
            rows.push(line);
        }
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "# Plan\n\nRead **the** [guide](http://a.b) first, <http://c.d>.\n\n\
        9. one that wraps around the edge\n\n10. two\n    - 猫\n\n> quoted\n\n```rust\nfn a() {\n\n\tb()\n}\n```\n\
        ---\n| name | note |\n|-|-|\n| 猫 | a note that is too long to fit |\n\n&#27;[2J\x1b[H";

    fn plain(source: &str) -> String {
        render(source, 24).iter().map(|row| row.paint(false).trim_end().to_owned() + "\n").collect()
    }

    #[test]
    fn each_kind_of_block_fits_the_width() {
        let expected = "\nPlan\n\nRead the guide (http://\na.b) first, http://c.d.\n\n\
            9. one that wraps around\n   the edge\n10. two\n    • 猫\n\n│ quoted\n\n  fn a() {\n\n      b()\n  }\n\n\
            ────────────────────────\n\nname  note\n────  ──────────────────\n猫    a note that is too\n      \
            long to fit\n\n␛[2J␛[H\n";
        assert_eq!(plain(SAMPLE), expected);
    }

    #[test]
    fn text_that_arrives_in_any_pieces_ends_up_the_same() {
        let characters: Vec<_> = SAMPLE.chars().collect();
        for size in 1..12 {
            let (mut shown, mut pending) = (String::new(), String::new());
            for piece in characters.chunks(size) {
                pending.extend(piece);
                shown += &plain(pending.drain(..settled(&pending)).as_str());
            }
            assert!(pending.len() < SAMPLE.len() / 2);
            assert_eq!(shown + &plain(&pending), plain(SAMPLE));
        }
    }
}
