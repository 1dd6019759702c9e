//! Runs a shell command so that nothing of it is left afterwards, even if this process is killed.
//!
//! The command runs under a second copy of this program, the supervisor. That opens a session, which
//! puts the terminal out of reach, and kills the session's process group when its stdin closes.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use anyhow::Context;
#[cfg(unix)]
use rustix::process::{Pid, Signal};
use tokio::process::{Child, ChildStdin, ChildStdout};

const KEY_VARIABLES: [&str; 3] = ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTIPHON_API_KEY"];

/// Starts commands.
pub struct Shell {
    /// Found early: once the file is replaced by an upgrade, the system no longer gives its path.
    supervisor: PathBuf,
}

/// A command and all that it started. Dropping it kills them.
pub struct Job {
    child: Child,
    _lifeline: Option<ChildStdin>,
    #[cfg(unix)]
    group: Option<Pid>,
}

impl Shell {
    pub fn new() -> io::Result<Self> {
        Ok(Self { supervisor: std::env::current_exe()? })
    }

    /// The job, and its stdout and stderr as one stream.
    pub fn start(&self, script: &str, folder: &Path) -> anyhow::Result<(Job, ChildStdout)> {
        let mut command = tokio::process::Command::new(&self.supervisor);
        withhold_keys(command.as_std_mut());
        command.args(["supervise", "--", script]).current_dir(folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().context("cannot start the command")?;
        let output = child.stdout.take().context("the command has no output")?;
        let job = Job {
            _lifeline: child.stdin.take(),
            #[cfg(unix)]
            group: pid(&child),
            child,
        };
        Ok((job, output))
    }
}

impl Job {
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The supervisor goes first, in case it has not made its group yet.
        _ = self.child.start_kill();
        #[cfg(unix)]
        if let Some(group) = self.group {
            _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }
}

/// The body of the supervisor.
pub fn supervise(script: &str) -> ExitCode {
    let run = || {
        #[cfg(unix)]
        {
            rustix::process::setsid()?;
            std::thread::spawn(|| {
                _ = io::copy(&mut io::stdin(), &mut io::sink());
                rustix::process::kill_current_process_group(Signal::KILL)
            });
        }
        Command::new("bash").args(["-c", "--", script]).stdin(Stdio::null()).stderr(io::stdout()).status()
    };
    run().map(exit_code).unwrap_or_else(|error| {
        println!("cannot run bash: {error}");
        ExitCode::from(127)
    })
}

pub fn withhold_keys(command: &mut Command) {
    for name in KEY_VARIABLES {
        command.env_remove(name);
    }
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code();
    #[cfg(unix)]
    let code = code.or(std::os::unix::process::ExitStatusExt::signal(&status).map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

#[cfg(unix)]
pub fn pid(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}
