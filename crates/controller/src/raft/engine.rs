//! The seam for the database that holds the Raft log. sled starts threads and opens files by itself, so it cannot run
//! on the other seams.

use std::io;
use std::ops::Range;
use std::path::Path;

use highwater_env::fs::File;

/// The file in a store's folder that holds its data.
pub const DATA_FILE: &str = "db";

pub type KeyValue = (Vec<u8>, Vec<u8>);
/// A key and its new value, or `None` to remove it.
pub type Update = (Vec<u8>, Option<Vec<u8>>);

/// Every call blocks. Damage is reported as [`InvalidData`](io::ErrorKind::InvalidData).
pub trait StoreEngine: Send + Sync {
    /// Opens the store in a folder, and creates both if they are missing.
    fn open(&self, folder: &Path) -> io::Result<Box<dyn KeyValueStore>>;

    /// Removes the files that the next open can rebuild.
    fn remove_derived_files(&self, folder: &Path) -> io::Result<()>;
}

/// An ordered map on disk. After a crash it holds the changes up to some point at or after the last sync.
pub trait KeyValueStore: Send {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;

    fn scan(&self, keys: Range<Vec<u8>>) -> Box<dyn Iterator<Item = io::Result<KeyValue>> + '_>;

    /// Applies the updates atomically, and in order.
    fn apply(&mut self, updates: Vec<Update>) -> io::Result<()>;

    fn remove(&mut self, key: &[u8]) -> io::Result<()>;

    fn sync(&mut self) -> io::Result<()>;

    /// Returns the open [`DATA_FILE`].
    fn data_file(&self) -> &dyn File;

    /// Closes the store, and returns when it can be opened again.
    fn close(self: Box<Self>);
}
