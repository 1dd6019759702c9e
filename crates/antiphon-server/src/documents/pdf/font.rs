//! Which characters a font's codes stand for, and how wide they are. What a font does not say is never
//! guessed: it is U+FFFD.

use std::char::REPLACEMENT_CHARACTER;
use std::collections::BTreeMap;

use lopdf::{Dictionary, Document, Encoding, Object, dictionary};

use super::{MAX_STREAM_BYTES, Unreadable};

/// For the standard fonts, whose widths a file may leave out.
const USUAL_WIDTH: f64 = 500.0;
/// The flag of a font whose glyphs are not the standard Latin ones.
const SYMBOLIC: i64 = 4;

pub(super) struct Font<'a> {
    characters: Characters<'a>,
    /// For each run of codes of one width, by its first code: its last, and that width.
    widths: BTreeMap<i64, (i64, f64)>,
    default_width: f64,
    /// The unit of widths, as a share of the font's size.
    unit: f64,
}

enum Characters<'a> {
    /// Codes of one byte, each with its text.
    Simple(Vec<Option<String>>),
    /// Codes of two bytes.
    Composite(Option<Encoding<'a>>),
}

impl<'a> Font<'a> {
    pub fn new(font: &'a Dictionary, document: &'a Document) -> Result<Self, Unreadable> {
        let source = Source { font, document };
        if matches!(source.name(font, b"Subtype"), Some(b"Type0")) {
            source.composite()
        } else {
            source.simple()
        }
    }

    pub fn text(&self, codes: &[u8]) -> String {
        let unknown = REPLACEMENT_CHARACTER.to_string();
        match &self.characters {
            Characters::Simple(texts) => {
                codes.iter().map(|code| texts[usize::from(*code)].as_deref().unwrap_or(&unknown)).collect()
            }
            Characters::Composite(encoding) => {
                (encoding.as_ref().and_then(|it| it.bytes_to_string(codes).ok()))
                    .unwrap_or_else(|| unknown.repeat(codes.len().div_ceil(2)))
            }
        }
    }

    /// The width of each glyph as a share of the font's size, and whether word spacing applies to it.
    pub fn advances(&self, codes: &[u8]) -> impl Iterator<Item = (f64, bool)> {
        let length = if matches!(self.characters, Characters::Simple(_)) { 1 } else { 2 };
        codes.chunks(length).map(|bytes| {
            let code = bytes.iter().fold(0, |code, byte| code << 8 | i64::from(*byte));
            let run = self.widths.range(..=code).next_back().filter(|(_, (last, _))| code <= *last);
            (run.map_or(self.default_width, |(_, (_, width))| *width) * self.unit, bytes == b" ")
        })
    }
}

#[derive(Clone, Copy)]
struct Source<'a> {
    font: &'a Dictionary,
    document: &'a Document,
}

