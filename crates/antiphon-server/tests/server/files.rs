//! Files: how they are stored and listed, and how they reach a model.

use std::time::{Duration, SystemTime};

use antiphon_server::{Database, Relay, Script, Server};
use serde_json::{Value, json};

use crate::fake::{MODEL, Rig};
use crate::http::{Http, Response, ask};

const FILES: &str = "/v1/files";
const GIF: &[u8] = b"GIF89a\x01\0\x01\0\0\0\0;";

/// Sends a form whose fields are given by the rest of their `Content-Disposition`, and their content.
async fn form(http: &Http, fields: &[(&str, &[u8])]) -> Response {
    let mut body = Vec::new();
    for (name, content) in fields {
        body.extend(format!("--edge\r\nContent-Disposition: form-data; name={name}\r\n\r\n").bytes());
        body.extend([content, &b"\r\n"[..]].concat());
    }
    body.extend(b"--edge--\r\n");
    http.with("content-type", "multipart/form-data; boundary=edge").send("POST", FILES, body).await
}

async fn upload(http: &Http, content: &[u8]) -> String {
    form(http, &[("file; filename=a", content)]).await.ok().await["id"].as_str().unwrap().into()
}

fn block(kind: &str, id: &str) -> Value {
    json!({"type": kind, "source": {"type": "file", "file_id": id}})
}

fn about(content: Value) -> Value {
    ask("claude-sonnet-5-6", json!({"messages": [{"role": "user", "content": content}]}))
}

