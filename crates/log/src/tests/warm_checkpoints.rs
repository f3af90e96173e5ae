//! After a kill, recovery skips what a warm checkpoint describes. It does so only while that is sure to hold.

use highwater_metadata::ProducerId;

use super::*;
use crate::warm_checkpoint_file::WARM_CHECKPOINT_FILE;

/// Returns a replica with 28 batches in three segments. Five are flushed, and a warm checkpoint describes 25.
fn warm() -> Replica {
    let mut replica = Replica::new(small_segments());
    replica.fill(5, 0);
    replica.flush();
    replica.fill(10, 0);
    replica.fill(10, 2);
    replica.write_warm_checkpoint();
    replica.fill(3, 2);
    replica
}

fn flip(replica: &Replica, offset: usize) {
    edit(&replica.file(offset as i64 / 10 * 10, "log"), |bytes| bytes[offset % 10 * 170 + 100] ^= 1);
}

/// Returns whether recovery reads the batch at offset 12, which it shows by cutting the log at damage there.
fn reads_everything(replica: Replica) -> bool {
    flip(&replica, 12);
    let replica = replica.reopen();
    let is_cut = replica.log.end() == Offset(12);
    assert_eq!(replica.log.path().join(WARM_CHECKPOINT_FILE).exists(), !is_cut);
    is_cut
}

#[test]
fn a_killed_log_is_whole_and_no_more_of_it_counts_as_flushed() {
    let replica = warm();
    let expected = (records(&replica.log), replica.log.log_end(), Offset(5));
    let mut replica = replica.reopen().reopen();
    assert_eq!((records(&replica.log), replica.log.log_end(), replica.log.flushed()), expected);
    assert!(replica.log.flush_wanted());
    replica.fill(5, 3);
    replica.stop();
    assert_eq!(problems(replica.log.path()), [""; 0]);
}

#[test]
fn damage_in_the_skipped_part_is_not_served_and_is_left_to_the_scrub() {
    let replica = warm();
    flip(&replica, 12);
    flip(&replica, 26);
    let mut replica = replica.reopen();
    assert_eq!(replica.log.end(), Offset(26), "the rest is read as ever");
    replica.log.read(Offset(12), ALL, 1, true).unwrap().unwrap().read().unwrap_err();
    replica.scrub();
    assert_eq!(replica.log.damage(), Some(Offset(12)..Offset(13)));
}

#[test]
fn producers_transactions_and_long_indexes_come_back() {
    let mut replica = Replica::new(TopicSettings { index_interval_bytes: 0, ..TopicSettings::default() });
    let transactional = |id, base_sequence| {
        let mut builder = BatchBuilder::new();
        builder.set_transactional();
        builder.append(NOW.0, None, Some(b"value"), []);
        builder.finish_valid(Producer { id, epoch: 0, base_sequence })
    };
    replica.append(transactional(1, 0), 0).unwrap();
    for sequence in 0..200 {
        replica.append(transactional(2, sequence), 0).unwrap();
        replica.append(replica.log.marker(ProducerId(2), 0, false, 0, NOW), 0).unwrap();
    }
    replica.write_warm_checkpoint();
    let state = |log: &Log| {
        let aborted = log.aborted_transactions(Offset(0)..log.end()).unwrap();
        (Vec::from_iter(log.producers()), Vec::from_iter(log.open_transactions()), aborted)
    };
    let expected = state(&replica.log);
    let mut replica = replica.reopen();
    assert!(replica.log.path().join(WARM_CHECKPOINT_FILE).exists());
    assert_eq!(state(&replica.log), expected);
    replica.stop();
    assert_eq!(problems(replica.log.path()), [""; 0]);
}

#[test]
fn everything_is_read_once_the_machine_has_started_again() {
    assert!(!reads_everything(warm()));
    let replica = warm();
    fs::write(replica.directory.path().join("boot"), "another").unwrap();
    assert!(reads_everything(replica));
}

#[test]
fn everything_is_read_if_a_file_is_not_as_described() {
    for (base, extension) in [(10, "log"), (20, "log")] {
        let replica = warm();
        edit(&replica.file(base, extension), |bytes| bytes.truncate(4 * 170));
        assert!(reads_everything(replica), "{base}.{extension}");
    }
    let replica = warm();
    edit(&replica.log.path().join(WARM_CHECKPOINT_FILE), |bytes| bytes[200] ^= 1);
    assert!(reads_everything(replica));
}

#[test]
fn everything_is_read_after_a_failed_fsync() {
    let mut replica = warm();
    let late = replica.log.begin_warm_checkpoint().unwrap();
    // This device cannot be synced.
    let epoch_file = replica.log.path().join("epochs.json");
    fs::remove_file(&epoch_file).unwrap();
    std::os::unix::fs::symlink("/dev/null", &epoch_file).unwrap();
    replica.log.begin_flush().unwrap().run().unwrap_err();
    fs::remove_file(&epoch_file).unwrap();
    late.run().unwrap();
    replica.write_warm_checkpoint();
    assert!(reads_everything(replica));
}

#[test]
fn a_truncation_voids_the_file_and_the_job() {
    let mut replica = warm();
    let late = replica.log.begin_warm_checkpoint().unwrap();
    replica.log.truncate(Offset(8), Offset(0), LeaderEpoch(3), NotInLeader).unwrap();
    replica.fill(25, 3);
    late.run().unwrap();
    assert!(!replica.log.path().join(WARM_CHECKPOINT_FILE).exists());
    replica.write_warm_checkpoint();
    assert!(!reads_everything(replica));
}

#[test]
fn a_file_that_an_earlier_release_has_left_over_a_truncation_is_not_believed() {
    let mut replica = warm();
    let path = replica.log.path().join(WARM_CHECKPOINT_FILE);
    let outdated = fs::read(&path).unwrap();
    replica.log.truncate(Offset(8), Offset(0), LeaderEpoch(3), NotInLeader).unwrap();
    replica.fill(20, 3);
    fs::write(&path, outdated).unwrap();
    let log = replica.reopen().log;
    assert_eq!((log.end(), log.epoch_at(Offset(9))), (Offset(28), Some(LeaderEpoch(3))));
}

#[test]
fn none_is_written_while_a_change_waits_for_the_checkpoint() {
    let mut replica = warm();
    replica.log.advance_start(Offset(3));
    assert!(replica.log.begin_warm_checkpoint().is_none());
    replica.flush();
    assert!(replica.log.begin_warm_checkpoint().is_some());
}
