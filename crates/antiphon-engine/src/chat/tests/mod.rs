//! The chat layer is tested whole, with a script or a random walk in place of a model.

mod fake;
mod fuzz;
mod generated;
mod prompts;
mod real;
mod replies;
mod schemas;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use antiphon_protocol::{Accumulator, Block, EventWriter, Piece, Request, Stop, StopReason, Turn, Usage};
use serde_json::{Value, json};

use self::fake::FakeVocab;
use super::family::{self, Family};
use super::{Chat, dialect, marks};
use crate::Token;

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    <|im_start|>assistant{{ '\\n' }}";

/// Like [`CHATML`], for a model that thinks unless it is given an empty block.
const THINKER: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% if m.reasoning_content %}<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}\
    {{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}\
    <|im_start|>assistant\n{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}";

/// Where the data of an ignored test lies.
fn place(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

fn chat(template: &str) -> Chat {
    Chat::new(Arc::new(FakeVocab::new()), template).unwrap()
}

/// A chat for each family, on the smallest template that belongs to it.
fn chats() -> impl Iterator<Item = Chat> {
    let native = |family: &Family| {
        let call = family.call_in_template("NAME", &dialect::stand_in_input());
        let (before, after) = call.split_once("NAME").unwrap();
        let [open, before, after, between, close] =
            [family.open, before, after, family.between.unwrap_or_default(), family.close].map(Value::from);
        let chat = chat(&format!(
            "{{{{ tools | tojson }}}}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}\
             {{% for call in m.tool_calls %}}{{{{ {open} if loop.first else {between} }}}}\
             {{{{ {before} + call.function.name + {after} }}}}{{{{ {close} if loop.last }}}}{{% endfor %}}\
             <|im_end|>{{% endfor %}}<|im_start|>assistant\n\n"
        ));
        assert_eq!(chat.dialect.family.name, family.name);
        chat
    };
    family::NATIVE.iter().map(native).chain([chat(CHATML)])
}

/// A request that says "Hi", unless `fields` has messages.
fn request(fields: Value) -> Request {
    let mut body = json!({"model": "m", "max_tokens": 99, "messages": [user("Hi")]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::from_value(body).unwrap()
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn assistant(content: impl Into<Value>) -> Value {
    json!({"role": "assistant", "content": content.into()})
}

fn system(content: impl Into<Value>) -> Value {
    json!({"role": "system", "content": content.into()})
}

fn tool(name: &str, properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    let schema = json!({"type": "object", "properties": properties, "required": required});
    json!({"name": name, "description": format!("Runs {name}."), "input_schema": schema})
}

fn weather() -> Value {
    tool("weather", json!({"city": {"type": "string"}}))
}

/// A call to `weather` and its result, as two turns.
fn round_trip(input: Value, result: impl Into<Value>) -> [Value; 2] {
    [
        assistant(json!([{"type": "tool_use", "id": "t1", "name": "weather", "input": input}])),
        user(json!([{"type": "tool_result", "tool_use_id": "t1", "content": result.into()}])),
    ]
}

/// What a model wrote, and what was made of it.
#[derive(Debug)]
struct Generated {
    tokens: Vec<Token>,
    /// How many of the tokens the model had to choose.
    choices: usize,
    pieces: Vec<Piece>,
    stop: Stop,
}

impl Generated {
    /// The reply as a client receives it.
    fn blocks(&self) -> Vec<Block> {
        let (mut writer, mut accumulator) = (EventWriter::new("m"), Accumulator::default());
        let mut events = vec![writer.start(Usage::default())];
        self.pieces.iter().for_each(|piece| events.extend(writer.push(piece.clone())));
        events.extend(writer.finish(self.stop.clone(), Usage::default()));
        events.iter().for_each(|event| accumulator.push(event).unwrap());
        accumulator.finish().unwrap().content
    }

    /// The blocks without their ids and signatures, and then the stop reason.
    fn summary(&self) -> Value {
        let blocks = self.blocks().into_iter().map(|block| match block {
            Block::Text(block) => block.text.into(),
            Block::Thinking(block) => json!({"thinking": block.thinking}),
            Block::ToolUse(call) => json!({call.name: call.input}),
            other => panic!("{other:?}"),
        });
        blocks.chain([json!(self.stop.reason)]).collect()
    }

    /// `request`, followed by this reply and an answer to it.
    fn sent_back(&self, request: &Request) -> Request {
        let (mut next, blocks) = (request.clone(), self.blocks());
        let results: Vec<_> = blocks
            .iter()
            .filter_map(Block::as_tool_use)
            .map(|it| Block::tool_result(&it.id, "Done."))
            .collect();
        let answer = if results.is_empty() { Turn::user("Go on.") } else { Turn::user(results) };
        next.messages.extend([Turn::assistant(blocks), answer]);
        next
    }
}

impl Chat {
    /// Tokens as text, with `¦` before each markup token.
    fn show(&self, tokens: &[Token]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.tokenizer.bytes(token)).copied().collect();
        bytes
            .split(|&byte| byte == super::tokenizer::MARKUP)
            .map(String::from_utf8_lossy)
            .collect::<Vec<_>>()
            .join("¦")
    }

    fn tokens(&self, request: &Request) -> Vec<Token> {
        self.prompt(request, None).unwrap().tokens
    }

    fn text(&self, fields: Value) -> String {
        self.show(&self.tokens(&request(fields)))
    }

    fn refusal(&self, fields: Value) -> String {
        let request = request(fields);
        let refusal = self.prompt(&request, None).and_then(|prompt| self.reader(&request, &prompt)).err();
        let refusal = refusal.unwrap_or_else(|| panic!("{} accepts the request", self.dialect.family.name));
        assert_eq!(refusal.status(), 400, "{refusal}");
        refusal.message
    }

    /// Generates as the scheduler does. `pick` is given the tokens that are allowed, and cuts the reply off
    /// by returning `None`.
    fn generate(&self, request: &Request, mut pick: impl FnMut(&[Token]) -> Option<Token>) -> Generated {
        let mut reader = self.reader(request, &self.prompt(request, None).unwrap()).unwrap();
        let (mut tokens, mut pieces, mut choices, mut forced) = (Vec::new(), Vec::new(), 0, Vec::new());
        let stop = loop {
            if forced.is_empty() {
                forced = reader.forced();
            }
            let allowed = if forced.is_empty() {
                let mut logits = vec![0.0; self.tokenizer.size() as usize];
                reader
                    .restrict(&mut logits)
                    .unwrap_or_else(|why| panic!("{why:?} after {}", self.show(&tokens)));
                choices += 1;
                (0..).zip(logits).filter(|(_, logit)| logit.is_finite()).map(|(token, _)| token).collect()
            } else {
                vec![forced.remove(0)]
            };
            let Some(token) = pick(&allowed) else {
                reader.cut_off(&mut pieces);
                break StopReason::MaxTokens.into();
            };
            tokens.push(token);
            if let Some(stop) = reader.accept(token, &mut pieces).unwrap() {
                break stop;
            }
        };
        Generated { tokens, choices, pieces, stop }
    }

    /// A model that writes `script` and then ends its turn, in the longest tokens that are allowed or, with a
    /// seed, in random ones. It is cut off where the script is not allowed.
    fn play(&self, request: &Request, script: &str, seed: Option<u64>) -> Generated {
        let segments = self.tokenizer.segments(script).into_iter().flat_map(|segment| match segment {
            super::tokenizer::Segment::Text(text) => marks::remove(text).0.into_bytes(),
            super::tokenizer::Segment::Markup(token) => self.tokenizer.bytes(token).to_vec(),
        });
        let (script, mut random) = (segments.collect::<Vec<u8>>(), seed.map(fastrand::Rng::with_seed));
        let mut rest = script.as_slice();
        self.generate(request, |allowed| {
            if rest.is_empty() {
                return allowed.iter().copied().find(|token| self.tokenizer.ends.contains(token));
            }
            let length = |token: &Token| self.tokenizer.bytes(*token).len();
            let fits = |token: &Token| length(token) > 0 && rest.starts_with(self.tokenizer.bytes(*token));
            let fitting: Vec<Token> = allowed.iter().copied().filter(fits).collect();
            let token = match &mut random {
                Some(random) => random.choice(fitting),
                None => fitting.into_iter().max_by_key(length),
            }?;
            rest = &rest[length(&token)..];
            Some(token)
        })
    }

    /// The summary of a scripted reply, which must be the same however the script is split into tokens.
    fn reply(&self, fields: Value, script: &str) -> Value {
        let request = request(fields);
        let summary = self.play(&request, script, None).summary();
        for seed in 0..4 {
            let split = self.play(&request, script, Some(seed)).summary();
            assert_eq!(split, summary, "{}, seed {seed}: {script}", self.dialect.family.name);
        }
        summary
    }

    /// Calls in the syntax of the model's family.
    fn calls(&self, calls: &[(&str, Value)]) -> String {
        let write = |(name, input): &(&str, Value)| {
            self.dialect.family.call(name, input.as_object().unwrap(), &|text| self.tokenizer.hide(text))
        };
        self.dialect.family.join(&calls.iter().map(write).collect::<Vec<_>>())
    }

    /// Asserts that the next prompt starts with this one and the reply, but for the token that ended it.
    #[track_caller]
    fn assert_extends(&self, request: &Request, reply: &Generated) -> Request {
        let next = reply.sent_back(request);
        let mut known = [self.tokens(request), reply.tokens.clone()].concat();
        known.pop_if(|last| self.tokenizer.ends.contains(last));
        let (known, prompt) = (self.show(&known), self.show(&self.tokens(&next)));
        assert!(
            prompt.starts_with(&known),
            "{}:\n{known}\n-- is not the start of --\n{prompt}",
            self.dialect.family.name
        );
        next
    }
}
