//! Tests of whole logs on real files, and their shared helpers.

mod appends;
mod cleanup;
mod damage;
mod directories;
mod many_producers;
mod model;
mod power_loss;
mod recovery;
mod transactions;
mod warm_checkpoints;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use highwater_env::{PageCache, os};
use highwater_metadata::TruncationCause::{self, NotInLeader};
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LeaderEpoch, Offset, PartitionId, Timestamp, TopicId};
use highwater_wire::batch::{self, BatchBuilder, Codec, Producer, Record, ValidBatch, ValidationConfig};
use tempfile::TempDir;

use crate::inspect::{Item, inspect};
use crate::{Appended, Log, LogManager, LogManagerOptions, SequenceError, TimeQuery, TruncatedTail};

const NOW: Timestamp = Timestamp(1_000_000);
const ALL: Offset = Offset(i64::MAX);

/// A log in a directory of its own.
struct Replica {
    log: Log,
    storage: LogManager,
    directory: TempDir,
}

/// A page cache that lasts until the file `boot` in the data directory changes.
struct Boot(Option<String>);

impl PageCache for Boot {
    fn identify(&self, path: &Path) -> Option<String> {
        Some(format!("{:?} {:?}", self.0, path.file_name()))
    }
}

impl Replica {
    fn new(settings: TopicSettings) -> Self {
        let directory = scratch();
        let storage = storage(directory.path());
        let log = storage.create("topic", partition(0), Arc::new(settings)).unwrap();
        Self { log, storage, directory }
    }

    fn open(directory: TempDir, settings: Arc<TopicSettings>) -> Self {
        let storage = storage(directory.path());
        let log = storage.open(&storage.discover().unwrap()[0], settings, NOW).unwrap();
        Self { log, storage, directory }
    }

    /// Reopens the log as after `kill -9`, which loses nothing that was written.
    fn reopen(self) -> Self {
        Self::open(self.directory, self.log.settings().clone())
    }

    fn append(&mut self, batch: ValidBatch, epoch: i32) -> Result<Appended, SequenceError> {
        let mut out = Vec::new();
        self.log.append_as_leader([batch], LeaderEpoch(epoch), NOW, &mut out).unwrap();
        out.remove(0)
    }

    /// Appends batches of one record and 170 bytes.
    fn fill(&mut self, batches: usize, epoch: i32) {
        for _ in 0..batches {
            let time = self.log.end().0;
            self.append(batch_of(&[(time, None, Some(&[7; 100]))], Codec::None, Producer::NONE), epoch).unwrap();
        }
    }

    fn flush(&mut self) {
        flush(&mut self.log);
    }

    fn write_warm_checkpoint(&mut self) {
        self.log.begin_warm_checkpoint().unwrap().run().unwrap();
    }

    fn stop(&mut self) {
        self.storage.flush_all(self.log.begin_checkpoint()).unwrap();
    }

    fn file(&self, base: i64, extension: &str) -> PathBuf {
        self.log.path().join(format!("{base:020}.{extension}"))
    }

    fn clean(&mut self, now: i64, flushed_by_all: Offset) {
        while let Some(job) = self.log.begin_clean(Timestamp(now), ALL, flushed_by_all) {
            let compacted = job.run(1 << 20, &|_| true, &mut |mut rewrite| self.log.install(&mut rewrite));
            self.log.finish_clean(compacted.unwrap().unwrap(), Timestamp(now));
        }
    }

    fn scrub(&mut self) {
        let mut from = Offset(0);
        while let Some(job) = self.log.begin_scrub(from) {
            from = job.next_offset();
            assert!(self.log.finish_scrub(job.run(&|_| true).unwrap().unwrap()));
        }
    }
}

/// Creates a temporary directory, in memory if possible, because the tests flush thousands of times.
fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Allows very few open files, so that every test also closes and reopens them.
fn storage(path: &Path) -> LogManager {
    let mut host = os::host_with(|fs| crate::power_loss::wrap_if_watched(fs, path));
    Arc::get_mut(&mut host).unwrap().page_cache = Arc::new(Boot(fs::read_to_string(path.join("boot")).ok()));
    LogManager::new(host, path, LogManagerOptions { open_files: 4, set_aside_bytes: 100_000 }).unwrap()
}

fn partition(index: i32) -> PartitionId {
    PartitionId { topic: TopicId("6f1c1c0e-8f0b-4f0e-9a53-0d5f4c3b2a19".parse().unwrap()), index }
}

/// Returns settings under which a segment holds ten of [`Replica::fill`]'s batches.
fn small_segments() -> TopicSettings {
    TopicSettings { segment_bytes: 1700, index_interval_bytes: 200, ..TopicSettings::default() }
}

/// A record's timestamp, key and value.
type Fields<'a> = (i64, Option<&'a [u8]>, Option<&'a [u8]>);

fn batch_of(records: &[Fields<'_>], codec: Codec, producer: Producer) -> ValidBatch {
    let mut builder = BatchBuilder::new();
    records.iter().for_each(|&(timestamp, key, value)| builder.append(timestamp, key, value, []));
    batch::validate(builder.finish(codec, producer), &ValidationConfig::default()).unwrap()
}

fn flush(log: &mut Log) {
    if let Some(job) = log.begin_flush() {
        log.finish_flush(job.run().unwrap());
    }
}

/// Returns the bytes from `from` to the end, in the pieces that reads of this size give.
fn chunks(log: &Log, mut from: Offset, max_bytes: usize) -> Vec<Bytes> {
    let mut chunks = Vec::new();
    while let Some(slice) = log.read(from, ALL, max_bytes, true).unwrap() {
        from = slice.next_offset();
        chunks.push(slice.read().unwrap());
        assert_eq!(slice.len(), slice.check(false).unwrap().len());
    }
    assert_eq!(from, log.end(), "reading gets to the end");
    chunks
}

fn records_in(mut bytes: Bytes) -> Vec<Record> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let batch = batch::Batch::parse(&bytes).unwrap();
        batch.verify_crc().unwrap();
        records.extend(batch::records(&bytes.split_to(batch.size()), 1 << 20).unwrap().map(Result::unwrap));
    }
    records
}

/// Returns the records from the start on.
fn records(log: &Log) -> Vec<Record> {
    let all = chunks(log, log.start(), 1000).into_iter().flat_map(records_in);
    all.filter(|record| record.offset >= log.start().0).collect()
}

fn set_aside_records(cut: &TruncatedTail) -> Vec<Record> {
    let folder = Path::new(cut.truncation.kept_at.as_ref().unwrap());
    let logs = names(folder).into_iter().filter(|name| name.ends_with(".log"));
    logs.flat_map(|name| records_in(fs::read(folder.join(name)).unwrap().into())).collect()
}

/// Returns what inspection finds wrong.
fn problems(path: &Path) -> Vec<String> {
    let mut problems = Vec::new();
    let mut visit = |item: Item<'_>| {
        problems.extend(matches!(item, Item::Damage { .. } | Item::Problem(_)).then(|| format!("{item:?}")));
        Ok(())
    };
    inspect(path, &mut visit).unwrap();
    problems
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}
