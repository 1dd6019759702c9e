//! The backend for one OpenAI-compatible upstream: vLLM, SGLang, llama-server, Ollama or another.
//!
//! On the way out, a request becomes a `conversation` and `options`, in the terms that the `engine` knows.
//! On the way back, `chunk`s become the steps of a `reply`, and `errors` become the API's.

mod calls;
mod chunk;
mod completion;
mod conversation;
mod engine;
mod errors;
#[cfg(test)]
mod fuzz;
mod options;
mod prose;
mod reply;
mod schemas;
mod sse;
#[cfg(test)]
mod tests;
mod upstream;

use std::sync::Arc;

use antiphon_protocol::{ApiError, Request};
use futures_util::FutureExt;

use self::completion::Completion;
pub use self::engine::EngineKind;
use self::engine::Offer;
use self::upstream::Upstream;
use super::{Backend, Pending, Prompt};
use crate::Model;

/// What there is to say about an upstream beyond its URL.
#[derive(Clone, Default)]
pub struct OpenAiSettings {
    /// The upstream's own key, which is sent as a bearer token.
    pub key: Option<String>,
    /// The engine, for when its list of models does not give it away.
    pub engine: Option<EngineKind>,
    /// The window of its models, for when it does not publish one.
    pub context: Option<u64>,
}

/// Serves the models of an OpenAI-compatible upstream.
///
/// ```no_run
/// # use antiphon_server::{OpenAi, OpenAiSettings, Server};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let vllm = OpenAi::connect("http://127.0.0.1:8000/v1", OpenAiSettings::default()).await?;
/// let router = Server::new(vllm).router();
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct OpenAi {
    upstream: Arc<Upstream>,
    offers: Arc<[Offer]>,
}

impl OpenAi {
    /// Asks the upstream at `url`, which usually ends in `/v1`, what it serves.
    ///
    /// # Errors
    /// An `invalid_request_error` for a bad URL or key, which no second try mends, and another kind for
    /// an upstream that does not answer with a list of models. The message leaves the URL out.
    pub async fn connect(url: &str, settings: OpenAiSettings) -> Result<Self, ApiError> {
        let upstream = Upstream::new(url, settings.key.as_deref())?;
        let offers = engine::discover(&upstream, &settings).await.map_err(|refusal| refusal.error)?;
        Ok(Self { upstream: Arc::new(upstream), offers: offers.into() })
    }
}

impl Backend for OpenAi {
    fn models(&self) -> Vec<Model> {
        self.offers.iter().map(|offer| Model::upstream(&offer.id, offer.window, offer.abilities)).collect()
    }

    fn prepare(&self, request: &Request, model: &Model) -> Result<Box<dyn Prompt>, ApiError> {
        let offer = self.offers.iter().find(|offer| offer.id == model.id());
        let offer = offer.ok_or_else(|| ApiError::not_found(format!("model: {}", model.id())))?;
        Ok(Box::new(Completion::new(self.upstream.clone(), offer, request)?))
    }

    fn prepares_quickly(&self) -> bool {
        true
    }

    fn probe(&self) -> Pending<()> {
        let upstream = self.upstream.clone();
        async move { engine::list(&upstream).await.map(drop) }.boxed()
    }
}
