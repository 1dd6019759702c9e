use antiphon_protocol::{ApiError, StopReason};

use crate::*;

#[test]
fn it_fixes_a_failing_test() {
    let scene = Scene::new([
        call("todo", json!({"items": [{"text": "Fix add", "status": "active"}]})),
        bash("sh test.sh"),
        Reply::new()
            .says("Looking.")
            .calls("grep", json!({"pattern": r"add\("}))
            .calls("read", json!({"path": "add.sh"})),
        call("edit", json!({"path": "add.sh", "old": "$1 - $2", "new": "$1 + $2"})),
        bash("sh test.sh"),
        done(),
    ]);
    let source = "add() { echo $(($1 - $2)); }\n";
    scene.write("add.sh", source);
    scene.write("test.sh", ". ./add.sh; [ $(add 2 2) = 4 ] && echo pass || { echo fail >&2; exit 1; }\n");
    scene.write("AGENTS.md", "\u{feff}Run test.sh.\r\n");
    let ended = scene.succeed(&["--allow", "write", "--allow-command", "sh test.sh", "Fix the test"]);

    let found = format!("add.sh:1:{source}");
    assert_eq!(
        scene.results(),
        ["0 of 1 done.", "!fail\nExit code 1", &found, source, "Saved add.sh.", "pass\n"]
    );
    let requests = scene.server.requests();
    let system = &requests[0].system()[0];
    assert!(
        system.as_text().unwrap().ends_with("AGENTS.md says:\nRun test.sh.") && system.marker().is_some()
    );
    assert!(requests.iter().all(|it| it.system == requests[0].system && it.tools == requests[0].tools));
    for shown in ["[>] Fix add", "Looking.", "● bash sh test.sh\n  pass", "% cached", " · $0.0"] {
        assert!(ended.stderr.contains(shown), "{shown} is not in {}", ended.stderr);
    }
}

#[test]
fn a_subagent_starts_afresh_under_the_same_permissions() {
    let task = call("task", json!({"task": "Find the word"}));
    let reading = bash("touch ran").calls("read", json!({"path": "notes"}));
    let scene = Scene::new([task, reading, Reply::new().says("It is heron."), done()]);
    scene.write("notes", "heron");
    let ended = scene.succeed(&["Delegate"]);
    let inner = &scene.server.requests()[1];
    assert_eq!((inner.messages.len(), inner.messages[0].content.text()), (1, "Find the word".into()));
    assert_eq!(tool_names(inner), "bash edit glob grep read write");
    assert_eq!((scene.results(), scene.path("ran").exists()), (vec!["It is heron.".into()], false));
    assert!(ended.stderr.contains("\n  ● read notes\n    heron\n"), "{}", ended.stderr);
}

#[test]
fn a_command_is_bounded_in_time_and_output_and_leaves_nothing_running() {
    let endless = call("bash", json!({"command": "yes", "timeout": 1}));
    let scene = Scene::with_window(8192, [endless, bash("sleep 60 & echo $! >pid; cat; echo ok"), done()]);
    scene.succeed(&["--allow", "bash", "Go"]);
    let results = scene.results();
    assert!(results[0].len() < 4300 && results[0].contains(" bytes left out]\n"));
    assert!(results[0].ends_with("y\nKilled after 1 s. It may have had effects."));
    assert_eq!(results[1], "ok\n");
    scene.assert_killed();
}

#[test]
fn a_small_window_gets_few_tools_unless_the_user_picks() {
    let cases = [
        (8192, &[][..], "bash edit read"),
        (8192, &["--tools", "grep,task"], "grep task"),
        (200_000, &["--context", "8192"], "bash edit read"),
        (200_000, &["--tools", ""], ""),
        (200_000, &[], "bash edit glob grep read task todo write"),
    ];
    for (window, flags, tools) in cases {
        let scene = Scene::with_window(window, [done()]);
        scene.succeed(&[flags, &["Hi"]].concat());
        assert_eq!(tool_names(&scene.server.requests()[0]), tools);
    }
}

#[test]
fn the_exit_code_and_the_last_json_line_say_how_it_ended() {
    let cases = [
        (done(), 0, "answered"),
        (Reply::refused(ApiError::invalid("No"), None), 1, "failed"),
        (done().stops(StopReason::MaxTokens), 3, "incomplete"),
        (bash("ls"), 4, "limit"),
    ];
    for (reply, code, status) in cases {
        let ended = Scene::new([reply]).run(&["--json", "--max-turns", "1", "Hi"]);
        let lines: Vec<Value> =
            ended.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let end = lines.last().unwrap();
        assert_eq!((ended.code, &end["type"], &end["status"]), (code, &json!("end"), &json!(status)));
        assert_eq!((end["denied"] == 1, ended.stderr.as_str()), (status == "limit", ""));
    }
}

#[test]
fn bad_settings_are_named_before_anything_is_sent() {
    let scene = Scene::new([]);
    let cases = [
        (&[" "][..], "give a task"),
        (&["--tools", "reed", "Hi"], "tools: \"reed\" is not one of bash, edit"),
        (&["--max-cost", "NaN", "Hi"], "max-cost must be above 0"),
        (&["--continue"], "this folder has no conversation"),
        (&["--resume", "lost", "Hi"], "\"lost\" is neither a file nor in "),
    ];
    for (arguments, message) in cases {
        let ended = scene.run(arguments);
        assert!(ended.code == 1 && ended.stderr.starts_with(&format!("error: {message}")), "{ended:?}");
    }
    assert!(scene.server.received().is_empty());
}

#[test]
fn without_a_server_the_one_that_serve_would_run_is_started_in_process() {
    // Bound but not listening, so that nothing else can be there.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let scene = Scene::new([]);
    scene.write("../script.json", r#"["From inside"]"#);
    scene.configure("[serve]\nscript = 'script.json'");
    for command in ["agent", "ask"] {
        let port = socket.local_addr().unwrap().port().to_string();
        let ended = finish(scene.bare(&[command, "Hi"]).env("ANTIPHON_PORT", port));
        assert_eq!((ended.code, ended.stdout.as_str()), (0, "From inside\n"), "{ended:?}");
    }
}

#[test]
fn a_small_model_is_held_to_one_call_and_told_what_to_do_with_a_file() {
    let scene = Scene::new([call("read", json!({"path": "notes"})), done()]);
    scene.write("notes", "heron");
    scene.succeed(&["--model", "script", "--context", "8192", "Go"]);
    let request = &scene.server.requests()[0];
    assert_eq!((request.temperature, request.max_tokens), (Some(0.0), Some(2048)));
    assert!(!request.tool_choice.as_ref().unwrap().allows_parallel());
    assert!(scene.results()[0].starts_with("Contents of notes:\nheron\nIf the user asked"));
}
