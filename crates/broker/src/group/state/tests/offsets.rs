//! Who may commit, and when offsets go.

use super::*;

fn delete_offset(topic: &str) -> GroupRequest {
    GroupRequest::DeleteOffsets(vec![(topic.into(), vec![0])])
}

#[test]
fn only_a_member_of_the_current_generation_commits_to_a_group_with_members() {
    let mut rig = Rig::new(&[]);
    assert_eq!(rig.commit(&Client { generation: 1, ..Client::new() }, "a", 1), Err(IllegalGeneration));
    assert_eq!(rig.commit(&Client::new(), "a", 2), Ok(()), "a simple consumer needs no membership");
    let [mut member] = rig.form([Client::new()]);
    assert_eq!(rig.commit(&Client::new(), "a", 3), Err(UnknownMemberId));
    assert_eq!(rig.commit(&Client { generation: 9, ..member.clone() }, "a", 4), Err(IllegalGeneration));
    assert_eq!(rig.offset("a"), Some(2));

    rig.send(Client::new().join());
    assert_eq!(rig.commit(&member, "a", 5), Ok(()), "it commits as it gives its partitions up");
    let join = rig.send(member.join());
    rig.joined(&mut member, join);
    assert_eq!(rig.commit(&member, "a", 6), Err(RebalanceInProgress));
    assert_eq!((rig.offset("a"), rig.offset("b")), (Some(5), None));
}

#[test]
fn each_partition_of_a_commit_has_its_own_result() {
    let mut rig = Rig::new(&[("offset.metadata.max.bytes", "4")]);
    let partitions = vec![(0, position(1, "four")), (1, position(1, "five!")), (100, position(1, ""))];
    let topics = vec![("a".into(), partitions), ("missing".into(), vec![(0, position(1, ""))])];
    let outcome = rig.ask(GroupRequest::Commit(Commit { topics, ..Client::new().commit_fields("a", 0) }));
    let unknown = Err(UnknownTopicOrPartition);
    assert_eq!(outcome, each([Ok(()), Err(OffsetMetadataTooLarge), unknown, unknown]));
    let only = GroupOffset { group: "group".into(), topic: "a".into(), partition: 0, offset: Offset(1) };
    assert_eq!(rig.all_offsets(), [only]);
}

#[test]
fn a_sample_of_the_offsets_takes_whole_topics_and_counts_the_rest() {
    let mut rig = Rig::new(&[]);
    let topics = ["a", "b"].map(|topic| (topic.into(), vec![(0, position(1, "")), (1, position(1, ""))])).into();
    rig.ask(GroupRequest::Commit(Commit { topics, ..Client::new().commit_fields("a", 0) })).unwrap();
    let count = |with_members, without_members| SubscriptionCount { with_members, without_members };
    let sample = rig.manager.offsets(count(0, 1));
    assert_eq!((sample.offsets.as_slice(), sample.left_out), (&rig.all_offsets()[..2], count(0, 1)));
    rig.form([Client::new()]);
    let sample = rig.manager.offsets(count(0, 1));
    assert_eq!((sample.offsets.len(), sample.left_out), (0, count(2, 0)));
}

#[test]
fn a_commit_that_would_swell_in_the_log_is_refused() {
    let mut rig = Rig::new(&[]);
    rig.group = "g".repeat(30_000).into();
    let topics = vec![("a".into(), vec![(0, position(1, "")); 1000])];
    let commit = Commit { topics, ..Client::new().commit_fields("a", 0) };
    assert_eq!(rig.ask(GroupRequest::Commit(commit)), Err(InvalidCommitOffsetSize));
    assert!(rig.log.is_empty());
}

#[test]
fn a_simple_consumers_offsets_expire_one_by_one_and_the_group_with_the_last() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.pass(5 * MINUTE);
    rig.commit(&Client::new(), "b", 2).unwrap();
    rig.pass(5 * MINUTE - 1);
    assert_eq!(rig.offset("a"), Some(1));
    rig.pass(1);
    assert_eq!((rig.offset("a"), rig.offset("b")), (None, Some(2)));
    rig.pass(5 * MINUTE);
    assert_eq!(rig.manager.list(), []);
}

