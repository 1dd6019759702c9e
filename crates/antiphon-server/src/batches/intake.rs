//! Takes a batch in: from the socket to a nameless file, and from there to the database a piece at a time.
//! So a slow sender holds no thread, and memory holds little more than the largest item.

use std::collections::HashSet;
use std::fmt;
use std::io::{BufRead, BufReader, Seek};
use std::pin::pin;
use std::sync::Arc;

use antiphon_protocol::{ApiError, Batch, ErrorKind, is_custom_id};
use axum::body::Body;
use axum::http::HeaderMap;
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use super::claim::{self, Claim};
use super::item::Params;
use super::order::Order;
use super::table::{self, Item, Models, PIECE_BYTES, PIECE_ROWS, Stored};
use super::{ID_PREFIX, supervisor};
use crate::caller::Caller;
use crate::log::clip;
use crate::storage::{Time, blocking, failed};
use crate::{Refusal, Server, body};

const MAX_OPEN: i64 = 1000;
const MAX_MODELS: usize = 100;

/// The headers that a batch was sent with and that bear on its items. A key is not among them.
#[derive(Clone)]
pub(super) struct Terms {
    pub version: String,
    pub betas: String,
}

/// Resolves once the whole batch is safely stored. If it fails or is dropped, no part of the batch runs.
pub(crate) async fn create(
    server: &Arc<Server>,
    caller: &Caller,
    headers: &HeaderMap,
    body: Body,
) -> Result<Stored, Refusal> {
    let workspace = caller.workspace().clone();
    if server.database.call(move |it| table::count_open(it, &workspace)).await.map_err(failed)? >= MAX_OPEN {
        let message = format!("A workspace may have {MAX_OPEN} batches that have not ended");
        return Err(ApiError::new(ErrorKind::RateLimit, message).into());
    }
    let spool = spool(server, headers, body).await?;
    let joined = |name| {
        headers
            .get_all(name)
            .iter()
            .map(|it| String::from_utf8_lossy(it.as_bytes()))
            .collect::<Vec<_>>()
            .join(",")
    };
    let stored = store(
        server,
        caller,
        Terms { version: joined("anthropic-version"), betas: joined("anthropic-beta") },
        spool,
    )
    .await;
    // The supervisor runs the batch, or clears away what there is of it.
    server.batches.news.notify_one();
    Ok(stored?)
}

async fn spool(server: &Server, headers: &HeaderMap, body: Body) -> Result<std::fs::File, Refusal> {
    let mut chunks = pin!(body::chunks(Batch::MAX_BYTES >> 20, headers, body)?);
    let file = claim::folder(server).and_then(tempfile::tempfile_in).map_err(failed)?;
    let mut file = tokio::io::BufWriter::with_capacity(PIECE_BYTES, tokio::fs::File::from_std(file));
    while let Some(chunk) = chunks.try_next().await? {
        file.write_all(&chunk).await.map_err(failed)?;
    }
    file.flush().await.map_err(failed)?;
    Ok(file.into_inner().into_std().await)
}

