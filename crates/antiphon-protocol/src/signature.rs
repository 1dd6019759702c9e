//! Signatures for the thinking of models other than Claude.
//!
//! A signature holds the reasoning itself, so the next turn can restore it even if it was never shown,
//! on any server and after any restart. There is no key: the checksum catches accidents, and nothing
//! here keeps the reasoning secret or stops a caller from writing their own.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// How each of our signatures begins: eight base64 digits, so that it is all base64, as Anthropic's are.
pub const PREFIX: &str = "antiphon";
const VERSION: u8 = 1;
const CHECKSUM_BYTES: usize = 8;

/// What a signature turns out to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signature {
    /// Ours, with the reasoning that it holds.
    Intact(String),
    /// Ours, but changed since.
    Altered,
    /// Someone else's, or empty.
    Foreign,
}

/// The signature for some reasoning.
pub fn sign(reasoning: &str) -> String {
    let payload = [&[VERSION][..], &checksum(reasoning.as_bytes()), reasoning.as_bytes()].concat();
    format!("{PREFIX}{}", STANDARD.encode(payload))
}

/// Tells whose a signature is, and restores the reasoning from one of ours.
pub fn open(signature: &str) -> Signature {
    match signature.strip_prefix(PREFIX) {
        Some(payload) => restore(payload).map_or(Signature::Altered, Signature::Intact),
        None => Signature::Foreign,
    }
}

fn restore(payload: &str) -> Option<String> {
    let payload = STANDARD.decode(payload).ok()?;
    let (claimed, reasoning) = payload.strip_prefix(&[VERSION])?.split_first_chunk()?;
    String::from_utf8(reasoning.to_vec()).ok().filter(|_| *claimed == checksum(reasoning))
}

fn checksum(reasoning: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let hash = blake3::hash(reasoning);
    std::array::from_fn(|index| hash.as_bytes()[index])
}
