//! `antiphon batch` against the real server, behind a network that loses what it is told to.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use antiphon_client::Client;
use antiphon_server::{Reply, Script};
use axum::body::Body;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::{antiphon, finish};

/// What becomes of a submission.
enum Fate {
    Delivered,
    Refused(StatusCode, &'static str),
    AnswerLost,
    NeverAnswered,
}

struct Scene {
    port: String,
    folder: tempfile::TempDir,
    hanging: Arc<Notify>,
}

impl Scene {
    async fn new(reply: Reply, fates: impl IntoIterator<Item = Fate>) -> Self {
        let fates = Arc::new(Mutex::new(VecDeque::from_iter(fates)));
        let hanging = Arc::new(Notify::new());
        let signal = Arc::clone(&hanging);
        let network = from_fn(move |request: Request, next: Next| {
            let submits = request.method() == Method::POST && request.uri().path().ends_with("/batches");
            let fate = submits.then(|| fates.lock().unwrap().pop_front()).flatten();
            carry(request, next, fate.unwrap_or(Fate::Delivered), Arc::clone(&signal))
        });
        let router = Script::new().then(reply.times(100)).into_server().router().layer(network);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port().to_string();
        tokio::spawn(axum::serve(listener, router).into_future());
        let scene = Self { port, folder: tempfile::tempdir().unwrap(), hanging };
        scene.write(&["e", "d", "c", "b", "a"].map(|id| item(id, "Hi")).concat());
        scene
    }

    fn write(&self, text: &str) {
        std::fs::write(self.folder.path().join("in.jsonl"), text).unwrap();
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = antiphon(&self.port, &["batch", "in.jsonl", "--batch-size", "2", "--retries", "0"]);
        command.args(flags).current_dir(&self.folder);
        command
    }

    /// The exit code, the `id:type` of each result, and stderr.
    fn run(&self, flags: &[&str]) -> (i32, String, String) {
        let (code, stdout, stderr) = finish(&mut self.command(flags), "");
        let results = stdout.lines().map(|line| line.parse::<Value>().unwrap());
        let results: Vec<_> =
            results.map(|it| format!("{}:{}", it["custom_id"], it["result"]["type"])).collect();
        (code, results.join(" ").replace('"', ""), stderr)
    }

    /// Runs the command until a submission hangs, and kills it.
    async fn crash(&self) {
        let mut child = self.command(&[]).spawn().unwrap();
        tokio::time::timeout(Duration::from_secs(60), self.hanging.notified()).await.unwrap();
        assert!(self.run(&[]).2.contains("another run is using in.jsonl.batch"));
        child.kill().unwrap();
        child.wait().unwrap();
    }

    fn client(&self) -> Client {
        Client::new(&format!("http://127.0.0.1:{}", self.port), Client::NO_KEY).unwrap()
    }

    async fn batch_sizes(&self) -> Vec<u64> {
        let batches = self.client().batches().list().all().await.unwrap();
        batches.iter().rev().map(|batch| batch.request_counts.total()).collect()
    }

    fn has_state(&self) -> bool {
        self.folder.path().join("in.jsonl.batch").exists()
    }
}

/// Results always come in reverse, as they may.
async fn carry(request: Request, next: Next, fate: Fate, hanging: Arc<Notify>) -> Response {
    let is_results = request.uri().path().ends_with("/results");
    if let Fate::Refused(status, message) = fate {
        axum::body::to_bytes(request.into_body(), usize::MAX).await.unwrap();
        return (status, message).into_response();
    }
    let response = next.run(request).await;
    match fate {
        Fate::AnswerLost => StatusCode::GATEWAY_TIMEOUT.into_response(),
        Fate::NeverAnswered => {
            hanging.notify_one();
            std::future::pending().await
        }
        _ if is_results => {
            let bytes = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
            let lines: Vec<_> = bytes.rsplit(|byte| *byte == b'\n').collect();
            Response::new(Body::from(lines.join(&b'\n')))
        }
        _ => response,
    }
}

fn request(prompt: &str) -> Value {
    json!({"model": "claude-haiku-4-5", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]})
}

fn item(id: &str, prompt: &str) -> String {
    format!("{}\n", json!({"custom_id": id, "params": request(prompt)}))
}

fn yes() -> Reply {
    Reply::new().says("Yes.")
}

const ALL: &str = "e:succeeded d:succeeded c:succeeded b:succeeded a:succeeded";

