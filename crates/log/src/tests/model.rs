//! Runs random operations on a log and on a simple model, and compares the two after every step.
//!
//! `HIGHWATER_LOG_SEEDS=FROM..TO` runs other seeds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use highwater_metadata::LogEnd;

use super::*;
use crate::warm_checkpoint_file::WARM_CHECKPOINT_FILE;
use crate::{FlushJob, WarmCheckpointJob};

const DELETE_RETENTION_MS: i64 = 300;

/// A batch as it was appended.
#[derive(Clone, Debug)]
struct Stored {
    records: Vec<Record>,
    epoch: i32,
    producer: Producer,
}

/// Each file of a partition's directory.
type Files = BTreeMap<String, Vec<u8>>;

struct World {
    random: Rng,
    replica: Replica,
    stored: Vec<Stored>,
    /// The high watermark. Truncation stays above it, and retention and compaction stay below it.
    committed: i64,
    /// Compaction may have removed superseded records and tombstones below these.
    compacted_below: i64,
    tombstones_below: i64,
    /// The start that is sure to survive a crash.
    flushed_start: Offset,
    epoch: i32,
    now: i64,
    /// A flush that has begun, and runs some steps later.
    flush: Option<FlushJob>,
    /// The same for a warm checkpoint.
    warm_checkpoint: Option<WarmCheckpointJob>,
}

#[test]
fn a_log_agrees_with_a_list_of_its_batches() {
    let seeds = std::env::var("HIGHWATER_LOG_SEEDS").unwrap_or("0..24".into());
    let (from, to) = seeds.split_once("..").unwrap();
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..150 {
            world.step();
            world.check(&world.replica.log, world.end());
        }
        world.converge();
    }
}

impl Stored {
    fn base(&self) -> i64 {
        self.records[0].offset
    }

    fn next(&self) -> i64 {
        self.base() + self.records.len() as i64
    }

    fn batch(&self, codec: Codec) -> ValidBatch {
        let fields =
            self.records.iter().map(|record| (record.timestamp, record.key.as_deref(), record.value.as_deref()));
        batch_of(&fields.collect::<Vec<_>>(), codec, self.producer)
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let settings = TopicSettings {
            compact: !seed.is_multiple_of(3),
            segment_bytes: random.u64(300..4000),
            segment_age: Duration::from_millis(random.u64(200..3000)),
            index_interval_bytes: random.u64(0..400),
            retention: Some(Duration::from_millis(2000)),
            delete_retention: Duration::from_millis(DELETE_RETENTION_MS as u64),
            min_cleanable_dirty_ratio: 0.0,
            ..TopicSettings::default()
        };
        let mut world = Self {
            random,
            replica: Replica::new(settings),
            stored: Vec::new(),
            committed: 0,
            compacted_below: 0,
            tombstones_below: 0,
            flushed_start: Offset(0),
            epoch: 0,
            now: 1000,
            flush: None,
            warm_checkpoint: None,
        };
        if seed % 4 == 1 {
            // With this many producers, a full segment is flushed without a checkpoint.
            (3..110).for_each(|id| world.append_from(id..id + 1, 1));
        }
        world
    }

    fn end(&self) -> i64 {
        self.stored.last().map_or(0, Stored::next)
    }

    fn step(&mut self) {
        self.now += self.random.i64(0..60);
        let end = self.end();
        let choice = self.random.u8(0..125);
        println!("  step {choice} at {:?}", self.replica.log.start().0..end);
        let log = &mut self.replica.log;
        match choice {
            0..45 => self.append(),
            45..50 => self.epoch += 1,
            50..58 => {
                let wanted = self.random.i64(self.committed..=end);
                self.committed = self.stored.iter().map(Stored::next).find(|&next| next >= wanted).unwrap_or(0);
            }
            58..62 => self.flush = log.begin_flush(),
            62..66 => self.flush.take().into_iter().for_each(|job| log.finish_flush(job.run().unwrap())),
            66..70 => self.flush_with_crashes(),
            70..76 => self.truncate(),
            76..78 => log.advance_start(log.retention_start(Timestamp(self.now), Offset(self.committed))),
            78..79 => log.advance_start(Offset(self.random.i64(0..=self.committed))),
            79..88 => self.clean(),
            88..92 => self.retry(),
            92..94 => {
                self.replica.scrub();
                assert!(self.replica.storage.take_scrub_requests().is_empty() && self.replica.log.damage().is_none());
            }
            94..96 => {
                self.replica.stop();
                assert_eq!(problems(self.replica.log.path()), [""; 0]);
                self.restart(&files(&self.replica.log));
                assert_eq!(self.replica.log.flushed().0, end);
            }
            96..100 => self.power_cut(),
            100..116 => {
                self.warm_checkpoint.take().into_iter().for_each(|job| job.run().unwrap());
                self.warm_checkpoint = log.begin_warm_checkpoint();
                self.warm_checkpoint.take_if(|_| choice < 112).into_iter().for_each(|job| job.run().unwrap());
            }
            _ => {
                self.restart(&files(&self.replica.log));
                self.retry();
            }
        }
    }

