//! Puts the content of files into a request in place of their ids, so that no backend needs to know of them.
//!
//! It works on the bytes of the body, and leaves all others as they were sent, which a relay depends on.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use antiphon_protocol::{ApiError, ErrorKind, Source, image_media_type, pdf_header};
use axum::body::Bytes;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{File, find_each, folder, not_found};
use crate::caller::Caller;
use crate::storage::{blocking, failed};
use crate::{Refusal, Server, body, outline};

const MAX_REFERENCES: usize = 2000;
/// An image in a document in a tool result.
const MAX_DEPTH: usize = 3;

/// What becomes of an id that is not one of the caller's files here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Foreign {
    /// It is a 404.
    Refuse,
    /// It stays, for an upstream that has files of its own.
    Keep,
}

/// The body with every `file` source replaced. One that is malformed is left for validation to judge.
pub(crate) async fn inline(
    server: &Server,
    caller: &Caller,
    body: Bytes,
    foreign: Foreign,
) -> Result<Bytes, Refusal> {
    if memchr::memmem::find(&body, b"\"file_id\"").is_none() {
        return Ok(body);
    }
    let json = body.clone();
    let references = blocking(move || references(&json)).await?;
    let files = find_each(server, caller, references.iter().map(|it| it.id.clone()).collect()).await?;
    let mut uses = Vec::new();
    for (reference, file) in references.into_iter().zip(files) {
        match file {
            Some(file) => uses.push((reference, file.unless_expired()?)),
            None if foreign == Foreign::Refuse => return Err(not_found(&reference.id).into()),
            None => {}
        }
    }
    let Some((last, _)) = uses.last() else { return Ok(body) };
    // A short request can name a large file many times, so this is settled before anything is read.
    let least = uses.iter().fold(body.len(), |sum, (_, file)| sum.saturating_add(file.bytes as usize));
    check_size(least)?;
    let (tail, folder) = (body.slice(last.span.end..), folder(server)?);
    let (mut copied, mut size) = (0, 0);
    let pieces = stream::iter(uses).then(|(reference, file)| {
        let before = body.slice(std::mem::replace(&mut copied, reference.span.end)..reference.span.start);
        let path = folder.join(&file.id);
        blocking(move || Ok(stream::iter([Ok(before), reference.source(&file, &path)])))
    });
    let pieces =
        pieces.try_flatten().chain(stream::iter([Ok(tail)])).map(|piece: Result<Bytes, ApiError>| {
            let piece = piece?;
            size += piece.len();
            check_size(size)?;
            Ok(piece)
        });
    body::gather(least, pieces.boxed()).await
}

fn check_size(bytes: usize) -> Result<(), ApiError> {
    if bytes > body::MAX_MB << 20 {
        let message =
            format!("With its files, the request exceeds the maximum allowed size of {} MB", body::MAX_MB);
        return Err(ApiError::new(ErrorKind::RequestTooLarge, message));
    }
    Ok(())
}

/// A place where a request names a file.
struct Reference {
    id: String,
    /// The `type` of the block.
    block: String,
    path: String,
    /// The bytes that the content replaces.
    span: Range<usize>,
}

impl Reference {
    /// The file as a source, in JSON. Its content decides what it is, since uploads are often mislabelled.
    fn source(&self, file: &File, path: &Path) -> Result<Bytes, ApiError> {
        let content = std::fs::read(path).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => not_found(&file.id),
            _ => failed(error),
        })?;
        let encoded = |media_type| Source::base64(media_type, BASE64_STANDARD.encode(&content));
        let source = match self.block.as_str() {
            "image" => image_media_type(&content).map(encoded).ok_or("a JPEG, PNG, GIF or WebP image"),
            "document" if is_pdf(&content, &file.mime_type) => Ok(encoded("application/pdf")),
            "document" => text(&content).map(Source::text).ok_or("a PDF or UTF-8 text"),
            _ => Err("in reach of a container, since it is stored on this server"),
        };
        let source = source.map_err(|wanted| {
            let why =
                format!("File `{}` cannot be used in a `{}` block: it is not {wanted}.", file.id, self.block);
            ApiError::invalid_at(&self.path, why)
        })?;
        drop(content);
        Ok(serde_json::to_vec(&source).map_err(|error| ApiError::internal(error.to_string()))?.into())
    }
}

/// Text may mention the header, so one that does not come first counts only in a file that claims to be a PDF.
fn is_pdf(content: &[u8], mime_type: &str) -> bool {
    pdf_header(content).is_some_and(|start| start == 0 || mime_type == "application/pdf")
}

fn text(content: &[u8]) -> Option<String> {
    let text = str::from_utf8(content).ok().filter(|text| !text.contains('\0'))?;
    Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    messages: Vec<Turn<'a>>,
}

#[derive(Deserialize)]
struct Turn<'a> {
    #[serde(borrow)]
    content: &'a RawValue,
}

/// A block or a source, as far as it can lead to a file.
#[derive(Deserialize)]
struct Node<'a> {
    #[serde(rename = "type", borrow)]
    tag: Cow<'a, str>,
    file_id: Option<String>,
    source: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
}

/// In the order in which they stand. The input of a tool is the caller's own JSON, and is not looked into.
fn references(body: &[u8]) -> Result<Vec<Reference>, ApiError> {
    let request = serde_json::from_slice::<Request>(body.trim_prefix("\u{feff}".as_bytes()));
    let mut search = Search { body, found: Vec::new() };
    for (index, turn) in request.iter().flat_map(|request| &request.messages).enumerate() {
        search.blocks(Some(turn.content), &format_args!("messages.{index}"), 1)?;
    }
    Ok(search.found)
}

struct Search<'a> {
    body: &'a [u8],
    found: Vec<Reference>,
}

impl Search<'_> {
    fn blocks(
        &mut self,
        content: Option<&RawValue>,
        at: &dyn std::fmt::Display,
        depth: usize,
    ) -> Result<(), ApiError> {
        let content = content.map(RawValue::get).filter(|json| json.starts_with('[') && depth <= MAX_DEPTH);
        let blocks: Vec<Node> = content.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        for (index, block) in blocks.into_iter().enumerate() {
            let at = format_args!("{at}.content.{index}");
            let source =
                block.source.and_then(|json| Some((serde_json::from_str::<Node>(json.get()).ok()?, json)));
            let (id, span) = match (&*block.tag, source, block.file_id) {
                ("tool_result", ..) => {
                    self.blocks(block.content, &at, depth + 1)?;
                    continue;
                }
                ("document", Some((source, _)), _) if source.tag == "content" => {
                    self.blocks(source.content, &format_args!("{at}.source"), depth + 1)?;
                    continue;
                }
                ("document" | "image", Some((Node { tag, file_id: Some(id), .. }, json)), _)
                    if tag == "file" =>
                {
                    (id, outline::span(self.body, json))
                }
                // It is never replaced: a file of ours is refused there.
                ("container_upload", _, Some(id)) => (id, self.body.len()..self.body.len()),
                _ => continue,
            };
            if self.found.len() == MAX_REFERENCES {
                return Err(ApiError::invalid_at(
                    at,
                    format_args!("A request may name {MAX_REFERENCES} files."),
                ));
            }
            self.found.push(Reference { id, block: block.tag.into_owned(), path: at.to_string(), span });
        }
        Ok(())
    }
}
