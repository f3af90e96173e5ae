//! What is answered when replicas are slow or gone, and what the next coordinator finds in the log.

use super::*;

#[test]
fn a_commit_is_neither_acknowledged_nor_visible_until_it_is_committed() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.set_replicas(Replicas::Stalled);
    let commit = rig.send(Client::new().commit("a", 2));
    assert!(rig.waits(commit));
    assert_eq!(
        (rig.offset("a"), rig.fetch("a", true), rig.fetch("b", true)),
        (Some(1), Err(UnstableOffsetCommit), Ok(None))
    );
    rig.set_replicas(Replicas::InStep);
    assert_eq!((rig.reply(commit), rig.offset("a")), (each([Ok(())]), Some(2)));
}

#[test]
fn a_commit_that_timed_out_counts_if_it_commits_later() {
    let mut rig = Rig::new(&[]);
    rig.set_replicas(Replicas::Stalled);
    let commit = rig.send(Client::new().commit("a", 1));
    rig.pass(5000);
    assert_eq!((rig.reply(commit), rig.offset("a")), (Err(CoordinatorNotAvailable), None));
    rig.set_replicas(Replicas::InStep);
    assert_eq!(rig.offset("a"), Some(1), "as the next coordinator would say");
}

#[test]
fn a_refused_write_changes_nothing() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.set_replicas(Replicas::TooFew);
    assert_eq!(rig.commit(&Client::new(), "a", 2), Err(CoordinatorNotAvailable));
    assert_eq!(rig.ask(GroupRequest::Delete), Err(CoordinatorNotAvailable));
    rig.set_replicas(Replicas::InStep);
    assert_eq!(rig.offset("a"), Some(1));
    assert_eq!(rig.commit(&Client::new(), "a", 3), Ok(()));
}

#[test]
fn writes_are_refused_while_too_many_wait_for_their_replicas() {
    let mut rig = Rig::new(&[("group.memory.max.bytes", "1000000000")]);
    rig.set_replicas(Replicas::Stalled);
    let topics = vec![("a".into(), vec![(0, position(1, &"m".repeat(4000))); 1000])];
    let commit = GroupRequest::Commit(Commit { topics, ..Client::new().commit_fields("a", 0) });
    let last_request_id: Vec<_> = (0..8).map(|_| rig.send(commit.clone())).collect();
    assert_eq!((rig.log.len(), rig.reply(last_request_id[7])), (5, Err(CoordinatorNotAvailable)));
    rig.set_replicas(Replicas::InStep);
    assert_eq!(rig.commit(&Client::new(), "a", 2), Ok(()));
}

#[test]
fn nobody_learns_an_assignment_that_was_not_stored() {
    let mut rig = Rig::new(&[]);
    let mut member = Client::new();
    let join = rig.send(member.join());
    rig.joined(&mut member, join);
    rig.set_replicas(Replicas::Stalled);
    let sync = rig.send(member.sync(&[&member]));
    assert!(rig.waits(sync));
    rig.pass(5000);
    assert_eq!(rig.reply(sync), Err(CoordinatorNotAvailable));
    rig.set_replicas(Replicas::InStep);
    assert_eq!(rig.heartbeat(&member), Err(RebalanceInProgress));
    rig.send(member.join());
    assert_eq!(rig.causes[1], Reason::AssignmentsNotStored);
}

#[test]
fn the_next_coordinator_has_the_same_members_and_offsets_and_starts_their_sessions_afresh() {
    let mut rig = Rig::new(&[]);
    let [dynamic, fixed] = rig.form([Client::new(), Client::instance("two")]);
    rig.commit(&dynamic, "a", 42).unwrap();
    let before = (rig.describe(), rig.fetch("a", false));
    rig.pass(SESSION - 1);
    rig.fail_over();
    rig.pass(SESSION - 1);
    assert_eq!((rig.describe(), rig.fetch("a", false)), before);
    assert_eq!(rig.heartbeat(&fixed), Ok(GroupResponse::Done));
    rig.pass(1);
    assert_eq!(rig.heartbeat(&dynamic), Err(UnknownMemberId));
}

#[test]
fn a_coordinator_in_doubt_answers_nothing_until_a_new_write_commits() {
    let mut rig = Rig::new(&[]);
    let [member] = rig.form([Client::new()]);
    rig.set_replicas(Replicas::Stalled);
    rig.send(member.commit("a", 1));
    let before = Offset(rig.log.len() as i64);
    rig.manager.require_leadership_check(at(rig.millis));
    rig.run();
    rig.manager.handle_high_watermark(before, at(rig.millis));
    assert_eq!(rig.fetch("a", false), Err(CoordinatorLoadInProgress), "an older write proves nothing");
    assert_eq!(rig.commit(&member, "a", 2), Err(CoordinatorLoadInProgress));
    rig.pass(3000);
    assert_eq!(rig.heartbeat(&member), Err(NotCoordinator));
    assert_eq!(rig.commit(&member, "a", 2), Err(NotCoordinator));

    rig.replicas = Replicas::TooFew;
    rig.manager.require_leadership_check(at(rig.millis));
    rig.pass(2 * SESSION);
    rig.replicas = Replicas::InStep;
    rig.pass(500);
    assert_eq!((rig.heartbeat(&member), rig.offset("a")), (Ok(GroupResponse::Done), Some(1)));
    rig.fail_over();
    assert_eq!(rig.manager.list().len(), 1);
}

#[test]
fn records_are_in_kafkas_formats() {
    let mut rig = Rig::new(&[]);
    rig.group = "g".into();
    let [member] = rig.form([Client::instance("i")]);
    rig.commit(&member, "a", 42).unwrap();
    let record = |index: usize| {
        let record = highwater_wire::batch::records(&rig.log[index], usize::MAX).unwrap().next().unwrap().unwrap();
        (record.key.unwrap().to_vec(), record.value.unwrap().to_vec())
    };
    let time = &1_000_000_i64.to_be_bytes()[..];
    let id = &[&[0, 38], member.identity.id.as_bytes()].concat()[..];
    let group_metadata: [&[u8]; 11] = [
        b"\0\x03\0\x08consumer\0\0\0\x01\0\x05range",
        id,
        time,
        b"\0\0\0\x01",
        id,
        b"\0\x01i\0\x06client\0\x0a/127.0.0.1",
        b"\0\0\x75\x30\0\0\x27\x10",
        b"\0\0\0\x09",
        &member.subscription(),
        b"\0\0",
        id,
    ];
    assert_eq!(record(0), (b"\0\x02\0\x01g".to_vec(), group_metadata.concat()));
    let offset = [&b"\0\x03\0\0\0\0\0\0\0\x2a\0\0\0\x03\0\x04note"[..], time].concat();
    assert_eq!(record(1), (b"\0\x01\0\x01g\0\x01a\0\0\0\0".to_vec(), offset));
}

#[test]
fn a_record_that_is_cut_off_is_skipped() {
    let mut rig = Rig::new(&[]);
    let [member] = rig.form([Client::new()]);
    rig.commit(&member, "a", 42).unwrap();
    for batch in rig.log.iter().flat_map(|bytes| batches(bytes)) {
        let payload = batch.unwrap().payload(usize::MAX).unwrap();
        let mut record = payload.records().next().unwrap().unwrap();
        while let Some([shorter @ .., _]) = record.value {
            record.value = Some(shorter);
            assert!(!Loader::default().replay(&record, None));
        }
    }
}
