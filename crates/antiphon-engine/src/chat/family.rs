//! How each family of models writes tool calls and thinking.
//!
//! A description is the one source for the calls in a rendered history, the grammar that a new call
//! is held to, and the parser that reads it. So the three cannot disagree.

use serde_json::{Map, Value};

use super::json;

/// Tags that count as markup even where the template does not spell them out.
pub(super) const TAGS: &[&str] = &["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"];

/// The calls of one reply are `open call (between call)* close`, and a call is
/// `before_name NAME after_name ARGUMENTS after_arguments`.
#[derive(Debug)]
pub(super) struct Family {
    pub name: &'static str,
    /// The start of `open` and `before_name` that leaves no doubt that calls follow.
    pub marker: Option<&'static str>,
    /// A token that may announce calls, and that history leaves out.
    pub herald: Option<&'static str>,
    pub open: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub arguments: Arguments,
    pub after_arguments: &'static str,
    /// `None` if a reply holds one call at most.
    pub between: Option<&'static str>,
    pub close: &'static str,
    /// `before_name` and `after_name` as the template has them, if that is not how the model writes them.
    pub in_template: Option<(&'static str, &'static str)>,
    /// What surrounds text that comes before calls.
    pub aside: (&'static str, &'static str),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Arguments {
    Json,
    /// `before_key KEY after_key VALUE after_value` for each. Strings are bare, and other values are JSON.
    Tagged {
        before_key: &'static str,
        after_key: &'static str,
        after_value: &'static str,
    },
    /// Like JSON without spaces, but keys are bare and sorted, and strings stand unescaped between quotes.
    Quoted {
        quote: &'static str,
    },
}

const HERMES: Family = Family {
    name: "Hermes JSON",
    marker: Some("<tool_call>"),
    herald: None,
    open: "",
    before_name: "<tool_call>\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    arguments: Arguments::Json,
    after_arguments: "}\n</tool_call>",
    between: Some("\n"),
    close: "",
    in_template: None,
    aside: ("", ""),
};

/// For templates that know nothing of tools.
pub(super) const GENERIC: Family = Family {
    name: "generic",
    open: "<tool_call>[",
    before_name: "{\"name\": \"",
    after_arguments: "}",
    between: Some(", "),
    close: "]</tool_call>",
    ..HERMES
};

const GLM: Family = Family {
    name: "GLM 4.7",
    before_name: "<tool_call>",
    after_name: "",
    arguments: Arguments::Tagged {
        before_key: "<arg_key>",
        after_key: "</arg_key><arg_value>",
        after_value: "</arg_value>",
    },
    after_arguments: "</tool_call>",
    between: Some(""),
    ..HERMES
};

const MISTRAL: Family = Family {
    name: "Mistral",
    marker: Some("[TOOL_CALLS]"),
    before_name: "[TOOL_CALLS]",
    after_name: "[ARGS]",
    after_arguments: "",
    between: Some(""),
    ..HERMES
};

/// The id of every call in a prompt. The ids that clients see are made later, so a reply could not be
/// rendered as it was generated if the model chose its own. Results follow in the order of their calls.
pub(super) const CALL_ID: &str = "call00000";

/// The families that a template can belong to.
pub(super) const NATIVE: &[Family] = &[
    HERMES,
    Family {
        name: "Qwen XML",
        before_name: "<tool_call>\n<function=",
        after_name: ">\n",
        arguments: Arguments::Tagged {
            before_key: "<parameter=",
            after_key: ">\n",
            after_value: "\n</parameter>\n",
        },
        after_arguments: "</function>\n</tool_call>",
        ..HERMES
    },
    GLM,
    Family {
        name: "GLM 4.5",
        after_name: "\n",
        arguments: Arguments::Tagged {
            before_key: "<arg_key>",
            after_key: "</arg_key>\n<arg_value>",
            after_value: "</arg_value>\n",
        },
        between: Some("\n"),
        ..GLM
    },
    Family {
        name: "gpt-oss",
        marker: Some("<|channel|>commentary"),
        before_name: "<|channel|>commentary to=functions.",
        after_name: " <|constrain|>json<|message|>",
        after_arguments: "",
        between: None,
        in_template: Some((" to=functions.", "<|channel|>commentary json<|message|>")),
        aside: ("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
        ..HERMES
    },
    Family {
        name: "Gemma 4",
        marker: Some("<|tool_call>"),
        before_name: "<|tool_call>call:",
        after_name: "",
        arguments: Arguments::Quoted { quote: "<|\"|>" },
        after_arguments: "<tool_call|>",
        between: Some(""),
        ..HERMES
    },
    MISTRAL,
    Family { name: "Mistral Small 3.2", after_name: "[CALL_ID]call00000[ARGS]", ..MISTRAL },
    Family {
        name: "Mistral Nemo",
        marker: Some("[TOOL_CALLS]"),
        open: "[TOOL_CALLS][",
        after_arguments: ", \"id\": \"call00000\"}",
        close: "]",
        ..GENERIC
    },
    Family {
        name: "Llama 3",
        marker: None,
        herald: Some("<|python_tag|>"),
        before_name: "{\"name\": \"",
        after_name: "\", \"parameters\": ",
        after_arguments: "}",
        between: None,
        ..HERMES
    },
];

/// Makes request text inert.
type Hide<'a> = &'a dyn Fn(&str) -> String;

impl Family {
    /// Everything that comes before the first call's name.
    pub fn opening(&self) -> String {
        [self.open, self.before_name].concat()
    }

    /// One call, as the model writes it.
    pub fn call(&self, name: &str, input: &Map<String, Value>, hide: Hide) -> String {
        self.call_between((self.before_name, self.after_name), name, input, hide)
    }

    /// One call, as the template writes it.
    pub fn call_in_template(&self, name: &str, input: &Map<String, Value>) -> String {
        let around_name = self.in_template.unwrap_or((self.before_name, self.after_name));
        self.call_between(around_name, name, input, &str::to_owned)
    }

    /// Joins all the calls of one reply.
    pub fn join(&self, calls: &[String]) -> String {
        [self.open, &calls.join(self.between.unwrap_or_default()), self.close].concat()
    }

    fn call_between(
        &self,
        around: (&str, &str),
        name: &str,
        input: &Map<String, Value>,
        hide: Hide,
    ) -> String {
        let arguments = match self.arguments {
            Arguments::Json => hide(&json::spaced(input)),
            Arguments::Tagged { before_key, after_key, after_value } => {
                let argument = |(key, value): (&String, &Value)| {
                    let value = value.as_str().map_or_else(|| hide(&json::spaced(value)), hide);
                    [before_key, &hide(key), after_key, &value, after_value].concat()
                };
                input.iter().map(argument).collect()
            }
            Arguments::Quoted { quote } => quoted_object(input, quote, hide),
        };
        [around.0, &hide(name), around.1, &arguments, self.after_arguments].concat()
    }
}

fn quoted_object(members: &Map<String, Value>, quote: &str, hide: Hide) -> String {
    let members = members.iter().map(|(key, value)| format!("{}:{}", hide(key), quoted(value, quote, hide)));
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

fn quoted(value: &Value, quote: &str, hide: Hide) -> String {
    match value {
        Value::String(text) => [quote, &hide(text), quote].concat(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(|item| quoted(item, quote, hide)).collect::<Vec<_>>().join(","))
        }
        Value::Object(members) => quoted_object(members, quote, hide),
        scalar => scalar.to_string(),
    }
}

/// A reply with thinking is `open THINKING close resume`, and then calls or `answer TEXT`.
#[derive(Debug)]
pub(super) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    pub resume: &'static str,
    pub answer: &'static str,
    /// Whether templates of models that cannot think mention these tags too.
    pub is_inherited: bool,
}

const THINK_TAGS: Thinking =
    Thinking { open: "<think>", close: "</think>", resume: "", answer: "", is_inherited: true };

pub(super) const THINKING: &[Thinking] = &[
    THINK_TAGS,
    Thinking { open: "[THINK]", close: "[/THINK]", is_inherited: false, ..THINK_TAGS },
    Thinking { open: "<|channel>thought\n", close: "<channel|>", is_inherited: false, ..THINK_TAGS },
    Thinking {
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        resume: "<|start|>assistant",
        answer: "<|channel|>final<|message|>",
        is_inherited: false,
    },
];
