use std::fs;

use antiphon_client::protocol::{Tool, ToolUse};

use super::*;
use crate::ErrorKind;

fn call(id: &str) -> Block {
    Block::tool_use(id, "f", json!({}))
}

fn result(id: &str) -> Step {
    Step::Result(Block::tool_result(id, "猫").as_tool_result().unwrap().clone())
}

/// A run of three calls, one after another.
fn steps() -> Vec<Step> {
    let mut steps =
        vec![Step::Turn(Turn::user("Go")), Step::Turn(Turn::assistant(["a", "b", "c"].map(call)))];
    steps.extend(["a", "b", "c"].into_iter().flat_map(|id| [Step::Started(id.into()), result(id)]));
    steps
}

fn saved(steps: impl IntoIterator<Item = Step>) -> (tempfile::TempDir, std::path::PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.jsonl");
    let mut history = History::open(&path).unwrap();
    steps.into_iter().for_each(|step| history.record(step).unwrap());
    (folder, path)
}

/// Each turn's results answer exactly the calls of the turn before it, in order.
fn assert_paired(turns: &[Turn]) {
    let mut calls: Vec<&ToolUse> = Vec::new();
    for turn in turns {
        let results = turn.content.iter().filter_map(Block::as_tool_result);
        assert!(results.map(|it| &it.tool_use_id).eq(calls.iter().map(|it| &it.id)), "{turns:?}");
        assert!(!turn.content.is_empty());
        calls = turn.content.iter().filter_map(Block::as_tool_use).collect();
    }
    assert!(calls.is_empty(), "{turns:?}");
}

#[test]
fn after_a_crash_in_the_second_call_each_call_says_how_far_it_got() {
    let (_folder, path) = saved(steps().into_iter().take(5));
    let results = [
        Block::tool_result("a", "猫"),
        Block::tool_error("b", NEVER_FINISHED),
        Block::tool_error("c", NEVER_STARTED),
    ];
    assert_eq!(History::open(path).unwrap().turns()[2..], [Turn::user(results)]);
}

#[test]
fn a_file_cut_at_any_byte_loads_valid_and_can_be_written_on() {
    let (_folder, path) = saved(steps());
    let bytes = fs::read(&path).unwrap();
    let first_line = bytes.iter().position(|byte| *byte == b'\n').unwrap();
    for end in first_line..=bytes.len() {
        fs::write(&path, &bytes[..end]).unwrap();
        let mut history = History::open(&path).unwrap();
        history.record(Step::Turn(Turn::user("Next"))).unwrap();
        let turns = history.turns().to_vec();
        assert_paired(&turns);
        drop(history);
        assert_eq!(History::open(&path).unwrap().turns(), turns, "cut at {end}");
    }
}

#[test]
fn a_file_that_an_editor_saved_reads_the_same() {
    let (_folder, path) = saved(steps());
    let clean = History::open(&path).unwrap().turns().to_vec();
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, format!("\u{feff}\r\n{}", text.trim_end().replace('\n', "\r\n\r\n"))).unwrap();
    assert_eq!(History::open(&path).unwrap().turns(), clean);
}

#[test]
fn other_files_are_refused_by_name_and_left_alone() {
    let (_folder, path) = saved([]);
    let cases = [
        ("my notes", "this is not an agent's history"),
        ("{\"antiphon_history\":2}\n", "this history has version 2, and only version 1 can be read"),
        ("{\"antiphon_history\":1}\n{\"turn\":7}\n", "line 2 is not a step of a history"),
    ];
    for (text, why) in cases {
        fs::write(&path, text).unwrap();
        let error = History::open(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::History);
        assert!(error.to_string().starts_with(&format!("{}: {why}", path.display())), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn a_file_is_private_and_has_one_writer() {
    let (_folder, path) = saved([]);
    let _first = History::open(&path).unwrap();
    assert!(History::open(&path).unwrap_err().to_string().ends_with("another agent has it open"));
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(&path).unwrap()) & 0o777, 0o600);
}

#[test]
fn any_jumble_of_turns_is_repaired_and_then_survives_a_round_trip() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut ids = 0..;
        let turns = (0..random.usize(..8)).map(|_| {
            let is_user = random.bool();
            let blocks = (0..random.usize(..4)).map(|_| match (is_user, random.u8(..4)) {
                (_, 0) => Block::text(if random.bool() { " " } else { "Hi" }),
                (true, _) => Block::tool_result(random.u8(..6).to_string(), "ok"),
                (false, 1) => Block::thinking("", "signature"),
                (false, _) => call(&ids.next().unwrap().to_string()),
            });
            Turn::new(if is_user { Role::User } else { Role::Assistant }, blocks.collect::<Vec<_>>())
        });
        let history = History::from(turns.collect::<Vec<_>>());
        assert_paired(history.turns());
        let json = serde_json::to_string(&history).unwrap();
        assert_eq!(serde_json::to_string(&serde_json::from_str::<History>(&json).unwrap()).unwrap(), json);
    }
}

#[test]
fn thinking_is_dropped_when_the_tools_that_it_was_signed_under_change() {
    let preamble = |tools| Step::Preamble(Request { tools, ..Request::default() }.into());
    let reply = Turn::assistant([Block::thinking("", "signature"), Block::text("Hi")]);
    let mut history = History::replay([preamble(None), Step::Turn(reply.clone()), preamble(None)]);
    assert_eq!(history.turns(), [reply]);
    history.apply(preamble(Some(vec![Tool::new("f", "", json!({}))])));
    assert_eq!(history.turns(), [Turn::assistant("Hi")]);
}
