use antiphon_client::protocol::Source;
use antiphon_client::{Block, Turn};
use antiphon_server::Script;
use base64::prelude::*;

use crate::run_example::run_example;

#[tokio::test]
async fn ask() {
    let server = Script::new().says("Scattering.").serve().await.unwrap();
    assert_eq!(run_example("ask", &[], &server).await, "Scattering.\n");
}

#[tokio::test]
async fn chat() {
    let server = Script::new().says("Hello.").says("Ada.").serve().await.unwrap();
    assert_eq!(run_example("chat", &[], &server).await, "Hello.\nAda.\n");
    let turns = [Turn::user("My name is Ada."), Turn::assistant("Hello."), Turn::user("What is my name?")];
    assert_eq!(server.requests()[1].messages, turns);
}

#[tokio::test]
async fn stream() {
    let server = Script::new().says("Once upon a time").serve().await.unwrap();
    assert_eq!(run_example("stream", &[], &server).await, "Once upon a time\n(4 tokens)\n");
}

#[tokio::test]
async fn image() {
    const PIXEL: &str = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw==";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, BASE64_STANDARD.decode(PIXEL).unwrap()).unwrap();
    let server = Script::new().says("A dot.").serve().await.unwrap();
    assert_eq!(run_example("image", &[file.path().to_str().unwrap()], &server).await, "A dot.\n");
    let blocks = [Block::image(Source::base64("image/gif", PIXEL)), Block::text("What is in this picture?")];
    assert_eq!(server.requests()[0].messages, [Turn::user(blocks)]);
}

#[tokio::test]
async fn caching() {
    let server = Script::new().says("21.").says("27.").serve().await.unwrap();
    let output = run_example("caching", &[], &server).await;
    let heads: Vec<_> = output.lines().map(|line| line.split_once('%').unwrap().0).collect();
    assert_eq!(heads, ["21. (0", "27. (99"]);
}

#[tokio::test]
async fn typed() {
    let server = Script::new().says(r#"{"product": "green tea", "quantity": 2}"#).serve().await.unwrap();
    assert_eq!(run_example("typed", &[], &server).await, "2 x green tea\n");
}
