use std::num::NonZeroU64;
use std::time::Duration;

use antiphon_protocol::signature::sign;
use antiphon_server::{Limits, Script, Source};
use tokio::time::timeout;

use super::*;
use crate::accounts::eventually;
use crate::http::{ask, logged, outline, whole_log};

fn streamed() -> Value {
    ask(CLAUDE, json!({"stream": true}))
}

fn delta(text: &str) -> String {
    event(json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}))
}

#[tokio::test]
async fn what_the_server_does_not_know_crosses_unchanged_both_ways() {
    let upstream = Upstream::new().await;
    let sent = [("anthropic-version", "2030-01-01"), ("anthropic-beta", "new-2030, newer"), ("x-new", "1")];
    let http = sent
        .into_iter()
        .fold(serve(upstream.relay(None)).await, |http, (name, value)| http.with(name, value));
    let request = r#"{ "new_field": [1.10, "\u00e9"],"model" :"next\u002dmodel", "messages": 7 }"#;
    let reply = r#"{"type": "message", "usage": "a new shape",  "new_field": 1e2}"#;
    for path in ["/v1/messages?beta=true", "/v1/messages/count_tokens"] {
        let answer = async |call: Call| {
            assert_eq!((&*call.uri, &*call.body), (path, request));
            assert_eq!(sent.map(|(name, _)| (name, call.header(name).unwrap())), sent);
            call.respond(200, &[JSON, ("anthropic-new", "2"), ("set-cookie", "a=b")], reply);
        };
        let (response, ()) = upstream.taking(http.send("POST", path, request), answer).await;
        assert_eq!([response.header("anthropic-new"), response.header("set-cookie")], [Some("2"), None]);
        assert_eq!(response.text().await, reply);
    }
}

#[tokio::test]
async fn a_stream_crosses_byte_for_byte_and_its_usage_is_recorded() {
    let upstream = Upstream::new().await;
    let http = serve(upstream.relay(None)).await;
    let end = json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 42}});
    let unknown = ": comment\nevent: new_event\ndata: {\"type\":   \"new_event\"}\n\n".to_owned();
    let stream = [start(), unknown, delta("é"), event(end), event(json!({"type": "message_stop"}))].concat();
    let (response, ()) =
        upstream.taking(http.post(&streamed()), async |call| drop(call.stream(&stream).await)).await;
    let id = response.id();
    assert_eq!(response.text().await, stream);
    let line = logged(&id);
    assert!(
        line.contains("200 end_turn") && line.contains("input=705 cached=700 reused=700 output=42"),
        "{line}"
    );
}

