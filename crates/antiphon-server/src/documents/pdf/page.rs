//! Follows the drawing operators of a page, as far as they bear on its text.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use lopdf::content::{Content, Operation};
use lopdf::{Dictionary, Document, Object, ObjectId, Stream};

use super::font::{Font, number};
use super::transcript::{Place, Point, Transcript};
use super::{MAX_CONTENT_MB, MAX_PDF_TEXT_MB, MAX_SECONDS, MAX_STREAM_BYTES, Unreadable};

/// How deep forms, saved states and the tree of pages may nest.
const MAX_DEPTH: usize = 32;
const MAX_SAVED_STATES: usize = 1000;
/// A font's character map can take megabytes.
const MAX_LOADED_FONTS: usize = 100;
/// A code may stand for a long text, so a string is decoded in pieces with the limit checked between.
const PIECE_BYTES: usize = 4096;
/// lopdf stops without a word at what it cannot parse. This operator at the end tells whether it got there.
const LAST: &str = "finis";

/// The reader of one document's pages, with what it may still spend on them.
pub(super) struct Pages<'a> {
    document: &'a Document,
    fonts: HashMap<*const Dictionary, Rc<Font<'a>>>,
    transcript: Transcript,
    content_left: usize,
    text_left: usize,
    deadline: Instant,
}

/// The part of the graphics state that places text.
#[derive(Clone)]
struct State<'a> {
    to_page: Matrix,
    font: Option<Rc<Font<'a>>>,
    size: f64,
    character_spacing: f64,
    word_spacing: f64,
    stretch: f64,
    leading: f64,
}

/// One content stream as it is being drawn.
struct Canvas<'a> {
    resources: Option<&'a Dictionary>,
    depth: usize,
    state: State<'a>,
    saved: Vec<State<'a>>,
    line: Matrix,
    cursor: Matrix,
    open_spans: usize,
    /// The depth of a span that states its own text, and that text until it has been written.
    actual_text: Option<(usize, String)>,
}

impl<'a> Pages<'a> {
    pub fn new(document: &'a Document) -> Self {
        Self {
            document,
            fonts: HashMap::new(),
            transcript: Transcript::default(),
            content_left: MAX_CONTENT_MB << 20,
            text_left: MAX_PDF_TEXT_MB << 20,
            deadline: Instant::now() + Duration::from_secs(MAX_SECONDS),
        }
    }

    pub fn read(&mut self, id: ObjectId) -> Result<Transcript, Unreadable> {
        let document = self.document;
        let page = document.get_dictionary(id)?;
        let ancestry =
            std::iter::successors(Some(page), |node| document.get_dict_in_dict(node, b"Parent").ok());
        let resources =
            ancestry.take(MAX_DEPTH).find_map(|node| document.get_dict_in_dict(node, b"Resources").ok());
        let parts = document.get_page_contents(id).into_iter().map(|id| document.get_object(id)?.as_stream());
        self.draw(&parts.collect::<Result<Vec<_>, _>>()?, Canvas::new(resources, State::PLAIN, 0))?;
        // What was typed into a form's fields is drawn on top of the page.
        for annotation in document.get_page_annotations(id).unwrap_or_default() {
            let appearance =
                document.get_dict_in_dict(annotation, b"AP").and_then(|it| it.get_deref(b"N", document));
            if let Ok(Object::Stream(form)) = appearance {
                self.transcript.break_line();
                self.draw_form(form, &Canvas::new(resources, State::PLAIN, 0))?;
            }
        }
        Ok(std::mem::take(&mut self.transcript))
    }

    fn draw(&mut self, parts: &[&Stream], mut canvas: Canvas<'a>) -> Result<(), Unreadable> {
        let mut content = Vec::new();
        for part in parts {
            content
                .extend(part.get_plain_content_with_limit(MAX_STREAM_BYTES.saturating_sub(content.len()))?);
            content.push(b'\n');
        }
        self.content_left = self.content_left.checked_sub(content.len()).ok_or(Unreadable::Inflates)?;
        content.extend(LAST.bytes());
        let mut is_whole = false;
        for operation in Content::decode_iter(&content) {
            let operation = operation?;
            if Instant::now() > self.deadline {
                return Err(Unreadable::TooSlow);
            }
            is_whole = operation.operator == LAST;
            self.apply(&operation, &mut canvas)?;
        }
        is_whole.ok_or_else(|| Unreadable::Damaged("the content of a page is broken".into()))
    }

