//! Recovery of a partition's directory: its segments, its indexes of offsets, times and aborts, and its small files.
//!
//! The input says how to write a log and how to harm its files.

#![no_main]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arbitrary::Arbitrary;
use bytes::Bytes;
use highwater_fuzz::{Hints, hints, reseal, scratch, within};
use highwater_log::{AbortedTransaction, Log, LogError, LogManager, LogManagerOptions, ReadError, TimeQuery};
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LeaderEpoch, Offset, PartitionId, ProducerId, Timestamp, TopicId};
use highwater_wire::batch::{self, Batch, BatchBuilder, Codec, Header, Marker, Producer, ValidBatch, ValidationConfig};

const NOW: Timestamp = Timestamp(1000);
const ALL: Offset = Offset(i64::MAX);
const MEMORY: usize = 16 << 20;
/// The ids of other producers are offsets, which stay below this.
const FIRST_TRANSACTIONAL_ID: i64 = 1000;

#[derive(Arbitrary, Debug)]
struct Case {
    stops_cleanly: bool,
    harms: [Option<Harm>; 4],
    writes: Vec<Write>,
}

#[derive(Arbitrary, Debug)]
struct Write {
    time: u8,
    size: u8,
    /// The number of records, and whether the batch starts an epoch, has a producer, and is flushed.
    shape: u8,
    /// One of two transactional producers, and what it does.
    transaction: Option<(bool, Step)>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Step {
    Send,
    Commit,
    Abort,
}

#[derive(Arbitrary, Debug)]
struct Harm {
    file: u8,
    at: u16,
    edit: Edit,
    /// Whether the file's checksums are then made to match.
    resealed: bool,
}

#[derive(Arbitrary, Debug)]
enum Edit {
    Flip(u8),
    Put([u8; 8], u8),
    Fill(u8, u8),
    Insert([u8; 8], u8),
    Copy { from: u16, length: u8 },
    Cut,
    Remove,
}

// Random bytes make short logs, so the seeds are long ones with one flipped bit, in the encoding that `Arbitrary` reads.
hints!({
    let mut random = fastrand::Rng::with_seed(0);
    let seeds = (0..64).map(|number| {
        let mut seed = vec![number, 1, random.u8(..), random.u8(..), 0, 0, 0, 0, 0, 1, 0, 0, 0, 0];
        for _ in 0..16 {
            seed.extend([1, random.u8(..), random.u8(..), random.u8(..)]);
            let transaction = [1, random.u8(..), 0, 0, 0, random.u8(..)];
            seed.extend(if random.u8(..4) == 0 { &[0][..] } else { &transaction });
        }
        seed
    });
    Hints::new(seeds, [[0], [1]])
});

libfuzzer_sys::fuzz_target!(|case: Case| {
    let directory = scratch();
    let (folder, written) = write(directory.path(), &case);
    let before = segments(&folder);
    let mut forged = false;
    for harm in case.harms.iter().flatten() {
        forged |= harm.apply(&folder);
    }
    let unharmed = unharmed(&before, &segments(&folder));

    // A forged topic file can say that the directory is a copy of another.
    if forged && storage(directory.path()).discover().is_ok_and(|found| found.is_empty()) {
        return;
    }
    let log = match within(MEMORY, || open(directory.path())) {
        Ok(Some(log)) => log,
        Ok(None) => return,
        Err(error) => return assert_refusal(&error),
    };
    let (recovered, files) = ((log.start(), log.log_end()), segments(&folder));
    drop(log);
    let mut log = open(directory.path()).unwrap().unwrap();
    if forged {
        // Nothing can tell such files from real ones, so all that is asked is that they can be read without a panic.
        look_around(&log);
        return scrub(&mut log);
    }
    assert_eq!((log.start(), log.log_end()), recovered, "a second recovery moves the log's ends");
    assert_eq!(segments(&folder), files, "a second recovery changes the segments");

    look_around(&log);
    let aborted_before_scrub = log.aborted_transactions(log.start()..log.end());
    scrub(&mut log);
    let read = read_all(&log);
    assert!(read.starts_with(&written[..unharmed]), "some of the first {unharmed} batches are lost");
    // No checksum covers the offset and the epoch.
    assert!(read.iter().all(|batch| written.iter().any(|original| original[16..] == batch[16..])));
    if read == written && log.damage().is_none() {
        check_lookups(&log, &written);
        // A scrub replaces the indexes of a segment only once that is sealed and flushed.
        if aborted_before_scrub.is_err() {
            flush(&mut log);
            scrub(&mut log);
        }
        let aborted = check_transactions(&log, &written);
        assert!(aborted_before_scrub.ok().is_none_or(|found| found == aborted), "a harmed index is believed");
    }

    let (end, epoch) = (log.end(), log.log_end().epoch.unwrap_or(LeaderEpoch(0)));
    let last = append(&mut log, &Write { time: 0, size: 1, shape: 0, transaction: None }, epoch, &[]);
    drop(log);
    let log = open(directory.path()).unwrap().unwrap();
    assert_eq!(log.read(end, ALL, 1, true).unwrap().unwrap().read().unwrap(), last, "a later write is lost");
});

fn storage(path: &Path) -> LogManager {
    LogManager::new(highwater_env::os::host(), path, LogManagerOptions { open_files: 64, set_aside_bytes: 1 << 20 })
        .unwrap()
}

fn settings() -> Arc<TopicSettings> {
    Arc::new(TopicSettings { segment_bytes: 1000, index_interval_bytes: 100, ..TopicSettings::default() })
}

/// `None` if nothing says any more which topic the directory belongs to.
fn open(path: &Path) -> Result<Option<Log>, LogError> {
    let storage = storage(path);
    let found = storage.discover()?.remove(0);
    found.topic_id.map(|_| storage.open(&found, settings(), NOW)).transpose()
}

/// The only reasons not to open: files that claim to be from a later release, and no sound copy of the topic's id.
fn assert_refusal(error: &LogError) {
    let message = error.to_string();
    assert!(message.contains("format version") || message.contains("find the topic id"), "{message}");
}

fn write(path: &Path, case: &Case) -> (PathBuf, Vec<Bytes>) {
    let storage = storage(path);
    let id = PartitionId { topic: TopicId("6f1c1c0e-8f0b-4f0e-9a53-0d5f4c3b2a19".parse().unwrap()), index: 0 };
    let mut log = storage.create("topic", id, settings()).unwrap();
    let (mut written, mut epoch) = (Vec::new(), 0);
    for write in case.writes.iter().take(24) {
        epoch += i32::from(write.shape & 0x0c == 0x0c);
        written.push(append(&mut log, write, LeaderEpoch(epoch), &written));
        if write.shape >= 0xe0 {
            flush(&mut log);
        }
    }
    if case.stops_cleanly {
        storage.flush_all(log.begin_checkpoint()).unwrap();
    }
    (log.path().to_owned(), written)
}

fn append(log: &mut Log, write: &Write, epoch: LeaderEpoch, earlier: &[Bytes]) -> Bytes {
    let batch = match write.transaction.map(|(second, step)| (FIRST_TRANSACTIONAL_ID + i64::from(second), step)) {
        None if write.shape & 0x10 == 0 => data(log, write, Producer::NONE),
        None => data(log, write, Producer { id: log.end().0, epoch: 0, base_sequence: 0 }),
        Some((id, Step::Send)) => {
            let batches = earlier.iter().map(|batch| Header::parse(batch).unwrap());
            let own = batches.filter(|batch| batch.producer_id() == id && !batch.is_control());
            data(log, write, Producer { id, epoch: 0, base_sequence: own.map(Header::record_count).sum() })
        }
        Some((id, step)) => {
            log.marker(ProducerId(id), 0, matches!(step, Step::Commit), 0, Timestamp(write.time.into()))
        }
    };
    log.stage_as_leader(batch, epoch, NOW).unwrap();
    let job = log.begin_write().unwrap();
    log.finish_write(job.run()).unwrap().remove(0)
}

fn data(log: &Log, write: &Write, producer: Producer) -> ValidBatch {
    let mut builder = BatchBuilder::new();
    if write.transaction.is_some() {
        builder.set_transactional();
    }
    let key = log.end().0.to_be_bytes();
    for index in 0..=write.shape & 3 {
        builder.append(i64::from(write.time ^ index), Some(&key), Some(&vec![index; write.size.into()]), []);
    }
    batch::validate(builder.finish(Codec::None, producer), &ValidationConfig::default()).unwrap()
}

fn flush(log: &mut Log) {
    if let Some(job) = log.begin_checkpoint() {
        log.finish_flush(job.run().unwrap());
    }
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "log")
}

