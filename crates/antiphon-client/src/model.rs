//! A model on a server: where calls begin.

use antiphon_protocol::{ClaudeModel, Content, Message, ModelInfo, Request, Turn};

use crate::client::Outgoing;
use crate::{Call, Client, Result};

/// A model id and the client to reach it with.
#[derive(Clone, Debug)]
pub struct Model {
    client: Client,
    id: String,
}

impl Model {
    /// The `max_tokens` of a call that sets none. It leaves room for thinking, and costs nothing unused.
    pub const DEFAULT_MAX_TOKENS: u64 = 16_384;

    pub(crate) fn new(client: Client, id: String) -> Self {
        Self { client, id }
    }

    /// What a request's `model` says.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The client that reaches it.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Starts a call with one user turn: text, or blocks.
    pub fn ask(&self, prompt: impl Into<Content>) -> Call {
        self.chat([Turn::user(prompt)])
    }

    /// Starts a call with a conversation. A [`Message`] converts into its next turn.
    pub fn chat(&self, turns: impl Into<Vec<Turn>>) -> Call {
        self.client.call(Request::new(&self.id, Self::DEFAULT_MAX_TOKENS, turns))
    }

    /// What a reply cost in US dollars, with the cache's multipliers. It goes by the model that the
    /// reply names, and is `None` for one without a known price, such as a local one.
    pub fn cost(&self, reply: &Message) -> Option<f64> {
        Some(self.client.table().get(&reply.model)?.prices.cost(&reply.usage))
    }

    /// The model's entry in the table of Claude models.
    pub fn facts(&self) -> Option<&ClaudeModel> {
        self.client.table().get(&self.id)
    }

    /// Asks the server for the model's window, limits and abilities.
    pub async fn info(&self) -> Result<ModelInfo> {
        self.client.json(Outgoing::get(self.client.url(&["models", &self.id]))).await
    }
}
