//! Stores the Raft log and vote in a [`KeyValueStore`].
//!
//! The database is read once, when it is opened. From then on, one thread writes to it in the order of submission.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_env::Host;
use highwater_env::fs::Fs;
use highwater_rpc::raft::v1 as proto;
use prost::Message;
use tokio::sync::{mpsc, oneshot};

use super::codec::{read_entry, read_id, read_vote, write_entry, write_id, write_vote};
use super::engine::{KeyValueStore, StoreEngine};
use super::reserve::Reserve;
use super::summary::Summary;
use super::synced::SyncedFile;
use super::{LogEntry, LogId, Vote, folder};
use crate::error::{ControllerError, Failure, damage, is_damage, is_shortage};

#[derive(Clone)]
pub(super) struct Disk {
    jobs: mpsc::Sender<Job>,
}

/// The contents of the database when it was opened.
#[derive(Default)]
pub(super) struct Contents {
    pub admission: proto::Admission,
    pub vote: Option<Vote>,
    pub committed: Option<LogId>,
    pub purged: Option<LogId>,
    pub entries: Vec<LogEntry>,
    pub summary: Summary,
}

pub(super) enum Change {
    Admission(proto::Admission),
    Vote(Vote),
    Committed(Option<LogId>),
    /// Purges the entries up to this one. They are physically removed later, while the writer is idle.
    Purged(LogId),
    Append(LogEntry),
    /// Removes the entries from this index on.
    Truncate(u64),
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

const FORMAT_VERSION: u8 = 1;
const FORMAT: &[u8] = b"format";
const ADMISSION: &[u8] = b"admission";
const VOTE: &[u8] = b"vote";
const COMMITTED: &[u8] = b"committed";
const PURGED: &[u8] = b"purged";
/// The key prefix of log entries. The entry's index and the chunk's number follow, both big-endian.
const ENTRIES: &[u8] = b"log/";
/// Entries are split into chunks, because sled moves a page with larger values to a separate file that it never syncs.
const CHUNK_BYTES: usize = 4096;
/// The number of purged chunks to remove before the queue is checked again.
const PURGE_BATCH_CHUNKS: usize = 16;
const QUEUED_JOBS: usize = 256;

enum Job {
    /// Writes the changes atomically. With a callback they are synced at once, and otherwise with the next sync.
    Write(Vec<Change>, Option<Done>),
    /// Syncs `controller.synced`, and refills the disk space reserve.
    Maintain,
    /// Reports that the store lacks this entry, although the voter once acknowledged it.
    Lacks(LogId),
    Close,
}

impl Disk {
    /// Opens the database, which blocks. The caller must hold the lock of `directory`. Later write errors are reported
    /// to `failure`.
    pub fn open(
        host: &Arc<Host>,
        engine: &dyn StoreEngine,
        directory: &Path,
        failure: Failure,
    ) -> io::Result<(Self, Contents)> {
        let reserve = Reserve::for_disk_of(&*host.fs, directory)?;
        let (database, mut contents, synced) = folder::open(host, engine, directory)?;
        let summary = std::mem::take(&mut contents.summary);
        let writer = Writer { host: host.clone(), directory: directory.to_owned(), database, summary, synced, reserve };
        let (jobs, queue) = mpsc::channel(QUEUED_JOBS);
        host.threads.spawn_thread("raft-disk", Box::pin(writer.serve(queue, failure)))?;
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

    /// Writes changes that may be lost in a crash.
    pub async fn write_lazily(&self, changes: Vec<Change>) -> io::Result<()> {
        self.jobs.send(Job::Write(changes, None)).await.map_err(|_| stopped())
    }

    /// Requests periodic maintenance, unless the queue is full.
    pub fn maintain(&self) {
        let _ = self.jobs.try_send(Job::Maintain);
    }

    /// Records that the store has lost an entry, and fails the store.
    pub async fn report_lost(&self, acknowledged: LogId) {
        let _ = self.jobs.send(Job::Lacks(acknowledged)).await;
    }

    /// Closes the database, and returns when it can be opened again.
    pub async fn close(&self) {
        let _ = self.jobs.send(Job::Close).await;
        self.jobs.closed().await;
    }
}

/// The state of the writer thread.
struct Writer {
    host: Arc<Host>,
    directory: PathBuf,
    database: Database,
    /// The summary of everything that has been applied to the database, synced or not.
    summary: Summary,
    synced: SyncedFile,
    reserve: Reserve,
}

impl Writer {
    /// Runs the writer thread. It stops at the first error, because the state of the disk is then unknown.
    async fn serve(mut self, mut queue: mpsc::Receiver<Job>, failure: Failure) {
        let mut waiting = Vec::new();
        let mut is_disk_broken = false;
        if let Err(error) = self.write_until_closed(&mut queue, &mut waiting).await {
            is_disk_broken = !is_shortage(&error) && !is_damage(&error);
            // The store may report the failure of its own fsync through any call.
            self.database.drop_cache();
            failure.report(ControllerError::storage(&self.directory.join(folder::FOLDER), error));
        }
        waiting.into_iter().for_each(|done| done(Err(stopped())));
        if is_disk_broken {
            // sled syncs once more when it is dropped, and panics if that fails.
            std::mem::forget(self.database);
        } else {
            // The database closes before the queue is dropped, because that tells `close` that sled's lock is free.
            self.database.close();
        }
    }

