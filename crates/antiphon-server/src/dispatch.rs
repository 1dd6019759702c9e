//! The one way to answer a Messages or `count_tokens` body, whether it came over HTTP or in a batch: find
//! the model, pick a replica, and go on to others for as long as the caller has been sent nothing.

use std::sync::Arc;

use antiphon_protocol::{ApiError, Endpoint};
use axum::response::Response;

use crate::backend::UPSTREAM_DOWN;
use crate::catalog::Choice;
use crate::exchange::Exchange;
use crate::fleet::{Failure, Prefix, Target, Tries, Via, prefixes};
use crate::log::{Facts, clip};
use crate::outline::Outline;
use crate::{Refusal, intake, relay};

/// An error of an upstream that speaks this API is relayed as it came, so `Ok` need not be a 200.
pub(crate) async fn dispatch(exchange: Exchange) -> Result<Response, Refusal> {
    let exchange = &Arc::new(exchange);
    let Exchange { server, caller, log, .. } = &**exchange;
    let outline = exchange.pass(|exchange| Outline::read(&exchange.body)).await?;
    let mut choices = server.catalog.find(&outline.model)?;
    log.note(|facts| {
        (facts.background, facts.model) = (exchange.background, Some(choices[0].id.clone()));
        facts.user.clone_from(&outline.user);
    });
    caller.require_model(&choices[0].id, &choices[0].aliases)?;
    choices.retain(|choice| caller.may_use(&choice.id, &choice.aliases));

    let prompt = prompt(exchange, &outline, &choices).await?;
    let mut tries = Tries::new(&server.catalog.balancer, choices.iter().map(|it| &it.targets[..]).collect());
    while let Some(this) = tries.next(&prompt) {
        let (choice, health) = (&choices[this.rank], &this.target.source.health);
        log.note(|facts| start_afresh(facts, choice, &health.name));
        let outcome = tokio::select! {
            biased;
            outcome = answer(exchange, &outline, choice, this.target) => outcome,
            () = health.lost(), if tries.are_left() => {
                Err(ApiError::internal("The upstream stopped answering").with_code(UPSTREAM_DOWN).into())
            }
        };
        match outcome {
            Ok(response) => return Ok(this.succeed(response)),
            Err(failure) => {
                let error = clip(&failure.refusal.error.message).to_owned();
                tries.fail(this, failure);
                if tries.are_left() {
                    tracing::info!(error, id = %log.request_id(), "{} gave way", health.name.escape_debug());
                }
            }
        }
    }

    let unreached = || ApiError::overloaded(format!("No upstream serves {} yet", clip(&choices[0].id)));
    let (rank, target, Failure { refusal, relayed, .. }) = tries.into_failure().ok_or_else(unreached)?;
    log.note(|facts| {
        start_afresh(facts, &choices[rank], &target.source.health.name);
        facts.upstream_id = relayed.as_ref().and_then(|response| relay::request_id(response.headers()));
        facts.error = Some(refusal.error.clone());
    });
    relayed.map(|response| *response).ok_or(*refusal)
}

/// The prefixes of the prompt, if they can make a difference.
async fn prompt(
    exchange: &Arc<Exchange>,
    outline: &Outline,
    choices: &[Choice<'_>],
) -> Result<Vec<Prefix>, ApiError> {
    if exchange.endpoint == Endpoint::CountTokens || choices.iter().all(|choice| choice.targets.len() < 2) {
        return Ok(Vec::new());
    }
    let (model, json) = (choices[0].id.clone(), outline.json.clone());
    exchange.pass(move |exchange| Ok(prefixes((exchange.caller.workspace(), model), &json))).await
}

async fn answer(
    exchange: &Arc<Exchange>,
    outline: &Outline,
    choice: &Choice<'_>,
    target: &Target<'_>,
) -> Result<Response, Failure> {
    match &target.via {
        Via::Backend(backend, model) => {
            intake::answer(exchange, choice, backend.clone(), model.clone()).await
        }
        Via::Relay(relay, id) => relay.answer(exchange, outline, choice, id).await,
    }
}

/// A caller pays for the reply that it gets, and for no try before it.
fn start_afresh(facts: &mut Facts, choice: &Choice, source: &str) {
    facts.model = Some(choice.id.clone());
    (facts.upstream, facts.upstream_id) = ((source != choice.id).then(|| source.to_owned()), None);
    (facts.usage, facts.presumed, facts.reused, facts.first_token) = (None, None, None, None);
    (facts.generating, facts.stop, facts.error) = (false, None, None);
}
