//! A small vocabulary with the markup of every family, and tokens that straddle the edges of syntax.

use crate::Token;
use crate::chat::{Entry, Kind, Vocab};

const ENDS: &str = "<|im_end|> <|return|> <|call|> <|eot_id|> <|eom_id|> </s> <turn|> <|tool_response> <|user|> \
    <|observation|>";
const CONTROL: &str = "<s> <|im_start|> <|start_header_id|> <|end_header_id|> <|python_tag|> [INST] [/INST] \
    [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|turn> <|assistant|> <|system|>";
const ADDED: &str = "<think> </think> <arg_key> </arg_key> <arg_value> </arg_value> <|\"|> <|tool_call> \
    <tool_call|> <|channel> <channel|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>";
const WORDS: &[&str] = &[
    ">[", ">\n", ">[{\"", "{\"", "\":", "\",", " \"", "\"}", "\"}}", "}}", "}]", "\n\n", "\n</", "</",
    ".\n\n", "tool", "_call", "name", "weather", "city", "day", ", Sat", "true", "null", "12", "é", "猫",
];

pub(super) struct FakeVocab(Vec<Entry>);

impl FakeVocab {
    /// `<tool_call>` is spelled in ordinary tokens.
    pub fn new() -> Self {
        Self::with_added("")
    }

    pub fn with_added(added: &str) -> Self {
        let text =
            (0..=u8::MAX).map(|byte| vec![byte]).chain(WORDS.iter().map(|word| word.as_bytes().to_vec()));
        let mut entries: Vec<_> = text.map(|bytes| Entry { bytes, ..Entry::default() }).collect();
        for (names, kind) in
            [(ENDS, Kind::Control), (CONTROL, Kind::Control), (ADDED, Kind::Added), (added, Kind::Added)]
        {
            let entry = |name: &str| Entry {
                bytes: name.into(),
                kind,
                ends_reply: names == ENDS,
                ..Entry::default()
            };
            entries.extend(names.split_whitespace().map(entry));
        }
        Self(entries)
    }

    fn named(&self, name: &str) -> Option<Token> {
        (0..).zip(&self.0).find(|(_, entry)| entry.bytes == name.as_bytes()).map(|(token, _)| token)
    }
}

impl Vocab for FakeVocab {
    fn size(&self) -> Token {
        self.0.len() as Token
    }

    fn entry(&self, token: Token) -> Entry {
        self.0[token as usize].clone()
    }

    fn bos(&self) -> Option<Token> {
        self.named("<s>")
    }

    fn eos(&self) -> Option<Token> {
        self.named("</s>")
    }

    fn starts_with_bos(&self) -> bool {
        false
    }

    fn tokenize(&self, text: &str) -> Vec<Token> {
        let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
        while let Some(&byte) = rest.first() {
            let words =
                (256..).zip(&self.0[256..]).filter(|(_, it)| it.bytes[0] == byte && it.kind != Kind::Control);
            let word =
                words.filter(|(_, it)| rest.starts_with(&it.bytes)).max_by_key(|(_, it)| it.bytes.len());
            let (token, length) = word.map_or((byte.into(), 1), |(token, it)| (token, it.bytes.len()));
            tokens.push(token);
            rest = &rest[length..];
        }
        tokens
    }
}
