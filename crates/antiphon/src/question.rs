//! The flags that describe one question, which `ask` sends and `count` measures.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use antiphon_client::protocol::JsonObject;
use antiphon_client::{Call, Client, Model};
use anyhow::ensure;

use crate::input;

/// The current Sonnet. `antiphon serve` hands any Claude id to its default model.
const DEFAULT_MODEL: &str = "claude-sonnet-5-6";

#[derive(clap::Args)]
pub struct Question {
    /// The prompt. What is piped in goes ahead of it
    prompt: Option<String>,
    /// Who answers. A local server hands any Claude id to its default model
    #[arg(short, long, value_name = "ID", env = "ANTHROPIC_MODEL", default_value = DEFAULT_MODEL)]
    model: String,
    /// The system prompt
    #[arg(short, long, value_name = "TEXT")]
    system: Option<String>,
    /// Attach an image, a PDF or a text file; may be repeated
    #[arg(short, long, value_name = "FILE", visible_alias = "image")]
    file: Vec<PathBuf>,
    /// Hold the answer to the JSON Schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// How hard the model tries: low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL")]
    effort: Option<String>,
}

impl Question {
    pub fn model(&self, client: &Client) -> Model {
        client.model(&self.model)
    }

    /// Reads stdin and the files.
    pub fn call(&self, model: &Model) -> anyhow::Result<Call> {
        let schema = self.schema.as_deref().map(|path| input::json::<JsonObject>(path, "a JSON Schema"));
        let schema = schema.transpose()?;
        let piped = if std::io::stdin().is_terminal() { String::new() } else { input::text(Path::new("-"))? };
        let parts = [piped.trim_end(), self.prompt.as_deref().unwrap_or_default()];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.trim().is_empty()).collect();
        ensure!(!parts.is_empty() || !self.file.is_empty(), "give a prompt, or pipe one in");

        let mut call = model.ask(parts.join("\n\n"));
        for path in &self.file {
            call = call.attach_file(path)?;
        }
        if let Some(system) = &self.system {
            call = call.system(system);
        }
        if let Some(schema) = schema {
            call = call.output_schema(schema.into());
        }
        if let Some(effort) = self.effort.as_deref() {
            call = call.effort(effort.into());
        }
        Ok(call)
    }
}
