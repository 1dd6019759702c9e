use std::sync::Arc;

use antiphon_agent::{ErrorKind, History, Tool};
use tokio::sync::Notify;

use crate::*;

/// A tool that runs one call at a time, and never returns from the one that says "hang".
/// Such a call holds a clone of `hung` for as long as it lives.
fn work(hung: &Arc<Notify>) -> Tool {
    let hung = Arc::downgrade(hung);
    let work = move |it: Echo| {
        let hung = hung.upgrade().unwrap();
        async move {
            if it.text == "hang" {
                hung.notify_one();
                std::future::pending::<()>().await;
            }
            anyhow::Ok(it.text)
        }
    };
    Tool::new("work", work).exclusive()
}

fn assert_interrupted_in_the_second_call(history: &History) {
    let results = results(&history.turns()[2]);
    let heads: Vec<_> = results.iter().map(|it| it.split(':').next().unwrap()).collect();
    assert_eq!(heads, ["a", "!Interrupted", "!Not run"]);
}

#[tokio::test]
async fn cancelling_drops_the_running_call_and_answers_all_three() {
    let (server, agent) = start([calling("work", &["a", "hang", "c"])]).await;
    let hung = Arc::new(Notify::new());
    let mut agent = agent.tools([work(&hung)]);
    let error = agent.run("Go").until(hung.notified()).await.unwrap_err();
    assert_eq!((error.kind(), Arc::strong_count(&hung)), (ErrorKind::Cancelled, 1));
    assert_interrupted_in_the_second_call(agent.history());
    assert_can_go_on(&server, &mut agent).await;
}

#[tokio::test]
async fn a_process_killed_in_the_second_call_resumes_from_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let (live, at_death) = (folder.path().join("live"), folder.path().join("at-death"));
    let (server, agent) = start([calling("work", &["a", "hang", "c"])]).await;
    let hung = Arc::new(Notify::new());
    let mut agent = agent.tools([work(&hung)]).with_history(History::open(&live).unwrap());
    // The copy is what `kill -9` would leave: no clean-up has run yet.
    let kill = async {
        hung.notified().await;
        std::fs::copy(&live, &at_death).unwrap();
    };
    agent.run("Go").until(kill).await.unwrap_err();

    let mut resumed = Agent::new(server.model()).with_history(History::open(at_death).unwrap());
    assert_interrupted_in_the_second_call(resumed.history());
    assert_can_go_on(&server, &mut resumed).await;
}

#[tokio::test]
async fn a_run_dropped_after_any_event_leaves_a_history_that_the_api_accepts() {
    for events in 0.. {
        let first = Reply::new().thinks("Two.").says("Look").calls("echo", json!({"text": "a"}));
        let (server, mut agent) = start([first.calls("nothing", json!({})), done()]).await;
        let (mut run, mut ended) = (agent.run("Go"), false);
        for _ in 0..events {
            ended = run.next_event().await.is_none();
        }
        drop(run);
        server.push(done());
        assert_eq!(agent.run("Go on").await.unwrap().text(), "Done", "after {events} events");
        if ended {
            break;
        }
    }
}

#[tokio::test]
async fn an_agent_runs_in_a_spawned_task() {
    let (_server, mut agent) = start([done()]).await;
    let answer = tokio::spawn(async move { agent.run("Go").await }).await.unwrap();
    assert_eq!(answer.unwrap().text(), "Done");
}