    /// Processes jobs until the close. After an error, `waiting` holds the callbacks that were not called.
    async fn write_until_closed(&mut self, queue: &mut mpsc::Receiver<Job>, waiting: &mut Vec<Done>) -> io::Result<()> {
        self.maintain()?;
        let mut jobs = Vec::new();
        let mut has_purged = true;
        while queue.recv_many(&mut jobs, QUEUED_JOBS).await > 0 {
            let mut outcome = Ok(());
            let mut closing = false;
            let mut maintaining = false;
            for job in jobs.drain(..) {
                match job {
                    Job::Write(changes, done) => {
                        has_purged |= changes.iter().any(|change| matches!(change, Change::Purged(_)));
                        outcome = outcome.and_then(|()| self.apply(changes));
                        waiting.extend(done);
                    }
                    Job::Maintain => maintaining = true,
                    Job::Lacks(acknowledged) => outcome = outcome.and_then(|()| self.record_loss(acknowledged)),
                    Job::Close => {
                        closing = true;
                        break;
                    }
                }
            }
            outcome?;
            if !waiting.is_empty() || closing {
                self.sync()?;
                waiting.drain(..).for_each(|done| done(Ok(())));
                let _ = self.reserve.extend_log(self.database.store.data_file());
            }
            if closing {
                break;
            }
            if maintaining {
                self.maintain()?;
            }
            while has_purged && queue.is_empty() {
                has_purged = self.database.remove_purged()?;
            }
        }
        self.synced.sync()
    }

    fn apply(&mut self, changes: Vec<Change>) -> io::Result<()> {
        let mut batch = Vec::new();
        for change in changes {
            match change {
                Change::Admission(admission) => {
                    self.summary.admission = admission;
                    batch.push((ADMISSION.to_vec(), Some(admission.encode_to_vec())));
                }
                Change::Vote(vote) => {
                    self.summary.vote = Some(vote);
                    batch.push((VOTE.to_vec(), Some(write_vote(vote).encode_to_vec())));
                }
                Change::Committed(Some(id)) => batch.push((COMMITTED.to_vec(), Some(write_id(id).encode_to_vec()))),
                Change::Committed(None) => batch.push((COMMITTED.to_vec(), None)),
                Change::Purged(id) => {
                    self.summary.purge(id);
                    batch.push((PURGED.to_vec(), Some(write_id(id).encode_to_vec())));
                }
                Change::Append(entry) => {
                    let encoded = write_entry(&entry).encode_to_vec();
                    self.summary.append(entry.log_id, &encoded);
                    for (number, chunk) in (0..).zip(encoded.chunks(CHUNK_BYTES)) {
                        batch.push((chunk_key(entry.log_id.index, number), Some(chunk.to_vec())));
                    }
                }
                Change::Truncate(first) => {
                    // `controller.synced` is lowered first. A crash in between then leaves a store that is ahead of it,
                    // which is allowed.
                    self.summary.truncate(first);
                    self.sync()?;
                    self.synced.sync()?;
                    for chunk in self.database.store.scan(chunk_key(first, 0)..chunk_key(u64::MAX, 0)) {
                        batch.push((chunk?.0, None));
                    }
                }
            }
        }
        self.database.store.apply(batch)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.database.sync()?;
        let synced = self.summary.to_synced();
        // An empty store has nothing to record, and must not erase the vote of the store that it replaces.
        if synced.last.is_some() || synced.vote.is_some() { self.synced.write(synced) } else { Ok(()) }
    }

