//! The rules on tool definitions, `tool_choice` and the output format.

use std::collections::HashSet;

use serde_json::Value;

use super::schema::{self, Complexity};
use super::{Excerpt, Rules, Verdict, ensure, grammar};
use crate::{ApiError, CustomTool, Feature, Request, Tool, ToolChoice};

const MAX_STRICT_TOOLS: usize = 20;
const MAX_OPTIONAL_PARAMETERS: usize = 24;
const MAX_UNION_PARAMETERS: usize = 16;

pub(super) fn check(request: &Request, rules: Rules) -> Verdict {
    let tools = request.tools();
    for (index, tool) in custom_tools(request) {
        definition(tool, rules)
            .map_err(|fault| ApiError::invalid(format!("tools.{index}.custom.{fault}")))?;
    }
    let mut names = HashSet::new();
    ensure(
        tools.iter().filter_map(Tool::name).all(|name| names.insert(name)),
        "tools: Tool names must be unique.",
    )?;
    ensure(
        tools.is_empty() || !tools.iter().all(Tool::is_deferred),
        "At least one tool must have defer_loading=false. All tools cannot be deferred.",
    )?;
    if let Some(choice) = request.tool_choice.as_ref().filter(|choice| choice.is_forced()) {
        ensure(
            !rules.lacks(Feature::ForcedTool),
            r#"tool_choice: type "tool" and "any" are not supported for this model."#,
        )?;
        if let ToolChoice::Tool { name, .. } = choice {
            ensure(
                names.contains(&**name),
                format_args!("Tool '{}' not found in provided tools", Excerpt(name)),
            )?;
        }
        ensure(
            !tools.is_empty() || request.extra.get("mcp_servers").is_some(),
            "tool_choice.any may only be specified while providing tools",
        )?;
    }
    if let Some(format) = request.output_schema() {
        schema::check_valid(format)
            .map_err(|fault| ApiError::invalid_at("output_config.format.schema", fault))?;
    }
    if rules.is_local() { Ok(()) } else { strict_schemas(request, rules) }
}

fn custom_tools(request: &Request) -> impl Iterator<Item = (usize, &CustomTool)> {
    request.tools().iter().enumerate().filter_map(|(index, tool)| Some((index, tool.as_custom()?)))
}

/// A fault opens with its path below the tool.
fn definition(tool: &CustomTool, rules: Rules) -> Result<(), String> {
    let schema = &tool.input_schema;
    match schema.get("type") {
        None => return Err("input_schema.type: Field required".into()),
        Some(kind) if kind != "object" => return Err("input_schema.type: Input should be 'object'".into()),
        Some(_) => {}
    }
    if !rules.is_local() {
        if ["oneOf", "allOf", "anyOf"].iter().any(|keyword| schema.get(keyword).is_some()) {
            return Err(
                "input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level".into(),
            );
        }
        let pattern = grammar::PROPERTY_NAME;
        if !schema["properties"].as_object().is_none_or(|it| it.keys().all(|name| pattern.matches(name))) {
            return Err(format!("input_schema.properties: Property keys should match pattern '{pattern}'"));
        }
    }
    schema::check_valid(&without_null_keywords(schema)).map_err(|fault| format!("input_schema: {fault}"))?;
    let examples = tool.input_examples.as_deref().unwrap_or_default();
    schema::first_mismatch(schema, examples)
        .map_or(Ok(()), |(index, why)| Err(format!("input_examples.{index}: {why}")))
}

/// The API takes `null` for a tool's `properties` and `required`, which JSON Schema does not.
fn without_null_keywords(schema: &Value) -> std::borrow::Cow<'_, Value> {
    let mut schema = std::borrow::Cow::Borrowed(schema);
    for keyword in ["properties", "required"] {
        if schema.get(keyword).is_some_and(Value::is_null)
            && let Some(object) = schema.to_mut().as_object_mut()
        {
            object.shift_remove(keyword);
        }
    }
    schema
}

/// The hosted API compiles strict tools and the output format into one grammar, from a subset of JSON Schema.
fn strict_schemas(request: &Request, rules: Rules) -> Verdict {
    let strict: Vec<_> = custom_tools(request).filter(|(_, tool)| tool.strict == Some(true)).collect();
    ensure(
        strict.len() <= MAX_STRICT_TOOLS,
        format_args!(
            "Too many strict tools ({}). The maximum number of strict tools supported is {MAX_STRICT_TOOLS}. \
             Try reducing the number of tools marked as strict.",
            strict.len()
        ),
    )?;
    let tools = strict.iter().map(|(index, tool)| (format!("tools.{index}.custom"), &tool.input_schema));
    let format = request.output_schema().map(|schema| ("output_config.format.schema".to_owned(), schema));
    let standard_only = rules.lacks(Feature::NonstandardSchemaKeywords);
    let mut total = Complexity::default();
    for (path, schema) in tools.chain(format) {
        schema::check_strict(schema, standard_only, &mut total)
            .map_err(|fault| ApiError::invalid_at(path, fault))?;
    }
    let Complexity { optional, unions } = total;
    ensure(
        optional <= MAX_OPTIONAL_PARAMETERS,
        format_args!(
            "Schemas contains too many optional parameters ({optional}), which would make grammar \
             compilation inefficient. Reduce the number of optional parameters in your tool schemas \
             (limit: {MAX_OPTIONAL_PARAMETERS})."
        ),
    )?;
    ensure(
        unions <= MAX_UNION_PARAMETERS,
        format_args!(
            "Schemas contains too many parameters with union types ({unions} parameters with type arrays \
             or anyOf). This causes exponential compilation cost. Reduce the number of nullable or \
             union-typed parameters (limit: {MAX_UNION_PARAMETERS} parameters with unions)."
        ),
    )?;
    ensure(
        request.output_schema().is_none() || !request.asks_for_citations(),
        "output_config.format: Citations cannot be enabled together with structured outputs.",
    )
}
