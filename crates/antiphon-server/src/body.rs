//! Reads request bodies within bounds of size and time.

use std::time::Duration;

use antiphon_protocol::ApiError;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::Refusal;

/// The API's limit. It applies as the body is sent, and again once it is decompressed.
const MAX_MB: usize = 128;
const MAX_BYTES: usize = MAX_MB << 20;
/// How long an upload may stand still.
const STALL: Duration = Duration::from_secs(60);

/// Refuses a body by its declared length, before any of it is read.
pub(crate) fn check_declared_length(headers: &HeaderMap) -> Result<(), Refusal> {
    let declared = headers.get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<u64>().ok());
    if declared.is_some_and(|length| length > MAX_BYTES as u64) { Err(too_large()) } else { Ok(()) }
}

/// Reads a body that has passed the decompression layer.
pub(crate) async fn read(headers: &HeaderMap, body: Body) -> Result<Bytes, Refusal> {
    // The layer removes this header when it knows the coding.
    if let Some(coding) = headers.get(header::CONTENT_ENCODING).filter(|coding| *coding != "identity") {
        let message = format!("{coding:?} is not supported. Use gzip, deflate, br or zstd.");
        let error = ApiError::invalid_at("content-encoding", message);
        return Err(error.with_code("request_body_encoding_unsupported").into());
    }
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = timeout(STALL, chunks.next()).await.map_err(|_| stalled())? {
        let chunk = chunk.map_err(|error| {
            ApiError::invalid(format!("The request body could not be read or decompressed: {error}"))
                .with_code("request_body_encoding_invalid")
        })?;
        if bytes.len() + chunk.len() > MAX_BYTES {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
        // A small body can inflate for a long time without once waiting for the socket.
        tokio::task::consume_budget().await;
    }
    Ok(bytes.into())
}

fn too_large() -> Refusal {
    let message = format!("Request exceeds the maximum allowed size of {MAX_MB} MB");
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

fn stalled() -> Refusal {
    let message = format!("The request body stopped arriving for {} seconds", STALL.as_secs());
    Refusal::new(StatusCode::REQUEST_TIMEOUT, message)
}
