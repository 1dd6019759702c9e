//! Puts a batch's results in the order of its requests, by way of a temporary file.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use antiphon_client::Batches;
use antiphon_protocol::BatchOutcome;
use anyhow::{Context, bail, ensure};

use super::plan::{Part, Plan};
use crate::terminal;

/// How many of a batch's failures are described. The rest are only in the output.
const DESCRIBED_FAILURES: usize = 5;

/// Exactly one result for each request of a part.
pub struct Results {
    spool: File,
    /// Where each request's result is in the spool.
    spans: Vec<Range<u64>>,
    pub failures: usize,
    /// The earliest failures, by line.
    pub described: Vec<(usize, String)>,
}

impl Results {
    pub async fn fetch(batches: Batches<'_>, id: &str, plan: &Plan, part: &Part) -> anyhow::Result<Self> {
        let mut spool = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
        let (mut spans, mut written) = (vec![0..0; part.places.len()], 0);
        let (mut failures, mut described) = (0, Vec::new());
        let mut results = batches.results(id).await?;
        while let Some(mut result) = results.next().await? {
            let sent = std::mem::take(&mut result.custom_id);
            let Some((shown, place)) = plan.find(&sent).filter(|(_, place)| part.places.contains(place))
            else {
                bail!(
                    "{id} has a result for {sent:?}, so it was not made from these requests. \
                     Put the right batch's id in the state file, or delete that file to submit anew"
                );
            };
            result.custom_id = shown.to_owned();
            let (line, span) = (plan.lines[place], &mut spans[place - part.places.start]);
            ensure!(span.start == span.end, "{id} has two results for line {line}");
            let json = terminal::json_line(&result)?;
            spool.write_all(json.as_bytes()).context("cannot write a temporary file")?;
            *span = written..written + json.len() as u64;
            written = span.end;
            if let Some(why) = failure(&result.result) {
                failures += 1;
                described.push((line, why));
                described.sort();
                described.truncate(DESCRIBED_FAILURES);
            }
        }
        if let Some(missing) = spans.iter().position(Range::is_empty) {
            bail!("{id} has no result for line {}", plan.lines[part.places.start + missing]);
        }
        Ok(Self { spool: spool.into_inner()?, spans, failures, described })
    }

    pub fn write_in_order(&mut self, output: impl Write) -> io::Result<()> {
        let (mut output, mut line) = (BufWriter::new(output), Vec::new());
        for span in &self.spans {
            line.resize((span.end - span.start) as usize, 0);
            self.spool.seek(SeekFrom::Start(span.start))?;
            self.spool.read_exact(&mut line)?;
            output.write_all(&line)?;
        }
        output.flush()
    }
}

fn failure(outcome: &BatchOutcome) -> Option<String> {
    match outcome {
        BatchOutcome::Succeeded { .. } => None,
        BatchOutcome::Errored { error, .. } => Some(format!("{}: {}", error.error.kind, error.error)),
        other => Some(other.tag().into()),
    }
}
