//! A run as its caller sees it: a future for the answer, with events on the way.

mod calls;
mod compact;
mod steer;

use std::fmt;
use std::task::Poll;

use antiphon_client::{Content, Message};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, MaybeDone, maybe_done, select};

pub(crate) use self::steer::drive;
use crate::scope::Scope;
use crate::{Agent, Error, ErrorKind, Event, Result};

/// An agent at work. Await it for the answer, after reading as many events as you like.
///
/// It makes progress only while it is awaited. Dropping it cancels the request or the tools in
/// flight, and tells the model which calls had started.
///
/// ```no_run
/// # use std::time::Duration;
/// # use antiphon_agent::{Agent, Event};
/// # async fn example(mut agent: Agent) -> antiphon_agent::Result<()> {
/// let mut run = agent.run("Fix the test").until(tokio::time::sleep(Duration::from_secs(300)));
/// while let Some(event) = run.next_event().await {
///     if let Event::Text { text } = event {
///         print!("{text}");
///     }
/// }
/// let answer = run.await?;
/// # Ok(()) }
/// ```
#[must_use = "a run does nothing until it is awaited"]
pub struct Run<'a> {
    work: MaybeDone<BoxFuture<'a, Result<Message>>>,
    scope: Scope,
}

impl<'a> Run<'a> {
    pub(crate) fn new(agent: &'a mut Agent, prompt: Content, scope: Scope) -> Self {
        Self { work: maybe_done(drive(agent, prompt, scope.clone()).boxed()), scope }
    }

    /// Ends the run with [`ErrorKind::Cancelled`] when `signal` completes: `tokio::signal::ctrl_c()`, say.
    pub fn until(self, signal: impl Future + Send + 'a) -> Self {
        let MaybeDone::Future(work) = self.work else { return self };
        let work = async {
            match select(Box::pin(signal), work).await {
                Either::Left(_) => Err(Error::new(ErrorKind::Cancelled, "the run was cancelled")),
                Either::Right((outcome, _)) => outcome,
            }
        };
        Self { work: maybe_done(work.boxed()), scope: self.scope }
    }

    /// The next event, or `None` when the run has ended. Awaiting the run then tells how.
    ///
    /// It is safe to cancel: no event is lost.
    pub async fn next_event(&mut self) -> Option<Event> {
        std::future::poll_fn(|context| {
            if let Some(event) = self.scope.take_event() {
                return Poll::Ready(Some(event));
            }
            let ended = self.work.poll_unpin(context).is_ready();
            match self.scope.take_event() {
                None if !ended => Poll::Pending,
                event => Poll::Ready(event),
            }
        })
        .await
    }
}

impl<'a> IntoFuture for Run<'a> {
    type Output = Result<Message>;
    type IntoFuture = BoxFuture<'a, Result<Message>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            while self.next_event().await.is_some() {}
            let MaybeDone::Done(outcome) = self.work else { unreachable!("events end only with the run") };
            outcome
        })
    }
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}
