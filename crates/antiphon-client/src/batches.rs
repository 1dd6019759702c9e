//! The Message Batches API: many requests, answered within a day at half the price.

use std::fs::File;

use antiphon_protocol::{Batch, BatchRequest, BatchResult, DeletedBatch, Request};
use bytes::{Bytes, BytesMut};
use reqwest::Url;

use crate::client::Outgoing;
use crate::payload::{JSON, Payload, Piece};
use crate::response::{check_size, malformed};
use crate::{Body, Client, Error, ErrorKind, Listing, Result};

/// A client's batches.
///
/// ```no_run
/// use std::time::Duration;
///
/// # async fn example(client: antiphon_client::Client) -> antiphon_client::Result<()> {
/// let model = client.model("claude-haiku-5-5");
/// let batch = client.batches().create([("a", model.ask("2 + 2?")), ("b", model.ask("3 + 3?"))]).await?;
/// client.batches().wait(&batch.id, Duration::from_secs(30)).await?;
/// let mut results = client.batches().results(&batch.id).await?;
/// while let Some(result) = results.next().await? {
///     println!("{}: {:?}", result.custom_id, result.message().map(|it| it.text()));
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Batches<'a>(pub(crate) &'a Client);

impl Batches<'_> {
    /// Submits pairs of a `custom_id` and a [`Request`] or [`Call`](crate::Call). Betas are the
    /// client's, since they hold for the whole batch.
    ///
    /// It is not retried where that could make a second batch: see [`Error::may_have_taken_effect`].
    pub async fn create(
        self,
        requests: impl IntoIterator<Item = (impl Into<String>, impl Into<Request>)>,
    ) -> Result<Batch> {
        #[derive(serde::Serialize)]
        struct Creation {
            requests: Vec<BatchRequest<Request>>,
        }

        let requests = requests.into_iter().map(|(id, it)| BatchRequest::new(id, it.into())).collect();
        let payload = Payload::json(&Creation { requests })?;
        self.submit(payload).await
    }

    /// Like [`create`](Self::create), from a file that holds `{"requests": [...]}`. It is streamed.
    pub async fn create_from_file(self, body: File) -> Result<Batch> {
        let unreadable = |cause| Error::new(ErrorKind::Setup, "cannot read the batch's file").because(cause);
        let pieces = vec![Piece::file(body).map_err(unreadable)?];
        self.submit(Payload::Pieces { media_type: JSON, pieces }).await
    }

    /// A batch as it is now.
    pub async fn get(self, id: &str) -> Result<Batch> {
        self.0.json(Outgoing::get(self.url(&[id]))).await
    }

    /// Asks about a batch at this interval until it has ended.
    pub async fn wait(self, id: &str, interval: std::time::Duration) -> Result<Batch> {
        loop {
            let batch = self.get(id).await?;
            if batch.has_ended() {
                return Ok(batch);
            }
            tokio::time::sleep(interval).await;
        }
    }

    /// The workspace's batches.
    pub fn list(self) -> Listing<Batch> {
        Listing::new(self.0, &["messages", "batches"])
    }

    /// Stops a batch from starting more requests. It ends once those under way have.
    pub async fn cancel(self, id: &str) -> Result<Batch> {
        let payload = Payload::Json(Bytes::from_static(b"{}"));
        self.0.json(Outgoing::post(self.url(&[id, "cancel"]), payload)).await
    }

    /// Removes a batch that has ended, and its results.
    pub async fn delete(self, id: &str) -> Result<DeletedBatch> {
        self.0.json(Outgoing::delete(self.url(&[id]))).await
    }

    /// The results of a batch that has ended. They are fetched from this client's server, never
    /// from the batch's `results_url`, so that the key goes nowhere else.
    pub async fn results(self, id: &str) -> Result<BatchResults> {
        let outgoing = Outgoing::get(self.url(&[id, "results"])).streamed();
        self.0.exchange(outgoing, |response| async { Ok(BatchResults::new(response.body)) }).await
    }

    async fn submit(self, payload: Payload) -> Result<Batch> {
        self.0.json(Outgoing::post(self.url(&[]), payload).at_most_once()).await
    }

    fn url(self, rest: &[&str]) -> Url {
        self.0.url(&[&["messages", "batches"], rest].concat())
    }
}

/// A batch's results as they arrive, in no particular order. One is held at a time.
#[derive(Debug)]
pub struct BatchResults {
    body: Body,
    unread: BytesMut,
    /// How much of `unread` is known to hold no line break.
    searched: usize,
}

impl BatchResults {
    fn new(body: Body) -> Self {
        Self { body, unread: BytesMut::new(), searched: 0 }
    }

    /// The next result, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<BatchResult>> {
        while let Some(line) = self.next_line().await? {
            if !line.trim_ascii().is_empty() {
                return serde_json::from_slice(&line).map(Some).map_err(malformed);
            }
        }
        Ok(None)
    }

    async fn next_line(&mut self) -> Result<Option<BytesMut>> {
        loop {
            if let Some(found) = self.unread[self.searched..].iter().position(|byte| *byte == b'\n') {
                return Ok(Some(self.unread.split_to(std::mem::take(&mut self.searched) + found + 1)));
            }
            self.searched = self.unread.len();
            check_size(self.searched)?;
            let Some(chunk) = self.body.chunk().await? else {
                self.searched = 0;
                return Ok(Some(self.unread.split()).filter(|rest| !rest.is_empty()));
            };
            self.unread.extend_from_slice(&chunk);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn ids(text: &str, chunk_size: usize) -> Result<Vec<String>> {
        let chunks: Vec<_> = text.as_bytes().chunks(chunk_size).map(|it| Ok(it.to_vec().into())).collect();
        let mut results = BatchResults::new(Body::new(futures_util::stream::iter(chunks)));
        let mut ids = Vec::new();
        while let Some(result) = results.next().await? {
            ids.push(result.custom_id);
        }
        Ok(ids)
    }

    #[tokio::test]
    async fn results_are_the_same_wherever_the_chunks_end() {
        let line = |id| format!(r#"{{"custom_id":"{id}","result":{{"type":"a_new_kind"}}}}"#);
        let text = format!("{}\r\n\n{}\n{}", line("é"), line("猫"), line("🦀"));
        for chunk_size in 1..=text.len() {
            assert_eq!(ids(&text, chunk_size).await.unwrap(), ["é", "猫", "🦀"]);
        }
        assert_eq!(ids(&text[..text.len() - 1], 7).await.unwrap_err().kind(), ErrorKind::Malformed);
    }
}
