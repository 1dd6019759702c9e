use std::collections::HashSet;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{ApiError, Position, Request};
use antiphon_server::backend::{Backend, Job, Pending, Prompt, Steps, ready};
use antiphon_server::{Abilities, Limits, Model, Reply, Script, Source};
use futures_util::{FutureExt, future};
use tokio::sync::watch;

use super::*;
use crate::http::{ask, logged, outline, skip};

/// A replica of the model `m` that plays a script.
fn replica(script: Script) -> Source {
    Source::from(script).model("m", "script")
}

fn saying(text: &str) -> Script {
    Script::new().then(Reply::new().says(text).times(1000))
}

fn refusing(error: ApiError) -> Script {
    Script::new().then(Reply::refused(error, None).times(1000))
}

/// What the answer to a request for `model` says.
async fn said(http: &Http, model: &str, fields: Value) -> String {
    http.post(&ask(model, fields)).await.ok().await["content"][0]["text"].as_str().unwrap().into()
}

#[tokio::test]
async fn conversations_spread_over_replicas_and_each_stays_on_its_own() {
    let replicas = ["a", "b", "c"].map(|name| replica(saying(name)));
    let http = serve(replicas.into_iter().fold(Catalog::default(), Catalog::source)).await;
    let mut homes = HashSet::new();
    for conversation in 0..12 {
        let (mut messages, mut visited) = (Vec::new(), HashSet::new());
        for turn in 0..3 {
            messages.push(json!({"role": "user", "content": format!("Question {conversation}.{turn}")}));
            visited.insert(said(&http, "m", json!({"messages": messages})).await);
            messages.push(json!({"role": "assistant", "content": "Answer"}));
        }
        assert_eq!(visited.len(), 1);
        homes.extend(visited);
    }
    assert_eq!(homes.len(), 3);
}

#[tokio::test]
async fn a_stream_counts_as_load_until_its_caller_leaves() {
    let (a, b) = (Upstream::new().await, Upstream::new().await);
    let http = serve(Catalog::from(a.relay(None)).source(b.relay(None))).await;
    let open = async |text: &str| {
        let request = ask(CLAUDE, json!({"stream": true, "system": text}));
        let answer = async {
            let (replica, call) =
                tokio::select! { call = a.call() => ('a', call), call = b.call() => ('b', call) };
            (replica, call.stream(&start()).await)
        };
        let (response, (replica, chunks)) = tokio::join!(http.post(&request), answer);
        (replica, response, chunks)
    };
    let (busy, _running, _chunks) = open("Alike").await;
    for _ in 0..4 {
        let (replica, response, chunks) = open("Alike").await;
        assert_ne!(replica, busy);
        drop(response);
        chunks.closed().await;
    }
}

#[tokio::test]
async fn whatever_fails_before_the_first_byte_goes_to_another_replica() {
    let half_made = Script::new().then(Reply::new().says("Half").fails(ApiError::internal("Crashed")));
    let failing = [
        replica(Script::new().overloaded()),
        replica(Script::new().rate_limited(Duration::from_secs(9))),
        replica(half_made),
        Source::from(dead_relay().await).model("m", "m"),
    ];
    for first in failing {
        let http = serve(Catalog::from(first).source(replica(saying("Standby")).standby())).await;
        let response = http.post(&ask("m", json!({}))).await;
        let id = response.id();
        assert_eq!(response.ok().await["content"], json!([{"type": "text", "text": "Standby"}]));
        assert!(logged(&format!("upstream=\"script\" id={id}")).contains("200 end_turn"));
    }
}

#[tokio::test]
async fn a_relayed_stream_moves_on_until_its_first_event_and_never_after() {
    let upstream = Upstream::new().await;
    let overloaded =
        event(json!({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}));
    let request = ask("m", json!({"stream": true}));
    for (opening, ending) in
        [(": hello\n\n".into(), "message_stop"), (overloaded, "message_stop"), (start(), "error")]
    {
        let first = Source::from(upstream.relay(None)).model("m", "m");
        let http = serve(Catalog::from(first).source(replica(saying("Standby")).standby())).await;
        let (response, ()) =
            upstream.taking(http.post(&request), async |call| drop(call.stream(&opening).await)).await;
        let events = outline(&response.events().await);
        assert!(events.starts_with("message_start") && events.ends_with(ending), "{events}");
        assert_eq!(events.matches("message_start").count(), 1);
    }
}

