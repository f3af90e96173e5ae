//! Open and aborted transactions, through crashes, truncation, damage and compaction.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use highwater_metadata::ProducerId;
use highwater_wire::batch::Marker;

use super::damage::run_repair;
use super::*;
use crate::ReadError;

const COMMIT: bool = true;
const ABORT: bool = false;

impl Replica {
    /// Appends a transactional record, and returns its offset.
    fn write(&mut self, producer: i64, key: &str) -> i64 {
        let known = self.log.producer(ProducerId(producer));
        let (epoch, base_sequence) = known.map_or((0, 0), |known| (known.epoch, known.last_sequence + 1));
        let mut builder = BatchBuilder::new();
        builder.set_transactional();
        builder.append(NOW.0, Some(key.as_bytes()), Some(b"value"), []);
        self.append(builder.finish_valid(Producer { id: producer, epoch, base_sequence }), 0).unwrap().base.0
    }

    fn end_with_epoch(&mut self, producer: i64, epoch: i16, committed: bool) {
        self.append(self.log.marker(ProducerId(producer), epoch, committed, 0, NOW), 0).unwrap();
    }

    fn end(&mut self, producer: i64, committed: bool) {
        let epoch = self.log.producer(ProducerId(producer)).map_or(0, |known| known.epoch);
        self.end_with_epoch(producer, epoch, committed);
    }

    fn commit_all(&mut self) {
        self.log.on_high_watermark(self.log.end());
    }

    fn visible(&self) -> Result<Vec<i64>, ReadError> {
        visible(&self.log, self.log.start(), self.log.end(), 1 << 20)
    }

    fn lose_checkpoints(&self) {
        for name in ["checkpoint.json", "checkpoint.copy.json"] {
            fs::write(self.log.path().join(name), "").unwrap();
        }
    }

    fn abort_indexes(&self) -> Vec<PathBuf> {
        let names = names(self.log.path()).into_iter().filter(|name| name.ends_with(".abortindex"));
        names.map(|name| self.log.path().join(name)).collect()
    }

    /// Returns a new replica that has copied this one.
    fn copy(&self) -> Self {
        let mut copy = Self::new((**self.log.settings()).clone());
        let start = self.log.restart_point().unwrap();
        copy.log.restart_at(start, Offset(0), LeaderEpoch(0), TruncationCause::FullCopy).unwrap();
        copy.log.append_as_follower(&chunks(&self.log, start.offset, 1000), NOW).unwrap();
        copy
    }
}

/// Returns the offsets that a `read_committed` consumer gets. Like Kafka's, it keeps nothing between two fetches.
fn visible(log: &Log, mut from: Offset, high_watermark: Offset, max_bytes: usize) -> Result<Vec<i64>, ReadError> {
    let mut offsets = Vec::new();
    while let Some(read) = log.read_committed(from, high_watermark, max_bytes, true)? {
        let mut listed = read.aborted;
        let mut skipped = BTreeSet::new();
        let checked = read.records.check(false)?;
        let mut bytes = vec![0; checked.len()];
        checked.file().unwrap().read_exact_at(&mut bytes, checked.position()).unwrap();
        for batch in batch::batches(&bytes).map(Result::unwrap) {
            let begun = listed.extract_if(.., |aborted| aborted.first_offset.0 <= batch.last_offset());
            skipped.extend(begun.map(|aborted| aborted.producer_id.0));
            if Marker::parse(batch).is_some_and(|marker| !marker.committed) {
                skipped.remove(&batch.producer_id());
            }
            let is_aborted = batch.is_transactional() && skipped.contains(&batch.producer_id());
            if !batch.is_control() && !is_aborted && batch.record_count() > 0 {
                offsets.push(batch.base_offset());
            }
            from = Offset(batch.next_offset());
        }
    }
    Ok(offsets)
}

fn compacted(segment_bytes: u64) -> TopicSettings {
    let delete_retention = Duration::from_secs(1);
    TopicSettings {
        compact: true,
        delete: false,
        segment_bytes,
        min_cleanable_dirty_ratio: 0.0,
        delete_retention,
        ..small_segments()
    }
}

/// What was appended at one offset.
#[derive(Clone, Copy, Debug)]
enum Appended {
    Record { producer: Option<i64>, key: u8 },
    Marker { producer: i64, committed: bool },
}

