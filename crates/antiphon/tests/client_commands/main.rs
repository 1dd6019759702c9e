//! The client commands as a shell sees them, against the script backend.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod batch;

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use antiphon_protocol::{Block, StopReason, Turn};
use antiphon_server::{Reply, Script, ScriptServer};
use serde_json::{Value, json};

/// The binary with an empty environment, but for where a local server would be.
fn antiphon(port: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
    command.args(arguments).env_clear().env("ANTIPHON_PORT", port);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn port(server: &ScriptServer) -> &str {
    server.url().rsplit_once(':').unwrap().1
}

/// The exit code, stdout and stderr.
fn finish(command: &mut Command, stdin: &str) -> (i32, String, String) {
    let mut child = command.spawn().unwrap();
    // A command that fails early does not read it.
    let _ = child.stdin.take().unwrap().write_all(stdin.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn run(server: &ScriptServer, arguments: &[&str], stdin: &str) -> (i32, String, String) {
    finish(&mut antiphon(port(server), arguments), stdin)
}

#[tokio::test(flavor = "multi_thread")]
async fn ask_finds_the_local_server_and_keeps_usage_off_stdout() {
    let server = Script::new().says("Blue.").serve().await.unwrap();
    let (code, stdout, stderr) =
        run(&server, &["ask", "-s", "Be brief.", "What colour?"], "\u{feff}The sky\n");
    assert_eq!((code, stdout.as_str()), (0, "Blue.\n"));
    let request = &server.requests()[0];
    assert_eq!(request.messages, [Turn::user("The sky\n\nWhat colour?")]);
    assert_eq!(request.system(), [Block::text("Be brief.")]);

    let (_, count, _) = run(&server, &["count", "-s", "Be brief.", "What colour?"], "The sky");
    let tokens: u32 = count.trim().parse().unwrap();
    let cost = f64::from(tokens * 2 + 2 * 10) / 1e6;
    assert_eq!(stderr, format!("claude-sonnet-5-6: {tokens} tokens in, 2 out, ${cost:.6}\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn ask_sends_files_ahead_of_the_question_and_the_schema_as_it_is() {
    let server = Script::new().says("{}").serve().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let schema = json!({"type": "object", "additionalProperties": false});
    std::fs::write(folder.path().join("schema.json"), format!("\u{feff}{schema}\r\n")).unwrap();
    std::fs::write(folder.path().join("a.txt"), "猫").unwrap();
    let mut command =
        antiphon(port(&server), &["ask", "-q", "-f", "a.txt", "--schema", "schema.json", "What?"]);
    assert_eq!(finish(command.current_dir(&folder), ""), (0, "{}\n".into(), String::new()));
    let request = &server.requests()[0];
    assert_eq!(
        request.messages,
        [Turn::user(["<file name=\"a.txt\">\n猫\n</file>\n", "What?"].map(Block::text))]
    );
    assert_eq!(request.output_schema(), Some(&schema));
}

#[tokio::test(flavor = "multi_thread")]
async fn escape_codes_from_the_server_reach_neither_stream() {
    let text = "\x1b]0;title\x07\u{9b}2J";
    let refusal = Reply::refused(antiphon_protocol::ApiError::invalid(text), None);
    let server = Script::new().says(text).says(text).then(refusal).serve().await.unwrap();
    assert_eq!(run(&server, &["ask", "Hi"], "").1, "␛]0;title␇�2J\n");
    let json = run(&server, &["ask", "--json", "Hi"], "").1;
    assert!(json.is_ascii() && !json.contains('\x1b'));
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["content"][0]["text"], text);
    assert!(
        run(&server, &["ask", "Hi"], "")
            .2
            .starts_with("error: 400 invalid_request_error: ␛]0;title␇�2J (request")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_that_is_not_whole_does_not_exit_with_zero() {
    let half = Reply::new().says("Half");
    let endings =
        [half.clone().stops(StopReason::MaxTokens), half.clone().stops(StopReason::Refusal), half.cut()];
    let server = endings.into_iter().fold(Script::new(), Script::then).serve().await.unwrap();
    for (code, why) in
        [(3, "warning: the answer was cut off"), (3, "warning: the model refused"), (1, "error: the")]
    {
        let outcome = run(&server, &["ask", "-q", "Hi"], "");
        assert_eq!((outcome.0, outcome.1.as_str()), (code, "Half\n"));
        assert!(outcome.2.starts_with(why), "{outcome:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_leaves_early_ends_ask_quietly() {
    let server = Script::new().says("word ".repeat(40_000)).serve().await.unwrap();
    let mut child = antiphon(port(&server), &["ask", "--max-tokens", "99999", "Hi"])
        .stdin(Stdio::null())
        .spawn()
        .unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 4]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[tokio::test(flavor = "multi_thread")]
async fn send_changes_nothing_and_folds_a_stream() {
    let server = Script::new().says("Hello").serve().await.unwrap();
    let turns = [Turn::user("Hi")];
    let body =
        json!({"stream": true, "messages": turns, "max_tokens": 9, "model": "claude-haiku-4-5", "new": null});
    let flags = ["send", "-", "--api-version", "2026-10-21", "--beta", "new-2027-01-01,other-2027-01-01"];
    let (code, stdout, _) = run(&server, &flags, &body.to_string());
    assert_eq!(
        (code, serde_json::from_str::<Value>(&stdout).unwrap()["content"][0]["text"].clone()),
        (0, json!("Hello"))
    );
    let received = &server.received()[0];
    assert_eq!(received.body.to_string(), body.to_string());
    assert_eq!(
        [&received.headers["anthropic-version"], &received.headers["anthropic-beta"]],
        [flags[3], flags[5]]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn count_takes_the_body_that_send_would() {
    let server = Script::new().says("Hello").serve().await.unwrap();
    let body =
        json!({"model": "claude-haiku-4-5", "max_tokens": 9, "stream": true, "messages": [Turn::user("Hi")]});
    let message: Value = serde_json::from_str(&run(&server, &["send", "-"], &body.to_string()).1).unwrap();
    let count = run(&server, &["count", "--request", "-"], &body.to_string()).1;
    assert_eq!(count, format!("{}\n", message["usage"]["input_tokens"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_goes_to_the_configured_server_and_never_to_the_local_one() {
    let local = Script::new().serve().await.unwrap();
    let configured = Script::new().says("From the variable").serve().await.unwrap();
    let flagged = Script::new().says("From the flag").serve().await.unwrap();
    let settings = [("ANTHROPIC_API_KEY", "dummy"), ("ANTHROPIC_BASE_URL", configured.url())];
    let ask =
        |flags: &[&str]| finish(antiphon(port(&local), &["ask", "Hi"]).args(flags).envs(settings), "").1;
    assert_eq!([ask(&[]), ask(&["--base-url", flagged.url()])], ["From the variable\n", "From the flag\n"]);
    assert!(local.received().is_empty());
}

#[test]
fn without_a_server_a_command_says_how_to_start_one() {
    // Bound but not listening, so that nothing else can be there.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port().to_string();
    for arguments in [["count", "Hi"], ["send", "-"]] {
        let (code, _, stderr) = finish(&mut antiphon(&port, &arguments), "");
        let advice =
            format!("error: no server is running on 127.0.0.1:{port}. Start one with `antiphon serve`");
        assert!(code == 1 && stderr.starts_with(&advice), "{stderr}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_input_is_named_and_nothing_is_sent() {
    let server = Script::new().serve().await.unwrap();
    let cases: [(&[&str], _, _); 4] = [
        (&["ask", " "], "\n", "error: give a prompt, or pipe one in"),
        (&["ask", "-f", "missing.png", "Hi"], "", "error: cannot read missing.png: "),
        (&["ask", "--schema", "-", "Hi"], "[]", "error: stdin is not a JSON Schema: "),
        (&["count", "--request", "-"], "{}", "error: stdin is not a request: missing field `model`"),
    ];
    for (arguments, stdin, why) in cases {
        let (code, _, stderr) = run(&server, arguments, stdin);
        assert!(code == 1 && stderr.starts_with(why), "{stderr}");
    }
    assert!(server.received().is_empty());
}

#[test]
fn completions_know_the_flags_and_the_version_is_the_crates() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let (code, script, _) = finish(&mut antiphon("", &["completions", shell]), "");
        assert!(code == 0 && script.contains("batch-size"), "{shell}");
    }
    let version = format!("antiphon {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(finish(&mut antiphon("", &["--version"]), ""), (0, version, String::new()));
}
