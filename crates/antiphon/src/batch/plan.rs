//! Reads a JSON Lines file once, and leaves the body of each batch in a temporary file.
//! Only the ids stay in memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufRead, BufWriter, Read, Write};
use std::ops::Range;

use antiphon_protocol::{Batch, is_custom_id};
use anyhow::{Context, anyhow, bail, ensure};
use serde_json::value::RawValue;

use crate::input::{MAX_BODY_BYTES, without_bom};

/// Their ids take about 1 GB.
const MAX_REQUESTS: usize = 10_000_000;
const OPENING: &str = r#"{"requests":["#;
const CLOSING: &str = "]}";
const FORMS: &str = r#"a line holds {"custom_id": …, "params": REQUEST}, or a request alone"#;
const SPOOLING: &str = "cannot write a temporary file";

/// How much one batch may hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub requests: usize,
    pub bytes: usize,
}

impl Capacity {
    /// Below the API's limit, whether its megabytes are decimal or binary.
    pub const BYTES: usize = Batch::MAX_BYTES / 10 * 9;
}

pub struct Plan {
    pub parts: Vec<Part>,
    /// The place of each `custom_id` among the requests.
    places: HashMap<Box<str>, usize>,
    /// The fingerprint of each request that has no id of its own.
    fingerprints: Vec<Option<u64>>,
    /// The number of the line that each request is on.
    pub lines: Vec<usize>,
    /// Changes with the requests and with where they are split, but not with line endings.
    pub digest: String,
}

/// The requests that make one batch.
pub struct Part {
    pub body: File,
    pub places: Range<usize>,
}

impl Plan {
    pub fn read(mut source: impl BufRead, capacity: Capacity) -> anyhow::Result<Self> {
        let (mut places, mut fingerprints, mut lines) = (HashMap::new(), Vec::new(), Vec::new());
        let mut spool = Spool::new(capacity);
        let mut bytes = Vec::new();
        for line in 1.. {
            bytes.clear();
            if source.by_ref().take(MAX_BODY_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
                break;
            }
            let Some((id, params)) = parse(&bytes).with_context(|| format!("line {line}"))? else { continue };
            let fingerprint = id.is_none().then(|| fingerprint_of(params));
            let id = id.unwrap_or_else(|| format!("line-{line}"));
            let sent = as_sent(&id, fingerprint);
            ensure!(lines.len() < MAX_REQUESTS, "line {line}: there are more than {MAX_REQUESTS} requests");
            spool.push(&format!(r#"{{"custom_id":"{sent}","params":{params}}}"#)).context(SPOOLING)?;
            if let Some(earlier) = places.insert(id.as_str().into(), lines.len()) {
                bail!("line {line}: the custom_id {id:?} is on line {} too", lines[earlier]);
            }
            fingerprints.push(fingerprint);
            lines.push(line);
        }
        ensure!(!lines.is_empty(), "there is no request: {FORMS}");
        spool.close_part().context(SPOOLING)?;
        let digest = spool.digest.finalize().to_string();
        Ok(Self { parts: spool.parts, places, fingerprints, lines, digest })
    }

    /// The request that went out under the id `sent`: the id to show for it, and its place.
    pub fn find<'a>(&self, sent: &'a str) -> Option<(&'a str, usize)> {
        let stem = sent.rsplit_once('-').map(|(stem, _)| stem);
        std::iter::once(sent).chain(stem).find_map(|id| {
            let place = *self.places.get(id)?;
            (as_sent(id, self.fingerprints[place]) == sent).then_some((id, place))
        })
    }
}

fn fingerprint_of(params: &str) -> u64 {
    let hash = blake3::hash(params.as_bytes());
    u64::from_be_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

/// Every file has a `line-1`, so that alone would let another file's results pass for ours.
fn as_sent(id: &str, fingerprint: Option<u64>) -> String {
    fingerprint.map_or_else(|| id.to_owned(), |fingerprint| format!("{id}-{fingerprint:016x}"))
}

/// A line's `custom_id`, if it has one, and its request as it was written. `None` if it is blank.
fn parse(line: &[u8]) -> anyhow::Result<Option<(Option<String>, &str)>> {
    ensure!(line.len() <= MAX_BODY_BYTES, "it is larger than {} MiB", MAX_BODY_BYTES >> 20);
    // On any line, since `cat` keeps the mark of each file that it joins.
    let text = without_bom(str::from_utf8(line).map_err(|_| anyhow!("it is not UTF-8 text"))?).trim_end();
    if text.is_empty() {
        return Ok(None);
    }
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(|error| {
        let fault = error.to_string().replace(" at line 1 column ", " at column ");
        anyhow!("{fault}; {FORMS}")
    })?;
    let id = fields.remove("custom_id");
    let params = match fields.remove("params") {
        None if id.is_none() && fields.contains_key("messages") => {
            return Ok(Some((None, text.trim_start())));
        }
        None => bail!("there is no `params`; {FORMS}"),
        Some(params) => params.get(),
    };
    ensure!(params.starts_with('{'), "`params` is not an object");
    if let Some(name) = fields.keys().next() {
        bail!("the field {name:?} is unknown; {FORMS}");
    }
    let id = id.map(|id| {
        let id = serde_json::from_str::<String>(id.get()).ok().filter(|id| is_custom_id(id));
        id.context("`custom_id` must be a string of 1 to 64 letters, digits, `_` and `-`")
    });
    Ok(Some((id.transpose()?, params)))
}

/// Writes items into bodies, and begins a new one when the next item does not fit.
struct Spool {
    capacity: Capacity,
    parts: Vec<Part>,
    digest: blake3::Hasher,
    open: Option<BufWriter<File>>,
    /// What the open body holds.
    places: Range<usize>,
    bytes: usize,
}

impl Spool {
    fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            parts: Vec::new(),
            digest: blake3::Hasher::new(),
            open: None,
            places: 0..0,
            bytes: 0,
        }
    }

