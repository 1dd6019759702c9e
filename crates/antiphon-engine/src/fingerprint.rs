//! Names everything that shapes a saved state, so that one is never used with other weights.

use std::path::Path;

use crate::error::Doing;
use crate::{Error, llama};

/// Hashing the weights would add minutes to a large model's start, so files are known by their
/// identity instead. A file that is moved, replaced or touched counts as new, which costs only its cache.
pub(crate) fn of(gguf: &Path) -> Result<blake3::Hash, Error> {
    let mut description = format!("{} {}", env!("CARGO_PKG_VERSION"), llama::build_description());
    for part in llama::parts(gguf) {
        let cannot_read = || format!("cannot read {}", part.display());
        let (path, metadata) = (part.canonicalize().doing(cannot_read)?, part.metadata().doing(cannot_read)?);
        description += &format!(
            " {path:?} {} {:?} {:?}",
            metadata.len(),
            metadata.modified().ok(),
            metadata.created().ok()
        );
    }
    Ok(blake3::hash(description.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_any_part_changes_the_fingerprint() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
        std::fs::write(&first, "first").unwrap();
        std::fs::write(&second, "second").unwrap();
        let before = of(&first).unwrap();
        assert_eq!(of(&first).unwrap(), before);
        std::fs::write(&second, "retrained").unwrap();
        assert_ne!(of(&first).unwrap(), before);
    }
}