/// The segments that are not empty, with their contents.
fn segments(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let segments = files(folder).into_iter().filter(|path| is_segment(path));
    segments.map(|path| (path.clone(), fs::read(path).unwrap())).filter(|(_, bytes)| !bytes.is_empty()).collect()
}

/// How many batches lie before the first byte that was changed.
fn unharmed(before: &[(PathBuf, Vec<u8>)], after: &[(PathBuf, Vec<u8>)]) -> usize {
    let mut count = 0;
    for (path, old) in before {
        let new = after.iter().find(|(other, _)| other == path).map_or(&[][..], |(_, new)| new);
        let same = old.iter().zip(new).take_while(|(old, new)| old == new).count();
        count += batch::batches(&old[..same]).count();
        if old != new {
            break;
        }
    }
    count
}

impl Harm {
    /// Returns whether it has forged a checksum.
    fn apply(&self, folder: &Path) -> bool {
        let files = files(folder);
        let Some(path) = files.get(usize::from(self.file) % files.len().max(1)) else { return false };
        let mut bytes = fs::read(path).unwrap();
        let place = |at: u16| usize::from(at) % (bytes.len() + 1);
        let at = place(self.at);
        let (replaced, new) = match self.edit {
            Edit::Flip(bits) => (1, vec![bytes.get(at).unwrap_or(&0) ^ bits]),
            Edit::Put(new, length) => (usize::from(length % 9), new[..usize::from(length % 9)].to_vec()),
            Edit::Fill(byte, length) => (length.into(), vec![byte; length.into()]),
            Edit::Insert(new, length) => (0, new[..usize::from(length % 9)].to_vec()),
            Edit::Copy { from, length } => {
                (length.into(), bytes[place(from)..].iter().take(length.into()).copied().collect())
            }
            Edit::Cut => (bytes.len(), Vec::new()),
            Edit::Remove => {
                fs::remove_file(path).unwrap();
                return false;
            }
        };
        bytes.splice(at..bytes.len().min(at + replaced), new);
        let harmed = bytes.clone();
        match self.resealed {
            true if is_segment(path) => reseal_batches(&mut bytes),
            true => bytes = reseal_json(&bytes).unwrap_or(bytes),
            false => {}
        }
        fs::write(path, &bytes).unwrap();
        bytes != harmed
    }
}

