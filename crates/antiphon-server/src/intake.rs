//! From the bytes of a body to a backend's prompt: fill in files, validate, render, and admit.

use std::sync::Arc;
use std::time::Instant;

use antiphon_protocol::{
    ApiError, Body, CacheKeys, Context, Endpoint, EventWriter, Request, Rules, Thinking, TokenCount,
};
use axum::Json;
use axum::response::{IntoResponse, Response};

use crate::backend::{Backend, Prompt};
use crate::catalog::Choice;
use crate::dialect::Dialect;
use crate::exchange::Exchange;
use crate::files::{Foreign, inline};
use crate::fleet::Failure;
use crate::generation::generate;
use crate::{Model, inspector};

/// A request that its model can answer.
pub(crate) struct Accepted {
    pub prompt: Box<dyn Prompt>,
    pub keys: CacheKeys,
    pub writer: EventWriter,
    pub workspace: Arc<str>,
    pub streamed: bool,
    pub background: bool,
}

/// `model` is the backend's, and `choice` has the name that it goes by here.
pub(crate) async fn answer(
    exchange: &Arc<Exchange>,
    choice: &Choice<'_>,
    backend: Arc<dyn Backend>,
    model: Arc<Model>,
) -> Result<Response, Failure> {
    let Exchange { server, caller, log, .. } = &**exchange;
    let json = inline(server, caller, exchange.body.clone(), Foreign::Refuse).await?;
    if exchange.endpoint == Endpoint::CountTokens {
        let preparing =
            exchange.off_the_workers(move |exchange| Ok(prepare(exchange, &json, &*backend, &model)?.1));
        let input_tokens = preparing.await?.count().await?;
        log.note(|facts| facts.input = Some(input_tokens));
        return Ok(Json(TokenCount { input_tokens, ..TokenCount::default() }).into_response());
    }
    let id = choice.id.clone();
    let is_quick = backend.prepares_quickly() && json.len() == exchange.body.len() && is_plain(&json);
    let work = move |exchange: &Exchange| accept(exchange, &json, &*backend, &model, &id);
    let accepted = if is_quick { exchange.pass(work).await } else { exchange.off_the_workers(work).await }?;
    exchange.admit(choice, uncached_tokens(exchange, &accepted)).await?;
    Ok(generate(server.clone(), log.clone(), accepted).await?)
}

/// Whether a body surely holds no PDF, and no schema to compile, even spelt with escapes.
/// Those can take long however small they are.
fn is_plain(json: &[u8]) -> bool {
    ["base64", "input_examples", "json_schema", r#""strict""#, r"\u00"]
        .iter()
        .all(|word| memchr::memmem::find(json, word.as_bytes()).is_none())
}

fn accept(
    exchange: &Exchange,
    json: &[u8],
    backend: &dyn Backend,
    model: &Model,
    id: &str,
) -> Result<Accepted, ApiError> {
    let Exchange { caller, background, .. } = exchange;
    let (request, prompt) = prepare(exchange, json, backend, model)?;
    let keys = CacheKeys::new(caller.workspace(), id, &request, model.rules());
    inspector::parsed(exchange, &keys, id, &request, model.rules());
    model.check_fit(&*prompt)?;
    Ok(Accepted {
        prompt,
        keys,
        writer: EventWriter::new(id).display(request.thinking.as_ref().and_then(Thinking::display)),
        workspace: caller.workspace().clone(),
        streamed: request.is_streamed(),
        background: *background,
    })
}

fn prepare(
    exchange: &Exchange,
    json: &[u8],
    backend: &dyn Backend,
    model: &Model,
) -> Result<(Request, Box<dyn Prompt>), ApiError> {
    let Exchange { server, caller, log, endpoint, headers, .. } = exchange;
    let Dialect { version, betas } = Dialect::of(headers)?;
    let mut valid =
        Body::parse(json)?.validate(&Context { endpoint: *endpoint, version, betas }, model.rules())?;
    log.note(|facts| facts.ignored = (!valid.ignored.is_empty()).then(|| valid.ignored.join(", ")));
    // A stand-in for Claude takes documents as Claude does.
    if matches!(model.rules(), Rules::Local) {
        server.documents.flatten(&mut valid.request, caller.workspace())?;
    }
    let prompt = backend.prepare(&valid.request, model)?;
    log.note(|facts| facts.input = Some(prompt.tokens()));
    Ok((valid.request, prompt))
}

/// Cache reads are free of the rate limit.
fn uncached_tokens(exchange: &Exchange, Accepted { prompt, keys, .. }: &Accepted) -> u64 {
    let plan = exchange.server.ledger().plan(keys, Instant::now(), |at| prompt.tokens_through(at));
    prompt.tokens().saturating_sub(plan.read_tokens())
}