/// Returns the stable offset, and the offsets and keys of the committed records below it.
fn expected(model: &[Appended], start: i64, high_watermark: i64) -> (i64, Vec<(i64, u8)>) {
    let mut open = BTreeMap::<i64, Vec<(i64, u8)>>::new();
    let mut committed = Vec::new();
    for (offset, appended) in (0..high_watermark).zip(model) {
        match *appended {
            Appended::Record { producer: None, key } => committed.push((offset, key)),
            Appended::Record { producer: Some(producer), key } => open.entry(producer).or_default().push((offset, key)),
            Appended::Marker { producer, committed: outcome } => {
                committed.extend(open.remove(&producer).filter(|_| outcome).into_iter().flatten());
            }
        }
    }
    let stable = open.values().map(|records| records[0].0).fold(high_watermark, i64::min).max(start);
    committed.retain(|(offset, _)| (start..stable).contains(offset));
    committed.sort_unstable();
    (stable, committed)
}

fn append_at_random(replica: &mut Replica, model: &mut Vec<Appended>, rng: &mut fastrand::Rng) {
    let producer = rng.i64(1..=4);
    let key = rng.u8(0..6);
    model.push(match rng.u8(0..10) {
        0 => {
            let batch =
                batch_of(&[(NOW.0, Some(key.to_string().as_bytes()), Some(b"value"))], Codec::None, Producer::NONE);
            replica.append(batch, 0).unwrap();
            Appended::Record { producer: None, key }
        }
        1..=5 => {
            replica.write(producer, &key.to_string());
            Appended::Record { producer: Some(producer), key }
        }
        _ => {
            let epoch = replica.log.producer(ProducerId(producer)).map_or(0, |known| known.epoch) + rng.i16(0..=1);
            let committed = rng.bool();
            replica.end_with_epoch(producer, epoch, committed);
            Appended::Marker { producer, committed }
        }
    });
}

#[test]
fn a_consumer_gets_exactly_the_committed_records_through_crashes_truncations_and_lost_files() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut replica = Replica::new(TopicSettings { segment_bytes: rng.u64(300..6000), ..small_segments() });
        let mut model = Vec::new();
        let mut high_watermark = 0;
        for step in 0..120 {
            let end = replica.log.end().0;
            match rng.u8(0..24) {
                0 => replica.flush(),
                1 => replica = replica.reopen(),
                2 => {
                    replica.stop();
                    replica.lose_checkpoints();
                    replica = replica.reopen();
                }
                3 => {
                    replica.stop();
                    replica.abort_indexes().iter().for_each(|path| fs::remove_file(path).unwrap());
                    replica = replica.reopen();
                }
                4 => {
                    let lowest = if rng.bool() { high_watermark } else { 0 };
                    let to = rng.i64(lowest..=end);
                    replica.log.truncate(Offset(to), Offset(high_watermark), LeaderEpoch(0), NotInLeader).unwrap();
                    assert_eq!(problems(replica.log.path()), [""; 0], "seed {seed}, step {step}");
                    model.truncate(to as usize);
                    high_watermark = high_watermark.min(to);
                }
                5..=8 => high_watermark = rng.i64(high_watermark..=end),
                9 => replica.scrub(),
                _ => append_at_random(&mut replica, &mut model, &mut rng),
            }
            replica.log.on_high_watermark(Offset(high_watermark));
            let from = rng.i64(0..=high_watermark);
            let (stable, mut records) = expected(&model, 0, high_watermark);
            records.retain(|(offset, _)| *offset >= from);
            assert_eq!(replica.log.stable_offset(Offset(high_watermark)).0, stable, "seed {seed}, step {step}");
            let read = visible(&replica.log, Offset(from), Offset(high_watermark), rng.usize(1..2000)).unwrap();
            assert_eq!(read, Vec::from_iter(records.iter().map(|(offset, _)| *offset)), "seed {seed}, step {step}");
        }
        let open = |replica: &Replica| {
            Vec::from_iter(replica.log.open_transactions().map(|it| (it.producer_id, it.first_offset)))
        };
        assert_eq!(open(&replica.copy()), open(&replica), "seed {seed}");
    }
}

