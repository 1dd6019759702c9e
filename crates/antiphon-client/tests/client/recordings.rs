//! The client against what Anthropic, Bedrock and Vertex really sent.

use std::path::PathBuf;

use antiphon_client::protocol::BatchRequest;
use antiphon_client::{Client, Request, Result, Upload};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::clouds::{bedrock, vertex};
use crate::mock::Mock;

fn exchanges(name: &str) -> Vec<Value> {
    let folder = PathBuf::from(std::env::var_os("ANTIPHON_TEST_RECORDINGS").unwrap());
    let lines = std::fs::read_to_string(folder.join(name)).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn replaying(exchange: &Value) -> Mock {
    let body =
        match (exchange["eventstream"].as_str(), exchange["sse"].as_str().or(exchange["text"].as_str())) {
            (Some(frames), _) => BASE64_STANDARD.decode(frames).unwrap(),
            (_, Some(text)) => text.into(),
            _ => exchange["response"].to_string().into(),
        };
    let response = axum::http::Response::builder()
        .status(exchange["status"].as_u64().unwrap() as u16)
        .header("content-type", exchange["response_headers"]["content-type"].as_str().unwrap_or(""));
    Mock::binary([response.body(body).unwrap()]).await
}

fn path(exchange: &Value) -> String {
    exchange["path"].as_str().unwrap().split('?').next().unwrap().replace("%3A", ":")
}

/// Makes the call that led to `exchange`, and writes out what it returns.
async fn repeat(client: &Client, exchange: &Value) -> Result<Value> {
    let (batches, files, path) = (client.batches(), client.files(), path(exchange));
    let segments: Vec<_> = path.split('/').skip(2).collect();
    Ok(match (exchange["method"].as_str().unwrap(), &segments[..]) {
        ("POST", ["files"]) => json!(files.upload(Upload::new("a", "b")).await?),
        ("GET", ["files"]) => json!(files.list().all().await?),
        ("GET", ["files", id]) => json!(files.get(id).await?),
        ("DELETE", ["files", id]) => json!(files.delete(id).await?),
        ("POST", [_, "batches"]) => {
            let items: Vec<BatchRequest<Request>> =
                serde_json::from_value(exchange["request"]["requests"].clone()).unwrap();
            json!(batches.create(items.into_iter().map(|it| (it.custom_id, it.params))).await?)
        }
        ("GET", [_, "batches"]) => json!(batches.list().all().await?),
        ("GET", [_, "batches", id]) => json!(batches.get(id).await?),
        ("DELETE", [_, "batches", id]) => json!(batches.delete(id).await?),
        ("POST", [_, "batches", id, "cancel"]) => json!(batches.cancel(id).await?),
        (_, rest) => {
            let (mut results, mut all) = (batches.results(rest[2]).await?, Vec::new());
            while let Some(result) = results.next().await? {
                assert!(result.message().is_some());
                all.push(result);
            }
            json!(all)
        }
    })
}

#[tokio::test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
async fn recorded_batches_and_files_are_asked_for_alike_and_read_without_loss() {
    let mut exchanges = exchanges("anthropic.jsonl");
    exchanges.retain(|it| ["/v1/files", "/v1/messages/batches"].iter().any(|api| path(it).starts_with(api)));
    assert!(exchanges.len() >= 33);
    for exchange in exchanges {
        let (mock, id, response) = (replaying(&exchange).await, &exchange["id"], &exchange["response"]);
        let read = repeat(&mock.client(), &exchange).await.unwrap_or_else(|error| json!(error.api()));
        let lines = exchange["text"]
            .as_str()
            .map(|text| text.lines().map(|it| it.parse::<Value>().unwrap()).collect());
        let whole = response.get("data").or(response.get("error")).unwrap_or(response);
        let expected: Value = lines.unwrap_or_else(|| whole.clone());
        let expected = if expected.get("custom_id").is_some() { json!([expected]) } else { expected };
        assert_eq!(read.to_string(), expected.to_string(), "{id}");

        let sent = &mock.requests()[0];
        assert_eq!(
            [sent.method().as_str(), sent.uri().path()],
            [exchange["method"].as_str().unwrap(), &path(&exchange)]
        );
        if exchange["request"].is_object() {
            assert_eq!(sent.body().parse::<Value>().unwrap(), exchange["request"], "{id}");
        }
    }
}

/// The events in Bedrock's frames, found without reading the framing.
fn wrapped_events(frames: &str) -> Vec<Value> {
    let text = String::from_utf8_lossy_owned(BASE64_STANDARD.decode(frames).unwrap());
    let encoded = text.split("{\"bytes\":\"").skip(1).map(|rest| rest.split('"').next().unwrap());
    encoded.map(|it| serde_json::from_slice(&BASE64_STANDARD.decode(it).unwrap()).unwrap()).collect()
}

/// The body inside a request to count tokens, or else the body itself.
fn unwrapped(body: &Value) -> Value {
    let inner = body["input"]["invokeModel"]["body"].as_str();
    inner.map_or_else(
        || body.clone(),
        |it| serde_json::from_slice(&BASE64_STANDARD.decode(it).unwrap()).unwrap(),
    )
}

#[tokio::test]
#[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
async fn recorded_cloud_requests_are_rebuilt_and_their_answers_come_in_anthropics_format() {
    let mut exchanges = exchanges("hosted.jsonl");
    // The rest use Converse or text completions, which are other APIs.
    exchanges.retain(|exchange| unwrapped(&exchange["request"]).get("anthropic_version").is_some());
    assert!(exchanges.len() >= 42);
    for exchange in exchanges {
        let (mock, id, path) = (replaying(&exchange).await, &exchange["id"], path(&exchange));
        let (client, model) = match exchange["server"].as_str() {
            Some("bedrock") => (bedrock(&mock), path.split('/').nth(2).unwrap()),
            _ => (vertex(&mock), path.rsplit(['/', ':']).nth(1).unwrap()),
        };
        let mut request = unwrapped(&exchange["request"]);
        request.as_object_mut().unwrap().remove("anthropic_version");
        request["model"] = model.into();
        if path.ends_with("-stream") {
            request["stream"] = true.into();
        }
        let counting = path.ends_with("count-tokens");
        let endpoint = if counting { "/v1/messages/count_tokens" } else { "/v1/messages" };
        let version = [("anthropic-version".parse().unwrap(), "2023-06-01".parse().unwrap())];
        let forwarded = client.forward(endpoint, version.into_iter().collect(), request.to_string().into());
        let mut answer = forwarded.await.unwrap();
        let text = String::from_utf8(answer.body.bytes().await.unwrap()).unwrap();
        assert_eq!(exchange["status"], answer.status.as_u16(), "{id}: {text}");

        if answer.status != 200 {
            let error = &text.parse::<Value>().unwrap()["error"];
            let named = mock.requests().is_empty() && error["message"].to_string().contains("does not offer");
            assert!(named || error["message"] == exchange["response"]["message"], "{id}: {text}");
            assert_eq!(error["type"], "invalid_request_error");
            continue;
        }
        assert_eq!(mock.uris(), [path.as_str()]);
        assert_eq!(
            unwrapped(&mock.requests()[0].body().parse().unwrap()),
            unwrapped(&exchange["request"]),
            "{id}"
        );
        let expected = match (exchange["eventstream"].as_str(), exchange["sse"].as_str()) {
            (Some(frames), _) => {
                let events = text.split_terminator("\n\n").map(|event| {
                    let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
                    data.parse::<Value>().ok().filter(|data| data["type"] == name).unwrap()
                });
                assert_eq!(events.collect::<Vec<_>>(), wrapped_events(frames), "{id}");
                let folded =
                    bedrock(&replaying(&exchange).await).send_json(request.to_string()).await.unwrap();
                assert!(folded.stop_reason.is_some() && !folded.content.is_empty(), "{id}");
                continue;
            }
            (_, Some(sse)) => sse.into(),
            _ if counting => json!({"input_tokens": exchange["response"]["inputTokens"]}).to_string(),
            _ => exchange["response"].to_string(),
        };
        assert_eq!(text, expected, "{id}");
    }
}
