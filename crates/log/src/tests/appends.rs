//! Appending, reading and truncating, and the data directory around them.

use std::time::Duration;

use highwater_metadata::{LogEnd, ProducerId};

use super::*;
use crate::{FollowerAppendError, ReadError};

fn from_producer(epoch: i16, base_sequence: i32, records: usize) -> ValidBatch {
    batch_of(&vec![(5, None, None); records], Codec::None, Producer { id: 1, epoch, base_sequence })
}

#[test]
fn a_log_that_was_never_written_takes_only_the_first_sequence_number() {
    let mut replica = Replica::new(small_segments());
    let refusal = replica.append(from_producer(0, 3, 1), 0).unwrap_err();
    assert_eq!(refusal, SequenceError::NotFirst { producer: ProducerId(1), found: 3 });
    replica.append(from_producer(0, 0, 3), 0).unwrap();

    replica.log.advance_start(Offset(3));
    assert_eq!(replica.log.expire_producers(NOW, Duration::ZERO), 1);
    assert_eq!(replica.append(from_producer(0, 3, 1), 0).unwrap().base, Offset(3), "an emptied log was written");
}

#[test]
fn sequence_numbers_follow_kafkas_rules() {
    let mut replica = Replica::new(small_segments());
    replica.append(from_producer(0, 0, 1), 0).unwrap();
    replica.log.expire_producers(NOW, Duration::ZERO);
    let mut send = |epoch, sequence, records| {
        let appended = replica.append(from_producer(epoch, sequence, records), 0);
        appended.map(|appended| (appended.base.0 - 1, !appended.is_duplicate))
    };
    let producer = ProducerId(1);
    let last = i32::MAX;
    let out_of_order = |found, expected| Err(SequenceError::OutOfOrder { producer, found, expected });
    assert_eq!(send(1, last, 2), Ok((0, true)), "an unknown producer starts anywhere");
    assert_eq!(send(1, 2, 1), out_of_order(2, 1));
    (1..5).for_each(|sequence| assert_eq!(send(1, sequence, 1), Ok((i64::from(sequence) + 1, true))));
    assert_eq!(send(1, last, 2), Ok((0, false)), "the fifth last batch is recognised");
    assert_eq!(send(1, last, 1), out_of_order(last, 5));
    assert_eq!(send(1, 5, 1), Ok((6, true)));
    assert_eq!(send(1, last, 2), out_of_order(last, 5 + 1));
    assert_eq!(send(2, 6, 1), out_of_order(6, 0));
    assert_eq!(send(2, 0, 1), Ok((7, true)));
    assert_eq!(send(1, 6, 1), Err(SequenceError::OldEpoch { producer, found: 1, current: 2 }));
}

#[test]
fn producer_state_outlives_retention_and_restarts_until_it_expires() {
    let mut replica = Replica::new(small_segments());
    replica.append(from_producer(0, 0, 3), 4).unwrap();
    replica.log.advance_start(Offset(3));
    replica.flush();
    let mut replica = replica.reopen();
    assert_eq!((replica.log.size(), replica.log.epoch_at(Offset(2))), (0, Some(LeaderEpoch(4))));
    assert!(replica.append(from_producer(0, 0, 3), 5).unwrap().is_duplicate);
    assert_eq!(replica.log.expire_producers(Timestamp(NOW.0 + 9), Duration::from_millis(10)), 0);
    assert_eq!(replica.log.expire_producers(Timestamp(NOW.0 + 10), Duration::from_millis(10)), 1);
    assert_eq!(replica.append(from_producer(0, 0, 3), 5).unwrap().base, Offset(3));
}

#[test]
fn truncation_brings_back_the_batches_that_the_cut_ones_displaced() {
    let mut replica = Replica::new(small_segments());
    (0..40).for_each(|sequence| _ = replica.append(from_producer(0, sequence, 1), 0).unwrap());
    replica.log.truncate(Offset(10), Offset(0), LeaderEpoch(1), NotInLeader).unwrap();
    assert_eq!(replica.append(from_producer(0, 5, 1), 1).unwrap().base, Offset(5));
    assert!(replica.append(from_producer(0, 11, 1), 1).is_err());
}

#[test]
fn a_failed_write_leaves_nothing_behind() {
    let mut replica = Replica::new(small_segments());
    replica.fill(9, 0);
    let obstacle = replica.file(11, "log");
    fs::create_dir(&obstacle).unwrap();
    let batches = || (0..4).map(|sequence| from_producer(0, sequence, 1));
    let mut out = Vec::new();
    replica.log.append_as_leader(batches(), LeaderEpoch(1), NOW, &mut out).unwrap_err();
    assert_eq!((out.len(), replica.log.end()), (2, Offset(11)), "two batches fitted the first segment");
    fs::remove_dir(&obstacle).unwrap();
    out.clear();
    replica.log.append_as_leader(batches(), LeaderEpoch(1), NOW, &mut out).unwrap();
    let stored: Vec<_> = out.into_iter().map(|appended| !appended.unwrap().is_duplicate).collect();
    assert_eq!(stored, [false, false, true, true]);
    assert_eq!(records(&replica.reopen().log).len(), 13);
}