#[test]
fn a_subscribed_topics_offsets_expire_only_after_the_group_has_been_empty() {
    let mut rig = Rig::new(&[]);
    let [member] = rig.form([Client::new()]);
    rig.commit(&member, "a", 1).unwrap();
    rig.commit(&member, "b", 2).unwrap();
    rig.pass_with(11 * MINUTE, &[&member]);
    assert_eq!((rig.offset("a"), rig.offset("b")), (Some(1), None));

    rig.send(member.leave());
    rig.pass(9 * MINUTE);
    rig.fail_over();
    assert_eq!(rig.offset("a"), Some(1));
    rig.pass(MINUTE);
    assert_eq!((rig.offset("a"), rig.standing()), (None, ("Dead", 0)));
}

#[test]
fn an_old_clients_own_retention_is_honoured() {
    let mut rig = Rig::new(&[]);
    let retention = Some(Duration::from_millis(30 * MINUTE));
    rig.send(GroupRequest::Commit(Commit { retention, ..Client::new().commit_fields("a", 1) }));
    rig.fail_over();
    rig.pass(29 * MINUTE);
    assert_eq!(rig.offset("a"), Some(1));
    rig.pass(MINUTE);
    assert_eq!(rig.offset("a"), None);
}

#[test]
fn expiry_does_not_delete_a_commit_that_is_on_its_way() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.pass(10 * MINUTE - 1);
    rig.set_replicas(Replicas::Stalled);
    let commit = rig.send(Client::new().commit("a", 2));
    rig.pass(1);
    rig.set_replicas(Replicas::InStep);
    assert_eq!((rig.reply(commit), rig.offset("a")), (each([Ok(())]), Some(2)));
}

#[test]
fn a_deleted_topics_offsets_are_hidden_at_once_and_then_deleted() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.commit(&Client::new(), "b", 2).unwrap();
    rig.set_replicas(Replicas::Stalled);
    rig.set_topics(&[("b", 2)], &[1]);
    assert_eq!((rig.offset("a"), rig.all_offsets().len()), (None, 1));

    // Only a tombstone keeps it from showing under the old id.
    rig.image = image(&[("a", 1), ("b", 2)]);
    rig.fail_over();
    assert_eq!((rig.offset("a"), rig.offset("b")), (None, Some(2)));
}

#[test]
fn a_topic_that_was_replaced_while_no_coordinator_looked_starts_without_offsets() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.image = image(&[("a", 7)]);
    Arc::make_mut(&mut rig.image).deleted_topics.insert(TopicId(Uuid::from_u128(1)));
    rig.fail_over();
    assert_eq!((rig.offset("a"), rig.standing()), (None, ("Dead", 0)));
    rig.commit(&Client::new(), "a", 2).unwrap();
    assert_eq!(rig.offset("a"), Some(2));
}

#[test]
fn offsets_outlive_an_image_that_merely_lacks_their_topic() {
    let mut rig = Rig::new(&[]);
    let [member] = rig.form([Client::new()]);
    rig.commit(&member, "a", 1).unwrap();
    rig.commit(&member, "b", 2).unwrap();
    rig.set_topics(&[], &[]);
    rig.fail_over();
    assert_eq!((rig.offset("a"), rig.offset("b")), (Some(1), Some(2)));

    rig.pass_with(11 * MINUTE, &[&member]);
    rig.set_topics(&[("a", 1), ("b", 2)], &[]);
    assert_eq!((rig.offset("a"), rig.offset("b")), (Some(1), None), "only what no member reads expires");
}

