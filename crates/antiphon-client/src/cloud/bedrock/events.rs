//! Turns AWS's binary event stream into the server-sent events that it wraps.

use antiphon_protocol::ErrorKind;
use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::BytesMut;
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json};

use super::fault;
use crate::response::malformed;
use crate::{Body, Result};

pub(super) fn to_sse(body: Body) -> Body {
    let frames =
        Frames { body, decoder: MessageFrameDecoder::new_with_size_limits(), unread: BytesMut::new() };
    Body::new(stream::try_unfold(frames, |mut frames| async {
        Ok(frames.next_event().await?.map(|event| (event.into(), frames)))
    }))
}

struct Frames {
    body: Body,
    decoder: MessageFrameDecoder,
    unread: BytesMut,
}

impl Frames {
    /// A stream that ends inside a frame lacks its `message_stop`, which is how a reader can tell.
    async fn next_event(&mut self) -> Result<Option<String>> {
        loop {
            let DecodedFrame::Complete(frame) =
                self.decoder.decode_frame(&mut self.unread).map_err(malformed)?
            else {
                let Some(chunk) = self.body.chunk().await? else { return Ok(None) };
                self.unread.extend_from_slice(&chunk);
                continue;
            };
            let header = |name| {
                let header = frame.headers().iter().find(|header| header.name().as_str() == name)?;
                Some(header.value().as_string().ok()?.as_str())
            };
            let event = match (header(":message-type"), header(":event-type")) {
                (Some("event"), Some("chunk")) => unwrap_chunk(frame.payload())?,
                (Some("event"), _) => None,
                _ => {
                    let name = header(":exception-type").or(header(":error-code")).unwrap_or("unknown fault");
                    let body: Value = serde_json::from_slice(frame.payload()).unwrap_or_default();
                    let message = fault::message(&body).or(header(":error-message")).unwrap_or(name);
                    let error = fault::restate(name, message, ErrorKind::Api);
                    Some(sse("error", &json!({"type": "error", "error": error}).to_string()))
                }
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }
}

/// A chunk has no name but its event's `type`. One without a `type` is not of this API.
fn unwrap_chunk(payload: &[u8]) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Chunk {
        bytes: String,
    }
    #[derive(Deserialize)]
    struct Tagged {
        r#type: Option<String>,
    }

    let Chunk { bytes } = serde_json::from_slice(payload).map_err(malformed)?;
    let json = String::from_utf8(BASE64_STANDARD.decode(bytes).map_err(malformed)?).map_err(malformed)?;
    let Tagged { r#type } = serde_json::from_str(&json).map_err(malformed)?;
    Ok(r#type.map(|name| sse(&name, &json)))
}

/// In JSON a line break can only be spacing, and here it would end the field.
fn sse(name: &str, json: &str) -> String {
    let [name, json] = [name, json].map(|text| text.replace(['\r', '\n'], " "));
    format!("event: {name}\ndata: {json}\n\n")
}
