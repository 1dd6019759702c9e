//! Decides which calls run unasked. Only flags, the user's config and the user's answers widen that.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use antiphon_agent::{Approval, ToolUse};
use serde::Deserialize;

use super::Config;
use super::folder::Folder;
use super::tools::{Change, Intent};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Grant {
    /// Writing and editing files
    Write,
    /// Any command
    Bash,
    /// The tools of MCP servers
    Mcp,
    /// Paths outside the working folder
    Outside,
    /// All of these
    All,
}

/// One thing that a call needs leave for. An answer of "always" covers exactly this.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Need {
    Write,
    Command(String),
    Tool(String),
    ReadOutside(PathBuf),
    WriteOutside(PathBuf),
}

pub struct Gate {
    folder: Arc<Folder>,
    grants: Vec<Grant>,
    allowed: HashSet<Need>,
}

pub enum Verdict {
    Settled(Approval),
    Ask(Question),
}

/// A call that waits for the user.
pub struct Question {
    need: Need,
    pub evidence: Evidence,
}

/// What the user is shown, in full.
pub enum Evidence {
    Text(String),
    Diff(String),
}

impl Gate {
    pub fn new(folder: Arc<Folder>, config: &Config) -> Self {
        let allowed = config.allow_command.iter().flatten().cloned().map(Need::Command).collect();
        Self { folder, grants: config.allow.clone().unwrap_or_default(), allowed }
    }

    /// A call that cannot be understood is denied, and the model is told what is wrong with it.
    pub fn check(&self, call: &ToolUse) -> Verdict {
        match self.question(call) {
            Ok(None) => Verdict::Settled(Approval::Allow),
            Ok(Some(question)) => Verdict::Ask(question),
            Err(fault) => Verdict::Settled(Approval::Deny(format!("{fault:#}"))),
        }
    }

    pub fn always_allow(&mut self, question: Question) {
        self.allowed.insert(question.need);
    }

    fn question(&self, call: &ToolUse) -> anyhow::Result<Option<Question>> {
        let (need, text) = match Intent::of(call, &self.folder)? {
            Intent::Nothing => return Ok(None),
            Intent::Read(path) if self.folder.holds(&path) => return Ok(None),
            Intent::Read(path) => (Need::ReadOutside(path), String::new()),
            Intent::Run(command) => (Need::Command(command.clone()), command),
            Intent::Foreign => (Need::Tool(call.name.clone()), format!("{:#}", call.input)),
            Intent::Change(path, change) => return self.question_on_change(path, &change),
        };
        Ok((!self.permits(&need)).then_some(Question { need, evidence: Evidence::Text(text) }))
    }

    fn question_on_change(&self, path: PathBuf, change: &Change) -> anyhow::Result<Option<Question>> {
        let need = if self.folder.owns(&path) { Need::Write } else { Need::WriteOutside(path.clone()) };
        if self.permits(&need) {
            return Ok(None);
        }
        let evidence = match change.diff(&path) {
            Ok(diff) => Evidence::Diff(diff),
            Err(fault) if need == Need::Write => return Err(fault),
            // Whether an edit matches would tell the model what the file holds.
            Err(fault) => Evidence::Text(format!("{fault:#}")),
        };
        Ok(Some(Question { need, evidence }))
    }

    fn permits(&self, need: &Need) -> bool {
        let granted = |grant| self.grants.contains(grant) || self.grants.contains(&Grant::All);
        self.allowed.contains(need) || need.grants().0.iter().all(granted)
    }
}

impl Need {
    /// The grants that cover it, and how `--allow` spells them.
    fn grants(&self) -> (&'static [Grant], &'static str) {
        match self {
            Self::Write => (&[Grant::Write], "write"),
            Self::Command(_) => (&[Grant::Bash], "bash"),
            Self::Tool(_) => (&[Grant::Mcp], "mcp"),
            Self::ReadOutside(_) => (&[Grant::Outside], "outside"),
            Self::WriteOutside(_) => (&[Grant::Write, Grant::Outside], "write,outside"),
        }
    }
}

impl Question {
    /// The question, and what "always" would cover.
    pub fn words(&self) -> (String, &'static str) {
        match &self.need {
            Need::Write => ("Make this change?".into(), "in this folder"),
            Need::Command(_) => ("Run this?".into(), "for this command"),
            Need::Tool(_) => ("Call this tool?".into(), "for this tool"),
            Need::ReadOutside(path) => (format!("Read {path:?}, outside the folder?"), "for this path"),
            Need::WriteOutside(path) => {
                (format!("Change {path:?}, outside the project's files?"), "for this path")
            }
        }
    }

    /// The answer where nobody can be asked.
    pub fn unattended(&self) -> Approval {
        Approval::Deny(format!("it needs the user's permission (--allow {})", self.need.grants().1))
    }
}

#[cfg(test)]
#[cfg(unix)]
mod tests;
