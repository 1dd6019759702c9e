//! The conversation, as the result of a list of steps.
//!
//! Running, loading and repairing all go through [`History::apply`], which keeps the turns valid:
//! every call has one result, first thing in the next turn, and no block is one that the API refuses.

mod journal;

use std::path::Path;

use antiphon_client::protocol::{Role, ToolResult};
use antiphon_client::{Block, Request, Turn, Usage};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;

use self::journal::Journal;
use crate::Result;

const FORMAT_VERSION: u32 = 1;
const NEVER_STARTED: &str = "Not run: the run was interrupted before this call started.";
const NEVER_FINISHED: &str =
    "Interrupted: this call started, but the run stopped before it finished. It may have had effects.";

/// An agent's conversation. Only compaction takes turns out of it.
///
/// It serialises as an array of steps; [`History::open`] keeps the same steps in a file, one a line.
#[derive(Debug, Default)]
pub struct History {
    turns: Vec<Turn>,
    /// How many of the first turns have had their thinking removed already.
    stripped: usize,
    /// The calls of the last turn, until all have their results.
    open: Vec<(String, Progress)>,
    preamble: Option<Request>,
    measured: Option<Measured>,
    journal: Option<Journal>,
}

#[derive(Debug)]
enum Progress {
    Waiting,
    Started,
    Done(Box<ToolResult>),
}

/// What the server counted in the last request.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Measured {
    /// How many turns it had.
    pub turns: usize,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    /// The first step: the version of this format.
    AntiphonHistory(u32),
    /// The requests from here on, without their messages.
    Preamble(Box<Request>),
    Turn(Turn),
    Measured(Measured),
    /// The call with this id may have effects from here on.
    Started(String),
    Result(ToolResult),
    /// These turns replace all earlier ones.
    Compacted(Vec<Turn>),
}

