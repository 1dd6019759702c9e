//! Turns a file into the block that carries it. Its content decides, never its name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use antiphon_protocol::{Block, Source};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::{Error, ErrorKind, Result};

/// The most that fits the API's 128 MB request once it is in base64.
const MAX_BYTES: usize = 96_000_000;
const PDF: &str = "application/pdf";

/// A block for a file's bytes: an image (PNG, JPEG, GIF, WebP), a PDF document, or UTF-8 text.
///
/// Text becomes a text block that states `name`, since every server takes those.
pub fn attachment(name: &str, bytes: &[u8]) -> Result<Block> {
    let refuse = |why: &str| Error::new(ErrorKind::Setup, format!("cannot attach {name}: {why}"));
    if bytes.len() > MAX_BYTES {
        return Err(refuse(&format!("it is larger than {} MB", MAX_BYTES / 1_000_000)));
    }
    let encoded = |media_type| Source::base64(media_type, BASE64_STANDARD.encode(bytes));
    Ok(match binary_media_type(bytes) {
        Some(PDF) => Block::document(encoded(PDF)),
        Some(image) => Block::image(encoded(image)),
        None => {
            let text = str::from_utf8(bytes)
                .map_err(|_| refuse("it is not PNG, JPEG, GIF, WebP, PDF or UTF-8 text"))?;
            Block::text(format!("<file name={name:?}>\n{}\n</file>\n", text.trim_start_matches('\u{feff}')))
        }
    })
}

/// The type of an image or PDF that begins with these bytes.
pub(crate) fn binary_media_type(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xFF, 0xD8, 0xFF, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
        [b'%', b'P', b'D', b'F', b'-', ..] => PDF,
        _ => return None,
    })
}

pub(crate) fn read(path: &Path) -> Result<Block> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(
        |cause| Error::new(ErrorKind::Setup, format!("cannot read {}", path.display())).because(cause),
    )?;
    attachment(&path.to_string_lossy(), &bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_content_picks_the_block() {
        let block = |bytes: &[u8]| attachment("a.png", bytes).unwrap();
        assert_eq!(block(b"\xFF\xD8\xFF"), Block::image(Source::base64("image/jpeg", "/9j/")));
        assert_eq!(block(b"GIF89a"), Block::image(Source::base64("image/gif", "R0lGODlh")));
        assert_eq!(block(b"RIFF0000WEBP"), Block::image(Source::base64("image/webp", "UklGRjAwMDBXRUJQ")));
        assert_eq!(block(b"%PDF-1"), Block::document(Source::base64("application/pdf", "JVBERi0x")));
        assert_eq!(block("\u{feff}猫".as_bytes()), Block::text("<file name=\"a.png\">\n猫\n</file>\n"));
    }

    #[test]
    fn other_binary_files_are_refused_by_name() {
        assert_eq!(
            attachment("a.zip", b"PK\x03\x04\xFF").unwrap_err().to_string(),
            "cannot attach a.zip: it is not PNG, JPEG, GIF, WebP, PDF or UTF-8 text"
        );
    }
}