#[tokio::test]
async fn a_bad_request_is_tried_once_and_a_harmful_one_three_times() {
    for (status, kind, tries) in [(400, "invalid_request_error", 1), (500, "api_error", 3)] {
        let upstream = Upstream::new().await;
        let http =
            serve((0..5).fold(Catalog::default(), |catalog, _| catalog.source(upstream.relay(None)))).await;
        let refuse = async {
            for _ in 0..tries {
                upstream.call().await.json(status, &error(kind));
            }
        };
        let request = ask(CLAUDE, json!({}));
        assert_eq!(tokio::join!(http.post(&request), refuse).0.status, status);
        assert!(upstream.is_idle().await);
    }
}

#[tokio::test]
async fn a_replica_that_is_down_is_passed_over_until_it_has_rested() {
    let upstream = Upstream::new().await;
    let first = Source::from(upstream.relay(None)).model("m", "m");
    let http = serve(Catalog::from(first).source(replica(saying("Standby")).standby())).await;
    let request = ask("m", json!({}));
    upstream
        .taking(http.post(&request), async |call| call.respond(503, &[], "Restarting"))
        .await
        .0
        .ok()
        .await;
    assert_eq!(said(&http, "m", json!({})).await, "Standby");
    skip(16).await;
    assert_eq!(
        upstream.taking(http.post(&request), async |call| call.json(200, &message())).await.0.ok().await,
        message()
    );
}

#[tokio::test]
async fn a_conversation_falls_back_to_claude_without_our_thinking() {
    let upstream = Upstream::new().await;
    let script = Script::new().then(Reply::new().thinks("Hm").says("Well")).overloaded();
    let http =
        serve(Catalog::from(replica(script)).source(upstream.relay(None)).route("m", ["m", CLAUDE])).await;
    let first = http.post(&ask("m", json!({"thinking": {"type": "adaptive"}}))).await.ok().await;
    assert_eq!((&first["model"], &first["content"][0]["type"]), (&json!("m"), &json!("thinking")));

    let next = |model, content: &[Value]| {
        let user = json!({"role": "user", "content": "Hi"});
        ask(model, json!({"messages": [user, {"role": "assistant", "content": content}, user]}))
    };
    let content = first["content"].as_array().unwrap();
    let answer = async |call: Call| {
        assert_eq!(call.body, next(CLAUDE, &content[1..]).to_string());
        call.json(200, &message());
    };
    assert_eq!(upstream.taking(http.post(&next("m", content)), answer).await.0.ok().await["model"], CLAUDE);
}

#[tokio::test]
async fn when_all_fail_the_caller_hears_from_the_model_that_it_asked_for() {
    let small = Source::from(refusing(ApiError::prompt_too_long(9, 8))).model("small", "script");
    let dead = Source::from(dead_relay().await).model("m", "m");
    let busy = replica(Script::new().rate_limited(Duration::from_secs(9))).standby();
    let http = serve(Catalog::from(dead).source(busy).source(small).route("claude-*", ["m", "small"])).await;
    let response = http.post(&ask(CLAUDE, json!({}))).await;
    assert_eq!(response.header("retry-after"), Some("9"));
    response.refused(429, "rate_limit_error").await;
}

#[tokio::test]
async fn a_key_falls_back_only_to_models_that_it_may_use_and_pays_once() {
    let limits = Limits { requests: NonZeroU64::new(1), ..Limits::default() };
    for (allowed, route, statuses) in
        [("m", "m", [529, 429]), ("team", "team", [200, 429]), ("dear", "m", [403, 403])]
    {
        let dear = Source::from(saying("Dear")).model("dear", "script");
        let catalog = Catalog::from(replica(refusing(ApiError::overloaded("Busy")))).source(dear);
        let grant = Grant { models: vec![allowed.into()], limits, ..Grant::default() };
        let (http, _folder) = serve_for(grant, catalog.route(route, ["m", "dear"])).await;
        for status in statuses {
            assert_eq!(http.post(&ask(route, json!({}))).await.status, status, "{allowed}");
        }
        let listed = http.get("/v1/models").await.ok().await;
        assert_eq!((&listed["first_id"], &listed["last_id"]), (&json!(allowed), &json!(allowed)));
    }
}

