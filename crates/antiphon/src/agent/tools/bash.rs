//! The `bash` tool: bounded in time, in memory and in what it leaves running.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::Bench;

const DEFAULT_SECONDS: u64 = 120;
const MAX_SECONDS: u64 = 3600;
/// A process that left the group may hold the pipe open for ever.
const DRAIN: Duration = Duration::from_millis(250);

/// Run a shell command.
#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Bash {
    pub command: String,
    /// Seconds, default 120
    #[serde(default)]
    timeout: u64,
}

pub async fn run(bench: Arc<Bench>, call: Bash) -> anyhow::Result<String> {
    let seconds = if call.timeout == 0 { DEFAULT_SECONDS } else { call.timeout.min(MAX_SECONDS) };
    let (mut job, mut pipe) = bench.shell.start(&call.command, bench.folder.root())?;
    let mut output = Ends::new(bench.output_bytes);
    let status = {
        let mut reading = pin!(async {
            let mut chunk = vec![0; 1 << 16];
            while let Ok(length @ 1..) = pipe.read(&mut chunk).await {
                output.push(&chunk[..length]);
            }
        });
        let mut ending = pin!(async move { timeout(Duration::from_secs(seconds), job.wait()).await });
        tokio::select! {
            () = &mut reading => ending.await,
            status = &mut ending => {
                _ = timeout(DRAIN, reading).await;
                status
            }
        }
    };
    let output = output.into_text();
    let ending = match status {
        Ok(status) => match status?.code() {
            Some(0) => return Ok(output),
            Some(code) => format!("Exit code {code}"),
            None => "Killed by a signal".into(),
        },
        Err(_) => format!("Killed after {seconds} s. It may have had effects."),
    };
    bail!("{}", format!("{}\n{ending}", output.trim_end()).trim_start_matches('\n'))
}

/// The start and the end of a stream. A build prints its first error early and its verdict last.
pub struct Ends {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    half: usize,
    dropped: usize,
}

impl Ends {
    pub fn new(bytes: usize) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), half: bytes / 2, dropped: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(self.half);
        self.tail.drain(..excess);
        self.dropped += excess;
    }

    pub fn into_text(mut self) -> String {
        if self.dropped > 0 {
            self.head.extend(format!("\n[{} bytes left out]\n", self.dropped).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into_owned()
    }
}
