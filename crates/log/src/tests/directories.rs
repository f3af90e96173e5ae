//! What is found in a data directory, and what may be removed from it.

use super::*;

fn copy_directory(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    names(from).iter().for_each(|name| _ = fs::copy(from.join(name), to.join(name)).unwrap());
}

#[test]
fn discovery_finds_partitions_only_and_only_deleted_logs_are_removed() {
    let Replica { log, directory, .. } = Replica::new(small_segments());
    let root = directory.path();
    let deleted = "04611686018427387904.deleted";
    for other in ["lost+found", "raft", "topic-01", "-1", "7.deleted", "backup-2026", "set-aside/a.cut-b", deleted] {
        fs::create_dir_all(root.join(other)).unwrap();
        fs::write(root.join(other).join("notes.txt"), "").unwrap();
    }
    fs::write(root.join("file-1"), "").unwrap();
    copy_directory(log.path(), &root.join("copy-0"));
    copy_directory(log.path(), &root.join("topic-1"));
    let mut expected = names(root);
    let storage = storage(root);
    let found =
        || storage.discover().unwrap().into_iter().map(|found| (found.path, found.topic_id)).collect::<Vec<_>>();
    assert_eq!(found(), [(log.path().to_owned(), Some(partition(0).topic))]);
    storage.remove_deleted().unwrap();
    storage.remove_set_aside(|_, _| true).unwrap();
    expected.retain(|name| name != deleted);
    assert_eq!((names(root), names(&root.join("set-aside")).len()), (expected, 1));
    fs::write(log.path().join("topic.json"), "").unwrap();
    assert_eq!(found(), [(log.path().to_owned(), None)], "a power cut before the first flush");
}

#[test]
fn a_log_has_no_segment_until_its_first_write() {
    let mut replica = Replica::new(TopicSettings::default()).reopen();
    assert_eq!(names(replica.log.path()), ["topic.json"]);
    inspect(replica.log.path(), &mut |_| Ok(())).unwrap();
    replica.fill(3, 0);
    assert_eq!(records(&replica.reopen().log).len(), 3);
}

#[test]
fn a_log_without_a_segment_reports_the_loss_of_what_it_had_committed() {
    let replica = Replica::new(TopicSettings::default());
    let storage = storage(replica.directory.path());
    let mut found = storage.discover().unwrap().remove(0);
    found.committed = Offset(5);
    assert!(storage.open(&found, replica.log.settings().clone(), NOW).unwrap().lost_in_recovery());
}

#[test]
fn a_whole_log_is_set_aside_whatever_its_size_until_its_topic_goes() {
    let mut replica = Replica::new(TopicSettings::default());
    replica.fill(1000, 0);
    let storage = replica.storage.clone();
    let expected = records(&replica.log);
    let cut = storage.set_aside_log(&mut replica.log, "topic", Offset(900)).unwrap().unwrap();
    replica.log = storage.create("topic", partition(0), replica.log.settings().clone()).unwrap();
    replica.fill(400, 0);
    replica.log.truncate(Offset(0), Offset(0), LeaderEpoch(1), NotInLeader).unwrap();
    fs::remove_file(Path::new(cut.truncation.kept_at.as_ref().unwrap()).join("truncation.json")).unwrap();

    let replica = replica.reopen();
    replica.storage.remove_set_aside(|topic, _| topic != partition(0).topic).unwrap();
    assert_eq!((set_aside_records(&cut), cut.truncation.committed), (expected, 900));
    replica.storage.remove_set_aside(|topic, _| topic == partition(0).topic).unwrap();
    assert_eq!(names(&replica.directory.path().join("set-aside")), [""; 0]);
}

#[test]
fn a_directory_without_a_topic_id_keeps_its_records_when_its_name_is_needed() {
    for batches in [0, 12] {
        let mut replica = Replica::new(small_segments());
        replica.fill(batches, 0);
        let small_files = names(replica.log.path()).into_iter().filter(|name| name.ends_with(".json"));
        small_files.for_each(|name| fs::remove_file(replica.log.path().join(name)).unwrap());
        let storage = storage(replica.directory.path());
        let cut = storage.set_aside_stray(&storage.discover().unwrap()[0], partition(0)).unwrap();
        assert_eq!(cut.iter().flat_map(set_aside_records).count(), batches);
        storage.create("topic", partition(0), replica.log.settings().clone()).unwrap();
    }
}

#[test]
fn a_log_that_is_set_aside_for_a_full_copy_takes_no_tails_place() {
    let mut replica = Replica::new(TopicSettings::default());
    replica.fill(500, 0);
    let tail = replica.log.truncate(Offset(300), Offset(0), LeaderEpoch(1), NotInLeader).unwrap().unwrap();
    replica.log.restart_at(Default::default(), Offset(0), LeaderEpoch(1), TruncationCause::FullCopy).unwrap();
    let kept: Vec<_> = replica.storage.unreported().iter().map(|cut| cut.truncation.kept_at.is_some()).collect();
    assert_eq!((kept, set_aside_records(&tail).len()), (vec![true, false], 200));
}

#[test]
fn a_blank_log_allocates_nothing_for_what_an_idle_replica_asks() {
    let Replica { mut log, directory: _directory, .. } = Replica::new(TopicSettings::default());
    let mut look = || {
        log.on_high_watermark(Offset(0));
        assert_eq!(log.expire_producers(NOW, std::time::Duration::ZERO), 0);
        assert_eq!(
            [log.staged_end(), log.flushed(), log.durable_start(), log.stable_offset(Offset(0))],
            [Offset(0); 4]
        );
        assert_eq!((log.retention_start(NOW, ALL), log.size(), log.unsaved_bytes()), (Offset(0), 0, 0));
        assert_eq!(log.known_restart_point(), Some(log.log_end()));
        assert!(log.damage().is_none() && log.begin_flush().is_none() && log.begin_checkpoint().is_none());
        assert!(!log.flush_required() && !log.warm_checkpoint_wanted() && !log.is_compacted());
    };
    // The first blank log of the process also allocates the defaults that all of them share.
    assert!(allocation_counter::measure(&mut look).bytes_total < 64);
}
