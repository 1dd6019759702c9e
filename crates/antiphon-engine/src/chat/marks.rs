//! Notes that ride through the chat template inside request text.
//!
//! They are Unicode noncharacters, which no template looks for or trims. Request text that holds
//! one has it hidden like anything else, so a request cannot write a note.

use std::fmt::Write;

const HIDDEN: char = '\u{FDD0}';
const PLACE: char = '\u{FDD1}';
const END: char = '\u{FDD2}';
/// The only argument, and its value, of a call that the template renders in place of a real one.
pub(super) const STAND_IN: &str = "\u{FDD3}";
pub(super) const ALL: [&str; 4] = ["\u{FDD0}", "\u{FDD1}", "\u{FDD2}", STAND_IN];

/// Writes `character` so that neither the template nor the search for control tokens sees it.
pub(super) fn hide(character: char, out: &mut String) {
    _ = write!(out, "{HIDDEN}{}{END}", u32::from(character));
}

/// Notes that the place with this number is at byte `at` of `text`.
pub(super) fn insert_place(text: &mut String, at: usize, place: usize) {
    text.insert_str(at, &format!("{PLACE}{place}{END}"));
}

/// Gives back the text as it was written, and the number and byte offset of each place in it.
pub(super) fn remove(mut marked: &str) -> (String, Vec<(usize, usize)>) {
    let (mut text, mut places) = (String::with_capacity(marked.len()), Vec::new());
    while let Some((before, after)) = marked.split_once(END) {
        let note = before.trim_end_matches(|c: char| c.is_ascii_digit());
        let number = before[note.len()..].parse::<u32>().ok();
        if let Some(before) = note.strip_suffix(PLACE) {
            text.push_str(before);
            places.extend(number.map(|place| (place as usize, text.len())));
        } else {
            text.push_str(note.trim_suffix(HIDDEN));
            text.extend(number.and_then(char::from_u32));
        }
        marked = after;
    }
    text.push_str(marked);
    (text, places)
}