    fn append(&mut self) {
        let count = self.random.usize(1..4);
        self.append_from(-1..3, count);
    }

    fn append_from(&mut self, producers: Range<i64>, count: usize) {
        let mut batches = Vec::new();
        let first = self.stored.len();
        for _ in 0..count {
            let base = self.end();
            let id = self.random.i64(producers.clone());
            let previous = self.stored.iter().rfind(|stored| stored.producer.id == id);
            let base_sequence = previous.map_or(0, |last| last.producer.base_sequence + last.records.len() as i32);
            let producer = if id < 0 { Producer::NONE } else { Producer { id, epoch: 0, base_sequence } };
            let random = &mut self.random;
            let records = (base..base + random.i64(1..4)).map(|offset| Record {
                offset,
                timestamp: self.now + random.i64(-100..100),
                key: Some(vec![random.u8(0..12)].into()),
                value: (random.u8(0..5) > 0).then(|| vec![random.u8(..); random.usize(0..60)].into()),
                headers: Vec::new(),
            });
            let stored = Stored { records: records.collect(), epoch: self.epoch, producer };
            let codec = if random.u8(0..8) == 0 { Codec::ALL[random.usize(1..5)] } else { Codec::None };
            batches.push(stored.batch(codec));
            self.stored.push(stored);
        }
        let log = &mut self.replica.log;
        let now = Timestamp(self.now);
        if self.random.bool() {
            let mut out = Vec::new();
            log.append_as_leader(batches, LeaderEpoch(self.epoch), now, &mut out).unwrap();
            let bases = out.into_iter().map(|appended| appended.unwrap().base.0);
            assert!(bases.eq(self.stored[first..].iter().map(Stored::base)));
        } else {
            let stamp = |(batch, stored): (ValidBatch, &Stored)| batch.stamp(stored.base(), stored.epoch);
            let chunk: Vec<u8> = batches.into_iter().zip(&self.stored[first..]).flat_map(stamp).collect();
            log.append_as_follower(&[chunk.into()], now).unwrap();
        }
    }

    /// Checks that a retry of a producer's last batch is a duplicate, unless compaction removed the batch and the log
    /// was later truncated back to it.
    fn retry(&mut self) {
        let id = self.random.i64(0..3);
        let last = self.stored.iter().rfind(|stored| stored.producer.id == id);
        if let Some(last) = last.filter(|last| last.base() >= self.replica.log.start().0.max(self.compacted_below)) {
            let again = self.replica.append(last.batch(Codec::None), self.epoch).unwrap();
            assert_eq!((again.base.0, again.end.0, again.is_duplicate), (last.base(), last.next(), true));
        }
    }

    fn truncate(&mut self) {
        let end = self.end();
        let to = self.random.i64(self.committed..=self.end());
        let log = &mut self.replica.log;
        let slice = log.read(Offset(self.committed), ALL, 2000, true).unwrap().filter(|_| self.random.bool());
        let before = slice.as_ref().map(|slice| slice.read().unwrap());
        let cut = log.truncate(Offset(to), Offset(self.committed), LeaderEpoch(self.epoch), NotInLeader).unwrap();
        let kept = self.stored.partition_point(|stored| stored.next() <= to);
        let lost: Vec<_> = self.stored.drain(kept..).flat_map(|stored| stored.records).collect();
        assert_eq!(cut.is_some(), !lost.is_empty());
        if let Some(cut) = cut {
            assert_eq!((cut.truncation.from.0, cut.truncation.to.0), (self.end(), end));
            assert_eq!(set_aside_records(&cut), lost);
            self.replica.storage.mark_reported(&[cut]);
            self.epoch += 1;
            self.append();
        }
        assert_eq!(slice.map(|slice| slice.read().unwrap()), before, "a slice keeps its bytes");
    }

