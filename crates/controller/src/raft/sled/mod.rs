//! The store engine of a real node: sled, with the workarounds that it needs to be durable. No other module uses sled.

mod trial;

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use highwater_env::fs::{File, OpenOptions};
use highwater_env::os::FS;

pub use self::trial::{TRIAL_READ_COMMAND, run_trial_read};
use super::engine::{DATA_FILE, KeyValue, KeyValueStore, StoreEngine, Update};
use crate::error::damage;

const BLOB_FOLDER: &str = "blobs";
const CACHE_BYTES: u64 = 1 << 20;
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Sled {
    /// A program that has the subcommand [`TRIAL_READ_COMMAND`], and reads an existing log first. Without one, some
    /// damage to the log is a panic.
    pub trial_program: Option<PathBuf>,
}

struct SledStore {
    path: PathBuf,
    tree: sled::Db,
    /// sled's own data file.
    file: Arc<dyn File>,
    /// The folder is kept open, so that a commit needs no new file descriptor.
    blobs: rustix::fs::Dir,
}

impl StoreEngine for Sled {
    fn open(&self, path: &Path) -> io::Result<Box<dyn KeyValueStore>> {
        if let Some(program) = &self.trial_program
            && path.try_exists()?
        {
            trial::read_in_child(program, path)?;
        }
        let tree = open_tree(path)?;
        let file = FS.open(&path.join(DATA_FILE), OpenOptions::WRITE)?;
        let blobs = rustix::fs::Dir::new(fs::File::open(path.join(BLOB_FOLDER))?)?;
        Ok(Box::new(SledStore { path: path.to_owned(), tree, file, blobs }))
    }

    /// These are sled's configuration and its page table.
    fn remove_derived_files(&self, path: &Path) -> io::Result<()> {
        remove_files(path, |name| name == "conf" || name.starts_with("snap."))
    }
}

impl KeyValueStore for SledStore {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.tree.get(key).map_err(from_sled)?.map(|value| value.to_vec()))
    }

    fn scan(&self, keys: Range<Vec<u8>>) -> Box<dyn Iterator<Item = io::Result<KeyValue>> + '_> {
        let pairs = self.tree.range(keys);
        Box::new(pairs.map(|pair| pair.map(|(key, value)| (key.to_vec(), value.to_vec())).map_err(from_sled)))
    }

    fn apply(&mut self, updates: Vec<Update>) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for (key, value) in updates {
            match value {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        self.tree.apply_batch(batch).map_err(from_sled)
    }

    fn remove(&mut self, key: &[u8]) -> io::Result<()> {
        self.tree.remove(key).map(drop).map_err(from_sled)
    }

    /// sled's own `flush` only hands the data to the kernel.
    fn sync(&mut self) -> io::Result<()> {
        self.tree.flush().map_err(from_sled)?;
        self.sync_blobs()?;
        self.file.sync_data().map_err(failed_sync)
    }

    fn data_file(&self) -> &dyn File {
        &*self.file
    }

    /// sled's threads keep the file open for a moment after the last handle is dropped.
    fn close(self: Box<Self>) {
        drop(self.tree);
        await_lock(&*self.file);
    }
}

impl SledStore {
    /// Syncs sled's blob files. Chunks keep pages small, but a page that sled splits late can still become a blob.
    fn sync_blobs(&mut self) -> io::Result<()> {
        let folder = self.path.join(BLOB_FOLDER);
        let mut any = false;
        self.blobs.rewind();
        for blob in &mut self.blobs {
            let blob = blob?;
            let name = blob.file_name().to_bytes();
            if name.starts_with(b".") {
                continue;
            }
            any = true;
            match FS.open(&folder.join(std::ffi::OsStr::from_bytes(name)), OpenOptions::READ) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => {
                    let file = file?;
                    file.sync_data().inspect_err(|_| file.drop_cache()).map_err(failed_sync)?;
                }
            }
        }
        if any {
            rustix::fs::fsync(self.blobs.fd()?).map_err(|error| failed_sync(error.into()))?;
        }
        Ok(())
    }
}

/// Makes sled recover the database and read every page. The calling process must exit afterwards.
fn read_through(path: &Path) -> io::Result<()> {
    // The database is never dropped. sled would sync on drop and panic if that failed, which would look like damage.
    let tree = std::mem::ManuallyDrop::new(open_tree(path)?);
    tree.iter().try_for_each(|pair| pair.map(drop)).map_err(from_sled)
}

fn open_tree(path: &Path) -> io::Result<sled::Db> {
    fs::create_dir_all(path)?;
    // The trial read of a node that was killed may still be running.
    if let Ok(file) = FS.open(&path.join(DATA_FILE), OpenOptions::READ) {
        await_lock(&*file);
    }
    // A kill can leave one of these behind, and sled then fails every open.
    remove_files(path, |name| name.ends_with(".generating"))?;
    sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open().map_err(from_sled)
}

fn remove_files(folder: &Path, is_chosen: impl Fn(&str) -> bool) -> io::Result<()> {
    for file in fs::read_dir(folder)? {
        let file = file?;
        if file.file_name().to_str().is_some_and(&is_chosen) {
            fs::remove_file(file.path())?;
        }
    }
    Ok(())
}

/// Waits a limited time for sled's lock to be free.
fn await_lock(file: &dyn File) {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while matches!(file.try_lock(), Ok(false)) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    // A child process that is being spawned shares the descriptor, so closing it might not release the lock.
    let _ = file.as_os_file().map(fs::File::unlock);
}

/// Converts a sled error. Any error that does not come from the operating system counts as damage.
fn from_sled(error: sled::Error) -> io::Error {
    match error {
        sled::Error::Io(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound) => {
            damage("a file of its log is missing or cut short")
        }
        sled::Error::Io(error) => {
            // sled clones an error through its debug text, such as `Os { code: 24, kind: ...`, so the code is parsed
            // from that.
            let text = error.to_string();
            let number = text.split_once("Os { code: ").and_then(|(_, rest)| rest.split_once(',')?.0.parse().ok());
            number.filter(|_| !text.starts_with("could not acquire lock")).map_or(error, io::Error::from_raw_os_error)
        }
        _ => damage("its log is damaged"),
    }
}

/// Wraps an fsync error so that it is never retried as a full disk. The kernel may have dropped the pages that it could
/// not write.
fn failed_sync(error: io::Error) -> io::Error {
    io::Error::other(format!("fsync failed: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::is_shortage;

    #[test]
    fn the_operating_systems_error_is_found_in_sleds_copy_of_it() {
        let error = sled::Error::Io(rustix::io::Errno::MFILE.into());
        assert!(is_shortage(&from_sled(error.clone().clone())));
    }
}
