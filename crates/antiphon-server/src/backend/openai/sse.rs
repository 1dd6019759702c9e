//! Splits server-sent events. There is one for each token, so none costs an allocation.

#[derive(Default)]
pub(super) struct Splitter {
    /// A line whose end is yet to come.
    line: Vec<u8>,
    /// The data of the event so far.
    data: Vec<u8>,
}

impl Splitter {
    /// The bytes that are kept for an unfinished event.
    pub fn held(&self) -> usize {
        self.line.len() + self.data.len()
    }

    /// Calls `take` with the data of each event that `bytes` complete.
    pub fn split(&mut self, mut bytes: &[u8], mut take: impl FnMut(&[u8])) {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            let mut line = &bytes[..end];
            if !self.line.is_empty() {
                self.line.extend_from_slice(line);
                line = &self.line;
            }
            if let Some(data) = line.strip_prefix(b"data:") {
                self.data.extend_from_slice(data);
            } else if matches!(line, b"" | b"\r") {
                let data = self.data.trim_ascii();
                if !data.is_empty() {
                    take(data);
                }
                self.data.clear();
            }
            self.line.clear();
            bytes = &bytes[end + 1..];
        }
        self.line.extend_from_slice(bytes);
    }
}
