//! The tools of a Model Context Protocol server, over its stdin and stdout or over HTTP.
//!
//! ```no_run
//! # async fn example(agent: antiphon_agent::Agent) -> antiphon_agent::Result<()> {
//! use antiphon_agent::mcp;
//!
//! let clock = mcp::Server::spawn("clock", std::process::Command::new("mcp-server-time")).await?;
//! let agent = agent.tools(clock.tools());
//! # Ok(()) }
//! ```

use std::collections::{BTreeMap, HashMap};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use antiphon_client::protocol::{self, Source};
use antiphon_client::{Block, Content};
use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::{CallToolRequestParams, CallToolResult, ContentBlock, JsonObject, ResourceContents};
use rmcp::service::RunningService;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig as HttpConfig;
use rmcp::transport::{IntoTransport, StreamableHttpClientTransport};
use rmcp::{RoleClient, ServiceExt};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::timeout;

use crate::{Error, ErrorKind, Result, Tool};

/// Long enough for `npx` or `uvx` to install a server.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a server that failed to start may take to say why, and how much of that is kept.
const LAST_WORDS: (Duration, usize) = (Duration::from_millis(500), 1000);
const MAX_NAME_CHARS: usize = 128;
/// What the API takes in one image. Another would make it refuse every later request.
const MAX_IMAGE_BYTES: usize = 5_000_000;
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/// A connection, which lasts until this and all its tools are dropped.
pub struct Server {
    link: Arc<Link>,
    /// By the name that the model sees.
    listed: BTreeMap<String, rmcp::model::Tool>,
    images: bool,
}

struct Link {
    service: RunningService<RoleClient, ()>,
    /// Killed when dropped.
    _child: Option<Child>,
}

type Failure = Box<dyn std::error::Error + Send + Sync>;
type Opened = (RunningService<RoleClient, ()>, Vec<rmcp::model::Tool>);

impl Server {
    /// Starts a server that speaks on its stdin and stdout. Its stderr is shown only if it fails to start.
    pub async fn spawn(name: &str, command: std::process::Command) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let mut command = Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        // Ctrl-C is for the run, and must not end the server.
        #[cfg(unix)]
        command.process_group(0);
        let mut child =
            command.spawn().map_err(|cause| fault(name, format!("cannot run {program}: {cause}")))?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped");
        };
        let log = tokio::spawn(tail(stderr));
        match open((stdout, stdin)).await {
            Ok(opened) => Self::new(name, opened, Some(child)),
            Err(cause) => {
                drop(child);
                let log = timeout(LAST_WORDS.0, log).await.ok().and_then(Result::ok).unwrap_or_default();
                Err(fault(name, format!("{cause}\n{log}").trim_end()))
            }
        }
    }

    /// Connects over streamable HTTP. The headers go to `url` alone: no redirect is followed.
    pub async fn connect(name: &str, url: &str, headers: &[(&str, &str)]) -> Result<Self> {
        let opened = async {
            let mut values = HashMap::new();
            for (header, value) in headers {
                let mut value = HeaderValue::try_from(*value)?;
                value.set_sensitive(true);
                values.insert(HeaderName::try_from(*header)?, value);
            }
            let pool = antiphon_client::http_pool(&url.parse()?)?;
            let config = HttpConfig::with_uri(url).custom_headers(values);
            open(StreamableHttpClientTransport::with_client(pool, config)).await
        };
        Self::new(name, opened.await.map_err(|cause| fault(name, without_url(cause)))?, None)
    }

    fn new(name: &str, (service, tools): Opened, child: Option<Child>) -> Result<Self> {
        let mut listed = BTreeMap::new();
        for tool in tools {
            if let Some(twin) = listed.insert(qualified(name, &tool.name), tool) {
                return Err(fault(name, format!("another tool would have the same name as {:?}", twin.name)));
            }
        }
        Ok(Self { link: Arc::new(Link { service, _child: child }), listed, images: true })
    }

    /// Whether the model takes images. If not, each becomes a note that it was left out.
    #[must_use]
    pub fn images(self, images: bool) -> Self {
        Self { images, ..self }
    }

    /// The tools that it listed at the start, each named `SERVER__TOOL`.
    pub fn tools(&self) -> Vec<Tool> {
        self.listed.iter().map(|(name, listed)| self.tool(name, listed)).collect()
    }

    fn tool(&self, name: &str, listed: &rmcp::model::Tool) -> Tool {
        let mut schema = JsonObject::clone(&listed.input_schema);
        schema.entry("type").or_insert("object".into());
        let description = listed.description.as_deref().unwrap_or_default();
        let (link, own_name, images) = (Arc::clone(&self.link), listed.name.clone(), self.images);
        let tool = Tool::defined(protocol::Tool::new(name, description, schema.into()), move |arguments| {
            let link = Arc::clone(&link);
            let call = CallToolRequestParams::new(own_name.clone()).with_arguments(arguments);
            async move { output(link.service.call_tool(call).await.map_err(without_url)?, images) }
        });
        let only_reads = listed.annotations.as_ref().and_then(|it| it.read_only_hint) == Some(true);
        if only_reads { tool } else { tool.exclusive() }
    }
}