    fn maintain(&mut self) -> io::Result<()> {
        self.database.check_linked()?;
        self.synced.sync()?;
        // These fail while resources are short, and are retried at the next call.
        let _ = self.synced.restore(&*self.host.fs);
        let _ = self.reserve.extend_log(self.database.store.data_file());
        let _ = self.reserve.fill_spare(&self.host, &self.directory);
        Ok(())
    }

    /// Writes the lost entry to `controller.synced`, so that the store is still rejected after a restart.
    fn record_loss(&mut self, acknowledged: LogId) -> io::Result<()> {
        self.synced.write(proto::Synced { last: Some(write_id(acknowledged)), ..self.summary.to_synced() })?;
        self.synced.sync()?;
        Err(damage(format!("its log lacks entry {}, which it has acknowledged to the leader", acknowledged.index)))
    }
}

pub(super) struct Database {
    store: Box<dyn KeyValueStore>,
}

impl Database {
    pub fn open(fs: &dyn Fs, engine: &dyn StoreEngine, path: &Path) -> io::Result<(Self, Contents)> {
        let mut database = Self { store: engine.open(path)? };
        match database.check_format(fs, path).and_then(|()| database.read()) {
            Ok(contents) => Ok((database, contents)),
            Err(error) => {
                database.close();
                Err(error)
            }
        }
    }

    pub fn close(self) {
        self.store.close();
    }