#[tokio::test(flavor = "multi_thread")]
async fn results_come_in_the_files_order_and_a_failure_names_its_line() {
    let scene = Scene::new(yes(), []).await;
    scene.write(&format!("{}\n{}{}", item("z", "Hi"), item("a", ""), request("Hi")));
    let (code, results, stderr) = scene.run(&[]);
    assert_eq!((code, results.as_str()), (3, "z:succeeded a:errored line-4:succeeded"), "{stderr}");
    assert!(stderr.contains("line 3: invalid_request_error: messages"), "{stderr}");
    assert!(stderr.ends_with("2 of 3 requests succeeded\n") && !scene.has_state());
    assert_eq!(scene.batch_sizes().await, [2, 1]);

    let (code, stdout, _) = finish(&mut antiphon(&scene.port, &["batch", "-"]), &item("piped", "Hi"));
    assert_eq!((code, &stdout.parse::<Value>().unwrap()["custom_id"]), (0, &json!("piped")));
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_submitted_from_a_file_with_a_bad_line() {
    let scene = Scene::new(yes(), []).await;
    scene.write(&["a", "b", "c", "a"].map(|id| item(id, "Hi")).concat());
    let error = "error: in.jsonl: line 4: the custom_id \"a\" is on line 1 too\n";
    assert_eq!(scene.run(&[]), (1, String::new(), error.into()));
    assert!(scene.batch_sizes().await.is_empty() && !scene.has_state());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_part_names_its_line_and_the_next_run_goes_on_from_it() {
    let refusal = Fate::Refused(StatusCode::BAD_REQUEST, "requests.1.params: No");
    let scene = Scene::new(yes(), [Fate::Delivered, refusal]).await;
    let (code, _, stderr) = scene.run(&[]);
    assert!(code == 1 && stderr.contains("error: line 4: 400"), "{stderr}");
    assert_eq!((scene.run(&[]).1, scene.batch_sizes().await), (ALL.into(), vec![2, 2, 1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_answers_lost_requests_and_a_full_queue_submit_each_part_once() {
    let [full, lost] =
        [StatusCode::TOO_MANY_REQUESTS, StatusCode::BAD_GATEWAY].map(|it| Fate::Refused(it, ""));
    let scene = Scene::new(yes(), [Fate::Delivered, full, Fate::AnswerLost, lost]).await;
    let (code, results, stderr) = scene.run(&[]);
    assert_eq!((code, results, scene.batch_sizes().await), (0, ALL.into(), vec![2, 2, 1]), "{stderr}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_killed_while_submitting_resumes_without_submitting_twice() {
    let scene = Scene::new(yes(), [Fate::Delivered, Fate::NeverAnswered]).await;
    scene.crash().await;
    let text = std::fs::read_to_string(scene.folder.path().join("in.jsonl")).unwrap();
    scene.write(&text.replace("Hi", "Ho"));
    assert!(scene.run(&[]).2.contains("have changed since the run that in.jsonl.batch records"));
    scene.write(&text.replace('\n', "\r\n"));
    let (code, results, stderr) = scene.run(&[]);
    assert_eq!((code, results, scene.batch_sizes().await), (0, ALL.into(), vec![2, 2, 1]), "{stderr}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clock_that_is_ahead_of_the_servers_does_not_hide_a_batch() {
    let scene = Scene::new(yes(), [Fate::Delivered, Fate::NeverAnswered]).await;
    scene.crash().await;
    let path = scene.folder.path().join("in.jsonl.batch");
    let state = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, state.replace(r#""started_at":"#, r#""started_at":1"#)).unwrap();
    let (code, results, stderr) = scene.run(&[]);
    assert_eq!((code, results, scene.batch_sizes().await), (0, ALL.into(), vec![2, 2, 1]), "{stderr}");
}

#[tokio::test(flavor = "multi_thread")]
async fn between_two_batches_that_could_be_ours_the_user_chooses() {
    let scene = Scene::new(yes(), [Fate::NeverAnswered]).await;
    scene.crash().await;
    let client = scene.client();
    let ours = client.batches().list().next().await.unwrap().unwrap().id;
    client
        .batches()
        .create(["e", "d"].map(|id| (id, client.model("claude-haiku-4-5").ask("Hi"))))
        .await
        .unwrap();
    let (code, _, stderr) = scene.run(&[]);
    assert!(code == 1 && stderr.contains(&format!("{ours}: run again with --adopt")), "{stderr}");
    assert_eq!((scene.run(&["--adopt", &ours]).1, scene.batch_sizes().await), (ALL.into(), vec![2, 2, 2, 1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn cancelling_ends_what_was_submitted_and_submits_no_more() {
    let scene = Scene::new(yes().slowly(Duration::from_millis(100)), [Fate::NeverAnswered]).await;
    assert!(scene.run(&["--cancel"]).2.contains("no batch from in.jsonl is under way"));
    scene.crash().await;
    let (code, results, _) = scene.run(&["--cancel"]);
    assert_eq!((code, results.split(' ').count(), scene.batch_sizes().await), (3, 2, vec![2]));
    assert!(!scene.has_state());
}