    /// Crashes before and after each replacement, and does other things in the middle of the pass.
    fn clean(&mut self) {
        let flushed_by_all = self.random.i64(0..=self.committed);
        let job = self.replica.log.begin_clean(Timestamp(self.now), Offset(self.committed), Offset(flushed_by_all));
        let Some(job) = job else { return };
        self.compacted_below = self.committed;
        self.tombstones_below = self.tombstones_below.max(flushed_by_all);
        let memory = [150, 200, 1 << 20][self.random.usize(0..3)];
        let compacted = job.run(memory, &|_| true, &mut |rewrite| {
            self.check_after_crash(&files(&self.replica.log));
            match self.random.u8(0..20) {
                0 => self.truncate(),
                1 => self.replica.log.advance_start(Offset(self.random.i64(0..=self.committed))),
                2..6 => self.append(),
                _ => {}
            }
            let installed = self.replica.log.install(&mut { rewrite });
            self.check(&self.replica.log, self.end());
            if self.random.bool() {
                self.flush_with_crashes();
            }
            installed
        });
        if let Some(compacted) = compacted.unwrap() {
            self.replica.log.finish_clean(compacted, Timestamp(self.now));
        }
    }

    /// Flushes, and checks what a crash would have left once the checkpoint was in place and any of the removals and
    /// renames had followed.
    fn flush_with_crashes(&mut self) {
        let before = files(&self.replica.log);
        self.replica.flush();
        let after = files(&self.replica.log);
        let mut between = after.clone();
        for (name, bytes) in &before {
            let final_name = name.splitn(3, '.').take(2).collect::<Vec<_>>().join(".");
            if !after.contains_key(name) && self.random.bool() {
                between.insert(name.clone(), bytes.clone());
                if name.ends_with(".staged") && after.get(&final_name) == Some(bytes) {
                    between.remove(&final_name);
                    between.extend(before.get(&final_name).map(|old| (final_name, old.clone())));
                }
            }
        }
        self.flushed_start = self.replica.log.start();
        self.check_after_crash(&between);
    }

    /// Simulates a power loss, in which each file loses or zeroes some of its unflushed bytes.
    fn power_cut(&mut self) {
        let flushed = self.replica.log.flushed();
        let mut files = files(&self.replica.log);
        files.remove(WARM_CHECKPOINT_FILE);
        files.retain(|name, bytes| {
            let Some(base) = name.strip_suffix(".log").map(|base| base.parse::<i64>().unwrap()) else { return true };
            let batches = batch::batches(bytes).map(Result::unwrap);
            let safe: usize = batches.filter(|batch| batch.next_offset() <= flushed.0).map(|batch| batch.size()).sum();
            let at = self.random.usize(safe..=bytes.len());
            match self.random.u8(0..4) {
                0 => bytes.truncate(at),
                1 => bytes.iter_mut().skip(at).take(40).for_each(|byte| *byte = 0),
                2 => return base <= flushed.0,
                _ => {}
            }
            true
        });
        self.restart(&files);
        let end = self.replica.log.end();
        assert!(end >= flushed, "{end} is below {flushed}");
        self.stored.retain(|stored| stored.next() <= end.0);
        self.committed = self.committed.min(end.0);
        self.epoch += 1;
    }

    fn restart(&mut self, files: &Files) {
        self.flush = None;
        self.warm_checkpoint = None;
        self.replica = self.recover(files);
    }

    fn recover(&self, files: &Files) -> Replica {
        let directory = scratch();
        let path = directory.path().join("topic-0");
        fs::create_dir(&path).unwrap();
        files.iter().for_each(|(name, bytes)| fs::write(path.join(name), bytes).unwrap());
        let replica = Replica::open(directory, self.replica.log.settings().clone());
        assert!(replica.log.start() >= self.flushed_start);
        assert!(!names(&path).iter().any(|name| name.ends_with(".staged")));
        replica
    }

    fn check_after_crash(&self, files: &Files) {
        self.check(&self.recover(files).log, self.end());
    }