    fn push(&mut self, item: &str) -> std::io::Result<()> {
        let size_with_item = self.bytes + ",".len() + item.len() + CLOSING.len();
        if self.places.len() == self.capacity.requests || size_with_item > self.capacity.bytes {
            self.close_part()?;
        }
        let (body, lead) = match &mut self.open {
            Some(body) => (body, ","),
            none => (none.insert(BufWriter::new(tempfile::tempfile()?)), OPENING),
        };
        for text in [lead, item] {
            body.write_all(text.as_bytes())?;
            self.digest.update(text.as_bytes());
            self.bytes += text.len();
        }
        self.places.end += 1;
        Ok(())
    }

    fn close_part(&mut self) -> std::io::Result<()> {
        let Some(mut body) = self.open.take() else { return Ok(()) };
        body.write_all(CLOSING.as_bytes())?;
        self.parts.push(Part { body: body.into_inner()?, places: self.places.clone() });
        (self.places.start, self.bytes) = (self.places.end, 0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    const ROOMY: Capacity = Capacity { requests: 100, bytes: 10_000 };

    fn bodies(text: &str, capacity: Capacity) -> Vec<String> {
        let read = |mut part: Part| part.body.rewind().and_then(|()| std::io::read_to_string(part.body));
        Plan::read(text.as_bytes(), capacity).unwrap().parts.into_iter().map(|it| read(it).unwrap()).collect()
    }

    #[test]
    fn requests_keep_their_bytes_however_the_file_was_saved() {
        let clean = "{\"params\": {\"z\": 1.50}, \"custom_id\": \"a\"}\n{\"messages\": []}\n";
        let expected = r#"{"requests":[{"custom_id":"a","params":{"z": 1.50}},{"custom_id":"line-2","params":{"messages": []}}]}"#;
        let sent = as_sent("line-2", Some(fingerprint_of(r#"{"messages": []}"#)));
        let expected = expected.replace("line-2", &sent);
        assert_eq!(bodies(clean, ROOMY), [expected.as_str()]);
        let saved = format!("\u{feff}{} \r\n", clean.replace('\n', "\r\n\u{feff}"));
        assert_eq!(bodies(&saved, ROOMY), [expected]);
    }

    #[test]
    fn a_generated_id_stands_only_for_its_own_request() {
        let text = "{\"messages\":[1]}\n{\"custom_id\":\"a-b\",\"params\":{}}";
        let plan = Plan::read(text.as_bytes(), ROOMY).unwrap();
        let [ours, theirs] = [r#"{"messages":[1]}"#, r#"{"messages":[2]}"#]
            .map(|params| as_sent("line-1", Some(fingerprint_of(params))));
        assert_eq!([plan.find(&ours), plan.find("a-b")], [Some(("line-1", 0)), Some(("a-b", 1))]);
        for foreign in [theirs.as_str(), "line-1", "a-b-c"] {
            assert_eq!(plan.find(foreign), None, "{foreign}");
        }
    }

    #[test]
    fn a_body_is_filled_up_to_either_limit() {
        let text = "{\"params\":{}}\n".repeat(5);
        let counts = |capacity| {
            bodies(&text, capacity).iter().map(|it| it.matches("line-").count()).collect::<Vec<_>>()
        };
        assert_eq!(counts(Capacity { requests: 2, ..ROOMY }), [2, 2, 1]);
        let bytes = bodies(&text, Capacity { requests: 3, ..ROOMY })[0].len();
        assert_eq!(counts(Capacity { bytes, ..ROOMY }), [3, 2]);
        assert_eq!(counts(Capacity { bytes: bytes - 1, ..ROOMY }), [2, 2, 1]);
    }

    #[test]
    fn a_fault_names_its_line() {
        for (line, start) in [
            (&br#"{"params": {},"#[..], "EOF while parsing a value at column 14; a line holds"),
            (br#"[{"params": {}}]"#, "invalid type: sequence"),
            (br#"{"custom_id": "b", "body": {}}"#, "there is no `params`"),
            (br#"{"params": {}, "url": ""}"#, "the field \"url\" is unknown"),
            (br#"{"params": []}"#, "`params` is not an object"),
            (br#"{"params": {}, "custom_id": 7}"#, "`custom_id` must be a string"),
            (br#"{"params": {}, "custom_id": "\",\""}"#, "`custom_id` must be a string"),
            (br#"{"params": {}, "custom_id": "line-1"}"#, "the custom_id \"line-1\" is on line 1 too"),
            (b"\xFF\xFE", "it is not UTF-8 text"),
        ] {
            let text = [b"{\"params\": {}}\n\n", line].concat();
            let error = format!("{:#}", Plan::read(&text[..], ROOMY).err().unwrap());
            assert!(error.starts_with(&format!("line 3: {start}")), "{error}");
        }
    }
}
