//! The engine as its users see it: load a model, render a request, generate a reply.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll};

use antiphon_protocol::{ApiError, Position, Request};
use tokio::sync::mpsc;

use crate::chat::{Chat, Prompt};
use crate::llama::{self, Context, Vocabulary, Weights};
use crate::model::{Memory, Shape};
use crate::reader::Reader;
use crate::sampling::{Sampler, Sampling};
use crate::scheduler::{Chunks, Job, Lane, Order, Output, Places, Priority, Scheduler, Worker};
use crate::settings::{Settings, fitting_context};
use crate::store::{Disk, Store, Workspace};
use crate::{Error, fingerprint};

/// For a model that recommends nothing. Small models ramble at the API's temperature of 1.
const FALLBACK_SAMPLING: Sampling = Sampling { temperature: 0.6, top_p: 0.95, top_k: 40 };

/// A loaded model, and the thread that runs it. Share it between threads by reference or `Arc`.
pub struct Engine {
    chat: Chat,
    window: usize,
    threads: usize,
    kernels: Option<&'static str>,
    sampling: Sampling,
    drafts: bool,
    places: Places,
    worker: Worker,
}

/// A request rendered to tokens.
pub struct Rendered {
    prompt: Prompt,
    /// Absent for a request that is only counted.
    reply: Option<(Box<dyn Reader>, Sampling, usize)>,
}

/// A reply in the making. Dropping it cancels the work; what was computed stays cached.
pub struct Generation(mpsc::UnboundedReceiver<Output>);

impl Engine {
    /// Loads a GGUF file, which may take minutes.
    pub fn load(gguf: &Path, settings: &Settings) -> Result<Self, Error> {
        settings.check()?;
        let kernels = llama::switch_kernels(settings.kernels);
        if let Some(unused) = llama::unused_instructions() {
            tracing::warn!(
                "This build is slow: it does not use this CPU's {unused}. \
                 Build it again with RUSTFLAGS=\"-C target-cpu=native\"."
            );
        }
        let weights = Arc::new(Weights::load(gguf)?);
        if let Some(why) = unsuitable(&weights, kernels.is_some()) {
            return Err(Error::new(format!("cannot serve {}: {why}", gguf.display())));
        }
        let template = settings.chat_template.clone().or_else(|| weights.metadata("tokenizer.chat_template"));
        let template = template.ok_or_else(|| {
            Error::new(format!(
                "{} has no chat template: use an instruct model, or give a template",
                gguf.display()
            ))
        })?;
        let chat = Chat::new(Arc::new(Vocabulary::new(Arc::clone(&weights))), &template)?;

        let (memory, gpu_memory) = (llama::machine_memory()?, llama::free_gpu_memory());
        let window = window(&weights, settings, memory, gpu_memory)?;
        // A recurrent state is large and allocated for every sequence, so fewer are parked.
        let parked = if weights.memory() == Memory::Recurrent { 8 } else { 24 };
        let shape = Shape { memory: weights.memory(), cells: window, sequences: settings.parallel + parked };
        let disk = settings
            .disk_cache
            .as_ref()
            .filter(|_| settings.disk_cache_mib > 0)
            .map(|folder| Disk::open(folder, fingerprint::of(gguf)?, settings.disk_cache_bytes()));
        let threads = settings.threads();
        let sampling = default_sampling(&weights, settings);
        let context = Context::new(weights, shape, threads)?;
        let store = Store::new(context, settings.ram_cache_bytes(memory), disk.transpose()?);
        let chunks = if gpu_memory.is_some() { Chunks::GPU } else { Chunks::CPU };
        let worker = Worker::spawn(Scheduler::new(store, settings.parallel, chunks))?;
        let places = Places::new(settings.parallel, settings.queue);
        Ok(Self { chat, window, threads, kernels, sampling, drafts: settings.drafts, places, worker })
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn window(&self) -> usize {
        self.window
    }

    /// Whether the model can reason before it answers.
    pub fn can_think(&self) -> bool {
        self.chat.can_think()
    }

    /// Renders a valid request and compiles its grammar, or refuses what the model cannot honour.
    /// It may block for a moment, but never waits for generation.
    ///
    /// A request without `max_tokens` can only be counted, and may be longer than the window.
    pub fn render(&self, request: &Request) -> Result<Rendered, ApiError> {
        let prompt = self.chat.prompt(request, request.max_tokens.map(|_| self.window))?;
        let Some(max_tokens) = request.max_tokens else { return Ok(Rendered { prompt, reply: None }) };
        let sampling = Sampling {
            temperature: request.temperature.map_or(self.sampling.temperature, |given| given as f32),
            top_p: request.top_p.map_or(self.sampling.top_p, |given| given as f32),
            top_k: request.top_k.map_or(self.sampling.top_k, |given| given.try_into().unwrap_or(0)),
        };
        let reader = self.chat.reader(request, &prompt)?;
        Ok(Rendered { prompt, reply: Some((reader, sampling, max_tokens.try_into().unwrap_or(usize::MAX))) })
    }

    /// Queues a reply, or fails with `overloaded_error` if the queue is full.
    ///
    /// Workspaces take turns, and prefixes are shared only within one. Those whose lengths are in `marks`
    /// also go to disk.
    pub fn generate(
        &self,
        rendered: Rendered,
        workspace: &str,
        priority: Priority,
        marks: &[usize],
    ) -> Result<Generation, ApiError> {
        let Rendered { prompt, reply } = rendered;
        let (reader, sampling, max_tokens) =
            reply.ok_or_else(|| ApiError::invalid("max_tokens: Field required"))?;
        if prompt.tokens.is_empty() {
            return Err(ApiError::invalid(
                "messages: the model's chat template renders this request as nothing",
            ));
        }
        let lane = Lane { workspace: Workspace::named(workspace), priority };
        let place = self
            .places
            .take(lane)
            .ok_or_else(|| ApiError::overloaded("Overloaded: the model's queue is full"))?;
        let order = Order {
            lane,
            marks: marks.iter().copied().filter(|mark| (1..=prompt.tokens.len()).contains(mark)).collect(),
            prompt: prompt.tokens,
            turn_ends: prompt.turn_ends,
            max_tokens,
            window: self.window,
            drafts: self.drafts,
            sampler: Sampler::new(sampling, fastrand::u64(..)),
            reader,
        };
        let (sender, outputs) = mpsc::unbounded_channel();
        if !self.worker.submit(Job::new(order, sender, place)) {
            return Err(ApiError::internal("The model has stopped"));
        }
        Ok(Generation(outputs))
    }

    /// Whether a panic has ended the engine's thread, so that every request fails from now on.
    pub fn has_crashed(&self) -> bool {
        self.worker.has_crashed()
    }

    /// Ends all replies, and blocks until the marked prefixes are on disk. Dropping the engine does too.
    pub fn shutdown(&self) {
        self.worker.stop();
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sampling { temperature, top_p, top_k } = self.sampling;
        write!(f, "window {} tokens, {} threads, ", self.window, self.threads)?;
        write!(f, "{} kernels, ", self.kernels.unwrap_or("ggml's"))?;
        write!(f, "temperature {temperature}, top_p {top_p}, top_k {top_k}")
    }
}

impl Rendered {
    /// The size of the prompt.
    pub fn tokens(&self) -> usize {
        self.prompt.tokens.len()
    }

