//! Properties of the translation of replies. Whole exchanges are tested in `tests/server/openai`.

use antiphon_protocol::{Accumulator, ApiError, Block, Event, EventWriter, Message, StopReason, Usage};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::errors::Sizes;
use super::reply::{Reply, Terms};
use super::schemas::Schemas;
use crate::backend::Step;

const STOP_SEQUENCES: [&str; 3] = ["END", "aab", "ENDING é"];

/// What a model wrote.
#[derive(Clone, Debug)]
pub(super) struct Written {
    thinking: String,
    /// Whether the engine leaves the thinking in the text.
    in_tags: bool,
    text: String,
    arguments: Vec<String>,
}

/// Draws an endless row of small numbers from a few.
pub(super) struct Dice<'a>(pub std::iter::Cycle<std::slice::Iter<'a, usize>>);

impl Dice<'_> {
    fn roll(&mut self) -> usize {
        *self.0.next().unwrap()
    }

    fn cut<'t>(&mut self, mut text: &'t str) -> Vec<&'t str> {
        let cuts = std::iter::from_fn(|| {
            let piece;
            (piece, text) = text.split_at(text.ceil_char_boundary(self.roll()));
            Some(piece).filter(|it| !it.is_empty())
        });
        cuts.collect()
    }
}

impl Written {
    fn content(&self) -> String {
        if self.in_tags {
            format!("<think>{}</think>{}", self.thinking, self.text)
        } else {
            self.text.clone()
        }
    }

    fn reasoning(&self) -> &str {
        if self.in_tags { "" } else { &self.thinking }
    }

    pub fn whole(&self) -> String {
        let call =
            |(index, arguments)| json!({"function": {"name": format!("f{index}"), "arguments": arguments}});
        let calls: Vec<_> = self.arguments.iter().enumerate().map(call).collect();
        let message = json!({"reasoning": self.reasoning(), "content": self.content(), "tool_calls": calls});
        json!({"choices": [{"message": message, "finish_reason": "stop"}]}).to_string()
    }

    /// In random fragments, with the calls shuffled into each other and line breaks between them.
    pub fn stream(&self, dice: &mut Dice) -> String {
        let mut deltas: Vec<_> =
            dice.cut(self.reasoning()).iter().map(|it| json!({"reasoning_content": it})).collect();
        deltas.extend(dice.cut(&self.content()).iter().map(|it| json!({"content": it})));
        let mut rests: Vec<_> = self.arguments.iter().map(|it| dice.cut(it).into_iter()).collect();
        let mut begun = 0;
        while begun < rests.len() || rests.iter().any(|rest| rest.len() > 0) {
            let first = dice.roll() % rests.len().min(begun + 1);
            let index =
                (first..rests.len()).chain(0..first).find(|&at| at == begun || rests[at].len() > 0).unwrap();
            let mut call = json!({"index": index, "function": {"arguments": rests[index].next()}});
            if index == begun {
                (call["id"], call["function"]["name"]) = (json!("call_0"), json!(format!("f{index}")));
                begun += 1;
            }
            deltas.push(json!({"tool_calls": [call]}));
            deltas.extend((dice.roll() == 1).then(|| json!({"content": "\n"})));
        }
        let end = ["\n\n", "\r\n\r\n", "\n: comment\n\n"][dice.roll() % 3];
        let choices =
            deltas.into_iter().map(|delta| json!({"delta": delta})).chain([json!({"finish_reason": "stop"})]);
        choices.map(|choice| format!("data: {}{end}", json!({"choices": [choice]}))).collect()
    }
}

fn words(parts: &'static [&'static str]) -> impl Strategy<Value = String> {
    vec(select(parts), 0..12).prop_map(|words| words.concat())
}

fn arguments() -> impl Strategy<Value = String> {
    let sound = || {
        let text = words(&["猫", "\"", "\\", "}", "{", "\n", "a long stretch of ordinary text"]);
        (text, any::<i32>())
            .prop_map(|(text, number)| json!({"a": [text, {"b": number}], "c": null}).to_string())
    };
    let spoilt = (sound(), any::<Index>(), select(&["", "</call>", "\\u12Z4", "}", "\n"][..])).prop_map(
        |(json, at, junk)| json[..json.floor_char_boundary(at.index(json.len() + 1))].to_owned() + junk,
    );
    prop_oneof![6 => sound(), 1 => Just(String::new()), 1 => spoilt]
}

pub(super) fn written() -> impl Strategy<Value = Written> {
    let thinking =
        words(&["Hm", " é🦀", "</thin", "<", "END", "\n"]).prop_map(|it| it.trim_start().to_owned());
    let text =
        words(&["So", " ", "\n", "a", "ab", "EN", "D", "é🦀", ".<think>", "</think>", "one two three"]);
    (thinking, any::<bool>(), text, vec(arguments(), 0..4))
        .prop_map(|(thinking, in_tags, text, arguments)| Written { thinking, in_tags, text, arguments })
}

