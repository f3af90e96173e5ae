//! The directory of a cluster, with a folder for each node.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Error, Role};

const LOCK_FILE: &str = ".cluster.lock";

#[derive(Debug)]
pub(crate) struct Home {
    pub path: PathBuf,
    lock: File,
    _temporary: Option<TempDir>,
}

impl Home {
    /// Locks `path`, or else a new directory that goes with the value.
    pub fn open(path: Option<&Path>) -> Result<Self, Error> {
        let (path, temporary) = match path {
            Some(path) => (path.to_owned(), None),
            None => {
                let made = TempDir::with_prefix("highwater-").map_err(Error::io("create a temporary directory"))?;
                (made.path().to_owned(), Some(made))
            }
        };
        let unusable = || Error::io(format!("use the data directory {}", path.display()));
        let lock = fs::create_dir_all(&path).and_then(|()| File::create(path.join(LOCK_FILE))).map_err(unusable())?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.canonicalize().map_err(unusable())?, lock, _temporary: temporary }),
            Err(TryLockError::WouldBlock) => Err(Error::DirectoryInUse(path)),
            Err(TryLockError::Error(source)) => Err(unusable()(source)),
        }
    }

    pub fn folder(&self, role: Role, id: i32) -> PathBuf {
        self.path.join(format!("{role}-{id}"))
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread is starting shares the file.
        let _ = self.lock.unlock();
    }
}