fn reseal_batches(mut bytes: &mut [u8]) {
    while let Ok(size) = Batch::parse(bytes).map(|batch| batch.size()) {
        let (batch, rest) = bytes.split_at_mut(size);
        reseal(batch);
        bytes = rest;
    }
}

/// Puts the inner checksum right, and removes the outer one, which the first format version may lack.
fn reseal_json(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut file: serde_json::Value = serde_json::from_slice(bytes).ok()?;
    file.as_object_mut()?.remove("crc32c");
    if let Some(state) = file["contents"].get("state") {
        file["contents"]["crc32c"] = crc32c::crc32c(state.to_string().as_bytes()).into();
    }
    Some(file.to_string().into_bytes())
}

/// What clients may ask for before a scrub has found the damage.
fn look_around(log: &Log) {
    for step in (0..100).step_by(7) {
        if let Ok(Some(slice)) = log.read(Offset(step), ALL, 300, true) {
            let _ = (slice.read(), slice.check(false));
        }
        let _ = log.read_committed(Offset(step), log.end(), 300, true);
        let _ = log.find_by_time(TimeQuery::Since(Timestamp(step * 2)), ALL);
    }
    let _ = (log.find_by_time(TimeQuery::Newest, log.end()), log.restart_point());
}

fn scrub(log: &mut Log) {
    let mut from = log.start();
    while let Some(job) = log.begin_scrub(from) {
        assert!(job.next_offset() > from);
        from = job.next_offset();
        assert!(log.finish_scrub(job.run(&|_| true).unwrap().unwrap()));
    }
}