async fn store(
    server: &Arc<Server>,
    caller: &Caller,
    terms: Terms,
    spool: std::fs::File,
) -> Result<Stored, ApiError> {
    let _turn = server.batches.intakes.acquire().await;
    let (database, now, owner) = (&server.database, Time::now(), caller.clone());
    let id = now.id(ID_PREFIX);
    // Without it, another server would take this for what a crash left behind.
    let mut claim = Claim::take(server, &id).map_err(failed)?;
    let begun = database.call(move |it| table::begin(it, &id, [owner.workspace(), owner.id()], &terms, now));
    let number = begun.await.inspect_err(|_| claim.take().into_iter().for_each(Claim::finish))?;

    let (pieces, mut arriving) = mpsc::channel(1);
    let reader = Reader::new(server.clone(), pieces);
    let adding = async move {
        while let Some(items) = arriving.recv().await {
            database.call(move |connection| table::add(connection, number, &items)).await?;
        }
        Ok::<_, ApiError>(())
    };
    let ((), models) = tokio::try_join!(adding, blocking(move || reader.read(spool)))?;

    let quota = server.storage.quota;
    let opened = database.call(move |connection| table::open(connection, number, &models, quota)).await?;
    opened.ok_or_else(|| server.storage.quota_exceeded())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `custom_id` and `params`")]
struct Entry {
    custom_id: String,
    params: Box<RawValue>,
}

/// Walks `{"requests": [...]}`, and hands on the items as it meets them.
struct Reader {
    server: Arc<Server>,
    pieces: mpsc::Sender<Vec<Item>>,
    piece: Vec<Item>,
    piece_bytes: usize,
    ids: HashSet<Box<str>>,
    names: HashSet<String>,
    models: Models,
    order: Order,
    /// Why the walk was broken off, which serde's errors cannot carry.
    refusal: Option<ApiError>,
}

impl Reader {
    fn new(server: Arc<Server>, pieces: mpsc::Sender<Vec<Item>>) -> Self {
        let (piece, ids, names, models, order) = Default::default();
        Self { server, pieces, piece, piece_bytes: 0, ids, names, models, order, refusal: None }
    }

    fn read(mut self, mut spool: std::fs::File) -> Result<Models, ApiError> {
        spool.rewind().map_err(failed)?;
        let mut spool = BufReader::with_capacity(64 << 10, spool);
        if spool.fill_buf().map_err(failed)?.starts_with("\u{feff}".as_bytes()) {
            spool.consume(3);
        }
        let mut json = serde_json::Deserializer::from_reader(spool);
        if let Err(error) = json.deserialize_map(Envelope(&mut self)).and_then(|()| json.end()) {
            let malformed =
                || ApiError::invalid(format!("The request body is not valid: {}", clip(&error.to_string())));
            return Err(self.refusal.unwrap_or_else(malformed));
        }
        if self.ids.is_empty() {
            return Err(ApiError::invalid_at("requests", "A batch needs at least one request"));
        }
        self.hand_on()?;
        Ok(self.models)
    }

    /// An item's `params` are checked when it runs, so that one mistake does not fail the rest.
    fn accept(&mut self, Entry { custom_id, params }: Entry) -> Result<(), ApiError> {
        let index = self.ids.len();
        let refuse = |field: &str, why: &dyn fmt::Display| {
            ApiError::invalid_at(format_args!("requests.{index}{field}"), why)
        };
        if index == Batch::MAX_REQUESTS {
            return Err(refuse("", &format_args!("A batch holds at most {} requests", Batch::MAX_REQUESTS)));
        } else if !is_custom_id(&custom_id) {
            return Err(refuse(".custom_id", &"String should match pattern '^[a-zA-Z0-9_-]{1,64}$'"));
        } else if !self.ids.insert(custom_id.as_str().into()) {
            return Err(refuse(
                ".custom_id",
                &format_args!("`{custom_id}` is used twice; each must be unique"),
            ));
        } else if !params.get().starts_with('{') {
            return Err(refuse(".params", &"Input should be a valid dictionary"));
        } else if params.get().len() > body::MAX_MB << 20 {
            return Err(refuse(".params", &format_args!("A request may take {} MB", body::MAX_MB)));
        }
        let params = Box::<str>::from(params).into_boxed_bytes();
        let fields = Params::read(&params);
        if let Some(name) = fields.model().filter(|name| !self.names.contains(name)) {
            if self.names.len() == MAX_MODELS {
                return Err(refuse(
                    ".params.model",
                    &format_args!("A batch names at most {MAX_MODELS} models"),
                ));
            }
            let model =
                supervisor::answerer(&self.server, &name).map_err(|why| refuse(".params.model", &why))?;
            self.models.extend(model.map(|id| (name.clone(), id)));
            self.names.insert(name);
        }
        let rank = self.order.rank(fields.prompt());
        self.piece_bytes += params.len();
        self.piece.push(Item { rank, custom_id, params: params.into() });
        if self.piece.len() == PIECE_ROWS || self.piece_bytes >= PIECE_BYTES {
            self.hand_on()
        } else {
            Ok(())
        }
    }

    fn hand_on(&mut self) -> Result<(), ApiError> {
        self.piece_bytes = 0;
        let sent = self.pieces.blocking_send(std::mem::take(&mut self.piece));
        sent.map_err(|_| ApiError::internal("The batch was abandoned"))
    }

    fn break_off<E: de::Error>(&mut self, refusal: ApiError) -> E {
        self.refusal = Some(refusal);
        E::custom("refused")
    }
}

struct Envelope<'a>(&'a mut Reader);
struct Requests<'a>(&'a mut Reader);

impl<'de> Visitor<'de> for Envelope<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with `requests`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            if name != "requests" || !self.0.ids.is_empty() {
                return Err(self
                    .0
                    .break_off(ApiError::invalid_at(clip(&name), "Extra inputs are not permitted")));
            }
            fields.next_value_seed(Requests(self.0))?;
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Requests<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Requests<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("`requests` to be an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(entry) = entries.next_element().transpose() {
            let at = self.0.ids.len();
            let entry = entry
                .map_err(|why| ApiError::invalid_at(format_args!("requests.{at}"), clip(&why.to_string())));
            entry
                .and_then(|entry| self.0.accept(entry))
                .map_err(|refusal| self.0.break_off::<A::Error>(refusal))?;
        }
        Ok(())
    }
}
