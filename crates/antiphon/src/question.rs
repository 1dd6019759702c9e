//! The flags that describe one question, which `ask` sends and `count` measures.

use std::path::PathBuf;

use antiphon_client::protocol::JsonObject;
use antiphon_client::{Call, Client, Model};
use anyhow::ensure;

use crate::input;
use crate::profile::DEFAULT_MODEL;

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

    /// Reads stdin. It needs no server, so a missing prompt need not wait for a model to load.
    pub fn prompt(&self) -> anyhow::Result<String> {
        let prompt = input::prompt(self.prompt.as_deref())?;
        ensure!(!prompt.is_empty() || !self.file.is_empty(), "give a prompt, or pipe one in");
        Ok(prompt)
    }

    /// Reads the files.
    pub fn call(&self, model: &Model, prompt: String) -> anyhow::Result<Call> {
        let schema = self.schema.as_deref().map(|path| input::json::<JsonObject>(path, "a JSON Schema"));
        let schema = schema.transpose()?;
        let mut call = model.ask(prompt);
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