/// After a scrub, each offset gives a sound batch or lies in known damage.
fn read_all(log: &Log) -> Vec<Bytes> {
    let (mut batches, mut from) = (Vec::new(), log.start());
    loop {
        let next = match log.read(from, ALL, 1, true) {
            Ok(None) => return batches,
            Ok(Some(slice)) => {
                batches.push(slice.read().unwrap());
                let batch = Batch::parse(&batches[batches.len() - 1]).unwrap();
                batch.verify_crc().unwrap();
                assert!(batch.base_offset() >= from.0, "batches overlap at {from}");
                Offset(batch.next_offset())
            }
            Err(ReadError::Damaged { to, .. }) if log.damage().is_some() => to,
            Err(error) => panic!("reading from {from}: {error}"),
        };
        assert!(next > from, "reading makes no progress at {from}");
        from = next;
    }
}

/// With all its batches, a log gives the right answers whatever its indexes say.
fn check_lookups(log: &Log, written: &[Bytes]) {
    let records = written.iter().flat_map(|batch| batch::records(batch, 0).unwrap());
    let records: Vec<_> =
        records.map(|record| record.map(|record| (record.offset, record.timestamp)).unwrap()).collect();
    for &(offset, time) in records.iter().step_by(3) {
        let bytes = log.read(Offset(offset), ALL, 1, true).unwrap().unwrap().read().unwrap();
        let header = Header::parse(&bytes).unwrap();
        assert!((header.base_offset()..header.next_offset()).contains(&offset));
        let found = log.find_by_time(TimeQuery::Since(Timestamp(time)), ALL).unwrap().map(|found| found.offset.0);
        assert_eq!(found, records.iter().find(|record| record.1 >= time).map(|record| record.0), "time {time}");
    }
}

/// With all its batches, a log knows which transactions are open and which were aborted. Returns the latter.
fn check_transactions(log: &Log, written: &[Bytes]) -> Vec<AbortedTransaction> {
    let mut open = BTreeMap::new();
    let mut aborted = Vec::new();
    for batch in written.iter().map(|batch| Batch::parse(batch).unwrap()).filter(|batch| batch.is_transactional()) {
        let producer_id = ProducerId(batch.producer_id());
        let offset = Offset(batch.base_offset());
        match Marker::parse(batch) {
            None => _ = open.entry(producer_id).or_insert(offset),
            Some(marker) => {
                if let Some(first_offset) = open.remove(&producer_id).filter(|_| !marker.committed) {
                    aborted.push(AbortedTransaction { producer_id, first_offset, marker_offset: offset });
                }
            }
        }
    }
    if log.check_transactions_known().is_ok() {
        let found: BTreeMap<_, _> = log.open_transactions().map(|it| (it.producer_id, it.first_offset)).collect();
        assert_eq!(found, open);
    }
    for start in (0..log.end().0).step_by(5).map(Offset) {
        let end = start + 5;
        let overlapping = aborted.iter().copied().filter(|it| it.first_offset < end && it.marker_offset >= start);
        assert_eq!(log.aborted_transactions(start..end).unwrap(), Vec::from_iter(overlapping), "from {start}");
    }
    aborted
}