pub(super) fn terms() -> Terms {
    Terms {
        sizes: Sizes { estimate: 10, max_tokens: 100_000, window: None },
        cuts_at: None,
        stop_sequences: STOP_SEQUENCES.map(String::from).into(),
        thinks: true,
        is_prefilled: false,
        must_call: false,
        most_calls: usize::MAX,
        schemas: Schemas::default(),
    }
}

fn translate(body: &[u8], is_stream: bool, dice: &mut Dice) -> Result<Message, ApiError> {
    fold(terms(), body, is_stream, dice)
}

/// Reads a body in parts, and folds its events as a client would, checking their order on the way.
pub(super) fn fold(terms: Terms, body: &[u8], is_stream: bool, dice: &mut Dice) -> Result<Message, ApiError> {
    let (mut reply, mut steps, mut rest) = (Reply::new(terms, is_stream), Vec::new(), body);
    while !rest.is_empty() {
        steps.extend(reply.read(rest.split_off(..dice.roll().pow(2).min(rest.len())).unwrap()));
    }
    steps.extend(reply.end(None));

    let mut writer = EventWriter::with_ids("model", str::to_owned);
    let mut events = vec![writer.start(Usage::default())];
    let last = steps.pop().unwrap();
    for step in steps {
        match step.unwrap() {
            Step::Piece(piece) => writer.push_to(piece, &mut events),
            other => assert!(matches!(other, Step::Measured { .. }), "{other:?} is not the last step"),
        }
    }
    let Step::Finished { stop, .. } = last? else { panic!("the steps have no end") };
    events.extend(writer.finish(stop, Usage::default()));
    let (mut message, mut open) = (Accumulator::new(), None);
    for event in &events {
        match event {
            Event::ContentBlockStart { index, .. } => assert_eq!(open.replace(*index), None),
            Event::ContentBlockDelta { index, .. } => assert_eq!(open, Some(*index)),
            Event::ContentBlockStop { index, .. } => assert_eq!(open.take(), Some(*index)),
            _ => {}
        }
        message.push(event).unwrap();
    }
    Ok(message.finish().unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::with_cases(400) })]

    #[test]
    fn a_stream_in_any_fragments_is_the_whole_reply(written in written(), rolls in vec(1..12usize, 1..20)) {
        let dice = &mut Dice(rolls.iter().cycle());
        let whole = translate(written.whole().as_bytes(), false, dice).unwrap();
        prop_assert_eq!(&translate(written.stream(dice).as_bytes(), true, dice).unwrap(), &whole);

        let thought = whole.content.iter().find_map(|block| match block {
            Block::Thinking(block) => Some(block.thinking.as_str()),
            _ => None,
        });
        prop_assert_eq!(thought.unwrap_or_default(), &written.thinking);
        let stopped = STOP_SEQUENCES.iter().filter_map(|it| Some((written.text.find(it)?, *it))).min();
        let text = &written.text[..stopped.map_or(written.text.len(), |(at, _)| at)];
        let said = whole.text();
        prop_assert_eq!(said.trim_start(), text.trim_start());
        prop_assert_eq!(whole.stop_sequence.as_deref(), stopped.map(|(_, sequence)| sequence));

        let parse = |json: &String| serde_json::from_str(if json.trim().is_empty() { "{}" } else { json }).ok();
        let inputs: Option<Vec<Value>> = written.arguments.iter().map(parse).collect();
        let made: Vec<_> = whole.tool_uses().map(|call| call.input.clone()).collect();
        match (stopped, inputs) {
            (Some(_), _) => prop_assert!(made.is_empty()),
            (None, Some(inputs)) => {
                prop_assert_eq!(whole.stop_reason == Some(StopReason::ToolUse), !inputs.is_empty());
                prop_assert_eq!(made, inputs);
            }
            (None, None) => prop_assert_eq!(whole.stop_reason, Some(StopReason::MaxTokens)),
        }
    }

    #[test]
    fn a_damaged_stream_ends_in_a_sound_message_or_an_error(
        written in written(),
        rolls in vec(1..12usize, 1..20),
        damage in vec((any::<Index>(), select(&b"{}[]\",:\\\n 01x\xff"[..])), 1..4),
    ) {
        let dice = &mut Dice(rolls.iter().cycle());
        let mut body = written.stream(dice).into_bytes();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut body) = *byte);
        if let Err(error) = translate(&body, true, dice) {
            prop_assert_eq!(error.status(), 500, "{}", error);
        }
    }

    #[test]
    fn a_stream_that_is_cut_anywhere_is_an_error(written in written(), at in any::<Index>()) {
        let written = Written { text: written.text.replace(['D', 'b'], ""), ..written };
        let dice = &mut Dice([3, 7, 2].iter().cycle());
        let body = written.stream(dice);
        let error = translate(&body.as_bytes()[..at.index(body.rfind('}').unwrap())], true, dice).unwrap_err();
        prop_assert_eq!(error.error_code(), Some(crate::backend::UPSTREAM_DOWN));
    }
}
