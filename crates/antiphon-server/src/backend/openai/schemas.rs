//! Holds a finished reply to the schemas that its request guarantees, since an engine may not have.

use std::borrow::Cow;

use antiphon_protocol::open_weight::{Schema, refusal};
use antiphon_protocol::{ApiError, CustomTool, Request};

use super::calls::Calls;

/// Empty, and free of cost, for a request with no strict tool and no format.
#[derive(Default)]
pub(super) struct Schemas {
    /// The strict tools, by name.
    pub tools: Vec<(String, Schema)>,
    pub format: Option<Schema>,
}

impl Schemas {
    /// `tools` are those that the reply may call.
    pub fn new(request: &Request, tools: &[Cow<CustomTool>]) -> Result<Self, ApiError> {
        let mut schemas = Self::default();
        for tool in tools.iter().filter(|tool| tool.strict == Some(true)) {
            let schema = Schema::new(&tool.input_schema).map_err(|why| {
                refusal("tools", format_args!("cannot hold `{}` to its schema: {why}", tool.name))
            })?;
            schemas.tools.push((tool.name.clone(), schema));
        }
        schemas.format = request.output_schema().map(Schema::new).transpose().map_err(|why| {
            refusal("output_config.format.schema", format_args!("cannot hold a reply to it: {why}"))
        })?;
        Ok(schemas)
    }

    /// A reply that makes calls is not yet the answer, so its text is free.
    pub fn are_met(&self, calls: &Calls, text: &str) -> bool {
        if !calls.any() {
            return self.format.as_ref().is_none_or(|schema| schema.admits(text));
        }
        self.tools.iter().all(|(name, schema)| calls.arguments_of(name).all(|json| schema.admits(json)))
    }
}
