//! Every client here is given its credentials, so none looks for the machine's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use antiphon_client::{ApiVersion, AwsCredentials, Bedrock, Client, ErrorKind, Thinking, Vertex};
use aws_credential_types::Credentials;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message as Frame};
use axum::http::{HeaderMap, Request, Response};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::mock::{KEY, Mock, message, response};

fn bedrock_settings(mock: &Mock) -> Bedrock {
    let credentials = Some(AwsCredentials::Token(KEY.into()));
    Bedrock {
        region: Some("eu-west-1".into()),
        base_url: Some(mock.url.clone()),
        credentials,
        ..Bedrock::default()
    }
}

pub fn bedrock(mock: &Mock) -> Client {
    Client::bedrock(bedrock_settings(mock)).unwrap().max_retries(0)
}

pub fn vertex(mock: &Mock) -> Client {
    let [region, project, token] = ["us-east5", "0", KEY].map(|it| Some(it.to_owned()));
    let base_url = Some(format!("{}/v1", mock.url));
    Client::vertex(Vertex { region, project, base_url, token }).unwrap().max_retries(0)
}

async fn answering(times: usize) -> Mock {
    Mock::start(vec![response(200, &[], message(json!([]))); times]).await
}

fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

fn header<'a>(request: &'a Request<String>, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap())
}

fn body(request: &Request<String>) -> Value {
    serde_json::from_str(request.body()).unwrap()
}

fn frame(headers: &[(&'static str, &'static str)], payload: Value) -> Vec<u8> {
    let header = |(name, value): &(&'static str, &'static str)| {
        Header::new(*name, HeaderValue::String((*value).into()))
    };
    let frame = Frame::new_from_parts(headers.iter().map(header).collect(), payload.to_string());
    let mut bytes = Vec::new();
    aws_smithy_eventstream::frame::write_message_to(&frame, &mut bytes).unwrap();
    bytes
}

fn chunk(event: &str) -> Vec<u8> {
    frame(
        &[(":message-type", "event"), (":event-type", "chunk")],
        json!({"bytes": BASE64_STANDARD.encode(event)}),
    )
}