#[test]
fn a_follower_gets_the_same_files_and_refuses_bad_batches() {
    let mut leader = Replica::new(small_segments());
    let mut follower = Replica::new(small_segments());
    leader.fill(25, 3);
    let all = Bytes::from(chunks(&leader.log, Offset(0), 1000).concat());
    follower.log.append_as_follower(&[all.slice(..170), all.slice(170..)], NOW).unwrap();
    let next = |base, epoch| from_producer(0, 0, 1).stamp(base, epoch);
    let mut flipped = next(25, 3).to_vec();
    flipped[30] ^= 1;
    for bad in [next(24, 3), next(25, 2), next(25, 3).slice(..65), flipped.into()] {
        assert!(matches!(follower.log.append_as_follower(&[bad], NOW), Err(FollowerAppendError::Invalid(_))));
    }
    leader.stop();
    follower.stop();
    assert_eq!(names(follower.log.path()).len(), 3 * 3 + 4);
    for name in names(leader.log.path()) {
        let read = |replica: &Replica| fs::read(replica.log.path().join(&name)).unwrap();
        assert_eq!(read(&follower), read(&leader), "{name}");
    }
}

#[test]
fn every_offset_and_time_is_found_through_a_long_index() {
    let mut replica = Replica::new(TopicSettings { index_interval_bytes: 0, ..TopicSettings::default() });
    replica.fill(1500, 0);
    for offset in 0..1500 {
        let slice = replica.log.read(Offset(offset), ALL, 600, false).unwrap().unwrap();
        assert_eq!(slice.next_offset().0, 1500.min(offset + 3));
        assert_eq!(slice.check(false).unwrap().position(), offset as u64 * 170);
        assert_eq!(
            replica.log.find_by_time(TimeQuery::Since(Timestamp(offset)), ALL).unwrap().unwrap().offset.0,
            offset
        );
    }
    assert_eq!(replica.storage.take_scrub_requests(), []);
    assert!(replica.log.read(Offset(0), ALL, 169, false).unwrap().is_none());
    assert!(matches!(replica.log.read(Offset(1501), ALL, 1, true), Err(ReadError::OutOfRange(_))));
}

#[test]
fn a_follower_restarts_at_the_batch_that_holds_the_start() {
    let mut leader = Replica::new(small_segments());
    let mut follower = Replica::new(small_segments());
    leader.fill(12, 1);
    leader.append(from_producer(0, 0, 5), 2).unwrap();
    leader.log.advance_start(Offset(14));
    follower.fill(3, 1);
    let point = leader.log.restart_point().unwrap();
    assert_eq!(point, LogEnd { epoch: Some(LeaderEpoch(1)), offset: Offset(12) });
    follower.log.restart_at(point, Offset(2), LeaderEpoch(2), TruncationCause::FullCopy).unwrap();
    let mut follower = follower.reopen();
    let [cut] = &follower.storage.unreported()[..] else { panic!("one report is due") };
    assert_eq!((cut.truncation.from, cut.truncation.to, cut.truncation.committed), (Offset(0), Offset(3), 2));
    assert_eq!(set_aside_records(cut).len(), 3);
    assert_eq!(follower.log.log_end(), point);
    follower.log.append_as_follower(&chunks(&leader.log, point.offset, 1000), NOW).unwrap();
    follower.log.advance_start(Offset(14));
    assert_eq!(records(&follower.log), records(&leader.log));
}

#[test]
fn cutting_committed_records_leaves_the_pages_that_consumers_hold() {
    let mut replica = Replica::new(small_segments());
    replica.fill(8, 0);
    let sending = fs::File::open(replica.file(0, "log")).unwrap();
    let cut = replica.log.truncate(Offset(2), Offset(6), LeaderEpoch(3), NotInLeader).unwrap().unwrap();
    assert_eq!((cut.truncation.committed, cut.truncation.epoch), (4, Some(LeaderEpoch(0))));
    assert_eq!(sending.metadata().unwrap().len(), 8 * 170);
    assert_eq!(problems(Path::new(cut.truncation.kept_at.as_ref().unwrap())), [""; 0]);

    let replica = replica.reopen();
    assert_eq!((replica.log.end(), replica.storage.unreported()), (Offset(2), vec![cut.clone()]));
    replica.storage.mark_reported(&[cut]);
    assert_eq!(replica.reopen().storage.unreported(), []);
}