    /// The size of the prefix that ends with a tool or block of the request.
    pub fn tokens_through(&self, position: Position) -> usize {
        self.prompt.tokens_through(position)
    }
}

impl Generation {
    /// The next output. `None` follows the last, and comes early if the engine shuts down.
    pub fn poll_next(&mut self, task: &mut TaskContext<'_>) -> Poll<Option<Output>> {
        self.0.poll_recv(task)
    }
}

/// Blocks for each output, so it is not for async code.
impl Iterator for Generation {
    type Item = Output;

    fn next(&mut self) -> Option<Output> {
        self.0.blocking_recv()
    }
}

/// Why a model that llama.cpp loads would abort or answer badly here.
fn unsuitable(weights: &Weights, kernels: bool) -> Option<&'static str> {
    match weights.metadata("general.architecture")?.as_str() {
        "deepseek4" | "minimax-m3" => Some("its attention cannot use a KV pool that requests share"),
        "clef" => Some("it scores text, and does not continue it"),
        // It looks tokens up in the output matrix, which the kernels rearrange.
        "codeshell" if kernels => Some("this architecture needs the kernels turned off"),
        _ if !weights.is_generative() => Some("it is not a model that continues text"),
        _ => None,
    }
}

fn window(
    weights: &Weights,
    settings: &Settings,
    memory: u64,
    gpu_memory: Option<u64>,
) -> Result<usize, Error> {
    let trained = weights.trained_context();
    match settings.context {
        Some(asked) if asked > trained => Err(Error::new(format!(
            "a context of {asked} is more than the {trained} tokens that this model was trained on"
        ))),
        Some(asked) => Ok(asked),
        None => {
            let budget = gpu_memory.map_or(memory.saturating_sub(weights.size()) / 3, |free| free / 3 * 2);
            Ok(fitting_context(trained, weights.kv_bytes_per_token(), budget))
        }
    }
}

fn default_sampling(weights: &Weights, settings: &Settings) -> Sampling {
    fn recommended<T: std::str::FromStr>(weights: &Weights, name: &str) -> Option<T> {
        weights.metadata(&format!("general.sampling.{name}"))?.parse().ok()
    }
    Sampling {
        temperature: settings
            .temperature
            .or(recommended::<f32>(weights, "temp").filter(|temperature| temperature.is_finite()))
            .unwrap_or(FALLBACK_SAMPLING.temperature),
        top_p: settings.top_p.or(recommended(weights, "top_p")).unwrap_or(FALLBACK_SAMPLING.top_p),
        top_k: settings.top_k.or(recommended(weights, "top_k")).unwrap_or(FALLBACK_SAMPLING.top_k),
    }
}

#[cfg(test)]
mod tests;
