use antiphon_agent::client::{Request, Usage};
use antiphon_agent::{History, MissCause, Tool};

use crate::*;

fn long_system() -> String {
    "Answer with care. ".repeat(200)
}

fn usages(events: &[Event]) -> Vec<&Usage> {
    events
        .iter()
        .filter_map(|it| if let Event::Reply { message, .. } = it { Some(&message.usage) } else { None })
        .collect()
}

fn misses(events: &[Event]) -> Vec<MissCause> {
    events
        .iter()
        .filter_map(|it| if let Event::CacheMiss { cause, .. } = it { Some(*cause) } else { None })
        .collect()
}

fn assert_each_reads_the_last(usages: &[&Usage]) {
    /// They open the reply, so they come after any marker.
    const UNCACHEABLE_TOKENS: u64 = 4;

    for pair in usages.windows(2) {
        assert_eq!(pair[1].cache_read(), pair[0].prompt_tokens() - UNCACHEABLE_TOKENS);
    }
}

/// The request's bytes without markers, up to where the next request would go on.
fn bytes(request: &Request) -> String {
    let prompt = json!([request.tools, request.system, request.messages]).to_string();
    prompt.replace(r#","cache_control":{"type":"ephemeral"}"#, "").trim_end_matches(']').to_owned()
}

#[tokio::test]
async fn thirty_turns_read_every_earlier_turn_from_the_cache() {
    let turn = |n: usize| Reply::new().thinks("Next.").calls("echo", json!({"text": format!("Step {n}")}));
    let (server, agent) = start((0..29).map(turn).chain([done()])).await;
    let (events, answer) = watch(&mut agent.system(long_system()), "Go").await;
    answer.unwrap();

    let usages = usages(&events);
    assert_eq!((usages.len(), misses(&events)), (30, vec![]));
    assert_each_reads_the_last(&usages);
    for pair in server.requests().windows(2) {
        assert!(bytes(&pair[1]).starts_with(&bytes(&pair[0])));
    }
}

#[tokio::test]
async fn a_turn_longer_than_the_look_back_still_hits() {
    let long = (0..15)
        .fold(Reply::new(), |reply, n| reply.says("And").calls("echo", json!({"text": n.to_string()})));
    let (_server, mut agent) = start([long, done()]).await;
    let (events, _) = watch(&mut agent, &long_system()).await;
    assert_each_reads_the_last(&usages(&events));
}

#[tokio::test]
async fn a_resumed_history_hits_whatever_the_order_of_tools_and_names_what_changed() {
    let cases = [
        ("Time: 1", ["b", "a"], vec![]),
        ("Time: 2", ["a", "b"], vec![MissCause::System]),
        ("Time: 1", ["a", "c"], vec![MissCause::Tools]),
    ];
    for (clock, names, expected) in cases {
        let (server, _) = start([done().thinks("Hm.").says("!").times(2)]).await;
        let agent = |clock: &str, names: [&str; 2]| {
            let tools = names.map(|name| Tool::new(name, echo));
            Agent::new(server.model()).system(long_system() + clock).tools(tools)
        };
        let mut first = agent("Time: 1", ["a", "b"]);
        first.run("Go").await.unwrap();
        let saved: History = serde_json::from_value(json!(first.history())).unwrap();
        let (events, answer) = watch(&mut agent(clock, names).with_history(saved), "Again").await;
        answer.unwrap();
        assert_eq!(misses(&events), expected, "{clock} {names:?}");
    }
}
