//! A hub on loopback with one gated repository, `maker/Model`.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;

use super::fixture::Files;

pub(super) const TOKEN: &str = "test-token";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub(super) struct State {
    pub files: Files,
    /// A file whose next download breaks off halfway.
    pub cut: Option<&'static str>,
    pub requests: usize,
    pub downloads: Vec<String>,
}

pub(super) struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = hub.state.clone();
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &state)));
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
    let mut state = state.lock().unwrap();
    state.requests += 1;

    let file = path.strip_prefix(&format!("/maker/Model/resolve/{COMMIT}/"));
    let siblings: Vec<_> = state.files.keys().map(|name| json!({"rfilename": name})).collect();
    let (status, body) = match file.and_then(|file| state.files.get(file)) {
        _ if !head.contains(&format!("authorization: Bearer {TOKEN}")) => (401, Vec::new()),
        Some(bytes) => (200, bytes.clone()),
        None if path == "/api/models/maker/Model" => {
            (200, json!({"id": "maker/Model", "sha": COMMIT, "siblings": siblings}).to_string().into_bytes())
        }
        None => (404, Vec::new()),
    };
    let sent = match (method, file) {
        ("HEAD", _) => 0,
        (_, Some(file)) => {
            state.downloads.push(file.into());
            if state.cut.take_if(|cut| *cut == file).is_some() { body.len() / 2 } else { body.len() }
        }
        _ => body.len(),
    };
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\netag: \"{}\"\r\nx-repo-commit: {COMMIT}\r\n\r\n",
        body.len(),
        blake3::hash(&body),
    );
    stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).unwrap();
}