#[test]
fn another_topic_of_the_same_name_hides_offsets_and_does_not_delete_them() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.set_topics(&[("a", 7)], &[]);
    rig.fail_over();
    assert_eq!(rig.offset("a"), None);
    assert_eq!(
        rig.ask(GroupRequest::Fetch { topics: None, stable: false, member: None }),
        Ok(GroupResponse::Offsets(vec![]))
    );
    rig.set_topics(&[("a", 1)], &[]);
    assert_eq!(rig.offset("a"), Some(1));
}

#[test]
fn a_sweep_goes_in_steps_and_is_repeated_if_its_tombstones_are_refused() {
    let mut rig = Rig::new(&[("offsets.retention.check.interval.ms", "600000")]);
    for number in 0..1000 {
        rig.group = format!("group-{number}").into();
        rig.commit(&Client::new(), "a", 1).unwrap();
    }
    rig.set_replicas(Replicas::TooFew);
    rig.set_topics(&[], &[1]);
    rig.pass(1000);
    rig.set_replicas(Replicas::InStep);
    rig.pass(9000);
    assert_eq!(rig.manager.list().len(), 1000 - EXPIRY_STEP_GROUPS);
    rig.pass(1000);
    assert_eq!(rig.manager.list(), []);
}

#[test]
fn offsets_are_deleted_unless_a_member_reads_their_topic() {
    let mut rig = Rig::new(&[]);
    assert_eq!(rig.ask(delete_offset("a")), Err(GroupIdNotFound));
    let [member] = rig.form([Client::new()]);
    rig.commit(&member, "a", 1).unwrap();
    rig.commit(&member, "b", 2).unwrap();
    assert_eq!(rig.ask(delete_offset("a")), each([Err(GroupSubscribedToTopic)]));
    assert_eq!(rig.ask(delete_offset("missing")), each([Err(UnknownTopicOrPartition)]));
    assert_eq!(rig.ask(delete_offset("b")), each([Ok(())]));
    assert_eq!((rig.offset("a"), rig.offset("b")), (Some(1), None));

    rig.group = "workers".into();
    rig.send(GroupRequest::Join(Join { protocol_type: "connect".into(), ..Client::new().join_fields() }));
    assert_eq!(rig.ask(delete_offset("b")), Err(NonEmptyGroup));
}

#[test]
fn deleting_an_empty_group_takes_its_offsets_with_it_even_those_on_their_way() {
    let mut rig = Rig::new(&[]);
    assert_eq!(rig.ask(GroupRequest::Delete), Err(GroupIdNotFound));
    let [member] = rig.form([Client::new()]);
    rig.commit(&member, "a", 1).unwrap();
    assert_eq!(rig.ask(GroupRequest::Delete), Err(NonEmptyGroup));
    rig.send(member.leave());

    rig.set_replicas(Replicas::Stalled);
    rig.send(Client::new().commit("b", 2));
    let delete = rig.send(GroupRequest::Delete);
    assert_eq!(rig.ask(Client::new().join()), Err(CoordinatorNotAvailable));
    assert_eq!(rig.offset("a"), Some(1));
    rig.set_replicas(Replicas::InStep);
    assert_eq!((rig.reply(delete), rig.manager.list()), (Ok(GroupResponse::Done), vec![]));
    rig.fail_over();
    assert_eq!(rig.manager.list(), []);
}

#[test]
fn the_tombstones_of_a_large_group_are_split_into_batches() {
    let mut rig = Rig::new(&[]);
    rig.group = "g".repeat(30_000).into();
    let topics = vec![("a".into(), (0..100).map(|partition| (partition, position(1, ""))).collect())];
    rig.send(GroupRequest::Commit(Commit { topics, ..Client::new().commit_fields("a", 0) }));
    assert_eq!(rig.ask(GroupRequest::Delete), Ok(GroupResponse::Done));
    assert!(rig.log.len() > 5 && rig.log[1..].iter().all(|batch| batch.len() < 1 << 20));
    rig.fail_over();
    assert_eq!(rig.manager.list(), []);
}
