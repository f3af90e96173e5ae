//! The Raft log and vote in sled, with the guards that sled needs to be durable. No other module touches sled.
//!
//! The database is read once, when it is opened. From then on one thread writes it, in the order of submission.

use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use highwater_metadata::directory::sync_directory;
use highwater_proto::raft::v1 as proto;
use prost::Message;
use tokio::sync::{mpsc, oneshot};

use super::codec::{read_entry, read_id, read_vote, write_entry, write_id, write_vote};
use super::{LogEntry, LogId, Vote};
use crate::error::{ControllerError, Failure};

#[derive(Clone)]
pub(super) struct Disk {
    jobs: mpsc::Sender<Job>,
}

/// What the database held when it was opened.
#[derive(Default)]
pub(super) struct Contents {
    pub admission: proto::Admission,
    pub vote: Option<Vote>,
    pub committed: Option<LogId>,
    pub purged: Option<LogId>,
    pub entries: Vec<LogEntry>,
}

pub(super) enum Change {
    Admission(proto::Admission),
    Vote(Vote),
    Committed(Option<LogId>),
    /// The entries up to this one no longer count. They are removed later, while nothing else is to be written.
    Purged(LogId),
    Append(LogEntry),
    Remove(Range<u64>),
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

const FORMAT_VERSION: u8 = 1;
const FORMAT: &[u8] = b"format";
const ADMISSION: &[u8] = b"admission";
const VOTE: &[u8] = b"vote";
const COMMITTED: &[u8] = b"committed";
const PURGED: &[u8] = b"purged";
/// Followed by the entry's index and the chunk's number, both big-endian.
const ENTRIES: &[u8] = b"log/";
/// sled moves a page of larger values to a file of its own, which it never syncs.
const CHUNK_BYTES: usize = 4096;
/// How many chunks are removed before the queue is looked at again.
const SWEPT_CHUNKS: usize = 16;
const CACHE_BYTES: u64 = 1 << 20;
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);
const QUEUED_JOBS: usize = 256;

enum Job {
    /// The changes are atomic. If somebody waits for them they are synced, and otherwise go along with the next sync.
    Write(Vec<Change>, Option<Done>),
    Close,
}

impl Disk {
    /// Blocks. The caller holds the data directory's lock. A write that fails later is reported to `failure`.
    pub fn open(path: &Path, failure: Failure) -> io::Result<(Self, Contents)> {
        let database = Database::open(path)?;
        let contents = database.read()?;
        let (jobs, queue) = mpsc::channel(QUEUED_JOBS);
        thread::Builder::new().name("raft-disk".into()).spawn(move || database.serve(queue, &failure))?;
        Ok((Self { jobs }, contents))
    }

    /// Calls `done` once the changes, and all earlier ones, are durable.
    pub async fn write_then(
        &self,
        changes: Vec<Change>,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        self.jobs.send(Job::Write(changes, Some(Box::new(done)))).await.map_err(|_| stopped())
    }

    pub async fn write(&self, changes: Vec<Change>) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        self.write_then(changes, |result| drop(done.send(result))).await?;
        outcome.await.map_err(|_| stopped())?
    }

    /// For changes that a crash may lose.
    pub async fn write_lazily(&self, changes: Vec<Change>) -> io::Result<()> {
        self.jobs.send(Job::Write(changes, None)).await.map_err(|_| stopped())
    }

    /// Returns when the database can be opened again.
    pub async fn close(&self) {
        let _ = self.jobs.send(Job::Close).await;
        self.jobs.closed().await;
    }
}

struct Database {
    path: PathBuf,
    tree: sled::Db,
    /// sled's own data file.
    file: File,
}

impl Database {
    fn open(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        // A kill can leave one of these behind, and sled then fails every open.
        for file in fs::read_dir(path)? {
            let file = file?.path();
            if file.extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(file)?;
            }
        }
        let tree = sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
        let database = Self { path: path.to_owned(), tree, file: File::open(path.join("db"))? };
        match database.tree.get(FORMAT)?.as_deref() {
            Some([FORMAT_VERSION]) => {}
            Some(other) => {
                let message = format!("its log has format version {other:?}, and this release reads {FORMAT_VERSION}");
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            None => {
                database.tree.insert(FORMAT, &[FORMAT_VERSION])?;
                path.ancestors().take(3).try_for_each(sync_directory)?;
            }
        }
        // What a killed process wrote may be in the page cache alone, and is about to be taken as durable.
        database.sync()?;
        Ok(database)
    }

