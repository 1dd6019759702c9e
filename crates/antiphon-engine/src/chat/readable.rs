//! Stops a call's arguments short of what the grammar allows but a JSON reader refuses.
//!
//! Arguments that break off still fold into a message. Ones with `1e999` in them would fail the whole reply.

use serde_json::Value;

/// The deepest nesting that `serde_json` reads.
const MAX_DEPTH: usize = 127;

/// A place in well-formed JSON that is still growing.
#[derive(Default)]
pub(super) struct Readable {
    end: usize,
    in_string: bool,
    depth: usize,
}

impl Readable {
    /// The part of `json` that is newly known to be readable.
    pub fn advance<'a>(&mut self, json: &'a str) -> &'a str {
        let start = self.end;
        while let Some(length) = self.step(&json.as_bytes()[self.end..]) {
            self.end += length;
        }
        &json[start..self.end]
    }

    /// The length of the next number, escape or byte, or `None` if it is unfinished or unreadable.
    fn step(&mut self, rest: &[u8]) -> Option<usize> {
        let reads = |json: &[u8]| serde_json::from_slice::<Value>(json).is_ok();
        match (self.in_string, *rest.first()?) {
            (true, b'\\') if *rest.get(1)? == b'u' => {
                let digits = rest.get(2..4)?.to_ascii_lowercase();
                let starts_pair = matches!(digits[..], [b'd', b'8' | b'9' | b'a' | b'b']);
                let escape = rest.get(..if starts_pair { 12 } else { 6 })?;
                let quote = "\"".as_bytes();
                return reads(&[quote, escape, quote].concat()).then_some(escape.len());
            }
            (true, b'\\') => return Some(2),
            (false, b'-' | b'0'..=b'9') => {
                let length = rest.iter().position(|byte| !b"0123456789+-.eE".contains(byte))?;
                return reads(&rest[..length]).then_some(length);
            }
            (false, b'{' | b'[') if self.depth == MAX_DEPTH => return None,
            (false, b'{' | b'[') => self.depth += 1,
            (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
            (_, b'"') => self.in_string = !self.in_string,
            _ => {}
        }
        Some(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_given_up_to_what_cannot_be_read() {
        let given = |json: &str| {
            let mut readable = Readable::default();
            (0..=json.len()).map(|end| readable.advance(&json[..end])).collect::<String>()
        };
        let whole = r#"{"a": [-1.5e3, true, "1e999 \" \\ \u00e9 \uD83D\ude42"]}"#;
        assert_eq!(given(whole), whole);
        assert_eq!(given(r#"{"a": 1e999, "b": 1}"#), r#"{"a": "#);
        assert_eq!(given(r#"{"a": "x\ud83d and more"}"#), r#"{"a": "x"#);
        let deep = given(&"[".repeat(200));
        assert!(serde_json::from_str::<Value>(&deep).unwrap_err().is_eof());
    }
}