#[tokio::test]
async fn an_error_keeps_its_status_headers_body_and_id() {
    let upstream = Upstream::new().await;
    let http = serve(upstream.relay(Some("ours"))).await;
    let headers = [JSON, ("retry-after", "17"), ("x-should-retry", "true"), ("request-id", "req_up")];
    for (status, kind) in [(400, "invalid_request_error"), (429, "rate_limit_error"), (529, "new_error")] {
        let answer = async |call: Call| call.respond(status, &headers, error(kind).to_string());
        let (response, ()) = upstream.taking(http.post(&streamed()), answer).await;
        assert_eq!(headers.map(|(name, _)| (name, response.header(name).unwrap())), headers);
        let ours = response.header("antiphon-request-id").unwrap().to_owned();
        assert_eq!((response.status, response.try_json().await.unwrap()), (status, error(kind)));
        let line = logged(&ours);
        assert!(
            line.contains(&format!("{status} {kind}")) && line.contains(r#"upstream_id="req_up""#),
            "{line}"
        );
    }
}

#[tokio::test]
async fn a_stream_that_is_cut_ends_in_an_error_event_after_its_last_whole_one() {
    let upstream = Upstream::new().await;
    let http = serve(upstream.relay(None)).await;
    for breaks in [true, false] {
        let opening = [start(), delta("Hello"), delta("lost")[..50].into()].concat();
        let (response, chunks) =
            upstream.taking(http.post(&streamed()), async |call| call.stream(&opening).await).await;
        if breaks {
            chunks.send(Err(io::ErrorKind::BrokenPipe.into())).await.unwrap();
        }
        drop(chunks);
        assert_eq!(outline(&response.events().await), "message_start content_block_delta error");
    }
}

#[tokio::test]
async fn a_caller_who_hangs_up_stops_the_upstream_and_is_charged_for_what_it_had_made() {
    let upstream = Upstream::new().await;
    let http = serve(upstream.relay(None)).await;
    let opening = [start(), delta(&"word".repeat(100))].concat();
    let (response, chunks) =
        upstream.taking(http.post(&streamed()), async |call| call.stream(&opening).await).await;
    let id = response.id();
    drop(response);
    chunks.closed().await;
    let line = logged(&id);
    assert!(
        line.contains("200 disconnected") && line.contains("input=705 cached=700 reused=700 output=101"),
        "{line}"
    );
}

#[tokio::test]
async fn a_caller_who_leaves_before_the_answer_is_charged_an_estimate_of_the_prompt() {
    let upstream = Upstream::new().await;
    let limits = Limits { input_tokens: NonZeroU64::new(1000), ..Limits::default() };
    let (http, _folder) = serve_for(Grant { limits, ..Grant::default() }, upstream.relay(Some("ours"))).await;
    let source = json!({"type": "base64", "media_type": "image/png", "data": "A".repeat(106_000)});
    let content = json!([{"type": "image", "source": source}, {"type": "text", "text": "a b ".repeat(2000)}]);
    let user = "left-the-relay";
    let fields = json!({"messages": [{"role": "user", "content": content}], "metadata": {"user_id": user}});
    let request = ask(CLAUDE, fields);
    let call = tokio::select! {
        call = upstream.call() => Some(call),
        _ = http.post(&request) => None,
    };
    let tokens = (call.as_ref().unwrap().body.len() - 100_000) / 4;
    eventually(async || whole_log().contains(user)).await;
    let line = logged(user);
    assert!(line.contains(" disconnected ") && line.contains(&format!("input={tokens} cached=0")), "{line}");
    http.post(&streamed()).await.refused(429, "rate_limit_error").await;
}

#[tokio::test]
async fn a_caller_who_does_not_read_holds_the_upstream_back() {
    let upstream = Upstream::new().await;
    let http = serve(upstream.relay(None)).await;
    let (_unread, chunks) =
        upstream.taking(http.post(&streamed()), async |call| call.stream(&start()).await).await;
    let (chunk, mut taken) = (Bytes::from(delta(&"x".repeat(1 << 16))), 0);
    while let Ok(sent) = timeout(Duration::from_millis(200), chunks.send(Ok(chunk.clone()))).await {
        sent.unwrap();
        taken += chunk.len();
        assert!(taken < 64 << 20, "more than the sockets can hold");
    }
}

#[tokio::test]
async fn thinking_that_we_signed_is_cut_out_and_nothing_else_is() {
    let upstream = Upstream::new().await;
    let http = serve(upstream.relay(None)).await;
    let ours = json!({"type": "thinking", "thinking": "Hm", "signature": sign("Hm")});
    let claudes = r#"{"type":"thinking", "thinking":"antiphon","signature":"EqQB"}"#;
    let request = |block: &str, turn: &str| {
        format!(
            r#"{{"messages": [{{"role": "user", "content": "a"}}{turn}, {{"role": "assistant", "content": [{block}{claudes} ]}}], "model": "m" }}"#
        )
    };
    let sent = request(&format!("{ours}, "), &format!(r#", {{"role": "assistant", "content": [{ours}]}}"#));
    let answer = async |call: Call| {
        assert_eq!(call.body, request("", ""));
        call.json(200, &message());
    };
    upstream.taking(http.send("POST", "/v1/messages", sent), answer).await.0.ok().await;
}

#[tokio::test]
async fn a_callers_key_goes_on_only_if_neither_the_upstream_nor_this_server_has_one() {
    let upstream = Upstream::new().await;
    let sent = [
        ("x-api-key", "callers"),
        ("authorization", "Bearer callers"),
        ("x-copy", "callers"),
        ("anthropic-workspace-id", "w"),
    ];
    let cases = [
        (None, None, sent.map(|(_, value)| Some(value))),
        (Some("upstreams"), None, [Some("upstreams"), None, None, None]),
        (Some("upstreams"), Some("callers"), [Some("upstreams"), None, None, None]),
        (None, Some("callers"), [None; 4]),
    ];
    for (upstream_key, server_key, seen) in cases {
        let server = server_key.into_iter().fold(Server::new(upstream.relay(upstream_key)), Server::api_key);
        let http = sent
            .into_iter()
            .fold(Rig::with(|_| server).await.http, |http, (name, value)| http.with(name, value));
        for (method, path) in [("POST", "/v1/messages"), ("GET", "/v1/models"), ("GET", "/v1/models/m")] {
            let answer = async |call: Call| {
                assert_eq!(sent.map(|(name, _)| call.header(name)), seen);
                call.respond(200, &[("anthropic-organization-id", "org")], "{}");
            };
            let (response, ()) =
                upstream.taking(http.send(method, path, streamed().to_string()), answer).await;
            assert_eq!(response.header("anthropic-organization-id").is_some(), seen[3].is_some());
        }
    }
}

#[tokio::test]
async fn the_first_key_of_a_server_stays_here_from_the_moment_that_it_is_made() {
    let (upstream, folder) = (Upstream::new().await, TempDir::new().unwrap());
    let open = async || Keys::open(Database::open(folder.path()).unwrap(), None).await.unwrap();
    let server = Server::new(upstream.relay(None)).keys(open().await);
    let http = Rig::with(|_| server).await.http;
    let (_, secret) = open().await.create(Grant { name: "first".into(), ..Grant::default() }).await.unwrap();
    let answer = async |call: Call| {
        assert_eq!(call.header("x-api-key"), None);
        call.json(200, &message());
    };
    upstream.taking(http.with("x-api-key", &secret).post(&streamed()), answer).await;
}

#[tokio::test]
async fn a_redirect_is_not_shown_to_a_client_that_would_follow_it_with_its_key() {
    let upstream = Upstream::new().await;
    let http = serve(upstream.relay(Some("ours"))).await;
    let answer = async |call: Call| call.respond(307, &[("location", &upstream.url)], "");
    let (response, ()) = upstream.taking(http.post(&streamed()), answer).await;
    assert_eq!(response.header("location"), None);
    assert!(response.refused(500, "api_error").await.contains("redirect"));
}

#[tokio::test]
async fn a_key_is_held_to_its_models_and_sees_whichever_limit_is_tighter() {
    let upstream = Upstream::new().await;
    let limits = Limits { requests: NonZeroU64::new(2), ..Limits::default() };
    let grant = Grant { models: vec!["claude-sonnet-*".into()], limits, ..Grant::default() };
    let (http, _folder) = serve_for(grant, upstream.relay(Some("ours"))).await;
    http.post(&ask("claude-opus-5-6", json!({}))).await.refused(403, "permission_error").await;
    let twice = format!(r#"{{"model": "{CLAUDE}", "mod\u0065l": "claude-opus-5-6"}}"#);
    assert!(
        http.send("POST", "/v1/messages", twice).await.invalid().await.contains("duplicate field `model`")
    );

    let names = ["anthropic-ratelimit-requests-remaining", "anthropic-ratelimit-output-tokens-remaining"];
    for (theirs, seen) in [("0", ["0", "0"]), ("900", ["0", "900"])] {
        let answer =
            async |call: Call| call.respond(200, &names.map(|name| (name, theirs)), message().to_string());
        let (response, ()) = upstream.taking(http.post(&streamed()), answer).await;
        assert_eq!(names.map(|name| response.header(name).unwrap()), seen);
    }
    http.post(&streamed()).await.refused(429, "rate_limit_error").await;
    assert!(upstream.is_idle().await);
}

#[tokio::test]
async fn a_key_cannot_reach_another_model_as_an_advisor_or_a_fallback() {
    let upstream = Upstream::new().await;
    let grant = Grant { models: vec!["claude-sonnet-*".into()], ..Grant::default() };
    let (http, _folder) = serve_for(grant, upstream.relay(Some("ours"))).await;
    let naming = |model: &str| {
        let advisor = json!({"type": "advisor_20260301", "name": "advisor", "model": model});
        let tools = json!({"tools": [{"name": "clock", "input_schema": {"model": "any"}}, advisor]});
        let added =
            json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": advisor}});
        let turns = json!([{"role": "user", "content": "Hi"}, {"role": "system", "content": [added]}]);
        let fallbacks = json!({"fallbacks": [{"model": model}]});
        [tools, json!({"messages": turns}), fallbacks].map(|fields| ask(CLAUDE, fields))
    };
    for request in naming("claude-opus-5-6") {
        let why = http.post(&request).await.refused(403, "permission_error").await;
        assert!(why.contains("may not use claude-opus-5-6"), "{why}");
    }
    let twice = format!(r#"{{"model": "{CLAUDE}", "tools": [], "tools": [{{"model": "claude-opus-5-6"}}]}}"#);
    let why = http.send("POST", "/v1/messages", twice).await.invalid().await;
    assert!(why.contains("duplicate field `tools`"), "{why}");
    for request in naming("claude-sonnet-5") {
        let answer = async |call: Call| call.json(200, &message());
        upstream.taking(http.post(&request), answer).await.0.ok().await;
    }
}

#[tokio::test]
async fn models_are_relayed_as_they_are_or_listed_beside_the_others() {
    let upstream = Upstream::new().await;
    let model =
        json!({"type": "model", "id": "claude-new", "display_name": "New", "created_at": "", "new_field": 1});
    let page = json!({"data": [model], "has_more": true});

    let alone = serve(upstream.relay(None)).await;
    for (path, body) in [("/v1/models?limit=1&new=2", &page), ("/v1/models/team%2Fmodel", &model)] {
        let answer = async |call: Call| {
            assert_eq!(call.uri, path);
            call.json(200, body);
        };
        assert_eq!(upstream.taking(alone.get(path), answer).await.0.ok().await, *body);
    }
    alone.get("/v1/models/..%2Ffiles").await.refused(404, "not_found_error").await;

    let catalog = Catalog::from(Source::from(Script::new()).model("mock", "script"));
    let mixed = serve(catalog.source(upstream.relay(None)).route("best", ["claude-new", "mock"])).await;
    let (response, ()) = upstream.taking(mixed.get("/v1/models"), async |call| call.json(200, &page)).await;
    let listed = response.ok().await["data"].as_array().unwrap().clone();
    assert_eq!(listed.iter().map(|it| &it["id"]).collect::<Vec<_>>(), ["mock", "claude-new", "best"]);
    assert_eq!(listed[1], model);
}

#[cfg(all(feature = "bedrock", feature = "vertex"))]
#[tokio::test]
async fn bedrock_gives_way_to_vertex_and_each_gets_its_own_credentials() {
    use antiphon_client::{AwsCredentials, Bedrock, Vertex};

    let upstream = Upstream::new().await;
    let bedrock = Relay::bedrock(Bedrock {
        region: Some("us-east-1".into()),
        base_url: Some(upstream.url.clone()),
        credentials: Some(AwsCredentials::Token("amazon".into())),
        ..Bedrock::default()
    });
    let vertex = Relay::vertex(Vertex {
        region: Some("global".into()),
        project: Some("p".into()),
        base_url: Some(format!("{}/v1", upstream.url)),
        token: Some("google".into()),
    });
    let catalog = Catalog::from(bedrock.unwrap()).source(Source::from(vertex.unwrap()).standby());
    let http = serve(catalog).await.with("x-api-key", "callers");
    let seen = |call: &Call| {
        format!("{} {:?}", call.uri, ["authorization", "x-api-key"].map(|name| call.header(name)))
    };
    let throttle = async |call: Call| {
        assert_eq!(
            seen(&call),
            format!(r#"/model/us.anthropic.{CLAUDE}/invoke [Some("Bearer amazon"), None]"#)
        );
        call.json(429, &json!({"message": "Too many requests"}));
    };
    let answer = async |call: Call| {
        assert!(seen(&call).ends_with(&format!(r#"/{CLAUDE}:rawPredict [Some("Bearer google"), None]"#)));
        call.json(200, &message());
    };
    let request = ask(CLAUDE, json!({}));
    let both = async |first| {
        throttle(first).await;
        answer(upstream.call().await).await;
    };
    assert_eq!(upstream.taking(http.post(&request), both).await.0.ok().await, message());

    assert_eq!(http.get(&format!("/v1/models/{CLAUDE}")).await.ok().await["id"], CLAUDE);
    assert!(http.get("/v1/models").await.ok().await["data"].as_array().unwrap().len() > 5);
    http.post(&ask("gpt-4", json!({}))).await.refused(404, "not_found_error").await;
}
