//! Documents and search results as text, for models that take nothing else.
//!
//! Each becomes one text block, in its own place and with its own cache marker. So positions, cache
//! accounting and the paths in later errors hold for the request as it was sent.

mod memo;
mod pdf;

use std::fmt::{Display, Write};

use antiphon_protocol::{ApiError, Block, Document, Position, Request, SearchResult, Source, Text};
use serde_json::Value;

use self::memo::Memo;

/// The most text that the PDFs of one request may hold: some four million tokens.
const MAX_PDF_TEXT_MB: usize = 16;

/// Reads documents, and remembers the text of recent PDFs.
#[derive(Default)]
pub(crate) struct Documents {
    pdfs: Memo,
}

impl Documents {
    /// Replaces every document and search result with text, or refuses by name what has none. It blocks.
    pub fn flatten(&self, request: &mut Request, workspace: &str) -> Result<(), ApiError> {
        let mut reader = Reader { pdfs: &self.pdfs, workspace, pdf_text: 0 };
        for (message, turn) in request.messages.iter_mut().enumerate() {
            for (index, block) in turn.content.iter_mut().enumerate() {
                reader.flatten(block, &Position::Message { message, block: index })?;
            }
        }
        Ok(())
    }
}

struct Reader<'a> {
    pdfs: &'a Memo,
    workspace: &'a str,
    /// Bytes so far. A small PDF can hold a great deal, and a request can repeat it.
    pdf_text: usize,
}

impl Reader<'_> {
    fn flatten(&mut self, block: &mut Block, at: &dyn Display) -> Result<(), ApiError> {
        let (text, cache_control) = match block {
            Block::Document(Document { source, title, context, citations, cache_control, .. }) => {
                refuse_citations(citations.as_ref(), at)?;
                let fields = [("title", title.as_deref()), ("context", context.as_deref())];
                (element("document", fields, &self.text(source, at)?), cache_control.take())
            }
            Block::SearchResult(SearchResult {
                source, title, content, citations, cache_control, ..
            }) => {
                refuse_citations(citations.as_ref(), at)?;
                let fields = [("source", Some(source.as_str())), ("title", Some(title.as_str()))];
                (element("search_result", fields, &paragraphs(content, at)?), cache_control.take())
            }
            Block::ToolResult(result) => {
                let mut children =
                    result.content.iter_mut().flat_map(|content| content.iter_mut()).enumerate();
                return children.try_for_each(|(index, child)| {
                    self.flatten(child, &format_args!("{at}.content.{index}"))
                });
            }
            _ => return Ok(()),
        };
        *block = Block::Text(Text { text, cache_control, ..Text::default() });
        Ok(())
    }

    fn text(&mut self, source: &mut Source, at: &dyn Display) -> Result<String, ApiError> {
        let at = format!("{at}.source");
        match source {
            Source::Text { data, .. } => Ok(std::mem::take(data)),
            Source::Content { content, .. } => paragraphs(content, &at),
            Source::Base64 { data, .. } => {
                let text = self.pdfs.recall(self.workspace, data, pdf::text).and_then(|text| {
                    self.pdf_text += text.len();
                    if self.pdf_text > MAX_PDF_TEXT_MB << 20 {
                        Err(pdf::Unreadable::TooMuchText)
                    } else {
                        Ok(text)
                    }
                });
                text.map_err(|why| match why {
                    pdf::Unreadable::Crowded => ApiError::overloaded(why.to_string()),
                    _ => ApiError::invalid_at(at, why).with_code("media_processing_failed"),
                })
            }
            Source::Url { .. } => Err(ApiError::invalid_at(
                at,
                "This server fetches no `url`. Send the document itself, or upload it to /v1/files.",
            )),
            other => {
                Err(ApiError::invalid_at(at, format_args!("This model cannot read a `{}`.", other.tag())))
            }
        }
    }
}

fn refuse_citations(citations: Option<&Value>, at: &dyn Display) -> Result<(), ApiError> {
    if citations.is_some_and(|citations| citations["enabled"] == true) {
        let why = "This model cannot give `citations`. Turn them off, and it will still read the text.";
        return Err(ApiError::invalid_at(format_args!("{at}.citations"), why));
    }
    Ok(())
}

fn paragraphs(blocks: &[Block], at: &dyn Display) -> Result<String, ApiError> {
    let texts = blocks.iter().enumerate().map(|(index, block)| {
        block.as_text().ok_or_else(|| {
            let why = format!("This model reads a document as text, so it cannot take an `{}`.", block.tag());
            ApiError::invalid_at(format_args!("{at}.content.{index}"), why)
        })
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n\n"))
}

fn element(tag: &str, fields: [(&str, Option<&str>); 2], text: &str) -> String {
    let mut element = format!("<{tag}>\n");
    for (name, value) in fields.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        _ = writeln!(element, "<{name}>{value}</{name}>");
    }
    _ = write!(element, "{}\n</{tag}>", text.trim_end());
    element
}

#[cfg(test)]
mod tests;
