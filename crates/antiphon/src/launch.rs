//! `antiphon launch claude`: Claude Code on a local server, with settings that last for one run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{ExitCode, ExitStatus};

use antiphon_client::Client;
use anyhow::{Context, anyhow};
use serde_json::json;
use tokio::process::{Child, Command};

use crate::config::Location;
use crate::connection::with_local_server;
use crate::profile::Profile;
use crate::{shell, terminal};

/// Its whole first request is about 13,000 tokens, and it keeps as many again free for compaction.
const FULL_FORM_TOKENS: u64 = 48_000;
/// Below this, its reserve would make it compact at once. It then learns the window from a refusal.
const STATED_WINDOW_TOKENS: u64 = 32_000;
const MAX_OUTPUT_TOKENS: u64 = 32_000;
/// A long prompt on a CPU takes longer than its own limits of five and ten minutes.
const PATIENCE_MS: &str = "3600000";
const SMALL_TOOLS: &str = "Read,Edit,Bash";
const SMALL_PROMPT: &str = "You are a coding agent. Read a file before you say what it holds. Be brief.";

const MODEL_VARIABLES: [&str; 6] = [
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
];
/// These carry the user's credentials, or send requests to a cloud platform instead.
const BLANKED: [&str; 5] = [
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
];

#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon launch claude
  antiphon launch claude -p 'What does main.rs do?'
  antiphon launch --base-url http://gpu-box:8787 --api-key KEY claude --continue")]
pub struct Args {
    /// The server [default: the one on this machine, or else the model is loaded for this run]
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// That server's key. ANTHROPIC_API_KEY is never used
    #[arg(long, value_name = "KEY", default_value = Client::NO_KEY, hide_default_value = true)]
    api_key: String,
    /// Which of its models [default: the server's default]
    #[arg(short, long, value_name = "ID")]
    model: Option<String>,
    #[command(flatten)]
    file: Location,
    #[command(subcommand)]
    program: Program,
}

#[derive(clap::Subcommand)]
enum Program {
    /// Claude Code. Whatever follows is passed on to it
    #[command(disable_help_flag = true)]
    Claude {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    match &args.base_url {
        Some(url) => claude(&args, url).await,
        None => with_local_server(&args.file, async |url| claude(&args, url).await).await,
    }
}

async fn claude(args: &Args, url: &str) -> anyhow::Result<ExitCode> {
    let Program::Claude { arguments } = &args.program;
    let client = Client::new(url, &args.api_key)?;
    let profile = Profile::learn(&client, args.model.as_deref()).await?;
    let variables = variables(&profile, url, &args.api_key);

    // The `env` of the user's own settings outranks the environment, and only `--settings` outranks that.
    let mut settings = tempfile::Builder::new().suffix(".json").tempfile()?;
    write!(settings, "{}", json!({"env": variables, "apiKeyHelper": ""}))?;
    let mut command = Command::new("claude");
    shell::withhold_keys(command.as_std_mut());
    command.envs(variables).arg("--settings").arg(settings.path());
    command.args(flags(profile.window, arguments)).args(arguments);

    let form = if profile.window < FULL_FORM_TOKENS { ", so in its small form" } else { "" };
    terminal::note(&format!("Claude Code on {}, with {} tokens{form}", profile.id, profile.window));
    let child = command.spawn().map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => anyhow!("`claude` is not on the PATH: install Claude Code first"),
        _ => anyhow!("cannot run `claude`: {cause}"),
    })?;
    Ok(shell::exit_code(attend(child).await.context("cannot wait for `claude`")?))
}

fn variables(profile: &Profile, url: &str, key: &str) -> BTreeMap<&'static str, String> {
    let window = (profile.window >= STATED_WINDOW_TOKENS).then(|| profile.window.to_string());
    let output = (profile.window / 8).min(MAX_OUTPUT_TOKENS).to_string();
    let settings = [
        ("ANTHROPIC_BASE_URL", url),
        // It sends each in a header of its own, and would fill a gap with the user's login.
        ("ANTHROPIC_API_KEY", key),
        ("ANTHROPIC_AUTH_TOKEN", key),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &window.unwrap_or_default()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &output),
        ("API_TIMEOUT_MS", PATIENCE_MS),
        ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", PATIENCE_MS),
        ("CLAUDE_CODE_ATTRIBUTION_HEADER", "0"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ("CLAUDE_CODE_DISABLE_TERMINAL_TITLE", "1"),
    ];
    let models = MODEL_VARIABLES.map(|name| (name, profile.id.as_str()));
    let all = settings.into_iter().chain(models).chain(BLANKED.map(|name| (name, "")));
    all.map(|(name, value)| (name, value.to_owned())).collect()
}

/// Each is left out if the user's own arguments make that choice. Values are joined to their flags,
/// since `--tools` would otherwise take a prompt that follows it for one more tool.
fn flags(window: u64, arguments: &[OsString]) -> Vec<String> {
    let unchosen = |prefixes: &[&str]| {
        !arguments.iter().any(|it| prefixes.iter().any(|prefix| it.to_string_lossy().starts_with(prefix)))
    };
    let small = window < FULL_FORM_TOKENS;
    let flags = [
        // Its default mode needs a verdict on each command, which only Anthropic gives.
        (unchosen(&["--permission-mode", "--dangerously-skip"]), "--permission-mode=manual".to_owned()),
        (small && unchosen(&["--bare"]), "--bare".to_owned()),
        (small && unchosen(&["--tools"]), format!("--tools={SMALL_TOOLS}")),
        (small && unchosen(&["--system-prompt"]), format!("--system-prompt={SMALL_PROMPT}")),
    ];
    flags.into_iter().filter_map(|(wanted, flag)| wanted.then_some(flag)).collect()
}

/// Outlives Ctrl-C, which the terminal sends to the child too, and passes `SIGTERM` on.
#[cfg(unix)]
async fn attend(mut child: Child) -> io::Result<ExitStatus> {
    use tokio::signal::unix::{SignalKind, signal};
    let (_interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    loop {
        tokio::select! {
            status = child.wait() => return status,
            _ = terminate.recv() => if let Some(pid) = shell::pid(&child) {
                _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
            },
        }
    }
}

#[cfg(windows)]
async fn attend(mut child: Child) -> io::Result<ExitStatus> {
    let _interrupt = tokio::signal::windows::ctrl_c()?;
    child.wait().await
}