#[test]
fn the_set_aside_folder_is_capped_and_still_reports_everything() {
    let mut replica = Replica::new(TopicSettings::default());
    for (epoch, batches) in [(0, 200), (1, 200), (2, 600)] {
        replica.fill(batches, epoch);
        replica.log.truncate(Offset(0), Offset(0), LeaderEpoch(epoch + 1), NotInLeader).unwrap();
    }
    let mut cuts = replica.reopen().storage.unreported();
    cuts.sort_by_key(|cut| cut.truncation.leader_epoch);
    assert_eq!(cuts.iter().map(|cut| cut.truncation.kept_at.is_some()).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn flush_messages_counts_unflushed_records() {
    let mut replica = Replica::new(TopicSettings { flush_messages: Some(2), ..TopicSettings::default() });
    replica.fill(1, 0);
    assert!(!replica.log.flush_required());
    replica.fill(1, 0);
    assert!(replica.log.flush_required());
    let job = replica.log.begin_flush().unwrap();
    replica.fill(1, 0);
    replica.log.finish_flush(job.run().unwrap());
    assert_eq!((replica.log.flushed(), replica.log.flush_required()), (Offset(2), false));
}

#[test]
fn a_deleted_log_frees_its_name_and_its_slices_stay_readable() {
    let directory = scratch();
    let storage = storage(directory.path());
    let settings = Arc::new(small_segments());
    let topic = "x".repeat(249);
    let log = storage.create(&topic, partition(99_999), settings.clone()).unwrap();
    let mut old = Replica { log, storage: storage.clone(), directory };
    old.fill(30, 0);
    let slice = old.log.read(Offset(0), ALL, 1, true).unwrap().unwrap();
    let flush = old.log.begin_flush().unwrap();
    old.log.truncate(Offset(25), Offset(0), LeaderEpoch(1), NotInLeader).unwrap().unwrap().truncation.kept_at.unwrap();
    storage.delete(&mut old.log).unwrap();
    let new = storage.create(&topic, partition(99_999), settings).unwrap();
    old.log.finish_flush(flush.run().unwrap());
    storage.delete(&mut old.log).unwrap();
    assert_eq!(records_in(slice.read().unwrap()).len(), 1);
    assert_eq!(names(new.path()), ["topic.json"]);
}

#[test]
fn many_logs_stop_together_and_start_with_nothing_to_read() {
    let directory = scratch();
    let storage = storage(directory.path());
    let settings = Arc::new(small_segments());
    let jobs = (0..50).filter_map(|index| {
        let mut log = storage.create("topic", partition(index), settings.clone()).unwrap();
        log.append_as_follower(&[from_producer(0, 0, 2).stamp(0, 0)], NOW).unwrap();
        log.begin_checkpoint()
    });
    storage.flush_all(jobs).unwrap();
    let open = |found| storage.open(found, settings.clone(), NOW).unwrap().flushed();
    assert_eq!(storage.discover().unwrap().iter().map(open).collect::<Vec<_>>(), [Offset(2); 50]);
}

#[test]
fn a_checkpoint_that_is_taken_during_a_write_knows_nothing_of_its_batches() {
    let mut replica = Replica::new(TopicSettings::default());
    replica.append(from_producer(0, 0, 2), 1).unwrap();
    replica.log.stage_as_leader(from_producer(0, 2, 2), LeaderEpoch(1), NOW).unwrap();
    assert!(replica.log.stage_as_leader(from_producer(0, 2, 2), LeaderEpoch(1), NOW).unwrap().is_duplicate);
    let never_run = replica.log.begin_write().unwrap();
    assert_eq!((replica.log.end(), replica.log.staged_end()), (Offset(2), Offset(4)));
    let flushed = replica.log.begin_checkpoint().unwrap().run().unwrap();
    replica.log.finish_flush(flushed);
    drop(never_run);

    let mut replica = replica.reopen();
    assert!(!replica.append(from_producer(0, 2, 2), 1).unwrap().is_duplicate);
}

#[test]
fn an_index_fills_at_the_same_batch_however_the_batches_are_grouped() {
    let settings = TopicSettings { segment_index_bytes: 60, index_interval_bytes: 0, ..TopicSettings::default() };
    let bases = |together: usize| {
        let mut replica = Replica::new(settings.clone());
        let times: Vec<i64> = (0..12).collect();
        for group in times.chunks(together) {
            let batches = group.iter().map(|&time| batch_of(&[(time, None, None)], Codec::None, Producer::NONE));
            replica.log.append_as_leader(batches, LeaderEpoch(0), NOW, &mut Vec::new()).unwrap();
        }
        replica.stop();
        let bases: Vec<_> = (0..12).filter(|&base| replica.file(base, "log").exists()).collect();
        assert!(bases.iter().all(|&base| fs::metadata(replica.file(base, "timeindex")).unwrap().len() <= 60));
        bases
    };
    assert_eq!([bases(1), bases(12)], [[0, 5, 10], [0, 5, 10]]);
}