impl History {
    /// Loads the history in a file, or creates one that only its owner can read, and from then on
    /// appends each step as it happens. After a crash, calls that had no result are given one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (journal, steps) = Journal::open(path.as_ref())?;
        Ok(Self { journal: Some(journal), ..Self::replay(steps) })
    }

    /// The turns, as the next request sends them but for its cache markers.
    pub fn turns(&self) -> &[Turn] {
        &self.turns
    }

    pub(crate) fn preamble(&self) -> Option<&Request> {
        self.preamble.as_ref()
    }

    pub(crate) fn measured(&self) -> Option<Measured> {
        self.measured.filter(|measured| measured.turns <= self.turns.len())
    }

    /// Notes the usage of a request that held all the turns so far.
    pub(crate) fn measure(&mut self, usage: &Usage) -> Result<()> {
        let cached_tokens = usage.cache_read().saturating_add(usage.cache_written());
        let turns = self.turns.len();
        self.record(Step::Measured(Measured { turns, prompt_tokens: usage.prompt_tokens(), cached_tokens }))
    }

    pub(crate) fn record(&mut self, step: Step) -> Result<()> {
        if let Some(journal) = &mut self.journal {
            journal.append(&step)?;
        }
        self.apply(step);
        Ok(())
    }

    /// Gives every open call a result, in the order of the calls. This follows from the steps
    /// before it, so it is not a step itself, and it works where nothing can be saved any more.
    pub(crate) fn close_calls(&mut self) {
        let results = self.open.drain(..).map(|(id, progress)| match progress {
            Progress::Waiting => Block::tool_error(id, NEVER_STARTED),
            Progress::Started => Block::tool_error(id, NEVER_FINISHED),
            Progress::Done(result) => Block::ToolResult(*result),
        });
        let results: Vec<_> = results.collect();
        if !results.is_empty() {
            self.turns.push(Turn::user(results));
        }
    }

    fn replay(steps: impl IntoIterator<Item = Step>) -> Self {
        let mut history = Self::default();
        steps.into_iter().for_each(|step| history.apply(step));
        history.close_calls();
        history
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::AntiphonHistory(_) => {}
            Step::Preamble(next) => {
                // The API refuses thinking that was signed under other tools or another system prompt.
                if self.preamble.as_ref().is_some_and(|it| it.tools != next.tools || it.system != next.system)
                {
                    self.close_calls();
                    let turns = self.turns.split_off(self.stripped);
                    self.push_without_thinking(turns);
                    self.stripped = self.turns.len();
                }
                self.preamble = Some(*next);
            }
            Step::Turn(turn) => self.push(turn),
            Step::Measured(measured) => self.measured = Some(measured),
            Step::Started(id) => self.advance(&id, Progress::Started),
            Step::Result(result) => self.advance(&result.tool_use_id.clone(), Progress::Done(result.into())),
            Step::Compacted(turns) => {
                (self.turns, self.open, self.stripped, self.measured) = Default::default();
                self.push_without_thinking(turns);
            }
        }
    }

    fn push_without_thinking(&mut self, turns: Vec<Turn>) {
        for mut turn in turns {
            turn.content.retain(|block| !is_thinking(block));
            self.push(turn);
        }
    }

    fn push(&mut self, mut turn: Turn) {
        let mut blocks = Vec::new();
        for mut block in std::mem::take(&mut turn.content).into_blocks() {
            block.set_cache_control(None);
            match block {
                Block::ToolResult(result) => self.apply(Step::Result(result)),
                Block::Text(text) if text.text.trim().is_empty() => {}
                Block::ToolUse(mut call) if !call.input.is_object() => {
                    call.input = json!({});
                    blocks.push(Block::ToolUse(call));
                }
                other => blocks.push(other),
            }
        }
        while blocks.pop_if(|block| is_thinking(block)).is_some() {}
        if blocks.is_empty() {
            return;
        }
        self.close_calls();
        if turn.role == Role::Assistant {
            let calls = blocks.iter().filter_map(Block::as_tool_use);
            self.open.extend(calls.map(|call| (call.id.clone(), Progress::Waiting)));
        }
        self.turns.push(Turn { content: blocks.into(), ..turn });
    }

    /// News of a call that is not open is dropped.
    fn advance(&mut self, id: &str, news: Progress) {
        let is_done = |progress: &Progress| matches!(progress, Progress::Done(_));
        if let Some((_, progress)) = self.open.iter_mut().find(|(open, it)| open == id && !is_done(it)) {
            *progress = news;
        }
        if self.open.iter().all(|(_, progress)| is_done(progress)) {
            self.close_calls();
        }
    }
}

fn is_thinking(block: &Block) -> bool {
    matches!(block, Block::Thinking(_) | Block::RedactedThinking(_))
}

/// Takes over turns from elsewhere, and repairs them. A call without a result may have run.
impl From<Vec<Turn>> for History {
    fn from(turns: Vec<Turn>) -> Self {
        Self::replay(turns.into_iter().flat_map(|turn| {
            let calls = turn.content.iter().filter_map(Block::as_tool_use);
            let started: Vec<_> = calls.map(|call| Step::Started(call.id.clone())).collect();
            std::iter::once(Step::Turn(turn)).chain(started)
        }))
    }
}

/// Refuses steps that do not open with the version that this crate writes.
fn check_version(first: Option<&Step>) -> Result<(), String> {
    match first {
        Some(Step::AntiphonHistory(FORMAT_VERSION)) => Ok(()),
        Some(Step::AntiphonHistory(other)) => {
            Err(format!("this history has version {other}, and only version {FORMAT_VERSION} can be read"))
        }
        _ => Err("this is not an agent's history".into()),
    }
}

impl Serialize for History {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let steps = std::iter::once(Step::AntiphonHistory(FORMAT_VERSION))
            .chain(self.preamble.clone().map(|preamble| Step::Preamble(preamble.into())))
            .chain(self.turns.iter().cloned().map(Step::Turn))
            .chain(self.measured.map(Step::Measured));
        serializer.collect_seq(steps)
    }
}

impl<'de> Deserialize<'de> for History {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let steps = Vec::<Step>::deserialize(deserializer)?;
        check_version(steps.first()).map_err(serde::de::Error::custom)?;
        Ok(Self::replay(steps))
    }
}

#[cfg(test)]
mod tests;
