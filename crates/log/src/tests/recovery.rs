//! Recovery after a kill, when something is wrong with what had not been flushed or with a small file.

use super::*;

/// Returns a killed replica with 25 batches in two epochs and three segments. The first five batches are flushed.
fn killed() -> Replica {
    let mut replica = Replica::new(small_segments());
    replica.fill(5, 0);
    replica.flush();
    replica.fill(10, 0);
    replica.fill(10, 2);
    replica
}

#[test]
fn a_flipped_bit_ends_the_log_and_the_rest_is_set_aside() {
    for (offset, bit) in [7, 14, 15, 24].into_iter().flat_map(|offset| (0..8 * 24).map(move |bit| (offset, bit))) {
        let replica = killed();
        let base = offset / 10 * 10;
        edit(&replica.file(base, "log"), |bytes| bytes[(offset - base) as usize * 170 + bit / 8] ^= 1 << (bit % 8));
        let replica = replica.reopen();
        let epoch = LeaderEpoch(if offset > 15 { 2 } else { 0 });
        assert_eq!((replica.log.log_end().epoch, replica.log.end().0), (Some(epoch), offset), "bit {bit}");
        let [cut] = &replica.storage.unreported()[..] else { panic!("offset {offset}, bit {bit}: no report") };
        assert_eq!((cut.truncation.from.0, &cut.truncation.cause), (offset, &TruncationCause::Damaged));
        assert!(offset == 24 || cut.truncation.to == Offset(25), "{cut:?}, bit {bit}");
        let folder = Path::new(cut.truncation.kept_at.as_ref().unwrap());
        let logs = names(folder).into_iter().filter(|name| name.ends_with(".log"));
        let kept: u64 = logs.map(|name| fs::metadata(folder.join(name)).unwrap().len()).sum();
        assert_eq!(kept, (25 - offset as u64) * 170);
    }
}

#[test]
fn an_unfinished_write_is_cut_without_a_report() {
    for tail in [&chunks(&killed().log, Offset(24), 1)[0][..100], &[1; 60], &[0; 300]] {
        let replica = killed();
        edit(&replica.file(20, "log"), |bytes| bytes.extend(tail));
        let replica = replica.reopen();
        assert_eq!((replica.log.end(), replica.storage.unreported()), (Offset(25), vec![]));
        assert_eq!(problems(replica.log.path()), [""; 0]);
    }
}

#[test]
fn the_segments_after_a_missing_one_are_set_aside() {
    let replica = killed();
    fs::remove_file(replica.file(10, "log")).unwrap();
    let replica = replica.reopen();
    let [cut] = &replica.storage.unreported()[..] else { panic!("one report is due") };
    assert_eq!((replica.log.end(), cut.truncation.to, set_aside_records(cut).len()), (Offset(10), Offset(25), 5));
}

#[test]
fn without_the_epoch_file_a_raised_epoch_is_still_not_believed() {
    for (offset, end, unconfirmed) in [(12, 12, None), (24, 25, Some(Offset(24)))] {
        let replica = killed();
        fs::remove_file(replica.log.path().join("epochs.json")).unwrap();
        edit(&replica.file(offset / 10 * 10, "log"), |bytes| bytes[offset as usize % 10 * 170 + 15] ^= 1);
        let log = replica.reopen().log;
        assert_eq!((log.end().0, log.unconfirmed_epoch_after(LeaderEpoch(2))), (end, unconfirmed));
    }
}

#[test]
fn any_one_small_file_can_be_lost_or_damaged_and_is_written_again() {
    let names = ["topic.json", "epochs.json", "checkpoint.json", "checkpoint.copy.json"];
    for (name, lost) in names.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let mut replica = killed();
        replica.log.advance_start(Offset(13));
        replica.flush();
        replica.fill(3, 4);
        let path = replica.log.path().join(name);
        let expected = records(&replica.log);
        if lost {
            fs::remove_file(&path).unwrap()
        } else {
            edit(&path, |bytes| bytes[70] ^= 1)
        }
        let mut replica = replica.reopen();
        assert_eq!((replica.log.start(), records(&replica.log)), (Offset(13), expected), "{name}");
        replica.log.confirm_name();
        replica.flush();
        assert!(replica.log.small_files().are_intact().unwrap() && replica.log.has_confirmed_name(), "{name}");
    }
}

#[test]
fn a_log_that_was_never_flushed_has_its_topic_id_twice() {
    let mut replica = Replica::new(small_segments());
    replica.fill(3, 0);
    fs::remove_file(replica.log.path().join("topic.json")).unwrap();
    let log = replica.reopen().log;
    assert_eq!((log.id(), log.end()), (partition(0), Offset(3)));
}

#[test]
fn a_crash_in_the_middle_of_a_truncation_is_not_reported_as_damage() {
    let mut replica = killed();
    replica.flush();
    let checkpoints = ["checkpoint.json", "checkpoint.copy.json"].map(|name| replica.log.path().join(name));
    let before = fs::read(&checkpoints[0]).unwrap();
    let cut = replica.log.truncate(Offset(17), Offset(0), LeaderEpoch(3), NotInLeader).unwrap().unwrap();
    checkpoints.iter().for_each(|path| fs::write(path, &before).unwrap());
    let replica = replica.reopen();
    assert_eq!((replica.log.end(), replica.storage.unreported()), (Offset(17), vec![cut]));
}
