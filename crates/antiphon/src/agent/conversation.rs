//! Drives one turn: events go to the audience, calls go through the gate, and Ctrl-C ends it.

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use antiphon_agent::{Agent, Approval, Block, ErrorKind, ToolUse};
use serde::Serialize;
use tokio::sync::{Notify, mpsc, oneshot};

use super::permission::{Gate, Verdict};
use super::ui::{Answer, View};
use super::{Saved, Setup, prompt};
use crate::terminal::print_json_line;

/// Streamed text is drawn at this pace, however fast it comes.
const FRAME: Duration = Duration::from_millis(50);

pub struct Conversation {
    id: String,
    model: String,
    agent: Agent,
    /// Goes ahead of the first task.
    surroundings: Option<String>,
    calls: mpsc::Receiver<(ToolUse, oneshot::Sender<Approval>)>,
}

pub enum Audience {
    Person(Box<View>),
    /// Reads JSON Lines on stdout.
    Program,
}

/// How a turn ended, and what it used.
#[derive(Serialize)]
#[serde(tag = "type", rename = "end")]
pub struct Report {
    pub status: Status,
    pub answer: Option<String>,
    pub error: Option<String>,
    pub conversation: String,
    pub model: String,
    /// The calls that needed permission and did not get it.
    pub denied: u32,
    pub prompt_tokens: u64,
    pub cache_read_tokens: u64,
    pub output_tokens: u64,
    pub cost: f64,
    pub seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Answered = 0,
    Failed = 1,
    Incomplete = 3,
    Limit = 4,
    Interrupted = 130,
}

impl Conversation {
    pub fn new(setup: &Setup, Saved { id, history }: Saved) -> Self {
        let surroundings = (history.turns().is_empty())
            .then(|| prompt::surroundings(&setup.folder, setup.profile.window, setup.is_small()));
        // The turn decides rather than the hook, so that nothing is drawn over a question.
        let (sender, calls) = mpsc::channel(1);
        let agent = setup.agent().with_history(history).approve(move |call| {
            let sender = sender.clone();
            async move {
                let (decide, decision) = oneshot::channel();
                _ = sender.send((call, decide)).await;
                decision.await.unwrap_or(false.into())
            }
        });
        Self { id, model: setup.profile.id.clone(), agent, surroundings, calls }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// An empty task goes on with the last one. It fails only if the audience is gone.
    pub async fn turn(&mut self, task: &str, gate: &mut Gate, audience: &mut Audience) -> io::Result<Report> {
        let (started, before, mut denied) = (Instant::now(), self.agent.spent(), 0);
        let texts = self.surroundings.take().into_iter().chain((!task.is_empty()).then(|| task.to_owned()));
        let stop = Notify::new();
        let mut run = self.agent.run(texts.map(Block::text).collect::<Vec<_>>()).until(async {
            tokio::select! {
                _ = tokio::signal::ctrl_c() => {}
                () = stop.notified() => {}
            }
        });
        let mut frames = tokio::time::interval(FRAME);
        frames.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        loop {
            tokio::select! {
                event = run.next_event() => match (event, &mut *audience) {
                    (Some(event), Audience::Person(view)) => view.show(&event)?,
                    (Some(event), Audience::Program) => print_json_line(&event)?,
                    (None, _) => break,
                },
                Some((call, decide)) = self.calls.recv() => if !decide.is_closed() {
                    match audience.decide(&call, gate, &mut denied).await? {
                        Some(approval) => _ = decide.send(approval),
                        None => stop.notify_one(),
                    }
                },
                _ = frames.tick() => if let Audience::Person(view) = audience {
                    view.draw(started.elapsed())?;
                },
            }
        }
        let outcome = run.await;

        let after = self.agent.spent();
        let report = Report {
            status: outcome.as_ref().map_or_else(|error| Status::of(error.kind()), |_| Status::Answered),
            answer: outcome.as_ref().map_or_else(|error| error.reply(), Some).map(|reply| reply.text()),
            error: outcome.err().map(|error| format!("{:#}", anyhow::Error::new(error))),
            conversation: self.id.clone(),
            model: self.model.clone(),
            denied,
            prompt_tokens: after.prompt_tokens - before.prompt_tokens,
            cache_read_tokens: after.cache_read_tokens - before.cache_read_tokens,
            output_tokens: after.output_tokens - before.output_tokens,
            cost: after.cost - before.cost,
            seconds: started.elapsed().as_secs_f64(),
        };
        match audience {
            Audience::Person(view) => view.finish(&report)?,
            Audience::Program => print_json_line(&report)?,
        }
        Ok(report)
    }
}

impl Audience {
    /// `None` if the user stops the turn instead.
    async fn decide(
        &mut self,
        call: &ToolUse,
        gate: &mut Gate,
        denied: &mut u32,
    ) -> io::Result<Option<Approval>> {
        let question = match gate.check(call) {
            Verdict::Settled(approval) => return Ok(Some(approval)),
            Verdict::Ask(question) => question,
        };
        let approval = match self {
            Self::Person(view) if view.can_ask() => match view.ask(call, &question).await? {
                Answer::Stop => return Ok(None),
                Answer::No => Approval::from(false),
                Answer::Yes => Approval::Allow,
                Answer::Always => {
                    gate.always_allow(question);
                    Approval::Allow
                }
            },
            _ => question.unattended(),
        };
        *denied += u32::from(approval != Approval::Allow);
        Ok(Some(approval))
    }
}

impl Status {
    fn of(error: ErrorKind) -> Self {
        use ErrorKind::*;
        match error {
            Refused | Truncated | Stopped => Self::Incomplete,
            TurnLimit | CostLimit | Repeating | ContextFull => Self::Limit,
            Cancelled => Self::Interrupted,
            _ => Self::Failed,
        }
    }

    pub fn exit_code(self) -> ExitCode {
        ExitCode::from(self as u8)
    }
}
