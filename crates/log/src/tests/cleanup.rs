//! Retention and compaction.

use std::time::Duration;

use highwater_metadata::query::{LogQuery, LogReport};

use super::damage::run_repair;
use super::*;
use crate::SearchStep;

/// Returns settings under which each batch gets its own segment, and tombstones stay for a second.
fn compacted() -> TopicSettings {
    TopicSettings {
        compact: true,
        delete: false,
        segment_bytes: 1,
        min_cleanable_dirty_ratio: 0.0,
        delete_retention: Duration::from_secs(1),
        ..TopicSettings::default()
    }
}

/// Writes `a=1` as a value and `a` as a tombstone, a batch for each.
fn put(replica: &mut Replica, pairs: &str, epoch: i32, producer: Producer) {
    for pair in pairs.split(' ') {
        let (key, value) = pair.split_once('=').map_or((pair, None), |(key, value)| (key, Some(value.as_bytes())));
        replica.append(batch_of(&[(100, Some(key.as_bytes()), value)], Codec::None, producer), epoch).unwrap();
    }
}

fn with(settings: TopicSettings, pairs: &str) -> Replica {
    let mut replica = Replica::new(settings);
    put(&mut replica, pairs, 0, Producer::NONE);
    replica
}

fn offsets(replica: &Replica) -> Vec<i64> {
    records(&replica.log).iter().map(|record| record.offset).collect()
}

#[test]
fn retention_takes_whole_segments_below_the_high_watermark() {
    let by_size = TopicSettings { retention: None, retention_bytes: Some(2000), ..small_segments() };
    let by_time = TopicSettings { retention: Some(Duration::from_millis(100)), ..small_segments() };
    let mut replica = Replica::new(by_size);
    replica.fill(35, 0);
    assert_eq!(replica.log.retention_start(NOW, ALL), Offset(20));
    assert_eq!(replica.log.retention_start(NOW, Offset(19)), Offset(10));
    replica.log.set_settings(Arc::new(by_time.clone()));
    assert_eq!(replica.log.retention_start(Timestamp(119), ALL), Offset(10));
    assert_eq!(replica.log.retention_start(NOW, ALL), Offset(35));
    replica.log.set_settings(Arc::new(TopicSettings { delete: false, ..by_time }));
    assert_eq!(replica.log.retention_start(NOW, ALL), Offset(0));
    replica.log.advance_start(Offset(35));
    replica.flush();
    assert!(replica.file(35, "log").exists() && !replica.file(30, "log").exists());
}

#[test]
fn a_tombstone_needs_both_its_time_and_every_replicas_flush() {
    let mut replica = with(compacted(), "a=1 b=1 a c=1");
    replica.clean(5000, ALL);
    replica.flush();
    let mut replica = replica.reopen();
    replica.clean(5999, ALL);
    assert_eq!(offsets(&replica), [1, 2, 3]);
    replica.clean(9000, Offset(2));
    assert_eq!(offsets(&replica), [1, 2, 3]);
    replica.clean(9000, Offset(3));
    replica.flush();
    let replica = replica.reopen();
    assert_eq!((offsets(&replica), replica.log.purged_below()), (vec![1, 3], Offset(3)));
}

#[test]
fn a_copy_of_a_compacted_log_knows_its_epochs_and_producers() {
    let producer = Producer { id: 8, epoch: 0, base_sequence: 0 };
    let mut leader = with(compacted(), "a=1 a=2");
    put(&mut leader, "a=3 a=4", 1, Producer::NONE);
    put(&mut leader, "a=5", 1, producer);
    put(&mut leader, "a=6 a=7 b=1", 1, Producer::NONE);
    leader.log.set_settings(Arc::new(TopicSettings { segment_bytes: 1 << 20, ..compacted() }));
    leader.clean(0, ALL);
    let copied = chunks(&leader.log, Offset(0), 1000);
    let bases: Vec<_> = batch::batches(&copied.concat()).map(|batch| batch.unwrap().base_offset()).collect();
    assert_eq!((bases, offsets(&leader)), (vec![0, 2, 4, 6, 7], vec![6, 7]));

    let mut follower = Replica::new(compacted());
    follower.log.append_as_follower(&copied, NOW).unwrap();
    let mut follower = follower.reopen();
    assert_eq!(follower.log.epoch_end(LeaderEpoch(0)).offset, Offset(2));
    assert!(follower.log.purged_below() >= Offset(6), "the gaps may have held tombstones");
    put(&mut follower, "a=5", 2, producer);
    assert_eq!(follower.log.end(), Offset(8), "the retry is recognised");
}

