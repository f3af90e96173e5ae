//! Recovery, scrub and repair of damaged files.

use std::time::Duration;

use futures_util::FutureExt;

use super::*;
use crate::{FollowerAppendError, ReadError, RepairJob, RepairRange, RepairSource};

/// Returns two replicas with 25 batches in two epochs, both shut down cleanly.
fn pair() -> (Replica, Replica) {
    let filled = || {
        let mut replica = Replica::new(small_segments());
        replica.fill(15, 0);
        replica.fill(10, 2);
        replica.stop();
        replica.reopen()
    };
    (filled(), filled())
}

impl RepairSource for &Log {
    async fn fetch(&mut self, wanted: RepairRange) -> Result<Bytes, String> {
        let slice = self.read_for_repair(wanted, 400).map_err(|error| error.to_string())?;
        slice.map_or(Ok(Bytes::new()), |slice| slice.read().map_err(|error| error.to_string()))
    }
}

pub(super) fn run_repair(job: &RepairJob, replica: &mut Replica, peer: &Replica) -> Result<(), FollowerAppendError> {
    let mut rewrite = job.run(&mut &peer.log).now_or_never().expect("this peer never waits")?;
    assert!(replica.log.install(&mut rewrite));
    replica.flush();
    Ok(())
}

fn assert_repairs(mut replica: Replica, peer: &Replica) {
    assert_eq!(replica.log.log_end(), peer.log.log_end());
    while let Some(job) = replica.log.begin_repair() {
        run_repair(&job, &mut replica, peer).unwrap();
    }
    let replica = replica.reopen();
    assert_eq!(problems(replica.log.path()), [""; 0]);
    for base in [0, 10, 20] {
        assert_eq!(fs::read(replica.file(base, "log")).unwrap(), fs::read(peer.file(base, "log")).unwrap());
    }
}

#[test]
fn a_flipped_bit_anywhere_in_a_batch_is_found_and_repaired() {
    for (offset, byte) in [10, 14, 19, 24].into_iter().flat_map(|offset| (0..64).map(move |byte| (offset, byte))) {
        let (mut replica, peer) = pair();
        let base = offset / 10 * 10;
        edit(&replica.file(base, "log"), |bytes| bytes[(offset - base) as usize * 170 + byte] ^= 1);
        assert_ne!(problems(replica.log.path()), [""; 0]);
        replica.scrub();
        assert_eq!(replica.log.damage(), Some(Offset(offset)..Offset(offset + 1)), "byte {byte}");
        assert_repairs(replica, &peer);
    }
}

#[test]
fn a_flipped_bit_never_reaches_a_follower() {
    for (max_bytes, byte) in [1, 400, 1 << 20].into_iter().flat_map(|max| (0..24).map(move |byte| (max, byte))) {
        let leader = pair().0;
        let mut follower = Replica::new(small_segments());
        edit(&leader.file(10, "log"), |bytes| bytes[4 * 170 + byte] ^= 1);
        while let Ok(Some(slice)) = leader.log.read(follower.log.end(), ALL, max_bytes, true)
            && let Ok(bytes) = slice.read()
        {
            follower.log.append_as_follower(&[bytes], NOW).unwrap();
        }
        assert!(follower.log.end() <= Offset(14), "byte {byte} in reads of {max_bytes}");
        assert_eq!(leader.storage.take_scrub_requests(), [(partition(0), Offset(10))]);
    }
}

/// Returns what a consumer that starts at `from` gets before a read fails.
fn consumed(log: &Log, mut from: Offset, max_bytes: usize) -> Vec<u8> {
    let mut consumed = Vec::new();
    while let Ok(Some(slice)) = log.read_records(from, ALL, max_bytes, true)
        && let Ok(slice) = slice.check(false)
    {
        let mut bytes = vec![0; slice.len()];
        slice.file().unwrap().read_exact_at(&mut bytes, slice.position()).unwrap();
        from = Offset(batch::batches(&bytes).last().unwrap().unwrap().next_offset());
        consumed.extend(bytes);
    }
    consumed
}

