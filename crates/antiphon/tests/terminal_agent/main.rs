//! `agent` and `launch` as processes, against the script backend.

#![cfg(unix)]
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod conversations;
mod launch;
mod mcp;
mod safety;
mod work;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use antiphon_protocol::{ModelTable, Request};
use antiphon_server::{Reply, Script, ScriptServer};
use serde_json::{Value, json};

const KEY: &str = "dummy-secret";

/// A home, a working folder and a server, all the test's own.
struct Scene {
    top: tempfile::TempDir,
    server: ScriptServer,
    _runtime: tokio::runtime::Runtime,
}

#[derive(Debug)]
struct Ended {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Scene {
    fn new(replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::with_window(200_000, replies)
    }

    /// The server lists this window, and enforces it.
    fn with_window(tokens: u64, replies: impl IntoIterator<Item = Reply>) -> Self {
        let entry = format!("[[model]]\nid = 'claude-sonnet-5-6'\ncontext_window = {tokens}");
        let script = Script::new().models(ModelTable::builtin().extended(&entry).unwrap());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let server = runtime.block_on(replies.into_iter().fold(script, Script::then).serve()).unwrap();
        let scene = Self { top: tempfile::tempdir().unwrap(), server, _runtime: runtime };
        fs::create_dir(scene.path("")).unwrap();
        scene
    }

    /// From the working folder.
    fn path(&self, name: &str) -> PathBuf {
        self.top.path().join("work").join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn configure(&self, toml: &str) {
        self.write("../config.toml", toml);
    }

    /// With no key and no URL.
    fn bare(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
        command.args(arguments).current_dir(self.path("")).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", self.top.path().join("home"));
        command.env("ANTIPHON_PORT", self.server.url().rsplit_once(':').unwrap().1);
        command
            .envs(Some(("ANTIPHON_CONFIG", self.path("../config.toml"))).filter(|(_, path)| path.exists()));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.bare(&["agent"]);
        command.args(arguments).env("ANTHROPIC_BASE_URL", self.server.url()).env("ANTHROPIC_API_KEY", KEY);
        command
    }

    fn run(&self, arguments: &[&str]) -> Ended {
        finish(&mut self.command(arguments))
    }

    /// Runs to the answer that [`done`] gives.
    fn succeed(&self, arguments: &[&str]) -> Ended {
        let ended = self.run(arguments);
        assert_eq!(
            (ended.code, ended.stdout.as_str(), self.server.remaining()),
            (0, "Done\n", 0),
            "{ended:?}"
        );
        ended
    }

    /// The results in the last request; errors begin with `!`.
    fn results(&self) -> Vec<String> {
        let request = self.server.requests().pop().unwrap();
        let results = request.blocks().filter_map(|(_, block)| block.as_tool_result());
        let mark = |is_error| if is_error == Some(true) { "!" } else { "" };
        results.map(|it| format!("{}{}", mark(it.is_error), it.content.as_ref().unwrap().text())).collect()
    }

    /// Waits until the process whose id a command wrote to `pid` is dead.
    fn assert_killed(&self) {
        let pid = fs::read_to_string(self.path("pid")).unwrap();
        eventually(|| {
            let state = Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap().stdout;
            state.trim_ascii().first().is_none_or(|state| *state == b'Z')
        });
    }
}

fn finish(command: &mut Command) -> Ended {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ended { code: output.status.code().unwrap(), stdout, stderr }
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn call(tool: &str, input: Value) -> Reply {
    Reply::new().calls(tool, input)
}

fn bash(command: &str) -> Reply {
    call("bash", json!({"command": command}))
}

fn done() -> Reply {
    Reply::new().says("Done")
}

fn tool_names(request: &Request) -> String {
    request.tools().iter().filter_map(|tool| tool.name()).collect::<Vec<_>>().join(" ")
}