#[test]
fn a_consumer_is_not_sent_emptied_batches_while_records_follow() {
    let mut replica = with(compacted(), "a=1 a=2 a=3 b c=1");
    replica.clean(0, ALL);
    replica.clean(1000, ALL);
    let next =
        |from, below| replica.log.read_records(Offset(from), below, 1000, true).unwrap().unwrap().next_offset().0;
    assert_eq!((next(0, ALL), next(3, ALL)), (3, 5));
    assert_eq!(next(3, Offset(4)), 4, "an emptied batch takes it to the high watermark");
}

#[test]
fn the_dirty_ratio_and_the_lags_decide_when_a_pass_is_due() {
    let due = |replica: &mut Replica, settings, now| {
        replica.log.set_settings(Arc::new(settings));
        replica.log.begin_clean(Timestamp(now), ALL, ALL).is_some()
    };
    let mut replica = with(compacted(), "a=1 b=1 c=1 d=1");
    replica.clean(0, ALL);
    put(&mut replica, "a=2", 0, Producer::NONE);
    let ratio = |ratio| TopicSettings { min_cleanable_dirty_ratio: ratio, ..compacted() };
    let second = Duration::from_secs(1);
    assert!(due(&mut replica, ratio(0.25), 0) && !due(&mut replica, ratio(0.3), 0));
    let patient = || TopicSettings { min_compaction_lag: second, ..compacted() };
    assert!(!due(&mut replica, patient(), 1099) && due(&mut replica, patient(), 1100));
    let impatient = || TopicSettings { max_compaction_lag: Some(second), ..ratio(1.0) };
    assert!(!due(&mut replica, impatient(), 1100) && due(&mut replica, impatient(), 1101));
    replica.clean(1101, ALL);
    assert_eq!(offsets(&replica), [1, 2, 3, 4], "the active segment was rolled");
}

#[test]
fn repair_never_brings_a_deleted_key_back() {
    // Either the replica has removed the tombstone and its peer still has the value, or the other way round.
    for (replica_compacts, damaged) in [(true, 0), (false, 2)] {
        let [mut replica, mut peer] = [(); 2].map(|()| with(compacted(), "a=1 b=1 a c=1"));
        let compacting = if replica_compacts { &mut replica } else { &mut peer };
        compacting.clean(0, ALL);
        compacting.clean(1000, ALL);
        replica.flush();
        edit(&replica.file(damaged, "log"), |bytes| bytes[30] ^= 1);
        replica.scrub();
        assert!(replica.log.begin_clean(NOW, ALL, ALL).is_none());
        assert!(replica.log.begin_repair().is_none_or(|job| run_repair(&job, &mut replica, &peer).is_err()));
        run_repair(&replica.log.begin_full_copy().unwrap(), &mut replica, &peer).unwrap();
        replica.clean(2000, ALL);
        replica.clean(3000, ALL);
        assert_eq!(offsets(&replica), [1, 3]);
    }
}

#[test]
fn a_follower_does_not_restart_inside_a_batch_that_only_its_leader_has_removed() {
    let mut leader = with(TopicSettings { segment_bytes: 1 << 20, ..compacted() }, "b=1");
    leader.append(batch_of(&[(100, Some(&b"a"[..]), Some(&b"1"[..])); 3], Codec::None, Producer::NONE), 0).unwrap();
    put(&mut leader, "a=2", 0, Producer::NONE);
    leader.log.set_settings(Arc::new(compacted()));
    put(&mut leader, "c=1", 0, Producer::NONE);
    leader.clean(0, ALL);
    assert_eq!(offsets(&leader), [0, 4, 5]);
    leader.log.advance_start(Offset(2));
    assert_eq!(leader.log.restart_point().unwrap().offset, Offset(1));
}