#[test]
fn compaction_keeps_the_latest_committed_value_of_each_key_on_the_log_and_on_its_copies() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut replica = Replica::new(compacted(rng.u64(1..1000)));
        let mut model = Vec::new();
        for round in 0..8 {
            (0..rng.u8(1..20)).for_each(|_| append_at_random(&mut replica, &mut model, &mut rng));
            replica.commit_all();
            if rng.u8(0..3) == 0 {
                replica.log.expire_producers(NOW, Duration::ZERO);
            }
            replica.clean(NOW.0 + round * 700, ALL);
            if rng.bool() {
                replica.flush();
                replica = replica.reopen();
                replica.commit_all();
            }
            let (stable, committed) = expected(&model, 0, model.len() as i64);
            let latest: BTreeMap<u8, i64> = committed.iter().map(|&(offset, key)| (key, offset)).collect();
            let mut copy = replica.copy();
            copy.commit_all();
            for log in [&replica, &copy] {
                assert_eq!(log.log.stable_offset(log.log.end()).0, stable, "seed {seed}, round {round}");
                let bytes = chunks(&log.log, log.log.start(), usize::MAX).concat();
                let mut markers = batch::batches(&bytes).map(Result::unwrap).filter(|batch| batch.is_control());
                assert!(markers.all(|marker| marker.record_count() == 1), "seed {seed}, round {round}");
                let visible = log.visible().unwrap();
                let is_committed = |offset: &i64| committed.iter().any(|(committed, _)| committed == offset);
                assert!(visible.iter().all(is_committed), "seed {seed}, round {round}: an aborted record is read");
                assert!(
                    latest.values().all(|offset| visible.contains(offset)),
                    "seed {seed}, round {round}: one is lost"
                );
            }
        }
    }
}

#[test]
fn a_marker_goes_only_after_its_batches_its_producer_its_time_and_every_replicas_flush() {
    let mut replica = Replica::new(compacted(1000));
    let filler = |replica: &mut Replica| {
        replica.append(batch_of(&[(NOW.0, Some(b"filler"), Some(&[0; 300]))], Codec::None, Producer::NONE), 0).unwrap();
        replica.commit_all();
    };
    let markers = |replica: &Replica| replica.log.aborted_transactions(Offset(0)..ALL).unwrap().len();
    filler(&mut replica);
    replica.write(1, "key");
    replica.end(1, ABORT);
    for now in [0, 5000] {
        (0..4).for_each(|_| filler(&mut replica));
        replica.clean(NOW.0 + now, ALL);
    }
    assert!(records(&replica.log).iter().all(|record| record.key.as_deref() != Some(b"key")));
    assert_eq!(markers(&replica), 1, "the producer is live");

    replica.log.expire_producers(NOW, Duration::ZERO);
    (0..4).for_each(|_| filler(&mut replica));
    replica.clean(NOW.0 + 10_000, ALL);
    replica.clean(NOW.0 + 10_999, ALL);
    assert_eq!(markers(&replica), 1, "delete.retention.ms has not passed");
    (0..4).for_each(|_| filler(&mut replica));
    replica.clean(NOW.0 + 20_000, Offset(2));
    assert_eq!(markers(&replica), 1, "a replica may lack it");
    replica.clean(NOW.0 + 30_000, ALL);
    assert_eq!((markers(&replica), replica.log.purged_below()), (0, Offset(3)));
    replica.flush();
    assert_eq!(replica.abort_indexes(), [] as [PathBuf; 0]);
}

#[test]
fn the_rest_of_a_transaction_keeps_its_outcome_after_retention_has_cut_into_it() {
    let mut replica = Replica::new(TopicSettings { segment_bytes: 1, ..TopicSettings::default() });
    for producer in [1, 2, 1, 2] {
        replica.write(producer, "key");
    }
    replica.log.advance_start(Offset(2));
    assert_eq!(replica.log.stable_offset(Offset(4)), Offset(2));
    assert_eq!(replica.log.expire_producers(NOW, Duration::ZERO), 0);
    replica.end(1, ABORT);
    replica.end(2, COMMIT);
    replica.flush();
    for mut replica in [replica.copy(), replica.reopen()] {
        replica.commit_all();
        assert_eq!(replica.visible().unwrap(), [3]);
    }
}

#[test]
fn a_marker_fences_older_epochs_and_a_cut_marker_gives_the_producer_its_sequence_back() {
    let mut replica = Replica::new(TopicSettings::default());
    let plain =
        |epoch, base_sequence| batch_of(&[(0, None, None)], Codec::None, Producer { id: 1, epoch, base_sequence });
    replica.write(1, "first");
    replica.write(1, "second");
    assert_eq!(replica.append(plain(0, 2), 0), Err(SequenceError::OutsideTransaction { producer: ProducerId(1) }));
    replica.end_with_epoch(1, 1, COMMIT);
    assert!(matches!(replica.append(plain(0, 2), 0), Err(SequenceError::OldEpoch { current: 1, .. })));
    assert!(matches!(replica.append(plain(1, 2), 0), Err(SequenceError::OutOfOrder { expected: 0, .. })));
    replica.log.truncate(Offset(2), Offset(0), LeaderEpoch(0), NotInLeader).unwrap();
    let known = replica.log.producer(ProducerId(1)).unwrap();
    assert_eq!((known.epoch, known.last_sequence, known.last_marker), (0, 1, None));
    assert_eq!(known.transaction.unwrap().first_offset, Offset(0));
}

