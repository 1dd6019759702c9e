//! Turns pieces of text at positions on a page into words and lines, in the order in which they are drawn.

use std::char::REPLACEMENT_CHARACTER;

/// A gap wider than this share of the font's size parts two words. Kerning stays below it.
const WORD_GAP: f64 = 0.15;
/// A step this far off the baseline starts a line. Superscripts stay below it.
const LINE_STEP: f64 = 0.6;
/// Areas in square points. Below the first a picture is an ornament, and the second is half of a page.
const FIGURE: f64 = 50.0 * 50.0;
const SCAN: f64 = 200_000.0;
/// A scanner's stamp or a page number is not a text layer.
const MAX_STAMP: usize = 60;
const PICTURE: &str = "[Picture, not shown]\n";

pub(super) type Point = [f64; 2];

/// Where a piece of text stands on the page.
pub(super) struct Place {
    pub start: Point,
    pub end: Point,
    /// Along the baseline, and as long as the font is large.
    pub em: Point,
}

#[derive(Default)]
pub(super) struct Transcript {
    pub text: String,
    /// Those that are not space.
    pub characters: usize,
    pub unknown: usize,
    picture_area: f64,
    /// Where the last piece ended.
    pen: Option<Point>,
}

impl Transcript {
    pub fn write(&mut self, text: &str, Place { start, end, em }: Place) {
        if let Some(pen) = self.pen.replace(end) {
            let (step, square) = ([start[0] - pen[0], start[1] - pen[1]], em[0] * em[0] + em[1] * em[1]);
            let along = (step[0] * em[0] + step[1] * em[1]) / square;
            let across = (step[1] * em[0] - step[0] * em[1]) / square;
            if across.abs() > LINE_STEP {
                self.break_line();
            } else if !(-2.0..=WORD_GAP).contains(&along) {
                self.push(' ');
            }
        }
        text.chars().for_each(|character| self.push(character));
    }

    /// Lets the model know what it is missing.
    pub fn picture(&mut self, area: f64) {
        self.picture_area += area;
        if area >= FIGURE && !self.text.ends_with(PICTURE) {
            self.break_line();
            self.text.push_str(PICTURE);
        }
    }

    pub fn break_line(&mut self) {
        self.text.truncate(self.text.trim_end_matches(' ').len());
        if !self.text.ends_with('\n') {
            self.text.push('\n');
        }
    }

    pub fn has_text_layer(&self) -> bool {
        self.characters > if self.picture_area >= SCAN { MAX_STAMP } else { 0 }
    }

    fn push(&mut self, character: char) {
        if character.is_whitespace() {
            if !self.text.ends_with([' ', '\n']) {
                self.text.push(' ');
            }
            return;
        }
        self.characters += 1;
        match character {
            '\u{FB00}'..='\u{FB04}' => {
                self.text.push_str(["ff", "fi", "fl", "ffi", "ffl"][character as usize - 0xFB00]);
            }
            _ if is_legible(character) => self.text.push(character),
            _ => {
                self.unknown += 1;
                self.text.push(REPLACEMENT_CHARACTER);
            }
        }
    }
}

fn is_legible(character: char) -> bool {
    let is_private = matches!(character, '\u{E000}'..='\u{F8FF}' | '\u{F0000}'..);
    // A page holds these in the order in which they are seen, which is backwards.
    let is_right_to_left =
        matches!(character, '\u{590}'..='\u{8FF}' | '\u{FB1D}'..='\u{FDFF}' | '\u{FE70}'..='\u{FEFC}');
    !(character.is_control() || character == REPLACEMENT_CHARACTER || is_private || is_right_to_left)
}