/// Returns a compacted log whose first segment has gaps of several widths, some of them around a single batch.
fn with_gaps() -> Replica {
    let settings = TopicSettings { compact: true, segment_bytes: 6000, ..TopicSettings::default() };
    let mut replica = Replica::new(settings);
    for offset in 0..100 {
        let key = if [0, 17, 34, 35, 60].contains(&offset) { offset } else { 255 };
        let fields = [(100, Some(&[key][..]), Some(&b"value"[..]))];
        replica.append(batch_of(&fields, Codec::None, Producer::NONE), 0).unwrap();
    }
    replica.clean(0, ALL);
    replica.stop();
    replica.reopen()
}

#[test]
fn no_flipped_bit_in_a_header_changes_what_a_consumer_gets() {
    // The second batch follows a gap and is followed by one, so its base offset can change and stay in order.
    let plain = || {
        let mut replica = Replica::new(small_segments());
        replica.fill(4, 3);
        replica
    };
    for replica in [with_gaps(), plain()] {
        let path = replica.file(0, "log");
        let start = batch::batches(&fs::read(&path).unwrap()).next().unwrap().unwrap().size();
        for (from, max_bytes) in [(0, 1), (0, 1 << 20), (1, 200), (17.min(replica.log.end().0 - 2), 1 << 20)] {
            let expected = consumed(&replica.log, Offset(from), max_bytes);
            for bit in 0..8 * 70 {
                let flip = || edit(&path, |bytes| bytes[start + bit / 8] ^= 1 << (bit % 8));
                flip();
                let found = consumed(&replica.log, Offset(from), max_bytes);
                flip();
                assert!(expected.starts_with(&found), "bit {bit}, from {from}");
                let scrub_queue = replica.storage.take_scrub_requests();
                assert!(found == expected || scrub_queue == [(partition(0), Offset(0))], "bit {bit}, from {from}");
            }
        }
    }
}

#[test]
fn a_scrub_tells_a_moved_batch_from_a_wrong_index() {
    let mut moved = with_gaps();
    let start = batch::batches(&fs::read(moved.file(0, "log")).unwrap()).next().unwrap().unwrap().size();
    edit(&moved.file(0, "log"), |bytes| bytes[start + 7] ^= 2);
    moved.scrub();
    assert_eq!(moved.log.damage(), Some(Offset(1)..Offset(34)));

    let mut misindexed = with_gaps();
    let expected = records(&misindexed.log);
    edit(&misindexed.file(0, "index"), |bytes| bytes[3] ^= 2);
    misindexed.scrub();
    assert_eq!((misindexed.log.damage(), records(&misindexed.log)), (None, expected));
}

#[test]
fn a_segment_that_is_deleted_under_a_running_log_is_repaired() {
    for base in [0, 20] {
        let (mut replica, peer) = pair();
        records(&replica.log);
        fs::remove_file(replica.file(base, "log")).unwrap();
        replica.scrub();
        assert_eq!(replica.log.damage().unwrap().start, Offset(base));
        assert_repairs(replica, &peer);
    }
}

#[test]
fn without_a_good_copy_only_the_damaged_range_is_unreadable() {
    let (mut replica, peer) = pair();
    for harmed in [&replica, &peer] {
        edit(&harmed.file(10, "log"), |bytes| bytes[750..1020].fill(0));
    }
    replica.scrub();
    replica.flush();
    let mut replica = replica.reopen();
    run_repair(&replica.log.begin_repair().unwrap(), &mut replica, &peer).unwrap_err();
    assert!(!names(replica.log.path()).iter().any(|name| name.ends_with(".staged")));
    let read = |from| replica.log.read(Offset(from), ALL, 1 << 20, true).map(|slice| slice.unwrap().next_offset().0);
    assert_eq!((read(10).unwrap(), read(16).unwrap(), read(20).unwrap()), (14, 20, 25));
    assert!(matches!(read(15), Err(ReadError::Damaged { from: Offset(14), to: Offset(16) })));
    replica.log.advance_start(Offset(16));
    assert_eq!(replica.log.damage(), None);
}

#[test]
fn a_peer_with_other_records_there_is_not_used() {
    let (mut replica, mut peer) = pair();
    peer.log.truncate(Offset(15), Offset(0), LeaderEpoch(1), NotInLeader).unwrap();
    peer.fill(10, 1);
    edit(&replica.file(10, "log"), |bytes| bytes[7 * 170 + 99] ^= 1);
    replica.scrub();
    run_repair(&replica.log.begin_repair().unwrap(), &mut replica, &peer).unwrap_err();
}

