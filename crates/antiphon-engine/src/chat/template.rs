//! Runs a model's Jinja chat template the way that Hugging Face's `transformers` does.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, context};

use super::json;

const NAME: &str = "chat template";

/// Instructions that one rendering may run. Some templates are quadratic in the number of turns.
const FUEL: u64 = 200_000_000;

pub(super) struct Template(Environment<'static>);

/// What a template is given.
#[derive(Clone, Copy, Default)]
pub(super) struct Inputs<'a> {
    pub messages: &'a [serde_json::Value],
    pub tools: &'a [serde_json::Value],
    pub thinking: bool,
    /// `low`, `medium` or `high`.
    pub effort: Option<&'a str>,
}

impl Template {
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Self, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        // Otherwise an error keeps a copy of the conversation.
        jinja.set_debug(false);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        jinja.add_test("iterable", |value: &Value| {
            value.kind() != ValueKind::None && value.try_iter().is_ok()
        });
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(invalid)
        });
        jinja.add_global("bos_token", bos);
        jinja.add_global("eos_token", eos);
        jinja.add_template_owned(NAME, normalize(source))?;
        Ok(Self(jinja))
    }

    /// Renders a conversation up to where the model's reply begins.
    pub fn render(&self, inputs: Inputs) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(context! {
            messages => Serde(inputs.messages),
            tools => Serde((!inputs.tools.is_empty()).then_some(inputs.tools)),
            add_generation_prompt => true,
            enable_thinking => inputs.thinking,
            thinking => inputs.thinking,
            reasoning_effort => inputs.effort.map_or(Value::UNDEFINED, Value::from),
            // Where a template offers it, these keep one prompt the start of the next.
            clear_thinking => false,
            preserve_thinking => true,
            tools_in_user_message => false,
        })
    }
}

/// Reads line ends as Jinja does, and turns the `generation` block, which only matters for training,
/// into one that does nothing.
fn normalize(source: &str) -> String {
    let source = source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n");
    let tags = source.split("{%").map(|tag| match tag.split_once("%}") {
        Some((inside, _)) => match inside.trim_matches(['-', '+', ' ']) {
            "generation" => tag.replacen("generation", "if true", 1),
            "endgeneration" => tag.replacen("endgeneration", "endif", 1),
            _ => tag.to_owned(),
        },
        None => tag.to_owned(),
    });
    tags.collect::<Vec<_>>().join("{%")
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Python's `json.dumps`. Characters outside ASCII are always left as they are.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    Ok(match (options.get::<Option<usize>>("indent")?, separators.as_deref()) {
        (Some(indent), _) => json::indented(&value, &" ".repeat(indent)),
        (None, Some([item, key])) => json::separated(&value, (item, key)),
        (None, _) => json::spaced(&value),
    })
}
