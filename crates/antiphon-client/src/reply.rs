//! A streamed reply. It ends in a whole message or in an error, never in half a message.

use std::fmt;
use std::time::Duration;

use antiphon_protocol::{Accumulator, Event, Message, StreamError};
use futures_util::{Stream, StreamExt, stream};
use sse_stream::SseByteStream;

use crate::limiter::Permit;
use crate::response::{Response, malformed};
use crate::{Body, Error, ErrorKind, Result};

/// How long the end of the body may trail `message_stop`. Only a body read to its end frees its
/// connection for the next request.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

/// A reply that is still arriving. Dropping it closes the connection, which stops the generation.
pub struct Reply {
    /// `None` once the stream has ended, well or badly.
    frames: Option<SseByteStream<Body>>,
    accumulator: Accumulator,
    request_id: Option<String>,
    permit: Option<Permit>,
}

impl Reply {
    pub(crate) fn new(response: Response) -> Result<Self> {
        if !response.is_event_stream {
            let error = Error::new(ErrorKind::Malformed, "the server did not answer with an event stream");
            return Err(error.in_request(response.request_id.as_deref()));
        }
        Ok(Self::from_body(response.body.bounded(), response.request_id, response.permit))
    }

    fn from_body(body: Body, request_id: Option<String>, permit: Option<Permit>) -> Self {
        let frames = Some(SseByteStream::new(body));
        Self { frames, accumulator: Accumulator::new(), request_id, permit }
    }

    /// The next event, or `None` after `message_stop`. An `error` event comes as an error.
    ///
    /// It is safe to cancel: no event is lost.
    pub async fn next_event(&mut self) -> Result<Option<Event>> {
        while !self.accumulator.is_complete() {
            let frame = match &mut self.frames {
                Some(frames) => frames.next().await,
                None => None,
            };
            let data = match frame {
                Some(Ok(frame)) => frame.data,
                Some(Err(cause)) => return Err(self.fail(unframed(cause))),
                None => return Err(self.fail(Error::from_stream(StreamError::Cut))),
            };
            let Some(data) = data.filter(|data| !data.is_empty()) else { continue };
            let event = serde_json::from_str(&data).map_err(|cause| self.fail(malformed(cause)))?;
            self.accumulator.push(&event).map_err(|fault| self.fail(Error::from_stream(fault)))?;
            return Ok(Some(event));
        }
        self.settle();
        if let Some(mut frames) = self.frames.take() {
            let _ = tokio::time::timeout(DRAIN_TIMEOUT, frames.next()).await;
        }
        Ok(None)
    }

    /// The next piece of text, or `None` at the end of the reply.
    pub async fn next_text(&mut self) -> Result<Option<String>> {
        while let Some(event) = self.next_event().await? {
            if let Some(text) = event.text() {
                return Ok(Some(text.to_owned()));
            }
        }
        Ok(None)
    }

    /// Reads what is left, and returns the message that the plain call would have.
    pub async fn finish(mut self) -> Result<Message> {
        while self.next_event().await?.is_some() {}
        std::mem::take(&mut self.accumulator).finish().map_err(Error::from_stream)
    }

    /// The message so far.
    pub fn message(&self) -> Option<&Message> {
        self.accumulator.message()
    }

    /// The id that the server's logs know this request by.
    pub fn request_id(&self) -> Option<&str> {
        self.request_id.as_deref()
    }

    /// The events as a [`Stream`], which ends after an error.
    pub fn into_events(self) -> impl Stream<Item = Result<Event>> + Send + Unpin {
        stream::try_unfold(self, |mut reply| async { Ok(reply.next_event().await?.map(|it| (it, reply))) })
            .boxed()
    }

    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        self.frames = None;
        self.settle();
        let partial = std::mem::take(&mut self.accumulator).into_partial();
        error.in_request(self.request_id()).with_partial(partial)
    }

    fn settle(&mut self) {
        if let (Some(permit), Some(message)) = (self.permit.take(), self.accumulator.message()) {
            permit.settle(&message.usage);
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.settle();
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("request_id", &self.request_id).finish_non_exhaustive()
    }
}

/// The decoder wraps the errors of the body, which are already ours.
fn unframed(cause: sse_stream::Error) -> Error {
    match cause {
        sse_stream::Error::Body(inner) => match inner.downcast() {
            Ok(error) => *error,
            Err(other) => malformed(sse_stream::Error::Body(other)),
        },
        other => malformed(other),
    }
}

#[cfg(test)]
mod tests;
