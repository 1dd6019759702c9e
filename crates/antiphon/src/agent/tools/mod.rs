//! What the agent can do. Descriptions are terse because a small window pays for every word.

mod bash;
mod change;
mod read;
mod search;
pub mod todo;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use antiphon_agent::{Output, Tool, ToolUse};
use antiphon_client::{protocol, schema};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::change::Change;
use super::folder::Folder;
use crate::shell::Shell;

pub const ALL: [&str; 8] = ["bash", "edit", "glob", "grep", "read", "task", "todo", "write"];
/// A small model chooses badly among more.
pub const FEW: [&str; 3] = ["bash", "edit", "read"];

const MAX_OUTPUT_BYTES: u64 = 50_000;

/// What the tools share.
pub struct Bench {
    folder: Arc<Folder>,
    shell: Shell,
    /// The most text in one result.
    output_bytes: usize,
    takes_images: bool,
    /// Whether the model needs telling what to do with a file.
    coaches: bool,
}

impl Bench {
    /// A result gets about a sixth of the window.
    pub fn new(
        folder: Arc<Folder>,
        window: u64,
        takes_images: bool,
        coaches: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let output_bytes = (window / 2).min(MAX_OUTPUT_BYTES).try_into()?;
        Ok(Arc::new(Self { folder, shell: Shell::new()?, output_bytes, takes_images, coaches }))
    }

    /// All but `task`, which is made of the others.
    pub fn tools(self: &Arc<Self>) -> [Tool; 7] {
        [
            self.tool("bash", bash::run).exclusive().timeout(Duration::MAX),
            self.tool("edit", change::edit).exclusive(),
            self.tool("glob", search::glob),
            self.tool("grep", search::grep),
            self.tool("read", read::run),
            self.tool("todo", |_, list: todo::List| async move { Ok(list.summary()) }),
            self.tool("write", change::write).exclusive(),
        ]
    }

    fn tool<A, F, T>(self: &Arc<Self>, name: &str, run: fn(Arc<Self>, A) -> F) -> Tool
    where
        A: DeserializeOwned + JsonSchema + 'static,
        F: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: Into<Output>,
    {
        let mut definition = schema::tool::<A>(name);
        if let protocol::Tool::Custom(tool) = &mut definition {
            let properties = tool.input_schema["properties"].as_object_mut().into_iter().flatten();
            properties.for_each(|(_, property)| shorten(property));
        }
        let bench = Arc::clone(self);
        Tool::defined(definition, move |arguments| run(Arc::clone(&bench), arguments))
    }
}

/// Drops what a Rust type implies and a model has no use for.
fn shorten(property: &mut Value) {
    if let Some(keywords) = property.as_object_mut() {
        keywords.retain(|keyword, _| !["default", "format", "minimum"].contains(&keyword.as_str()));
    }
}

/// What a call would do, read from the same arguments that its tool reads.
pub enum Intent {
    Nothing,
    Read(PathBuf),
    Change(PathBuf, Change),
    Run(String),
    /// A tool of an MCP server, which may do anything.
    Foreign,
}

impl Intent {
    pub fn of(call: &ToolUse, folder: &Folder) -> anyhow::Result<Self> {
        let reading = |path: String| Ok(Self::Read(folder.resolve(&path)?));
        let changing = |change: Change| Ok(Self::Change(folder.resolve(change.path())?, change));
        let input = &call.input;
        match call.name.as_str() {
            "bash" => Ok(Self::Run(bash::Bash::deserialize(input)?.command)),
            "edit" => changing(Change::Edit(Deserialize::deserialize(input)?)),
            "write" => changing(Change::Write(Deserialize::deserialize(input)?)),
            "glob" => reading(search::Glob::deserialize(input)?.path),
            "grep" => reading(search::Grep::deserialize(input)?.path),
            "read" => reading(read::Read::deserialize(input)?.path),
            "task" | "todo" => Ok(Self::Nothing),
            _ => Ok(Self::Foreign),
        }
    }
}

#[cfg(test)]
mod tests;