#[tokio::test]
async fn a_name_goes_to_the_closest_route_then_to_a_backend_and_last_to_the_default() {
    let named = |name: &str| Source::from(saying(name)).model(name, "script");
    let catalog = Catalog::from(named("first")).source(named("second")).source(named("claude-own"));
    let catalog = catalog.route("claude-haiku-*", ["second"]).route("claude-haiku-9", ["gone", "claude-own"]);
    assert_eq!(catalog.dead_ends().collect::<Vec<_>>(), ["gone"]);
    let http = serve(catalog).await;
    let cases = [
        ("claude-haiku-5", "second"),
        ("claude-haiku-9", "claude-own"),
        ("claude-own", "claude-own"),
        (CLAUDE, "first"),
    ];
    for (name, model) in cases {
        assert_eq!(said(&http, name, json!({})).await, model);
    }
    http.post(&ask("script", json!({}))).await.refused(404, "not_found_error").await;
    // What a script records there would hold the prompts of the other models.
    http.get("/script").await.refused(404, "not_found_error").await;
}

/// An engine that serves the model which the test names, or is unreachable. It never answers a prompt.
#[derive(Clone)]
struct Engine {
    serves: watch::Receiver<Option<&'static str>>,
    asked: Arc<tokio::sync::Notify>,
}

impl Engine {
    async fn source(model: Option<&'static str>) -> (Source, Self, watch::Sender<Option<&'static str>>) {
        let (switch, serves) = watch::channel(model);
        let engine = Self { serves, asked: Arc::default() };
        let reached = engine.clone();
        let connect = move || future::ready(reached.reach().map(|()| reached.clone()));
        (Source::remote("engine", connect).await.unwrap(), engine, switch)
    }

    fn reach(&self) -> Result<(), ApiError> {
        self.serves.borrow().map(drop).ok_or_else(|| ApiError::internal("No route to host"))
    }
}

impl Backend for Engine {
    fn models(&self) -> Vec<Model> {
        self.serves.borrow().iter().map(|id| Model::open_weight(*id, 100, Abilities::default())).collect()
    }

    fn prepare(&self, _: &Request, _: &Model) -> Result<Box<dyn Prompt>, ApiError> {
        Ok(Box::new(self.clone()))
    }

    fn probe(&self) -> Pending<()> {
        ready(self.reach().map_err(Into::into))
    }
}

impl Prompt for Engine {
    fn tokens(&self) -> u64 {
        3
    }

    fn tokens_through(&self, _: Position) -> u64 {
        3
    }

    fn start(self: Box<Self>, _: Job) -> Pending<Steps> {
        self.asked.notify_one();
        future::pending().boxed()
    }
}

/// Lets some seconds of probes go by.
async fn wait(seconds: u64) {
    for _ in 0..seconds {
        tokio::task::yield_now().await;
        skip(1).await;
    }
}

#[tokio::test]
async fn an_engine_may_start_late_and_come_back_with_another_model() {
    let (upstream, (source, _, switch)) = (Upstream::new().await, Engine::source(None).await);
    let http = serve(Catalog::from(source).source(upstream.relay(None))).await;
    http.post(&ask("m", json!({}))).await.refused(529, "overloaded_error").await;
    assert!(upstream.is_idle().await, "the prompt was for a model of our own");
    upstream
        .taking(http.post(&ask(CLAUDE, json!({}))), async |call| call.json(200, &message()))
        .await
        .0
        .ok()
        .await;

    for model in ["m", "other"] {
        switch.send_replace(Some(model));
        wait(4).await;
        assert_eq!(http.count(ask(model, json!({}))).await.ok().await["input_tokens"], 3);
        switch.send_replace(None);
        wait(10).await;
    }
}

#[tokio::test]
async fn a_request_leaves_a_replica_that_has_stopped_answering_its_probes() {
    let (source, engine, switch) = Engine::source(Some("m")).await;
    let http = serve(Catalog::from(source).source(replica(saying("Standby")).standby())).await;
    let lose_power = async {
        engine.asked.notified().await;
        switch.send_replace(None);
        wait(15).await;
    };
    assert_eq!(tokio::join!(said(&http, "m", json!({})), lose_power).0, "Standby");
}