    fn draw_form(&mut self, form: &'a Stream, outer: &Canvas<'a>) -> Result<(), Unreadable> {
        if outer.depth == MAX_DEPTH {
            return Err(Unreadable::Damaged(format!("its forms nest over {MAX_DEPTH} deep")));
        }
        let own = form.dict.get(b"Matrix").and_then(Object::as_array).ok().and_then(|it| Matrix::read(it));
        let to_page = own.unwrap_or(Matrix::IDENTITY).then(outer.state.to_page);
        let resources = self.document.get_dict_in_dict(&form.dict, b"Resources").ok().or(outer.resources);
        self.draw(&[form], Canvas::new(resources, State { to_page, ..outer.state.clone() }, outer.depth + 1))
    }

    fn apply(&mut self, operation: &Operation, canvas: &mut Canvas<'a>) -> Result<(), Unreadable> {
        match (operation.operator.as_str(), &operation.operands[..]) {
            ("Tf", [Object::Name(name), size]) => {
                let font = self.resource(canvas, b"Font", name).and_then(|font| font.as_dict().ok());
                canvas.state.font = font.map(|font| self.font(font)).transpose()?;
                canvas.state.size = number(size).unwrap_or(1.0);
            }
            ("Tj", pieces) => self.show(pieces, canvas)?,
            ("TJ", [Object::Array(pieces)]) => self.show(pieces, canvas)?,
            ("'" | "\"", [.., string]) => {
                canvas.apply("T*", &[]);
                self.show(std::slice::from_ref(string), canvas)?;
            }
            ("Do", [Object::Name(name)]) => match self.resource(canvas, b"XObject", name) {
                Some(Object::Stream(form))
                    if form.dict.get(b"Subtype").is_ok_and(|it| *it == "Form".into()) =>
                {
                    self.draw_form(form, canvas)?;
                }
                _ => self.transcript.picture(canvas.state.to_page.area()),
            },
            ("BI", _) => self.transcript.picture(canvas.state.to_page.area()),
            (operator, operands) => canvas.apply(operator, operands),
        }
        Ok(())
    }

    /// Writes strings, between which numbers move the cursor back by thousandths of the font's size.
    fn show(&mut self, pieces: &[Object], canvas: &mut Canvas<'a>) -> Result<(), Unreadable> {
        for piece in pieces {
            let Ok(string) = piece.as_str() else {
                canvas.advance(-number(piece).unwrap_or(0.0) / 1000.0 * canvas.state.size);
                continue;
            };
            for codes in string.chunks(PIECE_BYTES) {
                let (text, place) = canvas.set(codes);
                self.text_left = self.text_left.checked_sub(text.len()).ok_or(Unreadable::TooMuchText)?;
                self.transcript.write(&text, place);
            }
        }
        Ok(())
    }

    fn resource(&self, canvas: &Canvas<'a>, kind: &[u8], name: &[u8]) -> Option<&'a Object> {
        self.document.get_dict_in_dict(canvas.resources?, kind).ok()?.get_deref(name, self.document).ok()
    }

    fn font(&mut self, dictionary: &'a Dictionary) -> Result<Rc<Font<'a>>, Unreadable> {
        let key = std::ptr::from_ref(dictionary);
        if !self.fonts.contains_key(&key) {
            if self.fonts.len() == MAX_LOADED_FONTS {
                self.fonts.clear();
            }
            self.fonts.insert(key, Rc::new(Font::new(dictionary, self.document)?));
        }
        Ok(self.fonts[&key].clone())
    }
}

impl State<'_> {
    const PLAIN: Self = Self {
        to_page: Matrix::IDENTITY,
        font: None,
        size: 1.0,
        character_spacing: 0.0,
        word_spacing: 0.0,
        stretch: 1.0,
        leading: 0.0,
    };
}

impl<'a> Canvas<'a> {
    fn new(resources: Option<&'a Dictionary>, state: State<'a>, depth: usize) -> Self {
        let (line, cursor) = (Matrix::IDENTITY, Matrix::IDENTITY);
        Self { resources, depth, state, saved: Vec::new(), line, cursor, open_spans: 0, actual_text: None }
    }

