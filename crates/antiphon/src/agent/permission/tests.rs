use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use super::*;

/// A working folder with links that lead out of it, and a config file inside it.
fn gate(allow: &[Grant]) -> (tempfile::TempDir, Gate) {
    let top = tempfile::tempdir().unwrap();
    let root = top.path().join("work");
    fs::create_dir_all(root.join("src")).unwrap();
    fs::write(root.join("a.txt"), "one\n").unwrap();
    fs::write(top.path().join("secret"), "hush\n").unwrap();
    for (target, link) in [("../secret", "link"), ("..", "up"), ("../new", "dangling"), ("a.txt", "near")] {
        symlink(target, root.join(link)).unwrap();
    }
    let folder = Folder::new(&root, [root.join("config.toml")]).unwrap();
    let allow_command = Some(vec!["make test".into()]);
    let config = Config { allow: Some(allow.to_vec()), allow_command, ..Config::default() };
    (top, Gate::new(folder.into(), &config))
}

fn check(gate: &Gate, tool: &str, input: Value) -> Verdict {
    gate.check(&ToolUse { name: tool.into(), input, ..ToolUse::default() })
}

/// `free`, `denied`, or what `--allow` would need.
fn outcome(gate: &Gate, tool: &str, input: Value) -> &'static str {
    match check(gate, tool, input) {
        Verdict::Settled(Approval::Allow) => "free",
        Verdict::Settled(Approval::Deny(_)) => "denied",
        Verdict::Ask(question) => question.need.grants().1,
    }
}

#[test]
fn reading_is_free_only_where_the_path_really_ends_inside() {
    let (_top, gate) = gate(&[]);
    let inside = ["a.txt", "near", "src/../a.txt", "up/work/a.txt", "missing/file", ""];
    let outside = ["../secret", "link", "up/secret", "src/../../secret", "../work2/x", "/", "config.toml"];
    let unclear = ["dangling", "dangling/x", "missing/../../secret", "a\0b"];
    for (paths, expected) in [(&inside[..], "free"), (&outside, "outside"), (&unclear, "denied")] {
        for (path, tool) in paths.iter().flat_map(|path| ["read", "grep", "glob"].map(|tool| (path, tool))) {
            assert_eq!(
                outcome(&gate, tool, json!({"path": path, "pattern": "x"})),
                expected,
                "{tool} {path}"
            );
        }
    }
}

#[test]
fn leave_to_write_stops_at_the_folder_and_at_files_that_start_programs() {
    let (_top, gate) = gate(&[Grant::Write]);
    let writing = |path| outcome(&gate, "write", json!({"path": path, "content": ""}));
    assert_eq!(["a.txt", "new/b.txt", ".gitignore"].map(writing), ["free"; 3]);
    let guarded = ["link", "up/new", ".git/hooks/pre-commit", "src/.GIT/config", "config.toml"];
    assert_eq!(guarded.map(writing), ["write,outside"; 5]);
    assert_eq!(writing("dangling"), "denied");
}

#[test]
fn an_allowed_command_is_matched_to_the_letter() {
    let (_top, gate) = gate(&[Grant::Write, Grant::Outside, Grant::Mcp]);
    let running = |command| outcome(&gate, "bash", json!({"command": command}));
    assert_eq!(["make test", "make test; ls", "make"].map(running), ["free", "bash", "bash"]);
}

#[test]
fn always_to_reading_a_path_is_not_leave_to_change_it() {
    let (_top, mut gate) = gate(&[Grant::Write]);
    let input = json!({"path": "link", "content": ""});
    let Verdict::Ask(question) = check(&gate, "read", input.clone()) else { panic!() };
    gate.always_allow(question);
    assert_eq!(["read", "write"].map(|tool| outcome(&gate, tool, input.clone())), ["free", "write,outside"]);
}

#[test]
fn a_failed_edit_tells_nothing_about_a_file_outside() {
    let (_top, gate) = gate(&[]);
    let editing = |(path, old)| outcome(&gate, "edit", json!({"path": path, "old": old, "new": "x"}));
    let edits = [("a.txt", "one"), ("a.txt", "two"), ("link", "hush"), ("link", "two")];
    assert_eq!(edits.map(editing), ["write", "denied", "write,outside", "write,outside"]);
}

#[test]
fn any_other_tool_needs_leave() {
    assert_eq!(outcome(&gate(&[]).1, "files__read", json!({})), "mcp");
    assert_eq!(outcome(&gate(&[Grant::All]).1, "files__read", json!({})), "free");
}