#[test]
fn a_missing_or_short_old_segment_is_damage_and_does_not_shorten_the_log() {
    let (replica, peer) = pair();
    fs::remove_file(replica.file(0, "log")).unwrap();
    edit(&replica.file(10, "log"), |bytes| bytes.truncate(900));
    let replica = replica.reopen();
    assert_eq!(replica.log.damage(), Some(Offset(0)..Offset(10)));
    assert_repairs(replica, &peer);
}

#[test]
fn a_first_segment_that_is_lost_before_any_checkpoint_is_damage_and_does_not_move_the_start() {
    let mut replica = Replica::new(small_segments());
    replica.fill(15, 0);
    replica.fill(10, 2);
    fs::remove_file(replica.file(0, "log")).unwrap();
    let replica = replica.reopen();
    assert_eq!((replica.log.start(), replica.log.damage()), (Offset(0), Some(Offset(0)..Offset(10))));
    assert_repairs(replica, &pair().0);
}

#[test]
fn damage_to_both_checkpoints_costs_no_record() {
    let (replica, peer) = pair();
    for name in ["checkpoint.json", "checkpoint.copy.json"] {
        edit(&replica.log.path().join(name), |bytes| {
            let digit = bytes.iter().rposition(u8::is_ascii_digit).unwrap();
            bytes[digit] ^= 1;
        });
    }
    edit(&replica.file(0, "log"), |bytes| bytes[1690] ^= 1);
    edit(&replica.file(10, "log"), |bytes| bytes.truncate(7 * 170));
    let mut replica = replica.reopen();
    replica.scrub();
    assert_eq!(replica.log.damage(), Some(Offset(9)..Offset(10)));
    assert_repairs(replica, &peer);
}

#[test]
fn a_log_that_is_shorter_than_its_recovery_point_ends_at_its_last_whole_batch() {
    let (replica, _) = pair();
    fs::remove_file(replica.file(20, "log")).unwrap();
    edit(&replica.file(10, "log"), |bytes| bytes.truncate(3 * 170 + 7));
    let mut replica = replica.reopen();
    assert_eq!((replica.log.log_end().epoch, replica.log.end()), (Some(LeaderEpoch(0)), Offset(13)));
    replica.fill(20, 1);
    let replica = replica.reopen();
    assert_eq!((records(&replica.log).len(), problems(replica.log.path())), (33, vec![]));
}

#[test]
fn missing_and_wrong_indexes_are_rebuilt() {
    let (replica, peer) = pair();
    for extension in ["index", "timeindex"] {
        fs::remove_file(replica.file(0, extension)).unwrap();
        edit(&replica.file(10, extension), |bytes| bytes.iter_mut().step_by(4).for_each(|byte| *byte ^= 0x55));
        edit(&replica.file(20, extension), |bytes| bytes.fill(0));
    }
    let mut replica = replica.reopen();
    for offset in 0..25 {
        let slice = replica.log.read(Offset(offset), ALL, 1, true).unwrap().unwrap();
        assert_eq!(slice.next_offset().0, offset + 1);
        assert_eq!(
            replica.log.find_by_time(TimeQuery::Since(Timestamp(offset)), ALL).unwrap().unwrap().offset.0,
            offset
        );
    }
    assert!(replica.storage.take_scrub_requests().contains(&(partition(0), Offset(20))));
    for _ in 0..2 {
        replica.scrub();
        replica.flush();
    }
    assert_eq!(problems(replica.log.path()), [""; 0]);
    for (base, extension) in [(0, "index"), (0, "timeindex"), (10, "index"), (10, "timeindex"), (20, "index")] {
        assert_eq!(fs::read(replica.file(base, extension)).unwrap(), fs::read(peer.file(base, extension)).unwrap());
    }
}

#[test]
fn files_of_a_later_version_are_left_alone() {
    let (replica, _) = pair();
    highwater_env::versioned::write_versioned(os::FS, &replica.log.path().join("checkpoint.json"), 2, &()).unwrap();
    let found = &replica.storage.discover().unwrap()[0];
    let error = replica.storage.open(found, replica.log.settings().clone(), NOW).unwrap_err();
    assert!(error.to_string().contains("format version 2"), "{error}");
}