#[tokio::test]
async fn forwarding_moves_only_what_each_platform_wants_moved() {
    let mock = answering(5).await;
    let sent = r#"{"model": "claude-opus-5-5", "new" : [1.50, "\u00e9"], "stream": false}"#;
    let given = headers(&[
        ("anthropic-version", "2023-06-01"),
        ("anthropic-beta", "a, b,a"),
        ("x-api-key", "theirs"),
        ("host", "relay"),
    ]);
    let mantle = Client::bedrock(Bedrock { mantle: true, ..bedrock_settings(&mock) }).unwrap();
    let keyless = Client::without_key(&mock.url).unwrap();
    for client in
        [keyless, Client::with_token(&mock.url, KEY).unwrap(), bedrock(&mock), mantle, vertex(&mock)]
    {
        let answer = client.forward("/v1/messages?beta=true", given.clone(), sent.into()).await.unwrap();
        assert_eq!(answer.status, 200);
    }
    let seen = mock.requests().into_iter().map(|request| {
        assert_eq!(header(&request, "host"), mock.url.strip_prefix("http://"));
        let names = ["x-api-key", "authorization", "anthropic-version", "anthropic-beta"];
        json!([request.uri().to_string(), names.map(|name| header(&request, name)), request.body()])
    });
    let (bearer, new) = (format!("Bearer {KEY}"), r#" "new" : [1.50, "\u00e9"]"#);
    let expected = json!([
        ["/v1/messages?beta=true", ["theirs", null, "2023-06-01", "a, b,a"], sent],
        ["/v1/messages?beta=true", [null, bearer, "2023-06-01", "a, b,a"], sent],
        [
            "/model/eu.anthropic.claude-opus-5-5/invoke",
            [null, bearer, null, null],
            format!(r#"{{{new},"anthropic_version":"bedrock-2023-05-31","anthropic_beta":["a","b"]}}"#),
        ],
        [
            "/v1/messages",
            [null, bearer, "2023-06-01", "a, b,a"],
            format!(r#"{{{new}, "stream": false,"model":"anthropic.claude-opus-5-5"}}"#),
        ],
        [
            "/v1/projects/0/locations/us-east5/publishers/anthropic/models/claude-opus-5-5:rawPredict",
            [null, bearer, null, "a, b,a"],
            format!(r#"{{{new}, "stream": false,"anthropic_version":"vertex-2023-10-16"}}"#),
        ],
    ]);
    assert_eq!(seen.collect::<Value>(), expected);
}

#[tokio::test]
async fn each_model_gets_the_clouds_id_and_a_version_that_it_knows() {
    let (old, new) = ("bedrock-2023-05-31", "2026-10-21");
    for (id, on_bedrock, version, on_vertex) in [
        ("claude-haiku-4-5", "eu.anthropic.claude-haiku-4-5-20251001-v1:0", old, "claude-haiku-4-5@20251001"),
        ("claude-opus-4-20250514", "eu.anthropic.claude-opus-4-20250514-v1:0", old, "claude-opus-4@20250514"),
        ("claude-opus-4-6", "eu.anthropic.claude-opus-4-6-v1", old, "claude-opus-4-6"),
        ("claude-sonnet-4-6", "eu.anthropic.claude-sonnet-4-6", old, "claude-sonnet-4-6"),
        ("claude-opus-4-7", "eu.anthropic.claude-opus-4-7", new, "claude-opus-4-7"),
        ("arn:aws:b::1:profile/x", "arn:aws:b::1:profile%2Fx", new, "arn:aws:b::1:profile%2Fx"),
        ("../a?b#c;%", "..%2Fa%3Fb%23c%3B%25", new, "..%2Fa%3Fb%23c%3B%25"),
    ] {
        let mock = answering(2).await;
        for client in [bedrock(&mock), vertex(&mock)] {
            client.api_version(ApiVersion::V2026_10_21).model(id).ask("Hi").await.unwrap();
        }
        assert_eq!(mock.uris()[0], format!("/model/{on_bedrock}/invoke"));
        assert!(mock.uris()[1].ends_with(&format!("/models/{on_vertex}:rawPredict")), "{:?}", mock.uris());
        let versions: Value = mock.requests().iter().map(|it| body(it)["anthropic_version"].take()).collect();
        assert_eq!(versions, json!([version, new]));
    }
}

#[tokio::test]
async fn tokens_are_counted_each_clouds_way() {
    let mock =
        Mock::start([r#"{"inputTokens": 7}"#, r#"{"input_tokens": 8}"#].map(|it| response(200, &[], it)))
            .await;
    let thinking: Thinking =
        serde_json::from_value(json!({"type": "enabled", "budget_tokens": 2000})).unwrap();
    for (client, tokens) in [(bedrock(&mock), 7), (vertex(&mock), 8)] {
        let call = client.model("claude-haiku-4-5").ask("Hi").thinking(thinking.clone());
        assert_eq!(call.count_tokens().await.unwrap(), tokens);
    }
    assert_eq!(mock.uris()[0], "/model/anthropic.claude-haiku-4-5-20251001-v1:0/count-tokens");
    let inner =
        BASE64_STANDARD.decode(body(&mock.requests()[0])["input"]["invokeModel"]["body"].as_str().unwrap());
    assert_eq!(serde_json::from_slice::<Value>(&inner.unwrap()).unwrap()["max_tokens"], 2001);
    assert!(mock.uris()[1].ends_with("/models/count-tokens:rawPredict"));
    assert_eq!(body(&mock.requests()[1])["model"], "claude-haiku-4-5@20251001");
}

#[tokio::test]
async fn what_a_cloud_lacks_is_refused_by_name_and_never_sent() {
    let mock = answering(1).await;
    let image = json!({"type": "image", "source": {"type": "url", "url": "https://example.com"}});
    let result = json!({"type": "tool_result", "content": [{}, image]});
    for (mut request, expected) in [
        (json!({"thread": {}}), "thread: Amazon Bedrock does not offer message threads"),
        (json!({"speed": "fast"}), "speed: Amazon Bedrock does not offer fast mode"),
        (json!({"mcp_servers": [{}]}), "mcp_servers: Amazon Bedrock does not offer the MCP connector"),
        (
            json!({"tools": [{}, {"type": "web_search_20250305"}]}),
            "tools.1: Amazon Bedrock does not offer the tool",
        ),
        (
            json!({"messages": [{"content": [result]}]}),
            "messages.0.content.0.content.1.source: Amazon Bedrock",
        ),
        (json!({"system": "x".repeat(20 << 20)}), "Amazon Bedrock takes requests of at most 20 MB"),
    ] {
        request["model"] = "m".into();
        let error = bedrock(&mock).send_json(request.to_string()).await.unwrap_err();
        assert!(error.api().unwrap().message.starts_with(expected), "{error}");
        let code = request.get("thread").map(|_| "thread_unsupported_request");
        assert_eq!((error.api().unwrap().error_code(), error.is_retryable()), (code, false));
    }
    let error = vertex(&mock).batches().get("b").await.unwrap_err();
    assert_eq!(error.to_string(), "404 not_found_error: Vertex AI does not offer the Message Batches API");
    assert!(mock.requests().is_empty());

    let call = json!({"type": "tool_use", "input": {"source": {"type": "url"}}});
    let fine = json!({"model": "m", "container": null, "tools": [{"type": "web_search_20250305"}], "messages": [{"content": [call]}]});
    vertex(&mock).send_json(fine.to_string()).await.unwrap();
}

#[tokio::test]
async fn a_clouds_errors_become_anthropics() {
    let aws = |status, name, message| {
        response(
            status,
            &[("x-amzn-errortype", name), ("x-amzn-requestid", "r")],
            json!({"message": message}),
        )
    };
    let google = json!({"error": {"code": 429, "message": "Quota", "status": "RESOURCE_EXHAUSTED"}});
    let anthropic = json!({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}});
    type Cloud = fn(&Mock) -> Client;
    for (cloud, answer, expected) in [
        (
            bedrock as Cloud,
            aws(400, "ServiceQuotaExceededException:x", "No"),
            "429 rate_limit_error: No (request r)",
        ),
        (bedrock, aws(403, "ExpiredTokenException", "No"), "401 authentication_error: No (request r)"),
        (bedrock, aws(424, "ModelErrorException", "No"), "500 api_error: No (request r)"),
        (bedrock, aws(503, "NewException", "No"), "529 overloaded_error: No (request r)"),
        (
            bedrock,
            aws(400, "ValidationException", "Input is too long."),
            "400 invalid_request_error: prompt is too long: Input is too long. (request r)",
        ),
        (vertex, response(429, &[], json!([google])), "429 rate_limit_error: Quota"),
        (vertex, response(429, &[], google), "429 rate_limit_error: Quota"),
        (vertex, response(529, &[], anthropic), "529 overloaded_error: Busy"),
        (vertex, response(404, &[], "<p>Lost</p>"), "404 not_found_error: <p>Lost</p>"),
    ] {
        let error = cloud(&Mock::start([answer]).await).model("m").ask("Hi").await.unwrap_err();
        assert_eq!(error.to_string(), expected);
    }
}

#[tokio::test]
async fn a_bedrock_stream_that_fails_is_cut_or_is_corrupt_is_an_error() {
    let start = format!("{:#}", json!({"type": "message_start", "message": message(json!([]))}));
    let begun =
        [chunk(&start), chunk("{}"), frame(&[(":message-type", "event"), (":event-type", "new")], json!(0))]
            .concat();
    let throttled = [(":message-type", "exception"), (":exception-type", "throttlingException")];
    let stop = chunk(r#"{"type": "message_stop"}"#);
    let flipped = |at: usize| [&stop[..at], &[!stop[at]], &stop[at + 1..]].concat();
    let mut endings = vec![(frame(&throttled, json!({"message": "Slow down"})), ErrorKind::Api)];
    endings.extend((0..stop.len()).step_by(11).map(|at| (stop[..at].to_vec(), ErrorKind::Connection)));
    endings.extend((0..stop.len()).step_by(7).map(|at| (flipped(at), ErrorKind::Malformed)));
    let mock = Mock::binary(endings.iter().map(|(end, _)| Response::new([&begun[..], end].concat()))).await;
    for (_, kind) in endings {
        let error = bedrock(&mock).model("m").ask("Hi").stream().await.unwrap().finish().await.unwrap_err();
        assert_eq!((error.kind(), error.partial().is_some()), (kind, true), "{error}");
        assert!(kind != ErrorKind::Api || error.to_string() == "rate_limit_error in mid-stream: Slow down");
    }
}

#[tokio::test]
async fn each_attempt_is_signed_with_credentials_that_are_renewed_before_they_expire() {
    let busy = response(503, &[("retry-after-ms", "1")], "");
    let mock = Mock::start([busy.clone(), busy.clone(), busy, response(200, &[], message(json!([])))]).await;
    let asked = Arc::new(AtomicU64::new(0));
    let provider = provide_credentials_fn(move || {
        let lasting = |id, seconds| {
            let expiry = SystemTime::now() + Duration::from_secs(seconds);
            Ok(Credentials::new(id, "secret", Some("session".into()), Some(expiry), "test"))
        };
        std::future::ready(match asked.fetch_add(1, Ordering::Relaxed) {
            0 => lasting("FIRST", 200),
            1 => Err(CredentialsError::provider_error("away")),
            2 => lasting("SECOND", 3600),
            _ => lasting("NEEDLESS", 3600),
        })
    });
    let credentials = Some(AwsCredentials::Provider(SharedCredentialsProvider::new(provider)));
    let client = Client::bedrock(Bedrock { credentials, ..bedrock_settings(&mock) }).unwrap();
    client.max_retries(3).model("m").ask("Hi").await.unwrap();
    for (request, id) in mock.requests().iter().zip(["FIRST", "FIRST", "SECOND", "SECOND"]) {
        let day = &header(request, "x-amz-date").unwrap()[..8];
        let signed = "SignedHeaders=content-type;host;x-amz-date;x-amz-security-token";
        let expected =
            format!("AWS4-HMAC-SHA256 Credential={id}/{day}/eu-west-1/bedrock/aws4_request, {signed}");
        assert_eq!(header(request, "authorization").unwrap().rsplit_once(", ").unwrap().0, expected);
    }
}

#[tokio::test]
async fn a_region_cannot_change_the_host() {
    let settings = Bedrock { region: Some("x.example/".into()), ..bedrock_settings(&answering(0).await) };
    assert_eq!(
        Client::bedrock(settings).unwrap_err().to_string(),
        "\"x.example/\" is not the name of a region"
    );
}
