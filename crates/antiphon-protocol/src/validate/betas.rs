//! The `anthropic-beta` header.

/// The betas whose additions to a request are all in the grammar, most because they have none.
/// Any other name may bring fields of its own.
const KNOWN: &[&str] = &[
    "cache-diagnosis-2026-04-07",
    "code-execution-2025-05-22",
    "compact-2026-01-12",
    "compact-2026-09-04",
    "computer-use-2024-10-22",
    "computer-use-2025-01-24",
    "computer-use-2025-11-24",
    "context-1m-2025-08-07",
    "context-management-2025-06-27",
    "extended-cache-ttl-2025-04-11",
    "fast-mode-2026-02-01",
    "files-api-2025-04-14",
    "fine-grained-tool-streaming-2025-05-14",
    "inline-tools-2026-09-15",
    "interleaved-thinking-2025-05-14",
    "mcp-client-2025-04-04",
    "mcp-client-2025-11-20",
    "message-batches-2024-09-24",
    "message-threads-2026-08-12",
    "mid-conversation-output-config-2026-07-01",
    "mid-conversation-system-clear-at-2026-08-21",
    "mid-conversation-tool-changes-2026-07-01",
    "model-context-window-exceeded-2025-08-26",
    "oauth-2025-04-20",
    "output-128k-2025-02-19",
    "output-300k-2026-03-24",
    "pdfs-2024-09-25",
    "prompt-caching-2024-07-31",
    "resumption-2026-10-08",
    "server-side-fallback-2026-07-01",
    "structured-outputs-2025-11-13",
    "structured-outputs-2025-12-15",
    "task-budgets-2026-03-13",
    "thinking-binding-controls-2026-08-01",
    "thinking-display-titles-2026-12-01",
    "thinking-display-updates-2026-08-18",
    "token-counting-2024-11-01",
    "token-efficient-tools-2025-02-19",
    "web-fetch-2025-09-10",
];

/// The betas that a request names. Collect it from the header's values, each a comma-separated list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Betas(Vec<String>);

impl Betas {
    /// Whether the request names this beta.
    pub fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|beta| beta == name)
    }

    /// The names that this crate does not know. With any of them, unknown fields are let through.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str).filter(|beta| !KNOWN.contains(beta))
    }

    /// Whether the request names any dated version of a beta.
    pub(super) fn has_family(&self, family: &str) -> bool {
        self.0.iter().any(|beta| beta.starts_with(family))
    }
}

impl<S: AsRef<str>> FromIterator<S> for Betas {
    fn from_iter<I: IntoIterator<Item = S>>(lists: I) -> Self {
        let mut names = Vec::new();
        for list in lists {
            names.extend(
                list.as_ref().split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from),
            );
        }
        Self(names)
    }
}
