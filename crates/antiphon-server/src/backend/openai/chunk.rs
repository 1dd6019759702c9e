//! What is read of a chat completion, or of one chunk of a streamed one. Any field may be null or missing.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Deserialize)]
pub(super) struct Chunk<'a> {
    #[serde(borrow)]
    pub choices: Option<Vec<Choice<'a>>>,
    #[serde(borrow)]
    pub error: Option<&'a RawValue>,
    usage: Option<Usage>,
    /// llama-server's, before the first token.
    prompt_progress: Option<Progress>,
    /// llama-server's.
    timings: Option<Timings>,
}

#[derive(Deserialize)]
pub(super) struct Choice<'a> {
    #[serde(borrow)]
    pub delta: Option<Said<'a>>,
    #[serde(borrow)]
    pub message: Option<Said<'a>>,
    pub finish_reason: Option<String>,
    /// vLLM's name for the stop sequence or token, and SGLang's.
    pub stop_reason: Option<Value>,
    pub matched_stop: Option<Value>,
}

#[derive(Deserialize)]
pub(super) struct Said<'a> {
    /// A string, or an array of [`Part`]s.
    #[serde(borrow)]
    pub content: Option<&'a RawValue>,
    pub reasoning: Option<String>,
    pub reasoning_content: Option<String>,
    pub refusal: Option<String>,
    #[serde(borrow)]
    pub tool_calls: Option<Vec<Fragment<'a>>>,
}

#[derive(Deserialize)]
pub(super) struct Part {
    pub text: Option<String>,
    pub thinking: Option<Vec<Part>>,
}

/// A call, or some of one.
#[derive(Deserialize)]
pub(super) struct Fragment<'a> {
    pub index: Option<i64>,
    pub id: Option<String>,
    #[serde(borrow)]
    pub function: Option<Function<'a>>,
}

#[derive(Default, Deserialize)]
pub(super) struct Function<'a> {
    pub name: Option<String>,
    #[serde(borrow)]
    pub arguments: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<Details>,
    /// DeepSeek's.
    prompt_cache_hit_tokens: Option<u64>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
}

#[derive(Deserialize)]
struct Progress {
    total: Option<u64>,
    cache: Option<u64>,
}

#[derive(Deserialize)]
struct Timings {
    cache_n: Option<u64>,
    predicted_n: Option<u64>,
}

/// The upstream's counts of tokens, as far as it has given them.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub prompt: Option<u64>,
    pub cached: Option<u64>,
    pub output: Option<u64>,
}

impl Chunk<'_> {
    /// Brings `earlier` up to date. Some servers write 0 for what they have not counted.
    pub fn counts(&self, earlier: Counts) -> Counts {
        let (usage, progress, timings) =
            (self.usage.as_ref(), self.prompt_progress.as_ref(), self.timings.as_ref());
        let first = |counts: &[Option<u64>]| counts.iter().flatten().copied().find(|&count| count > 0);
        Counts {
            prompt: first(&[
                usage.and_then(|it| it.prompt_tokens),
                progress.and_then(|it| it.total),
                earlier.prompt,
            ]),
            cached: first(&[
                usage.and_then(|it| it.prompt_tokens_details.as_ref()?.cached_tokens),
                usage.and_then(|it| it.prompt_cache_hit_tokens),
                progress.and_then(|it| it.cache),
                timings.and_then(|it| it.cache_n),
                earlier.cached,
            ]),
            output: first(&[
                usage.and_then(|it| it.completion_tokens),
                timings.and_then(|it| it.predicted_n),
                earlier.output,
            ]),
        }
    }
}

/// A string's text. Some servers give JSON as it is where it should be quoted, and then this is that JSON.
pub(super) fn text(value: &RawValue) -> serde_json::Result<String> {
    if value.get().starts_with('"') { serde_json::from_str(value.get()) } else { Ok(value.get().to_owned()) }
}
