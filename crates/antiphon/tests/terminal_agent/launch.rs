//! With a `claude` that prints what it was given.

use std::os::unix::fs::PermissionsExt;

use crate::*;

/// The arguments after `--settings FILE`, and that file's `env`.
fn launch(window: u64, arguments: &[&str]) -> (Vec<String>, Value) {
    let scene = Scene::with_window(window, []);
    scene.write("../bin/claude", "#!/bin/sh\ncat \"$2\"; shift 2; printf '\\n%s' \"$@\"; env >&2; exit 7\n");
    fs::set_permissions(scene.path("../bin/claude"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = scene.bare(&[&["launch", "claude"], arguments].concat());
    command.env("PATH", format!("{}:/usr/bin:/bin", scene.path("../bin").display()));
    let secrets =
        ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS"];
    let Ended { code, stdout, stderr } = finish(command.envs(secrets.map(|name| (name, KEY))));

    assert!(code == 7 && !stdout.contains(KEY) && !stderr.contains(KEY), "{stdout}{stderr}");
    assert!(stderr.contains(&format!("\nANTHROPIC_BASE_URL={}\n", scene.server.url())));
    assert!(!scene.path("../home").exists(), "nothing of the user's was written");
    let mut lines = stdout.lines().map(String::from);
    let mut settings: Value = serde_json::from_str(&lines.next().unwrap()).unwrap();
    (lines.collect(), settings["env"].take())
}

#[test]
fn a_large_window_gets_the_whole_program_and_is_told_its_size() {
    let (arguments, env) = launch(131_072, &["-p", "Hi there", "--help"]);
    assert_eq!(arguments, ["--permission-mode=manual", "-p", "Hi there", "--help"]);
    assert_eq!(
        [&env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], &env["ANTHROPIC_MODEL"]],
        ["131072", "claude-sonnet-5-6"]
    );
}

#[test]
fn a_small_window_gets_the_small_form_but_for_what_the_user_chose() {
    let own = ["--permission-mode", "plan", "--system-prompt=Mine"];
    let (arguments, env) = launch(8192, &own);
    assert_eq!(arguments, [&["--bare", "--tools=Read,Edit,Bash"][..], &own].concat());
    assert_eq!([&env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], &env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]], ["", "1024"]);
}

#[test]
fn a_missing_program_is_named() {
    let scene = Scene::new([]);
    let ended = finish(scene.bare(&["launch", "claude"]).env("PATH", scene.path("")));
    assert!(ended.code == 1 && ended.stderr.contains("error: `claude` is not on the PATH"), "{ended:?}");
}