    fn check(&self, log: &Log, end: i64) {
        let epoch = self.stored.last().map(|stored| LeaderEpoch(stored.epoch));
        assert_eq!(log.log_end(), LogEnd { epoch, offset: Offset(end) });
        assert_eq!(log.damage(), None);
        let found = records(log);
        let written: Vec<_> = self.stored.iter().flat_map(|stored| &stored.records).collect();
        let mut rest = found.iter().peekable();
        let mut surviving = BTreeMap::new();
        for (index, &record) in written.iter().enumerate().skip(log.start().0 as usize) {
            if rest.next_if(|&next| next == record).is_some() {
                surviving.insert(&record.key, record.offset);
                continue;
            }
            let superseded = written[index + 1..self.compacted_below.min(end).max(index as i64 + 1) as usize]
                .iter()
                .any(|later| later.key == record.key);
            let expired = record.value.is_none() && record.offset < self.tombstones_below;
            assert!(superseded || expired, "{record:?} is gone");
            assert!(superseded || !surviving.contains_key(&record.key), "the key that {record:?} deleted is back");
        }
        assert_eq!(rest.next(), None, "a record that was never written");
        self.check_lookups(log, &found);
    }

    fn check_lookups(&self, log: &Log, found: &[Record]) {
        let mut random = self.random.clone();
        let visible: Vec<_> = self.stored.iter().filter(|stored| stored.next() > log.start().0).collect();
        let Some(sample) = random.choice(&visible) else { return };
        let epoch = LeaderEpoch(sample.epoch);
        let epoch_end = self.stored.iter().find(|later| later.epoch > sample.epoch).map_or(self.end(), Stored::base);
        assert_eq!(log.epoch_at(Offset(sample.base())), Some(epoch));
        assert_eq!(log.epoch_end(epoch), LogEnd { epoch: Some(epoch), offset: Offset(epoch_end) });

        let below = sample.next();
        let committed = || found.iter().filter(|record| record.offset < below);
        let time = random.i64(900..self.now + 100);
        let by_time =
            log.find_by_time(TimeQuery::Since(Timestamp(time)), Offset(below)).unwrap().map(|found| found.offset.0);
        assert_eq!(by_time, committed().find(|record| record.timestamp >= time).map(|record| record.offset));
        let newest = log.find_by_time(TimeQuery::Newest, Offset(below)).unwrap().map(|found| found.offset.0);
        assert_eq!(newest, committed().rev().max_by_key(|record| record.timestamp).map(|record| record.offset));

        let from = random.i64(log.start().0..below);
        let max_bytes = random.usize(0..1500);
        let slice = log.read(Offset(from), Offset(below), max_bytes, true).unwrap();
        let (bytes, next) = slice.map_or((Bytes::new(), below), |slice| (slice.read().unwrap(), slice.next_offset().0));
        assert!(next > from && next <= below && (bytes.len() <= max_bytes || batch::batches(&bytes).count() == 1));
        let read = records_in(bytes).into_iter().filter(|record| record.offset >= from);
        assert!(read.eq(found.iter().filter(|record| (from..next).contains(&record.offset)).cloned()));
    }

    /// Checks that exactly the latest values remain, once everything is committed and enough time has passed.
    fn converge(mut self) {
        let settings = self.replica.log.settings().as_ref().clone();
        if !settings.compact {
            return;
        }
        let lag = Some(Duration::from_millis(1));
        self.replica.log.set_settings(Arc::new(TopicSettings { max_compaction_lag: lag, ..settings }));
        self.replica.clean(self.now + 1000, ALL);
        self.replica.clean(self.now + 1000 + DELETE_RETENTION_MS, ALL);
        let written = self.stored.iter().flat_map(|stored| &stored.records);
        let latest: BTreeMap<_, _> = written.map(|record| (&record.key, record)).collect();
        let visible = |record: &&Record| record.value.is_some() && record.offset >= self.replica.log.start().0;
        let mut expected: Vec<_> = latest.into_values().filter(visible).cloned().collect();
        expected.sort_by_key(|record| record.offset);
        assert_eq!(records(&self.replica.log), expected);
    }
}

fn files(log: &Log) -> Files {
    names(log.path()).into_iter().map(|name| (name.clone(), fs::read(log.path().join(name)).unwrap())).collect()
}