    fn check_format(&mut self, fs: &dyn Fs, path: &Path) -> io::Result<()> {
        match self.store.get(FORMAT)?.as_deref() {
            Some([FORMAT_VERSION]) => {}
            Some(other) => {
                let message = format!("its log has format version {other:?}, and this release reads {FORMAT_VERSION}");
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            None => {
                self.store.apply(vec![(FORMAT.to_vec(), Some(vec![FORMAT_VERSION]))])?;
                path.ancestors().take(3).try_for_each(|folder| fs.sync_directory(folder))?;
            }
        }
        // The writes of a killed process may be only in the page cache, and are about to be treated as durable.
        self.sync()
    }

    fn read(&self) -> io::Result<Contents> {
        let mut contents = Contents {
            admission: self.get(ADMISSION)?.unwrap_or_default(),
            vote: self.get(VOTE)?.map(|vote| read_vote(Some(vote))).transpose()?,
            committed: self.get(COMMITTED)?.map(read_id),
            purged: self.get(PURGED)?.map(read_id),
            ..Contents::default()
        };
        contents.summary.admission = contents.admission;
        contents.summary.vote = contents.vote;
        contents.purged.inspect(|purged| contents.summary.purge(*purged));
        let first = contents.purged.map_or(0, |id| id.index + 1);
        let mut previous = contents.purged;
        for (index, encoded) in (first..).zip(self.read_encoded_entries(first)?) {
            let entry = proto::Entry::decode(encoded.as_slice()).ok().and_then(|entry| read_entry(entry).ok());
            let entry = entry.filter(|entry| entry.log_id.index == index && Some(entry.log_id) > previous);
            let entry = entry.ok_or_else(|| damage(format!("entry {index} of its log is damaged")))?;
            previous = Some(entry.log_id);
            contents.summary.append(entry.log_id, &encoded);
            contents.entries.push(entry);
        }
        Ok(contents)
    }

    /// Joins the chunks of each entry from `first` on, and fails if one is missing.
    fn read_encoded_entries(&self, first: u64) -> io::Result<Vec<Vec<u8>>> {
        let mut entries: Vec<Vec<u8>> = Vec::new();
        for chunk in self.store.scan(chunk_key(first, 0)..chunk_key(u64::MAX, 0)) {
            let (key, value) = chunk?;
            let next = first + entries.len() as u64;
            match entries.last_mut() {
                Some(entry) if key == chunk_key(next - 1, (entry.len() / CHUNK_BYTES) as u32) => {
                    entry.extend_from_slice(&value);
                }
                _ if key == chunk_key(next, 0) => entries.push(value),
                _ => return Err(damage(format!("its log has a hole at entry {next}"))),
            }
        }
        Ok(entries)
    }

    fn get<T: Message + Default>(&self, key: &[u8]) -> io::Result<Option<T>> {
        Ok(self.store.get(key)?.map(|value| T::decode(&*value)).transpose()?)
    }

    /// Removes a few purged chunks, and returns whether there may be more. Removing all in one batch would delay the
    /// next entry, and sled would keep every rewritten page in memory until the end.
    fn remove_purged(&mut self) -> io::Result<bool> {
        let Some(purged) = self.get(PURGED)?.map(read_id) else { return Ok(false) };
        let chunks = self.store.scan(chunk_key(0, 0)..chunk_key(purged.index + 1, 0));
        let chunks = chunks.take(PURGE_BATCH_CHUNKS).collect::<io::Result<Vec<_>>>()?;
        chunks.iter().try_for_each(|(key, _)| self.store.remove(key))?;
        Ok(chunks.len() == PURGE_BATCH_CHUNKS)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.store.sync().inspect_err(|_| self.drop_cache())?;
        self.check_linked()
    }

    /// After a failed fsync, the kernel may keep the unwritten pages as clean. The next start would read them and append
    /// behind them, and a power cut would then leave a hole that takes all later entries with it.
    fn drop_cache(&self) {
        self.store.data_file().drop_cache();
    }

    /// Fails if the data file has been deleted. Writes to it would succeed, and be gone at the next start.
    fn check_linked(&self) -> io::Result<()> {
        if self.store.data_file().metadata()?.links == 0 {
            Err(damage("its log's file has been deleted"))
        } else {
            Ok(())
        }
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
    use super::super::Sled;
    use super::super::storage_tests::{entry, id};
    use super::*;

    fn writer(directory: &Path) -> Writer {
        let host = highwater_env::os::host();
        let (database, Contents { summary, .. }, synced) = folder::open(&host, &Sled::default(), directory).unwrap();
        Writer {
            directory: directory.to_owned(),
            database,
            summary,
            synced,
            reserve: Reserve::for_disk_of(&*host.fs, directory).unwrap(),
            host,
        }
    }

    #[test]
    fn purged_entries_are_gone_at_once_and_swept_up_in_steps() {
        let root = tempfile::tempdir().unwrap();
        let mut writer = writer(root.path());
        let appends = [entry(1, 0, 100_000), entry(1, 1, 100_000), entry(1, 2, 10)].map(Change::Append);
        writer.apply(appends.into_iter().chain([Change::Purged(id(1, 1))]).collect()).unwrap();
        let mut database = writer.database;
        let mut steps = 0;
        while database.read().unwrap().entries == [entry(1, 2, 10)] && database.remove_purged().unwrap() {
            steps += 1;
        }
        assert_eq!((steps, database.store.scan(chunk_key(0, 0)..chunk_key(u64::MAX, 0)).count()), (3, 1));
    }

    #[test]
    fn a_missing_chunk_is_damage_wherever_it_is() {
        for (index, number) in [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0), (2, 2)] {
            let root = tempfile::tempdir().unwrap();
            let mut writer = writer(root.path());
            writer.apply([entry(1, 0, 9000), entry(1, 1, 9), entry(1, 2, 9000)].map(Change::Append).into()).unwrap();
            writer.database.store.remove(&chunk_key(index, number)).unwrap();
            assert!(writer.database.read().is_err_and(|error| is_damage(&error)), "chunk {number} of entry {index}");
        }
    }
}