    fn read(&self) -> io::Result<Contents> {
        let purged = self.get(PURGED)?.map(read_id);
        let mut encoded: Vec<Vec<u8>> = Vec::new();
        let first = purged.map_or(0, |id| id.index + 1);
        for chunk in self.tree.range(chunk_key(first, 0)..chunk_key(u64::MAX, 0)) {
            let (key, value) = chunk?;
            match encoded.last_mut() {
                Some(entry) if !key.ends_with(&0u32.to_be_bytes()) => entry.extend_from_slice(&value),
                _ => encoded.push(value.to_vec()),
            }
        }
        let decode = |bytes: Vec<u8>| Ok(read_entry(proto::Entry::decode(bytes.as_slice())?)?);
        let entries = encoded.into_iter().map(decode).collect::<io::Result<Vec<_>>>()?;
        let mut indexes = (first..).zip(&entries);
        if let Some((index, _)) = indexes.find(|(index, entry)| entry.log_id.index != *index) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, format!("its log lacks entry {index}")));
        }
        Ok(Contents {
            admission: self.get(ADMISSION)?.unwrap_or_default(),
            vote: self.get(VOTE)?.map(|vote| read_vote(Some(vote))).transpose()?,
            committed: self.get(COMMITTED)?.map(read_id),
            purged,
            entries,
        })
    }

    fn get<T: Message + Default>(&self, key: &[u8]) -> io::Result<Option<T>> {
        Ok(self.tree.get(key)?.map(|value| T::decode(&*value)).transpose()?)
    }

    /// After a failure nothing more is written: what the disk holds is no longer known.
    fn serve(self, mut queue: mpsc::Receiver<Job>, failure: &Failure) {
        let mut jobs = Vec::new();
        let (mut open, mut unswept) = (true, true);
        while open && queue.blocking_recv_many(&mut jobs, QUEUED_JOBS) > 0 {
            let (mut outcome, mut waiting) = (Ok(()), Vec::new());
            for job in jobs.drain(..) {
                let Job::Write(changes, done) = job else {
                    open = false;
                    break;
                };
                unswept |= changes.iter().any(|change| matches!(change, Change::Purged(_)));
                outcome = outcome.and_then(|()| self.apply(changes));
                waiting.extend(done);
            }
            if !waiting.is_empty() || !open {
                outcome = outcome.and_then(|()| self.sync());
            }
            let failed = outcome.is_err();
            if let Err(error) = outcome {
                failure.report(ControllerError::storage(&self.path, error));
                open = false;
            }
            waiting.into_iter().for_each(|done| done(if failed { Err(stopped()) } else { Ok(()) }));
            while open && unswept && queue.is_empty() {
                match self.sweep() {
                    Ok(more) => unswept = more,
                    Err(error) => {
                        failure.report(ControllerError::storage(&self.path, error));
                        open = false;
                    }
                }
            }
        }
        // Before the queue, whose end tells `close` that sled's lock is free.
        self.close();
    }

    /// sled's own threads keep its file, and with it its lock, for a moment after the last handle is gone.
    fn close(self) {
        let Self { tree, file, .. } = self;
        drop(tree);
        let deadline = Instant::now() + CLOSE_PATIENCE;
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn apply(&self, changes: Vec<Change>) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for change in changes {
            match change {
                Change::Admission(admission) => batch.insert(ADMISSION, admission.encode_to_vec()),
                Change::Vote(vote) => batch.insert(VOTE, write_vote(vote).encode_to_vec()),
                Change::Committed(Some(id)) => batch.insert(COMMITTED, write_id(id).encode_to_vec()),
                Change::Committed(None) => batch.remove(COMMITTED),
                Change::Purged(id) => batch.insert(PURGED, write_id(id).encode_to_vec()),
                Change::Append(entry) => {
                    for (number, chunk) in (0..).zip(write_entry(&entry).encode_to_vec().chunks(CHUNK_BYTES)) {
                        batch.insert(chunk_key(entry.log_id.index, number), chunk);
                    }
                }
                Change::Remove(indexes) => {
                    for key in self.tree.range(chunk_key(indexes.start, 0)..chunk_key(indexes.end, 0)).keys() {
                        batch.remove(key?);
                    }
                }
            }
        }
        Ok(self.tree.apply_batch(batch)?)
    }

    /// Removes a few purged chunks, and returns whether there may be more. In one batch they would hold up the next
    /// entry, and sled would keep every page that it rewrites in memory until the end.
    fn sweep(&self) -> io::Result<bool> {
        let Some(purged) = self.get(PURGED)?.map(read_id) else { return Ok(false) };
        let keys = self.tree.range(chunk_key(0, 0)..chunk_key(purged.index + 1, 0)).keys();
        let keys = keys.take(SWEPT_CHUNKS).collect::<Result<Vec<_>, _>>()?;
        keys.iter().try_for_each(|key| self.tree.remove(key).map(drop))?;
        Ok(keys.len() == SWEPT_CHUNKS)
    }

    /// sled's `flush` only hands the data to the kernel.
    fn sync(&self) -> io::Result<()> {
        self.tree.flush()?;
        // Never reported as a full disk, which is retried: the kernel may have dropped the pages that it could not write.
        self.sync_files().map_err(|error| io::Error::other(format!("fsync failed: {error}")))
    }

    fn sync_files(&self) -> io::Result<()> {
        // Chunks keep pages small, but sled may split a page late.
        let blobs = self.path.join("blobs");
        let mut any = false;
        for blob in fs::read_dir(&blobs)? {
            any = true;
            match File::open(blob?.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => file?.sync_data()?,
            }
        }
        if any {
            sync_directory(&blobs)?;
        }
        self.file.sync_data()
    }
}

fn chunk_key(index: u64, number: u32) -> Vec<u8> {
    [ENTRIES, &index.to_be_bytes(), &number.to_be_bytes()].concat()
}

fn stopped() -> io::Error {
    io::Error::other("the Raft log is no longer written")
}

#[cfg(test)]
mod tests {
    use super::super::storage_tests::{entry, id};
    use super::*;

    #[test]
    fn purged_entries_are_gone_at_once_and_swept_up_in_steps() {
        let root = tempfile::tempdir().unwrap();
        let database = Database::open(&root.path().join("log")).unwrap();
        let appends = [entry(1, 0, 100_000), entry(1, 1, 100_000), entry(1, 2, 10)].map(Change::Append);
        database.apply(appends.into_iter().chain([Change::Purged(id(1, 1))]).collect()).unwrap();
        let mut steps = 0;
        while database.read().unwrap().entries == [entry(1, 2, 10)] && database.sweep().unwrap() {
            steps += 1;
        }
        assert_eq!((steps, database.tree.scan_prefix(ENTRIES).count()), (3, 1));
    }
}
