//! Times the paths whose cost grows with a stream or a conversation, at one size and at ten times it.
//!
//! `cargo bench -p antiphon-protocol --features server`

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use antiphon_protocol::{
    Accumulator, Body, CacheControl, CacheKeys, Context, Event, EventWriter, Piece, Request, Rules,
    StopReason, Turn, Usage,
};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const RUNS: usize = 5;

fn main() -> Outcome {
    for scale in [1, 10] {
        let words = stream(std::iter::repeat_n(Piece::Text(" word".into()), 100_000 * scale))?;
        time("text deltas parsed and accumulated", words.len(), || fold(&words))?;

        let opening = [Piece::ToolCall { name: "write".into() }, Piece::ToolInput(r#"{"text": ""#.into())];
        let filling = std::iter::repeat_n(Piece::ToolInput("ten bytes ".into()), 100_000 * scale);
        let call = stream(opening.into_iter().chain(filling).chain([Piece::ToolInput(r#""}"#.into())]))?;
        time("bytes of tool argument accumulated", 1_000_000 * scale, || fold(&call))?;

        let turns = [Turn::assistant("What else?"), Turn::user("Tell me more.")].into_iter().cycle();
        let mut request = Request::new("local", 100, turns.take(10_000 * scale).collect::<Vec<_>>());
        request.cache_control = Some(CacheControl::default());
        let (body, count) = (serde_json::to_vec(&request)?, request.messages.len());
        time("messages validated", count, || {
            Ok(Body::parse(&body)?.validate(&Context::default(), Rules::Local)?)
        })?;
        time("messages hashed for the ledger", count, || {
            Ok(CacheKeys::new("", "local", &request, Rules::Local))
        })?;
    }
    Ok(())
}

fn stream(pieces: impl Iterator<Item = Piece>) -> Outcome<Vec<String>> {
    let mut writer = EventWriter::new("local");
    let mut events = vec![writer.start(Usage::default())];
    events.extend(pieces.flat_map(|piece| writer.push(piece)));
    events.extend(writer.finish(StopReason::EndTurn.into(), Usage::default()));
    Ok(events.iter().map(serde_json::to_string).collect::<Result<_, _>>()?)
}

fn fold(events: &[String]) -> Outcome {
    let mut accumulator = Accumulator::new();
    for json in events {
        accumulator.push(&serde_json::from_str::<Event>(json)?)?;
    }
    black_box(accumulator.finish()?);
    Ok(())
}

/// Prints the best of a few runs.
fn time<T>(what: &str, count: usize, work: impl Fn() -> Outcome<T>) -> Outcome {
    let mut best = f64::MAX;
    for _ in 0..RUNS {
        let start = Instant::now();
        black_box(work()?);
        best = best.min(start.elapsed().as_secs_f64());
    }
    println!("{count:>9} {what}: {:.1} ms, {:.2} million a second", best * 1e3, count as f64 / best / 1e6);
    Ok(())
}
