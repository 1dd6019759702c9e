use antiphon_agent::client::protocol::{ApiError, ModelTable};
use antiphon_agent::client::{Request, StopReason};
use antiphon_agent::{ErrorKind, History};

use crate::*;

const SUMMARY: &str = "The notes so far say nothing new.";

/// Reads this many bytes.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Read {
    bytes: usize,
}

/// A server whose model has a window of 8,192 tokens, and enforces it.
async fn small_window(replies: impl IntoIterator<Item = Reply>) -> (ScriptServer, Agent) {
    let table = ModelTable::builtin().extended("[[model]]\nid = 'claude-sonnet-5-6'\ncontext_window = 8192");
    let script = replies.into_iter().fold(Script::new().models(table.unwrap()), Script::then);
    let server = script.serve().await.unwrap();
    let model = server.model().client().model("claude-sonnet-5-6");
    (server, Agent::new(model).tool("read", async |it: Read| anyhow::Ok("word ".repeat(it.bytes / 5))))
}

fn reading(bytes: usize) -> Reply {
    Reply::new().thinks("More.").calls("read", json!({"bytes": bytes}))
}

fn summary() -> Reply {
    Reply::new().says(SUMMARY)
}

/// A conversation that ends in one result of this size.
fn ending_in_a_result(bytes: usize) -> History {
    let call = Turn::assistant(antiphon_agent::Block::tool_use("t", "read", json!({"bytes": bytes})));
    let result = Turn::user(antiphon_agent::Block::tool_result("t", "word ".repeat(bytes / 5)));
    vec![Turn::user("Read it"), call, result].into()
}

fn shrinkages(events: &[Event]) -> Vec<bool> {
    let shrank = |event: &Event| match event {
        Event::Compacted { tokens_before, tokens_after } => Some(tokens_after * 2 < *tokens_before),
        _ => None,
    };
    events.iter().filter_map(shrank).collect()
}

fn is_summary_request(request: &Request) -> bool {
    request.messages.last().unwrap().content.text().contains("Summarise the conversation")
}

#[tokio::test]
async fn twenty_large_reads_in_one_run_stay_inside_a_window_learnt_from_the_server() {
    // Each read is a thousand tokens. Six crowd the window, and one survives each compaction.
    let step = |n: usize| [Some(reading(3000 + n)), (n > 1 && n % 5 == 1).then(summary)];
    let (server, mut agent) = small_window((1..=20).flat_map(step).flatten().chain([done()])).await;
    let (events, answer) = watch(&mut agent, "Read all the notes").await;
    assert_eq!((answer.unwrap().text(), shrinkages(&events)), ("Done".into(), vec![true; 3]));

    let requests = server.requests();
    assert_eq!(requests.len(), 24, "the server refused none");
    let summaries: Vec<_> = requests.iter().filter(|it| is_summary_request(it)).collect();
    assert!(summaries.len() == 3 && summaries.iter().all(|it| it.tools == requests[0].tools));
    let opening = requests[23].messages[0].content.text();
    assert!(opening.contains(SUMMARY) && opening.ends_with("Read all the notes"), "{opening}");
}

#[tokio::test]
async fn the_results_of_a_turn_share_a_quarter_of_the_window() {
    let (server, mut agent) =
        small_window([reading(1_000_000).calls("read", json!({"bytes": 5})), done()]).await;
    agent.run("Go").await.unwrap();
    let results = results(&server.requests()[1].messages[2]);
    assert!(results[0].contains("[996928 bytes left out to fit the context]") && results[0].len() < 3200);
    assert_eq!(results[1], "word ");
}

#[tokio::test]
async fn a_last_result_larger_than_the_window_is_summarised_with_its_call() {
    let (server, agent) = small_window([summary(), done()]).await;
    let mut agent = agent.with_history(ending_in_a_result(100_000));
    assert_eq!(agent.resume().await.unwrap().text(), "Done");
    let requests = server.requests();
    assert_eq!(requests.iter().map(|it| it.messages.len()).collect::<Vec<_>>(), [1, 1]);
    assert!(is_summary_request(&requests[0]) && requests[1].messages[0].content.text().contains(SUMMARY));
}

#[tokio::test]
async fn a_model_that_calls_a_tool_instead_of_summarising_is_asked_without_tools() {
    let (server, agent) = small_window([reading(5), summary(), done()]).await;
    agent.with_history(ending_in_a_result(19_000)).resume().await.unwrap();
    let asked: Vec<_> =
        server.requests().iter().map(|it| (is_summary_request(it), it.tools().len())).collect();
    assert_eq!(asked, [(true, 1), (true, 0), (false, 1)]);
}

#[tokio::test]
async fn the_servers_word_that_the_window_is_full_leads_to_a_compaction() {
    let refused = Reply::refused(ApiError::prompt_too_long(5000, 4096), None);
    let filled = reading(5).stops(StopReason::ModelContextWindowExceeded);
    for overflow in [refused, filled] {
        let (_server, agent) = start([overflow, summary(), done()]).await;
        let (events, answer) = watch(&mut agent.with_history(ending_in_a_result(15_000)), "Go on").await;
        assert_eq!((answer.unwrap().text(), shrinkages(&events)), ("Done".into(), vec![true]));
    }
}

#[tokio::test]
async fn a_prompt_that_can_never_fit_is_a_clear_stop_and_does_not_wedge_the_agent() {
    let (server, mut agent) = small_window([]).await;
    let error = agent.run("word ".repeat(20_000)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ContextFull);
    assert!(error.to_string().starts_with("the conversation does not fit the window of 8192 tokens"));
    server.push(summary());
    server.push(done());
    assert_eq!(agent.run("Something shorter").await.unwrap().text(), "Done");
}
