//! `antiphon serve` as a process: its settings, its greeting and its end.
#![cfg(unix)]
#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod accounts;

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// A home folder with a script and a config file that names it.
fn home(settings: &str) -> TempDir {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("script.json"), r#"["Hello."]"#).unwrap();
    let config = format!("\u{feff}[serve]\r\nscript = 'script.json'\r\nport = 0\r\n{settings}");
    fs::write(home.path().join("config.toml"), config).unwrap();
    home
}

fn serve(home: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
    command.arg("serve").env_clear().env("HOME", home.path());
    command.env("ANTIPHON_CONFIG", home.path().join("config.toml"));
    command
}

struct Running {
    process: Child,
    greeting: Vec<String>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { greeting: lines.take(3).map(Result::unwrap).collect(), process }
    }

    fn try_it(&self, key: &str) -> Value {
        self.curl(key)["type"].take()
    }

    /// Runs the greeting's curl line.
    fn curl(&self, key: &str) -> Value {
        let mut shell = Command::new("/bin/sh");
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("ANTIPHON_API_KEY", key);
        let output = shell.args(["-c", &self.greeting[2]]).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_greeting_works_and_sigterm_ends_the_server_cleanly() {
    let home = home("");
    let mut server = Running::start(&mut serve(&home));
    assert!(server.greeting[0].starts_with("Serving script at http://127.0.0.1:"));
    assert_eq!(server.try_it(""), "message");
    Command::new("/bin/sh").args(["-c", &format!("kill {}", server.process.id())]).status().unwrap();
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file_and_no_key_is_printed() {
    let home = home("api-key = 'secret-in-file'");
    let keys = ["secret-in-file", "secret-in-variable", "secret-in-flag"];
    for sources in 1..=3 {
        let mut command = serve(&home);
        command.envs((sources >= 2).then_some(("ANTIPHON_API_KEY", keys[1])));
        command.args((sources == 3).then(|| format!("--api-key={}", keys[2])));
        let server = Running::start(&mut command);
        let accepted: Vec<_> = keys.into_iter().filter(|key| server.try_it(key) == "message").collect();
        assert_eq!(accepted, [keys[sources - 1]]);
        assert!(!server.greeting.concat().contains("secret"));
    }
}

#[test]
fn the_address_is_refused_before_any_model_is_looked_for() {
    let (home, taken) = (home(""), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port().to_string();
    let busy = failure(serve(&home).args(["--model", "./absent.gguf", "--port", &port]));
    assert!(busy.starts_with(&format!("error: cannot listen on 127.0.0.1 port {port}: ")), "{busy}");
    let exposed = failure(serve(&home).args(["--model", "./absent.gguf", "--host", "0.0.0.0"]));
    assert!(exposed.ends_with("so the server needs an API key\n"), "{exposed}");
}

#[test]
fn a_faulty_file_is_named() {
    assert!(failure(&mut serve(&home("prot = 1"))).contains("config.toml: line 4: unknown field `prot`"));
    assert!(failure(&mut serve(&home("model-table = 'absent.toml'"))).contains("absent.toml: No such file"));
}

#[test]
fn one_file_mixes_every_kind_of_upstream_and_a_key_comes_only_from_where_it_says() {
    let upstream_home = home("api-key = 'upstreams'");
    let upstream = Running::start(&mut serve(&upstream_home));
    let url = upstream.greeting[0].rsplit(' ').next().unwrap();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let home = home(&format!(
        "routes = {{ script = ['engine', 'on-bedrock', 'on-vertex', 'relayed'] }}
         openai = 'http://{closed}/v1'
         [[serve.anthropic]]
         url = '{url}'
         key = {{ file = 'key.txt' }}
         models = {{ relayed = 'script' }}
         [[serve.bedrock]]
         region = 'us-east-1'
         url = 'http://{closed}'
         key = {{ env = 'CLOUD_KEY' }}
         models = {{ on-bedrock = 'claude-sonnet-5-6' }}
         [[serve.vertex]]
         region = 'global'
         project = 'p'
         url = 'http://{closed}/v1'
         key = {{ env = 'CLOUD_KEY' }}
         models = {{ on-vertex = 'claude-sonnet-5-6' }}"
    ));
    fs::write(home.path().join("key.txt"), "\u{feff}upstreams\r\n").unwrap();
    assert_eq!(failure(&mut serve(&home)), "error: bedrock: CLOUD_KEY is not set\n");
    let server = Running::start(serve(&home).env("CLOUD_KEY", "dummy"));
    assert_eq!([server.try_it(""), server.try_it("")], ["message", "error"], "the upstream has one reply");

    let keyless =
        Running::start(serve(&home).args(["--anthropic", url]).env("ANTHROPIC_API_KEY", "upstreams"));
    assert_eq!(keyless.curl("")["error"]["type"], "authentication_error");
}
