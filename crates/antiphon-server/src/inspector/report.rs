//! The list as the page reads it, with each miss explained and priced.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use antiphon_protocol::{self as protocol, Cause, Excerpt, Relation, Usage};
use serde::Serialize;

use super::Inspection;
use super::history::{Earlier, Entry};
use super::progress::Figures;
use crate::Server;

#[derive(Serialize)]
pub(super) struct Report {
    run: String,
    /// The `since` to ask with next.
    revision: u64,
    /// Requests before this one are forgotten.
    oldest: Option<u64>,
    keeps_text: bool,
    requests: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    number: u64,
    conversation: u64,
    id: String,
    /// In seconds since 1970.
    at: f64,
    key: String,
    workspace: String,
    title: Option<String>,
    messages: Option<usize>,
    tools: Option<usize>,
    tokens: Option<Tokens>,
    #[serde(flatten)]
    figures: Figures,
    compared_with: Option<Compared>,
    misses: Vec<Miss>,
}

#[derive(Serialize)]
struct Tokens {
    read: u64,
    written: u64,
    uncached: u64,
    output: u64,
}

#[derive(Serialize)]
struct Compared {
    number: u64,
    same_conversation: bool,
}

#[derive(Serialize)]
struct Miss {
    label: &'static str,
    what: String,
    advice: String,
    excerpt: Option<Excerpt>,
    tokens: u64,
    /// What they cost beyond the price of reading them.
    cost: Option<f64>,
}

impl Report {
    /// The requests that are running, or have changed after the revision `since`.
    pub fn new(server: &Server, since: u64) -> Self {
        let inspector = &server.inspector;
        let revision = inspector.revision.load(Ordering::SeqCst);
        let entries = inspector.history().entries.clone();
        // A request's misses are known only once the earlier one's usage is.
        let is_news = |entry: &&Arc<Entry>| {
            let earlier = entry.earlier.iter().map(|earlier| &earlier.progress);
            earlier.chain([&entry.progress]).any(|progress| progress.revision() > since)
        };
        Self {
            run: inspector.run.clone(),
            revision,
            oldest: entries.iter().map(|entry| entry.number).min(),
            keeps_text: inspector.keeps == Inspection::Text,
            requests: entries.iter().filter(is_news).map(|entry| Row::new(server, entry)).collect(),
        }
    }
}

impl Row {
    fn new(server: &Server, entry: &Entry) -> Self {
        let (figures, earlier) = (entry.progress.figures(), entry.earlier.as_ref());
        Self {
            number: entry.number,
            conversation: entry.conversation,
            id: entry.id.clone(),
            at: entry.at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            key: entry.caller.id().to_string(),
            workspace: entry.caller.workspace().to_string(),
            title: entry.title.clone(),
            messages: entry.messages,
            tools: entry.tools,
            tokens: figures.usage.as_ref().map(|usage| Tokens {
                read: usage.cache_read(),
                written: usage.cache_written(),
                uncached: usage.input_tokens,
                output: usage.output_tokens,
            }),
            compared_with: earlier.map(|earlier| Compared {
                number: earlier.number,
                same_conversation: earlier.relation == Relation::Predecessor,
            }),
            misses: earlier.and_then(|earlier| misses(server, earlier, &figures)).unwrap_or_default(),
            figures,
        }
    }
}

fn misses(server: &Server, earlier: &Earlier, figures: &Figures) -> Option<Vec<Miss>> {
    let (mut usage, earlier_usage) = (figures.usage.clone()?, earlier.progress.figures().usage?);
    let price = |usage: &Usage| server.prices.cost(figures.model.as_deref()?, usage);
    let outcome = protocol::Earlier { usage: &earlier_usage, age: earlier.age, answered: earlier.answered };
    let misses =
        earlier.comparison.misses(outcome, &usage).into_iter().map(|protocol::Miss { tokens, cause }| {
            let paid = price(&usage);
            count_as_read(&mut usage, tokens);
            let cost = paid.zip(price(&usage)).map(|(paid, if_read)| paid - if_read);
            let (label, what, advice) = (cause.label(), cause.to_string(), cause.advice());
            let excerpt =
                if let Cause::Changed { difference, .. } = cause { difference.excerpt } else { None };
            Miss { label, what, advice, excerpt, tokens, cost }
        });
    Some(misses.collect())
}

/// Lengthens the prefix that was read. What follows it is written for an hour, then written for five
/// minutes, then uncached.
fn count_as_read(usage: &mut Usage, tokens: u64) {
    let written = tokens.min(usage.cache_written());
    usage.cache_read_input_tokens = Some(usage.cache_read().saturating_add(tokens));
    usage.cache_creation_input_tokens = Some(usage.cache_written() - written);
    usage.input_tokens = usage.input_tokens.saturating_sub(tokens - written);
    if let Some(split) = &mut usage.cache_creation {
        split.ephemeral_1h_input_tokens = split.ephemeral_1h_input_tokens.saturating_sub(written);
    }
}
