//! A log with many producers flushes its full segments without writing a checkpoint for each.

use highwater_metadata::ProducerId;

use super::*;
use crate::power_loss::{drop_unflushed, watch};

const PRODUCERS: i64 = 150;

fn from_producer(id: i64, base_sequence: i32) -> ValidBatch {
    batch_of(&[(5, None, Some(&[7; 100]))], Codec::None, Producer { id, epoch: 0, base_sequence })
}

/// Returns a replica whose checkpoint has one batch of each producer.
fn crowded(settings: TopicSettings) -> Replica {
    let replica = Replica::new(settings);
    watch(replica.directory.path()).unwrap();
    let mut replica = replica.reopen();
    (0..PRODUCERS).for_each(|id| _ = replica.append(from_producer(id, 0), 0).unwrap());
    replica.flush();
    replica
}

/// Appends a second batch for each of the first 35 producers, and flushes whenever the log asks for it.
fn write_more(replica: &mut Replica) {
    for id in 0..35 {
        replica.append(from_producer(id, 1), 0).unwrap();
        if replica.log.flush_wanted() {
            replica.flush();
            assert!(!replica.log.flush_wanted());
        }
    }
}

fn checkpoint(replica: &Replica) -> Vec<u8> {
    fs::read(replica.log.path().join("checkpoint.json")).unwrap()
}

fn assert_knows_every_last_batch(replica: &mut Replica, with_two_batches: i64) {
    for id in 0..PRODUCERS {
        let last_sequence = i32::from(id < with_two_batches);
        assert_eq!(replica.log.producer(ProducerId(id)).unwrap().last_sequence, last_sequence, "producer {id}");
        assert!(replica.append(from_producer(id, last_sequence), 1).unwrap().is_duplicate, "producer {id}");
    }
}

#[test]
fn full_segments_survive_a_power_cut_without_a_checkpoint() {
    let mut replica = crowded(small_segments());
    let before = checkpoint(&replica);
    write_more(&mut replica);
    assert_eq!((replica.log.flushed(), checkpoint(&replica)), (Offset(181), before));

    drop_unflushed(replica.directory.path()).unwrap();
    let mut replica = replica.reopen();
    assert_eq!(replica.log.end(), Offset(181));
    assert_knows_every_last_batch(&mut replica, 31);
}

#[test]
fn the_checkpoint_follows_once_enough_has_been_written() {
    let mut replica = crowded(TopicSettings { segment_bytes: 100_000, ..TopicSettings::default() });
    let mut checkpoints = vec![checkpoint(&replica)];
    for _ in 0..30 {
        replica.append(batch_of(&[(5, None, Some(&[7; 99_000]))], Codec::None, Producer::NONE), 0).unwrap();
        replica.flush();
        checkpoints.push(checkpoint(&replica));
    }
    checkpoints.dedup();
    assert_eq!(checkpoints.len(), 3);
}

#[test]
fn retention_saves_the_producers_of_the_segments_that_it_removes() {
    let mut replica = crowded(small_segments());
    write_more(&mut replica);
    replica.log.advance_start(Offset(180));
    replica.flush();
    assert!(!replica.file(170, "log").exists());
    assert_knows_every_last_batch(&mut replica.reopen(), 35);
}

#[test]
fn a_truncation_after_the_recovery_point_rebuilds_the_producers() {
    let mut replica = crowded(small_segments());
    write_more(&mut replica);
    replica.log.truncate(Offset(165), Offset(0), LeaderEpoch(1), NotInLeader).unwrap();
    assert_knows_every_last_batch(&mut replica.reopen(), 15);
}

#[test]
fn a_clean_stop_leaves_nothing_to_recover() {
    let mut replica = crowded(small_segments());
    write_more(&mut replica);
    replica.flush();
    replica.stop();
    assert_eq!(problems(replica.log.path()), [""; 0]);
    assert_eq!(replica.reopen().log.flushed(), Offset(185));
}
