//! Prometheus metrics. Every label is a constant, a status, or a model that the operator has named, so
//! callers can neither read each other's text here nor make the series multiply.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use antiphon_protocol::ApiError;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::encoding::{EncodeLabelSet, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::caller::Caller;
use crate::log::Record;
use crate::{Refusal, Server, body};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A path is labelled with the first of these that it starts with.
const ROUTES: [&str; 5] =
    ["/v1/messages/count_tokens", "/v1/messages/batches", "/v1/messages", "/v1/models", "/v1/files"];
const OTHER: &str = "other";

type Histograms = Family<OfModel, Histogram, fn() -> Histogram>;

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<OfRequest, Counter>,
    tokens: Family<OfTokens, Counter>,
    reused: Family<OfModel, Counter>,
    dollars: Family<OfModel, Counter<f64, AtomicU64>>,
    first_token: Histograms,
    duration: Histograms,
    pub in_flight: Gauge,
    pub queued: Gauge,
    pub connections: Gauge,
    body_bytes: Gauge,
    redis_down: Gauge,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct OfModel {
    model: String,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct OfTokens {
    model: String,
    kind: &'static str,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct OfRequest {
    route: &'static str,
    model: String,
    status: Option<u16>,
    outcome: &'static str,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: Metric + Clone + Default>(to: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            to.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("antiphon");
        let to = &mut registry;
        // From 5 ms to 11 minutes.
        let [first_token, duration] = [(); 2].map(|()| {
            Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 2.0, 18)))
        });
        to.register("time_to_first_token_seconds", "From arrival to the first token", first_token.clone());
        to.register("reply_duration_seconds", "From arrival to the end of the reply", duration.clone());
        Self {
            requests: add(to, "requests", "Requests that have ended"),
            tokens: add(to, "tokens", "Tokens, as usage reports them"),
            reused: add(to, "reused_tokens", "Prompt tokens that were not computed again"),
            dollars: add(to, "cost_dollars", "The cost of models that have a price"),
            in_flight: add(to, "requests_in_flight", "Requests that have not ended"),
            queued: add(to, "queue_depth", "Admitted requests that no model has started on"),
            connections: add(to, "connections", "Open connections"),
            body_bytes: add(to, "request_body_bytes", "Request bodies held in memory"),
            redis_down: add(to, "redis_down", "1 while the shared store cannot be used"),
            first_token,
            duration,
            registry,
        }
    }
}

impl Metrics {
    /// On a relay the model's name is the caller's text, so it is a label only if `is_known`.
    pub fn count(&self, record: &Record, is_known: impl FnOnce(&str) -> bool) {
        let facts = record.facts;
        let model = facts.model.as_deref().map_or("", |model| if is_known(model) { model } else { OTHER });
        let outcome = match (&facts.error, record.outcome()) {
            (Some(_), _) => "error",
            (None, "disconnected") => "disconnected",
            (None, _) => "ok",
        };
        let route = ROUTES.into_iter().find(|route| record.path.starts_with(route)).unwrap_or(OTHER);
        let status = facts.status.map(|status| status.as_u16());
        self.requests.get_or_create(&OfRequest { route, model: model.into(), status, outcome }).inc();

        let Some(usage) = &facts.usage else { return };
        let mut of_tokens = OfTokens { model: model.into(), kind: "" };
        for (kind, tokens) in [
            ("input", usage.input_tokens),
            ("cache_write", usage.cache_written()),
            ("cache_read", usage.cache_read()),
            ("output", usage.output_tokens),
        ] {
            of_tokens.kind = kind;
            self.tokens.get_or_create(&of_tokens).inc_by(tokens);
        }
        let of_model = OfModel { model: of_tokens.model };
        self.reused.get_or_create(&of_model).inc_by(facts.reused.unwrap_or(usage.cache_read()));
        self.duration.get_or_create(&of_model).observe((record.ended - record.began).as_secs_f64());
        if let Some(first_token) = facts.first_token {
            self.first_token.get_or_create(&of_model).observe((first_token - record.began).as_secs_f64());
        }
        if let Some(dollars) = record.cost {
            self.dollars.get_or_create(&of_model).inc_by(dollars);
        }
    }
}

/// `GET /metrics`.
pub(crate) async fn show(
    State(server): State<Arc<Server>>,
    caller: Caller,
) -> Result<impl IntoResponse, Refusal> {
    caller.require_admin()?;
    let metrics = &server.metrics;
    metrics.body_bytes.set(body::bytes_held() as i64);
    metrics.redis_down.set(server.limiter.shared.as_ref().is_some_and(|shared| !shared.is_up()).into());
    let mut page = String::new();
    text::encode(&mut page, &metrics.registry).map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(([(CONTENT_TYPE, OPENMETRICS)], page))
}
