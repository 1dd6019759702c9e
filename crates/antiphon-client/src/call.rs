//! A request being put together, and the four ways to send it.

use std::path::Path;

use antiphon_protocol::{
    Block, CacheControl, Content, Effort, Message, OutputFormat, Request, Role, StopReason, Thinking,
    TokenCount, Tool, ToolChoice, Turn,
};
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::Outgoing;
use crate::payload::{Payload, json, unwritable};
use crate::{Client, Error, ErrorKind, Reply, Result, attachment, schema};

/// Above this a reply may take over ten minutes, and idle connections do not last that long.
const MAX_UNSTREAMED_TOKENS: u64 = 21_333;
/// `count_tokens` refuses these, and none of them changes the prompt.
const NOT_COUNTED: [&str; 12] = [
    "max_tokens",
    "stream",
    "stop_sequences",
    "temperature",
    "top_p",
    "top_k",
    "metadata",
    "diagnostics",
    "service_tier",
    "inference_geo",
    "container",
    "resumption",
];

/// A request that has not been sent. Await it for the whole [`Message`], or end it with
/// [`stream`](Self::stream), [`parse`](Self::parse) or [`count_tokens`](Self::count_tokens).
#[derive(Clone, Debug)]
#[must_use = "a call does nothing until it is awaited"]
pub struct Call {
    client: Client,
    request: Request,
}

impl Call {
    pub(crate) fn new(client: Client, request: Request) -> Self {
        Self { client, request }
    }

    /// Changes any part of the request, for what has no method here.
    pub fn with(mut self, change: impl FnOnce(&mut Request)) -> Self {
        change(&mut self.request);
        self
    }

    /// Sets the system prompt.
    pub fn system(self, prompt: impl Into<Content>) -> Self {
        self.with(|request| request.system = Some(prompt.into()))
    }

    /// Limits the reply, thinking included.
    pub fn max_tokens(self, tokens: u64) -> Self {
        self.with(|request| request.max_tokens = Some(tokens))
    }

    /// Sets the sampling temperature. Claude models from 4.7 on refuse it.
    pub fn temperature(self, temperature: f64) -> Self {
        self.with(|request| request.temperature = Some(temperature))
    }

    /// Ends the reply where the model writes `text`.
    pub fn stop_at(self, text: impl Into<String>) -> Self {
        self.with(|request| request.stop_sequences.get_or_insert_default().push(text.into()))
    }

    /// Sets whether the model reasons first.
    pub fn thinking(self, thinking: Thinking) -> Self {
        self.with(|request| request.thinking = Some(thinking))
    }

    /// Sets how hard the model tries.
    pub fn effort(self, effort: Effort) -> Self {
        self.with(|request| request.output_config.get_or_insert_default().effort = Some(effort))
    }

    /// Offers a tool; [`schema::tool`] makes one from a type. `antiphon-agent` also runs the calls.
    pub fn tool(self, tool: Tool) -> Self {
        self.with(|request| request.tools.get_or_insert_default().push(tool))
    }

    /// Sets whether the model must call a tool.
    pub fn tool_choice(self, choice: ToolChoice) -> Self {
        self.with(|request| request.tool_choice = Some(choice))
    }

    /// Holds the reply's text to a JSON Schema.
    pub fn output_schema(self, schema: Value) -> Self {
        let format = Some(OutputFormat::new(schema));
        self.with(|request| request.output_config.get_or_insert_default().format = format)
    }

    /// Caches the system prompt, for other questions, and the whole prompt, for the next turn.
    pub fn cached(self) -> Self {
        self.with(|request| {
            request.cache_control = Some(CacheControl::default());
            let end_of_system = request.system.as_mut().and_then(|blocks| blocks.last_mut());
            if let Some(block) = end_of_system.filter(|block| block.marker().is_none()) {
                block.set_cache_control(Some(CacheControl::default()));
            }
        })
    }

    /// Adds an image, document or other block to the last user turn. It goes ahead of the text that
    /// ends the turn, because models answer better when the question comes last.
    pub fn attach(self, block: Block) -> Self {
        self.with(|request| match request.messages.last_mut() {
            Some(Turn { role: Role::User, content, .. }) => {
                let question = content.last().and_then(Block::as_text).is_some();
                let place = content.len() - usize::from(question);
                content.insert(place, block);
            }
            _ => request.messages.push(Turn::user(block)),
        })
    }

    /// Attaches an image, PDF or text file: see [`attachment`].
    pub fn attach_file(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(self.attach(attachment::read(path.as_ref())?))
    }

    /// Adds a name to this call's `anthropic-beta` header.
    pub fn beta(self, name: impl Into<String>) -> Self {
        Self { client: self.client.beta(name), ..self }
    }

    /// Sends the request and returns as soon as the reply begins.
    pub async fn stream(mut self) -> Result<Reply> {
        self.request.stream = Some(true);
        let outgoing = self.client.to_messages(&self.request.model, json(&self.request)?, true);
        self.client.exchange(outgoing, |response| async { Reply::new(response) }).await
    }

    /// Holds the reply to the schema of `T`, and parses it.
    pub async fn parse<T: DeserializeOwned + JsonSchema>(self) -> Result<T> {
        let message = self.output_schema(schema::strict::<T>()).await?;
        let error = match &message.stop_reason {
            Some(reason) if *reason != StopReason::EndTurn => {
                Error::new(ErrorKind::Output, format!("the reply stopped with `{reason}`, short of a value"))
            }
            _ => match serde_json::from_str(&message.text()) {
                Ok(value) => return Ok(value),
                Err(cause) => {
                    let what = format!("the reply is not a valid {}", T::schema_name());
                    Error::new(ErrorKind::Output, what).because(cause)
                }
            },
        };
        Err(error.with_partial(Some(message)))
    }

    /// Asks for the size of the prompt, without generating anything.
    pub async fn count_tokens(self) -> Result<u64> {
        let mut body = serde_json::to_value(&self.request).map_err(unwritable)?;
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|name, _| !NOT_COUNTED.contains(&name.as_str()));
        }
        let url = self.client.url(&["messages", "count_tokens"]);
        let count: TokenCount = self.client.json(Outgoing::post(url, Payload::json(&body)?)).await?;
        Ok(count.input_tokens)
    }
}

impl From<Call> for Request {
    fn from(call: Call) -> Self {
        call.request
    }
}

impl IntoFuture for Call {
    type Output = Result<Message>;
    type IntoFuture = BoxFuture<'static, Result<Message>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, mut request } = self;
        Box::pin(async move {
            if request.max_tokens > Some(MAX_UNSTREAMED_TOKENS) {
                request.stream = Some(true);
            }
            client.message(client.to_messages(&request.model, json(&request)?, request.is_streamed())).await
        })
    }
}
