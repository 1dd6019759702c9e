//! Reads request bodies within bounds of size, time and the memory of the process.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use antiphon_protocol::ApiError;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use crate::Refusal;

/// The API's limit for a message.
pub(crate) const MAX_MB: usize = 128;
/// How long an upload may stand still.
const STALL: Duration = Duration::from_secs(60);
/// A body up to this size is read even when memory is short, so that a few uploads cannot stop all work.
const SMALL: usize = 64 << 10;

/// Memory belongs to the process, so all of its servers share this.
static MEMORY: Memory = Memory::new(1024);

/// Reads a body that has passed the decompression layer.
pub(crate) async fn read(headers: &HeaderMap, body: Body) -> Result<Bytes, Refusal> {
    read_up_to(MAX_MB, headers, body).await
}

/// The same with another limit. The body counts against the memory for bodies until it is dropped.
pub(crate) async fn read_up_to(max_mb: usize, headers: &HeaderMap, body: Body) -> Result<Bytes, Refusal> {
    MEMORY.collect(declared_length(headers), chunks(max_mb, headers, body)?).await
}

/// A body that the server puts together itself, of at least `size` bytes. It counts like any other.
pub(crate) async fn gather(
    size: usize,
    pieces: impl Stream<Item = Result<Bytes, Refusal>>,
) -> Result<Bytes, Refusal> {
    MEMORY.collect(size, pieces).await
}

/// A body piece by piece, for what goes to disk. A length that is declared to be over the limit is refused
/// before any of it is read, and the limit holds again for what comes out of the decompression layer.
pub(crate) fn chunks(
    max_mb: usize,
    headers: &HeaderMap,
    body: Body,
) -> Result<impl Stream<Item = Result<Bytes, Refusal>> + Send + use<>, Refusal> {
    // The layer removes this header when it knows the coding.
    if let Some(coding) = headers.get(header::CONTENT_ENCODING).filter(|coding| *coding != "identity") {
        let message = format!("{coding:?} is not supported. Use gzip, deflate, br or zstd.");
        let error = ApiError::invalid_at("content-encoding", message);
        return Err(error.with_code("request_body_encoding_unsupported").into());
    }
    if declared_length(headers) > max_mb << 20 {
        return Err(too_large(max_mb));
    }
    Ok(stream::try_unfold((body.into_data_stream(), max_mb << 20), move |(mut chunks, room)| async move {
        // A small body can inflate for a long time without once waiting for the socket.
        tokio::task::consume_budget().await;
        let Some(chunk) = timeout(STALL, chunks.next()).await.map_err(|_| stalled())? else {
            return Ok(None);
        };
        let chunk = chunk.map_err(|error| {
            ApiError::invalid(format!("The request body could not be read or decompressed: {error}"))
                .with_code("request_body_encoding_invalid")
        })?;
        let room = room.checked_sub(chunk.len()).ok_or_else(|| too_large(max_mb))?;
        Ok::<_, Refusal>(Some((chunk, (chunks, room))))
    }))
}

/// The bytes of bodies that this process holds now.
pub(crate) fn bytes_held() -> usize {
    MEMORY.used.load(Ordering::Relaxed)
}

fn declared_length(headers: &HeaderMap) -> usize {
    headers.get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0)
}

struct Memory {
    max_mib: usize,
    used: AtomicUsize,
}

/// Bytes that count as used for as long as they live.
struct Held {
    bytes: Vec<u8>,
    memory: &'static Memory,
}

impl Memory {
    const fn new(max_mib: usize) -> Self {
        Self { max_mib, used: AtomicUsize::new(0) }
    }

    /// Only what has arrived counts, so an upload that is announced and never sent keeps nobody out.
    async fn collect(
        &'static self,
        declared: usize,
        chunks: impl Stream<Item = Result<Bytes, Refusal>>,
    ) -> Result<Bytes, Refusal> {
        self.require_room(declared, declared)?;
        let (mut chunks, mut held) =
            (pin!(chunks), Held { bytes: Vec::with_capacity(declared), memory: self });
        while let Some(chunk) = chunks.try_next().await? {
            self.require_room(held.bytes.len() + chunk.len(), chunk.len())?;
            self.used.fetch_add(chunk.len(), Ordering::Relaxed);
            held.bytes.extend_from_slice(&chunk);
        }
        Ok(Bytes::from_owner(held))
    }

    fn require_room(&self, body: usize, more: usize) -> Result<(), ApiError> {
        if body <= SMALL || self.used.load(Ordering::Relaxed) + more <= self.max_mib << 20 {
            return Ok(());
        }
        let message = format!("The server is at its limit of {} MiB of request bodies at once", self.max_mib);
        Err(ApiError::overloaded(message).with_code("request_memory_exhausted"))
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes.len(), Ordering::Relaxed);
    }
}

fn too_large(max_mb: usize) -> Refusal {
    let message = format!("Request exceeds the maximum allowed size of {max_mb} MB");
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

fn stalled() -> Refusal {
    let message = format!("The request body stopped arriving for {} seconds", STALL.as_secs());
    Refusal::new(StatusCode::REQUEST_TIMEOUT, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn large_bodies_are_refused_while_others_fill_the_memory() {
        static MEMORY: Memory = Memory::new(1);
        let of_kib = |kib| stream::repeat(Ok(Bytes::from(vec![0; 1024]))).take(kib);
        let held = MEMORY.collect(0, of_kib(900)).await.unwrap();
        let declared = MEMORY.collect(200 << 10, stream::pending()).await.unwrap_err();
        let undeclared = MEMORY.collect(0, of_kib(200)).await.unwrap_err();
        for refusal in [declared, undeclared] {
            assert_eq!(refusal.status.as_u16(), 529);
            assert_eq!(
                refusal.error.message,
                "The server is at its limit of 1 MiB of request bodies at once"
            );
        }
        let rest = MEMORY.collect(0, of_kib(124)).await.unwrap();
        MEMORY.collect(0, of_kib(64)).await.unwrap();
        drop((held, rest));
        assert_eq!(MEMORY.collect(0, of_kib(1024)).await.unwrap().len(), 1 << 20);
        assert_eq!(MEMORY.used.load(Ordering::Relaxed), 0);
    }
}
