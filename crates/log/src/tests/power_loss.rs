//! The lab's power cut keeps exactly what was flushed.

use highwater_metadata::TruncationCause::NotInLeader;
use highwater_metadata::{LeaderEpoch, Offset};

use super::{Replica, small_segments};
use crate::power_loss::{drop_unflushed, watch};

fn watched() -> Replica {
    let replica = Replica::new(small_segments());
    watch(replica.directory.path()).unwrap();
    replica.reopen()
}

fn end_after_power_cut(replica: Replica) -> i64 {
    drop_unflushed(replica.directory.path()).unwrap();
    replica.reopen().log.end().0
}

#[test]
fn a_log_ends_at_its_last_flush_whether_or_not_that_wrote_a_checkpoint() {
    for (flushes, unflushed) in [(1, 0), (1, 3), (3, 0), (3, 2), (3, 25), (7, 1)] {
        let mut replica = watched();
        for _ in 0..flushes {
            replica.fill(2, 0);
            replica.flush();
        }
        replica.fill(unflushed, 0);
        assert_eq!(end_after_power_cut(replica), flushes * 2);
    }
}

#[test]
fn records_that_took_the_place_of_flushed_ones_are_not_flushed() {
    let mut replica = watched();
    for _ in 0..2 {
        replica.fill(4, 0);
        replica.flush();
    }
    replica.log.truncate(Offset(2), Offset(0), LeaderEpoch(1), NotInLeader).unwrap();
    replica.fill(4, 1);
    assert_eq!(end_after_power_cut(replica), 2);
}

#[test]
fn flushes_count_in_a_segment_that_a_truncation_has_replaced_by_a_copy() {
    let mut replica = watched();
    replica.fill(6, 0);
    replica.flush();
    // Consumers may have read these records, so the file is not cut in place.
    replica.log.truncate(Offset(2), Offset(6), LeaderEpoch(1), NotInLeader).unwrap();
    replica.fill(2, 1);
    replica.flush();
    replica.fill(2, 1);
    assert_eq!(end_after_power_cut(replica), 4);
}

#[test]
fn a_log_that_was_never_flushed_is_gone() {
    let mut replica = watched();
    replica.fill(3, 0);
    assert_eq!(drop_unflushed(replica.directory.path()).unwrap(), 3 * 170);
    assert_eq!(replica.storage.discover().unwrap(), []);
}
