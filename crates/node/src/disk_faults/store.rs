//! The controller's store, with the fault that its fault file names. sled opens its files by itself, so the wrapper of
//! the file system does not reach them.
//!
//! A full disk fails no commit, because a voter has reserved space for its log.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use highwater_controller::{KeyValue, KeyValueStore, StoreEngine, Update};
use highwater_env::fs::File;

use super::{FaultFile, Space};

pub(crate) struct FaultyEngine {
    pub inner: Arc<dyn StoreEngine>,
    pub faults: FaultFile,
}

struct FaultyStore {
    inner: Box<dyn KeyValueStore>,
    faults: FaultFile,
}

impl StoreEngine for FaultyEngine {
    fn open(&self, folder: &Path) -> io::Result<Box<dyn KeyValueStore>> {
        Ok(Box::new(FaultyStore { inner: self.inner.open(folder)?, faults: self.faults.clone() }))
    }

    fn remove_derived_files(&self, folder: &Path) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.remove_derived_files(folder)
    }
}

impl KeyValueStore for FaultyStore {
    /// A change counts only once it is synced, so the fault applies here.
    fn sync(&mut self) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.sync()
    }

    fn apply(&mut self, updates: Vec<Update>) -> io::Result<()> {
        self.inner.apply(updates)
    }

    fn remove(&mut self, key: &[u8]) -> io::Result<()> {
        self.inner.remove(key)
    }

    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.inner.get(key)
    }

    fn scan(&self, keys: Range<Vec<u8>>) -> Box<dyn Iterator<Item = io::Result<KeyValue>> + '_> {
        self.inner.scan(keys)
    }

    fn data_file(&self) -> &dyn File {
        self.inner.data_file()
    }

    fn close(self: Box<Self>) {
        self.inner.close();
    }
}
