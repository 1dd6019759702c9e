//! Content blocks, which requests and replies share.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::{Content, Extra};

union! {
    /// One part of a turn or reply. The blocks of server-run tools and of betas are `Unknown`.
    #[non_exhaustive]
    pub enum Block {
        /// Text.
        Text(Text) = "text",
        /// An image.
        Image(Image) = "image",
        /// A PDF or text document.
        Document(Document) = "document",
        /// A passage that the application found.
        SearchResult(SearchResult) = "search_result",
        /// The model's reasoning.
        Thinking(ThinkingBlock) = "thinking",
        /// Reasoning that is only given encrypted.
        RedactedThinking(RedactedThinking) = "redacted_thinking",
        /// A call to one of the caller's tools.
        ToolUse(ToolUse) = "tool_use",
        /// The answer to a call.
        ToolResult(ToolResult) = "tool_result",
        /// Inside a result: loads a deferred tool.
        ToolReference(ToolReference) = "tool_reference",
    }
}

record! {
    /// A `text` block.
    #[derive(Default)]
    pub struct Text = "text" {
        /// The text.
        pub text: String,
        /// The sources that support it.
        pub citations: Option<Vec<Value>>,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

record! {
    /// An `image` block.
    pub struct Image = "image" {
        /// Where the image is.
        pub source: Source,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

record! {
    /// A `document` block.
    pub struct Document = "document" {
        /// Where the document is.
        pub source: Source,
        /// Its title.
        pub title: Option<String>,
        /// Text about it that is never cited.
        pub context: Option<String>,
        /// `{"enabled": true}` asks for citations.
        pub citations: Option<Value>,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

record! {
    /// A `search_result` block.
    #[derive(Default)]
    pub struct SearchResult = "search_result" {
        /// Where it was found.
        pub source: String,
        /// Its title.
        pub title: String,
        /// Its text blocks.
        pub content: Content,
        /// `{"enabled": true}` asks for citations.
        pub citations: Option<Value>,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

record! {
    /// A `thinking` block. Send it back as it came, even when its text is empty.
    #[derive(Default)]
    pub struct ThinkingBlock = "thinking" {
        /// The reasoning as far as it is shown.
        pub thinking: String,
        /// What the server restores the reasoning from. Some servers leave it out.
        pub signature: Option<String>,
    }
}

record! {
    /// A `redacted_thinking` block.
    #[derive(Default)]
    pub struct RedactedThinking = "redacted_thinking" {
        /// The encrypted reasoning.
        pub data: String,
    }
}

record! {
    /// A `tool_use` block.
    #[derive(Default)]
    pub struct ToolUse = "tool_use" {
        /// What the result refers to.
        pub id: String,
        /// The tool.
        pub name: String,
        /// The arguments: an object.
        pub input: Value,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

record! {
    /// A `tool_result` block.
    #[derive(Default)]
    pub struct ToolResult = "tool_result" {
        /// The call that this answers.
        pub tool_use_id: String,
        /// What the tool gave.
        pub content: Option<Content>,
        /// Whether the tool failed.
        pub is_error: Option<bool>,
        /// For asynchronous tools: `running`, `completed` or `failed`.
        pub status: Option<String>,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

record! {
    /// A `tool_reference` block.
    #[derive(Default)]
    pub struct ToolReference = "tool_reference" {
        /// The deferred tool to load.
        pub tool_name: String,
        /// Caches the prompt up to here.
        pub cache_control: Option<CacheControl>,
    }
}

union! {
    /// Where an image or document comes from.
    pub enum Source {
        /// Bytes in the request.
        Base64 {
            /// Such as `image/png`.
            media_type: String,
            /// The bytes, in base64.
            data: String,
        } = "base64",
        /// Plain text in the request.
        Text {
            /// Always `text/plain`.
            media_type: String,
            /// The text.
            data: String,
        } = "text",
        /// Blocks, each of which can be cited.
        Content {
            /// The blocks.
            content: Content,
        } = "content",
        /// Something for the server to fetch.
        Url {
            /// An HTTPS address.
            url: String,
        } = "url",
        /// An uploaded file.
        File {
            /// Its id.
            file_id: String,
        } = "file",
    }
}

record! {
    /// A cache marker. The default lasts five minutes.
    #[derive(Default)]
    pub struct CacheControl = "ephemeral" {
        /// How long the entry lives after its last use.
        pub ttl: Option<Ttl>,
    }
}

open_enum! {
    /// The lifetime of a cache entry.
    #[derive(Default)]
    pub enum Ttl {
        /// Five minutes.
        #[default]
        FiveMinutes = "5m",
        /// One hour.
        OneHour = "1h",
    }
}

impl Ttl {
    /// The lifetime; the default one for an unknown value.
    pub fn duration(&self) -> Duration {
        Duration::from_secs(if *self == Self::OneHour { 3600 } else { 300 })
    }
}

impl CacheControl {
    /// A marker with the given lifetime.
    pub fn new(ttl: Ttl) -> Self {
        Self { ttl: Some(ttl), ..Self::default() }
    }

