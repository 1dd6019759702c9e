//! A real `redis-server` on a socket of its own, which keeps nothing across a restart.

use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

pub struct Redis {
    pub url: String,
    pub process: Child,
    folder: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let url = format!("redis+unix://{}", folder.path().join("socket").display());
        Self { url, process: spawn(&folder), folder }
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    #[allow(dead_code, reason = "the unit tests share this file, and restart nothing")]
    pub fn restart_empty(&mut self) {
        self.kill();
        self.process = spawn(&self.folder);
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(folder: &TempDir) -> Child {
    let mut command = Command::new("redis-server");
    command.args(["--port", "0", "--save", "", "--unixsocket", "socket"]).current_dir(folder);
    let mut process = command.stdout(Stdio::null()).spawn().expect("redis-server is installed");
    while UnixStream::connect(folder.path().join("socket")).is_err() {
        assert_eq!(process.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(5));
    }
    process
}
