//! A request's body, in a form that can be sent any number of times. A file is never held whole.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};

use crate::{Error, ErrorKind, Result};

pub(crate) const JSON: HeaderValue = HeaderValue::from_static("application/json");
const CHUNK_BYTES: u64 = 256 << 10;

pub(crate) enum Payload {
    None,
    Json(Bytes),
    Pieces { media_type: HeaderValue, pieces: Vec<Piece> },
}

#[derive(Clone)]
pub(crate) enum Piece {
    Bytes(Bytes),
    File { file: Arc<Mutex<File>>, length: u64 },
}

impl Payload {
    pub fn json(body: &impl serde::Serialize) -> Result<Self> {
        Ok(Self::Json(json(body)?.into()))
    }

    /// Gives `request` this body, and the headers that describe it.
    pub fn load(&self, request: &mut reqwest::Request) {
        match self {
            Self::None => {}
            Self::Json(bytes) => {
                request.headers_mut().entry(CONTENT_TYPE).or_insert(JSON);
                *request.body_mut() = Some(bytes.clone().into());
            }
            Self::Pieces { media_type, pieces } => {
                let length: u64 = pieces.iter().map(Piece::length).sum();
                request.headers_mut().insert(CONTENT_TYPE, media_type.clone());
                request.headers_mut().insert(CONTENT_LENGTH, length.into());
                let frames = chunks(pieces.clone()).map_ok(Frame::data);
                *request.body_mut() = Some(reqwest::Body::wrap(StreamBody::new(frames)));
            }
        }
    }
}

impl Piece {
    /// All of `file`, wherever its cursor is.
    pub fn file(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(Self::File { file: Arc::new(Mutex::new(file)), length: metadata.len() })
    }

    fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File { length, .. } => *length,
        }
    }

    /// Each read states its place, since one from an abandoned attempt may still be under way.
    pub fn chunk_at(&self, offset: u64) -> io::Result<Bytes> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.slice(offset as usize..)),
            Self::File { file, length } => {
                let mut chunk = vec![0; CHUNK_BYTES.min(length - offset) as usize];
                let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
                file.seek(SeekFrom::Start(offset))?;
                file.read_exact(&mut chunk)?;
                Ok(chunk.into())
            }
        }
    }
}

fn chunks(pieces: Vec<Piece>) -> impl Stream<Item = io::Result<Bytes>> + Send + Sync {
    let of_piece = |piece: Piece| {
        io::Result::Ok(stream::try_unfold(0, move |offset| {
            let piece = piece.clone();
            async move {
                if offset == piece.length() {
                    return io::Result::Ok(None);
                }
                let chunk = tokio::task::spawn_blocking(move || piece.chunk_at(offset)).await??;
                let next = offset + chunk.len() as u64;
                Ok(Some((chunk, next)))
            }
        }))
    };
    stream::iter(pieces.into_iter().map(of_piece)).try_flatten()
}

pub(crate) fn json(body: &impl serde::Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(body).map_err(unwritable)
}

pub(crate) fn unwritable(cause: serde_json::Error) -> Error {
    Error::new(ErrorKind::Setup, "the request cannot be written as JSON").because(cause)
}