    /// The lifetime, stated or default.
    pub fn lifetime(&self) -> Ttl {
        self.ttl.clone().unwrap_or_default()
    }
}

impl Source {
    /// Bytes that are already in base64.
    pub fn base64(media_type: impl Into<String>, data: impl Into<String>) -> Self {
        Self::Base64 { media_type: media_type.into(), data: data.into(), extra: Extra::default() }
    }

    /// Plain text, for a document.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { media_type: "text/plain".into(), data: text.into(), extra: Extra::default() }
    }

    /// An address for the server to fetch.
    pub fn url(url: impl Into<String>) -> Self {
        Self::Url { url: url.into(), extra: Extra::default() }
    }

    /// An uploaded file.
    pub fn file(id: impl Into<String>) -> Self {
        Self::File { file_id: id.into(), extra: Extra::default() }
    }
}

impl Block {
    /// A text block.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(Text { text: text.into(), ..Text::default() })
    }

    /// An image block.
    pub fn image(source: Source) -> Self {
        Self::Image(Image { source, cache_control: None, extra: Extra::default() })
    }

    /// A document block.
    pub fn document(source: Source) -> Self {
        let extra = Extra::default();
        Self::Document(Document {
            source,
            title: None,
            context: None,
            citations: None,
            cache_control: None,
            extra,
        })
    }

    /// A thinking block.
    pub fn thinking(thinking: impl Into<String>, signature: impl Into<String>) -> Self {
        let signature = Some(signature.into());
        Self::Thinking(ThinkingBlock { thinking: thinking.into(), signature, extra: Extra::default() })
    }

    /// A tool call.
    pub fn tool_use(id: impl Into<String>, name: impl Into<String>, input: Value) -> Self {
        Self::ToolUse(ToolUse { id: id.into(), name: name.into(), input, ..ToolUse::default() })
    }

    /// The result of a call that worked.
    pub fn tool_result(id: impl Into<String>, content: impl Into<Content>) -> Self {
        let content = Some(content.into());
        Self::ToolResult(ToolResult { tool_use_id: id.into(), content, ..ToolResult::default() })
    }

    /// The result of a call that failed.
    pub fn tool_error(id: impl Into<String>, message: impl Into<String>) -> Self {
        let (content, is_error) = (Some(message.into().into()), Some(true));
        Self::ToolResult(ToolResult { tool_use_id: id.into(), content, is_error, ..ToolResult::default() })
    }

    /// The text, if this is a text block.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(block) => Some(&block.text),
            _ => None,
        }
    }

    /// The call, if this is one.
    pub fn as_tool_use(&self) -> Option<&ToolUse> {
        match self {
            Self::ToolUse(call) => Some(call),
            _ => None,
        }
    }

    /// The result, if this is one.
    pub fn as_tool_result(&self) -> Option<&ToolResult> {
        match self {
            Self::ToolResult(result) => Some(result),
            _ => None,
        }
    }

    /// The blocks directly inside a tool result, search result or document.
    pub fn children(&self) -> &[Block] {
        match self {
            Self::ToolResult(ToolResult { content: Some(content), .. })
            | Self::SearchResult(SearchResult { content, .. })
            | Self::Document(Document { source: Source::Content { content, .. }, .. }) => content,
            _ => &[],
        }
    }

    /// Whether the API allows a cache marker here.
    pub fn is_markable(&self) -> bool {
        match self {
            Self::Text(block) => !block.text.is_empty(),
            Self::Thinking(_) | Self::RedactedThinking(_) => false,
            _ => true,
        }
    }

    /// The lifetime of this block's cache marker, if it has one.
    pub fn marker(&self) -> Option<Ttl> {
        match self {
            Self::Text(Text { cache_control, .. })
            | Self::Image(Image { cache_control, .. })
            | Self::Document(Document { cache_control, .. })
            | Self::SearchResult(SearchResult { cache_control, .. })
            | Self::ToolUse(ToolUse { cache_control, .. })
            | Self::ToolResult(ToolResult { cache_control, .. })
            | Self::ToolReference(ToolReference { cache_control, .. }) => {
                cache_control.as_ref().map(CacheControl::lifetime)
            }
            Self::Thinking(_) | Self::RedactedThinking(_) => None,
            Self::Unknown(object) => {
                Some(CacheControl::deserialize(object.get("cache_control")?).ok()?.lifetime())
            }
        }
    }

    /// Sets or clears the cache marker. Thinking cannot hold one, and is left as it is.
    pub fn set_cache_control(&mut self, marker: Option<CacheControl>) {
        match self {
            Self::Text(Text { cache_control, .. })
            | Self::Image(Image { cache_control, .. })
            | Self::Document(Document { cache_control, .. })
            | Self::SearchResult(SearchResult { cache_control, .. })
            | Self::ToolUse(ToolUse { cache_control, .. })
            | Self::ToolResult(ToolResult { cache_control, .. })
            | Self::ToolReference(ToolReference { cache_control, .. }) => *cache_control = marker,
            Self::Thinking(_) | Self::RedactedThinking(_) => {}
            Self::Unknown(object) => {
                match marker {
                    Some(marker) => object.insert("cache_control".into(), serde_json::json!(marker)),
                    None => object.shift_remove("cache_control"),
                };
            }
        }
    }
}

impl From<&str> for Block {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Block {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}