fn ids(page: &Value) -> Vec<&str> {
    page["data"].as_array().unwrap().iter().map(|file| file["id"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_file_is_stored_described_and_deleted_within_its_workspace() {
    let rig = Rig::with(|server| server.api_key("ours").api_key("theirs")).await;
    let (http, theirs) = (rig.http.with("x-api-key", "ours"), rig.http.with("x-api-key", "theirs"));
    let name = "file; filename=\"../notes/猫.txt\"\r\nContent-Type: text/plain";
    let file = form(&http, &[(name, b"one two three")]).await.ok().await;
    let expected = json!({
        "type": "file", "id": file["id"], "size_bytes": 13, "created_at": file["created_at"], "filename": "猫.txt",
        "mime_type": "text/plain", "downloadable": false, "expires_at": null,
    });
    let id = file["id"].as_str().unwrap();
    let (path, request) = (format!("{FILES}/{id}"), about(json!([block("document", id)])));
    assert_eq!([&file, &http.get(&path).await.ok().await], [&expected; 2]);
    assert!(http.get(&format!("{path}/content")).await.invalid().await.contains("not downloadable"));
    // The fake counts words: three, and two tags.
    assert_eq!(http.count(request.clone()).await.ok().await["input_tokens"], 5);

    let is_gone = async |http: &Http| {
        for response in
            [http.get(&path).await, http.send("DELETE", &path, "").await, http.post(&request).await]
        {
            assert_eq!(response.refused(404, "not_found_error").await, format!("File `{id}` not found."));
        }
        assert_eq!(http.get(FILES).await.ok().await, json!({"data": [], "next_page": null}));
    };
    is_gone(&theirs).await;
    assert_eq!(http.send("DELETE", &path, "").await.ok().await, json!({"type": "file_deleted", "id": id}));
    is_gone(&http).await;
}

#[tokio::test]
async fn files_are_paged_in_both_shapes_even_while_they_are_deleted() {
    let rig = Rig::new().await;
    let mut all = Vec::new();
    for _ in 0..3 {
        all.insert(0, upload(&rig.http, b"a").await);
    }
    let list = async |http: &Http, query: &str| http.get(&format!("{FILES}?{query}")).await.ok().await;
    let beta = rig.http.with("anthropic-beta", "files-api-2025-04-14");
    let (by_page, by_id) = (list(&rig.http, "limit=2").await, list(&beta, "limit=2").await);
    assert_eq!([ids(&by_page), ids(&by_id)], [&all[..2]; 2]);
    assert_eq!((&by_id["has_more"], &by_id["last_id"]), (&json!(true), &json!(all[1])));

    rig.http.send("DELETE", &format!("{FILES}/{}", all[1]), "").await.ok().await;
    let rest = list(&rig.http, &format!("page={}", by_page["next_page"].as_str().unwrap())).await;
    assert_eq!((ids(&rest), &rest["next_page"]), (vec![&*all[2]], &Value::Null));
    assert_eq!(ids(&list(&beta, &format!("after_id={}", all[1])).await), all[2..]);
    let chosen = list(&rig.http, &format!("ids[]={}&ids[]={}&ids[]=other", all[0], all[1])).await;
    assert_eq!(ids(&chosen), all[..1]);
    for query in ["page=1", "limit=0", "after_id=x", "ids[]=a&limit=1"] {
        rig.http.get(&format!("{FILES}?{query}")).await.invalid().await;
    }
}

#[tokio::test]
async fn a_bad_upload_is_refused_by_name_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let rig =
        Rig::with(|server| server.database(Database::open(folder.path()).unwrap()).storage_quota(10)).await;
    upload(&rig.http, b"123456").await;
    let file = ("file", &b"a"[..]);
    for (fields, start) in [
        (&[][..], "file: Field required"),
        (&[file, file], "file: Send one file"),
        (&[file, ("purpose", b"a")], "purpose: Extra inputs"),
        (&[file, ("expires_in_seconds", b"60")], "expires_in_seconds: Input should be"),
        (&[("file; filename=\"a?\"", b"a")], "file: A filename has"),
        (&[("file", b"12345")], "This workspace may store 10 bytes"),
    ] {
        let message = form(&rig.http, fields).await.invalid().await;
        assert!(message.starts_with(start), "{message}");
    }
    assert!(rig.http.send("POST", FILES, "{}").await.invalid().await.contains("multipart/form-data"));
    let batch = json!({"requests": [{"custom_id": "a", "params": ask(MODEL, json!({}))}]}).to_string();
    assert!(
        rig.http.send("POST", "/v1/messages/batches", batch).await.invalid().await.contains("may store 10")
    );
    assert_eq!(std::fs::read_dir(folder.path().join("files")).unwrap().count(), 1);
}

#[tokio::test]
async fn an_expired_file_is_a_404_and_the_next_server_sweeps_it_away() {
    let folder = tempfile::tempdir().unwrap();
    let start = async || Rig::with(|server| server.database(Database::open(folder.path()).unwrap())).await;
    let rig = start().await;
    let lasting = upload(&rig.http, b"a").await;
    let brief = form(&rig.http, &[("file", b"a"), ("expires_in_seconds", b"3600")]).await.ok().await;
    let database = rusqlite::Connection::open(folder.path().join("antiphon.db")).unwrap();
    database.execute("UPDATE files SET expires_at = expires_at - 3600000000", []).unwrap();
    let response = rig.http.post(&about(json!([block("document", brief["id"].as_str().unwrap())]))).await;
    assert!(response.refused(404, "not_found_error").await.contains("expired"));

    let stored = || std::fs::read_dir(folder.path().join("files")).unwrap().map(Result::unwrap);
    for entry in stored() {
        let file = std::fs::File::options().write(true).open(entry.path()).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_hours(2)).unwrap();
    }
    let next = start().await;
    while stored().count() > 1 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(stored().next().unwrap().file_name(), *lasting);
    assert_eq!(ids(&next.http.get(FILES).await.ok().await), [lasting]);
}

#[tokio::test]
async fn a_relay_gets_the_content_of_our_files_and_all_else_as_it_was_sent() {
    let upstream = Script::new().serve().await.unwrap();
    let http = Http::serve(Server::new(Relay::anthropic(upstream.url(), Some("its-own")).unwrap())).await;
    let (note, picture) = (upload(&http, "\u{feff}\"a\"\r\nb".as_bytes()).await, upload(&http, GIF).await);
    let conversation = |ours: [Value; 2]| {
        let call = json!({"type": "tool_use", "id": "a", "name": "t", "input": block("document", &note)});
        let nested = json!({"type": "document", "source": {"type": "content", "content": [ours[1]]}});
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [nested]});
        let messages = json!([
            {"role": "user", "content": [ours[0], block("image", "file_of_the_upstream")]},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]);
        ask("claude-sonnet-5-6", json!({"messages": messages}))
    };
    http.post(&conversation([block("document", &note), block("image", &picture)])).await;
    let expected = conversation([
        json!({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "\"a\"\nb"}}),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": "R0lGODlhAQABAAAAADs="}}),
    ]);
    assert_eq!(upstream.received()[0].body, expected);
}

#[tokio::test]
async fn a_file_of_the_wrong_kind_or_named_too_often_is_refused() {
    let rig = Rig::new().await;
    let (note, picture) = (upload(&rig.http, &[b'a'; 1 << 20]).await, upload(&rig.http, GIF).await);
    for (block, wanted) in [
        (block("image", &note), "a JPEG, PNG, GIF or WebP image."),
        (block("document", &picture), "a PDF or UTF-8 text."),
        (json!({"type": "container_upload", "file_id": note}), "stored on this server."),
    ] {
        let message = rig.http.post(&about(json!([block]))).await.invalid().await;
        assert!(message.starts_with("messages.0.content.0: File") && message.ends_with(wanted), "{message}");
    }
    let multiplied = rig.http.post(&about(vec![block("document", &note); 129].into())).await;
    assert!(multiplied.refused(413, "request_too_large").await.starts_with("With its files"));
}
