//! Who works on a batch, among the servers that share a data folder: the one that has locked its file.
//!
//! The system releases the lock the moment that its holder dies, so there is no lease to wait out.

use std::fs::{File, TryLockError};
use std::io;
use std::path::PathBuf;

use crate::Server;
use crate::database::private_file;

pub(super) struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Claim {
    /// `None` if another has it. Read the batch again afterwards: the last holder may have changed it.
    pub fn take(server: &Server, id: &str) -> io::Result<Option<Self>> {
        let path = folder(server)?.join(id);
        let file = private_file().create(true).open(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { path, _lock: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Only for a batch with no work left, since two servers could then each lock a file of this name.
    pub fn finish(self) {
        _ = std::fs::remove_file(self.path);
    }
}

pub(super) fn folder(server: &Server) -> io::Result<PathBuf> {
    server.storage.folder(&server.database, "batches")
}
