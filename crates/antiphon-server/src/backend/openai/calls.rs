//! Puts a reply's tool calls in single file, and lets only sound JSON through.
//!
//! An upstream may interleave calls, repeat or leave out their ids and indexes, and pass on whatever the
//! model wrote as arguments. The first unfinished call is streamed, and later ones wait for it. Clients
//! parse arguments as they come, so these are cut where they stop being the start of a JSON object.

use antiphon_protocol::{ApiError, JsonObject, Piece};

use super::chunk::{self, Fragment};
use super::errors;

/// The most calls in one reply.
const MAX_CALLS: usize = 1024;
/// Arguments are parsed again once they have grown by this part of their size, so the work stays linear.
const GROWTH: usize = 16;

pub(super) struct Calls {
    all: Vec<Call>,
    /// The first that is not closed.
    current: usize,
    /// Calls beyond these many are not made: the request ruled them out, and the engine took no notice.
    most: usize,
}

#[derive(Default)]
struct Call {
    index: Option<i64>,
    id: String,
    name: String,
    arguments: String,
    is_announced: bool,
    /// How much of the arguments has been parsed, and what that is.
    parsed: usize,
    json: Json,
    given: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Json {
    #[default]
    Unfinished,
    Whole,
    Broken,
}

impl Calls {
    pub fn new(most: usize) -> Self {
        Self { all: Vec::new(), current: 0, most }
    }

    pub fn any(&self) -> bool {
        self.made().next().is_some()
    }

    /// Whether every call can be run.
    pub fn are_sound(&self) -> bool {
        self.made().all(|call| {
            !call.name.is_empty() && (call.takes_nothing() || judge(call.arguments.as_bytes()) == Json::Whole)
        })
    }

    /// The arguments of each call to one tool.
    pub fn arguments_of(&self, name: &str) -> impl Iterator<Item = &str> {
        let calls = self.made().filter(move |call| call.name == name);
        calls.map(|call| if call.takes_nothing() { "{}" } else { call.arguments.as_str() })
    }

    /// Takes a fragment of a stream, or else a call that `is_whole`. Returns the size of its arguments.
    pub fn push(
        &mut self,
        fragment: Fragment,
        is_whole: bool,
        give: &mut impl FnMut(Piece),
    ) -> Result<usize, ApiError> {
        let Fragment { index, id, function } = fragment;
        let (id, function) = (id.unwrap_or_default(), function.unwrap_or_default());
        let name = function.name.unwrap_or_default();
        let arguments = function.arguments.map(chunk::text).transpose();
        let arguments = arguments.map_err(|why| errors::malformed(&why))?.unwrap_or_default();
        let size = id.len() + name.len() + arguments.len();

        // Some servers give each fragment a new id, so only one with a name can begin a call.
        let last = |with_id: bool| {
            self.all
                .iter()
                .rposition(|call| (index.is_none() || call.index == index) && (!with_id || call.id == id))
        };
        let earlier = match (is_whole, id.is_empty()) {
            (true, _) => None,
            (false, true) => last(false),
            (false, false) => last(true).or_else(|| last(false).filter(|_| name.is_empty())),
        };
        match earlier.filter(|&at| !self.all[at].is_succeeded_by(&name, &arguments)) {
            Some(at) => {
                let call = &mut self.all[at];
                call.arguments.push_str(&arguments);
                if call.name.is_empty() {
                    call.name = name;
                }
                self.advance(Urge::Grown, give);
            }
            None if self.all.len() == MAX_CALLS => {
                return Err(errors::malformed(&format_args!("it has more than {MAX_CALLS} tool calls")));
            }
            None => {
                self.all.push(Call { index, id, name, arguments, ..Call::default() });
                self.advance(Urge::Followed, give);
            }
        }
        Ok(size)
    }

    /// Gives out all that is left.
    pub fn flush(&mut self, give: &mut impl FnMut(Piece)) {
        self.advance(Urge::Ended, give);
    }

    fn made(&self) -> impl Iterator<Item = &Call> {
        self.all.iter().take(self.most)
    }

    fn advance(&mut self, urge: Urge, give: &mut impl FnMut(Piece)) {
        let count = self.all.len().min(self.most);
        while let Some(call) = self.all[..count].get_mut(self.current) {
            if urge != Urge::Grown
                || call.arguments.len() - call.parsed > call.parsed / GROWTH
                || !call.is_announced
            {
                call.release(give);
            }
            if urge != Urge::Ended && (call.json != Json::Whole || self.current + 1 == count) {
                return;
            }
            self.current += 1;
        }
    }
}

/// Why the calls are looked at.
#[derive(Clone, Copy, PartialEq)]
enum Urge {
    Grown,
    /// Another call has begun.
    Followed,
    Ended,
}

impl Call {
    fn takes_nothing(&self) -> bool {
        matches!(self.arguments.trim(), "" | "null")
    }

    /// Whether a fragment with this call's index and id is nonetheless the next call.
    fn is_succeeded_by(&self, name: &str, arguments: &str) -> bool {
        let is_other = !name.is_empty() && !self.name.is_empty() && name != self.name;
        let begins_anew = !name.is_empty() && arguments.starts_with('{') && self.arguments.ends_with('}');
        is_other || begins_anew && judge(self.arguments.as_bytes()) == Json::Whole
    }

    fn release(&mut self, give: &mut impl FnMut(Piece)) {
        if self.name.is_empty() {
            return;
        }
        if !std::mem::replace(&mut self.is_announced, true) {
            give(Piece::ToolCall { name: self.name.clone() });
        }
        let bytes = self.arguments.as_bytes();
        if self.json == Json::Broken || self.parsed == bytes.len() {
            return;
        }
        (self.parsed, self.json) = (bytes.len(), judge(bytes));
        let sound = match self.json {
            Json::Broken => self.arguments.floor_char_boundary(sound_length(bytes, self.given)),
            Json::Unfinished | Json::Whole => bytes.len(),
        };
        // Space alone is not yet JSON to a client.
        if sound > self.given && !bytes[..sound].trim_ascii_start().is_empty() {
            give(Piece::ToolInput(self.arguments[self.given..sound].to_owned()));
            self.given = sound;
        }
    }
}

fn judge(arguments: &[u8]) -> Json {
    if arguments.trim_ascii_start().first().is_some_and(|&first| first != b'{') {
        return Json::Broken;
    }
    match serde_json::from_slice::<JsonObject>(arguments) {
        Ok(_) => Json::Whole,
        Err(why) if why.is_eof() => Json::Unfinished,
        Err(_) => Json::Broken,
    }
}

/// How much of some broken arguments is not broken. The first `sound` bytes are known to be.
fn sound_length(arguments: &[u8], mut sound: usize) -> usize {
    let mut broken = arguments.len();
    while broken - sound > 1 {
        let middle = sound.midpoint(broken);
        *(if judge(&arguments[..middle]) == Json::Broken { &mut broken } else { &mut sound }) = middle;
    }
    sound
}
