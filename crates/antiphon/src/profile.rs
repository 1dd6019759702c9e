//! Which model a client command talks to, and what the server says that it can do.

use std::time::Duration;

use antiphon_client::Client;
use antiphon_protocol::ModelInfo;
use anyhow::Context;

/// The current Sonnet. `antiphon serve` hands any Claude id to its default model.
pub const DEFAULT_MODEL: &str = "claude-sonnet-5-6";
/// For a server that does not say. If it is too large, the server's refusal corrects it.
const ASSUMED_WINDOW: u64 = 200_000;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Profile {
    pub id: String,
    pub window: u64,
    pub thinks: bool,
    pub takes_images: bool,
}

impl Profile {
    pub async fn learn(client: &Client, named: Option<&str>) -> anyhow::Result<Self> {
        let client = client.clone().timeout(LOOKUP_TIMEOUT);
        let id = named.unwrap_or(DEFAULT_MODEL);
        let info = match client.model(id).info().await {
            Ok(info) => info,
            // Some servers only list their models, and some do not even that.
            Err(error) if matches!(error.status(), Some(404 | 405 | 501)) => {
                let mut listed = client.models().await.unwrap_or_default().into_iter();
                let found = listed.find(|info| named.is_none_or(|id| info.id == id));
                found.unwrap_or_else(|| ModelInfo::new(id, id, ""))
            }
            Err(error) => return Err(error).context("cannot ask the server about its model"),
        };
        let supports = |ability: &str| {
            let flag = info.capabilities.as_ref().and_then(|all| all.pointer(ability));
            flag.is_some_and(|flag| flag["supported"] == true)
        };
        let known = client.model(&info.id).facts().map(|facts| facts.context_window);
        Ok(Self {
            id: named.unwrap_or(&info.id).to_owned(),
            window: info.max_input_tokens.or(known).unwrap_or(ASSUMED_WINDOW),
            thinks: supports("/thinking/types/adaptive"),
            takes_images: supports("/image_input"),
        })
    }
}
