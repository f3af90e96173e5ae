//! What takes sled's place: a map in memory, whose changes are appended to one file on the node's disk.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use highwater_controller::{DATA_FILE, KeyValue, KeyValueStore, StoreEngine, Update};
use highwater_env::fs::{DEFAULT_DIRECTORY_MODE, File, Fs, OpenOptions};

/// This stands in for the length of a value that is removed.
const REMOVED: u32 = u32::MAX;

pub struct LogEngine(pub Arc<dyn Fs>);

struct LogStore {
    map: BTreeMap<Vec<u8>, Vec<u8>>,
    file: Arc<dyn File>,
    end: u64,
}

impl StoreEngine for LogEngine {
    /// Like sled, this takes the first damaged record for a torn write, and drops everything from there on.
    fn open(&self, folder: &Path) -> io::Result<Box<dyn KeyValueStore>> {
        self.0.create_dir_all(folder, DEFAULT_DIRECTORY_MODE)?;
        let file = self.0.open(&folder.join(DATA_FILE), OpenOptions { read: true, ..OpenOptions::CREATE })?;
        let contents = file.read_to_end(0)?;
        let mut store = LogStore { map: BTreeMap::new(), file, end: 0 };
        let mut rest = &contents[..];
        while let Some(updates) = decode(&mut rest) {
            store.update_map(updates);
            store.end = (contents.len() - rest.len()) as u64;
        }
        store.file.set_len(store.end)?;
        Ok(Box::new(store))
    }

    /// This engine has none.
    fn remove_derived_files(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }
}

impl KeyValueStore for LogStore {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.map.get(key).cloned())
    }

    fn scan(&self, keys: Range<Vec<u8>>) -> Box<dyn Iterator<Item = io::Result<KeyValue>> + '_> {
        Box::new(self.map.range(keys).map(|(key, value)| Ok((key.clone(), value.clone()))))
    }

    fn apply(&mut self, updates: Vec<Update>) -> io::Result<()> {
        let record = encode(&updates);
        self.file.write_all_at(&record, self.end)?;
        self.end += record.len() as u64;
        self.update_map(updates);
        Ok(())
    }

    fn remove(&mut self, key: &[u8]) -> io::Result<()> {
        self.apply(vec![(key.to_vec(), None)])
    }

    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn data_file(&self) -> &dyn File {
        &*self.file
    }

    fn close(self: Box<Self>) {}
}

impl LogStore {
    fn update_map(&mut self, updates: Vec<Update>) {
        for (key, value) in updates {
            match value {
                Some(value) => self.map.insert(key, value),
                None => self.map.remove(&key),
            };
        }
    }
}

/// A record is the number of updates, each key and value after its length, and a CRC-32C of all that.
fn encode(updates: &[Update]) -> Vec<u8> {
    let mut record = Vec::new();
    record.put_u32(updates.len() as u32);
    for field in updates.iter().flat_map(|(key, value)| [Some(&key[..]), value.as_deref()]) {
        record.put_u32(field.map_or(REMOVED, |bytes| bytes.len() as u32));
        record.put_slice(field.unwrap_or_default());
    }
    record.put_u32(crc32c::crc32c(&record));
    record
}

/// Takes the next record, if it is whole and undamaged.
fn decode(rest: &mut &[u8]) -> Option<Vec<Update>> {
    let record = *rest;
    let count = rest.try_get_u32().ok()?;
    let mut field = || match rest.try_get_u32().ok()? {
        REMOVED => Some(None),
        length => Some(Some(rest.split_off(..length as usize)?.to_vec())),
    };
    let updates = (0..count).map(|_| Some((field()??, field()?))).collect::<Option<_>>()?;
    let checksum = crc32c::crc32c(&record[..record.len() - rest.len()]);
    (rest.try_get_u32().ok()? == checksum).then_some(updates)
}