async fn open<E, A>(transport: impl IntoTransport<RoleClient, E, A>) -> Result<Opened, Failure>
where
    E: std::error::Error + Send + Sync + 'static,
{
    let handshake = async {
        let service = ().serve(transport).await?;
        let tools = service.list_all_tools().await?;
        Ok((service, tools))
    };
    timeout(START_TIMEOUT, handshake).await.map_err(|_| format!("no answer in {START_TIMEOUT:?}"))?
}

/// Reads to the end, since a server would block on a full pipe.
async fn tail(mut stderr: ChildStderr) -> String {
    let mut kept = Vec::new();
    while stderr.read_buf(&mut kept).await.is_ok_and(|bytes| bytes > 0) {
        kept.drain(..kept.len().saturating_sub(LAST_WORDS.1));
    }
    String::from_utf8_lossy_owned(kept)
}

/// MCP allows characters in a name that the API does not.
fn qualified(server: &str, tool: &str) -> String {
    let allowed = |it: char| if it.is_ascii_alphanumeric() || it == '-' { it } else { '_' };
    format!("{server}__{tool}").chars().map(allowed).take(MAX_NAME_CHARS).collect()
}

fn output(result: CallToolResult, images: bool) -> Result<Vec<Block>, String> {
    let mut blocks: Vec<_> = result.content.into_iter().map(|content| block(content, images)).collect();
    if blocks.is_empty() {
        blocks.extend(result.structured_content.map(|json| Block::text(json.to_string())));
    }
    if result.is_error == Some(true) { Err(Content::from(blocks).text()) } else { Ok(blocks) }
}

fn block(content: ContentBlock, images: bool) -> Block {
    let left_out = |what: &str| format!("[{what} was left out: it cannot be sent to this model]");
    Block::text(match content {
        ContentBlock::Text(content) => content.text,
        ContentBlock::Image(image) => {
            if images && IMAGE_TYPES.contains(&&*image.mime_type) && image.data.len() <= MAX_IMAGE_BYTES {
                return Block::image(Source::base64(image.mime_type, image.data));
            }
            left_out("An image")
        }
        ContentBlock::Resource(embedded) => match embedded.resource {
            ResourceContents::TextResourceContents { uri, text, .. } => format!("{uri}:\n{text}"),
            _ => left_out("A binary resource"),
        },
        ContentBlock::ResourceLink(link) => format!("{}: {}", link.name, link.uri),
        _ => left_out("Audio or other content"),
    })
}

/// reqwest's errors quote the URL, and some servers take their key in its path or query.
fn without_url(cause: impl std::fmt::Display) -> String {
    let text = cause.to_string();
    let Some((before, rest)) = text.split_once(" for url (") else { return text };
    // A URL may hold a bracket, but no space.
    let word = rest.split(' ').next().unwrap_or_default();
    format!("{before}{}", &rest[word.rfind(')').map_or(word.len(), |end| end + 1)..])
}

fn fault(server: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Mcp, format!("MCP server {server:?}: {cause}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn converted(result: Value, images: bool) -> Result<Vec<Block>, String> {
        output(serde_json::from_value(result).unwrap(), images)
    }

    #[test]
    fn names_are_ones_that_the_api_takes() {
        assert_eq!(qualified("my files", "fs.read-猫"), "my_files__fs_read-_");
        assert_eq!(qualified("s", &"x".repeat(200)).len(), 128);
    }

    #[test]
    fn an_image_that_the_model_cannot_take_becomes_a_note() {
        let image = |kind| json!({"content": [{"type": "image", "mimeType": kind, "data": "AA=="}]});
        let note = Ok(vec![Block::text("[An image was left out: it cannot be sent to this model]")]);
        assert_eq!(
            converted(image("image/png"), true),
            Ok(vec![Block::image(Source::base64("image/png", "AA=="))])
        );
        assert_eq!(converted(image("image/png"), false), note);
        assert_eq!(converted(image("image/svg+xml"), true), note);
    }

    #[test]
    fn errors_and_structured_results_reach_the_model() {
        let failed = json!({"content": [{"type": "text", "text": "No."}], "isError": true});
        assert_eq!(converted(failed, true), Err("No.".into()));
        let structured = json!({"content": [], "structuredContent": {"n": 1}});
        assert_eq!(converted(structured, true), Ok(vec![Block::text(r#"{"n":1}"#)]));
    }
}
