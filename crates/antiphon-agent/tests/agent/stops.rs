use antiphon_agent::ErrorKind;
use antiphon_agent::client::StopReason;
use antiphon_agent::client::protocol::ApiError;

use crate::*;

#[tokio::test]
async fn an_empty_reply_is_a_normal_end_and_leaves_the_history_valid() {
    for empty in [Reply::new(), Reply::new().thinks("Nothing to add.")] {
        let (server, mut agent) = start([calling("echo", &["x"]), empty]).await;
        assert_eq!(agent.run("Go").await.unwrap().text(), "");
        assert_eq!(agent.history().turns().len(), 3);
        assert_can_go_on(&server, &mut agent).await;
    }
}

#[tokio::test]
async fn a_reply_that_cannot_be_used_is_reported_and_dropped_and_its_calls_never_run() {
    let cases = [
        (Reply::new(), "refusal", ErrorKind::Refused),
        (calling("echo", &["x"]), "refusal", ErrorKind::Refused),
        (calling("echo", &["x"]), "schema_enforcement_failed", ErrorKind::Stopped),
        (calling("echo", &["x"]), "server_timeout", ErrorKind::Stopped),
        (calling("echo", &["x"]), "new_reason", ErrorKind::Stopped),
    ];
    for (reply, reason, kind) in cases {
        let (server, mut agent) = start([reply.stops(StopReason::from(reason))]).await;
        let error = agent.run("Go").await.unwrap_err();
        assert_eq!((error.kind(), error.reply().unwrap().stop_reason.clone()), (kind, Some(reason.into())));
        assert_eq!(agent.history().turns(), [Turn::user("Go")]);
        assert_can_go_on(&server, &mut agent).await;
    }
}

#[tokio::test]
async fn a_paused_turn_is_sent_back_with_no_new_user_turn() {
    for reason in [StopReason::PauseTurn, StopReason::Compaction] {
        let (server, _) = start([Reply::new().says("Searching").stops(reason), done()]).await;
        let mut agent = Agent::new(server.model().client().model("claude-haiku-4-5"));
        assert_eq!(agent.run("Go").await.unwrap().text(), "Done");
        let turns = server.requests().remove(1).messages;
        assert_eq!(turns.iter().map(|turn| turn.content.text()).collect::<Vec<_>>(), ["Go", "Searching"]);
    }
}

#[tokio::test]
async fn calls_in_a_reply_that_was_cut_off_never_run() {
    let (server, agent) = start([calling("echo", &["whole", &"long ".repeat(99)]).times(3)]).await;
    let mut agent = agent.with(|request| request.max_tokens = Some(20));
    let (events, outcome) = watch(&mut agent, "Go").await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Truncated);
    assert!(!events.iter().any(|event| matches!(event, Event::ToolCall { .. })));
    let told = results(&server.requests()[1].messages[2]);
    assert!(told.len() == 2 && told.iter().all(|it| it.starts_with("!Not run: the reply was cut off")));
    assert_can_go_on(&server, &mut agent).await;
}

#[tokio::test]
async fn an_answer_that_was_cut_off_is_an_error_and_can_be_continued() {
    let (server, mut agent) = start([Reply::new().says("Half").stops(StopReason::MaxTokens)]).await;
    let error = agent.run("Go").await.unwrap_err();
    assert_eq!((error.kind(), error.reply().unwrap().text()), (ErrorKind::Truncated, "Half".into()));
    assert_eq!(agent.history().turns()[1], Turn::assistant("Half"));
    assert_can_go_on(&server, &mut agent).await;
}

#[tokio::test]
async fn calls_run_even_if_the_server_says_end_turn() {
    let (server, mut agent) = start([calling("echo", &["x"]).stops(StopReason::EndTurn), done()]).await;
    agent.run("Go").await.unwrap();
    assert_eq!(results(&server.requests()[1].messages[2]), ["x"]);
}

#[tokio::test]
async fn a_repeated_call_is_warned_of_and_then_stopped() {
    let (server, mut agent) = start([calling("echo", &["x"]).times(50)]).await;
    let (events, outcome) = watch(&mut agent, "Go").await;
    let error = outcome.unwrap_err();
    assert_eq!(error.to_string(), "the model made the same call to `echo` 6 times in a row");
    let warnings: Vec<_> = events.into_iter().filter(|it| matches!(it, Event::Repeating { .. })).collect();
    assert_eq!(warnings, [Event::Repeating { times: 4 }, Event::Repeating { times: 5 }]);
    let requests = server.requests();
    assert_eq!(requests.len(), 6);
    assert!(requests[4].messages.last().unwrap().content.text().starts_with("You have made the same calls"));
}

#[tokio::test]
async fn turns_are_limited_by_default() {
    let (server, mut agent) = start((0..100).map(|n| calling("echo", &[["a", "b"][n % 2]]))).await;
    assert_eq!(agent.run("Go").await.unwrap_err().kind(), ErrorKind::TurnLimit);
    assert_can_go_on(&server, &mut agent).await;
}

#[tokio::test]
async fn spending_is_limited_by_default() {
    let dear = "[[model]]\nid = 'claude-sonnet-5-6'\nprices = { output = 1e6 }";
    let table = antiphon_agent::client::protocol::ModelTable::builtin().extended(dear).unwrap();
    let (server, _) =
        start([calling("echo", &["a"]), calling("echo", &["b"]), calling("echo", &["c"])]).await;
    let mut agent = Agent::new(server.model().client().clone().model_table(table).model("claude-sonnet-5-6"));
    assert_eq!(agent.run("Go").await.unwrap_err().kind(), ErrorKind::CostLimit);
    // Each reply is four tokens, at a dollar each.
    assert_eq!((agent.spent().requests, agent.spent().cost.floor()), (3, 12.0));
}

#[tokio::test]
async fn a_stream_that_breaks_is_taken_back_and_asked_for_again() {
    let broken = Reply::new().says("Half").fails(ApiError::overloaded("Busy"));
    let (_server, mut agent) = start([broken, done()]).await;
    let (events, _) = watch(&mut agent, "Go").await;
    let kinds: Vec<_> = events.iter().map(|event| json!(event)["type"].clone()).collect();
    assert_eq!(kinds, ["text", "retry", "text", "reply"]);
    assert_eq!(agent.history().turns(), [Turn::user("Go"), Turn::assistant("Done")]);
}

#[tokio::test]
async fn a_failed_request_can_be_resumed_without_running_tools_again() {
    let refused = Reply::refused(ApiError::invalid("No"), None);
    let (_server, mut agent) = start([calling("echo", &["x"]), refused, done()]).await;
    assert_eq!(agent.run("Go").await.unwrap_err().client().unwrap().status(), Some(400));
    assert_eq!(agent.resume().await.unwrap().text(), "Done");
    assert_eq!(agent.history().turns().len(), 4);
}
