//! A backend that counts words as tokens, and hands each reply to the test to write.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use antiphon_protocol::{ApiError, Piece, Position, Request, StopReason};
use antiphon_server::backend::{Backend, Job, Pending, Prompt, Step, Steps, ready};
use antiphon_server::{Abilities, Model, Server};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::http::{Http, Response};

pub const MODEL: &str = "team/tiny";
pub const WINDOW: u64 = 8192;
/// Works that the test has not taken yet.
pub const QUEUE: usize = 4;

struct Fake {
    queue: mpsc::Sender<Work>,
    shut_down: Arc<AtomicBool>,
}

struct Words {
    sizes: Vec<(Position, u64)>,
    queue: mpsc::Sender<Work>,
}

/// A request that has reached the backend.
pub struct Work {
    pub job: Job,
    pub steps: mpsc::Sender<Result<Step, ApiError>>,
}

impl Backend for Fake {
    fn models(&self) -> Vec<Model> {
        vec![Model::open_weight(MODEL, WINDOW, Abilities::default())]
    }

    fn prepare(&self, request: &Request, _: &Model) -> Result<Box<dyn Prompt>, ApiError> {
        assert_ne!(request.user_id(), Some("panic"));
        let mut sizes: Vec<_> = (0..request.tools().len()).map(|index| (Position::Tool(index), 10)).collect();
        for (position, block) in request.blocks() {
            let text = block.as_text().ok_or_else(|| ApiError::invalid_at(position, "only text"))?;
            sizes.push((position, text.split_whitespace().count() as u64));
        }
        Ok(Box::new(Words { sizes, queue: self.queue.clone() }))
    }

    fn shutdown(&self) {
        self.shut_down.store(true, Ordering::SeqCst);
    }
}

impl Prompt for Words {
    fn tokens(&self) -> u64 {
        self.sizes.iter().map(|(_, size)| size).sum()
    }

    fn tokens_through(&self, end: Position) -> u64 {
        self.sizes.iter().filter(|(position, _)| *position <= end).map(|(_, size)| size).sum()
    }

    fn start(self: Box<Self>, job: Job) -> Pending<Steps> {
        let (steps, mut receiver) = mpsc::channel(16);
        ready(match self.queue.try_send(Work { job, steps }) {
            Ok(()) => Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()),
            Err(_) => Err(ApiError::overloaded("The queue is full").into()),
        })
    }
}

impl Work {
    pub async fn send(&self, step: Step) {
        self.steps.send(Ok(step)).await.unwrap();
    }

    pub async fn say(&self, text: &str) {
        self.send(Step::Piece(Piece::Text(text.into()))).await;
    }

    pub async fn finish(&self, reason: StopReason) {
        self.send(Step::Finished { stop: reason.into(), output_tokens: 2 }).await;
    }

    pub async fn answer(&self, reused: u64) {
        self.send(Step::Started { reused }).await;
        self.say("Hello").await;
        self.say(" there").await;
        self.finish(StopReason::EndTurn).await;
    }
}

/// A server on the fake backend.
pub struct Rig {
    pub http: Http,
    pub stop: CancellationToken,
    pub served: JoinHandle<io::Result<()>>,
    pub shut_down: Arc<AtomicBool>,
    queue: Mutex<mpsc::Receiver<Work>>,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(|server| server).await
    }

    pub async fn with(configure: impl FnOnce(Server) -> Server) -> Self {
        let (queue, receiver) = mpsc::channel(QUEUE);
        let (shut_down, stop) = (Arc::<AtomicBool>::default(), CancellationToken::new());
        let server = configure(Server::new(Fake { queue, shut_down: shut_down.clone() }));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let http = Http::new(&listener.local_addr().unwrap().to_string());
        let served = tokio::spawn(server.serve(listener, stop.clone().cancelled_owned()));
        Self { http, stop, served, shut_down, queue: Mutex::new(receiver) }
    }

    pub async fn work(&self) -> Work {
        self.queue.lock().await.recv().await.unwrap()
    }

    /// Lets the backend answer whatever `sending` sends, if that gets so far.
    pub async fn answering(&self, sending: impl Future<Output = Response>, reused: u64) -> Response {
        let mut sending = std::pin::pin!(sending);
        tokio::select! {
            biased;
            work = self.work() => work.answer(reused).await,
            refusal = &mut sending => return refusal,
        }
        sending.await
    }

    pub async fn exchange(&self, body: &Value, reused: u64) -> Response {
        self.answering(self.http.post(body), reused).await
    }

    /// Sends a request, and returns its work with the response still to come.
    pub async fn begin(&self, body: &Value) -> (Work, JoinHandle<Response>) {
        let (http, body) = (self.http.clone(), body.clone());
        let response = tokio::spawn(async move { http.post(&body).await });
        (self.work().await, response)
    }
}
