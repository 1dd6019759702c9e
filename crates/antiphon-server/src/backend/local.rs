//! The backend that runs an open-weight model in this process.

use std::sync::Arc;

use antiphon_engine::{Engine, Output, Priority, Rendered};
use antiphon_protocol::{ApiError, Position, Request};
use futures_util::{StreamExt, stream};

use super::{Backend, Job, Pending, Prompt, Step, Steps, ready};
use crate::{Abilities, Model, Refusal};

/// Serves the model in an [`Engine`].
pub struct Local {
    model: Model,
    engine: Arc<Engine>,
}

impl Local {
    /// `id` is the name that the model is listed under, and that its replies carry.
    pub fn new(id: impl Into<String>, engine: Engine) -> Self {
        let abilities = Abilities { thinking: engine.can_think(), images: false };
        Self { model: Model::open_weight(id, engine.window() as u64, abilities), engine: Arc::new(engine) }
    }
}

impl Backend for Local {
    fn models(&self) -> Vec<Model> {
        vec![self.model.clone()]
    }

    fn prepare(&self, request: &Request, _: &Model) -> Result<Box<dyn Prompt>, ApiError> {
        Ok(Box::new(LocalPrompt { rendered: self.engine.render(request)?, engine: Arc::clone(&self.engine) }))
    }

    fn has_crashed(&self) -> bool {
        self.engine.has_crashed()
    }

    fn shutdown(&self) {
        self.engine.shutdown();
    }
}

struct LocalPrompt {
    rendered: Rendered,
    engine: Arc<Engine>,
}

impl Prompt for LocalPrompt {
    fn tokens(&self) -> u64 {
        self.rendered.tokens() as u64
    }

    fn tokens_through(&self, position: Position) -> u64 {
        self.rendered.tokens_through(position) as u64
    }

    fn start(self: Box<Self>, job: Job) -> Pending<Steps> {
        let marks: Vec<_> = job.marked.iter().map(|&tokens| tokens as usize).collect();
        let priority = if job.background { Priority::Background } else { Priority::Interactive };
        let queued =
            self.engine.generate(self.rendered, &job.workspace, priority, &marks).map_err(Refusal::from);
        ready(queued.map(|mut reply| stream::poll_fn(move |task| reply.poll_next(task)).map(step).boxed()))
    }
}

fn step(output: Output) -> Result<Step, ApiError> {
    match output {
        Output::Started { reused } => Ok(Step::Started { reused: reused as u64 }),
        Output::Piece(piece) => Ok(Step::Piece(piece)),
        Output::Finished { stop, output_tokens } => {
            Ok(Step::Finished { stop, output_tokens: output_tokens as u64 })
        }
        Output::Failed(error) => Err(ApiError::internal(error.to_string())),
    }
}
