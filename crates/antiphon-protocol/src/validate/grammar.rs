//! Every field that a request may hold, as data for [`shape`](super::shape) to walk.

use super::shape::Shape::{
    self, Any, Bool, Choice, Integer, List, Matching, Number, Object, Record, Tagged, Text, TextOr,
};
use super::shape::{Field, Gate, Pattern, Variant, nullable, optional, required, variant};

pub(super) const REQUEST: &[Field] = &[
    required("model", Text),
    required("max_tokens", Integer { min: 0 }).when(Gate::Generating),
    required("messages", List(&Record(TURN))),
    optional("system", TextOr(&List(&Tagged(&[TEXT])))),
    optional("tools", List(&Shape::Tool)),
    optional("tool_choice", Tagged(TOOL_CHOICE)),
    optional("thinking", Tagged(THINKING)),
    optional("output_config", Record(OUTPUT_CONFIG)),
    nullable("output_format", Record(OUTPUT_FORMAT)),
    CACHE_CONTROL,
    nullable("speed", Choice(&["standard", "fast"])),
    optional("stream", Bool).when(Gate::Generating),
    optional("stop_sequences", List(&Text)).when(Gate::Generating),
    optional("metadata", Record(&[nullable("user_id", Text)])).when(Gate::Generating),
    optional("service_tier", Choice(&["auto", "standard_only"])).when(Gate::Generating),
    nullable("inference_geo", Text).when(Gate::Generating),
    nullable("container", TextOr(&Object)).when(Gate::Generating),
    nullable("diagnostics", Record(&[nullable("previous_message_id", Text)])).when(Gate::Generating),
    optional("temperature", Number).when(Gate::Sampling),
    optional("top_p", Number).when(Gate::Sampling),
    optional("top_k", Integer { min: -1 }).when(Gate::Sampling),
    nullable("context_management", Object).when(Gate::Beta(&["context-management-", "compact-"])),
    nullable("compaction", Object).when(COMPACTION),
    optional("mcp_servers", List(&Object)).when(MCP),
    nullable("thread", Object).when(Gate::Beta(&["message-threads-"])),
    nullable("resumption", Object).when(RESUMPTION),
    nullable("server_timeout_minutes", Integer { min: 15 }).when(RESUMPTION),
    nullable("fallbacks", Any).when(FALLBACK),
];

const COMPACTION: Gate = Gate::Beta(&["compact-"]);
const FALLBACK: Gate = Gate::Beta(&["server-side-fallback-"]);
const MCP: Gate = Gate::Beta(&["mcp-client-"]);
const RESUMPTION: Gate = Gate::Beta(&["resumption-"]);
const TOOL_CHANGES: Gate = Gate::Beta(&["mid-conversation-tool-changes-", "inline-tools-"]);

const CALL_ID: Pattern = Pattern { prefix: "", symbols: "_-", max: None };
const SERVER_CALL_ID: Pattern = Pattern { prefix: "srvtoolu_", symbols: "_", max: None };
const TOOL_NAME: Pattern = Pattern { prefix: "", symbols: "_-", max: Some(128) };
pub(super) const PROPERTY_NAME: Pattern = Pattern { prefix: "", symbols: "_.-", max: Some(64) };

const CACHE_CONTROL: Field =
    nullable("cache_control", Tagged(&[variant("ephemeral", &[optional("ttl", Choice(&["5m", "1h"]))])]));

const TURN: &[Field] = &[
    required("role", Shape::Role),
    required("content", TextOr(&List(&Shape::Block(BLOCKS)))),
    nullable("output_config", Record(&[EFFORT])).when(Gate::Beta(&["mid-conversation-output-config-"])),
    nullable("clear_at", Any).when(Gate::Beta(&["mid-conversation-system-clear-at-"])),
];

// Blocks

const BLOCKS: &[Variant] = &[
    TEXT,
    variant("tool_use", TOOL_USE),
    variant("tool_result", TOOL_RESULT),
    variant("thinking", &[required("thinking", Text), optional("signature", Text)]),
    variant("redacted_thinking", &[required("data", Text)]),
    IMAGE,
    DOCUMENT,
    SEARCH_RESULT,
    variant("server_tool_use", SERVER_TOOL_USE),
    variant("web_search_tool_result", SERVER_TOOL_RESULT),
    variant("web_fetch_tool_result", SERVER_TOOL_RESULT),
    variant("code_execution_tool_result", SERVER_TOOL_RESULT),
    variant("bash_code_execution_tool_result", SERVER_TOOL_RESULT),
    variant("text_editor_code_execution_tool_result", SERVER_TOOL_RESULT),
    variant("tool_search_tool_result", SERVER_TOOL_RESULT),
    variant("container_upload", &[required("file_id", Text), CACHE_CONTROL]),
    Variant::opaque("mcp_tool_use", MCP),
    Variant::opaque("mcp_tool_result", MCP),
    Variant::opaque("compaction", COMPACTION),
    Variant::opaque("tool_addition", TOOL_CHANGES),
    Variant::opaque("tool_removal", TOOL_CHANGES),
    Variant::opaque("fallback", FALLBACK),
];

const TEXT: Variant =
    variant("text", &[required("text", Text), nullable("citations", List(&Object)), CACHE_CONTROL]);