#[test]
fn whatever_is_done_to_its_files_a_log_opens_the_same_twice_and_keeps_what_came_before() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut replica = Replica::new(small_segments());
        replica.fill(random.usize(1..25), 0);
        replica.stop();
        replica.fill(random.usize(..15), 1);
        let written = chunks(&replica.log, Offset(0), 1);
        let mut unharmed = written.len();
        for _ in 0..random.usize(1..4) {
            let name = random
                .choice(names(replica.log.path()).into_iter().filter(|name| name != "topic.json").collect::<Vec<_>>())
                .unwrap();
            edit(&replica.log.path().join(&name), |bytes| {
                // The checkpoint's version is left intact, because a later version is refused.
                let at = random.usize(if name.ends_with(".json") { 14.min(bytes.len()) } else { 0 }..=bytes.len());
                let end = bytes.len().min(at + [0, 1, 8, 9999][random.usize(..4)]);
                bytes.splice(at..end, (0..random.usize(..9)).map(|_| random.u8(..)));
                if let Some(base) = name.strip_suffix(".log") {
                    unharmed = unharmed.min(base.parse::<usize>().unwrap() + at / 170);
                }
            });
        }
        let replica = replica.reopen();
        let end = replica.log.log_end();
        let mut replica = replica.reopen();
        assert_eq!(replica.log.log_end(), end, "seed {seed}");
        replica.scrub();
        for (offset, batch) in (0..).zip(&written[..unharmed]) {
            let slice = replica.log.read(Offset(offset), ALL, 1, true).unwrap();
            assert_eq!(slice.unwrap().read().unwrap(), batch, "seed {seed}");
        }
    }
}

#[test]
fn logs_that_are_opened_together_each_get_their_own_records_and_any_failure_is_reported() {
    let mut replica = Replica::new(small_segments());
    replica.fill(1, 0);
    let Replica { storage, directory, log } = replica;
    for index in 1..20 {
        let mut log = storage.create("topic", partition(index), log.settings().clone()).unwrap();
        let batches = (0..=index).map(|_| batch_of(&[(0, None, Some(b"value"))], Codec::None, Producer::NONE));
        log.append_as_leader(batches, LeaderEpoch(0), NOW, &mut Vec::new()).unwrap();
    }
    let storage = super::storage(directory.path());
    let found = storage.discover().unwrap();
    let opened = storage.open_all(found.clone(), log.settings(), NOW).unwrap();
    let mut ends: Vec<_> = opened.iter().map(|(found, log)| (found.index, log.end().0)).collect();
    ends.sort();
    assert_eq!(ends, (0..20).map(|index| (index, i64::from(index) + 1)).collect::<Vec<_>>());
    for broken in 0..found.len() {
        let mut found = found.clone();
        found[broken].path = directory.path().join("gone");
        assert!(storage.open_all(found, log.settings(), NOW).unwrap_err().to_string().contains("gone"));
    }
}

#[test]
fn a_truncation_does_not_cut_at_damage_that_no_scrub_has_marked() {
    let (mut replica, _) = pair();
    edit(&replica.file(20, "log"), |bytes| bytes.truncate(200));
    let truncate = |replica: &mut Replica| replica.log.truncate(Offset(24), Offset(24), LeaderEpoch(3), NotInLeader);
    assert!(truncate(&mut replica).unwrap_err().is_unmarked_damage());
    assert_eq!(
        (replica.log.end(), replica.storage.take_scrub_requests()),
        (Offset(25), vec![(partition(0), Offset(20))])
    );
    replica.scrub();
    assert_eq!(truncate(&mut replica).unwrap().unwrap().truncation.from, Offset(21));
}

#[test]
fn damage_that_hides_the_newest_records_does_not_make_a_segment_expire() {
    for readable_batches in [0, 1] {
        let mut replica = pair().0;
        let retention = Some(Duration::from_millis(100));
        replica.log.set_settings(Arc::new(TopicSettings { retention, ..small_segments() }));
        edit(&replica.file(0, "log"), |bytes| bytes[readable_batches * 170..].fill(0));
        replica.scrub();
        assert_eq!(replica.log.damage(), Some(Offset(readable_batches as i64)..Offset(10)));
        assert_eq!(replica.log.retention_start(Timestamp(105), ALL), Offset(0), "offset 9 has the timestamp 9");
        assert_eq!(replica.log.retention_start(Timestamp(NOW.0 + 101), ALL), Offset(25));
    }
}
