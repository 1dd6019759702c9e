//! From the bytes of a body to a prompt: route, validate, prepare. All of it takes time in proportion to
//! the body, so it runs on a blocking thread.

use std::sync::Arc;

use antiphon_protocol::{ApiError, Body, CacheKeys, Context, EventWriter, Request, Thinking};
use axum::body::Bytes;

use crate::access::Workspace;
use crate::backend::Prompt;
use crate::log::Log;
use crate::{Model, Server};

/// A body, and everything around it that bears on the answer.
pub(crate) struct Intake {
    pub server: Arc<Server>,
    pub log: Log,
    pub workspace: Workspace,
    pub context: Context,
    pub body: Bytes,
}

/// A request that its model can answer.
pub(crate) struct Accepted {
    pub prompt: Box<dyn Prompt>,
    pub keys: CacheKeys,
    pub writer: EventWriter,
    pub workspace: Workspace,
    pub streamed: bool,
}

impl Intake {
    /// The size of the prompt, even if it exceeds the window.
    pub async fn count(self) -> Result<u64, ApiError> {
        off_the_workers(move || Ok(self.prepare()?.2.tokens())).await
    }

    pub async fn accept(self) -> Result<Accepted, ApiError> {
        off_the_workers(move || {
            let (request, model, prompt) = self.prepare()?;
            if prompt.tokens() > model.window {
                return Err(ApiError::prompt_too_long(prompt.tokens(), model.window));
            }
            let display = request.thinking.as_ref().and_then(Thinking::display);
            Ok(Accepted {
                prompt,
                keys: CacheKeys::new(&self.workspace.0, model.id(), &request, model.rules()),
                writer: EventWriter::new(model.id()).display(display),
                workspace: self.workspace.clone(),
                streamed: request.is_streamed(),
            })
        })
        .await
    }

    fn prepare(&self) -> Result<(Request, &Model, Box<dyn Prompt>), ApiError> {
        let body = Body::parse(&self.body)?;
        let model = self.server.catalog.find(body.model())?;
        self.log.note(|facts| facts.model = Some(model.id().to_owned()));
        let valid = body.validate(&self.context, model.rules())?;
        self.log.note(|facts| {
            facts.user = valid.request.user_id().map(str::to_owned);
            facts.ignored = (!valid.ignored.is_empty()).then(|| valid.ignored.join(", "));
        });
        let prompt = self.server.catalog.backend().prepare(&valid.request, model)?;
        self.log.note(|facts| facts.input = Some(prompt.tokens()));
        Ok((valid.request, model, prompt))
    }
}

async fn off_the_workers<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    // The panic's own message may quote the prompt.
    let failed = |_| ApiError::internal("The server failed while it prepared this request");
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}