const URL: Variant = variant("url", &[required("url", Text)]);
const FILE: Variant = variant("file", &[required("file_id", Text)]);
const CITATIONS: Field = nullable("citations", Record(&[optional("enabled", Bool)]));

const IMAGE_TYPES: Shape = Choice(&["image/jpeg", "image/png", "image/gif", "image/webp"]);
const IMAGE_SOURCES: &[Variant] =
    &[variant("base64", &[required("media_type", IMAGE_TYPES), required("data", Text)]), URL, FILE];
const IMAGE: Variant = variant(
    "image",
    &[
        required("source", Tagged(IMAGE_SOURCES)),
        nullable("transformations", Record(&[optional("oversized_image", Choice(&["downsize", "error"]))])),
        CACHE_CONTROL,
    ],
);

const DOCUMENT_SOURCES: &[Variant] = &[
    variant("base64", &[required("media_type", Choice(&["application/pdf"])), required("data", Text)]),
    variant("text", &[required("media_type", Choice(&["text/plain"])), required("data", Text)]),
    variant("content", &[required("content", TextOr(&List(&Tagged(&[TEXT, IMAGE]))))]),
    URL,
    FILE,
];
const DOCUMENT: Variant = variant(
    "document",
    &[
        required("source", Tagged(DOCUMENT_SOURCES)),
        nullable("title", Text),
        nullable("context", Text),
        CITATIONS,
        CACHE_CONTROL,
    ],
);

const SEARCH_RESULT: Variant = variant(
    "search_result",
    &[
        required("source", Text),
        required("title", Text),
        required("content", List(&Tagged(&[TEXT]))),
        CITATIONS,
        CACHE_CONTROL,
    ],
);

const TOOL_USE: &[Field] = &[
    required("id", Matching(CALL_ID)),
    required("name", Text),
    required("input", Object),
    optional("caller", Object),
    nullable("toolset_name", Text),
    CACHE_CONTROL,
];

const RESULT_BLOCKS: &[Variant] = &[
    TEXT,
    IMAGE,
    DOCUMENT,
    SEARCH_RESULT,
    variant("tool_reference", &[required("tool_name", Text), CACHE_CONTROL]),
    Variant::opaque("browser_state", Gate::Open),
];
const TOOL_RESULT: &[Field] = &[
    required("tool_use_id", Matching(CALL_ID)),
    optional("content", TextOr(&List(&Shape::Block(RESULT_BLOCKS)))),
    optional("is_error", Bool),
    optional("status", Choice(&["running", "completed", "failed"])),
    nullable("toolset_name", Text),
    CACHE_CONTROL,
];

const SERVER_TOOL_USE: &[Field] = &[
    required("id", Matching(SERVER_CALL_ID)),
    required("name", Text),
    required("input", Object),
    optional("caller", Object),
    CACHE_CONTROL,
];
const SERVER_TOOL_RESULT: &[Field] = &[
    required("tool_use_id", Matching(SERVER_CALL_ID)),
    required("content", Any),
    optional("caller", Object),
    CACHE_CONTROL,
];

// Tools

pub(super) const CUSTOM_TOOL: &[Field] = &[
    nullable("type", Choice(&["custom"])),
    required("name", Matching(TOOL_NAME)),
    optional("description", Text),
    required("input_schema", Object),
    optional("strict", Bool),
    optional("defer_loading", Bool),
    nullable("eager_input_streaming", Bool),
    optional("input_examples", List(&Object)),
    optional("allowed_callers", List(&Text)),
    CACHE_CONTROL,
];

/// What built-in tools share. Each has settings of its own, which are not checked.
pub(super) const BUILTIN_TOOL: &[Field] =
    &[optional("name", Text), optional("defer_loading", Bool), CACHE_CONTROL];

const ONE_CALL: Field = optional("disable_parallel_tool_use", Bool);
const TOOL_CHOICE: &[Variant] = &[
    variant("auto", &[ONE_CALL]),
    variant("any", &[ONE_CALL]),
    variant("tool", &[required("name", Text), ONE_CALL]),
    variant("none", &[]),
];

// Thinking and output

const DISPLAY: Field = nullable(
    "display",
    Shape::BetaChoice(
        &["summarized", "omitted"],
        &[("updates", "thinking-display-updates-"), ("titles", "thinking-display-titles-")],
    ),
);
const BLOCK_BINDING: Field =
    nullable("block_binding", Object).when(Gate::Beta(&["thinking-binding-controls-"]));
const THINKING: &[Variant] = &[
    variant("adaptive", &[DISPLAY, BLOCK_BINDING]),
    variant("enabled", &[required("budget_tokens", Integer { min: 1024 }), DISPLAY, BLOCK_BINDING]),
    variant("disabled", &[]),
    variant("between_tools", &[]),
    variant("auto", &[DISPLAY, BLOCK_BINDING]),
];

const EFFORT: Field = nullable("effort", Choice(&["low", "medium", "high", "xhigh", "max"]));
const OUTPUT_FORMAT: &[Field] = &[required("type", Choice(&["json_schema"])), required("schema", Object)];
const OUTPUT_CONFIG: &[Field] = &[
    EFFORT,
    nullable("format", Record(OUTPUT_FORMAT)),
    nullable("task_budget", Object).when(Gate::Beta(&["task-budgets-"])),
];
