//! `antiphon check`, run as a user runs it.
#![cfg(test)]

use std::process::Command;

use serde_json::{Value, json};

/// Runs `check` in a folder that holds `files`, and returns its exit code and output.
fn check(files: &[(&str, String)], args: &[&str]) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
    let output = command.env_clear().current_dir(&folder).arg("check").args(args).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn request(fields: Value) -> String {
    let mut body =
        json!({"model": "claude-opus-5", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::to_string_pretty(&body).unwrap()
}

fn marked(text: String) -> Value {
    json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}])
}

fn pair(next: Value, previous: Value) -> String {
    let (code, report) =
        check(&[("next", request(next)), ("previous", request(previous))], &["next", "previous"]);
    assert_eq!(code, 0, "{report}");
    report
}

#[test]
fn the_exit_code_is_the_verdict() {
    let files = [("good", request(json!({}))), ("bad", request(json!({"top_p": 0.5})))];
    let refusal = "refused: 400 invalid_request_error: `top_p` is deprecated for this model.\n";
    assert_eq!(check(&files, &["good"]).0, 0);
    assert_eq!(check(&files, &["bad"]), (1, refusal.into()));
    assert_eq!(check(&files, &["missing"]).0, 2);
    assert_eq!(check(&files, &["good", "bad"]).0, 2);
}

#[test]
fn a_retired_or_unknown_model_gets_the_general_rules_and_a_note() {
    for (model, why) in
        [("claude-sonnet-4-5", "is retired (404)"), ("\u{1b}[2Jnew", "is not in the model table")]
    {
        let (code, report) = check(&[("a", request(json!({"model": model, "top_p": 0.5})))], &["a"]);
        assert!(code == 0 && report.contains(why) && !report.contains('\u{1b}'), "{report}");
    }
}

#[test]
fn the_refusal_of_a_previous_request_cannot_steer_the_terminal() {
    let files = [("next", request(json!({}))), ("previous", request(json!({"\u{1b}[2J": 1})))];
    let (code, report) = check(&files, &["next", "previous"]);
    assert!(code == 2 && report.contains("would be refused") && !report.contains('\u{1b}'), "{report}");
}

#[test]
fn files_may_have_a_byte_order_mark_and_crlf() {
    let saved = |text: &str| format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n"));
    let table = saved("[[model]]\nid = 'claude-opus-5'\nmax_output_tokens = 8\n");
    let (code, report) =
        check(&[("a", saved(&request(json!({})))), ("t", table)], &["a", "--model-table", "t"]);
    assert!(code == 1 && report.contains("max_tokens: 9 > 8"), "{report}");
}

#[test]
fn thinking_from_a_local_model_would_be_refused() {
    let thinking =
        json!({"type": "thinking", "thinking": "", "signature": antiphon_protocol::signature::sign("Hm")});
    let user = json!({"role": "user", "content": "Hi"});
    let messages =
        json!([user, {"role": "assistant", "content": [thinking, {"type": "text", "text": "Hi"}]}, user]);
    let (code, report) = check(&[("a", request(json!({"messages": messages})))], &["a"]);
    assert!(code == 1 && report.contains("messages.1.content.0: Invalid `signature`"), "{report}");
}

#[test]
fn a_broken_prefix_is_shown_with_its_path_and_a_short_diff() {
    let system = |day| json!({"system": marked(format!("{0}Today is {day}. {0}", "Be brief. ".repeat(200)))});
    let report = pair(system("Tuesday"), system("Monday"));
    let expected = "\
accepted
tools: kept
system: lost from system.0.text
  - ...brief. Be brief. Be brief. Today is Monday. Be brief. Be brief. Be brief. B...
  + ...brief. Be brief. Be brief. Today is Tuesday. Be brief. Be brief. Be brief. B...
messages: lost
prompt: about 1310 tokens: 0 read, 1301 written, 9 uncached; about $0.0082
";
    let (forecast, miss) = report.split_once("miss: ").unwrap();
    assert_eq!(forecast, expected);
    assert!(miss.contains("system.0.text changed in the sentence at line 1, column 2000"), "{miss}");
}

#[test]
fn short_prefixes_and_distant_markers_are_warned_of() {
    let short = json!({"system": marked("Be brief.".into())});
    assert!(pair(short.clone(), short).contains("warning: The prefix up to system.0 is about 7 tokens"));

    let turns = |count: usize| {
        let turn = json!({"role": "user", "content": "word ".repeat(500)});
        json!({"messages": vec![turn; count], "cache_control": {"type": "ephemeral"}})
    };
    assert!(pair(turns(20), turns(1)).contains("read (up to messages.0.content.0)"));
    assert!(pair(turns(21), turns(1)).contains("Keep a marker on messages.0.content.0"));
}
