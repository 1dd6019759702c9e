//! Reads a relayed reply on the side, and changes none of it.

use antiphon_protocol::{Accumulator, ApiError, Event, StopReason, Usage};
use axum::body::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use serde::Deserialize;
use sse_stream::{Sse, SseByteStream};

use crate::log::Facts;

/// The JSON around the text of a `content_block_delta`.
const DELTA_ENVELOPE_BYTES: usize = 80;

/// What a reply that is not streamed says about itself.
#[derive(Default, Deserialize)]
pub(super) struct Whole {
    pub usage: Option<Usage>,
    pub stop_reason: Option<StopReason>,
    pub error: Option<ApiError>,
}

/// Follows a stream of events. It lets only whole ones through, so that if the stream is cut, an `error`
/// event can follow the last of them.
#[derive(Default)]
pub(super) struct Tap {
    /// The beginning of the next event.
    held: Vec<u8>,
    /// It is given only the events that are about the message as a whole.
    message: Accumulator,
    /// An estimate of the output since the upstream last counted it.
    uncounted: u64,
    pub has_output: bool,
    pub has_begun: bool,
    pub has_ended: bool,
    pub error: Option<ApiError>,
}

impl Tap {
    /// Takes more of the stream, and returns the events that are now whole.
    pub fn feed(&mut self, chunk: &[u8]) -> Bytes {
        let searched = self.held.len().saturating_sub(1);
        self.held.extend_from_slice(chunk);
        // Lines end in LF, CRLF or CR, so each of these pairs ends an empty one.
        let blank_line =
            self.held[searched..].windows(2).rposition(|it| matches!(it, b"\n\n" | b"\r\r" | b"\n\r"));
        let end = blank_line.map_or(0, |at| searched + at + 2);
        let end = end + usize::from(self.held.get(end) == Some(&b'\n'));
        if end == 0 {
            return Bytes::new();
        }
        let rest = self.held.split_off(end);
        let events = Bytes::from(std::mem::replace(&mut self.held, rest));
        let mut parsed = SseByteStream::new(stream::iter([Ok::<_, std::io::Error>(events.clone())]));
        while let Some(Some(Ok(event))) = parsed.next().now_or_never() {
            self.read(event);
        }
        events
    }

    fn read(&mut self, Sse { event: name, data, .. }: Sse) {
        let data = data.unwrap_or_default();
        match name.as_deref() {
            Some("content_block_delta") => {
                self.uncounted +=
                    super::estimate_tokens(data.len().saturating_sub(DELTA_ENVELOPE_BYTES)).max(1);
                self.has_output = true;
            }
            Some("message_start" | "message_delta" | "message_stop" | "error") => {
                match serde_json::from_str(&data) {
                    Ok(Event::Error { error, .. }) => self.error = Some(error),
                    Ok(event) => {
                        if matches!(event, Event::MessageDelta { usage: Some(_), .. }) {
                            self.uncounted = 0;
                        }
                        // The caller's own client is the judge of the stream.
                        _ = self.message.push(&event);
                    }
                    Err(_) => {}
                }
            }
            _ => {}
        }
        self.has_ended |= matches!(name.as_deref(), Some("message_stop" | "error"));
        self.has_begun |= name.is_some_and(|name| name != "ping");
    }

    pub fn held_bytes(&self) -> usize {
        self.held.len()
    }

    pub fn report(&self, facts: &mut Facts) {
        if let Some(message) = self.message.message() {
            let output_tokens = message.usage.output_tokens.saturating_add(self.uncounted);
            facts.usage = Some(Usage { output_tokens, ..message.usage.clone() });
            facts.reused = Some(message.usage.cache_read());
            facts.stop.clone_from(&message.stop_reason);
        }
        if self.has_output {
            facts.first_token.get_or_insert_with(std::time::Instant::now);
        }
        facts.error.clone_from(&self.error);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn events() -> [String; 5] {
        let usage = json!({"input_tokens": 5, "cache_read_input_tokens": 700, "output_tokens": 1});
        let message = json!({"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage});
        [
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "猫".repeat(12)}}),
            json!({"type": "new_event", "usage": {"output_tokens": 99}}),
            json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}}),
            json!({"type": "message_stop"}),
        ]
        .map(|event| format!(": note\nevent: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
    }

    fn facts(tap: &Tap) -> Facts {
        let mut facts = Facts::default();
        tap.report(&mut facts);
        facts
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn whole_events_pass_unchanged_however_they_are_split_or_cut(
            ending in prop::sample::select(&["\n", "\r\n", "\r"][..]),
            size in 1..300_usize,
            whole in 0..=5_usize,
            partial in 0..40_usize,
        ) {
            let events = events().map(|event| event.replace('\n', ending));
            let sent = events[..whole].concat();
            let cut = [sent.as_bytes(), events.get(whole).map_or(&b""[..], |next| &next.as_bytes()[..partial])].concat();
            let mut tap = Tap::default();
            let passed: Vec<_> = cut.chunks(size).flat_map(|chunk| tap.feed(chunk)).collect();
            prop_assert_eq!(String::from_utf8(passed).unwrap(), sent);
            let spent = facts(&tap).usage.map(|usage| (usage.prompt_tokens(), usage.output_tokens));
            prop_assert_eq!(spent, [None, Some(1), Some(10), Some(10), Some(7), Some(7)][whole].map(|output| (705, output)));
            prop_assert_eq!(tap.has_ended, whole == 5);
        }

        #[test]
        fn any_bytes_pass_in_order(chunks in prop::collection::vec("(event: error|data: |[\r\n{}é])*", 0..8)) {
            let mut tap = Tap::default();
            let passed: Vec<_> = chunks.iter().flat_map(|chunk| tap.feed(chunk.as_bytes())).collect();
            prop_assert_eq!([passed, tap.held].concat(), chunks.concat().into_bytes());
        }
    }

    #[test]
    #[ignore = "needs ANTIPHON_TEST_RECORDINGS"]
    fn usage_of_recorded_streams_is_what_the_official_sdk_found() {
        let folder = std::path::PathBuf::from(std::env::var_os("ANTIPHON_TEST_RECORDINGS").unwrap());
        let lines = std::fs::read_to_string(folder.join("anthropic.jsonl")).unwrap();
        let exchanges = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let streams: Vec<_> = exchanges.filter(|exchange| exchange["final"].is_object()).collect();
        assert!(streams.len() > 400);
        for exchange in streams {
            let mut tap = Tap::default();
            tap.feed(exchange["sse"].as_str().unwrap().as_bytes());
            let (noted, wanted) = (facts(&tap), Whole::deserialize(&exchange["final"]).unwrap());
            let counts = |usage: Usage| {
                [usage.input_tokens, usage.prompt_tokens(), usage.cache_read(), usage.output_tokens]
            };
            assert_eq!(
                (noted.usage.map(counts), noted.stop),
                (wanted.usage.map(counts), wanted.stop_reason),
                "{}",
                exchange["id"]
            );
        }
    }
}