#[test]
fn a_batch_that_inflates_beyond_a_lowered_limit_is_still_searched_and_compacted() {
    let mut replica = Replica::new(compacted());
    let large = vec![0; 65 << 20];
    let fields =
        [(100, Some(&b"a"[..]), Some(&large[..])), (200, Some(b"a"), Some(b"1")), (300, Some(b"b"), Some(b"2"))];
    replica.append(batch_of(&fields, Codec::Zstd, Producer::NONE), 0).unwrap();
    put(&mut replica, "c=3", 0, Producer::NONE);
    let mut replica = replica.reopen();

    let query = TimeQuery::Since(Timestamp(150));
    let Ok(SearchStep::Needs(job)) = replica.log.search(query, ALL, &[]) else { panic!("no scan was asked for") };
    assert!(job.run_within(64 << 20, &mut Vec::new()).is_none());
    let Ok(SearchStep::Done(Some(found))) = replica.log.search(query, ALL, &[job.run()]) else { panic!("not found") };
    assert_eq!((found.offset, found.timestamp), (Offset(1), Timestamp(200)));

    replica.clean(NOW.0, ALL);
    assert_eq!(offsets(&replica), [1, 2, 3]);
}

#[test]
fn a_log_that_loses_the_records_for_which_it_removed_others_starts_again() {
    let mut replica = with(compacted(), "a=1 b=1 a=2 c=1");
    replica.clean(0, ALL);
    replica.log.truncate(Offset(2), Offset(4), LeaderEpoch(1), NotInLeader).unwrap();
    let replica = replica.reopen();
    let kept: Vec<_> = replica.storage.unreported().iter().flat_map(set_aside_records).map(|it| it.offset).collect();
    assert_eq!((replica.log.end(), kept.len()), (Offset(0), 3));
}

fn report(replica: &Replica, now: i64, from: Option<i64>, limit: u8) -> LogReport {
    let query = LogQuery { from: from.map(Offset), limit, with_records: true, ..LogQuery::default() };
    let (report, job) = replica.log.begin_report(query, Timestamp(now), replica.log.end(), replica.log.end());
    job.run(report)
}

#[test]
fn a_report_foretells_which_records_the_cleaner_removes() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut replica = Replica::new(TopicSettings { segment_bytes: 300, ..compacted() });
        for now in (0..6).map(|round| round * 700) {
            for _ in 0..rng.usize(1..5) {
                let keys: Vec<_> = (0..rng.usize(1..4)).map(|_| ([rng.u8(..6)], rng.u8(..4) > 0)).collect();
                let fields: Vec<_> =
                    keys.iter().map(|(key, has_value)| (100, Some(&key[..]), has_value.then_some(&b"v"[..]))).collect();
                replica.append(batch_of(&fields, Codec::None, Producer::NONE), 0).unwrap();
            }
            let report = report(&replica, now, None, u8::MAX);
            let is_due = report.compaction.unwrap().is_due;
            let records = report.window.unwrap().records;
            let kept: Vec<_> = records.iter().filter(|it| !(is_due && it.is_removable)).map(|it| it.offset.0).collect();
            replica.clean(now, replica.log.end());
            assert_eq!(offsets(&replica), kept, "seed {seed} at {now}");

            let gaps = replica.log.begin_gap_scan(128).unwrap().run().unwrap();
            let is_left = |offset: &i64| gaps.iter().all(|(from, to)| !(from.0..to.0).contains(offset));
            assert_eq!(Vec::from_iter((0..replica.log.end().0).filter(is_left)), kept, "seed {seed} at {now}");
        }
    }
}

#[test]
fn a_report_of_a_long_log_is_short_and_says_that_it_has_not_read_everything() {
    let mut replica = with(compacted(), &["a=1"; 40].join(" "));
    let fields = vec![(100, Some(&b"a"[..]), Some(&[0; 100][..])); 3000];
    replica.append(batch_of(&fields, Codec::None, Producer::NONE), 0).unwrap();
    let listed = |report: LogReport| {
        let window = report.window.unwrap();
        (report.segments.len(), Vec::from_iter(window.records.iter().map(|it| it.offset.0)), window.is_complete)
    };
    assert_eq!(listed(report(&replica, 0, None, 3)), (6, vec![3037, 3038, 3039], true));
    assert_eq!(listed(report(&replica, 0, Some(20), 3)), (9, vec![20, 21, 22], false));
}
