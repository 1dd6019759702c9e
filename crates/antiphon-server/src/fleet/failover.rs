//! The order in which one request tries its targets, and which failure its caller sees if all fail.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use antiphon_protocol::ApiError;
use axum::body::{Body, HttpBody};
use axum::response::Response;
use futures_util::StreamExt;

use super::picker::{Picker, Placement};
use super::{Prefix, Target};
use crate::Refusal;

/// A request that crashes its replica must not be shown to all of them.
const TRIES_PER_MODEL: usize = 3;

/// Why a target did not answer. Nothing has been sent to the caller.
pub(crate) struct Failure {
    pub blame: Blame,
    pub refusal: Box<Refusal>,
    /// The upstream's own response, if it speaks this API.
    pub relayed: Option<Box<Response>>,
}

/// The more telling come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Blame {
    /// The caller is over a limit of this server, so no target may answer.
    Caller,
    /// No replica of this model would take the request.
    Request,
    /// Another replica might.
    Replica,
    /// And this one would have failed any request.
    Outage,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let blame = match (refusal.is_outage(), refusal.is_worth_another_try()) {
            (true, _) => Blame::Outage,
            (false, true) => Blame::Replica,
            (false, false) => Blame::Request,
        };
        Self { blame, refusal: refusal.into(), relayed: None }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Refusal::from(error).into()
    }
}

/// The picker that all requests share. Its replicas are the catalog's sources.
#[derive(Clone, Default)]
pub(crate) struct Balancer(Arc<Mutex<Picker>>);

impl Balancer {
    pub fn add_replica(&self) {
        self.picker().add_replica();
    }

    fn picker(&self) -> MutexGuard<'_, Picker> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Counts towards the load of a replica for as long as it lives.
struct Lease {
    balancer: Balancer,
    placement: Placement,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.balancer.picker().release(&self.placement);
    }
}

/// What is left to try for one request. A model's rank is 0 if it is the one that was asked for, and
/// counts up through its fallbacks.
pub(crate) struct Tries<'a> {
    balancer: &'a Balancer,
    untried: Vec<(usize, &'a Target<'a>)>,
    /// The rank of each try so far.
    tried: Vec<usize>,
    reported: Option<(usize, &'a Target<'a>, Failure)>,
}

/// A try that is under way.
pub(crate) struct Try<'a> {
    pub rank: usize,
    pub target: &'a Target<'a>,
    lease: Lease,
}

impl<'a> Tries<'a> {
    /// Takes the targets of each model, by rank.
    pub fn new(balancer: &'a Balancer, models: Vec<&'a [Target<'a>]>) -> Self {
        let ranked = models.into_iter().enumerate();
        let untried =
            ranked.flat_map(|(rank, targets)| targets.iter().map(move |target| (rank, target))).collect();
        Self { balancer, untried, tried: Vec::new(), reported: None }
    }

    pub fn are_left(&self) -> bool {
        !self.untried.is_empty()
    }

    /// Whatever is up comes before whatever is down. Then a model comes before its fallbacks, and a
    /// replica before a standby. The picker decides among the rest.
    pub fn next(&mut self, prompt: &[Prefix]) -> Option<Try<'a>> {
        let tier = |&(rank, Target { source, .. }): &(usize, &Target)| {
            (!source.health.is_up(), rank, source.standby)
        };
        let tiers: Vec<_> = self.untried.iter().map(tier).collect();
        let best @ (_, rank, _) = *tiers.iter().min()?;
        let in_best = self.untried.iter().zip(tiers).filter(|(_, tier)| *tier == best);
        let candidates: Vec<_> = in_best.map(|((_, target), _)| target.index).collect();
        let placement = self.balancer.picker().place(&candidates, prompt)?;
        let lease = Lease { balancer: self.balancer.clone(), placement };
        let is_picked =
            |&(other, target): &(usize, &Target)| (other, target.index) == (rank, lease.placement.replica);
        let (_, target) = self.untried.remove(self.untried.iter().position(is_picked)?);
        Some(Try { rank, target, lease })
    }

    pub fn fail(&mut self, Try { rank, target, lease }: Try<'a>, failure: Failure) {
        self.balancer.picker().retract(&lease.placement);
        if failure.blame == Blame::Outage {
            target.source.health.mark_down(&failure.refusal.error);
        }
        self.tried.push(rank);
        let is_spent = self.tried.iter().filter(|tried| **tried == rank).count() >= TRIES_PER_MODEL;
        match failure.blame {
            Blame::Caller => (self.untried, self.reported) = (Vec::new(), None),
            Blame::Request if rank == 0 => self.untried.clear(),
            Blame::Replica | Blame::Outage if !is_spent => {}
            // What a fallback cannot take, another model may.
            _ => self.untried.retain(|(other, _)| *other != rank),
        }
        if self
            .reported
            .as_ref()
            .is_none_or(|(other, _, earlier)| (rank, failure.blame) < (*other, earlier.blame))
        {
            self.reported = Some((rank, target, failure));
        }
    }

    /// The most telling failure of the model with the lowest rank.
    pub fn into_failure(self) -> Option<(usize, &'a Target<'a>, Failure)> {
        self.reported
    }
}

impl Try<'_> {
    /// A stream goes on counting as load until it ends.
    pub fn succeed(self, response: Response) -> Response {
        let Self { target, lease, .. } = self;
        target.source.health.mark_up();
        if response.body().size_hint().exact().is_some() {
            return response;
        }
        response.map(|body| Body::from_stream(body.into_data_stream().inspect(move |_| _ = &lease)))
    }
}
