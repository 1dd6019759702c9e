//! The loop against the script backend, which refuses any request that the API would.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod caching;
mod compaction;
mod examples;
mod interrupts;
#[path = "../../../antiphon-client/tests/client/run_example.rs"]
mod run_example;
mod stops;
mod tools;

use antiphon_agent::{Agent, Event, Message, Result, Turn};
use antiphon_server::{Reply, Script, ScriptServer};
use serde_json::json;

/// Says the text back.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Echo {
    text: String,
}

async fn echo(it: Echo) -> anyhow::Result<String> {
    Ok(it.text)
}

/// A reply that calls `tool` once for each text.
fn calling(tool: &str, texts: &[&str]) -> Reply {
    texts.iter().fold(Reply::new(), |reply, text| reply.calls(tool, json!({"text": text})))
}

/// A server with these replies, and an agent on it that has `echo`.
async fn start(replies: impl IntoIterator<Item = Reply>) -> (ScriptServer, Agent) {
    let server = replies.into_iter().fold(Script::new(), Script::then).serve().await.unwrap();
    let agent = Agent::new(server.model()).tool("echo", echo);
    (server, agent)
}

fn done() -> Reply {
    Reply::new().says("Done")
}

async fn watch(agent: &mut Agent, prompt: &str) -> (Vec<Event>, Result<Message>) {
    let (mut run, mut events) = (agent.run(prompt), Vec::new());
    while let Some(event) = run.next_event().await {
        events.push(event);
    }
    (events, run.await)
}

/// The results in a turn; errors begin with `!`.
fn results(turn: &Turn) -> Vec<String> {
    let results = turn.content.iter().map(|block| block.as_tool_result().unwrap());
    let mark = |is_error| if is_error == Some(true) { "!" } else { "" };
    results.map(|it| format!("{}{}", mark(it.is_error), it.content.as_ref().unwrap().text())).collect()
}

/// The server takes the history as it now stands.
async fn assert_can_go_on(server: &ScriptServer, agent: &mut Agent) {
    assert_eq!(server.remaining(), 0);
    server.push(done());
    assert_eq!(agent.run("Go on").await.unwrap().text(), "Done");
}
