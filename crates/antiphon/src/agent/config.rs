//! The settings of `agent`: one struct is both the flags and the file's `[agent]` table.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::process::Command;

use antiphon_agent::mcp;
use anyhow::{bail, ensure};
use serde::Deserialize;

use super::permission::Grant;
use super::tools;
use crate::config::one_or_many;
use crate::shell;

#[derive(clap::Args, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// Who works [default: the server's default, or the current Sonnet]
    #[arg(short, long, value_name = "ID", env = "ANTHROPIC_MODEL")]
    pub model: Option<String>,
    /// Any of bash, edit, glob, grep, read, task, todo, write and the MCP servers' names [default: all, or
    /// fewer in a small window]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub tools: Option<Vec<String>>,
    /// What needs no asking
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub allow: Option<Vec<Grant>>,
    /// A command that needs no asking, to the letter; may be repeated
    #[arg(long, value_name = "COMMAND")]
    #[serde(deserialize_with = "one_or_many")]
    pub allow_command: Option<Vec<String>>,
    /// The most replies for one task [default: 100]
    #[arg(long, value_name = "N")]
    pub max_turns: Option<NonZeroU32>,
    /// The most US dollars for one task [default: 10]
    #[arg(long, value_name = "DOLLARS")]
    pub max_cost: Option<f64>,
    /// Work within this many tokens [default: the model's window]
    #[arg(long, value_name = "N")]
    pub context: Option<NonZeroU64>,
    /// How hard the model tries: low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL")]
    pub effort: Option<String>,
    #[arg(skip)]
    pub mcp: BTreeMap<String, McpServer>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct McpServer {
    command: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: PathBuf,
    url: Option<String>,
    headers: BTreeMap<String, String>,
}

impl Config {
    /// Fills the gaps from a file that lies in `folder`.
    pub fn over(self, mut file: Self, folder: &Path) -> anyhow::Result<Self> {
        // Launchers such as `npx` and `python -m` run code that they find where they are started,
        // so that is never the working folder unless the file says so.
        file.mcp.values_mut().for_each(|server| server.cwd = folder.join(&server.cwd));
        let config = Self {
            model: self.model.or(file.model),
            tools: self.tools.or(file.tools),
            allow: self.allow.or(file.allow),
            allow_command: self.allow_command.or(file.allow_command),
            max_turns: self.max_turns.or(file.max_turns),
            max_cost: self.max_cost.or(file.max_cost),
            context: self.context.or(file.context),
            effort: self.effort.or(file.effort),
            mcp: file.mcp,
        };
        config.check()?;
        Ok(config)
    }

    /// Whether the user chose this tool or server, or `None` if they made no choice.
    pub fn picks(&self, name: &str) -> Option<bool> {
        Some(self.tools.as_ref()?.iter().any(|picked| picked == name))
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!(self.max_cost.is_none_or(|dollars| dollars > 0.0), "max-cost must be above 0");
        let known: Vec<_> = tools::ALL.into_iter().chain(self.mcp.keys().map(String::as_str)).collect();
        for name in self.tools.iter().flatten().filter(|name| !name.is_empty()) {
            ensure!(known.contains(&name.as_str()), "tools: {name:?} is not one of {}", known.join(", "));
        }
        Ok(())
    }
}

impl McpServer {
    pub async fn start(&self, name: &str) -> anyhow::Result<mcp::Server> {
        Ok(match (&self.command[..], &self.url) {
            ([program, arguments @ ..], None) if self.headers.is_empty() => {
                let mut command = Command::new(program);
                shell::withhold_keys(&mut command);
                command.args(arguments).envs(&self.env).current_dir(&self.cwd);
                mcp::Server::spawn(name, command).await?
            }
            ([], Some(url)) if self.env.is_empty() => {
                let headers: Vec<_> = self.headers.iter().map(|(key, value)| (&**key, &**value)).collect();
                mcp::Server::connect(name, url, &headers).await?
            }
            _ => bail!("agent.mcp.{name}: give either `command` with its `env`, or `url` with its `headers`"),
        })
    }
}