impl<'a> Source<'a> {
    fn composite(self) -> Result<Font<'a>, Unreadable> {
        let encoding = self.font.get_font_encoding_with_limit(self.document, MAX_STREAM_BYTES)?;
        // Any other kind is lopdf's fallback.
        let encoding = Some(encoding)
            .filter(|it| matches!(it, Encoding::UnicodeMapEncoding(_) | Encoding::SimpleEncoding(_)));
        let glyphs = self.items(self.font, b"DescendantFonts").next().and_then(|it| it.as_dict().ok());
        let glyphs = glyphs.unwrap_or(self.font);
        let (mut widths, mut items) = (BTreeMap::new(), self.items(glyphs, b"W"));
        while let (Some(&Object::Integer(first)), Some(next)) = (items.next(), items.next()) {
            match next {
                Object::Array(each) => widths.extend(runs(first, each.iter())),
                last => {
                    widths.extend(last.as_i64().ok().zip(items.next().and_then(number)).map(|it| (first, it)))
                }
            }
        }
        let default_width = self.get(glyphs, b"DW").and_then(number).unwrap_or(1000.0);
        Ok(Font { characters: Characters::Composite(encoding), widths, default_width, unit: 0.001 })
    }

    fn simple(self) -> Result<Font<'a>, Unreadable> {
        let mut texts = self.base_encoding().map_or_else(|| vec![None; 256], |name| table(name.into()));
        let mut code = 0;
        for item in self.built_in_differences().into_iter().chain(self.differences().cloned()) {
            match item {
                Object::Name(name) => {
                    if let Some(text) = texts.get_mut(code) {
                        *text = glyph(&name);
                    }
                    code = code.saturating_add(1);
                }
                other => {
                    code = other.as_i64().ok().and_then(|code| code.try_into().ok()).unwrap_or(usize::MAX)
                }
            }
        }
        if let Ok(map) = self.font.get(b"ToUnicode") {
            let alone = dictionary! {"Type" => "Font", "Subtype" => "Type1", "ToUnicode" => map.clone()};
            let map = alone.get_font_encoding_with_limit(self.document, MAX_STREAM_BYTES)?;
            if matches!(map, Encoding::UnicodeMapEncoding(_)) {
                for (code, text) in (0..=u8::MAX).zip(&mut texts) {
                    *text = decode(&map, code).or(text.take());
                }
            }
        }
        let first = self.get(self.font, b"FirstChar").and_then(|it| it.as_i64().ok()).unwrap_or(0);
        Ok(Font {
            characters: Characters::Simple(texts),
            widths: runs(first, self.items(self.font, b"Widths")).collect(),
            default_width: USUAL_WIDTH,
            unit: self.items(self.font, b"FontMatrix").next().and_then(number).unwrap_or(0.001),
        })
    }

    /// The encoding that the font names, or else the standard one if its glyphs are the standard ones.
    fn base_encoding(self) -> Option<&'a str> {
        let named = match self.get(self.font, b"Encoding") {
            Some(Object::Dictionary(encoding)) => self.name(encoding, b"BaseEncoding"),
            _ => self.name(self.font, b"Encoding"),
        };
        let flags = self.described(b"Flags").and_then(|flags| flags.as_i64().ok()).unwrap_or(0);
        let is_latin = flags & SYMBOLIC == 0
            && !matches!(self.name(self.font, b"Subtype"), Some(b"Type3"))
            && !matches!(self.name(self.font, b"BaseFont"), Some(b"Symbol" | b"ZapfDingbats"));
        named.and_then(|name| str::from_utf8(name).ok()).or(is_latin.then_some("StandardEncoding"))
    }

    fn differences(self) -> impl Iterator<Item = &'a Object> {
        let encoding = self.get(self.font, b"Encoding").and_then(|it| it.as_dict().ok());
        encoding.into_iter().flat_map(move |encoding| self.items(encoding, b"Differences"))
    }

    /// TeX's fonts keep their encoding in the font program, in lines such as `dup 12 /fi put`.
    fn built_in_differences(self) -> Vec<Object> {
        let is_named = self.name(self.font, b"Encoding").is_some();
        let program = self.described(b"FontFile").filter(|_| !is_named).and_then(|it| it.as_stream().ok());
        let program = program.and_then(|it| it.get_plain_content_with_limit(MAX_STREAM_BYTES).ok());
        let program = program.unwrap_or_default();
        let clear = &program[..memchr::memmem::find(&program, b"eexec").unwrap_or(0)];
        let entry = |line: &str| {
            let (code, name) = line.split_once(" put")?.0.split_once('/')?;
            Some([Object::Integer(code.trim().parse().ok()?), Object::Name(name.into())])
        };
        String::from_utf8_lossy(clear).split("dup ").filter_map(entry).take(256).flatten().collect()
    }

    fn described(self, key: &[u8]) -> Option<&'a Object> {
        self.get(self.get(self.font, b"FontDescriptor")?.as_dict().ok()?, key)
    }

    fn get(self, dictionary: &'a Dictionary, key: &[u8]) -> Option<&'a Object> {
        dictionary.get_deref(key, self.document).ok()
    }

    fn name(self, dictionary: &'a Dictionary, key: &[u8]) -> Option<&'a [u8]> {
        self.get(dictionary, key)?.as_name().ok()
    }

    fn items(self, dictionary: &'a Dictionary, key: &[u8]) -> impl Iterator<Item = &'a Object> + use<'a> {
        let items = self.get(dictionary, key).and_then(|it| it.as_array().ok()).into_iter().flatten();
        items.map(move |item| self.document.dereference(item).map_or(item, |(_, item)| item))
    }
}

pub(super) fn number(object: &Object) -> Option<f64> {
    object.as_float_f64().ok()
}

fn runs<'a>(first: i64, widths: impl Iterator<Item = &'a Object>) -> impl Iterator<Item = (i64, (i64, f64))> {
    (first..=u16::MAX.into()).zip(widths).filter_map(|(code, width)| Some((code, (code, number(width)?))))
}

fn decode(encoding: &Encoding, code: u8) -> Option<String> {
    encoding
        .bytes_to_string(&[code])
        .ok()
        .filter(|text| !text.is_empty() && !text.contains(REPLACEMENT_CHARACTER))
}

/// lopdf offers its tables of encodings and glyph names only by way of a font.
fn with_encoding<T>(encoding: Object, read: impl FnOnce(Option<&Encoding>) -> T) -> T {
    let (font, document) = (dictionary! {"Type" => "Font", "Encoding" => encoding}, Document::new());
    read(font.get_font_encoding(&document).ok().as_ref())
}

fn table(encoding: Object) -> Vec<Option<String>> {
    with_encoding(encoding, |encoding| (0..=u8::MAX).map(|code| decode(encoding?, code)).collect())
}

/// The text of a glyph name such as `eacute`, `f_f_i`, `a.sc` or `uni732B`.
fn glyph(name: &[u8]) -> Option<String> {
    let part = |part: &str| {
        let hex = part.strip_prefix("uni").filter(|hex| hex.len() == 4);
        hex.and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?)).map(String::from).or_else(
            || {
                let only = dictionary! {"Differences" => vec![0.into(), Object::Name(part.into())]};
                with_encoding(only.into(), |encoding| decode(encoding?, 0))
            },
        )
    };
    str::from_utf8(name).ok()?.split('.').next()?.split('_').map(part).collect()
}
