//! `antiphon keys` and `antiphon usage` beside a running server, and our client against its limits.

use std::fs;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use antiphon_client::Client;
use antiphon_protocol::Metadata;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Running, failure, home, serve};

fn antiphon(home: &TempDir, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
    command.args(words.split(' ')).env_clear().env("HOME", home.path());
    command.env("ANTIPHON_CONFIG", home.path().join("config.toml"));
    command
}

fn output(home: &TempDir, words: &str) -> String {
    let output = antiphon(home, words).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn json_lines(home: &TempDir, words: &str) -> Vec<Value> {
    output(home, words).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn url(server: &Running) -> &str {
    server.greeting[0].rsplit(' ').next().unwrap()
}

fn stop(mut server: Running) {
    Command::new("/bin/sh").args(["-c", &format!("kill {}", server.process.id())]).status().unwrap();
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn keys_are_created_listed_and_revoked_by_name_id_or_secret() {
    let home = home("data-dir = 'data'");
    let secret = output(&home, "keys create ci --workspace team --model a,b* --rpm 60 --otpm 9000");
    assert!(home.path().join("data/antiphon.db").exists());
    let server = Running::start(&mut serve(&home));
    assert_eq!(server.try_it(""), "error");
    assert_eq!(server.try_it(&output(&home, "keys create ops --admin")), "message");

    let listed = output(&home, "keys list");
    let ci = listed.lines().find(|line| line.contains(" ci ")).unwrap();
    let cells: Vec<_> = ci.split_whitespace().collect();
    assert_eq!([&cells[1..3], &cells[4..]].concat(), ["ci", "active", "team", "a,b*", "60", "-", "9000"]);

    let twin = output(&home, "keys create ci");
    assert!(failure(&mut antiphon(&home, "keys revoke ci")).contains(cells[0]));
    let unknown = failure(&mut antiphon(&home, &format!("keys revoke {secret}x")));
    assert!(unknown.starts_with("error: no key in ") && !unknown.contains(&secret), "{unknown}");
    for key in [cells[0], &twin, "ops"] {
        output(&home, &format!("keys revoke {key}"));
    }
    let revoked = json_lines(&home, "keys list --json").into_iter().filter(|key| key["revoked"].is_string());
    assert_eq!(revoked.count(), 3);
    for bad in ["a --rpm 0", "a --model *b", "a\nb", "a --workspace="] {
        assert_eq!(antiphon(&home, &format!("keys create {bad}")).output().unwrap().status.code(), Some(2));
    }
}

#[test]
fn a_secret_that_nobody_reads_is_a_failure() {
    let home = home("");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let error = failure(antiphon(&home, "keys create ci").stdout(writer));
    let id = json_lines(&home, "keys list --json")[0]["id"].as_str().unwrap().to_owned();
    assert!(error.starts_with(&format!("error: {id} was made, but its secret is lost")), "{error}");
}

#[test]
fn several_processes_can_create_and_share_one_database() {
    let home = home("");
    let start = |_| antiphon(&home, "keys create a").stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    for process in (0..8).map(start).collect::<Vec<_>>() {
        assert!(process.unwrap().wait().unwrap().success());
    }
    assert_eq!(json_lines(&home, "keys list --json").len(), 8);
}

#[test]
fn the_descriptor_limit_is_raised_as_far_as_it_may_be() {
    let home = home("");
    let mut command = Command::new("/bin/sh");
    let line = r#"ulimit -Sn 64; ulimit -Hn 1000; exec "$0" serve --config config.toml 2>log"#;
    command.args(["-c", line, env!("CARGO_BIN_EXE_antiphon")]).current_dir(&home);
    let server = Running::start(command.env_clear().env("HOME", home.path()));
    let address = url(&server).trim_start_matches("http://");
    let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert_eq!(server.try_it(""), "message");
    assert!(fs::read_to_string(home.path().join("log")).unwrap().contains("accepting 372 connections"));
}

#[test]
fn a_redis_url_is_never_quoted() {
    let home = home("");
    let missing = format!("redis+unix://{}/absent?pass=secret", home.path().display());
    for url in ["http://:secret@127.0.0.1", &missing] {
        let message = failure(&mut antiphon(&home, &format!("keys create a --redis {url}")));
        assert!(message.starts_with("error: Redis: ") && !message.contains("secret"), "{message}");
    }
}

#[tokio::test]
async fn usage_shows_priced_tokens_and_keeps_a_users_text_inert() {
    let home = home("[serve.prices.script]\ninput = 0\noutput = 500_000\ncache_read = 0");
    let secret = output(&home, "keys create app");
    let server = Running::start(&mut serve(&home));
    let user = "\x1b[2J\ntotal";
    let metadata: Metadata = serde_json::from_value(json!({"user_id": user})).unwrap();
    let call = Client::new(url(&server), &secret).unwrap().model("script").ask("Hi");
    let usage = call.with(|request| request.metadata = Some(metadata)).await.unwrap().usage;
    stop(server);

    let [row] = json_lines(&home, "usage --by key,user --json").try_into().unwrap();
    assert_eq!([&row["key_name"], &row["user"]], ["app", user]);
    assert_eq!(row["input_tokens"], usage.input_tokens);
    assert_eq!(row["dollars"], usage.output_tokens as f64 / 2.0);
    let table = output(&home, "usage --by user");
    assert!(table.lines().count() == 3 && table.contains(r"\u{1b}[2J\ntotal"), "{table}");
    assert_eq!(output(&home, "usage --until 2020-01-01"), "");
}

/// Each key has room for about three quarters of the calls, so the rest have to wait for its refill.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "waits half a minute for buckets to refill"]
async fn a_burst_from_our_client_succeeds_and_seldom_meets_a_429() {
    const CALLS: usize = 200;
    let home = home("");
    let script = json!([{"content": "word ".repeat(40), "delay_ms": 10, "times": 100_000}]);
    fs::write(home.path().join("script.json"), script.to_string()).unwrap();
    let limits = ["--rpm 150", "--itpm 40000", "--otpm 8000", "--rpm 160 --itpm 42000 --otpm 8400"];
    let cases = limits.into_iter().flat_map(|limits| [(limits, false), (limits, true)]);
    let bursts = cases.map(|(limits, streamed)| {
        let (folder, home) = (TempDir::new().unwrap(), &home);
        let data_dir = format!("--data-dir={}", folder.path().display());
        let secret = output(home, &format!("keys create load --admin {limits} {data_dir}"));
        (Running::start(serve(home).arg(data_dir)), folder, secret, limits, streamed)
    });
    let shares =
        bursts.collect::<Vec<_>>().into_iter().map(async |(server, _folder, secret, limits, streamed)| {
            let model = Client::new(url(&server), &secret).unwrap().model("script");
            let calls = (0..CALLS).map(async |n| {
                let call = model.ask("word ".repeat(100 + n));
                if streamed { call.stream().await?.finish().await } else { call.await }
            });
            let failed = join_all(calls).await.into_iter().filter(Result::is_err).count();
            let scrape = ["-s", "-H", &format!("x-api-key: {secret}"), &format!("{}/metrics", url(&server))];
            let page = Command::new("curl").arg("--noproxy").arg("*").args(scrape).output().unwrap().stdout;
            let page = String::from_utf8(page).unwrap();
            let count = |status| {
                let line = page.lines().find(|line| line.contains(&format!("status=\"{status}\"")));
                line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
            };
            let (served, refused): (usize, usize) = (count(200), count(429));
            println!("{limits}, streamed {streamed}: {served} served, {failed} failed, {refused} met a 429");
            failed == 0 && served == CALLS && refused * 20 < served + refused
        });
    assert_eq!(join_all(shares).await, [true; 8]);
}