/// Returns a log with a plain record, an aborted one, its marker, and a committed one, each in its own segment.
fn with_an_abort() -> Replica {
    let mut replica = Replica::new(TopicSettings { segment_bytes: 1, ..TopicSettings::default() });
    replica.fill(1, 0);
    replica.write(1, "aborted");
    replica.end(1, ABORT);
    replica.write(1, "committed");
    replica.end(1, COMMIT);
    replica.fill(1, 0);
    replica.commit_all();
    replica.stop();
    replica
}

#[test]
fn a_flipped_bit_in_the_abort_index_fails_the_read_until_a_scrub_has_rebuilt_it() {
    for byte in 0..30 {
        let replica = with_an_abort();
        edit(&replica.file(2, "abortindex"), |bytes| bytes[byte] ^= 1);
        let mut replica = replica.reopen();
        assert!(replica.visible().is_err());
        replica.scrub();
        assert_eq!(replica.visible().unwrap(), [0, 3, 5]);
        replica.flush();
        assert_eq!(replica.reopen().visible().unwrap(), [0, 3, 5]);
    }
}

#[test]
fn damage_that_may_hide_a_marker_fails_the_reads_that_depend_on_it_until_it_is_repaired() {
    let peer = with_an_abort();
    for (loses_index, loses_checkpoints) in [(false, false), (true, false), (true, true)] {
        let replica = with_an_abort();
        edit(&replica.file(2, "log"), |bytes| *bytes.last_mut().unwrap() ^= 0xff);
        if loses_index {
            fs::remove_file(replica.file(2, "abortindex")).unwrap();
        }
        if loses_checkpoints {
            replica.lose_checkpoints();
        }
        let mut replica = replica.reopen();
        replica.scrub();
        replica.commit_all();
        let read_at = |replica: &Replica, offset| {
            let read = replica.log.read_committed(Offset(offset), Offset(6), 1, true)?.unwrap();
            read.records.check(false).map(|_| read.aborted.len())
        };
        assert_eq!(read_at(&replica, 0).unwrap(), 0, "a plain record depends on no marker");
        assert_eq!(read_at(&replica, 1).ok(), (!loses_index).then_some(1));
        assert_eq!(replica.log.check_transactions_known().is_err(), loses_checkpoints);

        let job = replica.log.begin_repair().unwrap();
        run_repair(&job, &mut replica, &peer).unwrap();
        if let Some(scan) = replica.log.begin_transaction_scan() {
            assert!(read_at(&replica, 3).is_err(), "the repair may have brought back an open transaction");
            let scan = scan.run(NOW).unwrap();
            replica.fill(1, 0);
            assert!(replica.log.finish_transaction_scan(scan).is_none());
        }
        replica.commit_all();
        replica.log.check_transactions_known().unwrap();
        assert_eq!(replica.visible().unwrap()[..3], [0, 3, 5]);
    }
}

#[test]
fn the_latest_offsets_show_each_record_with_its_own_transactions_outcome() {
    use highwater_metadata::query::SpanKind::{AbortMarker, Aborted, CommitMarker, Committed, Open};
    let spans = |replica: &Replica, offsets| {
        let spans = replica.log.begin_span_scan(offsets)?.run()?;
        Some(spans.iter().map(|span| (span.from.0, span.to.0, span.producer_id.0, span.kind)).collect::<Vec<_>>())
    };
    let mut replica = Replica::new(small_segments());
    replica.fill(30, 0);
    assert!(replica.log.begin_span_scan(100).is_none());
    let at = replica.write(1, "aborted");
    replica.write(1, "aborted");
    replica.write(2, "committed");
    replica.end(1, ABORT);
    replica.write(1, "open");
    replica.end(2, COMMIT);
    let mut expected = vec![
        (at, at + 2, 1, Aborted),
        (at + 2, at + 3, 2, Committed),
        (at + 3, at + 4, 1, AbortMarker),
        (at + 4, at + 5, 1, Open),
        (at + 5, at + 6, 2, CommitMarker),
    ];
    assert_eq!(spans(&replica, 1000).as_ref(), Some(&expected));
    expected[0].0 += 1;
    assert_eq!(spans(&replica, 5), Some(expected));

    let last = names(replica.log.path()).into_iter().filter(|name| name.ends_with(".log")).max().unwrap();
    edit(&replica.log.path().join(last), |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_eq!(spans(&replica, 5), None);
}