    /// The operators that draw nothing.
    fn apply(&mut self, operator: &str, operands: &[Object]) {
        let operand = |index| operands.get(index).and_then(number).unwrap_or(0.0);
        let matrix = || Matrix::read(operands).unwrap_or(Matrix::IDENTITY);
        match operator {
            "q" if self.saved.len() < MAX_SAVED_STATES => self.saved.push(self.state.clone()),
            "Q" => self.state = self.saved.pop().unwrap_or_else(|| self.state.clone()),
            "cm" => self.state.to_page = matrix().then(self.state.to_page),
            "Tc" => self.state.character_spacing = operand(0),
            "Tw" => self.state.word_spacing = operand(0),
            "Tz" => self.state.stretch = operand(0) / 100.0,
            "TL" => self.state.leading = operand(0),
            "BT" | "Tm" => self.start_line(matrix()),
            "Td" => self.start_line(Matrix::shift(operand(0), operand(1)).then(self.line)),
            "TD" => {
                self.state.leading = -operand(1);
                self.apply("Td", operands);
            }
            "T*" => self.start_line(Matrix::shift(0.0, -self.state.leading).then(self.line)),
            "BMC" | "BDC" => {
                self.open_spans += 1;
                let stated = operands.get(1).and_then(|it| it.as_dict().ok()?.get(b"ActualText").ok());
                if let (None, Some(Ok(text))) = (&self.actual_text, stated.map(lopdf::decode_text_string)) {
                    self.actual_text = Some((self.open_spans, text));
                }
            }
            "EMC" => {
                self.actual_text.take_if(|(depth, _)| *depth == self.open_spans);
                self.open_spans = self.open_spans.saturating_sub(1);
            }
            _ => {}
        }
    }

    fn start_line(&mut self, line: Matrix) {
        (self.line, self.cursor) = (line, line);
    }

    fn advance(&mut self, distance: f64) {
        self.cursor = Matrix::shift(distance * self.state.stretch, 0.0).then(self.cursor);
    }

    /// What `codes` say and where they stand. The cursor moves past them.
    fn set(&mut self, codes: &[u8]) -> (String, Place) {
        let State { to_page, ref font, size, character_spacing, word_spacing, stretch, .. } = self.state;
        let text = match (&mut self.actual_text, font) {
            (Some((_, stated)), _) => std::mem::take(stated),
            (None, Some(font)) => font.text(codes),
            (None, None) => char::REPLACEMENT_CHARACTER.to_string().repeat(codes.len()),
        };
        let advances = font.iter().flat_map(|font| font.advances(codes));
        let width: f64 = advances
            .map(|(width, is_space)| {
                width * size + character_spacing + if is_space { word_spacing } else { 0.0 }
            })
            .sum();
        let from = self.cursor.then(to_page);
        self.advance(width);
        let Matrix([x, y, ..]) = from;
        (text, Place { start: from.at(0.0), end: from.at(width * stretch), em: [x * size, y * size] })
    }
}

/// An affine map, in the order of PDF's operands.
#[derive(Clone, Copy)]
struct Matrix([f64; 6]);

impl Matrix {
    const IDENTITY: Self = Self::shift(0.0, 0.0);

    const fn shift(x: f64, y: f64) -> Self {
        Self([1.0, 0.0, 0.0, 1.0, x, y])
    }

    fn read(operands: &[Object]) -> Option<Self> {
        Some(Self(<&[Object; 6]>::try_from(operands).ok()?.each_ref().map(|it| number(it).unwrap_or(0.0))))
    }

    fn then(self, Self([p, q, r, s, t, u]): Self) -> Self {
        let Self([a, b, c, d, e, f]) = self;
        Self([
            a * p + b * r,
            a * q + b * s,
            c * p + d * r,
            c * q + d * s,
            e * p + f * r + t,
            e * q + f * s + u,
        ])
    }

    /// Where a point on the baseline goes.
    fn at(self, x: f64) -> Point {
        let Self([a, b, _, _, e, f]) = self;
        [a * x + e, b * x + f]
    }

    /// The area that the unit square covers, which is where a picture goes.
    fn area(self) -> f64 {
        let Self([a, b, c, d, ..]) = self;
        (a * d - b * c).abs()
    }
}
