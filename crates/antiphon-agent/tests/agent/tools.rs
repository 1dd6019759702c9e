use std::sync::{Arc, Mutex};
use std::time::Duration;

use antiphon_agent::client::protocol;
use antiphon_agent::{Approval, ErrorKind, Tool, ToolUse};
use anyhow::Context;
use serde_json::Value;

use crate::*;

type Log = Arc<Mutex<Vec<String>>>;

/// A tool that notes when each call begins and ends.
fn logged(name: &str, log: &Log) -> Tool {
    let log = Arc::clone(log);
    Tool::new(name, move |it: Echo| {
        let log = Arc::clone(&log);
        async move {
            log.lock().unwrap().push(format!("+{}", it.text));
            tokio::time::sleep(Duration::from_millis(20)).await;
            log.lock().unwrap().push("-".into());
            anyhow::Ok(())
        }
    })
}

#[tokio::test]
async fn calls_run_together_and_their_results_go_back_in_one_turn_in_call_order() {
    let (server, agent) = start([calling("relay", &["wait", "wake"]), done()]).await;
    let signal = Arc::new(tokio::sync::Notify::new());
    let mut agent = agent.tool("relay", move |it: Echo| {
        let signal = Arc::clone(&signal);
        async move {
            if it.text == "wait" {
                signal.notified().await
            } else {
                signal.notify_one()
            }
            anyhow::Ok(it.text)
        }
    });
    agent.run("Go").await.unwrap();
    let turns = &server.requests()[1].messages;
    assert_eq!((turns.len(), results(&turns[2])), (3, vec!["wait".into(), "wake".into()]));
}

#[tokio::test]
async fn an_exclusive_call_runs_alone_and_in_its_place() {
    let call = |reply: Reply, (tool, text)| reply.calls(tool, json!({"text": text}));
    let calls = [("read", "a"), ("read", "b"), ("write", "c"), ("write", "d"), ("read", "e")];
    let (_server, agent) = start([calls.into_iter().fold(Reply::new(), call), done()]).await;
    let log = Log::default();
    agent.tools([logged("read", &log), logged("write", &log).exclusive()]).run("Go").await.unwrap();
    assert_eq!(log.lock().unwrap().concat(), "+a+b--+c-+d-+e-");
}

#[tokio::test]
async fn every_failure_of_a_tool_goes_back_to_the_model() {
    let calls = calling("odd", &["fail", "panic", "hang", ""])
        .calls("echo", json!({"text": 7}))
        .calls("ehco", json!({}));
    let (server, agent) = start([calls, done()]).await;
    let odd = Tool::new("odd", async |it: Echo| match it.text.as_str() {
        "fail" => Err(std::io::Error::other("disk full")).context("cannot save"),
        "panic" => panic!("index {} out of range", it.text.len()),
        "hang" => std::future::pending().await,
        _ => Ok(" "),
    });
    agent.tools([odd.timeout(Duration::from_millis(10))]).run("Go").await.unwrap();
    let expected = [
        "!cannot save: disk full",
        "!The tool crashed: index 5 out of range",
        "!Stopped after 10ms without a result. It may have had effects.",
        "(no output)",
        "!Invalid arguments: text: invalid type: integer `7`, expected a string",
        r#"!There is no tool named "ehco". The tools are ["echo", "odd"]."#,
    ];
    assert_eq!(results(&server.requests()[1].messages[2]), expected);
}

#[tokio::test]
async fn a_tool_can_be_defined_at_run_time() {
    let (server, agent) = start([calling("found", &["x"]), done()]).await;
    let definition = protocol::Tool::new("found", "From elsewhere.", json!({"type": "object"}));
    let tool = Tool::defined(definition.clone(), async |input: Value| anyhow::Ok(json!([input])));
    agent.tools([tool]).system("Be brief.").run("Go").await.unwrap();
    assert_eq!(server.requests()[1].tools()[1], definition);
    assert_eq!(results(&server.requests()[1].messages[2]), [r#"[{"text":"x"}]"#]);
}

#[tokio::test]
async fn a_denied_call_never_runs_and_the_hook_is_asked_after_earlier_events() {
    let (server, agent) = start([calling("write", &["no", "yes"]), done()]).await;
    let log = Log::default();
    let asked = Arc::clone(&log);
    let mut agent = agent.tools([logged("write", &log)]).approve(move |call: ToolUse| {
        asked.lock().unwrap().push("?".into());
        std::future::ready(call.input["text"] == "yes")
    });
    let mut run = agent.run("Go");
    while let Some(event) = run.next_event().await {
        log.lock().unwrap().push(json!(event)["type"].as_str().unwrap().into());
    }
    run.await.unwrap();
    assert_eq!(
        log.lock().unwrap().join(" "),
        "reply ? tool_result ? tool_call +yes - tool_result text reply"
    );
    let expected = ["!Not run: the user did not allow it", "(no output)"];
    assert_eq!(results(&server.requests()[1].messages[2]), expected);
}

fn delegating(task: &str) -> Reply {
    Reply::new().calls("helper", json!({"task": task}))
}

#[tokio::test]
async fn a_subagent_starts_fresh_under_its_parents_hook_and_reports_through_its_events() {
    let replies = [delegating("Look"), calling("echo", &["x"]), Reply::new().says("Seen"), done()];
    let (server, helper) = start(replies).await;
    let mut agent = Agent::new(server.model()).tools([Tool::subagent("helper", "Helps.", helper)]).approve(
        async |call: ToolUse| {
            if call.name == "echo" { Approval::Deny("never".into()) } else { Approval::Allow }
        },
    );
    let (events, answer) = watch(&mut agent, "Go").await;
    assert_eq!(answer.unwrap().text(), "Done");

    let requests = server.requests();
    assert_eq!(requests[1].messages.iter().map(|turn| turn.content.text()).collect::<Vec<_>>(), ["Look"]);
    assert_eq!(results(&requests[2].messages[2]), ["!Not run: never"]);
    assert_eq!(results(&requests[3].messages[2]), ["Seen"]);
    let call_id = requests[3].messages[1].content[0].as_tool_use().unwrap().id.clone();
    assert!(events.contains(&Event::Subagent { call_id, event: Event::Text { text: "Seen".into() }.into() }));
    assert_eq!(agent.spent().requests, 4);
}

#[tokio::test]
async fn a_subagent_spends_from_its_parents_budget() {
    let costly = calling("echo", &[&"x".repeat(8000)]);
    let (server, helper) = start([delegating("Look"), costly, done()]).await;
    let mut agent =
        Agent::new(server.model()).tools([Tool::subagent("helper", "Helps.", helper)]).max_cost(0.01);
    assert_eq!(agent.run("Go").await.unwrap_err().kind(), ErrorKind::CostLimit);
    assert!(
        results(&agent.history().turns()[2])[0].starts_with("!The subagent stopped: the run has cost $0.0")
    );
    assert_eq!(server.remaining(), 1);
}
