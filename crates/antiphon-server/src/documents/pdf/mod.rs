//! The text layer of a PDF, page by page, or the reason why it has none worth giving to a model.
//!
//! lopdf parses the file and its character maps. Its own `extract_text` is of no use here: it skips forms,
//! runs words together where only their positions part them, and reads an unknown font as if it were Latin.

mod font;
mod page;
mod transcript;

use std::cell::Cell;
use std::fmt::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lopdf::{DecompressError, Document, LoadOptions, Object, ObjectId};

use self::page::Pages;
use super::MAX_PDF_TEXT_MB;
use super::memo::MAX_WAITING;

const MAX_MB: usize = 32;
const MAX_PAGES: usize = 600;
/// The most that one stream may inflate to, and all the streams that hold the file's objects together.
const MAX_STREAM_MB: usize = 32;
const MAX_STREAM_BYTES: usize = MAX_STREAM_MB << 20;
/// The most that is drawn, counting a stream as often as it is used.
const MAX_CONTENT_MB: usize = 256;
const MAX_SECONDS: u64 = 30;
/// Bullets and mathematics leave a few unknown characters in a sound document.
const MAX_UNKNOWN_PERCENT: usize = 5;

/// Why a PDF is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("The PDF specified was not valid: {0}.")]
    Damaged(String),
    #[error("The PDF needs a password.")]
    Locked,
    #[error("The PDF has no text layer, and this model reads only text. Run it through OCR first.")]
    NoText,
    #[error(
        "The PDF's text layer is unusable: {0}% of it is in fonts that do not say which characters they show, \
         or runs from right to left. Send the text itself."
    )]
    Garbled(usize),
    #[error("The PDF exceeds the maximum of {MAX_MB} MB.")]
    TooLarge,
    #[error("The PDF exceeds the maximum of {MAX_PAGES} pages.")]
    TooManyPages,
    #[error("The PDF decompresses to over {MAX_STREAM_MB} MB in one part, or {MAX_CONTENT_MB} MB in all.")]
    Inflates,
    #[error("The PDFs of this request hold over {MAX_PDF_TEXT_MB} MB of text.")]
    TooMuchText,
    #[error("The PDF took over {MAX_SECONDS} seconds to read.")]
    TooSlow,
    #[error("The server is at its limit of {MAX_WAITING} requests that wait for a PDF to be read.")]
    Crowded,
}

impl From<lopdf::Error> for Unreadable {
    fn from(error: lopdf::Error) -> Self {
        match error {
            lopdf::Error::Decompress(DecompressError::MemoryLimitExceeded { .. }) => Self::Inflates,
            lopdf::Error::InvalidPassword => Self::Locked,
            other => Self::Damaged(crate::log::clip(&other.to_string()).into()),
        }
    }
}

/// The text of a PDF that is given in base64.
pub(super) fn text(base64: &str) -> Result<String, Unreadable> {
    let document = load(base64)?;
    let ids: Vec<_> = document.page_iter().take(MAX_PAGES + 1).collect();
    match ids.len() {
        0 => return Err(Unreadable::Damaged("it has no pages".into())),
        1..=MAX_PAGES => {}
        _ => return Err(Unreadable::TooManyPages),
    }
    let (mut pages, mut text) = (Pages::new(&document), String::new());
    let (mut characters, mut unknown, mut has_text) = (0, 0, false);
    for (number, id) in (1..).zip(ids) {
        let page = pages.read(id)?;
        characters += page.characters;
        unknown += page.unknown;
        has_text |= page.has_text_layer();
        _ = write!(text, "[Page {number}]\n{}\n\n", page.text.trim());
    }
    if !has_text {
        Err(Unreadable::NoText)
    } else if unknown * 100 > characters * MAX_UNKNOWN_PERCENT {
        Err(Unreadable::Garbled(unknown * 100 / characters))
    } else {
        Ok(text)
    }
}

thread_local! {
    /// What object streams may still inflate to. lopdf bounds each but not their sum, and its filter is a
    /// bare function.
    static ROOM: Cell<Option<usize>> = const { Cell::new(None) };
}

fn load(base64: &str) -> Result<Document, Unreadable> {
    if base64.len() / 4 * 3 > MAX_MB << 20 {
        return Err(Unreadable::TooLarge);
    }
    let bytes = BASE64_STANDARD.decode(base64).map_err(|error| Unreadable::Damaged(error.to_string()))?;
    ROOM.set(Some(MAX_STREAM_BYTES));
    let options =
        LoadOptions { filter: Some(admit), ..LoadOptions::with_max_decompressed_size(MAX_STREAM_BYTES) };
    let document = Document::load_mem_with_options(&bytes, options);
    ROOM.get().ok_or(Unreadable::Inflates)?;
    // One that opens with the empty password has been decrypted by now.
    Some(document?).filter(|document| !document.trailer.has(b"Encrypt")).ok_or(Unreadable::Locked)
}

fn admit(id: ObjectId, object: &mut Object) -> Option<(ObjectId, Object)> {
    let Object::Stream(stream) = object else { return Some((id, object.clone())) };
    if stream.dict.has_type(b"ObjStm") {
        let room = ROOM.get()?;
        match stream.get_plain_content_with_limit(room).map_err(Unreadable::from) {
            Err(Unreadable::Inflates) => ROOM.set(None),
            content => ROOM.set(room.checked_sub(content.map_or(0, |content| content.len()))),
        }
        ROOM.get()?;
    }
    // For a stream, lopdf only asks whether to keep it.
    Some((id, Object::Null))
}

#[cfg(test)]
pub(super) mod tests;
