//! Decodes bytes that arrive in tokens, which may split a character.

#[derive(Default)]
pub(super) struct Decoder {
    unfinished: Vec<u8>,
}

impl Decoder {
    /// The characters that `bytes` complete. Bytes that can never be one become U+FFFD.
    pub fn push(&mut self, bytes: impl IntoIterator<Item = u8>) -> String {
        self.unfinished.extend(bytes);
        let last = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.unfinished.len() - if may_continue { last.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..whole]).into_owned();
        self.unfinished.drain(..whole);
        text
    }
}
