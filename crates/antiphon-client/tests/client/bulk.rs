use std::time::Duration;

use antiphon_client::protocol::{Batch, FileInfo, Source};
use antiphon_client::{Block, ErrorKind, Upload};
use antiphon_server::{Reply, Script};
use serde_json::json;

use crate::mock::{Mock, response};

fn file(id: &str) -> FileInfo {
    FileInfo::new(id, "a", "text/plain", 1, "")
}

#[tokio::test]
async fn a_batch_is_created_awaited_read_listed_and_deleted() {
    let server = Script::new().then(Reply::new().says("Yes.").times(2)).serve().await.unwrap();
    let model = server.model();
    let batches = model.client().batches();
    let first = batches.create([("good", model.ask("Hi")), ("bad", model.ask(""))]).await.unwrap();
    let counts = batches.wait(&first.id, Duration::from_millis(5)).await.unwrap().request_counts;
    assert_eq!((counts.succeeded, counts.errored), (1, 1));
    let (mut results, mut texts) = (batches.results(&first.id).await.unwrap(), json!({}));
    while let Some(result) = results.next().await.unwrap() {
        texts[&result.custom_id] = json!(result.message().map(|it| it.text()));
    }
    assert_eq!(texts, json!({"good": "Yes.", "bad": null}));

    let second = batches.create([("a", model.ask("Hi"))]).await.unwrap();
    let listed = batches.list().page_size(1).all().await.unwrap();
    assert_eq!(listed.iter().map(|it| &it.id).collect::<Vec<_>>(), [&second.id, &first.id]);
    batches.delete(&first.id).await.unwrap();
    assert_eq!(batches.get(&first.id).await.unwrap_err().status(), Some(404));
}

#[tokio::test]
async fn a_file_is_uploaded_used_listed_and_deleted() {
    let server = Script::new().says("Cats.").serve().await.unwrap();
    let model = server.model();
    let files = model.client().files();
    let upload = Upload::new("猫.txt", "A cat").expires_in(Duration::from_secs(3600));
    let text = files.upload(upload).await.unwrap();
    assert_eq!((&*text.filename, &*text.mime_type, text.size_bytes), ("猫.txt", "text/plain", 5));
    assert!(text.expires_at.is_some());
    model.ask("What?").attach(Block::document(Source::file(&text.id))).await.unwrap();

    let binary = files.upload(Upload::new("b", &b"\xFF\0"[..])).await.unwrap();
    assert_eq!(binary.mime_type, "application/octet-stream");
    assert_eq!(files.list().page_size(1).all().await.unwrap(), [binary, text.clone()]);
    files.delete(&text.id).await.unwrap();
    assert_eq!(files.get(&text.id).await.unwrap_err().status(), Some(404));
}

#[tokio::test]
async fn a_file_on_disk_is_sent_whole_on_each_attempt_and_its_name_stays_in_its_header() {
    let limited = response(429, &[("retry-after-ms", "1")], "");
    let mock = Mock::start([limited, response(200, &[], json!(file("f"))), response(200, &[], "Back")]).await;
    let (folder, content) = (tempfile::tempdir().unwrap(), "猫".repeat(200_000));
    let path = folder.path().join("a\"\r\nb");
    std::fs::write(&path, &content).unwrap();
    mock.client().files().upload(Upload::open(&path).unwrap()).await.unwrap();
    for request in mock.requests() {
        let boundary = request.headers()["content-type"].to_str().unwrap().split_once("boundary=").unwrap().1;
        let head = "Content-Disposition: form-data; name=\"file\"; filename=\"a%22%0D%0Ab\"\r\nContent-Type: text/plain";
        assert!(*request.body() == format!("--{boundary}\r\n{head}\r\n\r\n{content}\r\n--{boundary}--\r\n"));
        assert_eq!(request.headers()["content-length"], request.body().len().to_string());
    }
    assert_eq!(mock.client().files().download("f").await.unwrap().bytes().await.unwrap(), b"Back");
    assert_eq!(mock.uris(), ["/v1/files", "/v1/files", "/v1/files/f/content"]);
    assert_eq!(Upload::open(folder.path()).err().unwrap().kind(), ErrorKind::Setup);
}

#[tokio::test]
async fn a_batch_is_sent_again_only_if_the_server_did_nothing() {
    let soon = [("retry-after-ms", "1")];
    let accepted = response(200, &[], json!(Batch::new("b", 1, "", "")));
    let mock = Mock::start([response(529, &soon, ""), response(504, &soon, ""), accepted]).await;
    let client = mock.client();
    let error = client.batches().create([("a", client.model("m").ask("Hi"))]).await.unwrap_err();
    assert_eq!((error.status(), error.may_have_taken_effect(), mock.requests().len()), (Some(504), true, 2));
}

#[tokio::test]
async fn pages_are_fetched_as_they_are_needed_and_a_list_that_loops_is_an_error() {
    let page = |data: &[FileInfo], next| response(200, &[], json!({"data": data, "next_page": next}));
    let mock = Mock::start([page(&[file("a")], "p&1"), page(&[], "p2"), page(&[file("b")], "p2")]).await;
    let mut files = mock.client().files().list().page_size(2);
    assert_eq!((files.next().await.unwrap(), mock.requests().len()), (Some(file("a")), 1));
    assert_eq!(files.next().await.unwrap_err().to_string(), "the server's list does not advance");
    assert_eq!(
        mock.uris(),
        ["/v1/files?limit=2", "/v1/files?limit=2&page=p%261", "/v1/files?limit=2&page=p2"]
    );
}
