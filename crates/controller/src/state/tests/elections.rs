//! The order of candidates, and the reports of lost records.

use super::*;

/// Returns a cluster whose three replicas crashed together and have restarted.
fn all_unverified() -> Cluster {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.kill(&[1, 2, 3]);
    (1..=3).for_each(|id| cluster.start(id, Start::Crashed));
    assert_eq!(cluster.standing(), "offline, unverified 123");
    cluster
}

/// Returns a cluster in which the only complete replica is dead, and replicas 2 and 3 are behind.
fn only_stale_replicas() -> Cluster {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 1);
    cluster.alter_isr(&[], &[2, 3]);
    cluster.kill(&[1]);
    cluster
}

#[test]
fn the_last_replica_standing_does_not_lead_after_a_crash() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.kill_in_turn(&[3, 2, 1]);
    cluster.start(1, Start::Crashed);
    cluster.start(3, Start::Crashed);
    cluster.answer(1, 0, 50);
    cluster.answer(3, 0, 60);
    cluster.wait(5000);
    assert_eq!(cluster.standing(), "offline, eligible 2, unverified 1");
    cluster.start(2, Start::Crashed);
    cluster.answer(2, 0, 100);
    assert_eq!(cluster.standing(), "leader 2, isr 2, unverified 1");
}

#[test]
fn a_live_eligible_replica_leads_before_any_unverified_one() {
    let mut cluster = Cluster::with_partition(&[1, 2], 2);
    cluster.kill_in_turn(&[2, 1]);
    cluster.start(1, Start::Crashed);
    cluster.answer(1, 0, 500);
    cluster.resume(2);
    assert_eq!(cluster.standing(), "leader 2, isr 2, unverified 1");
    assert_eq!(cluster.partition().leadership().unwrap().election, Some(Election::Eligible));
}

#[test]
fn the_later_epoch_beats_the_longer_log() {
    let mut cluster = all_unverified();
    for (id, epoch, offset) in [(1, 0, 900), (2, 1, 20), (3, 1, 30)] {
        cluster.answer(id, epoch, offset);
    }
    assert_eq!(cluster.standing(), "leader 3, isr 3, unverified 12");
}

#[test]
fn enough_answers_elect_after_a_short_wait_for_the_rest() {
    let mut cluster = all_unverified();
    cluster.answer(1, 0, 10);
    cluster.answer(2, 0, 20);
    cluster.wait(950);
    assert_eq!(
        (cluster.partition().leader, cluster.controller_state.deadline()),
        (None, Some(MonotonicTime::from_millis(1000)))
    );
    cluster.wait(50);
    assert_eq!(cluster.standing(), "leader 2, isr 2, unverified 13");
}

#[test]
fn comparing_logs_leaves_nobody_eligible() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.kill(&[1, 2, 3]);
    for id in [1, 2] {
        cluster.start(id, Start::Crashed);
        cluster.answer(id, 0, 10);
    }
    assert_eq!(cluster.standing(), "offline, eligible 3, unverified 12");
    cluster.wait(1000);
    assert_eq!(cluster.standing(), "leader 1, isr 1, unverified 23");
}

#[test]
fn an_answer_is_void_after_a_restart_or_from_another_epoch() {
    let mut cluster = all_unverified();
    cluster.answer(1, 0, 99);
    cluster.start(1, Start::Crashed);
    let old = LogEndAnswer {
        partition: PARTITION,
        leader_epoch: LeaderEpoch(0),
        end: LogEnd::default(),
        has_lost_records: false,
    };
    succeeded(cluster.tell(3, BrokerRequest::LogEnds(vec![old])));
    cluster.answer(2, 0, 20);
    cluster.wait(2000);
    assert_eq!(cluster.partition().leader, None);
}

#[test]
fn unclean_election_set_later_takes_the_most_complete_live_log_and_tells_the_loss() {
    let mut cluster = only_stale_replicas();
    cluster.answer(2, 0, 10);
    cluster.answer(3, 0, 20);
    cluster.wait(5000);
    assert_eq!(cluster.standing(), "offline, eligible 1");
    succeeded(cluster.set(Some(TOPIC), "unclean.leader.election.enable", "true"));
    assert_eq!(cluster.standing(), "leader 3, isr 3");
    assert_eq!(cluster.partition().stale, ids(&[1, 2]));
    let loss = cluster.partition().loss().unwrap();
    assert_eq!((loss.kept, &loss.awaited, loss.cut), (Offset(20), &ids(&[1]), None));

    cluster.start(1, Start::Crashed);
    let from = Offset(20);
    let to = Offset(30);
    let epoch = Some(LeaderEpoch(0));
    let leader_epoch = LeaderEpoch(2);
    let cut = Truncation {
        partition: PARTITION,
        from,
        to,
        epoch,
        leader_epoch,
        committed: 8,
        kept_at: None,
        cause: Default::default(),
    };
    let events = cluster.image.history.latest();
    for _ in 0..2 {
        succeeded(cluster.tell(1, BrokerRequest::Report(vec![Report::Truncated(cut.clone())])));
    }
    assert_eq!(cluster.image.history.latest(), events + 1, "a repeated report is dropped");
    let loss = cluster.partition().loss().unwrap();
    assert_eq!((loss.awaited.len(), loss.cut), (0, Some(LostRange { from, to, committed: 8 })));
}

#[test]
fn an_unclean_election_waits_briefly_for_a_live_replica_that_has_not_answered() {
    let mut cluster = only_stale_replicas();
    succeeded(cluster.set(None, "unclean.leader.election.enable", "true"));
    cluster.answer(2, 0, 10);
    assert_eq!(cluster.partition().leader, None);
    cluster.wait(1000);
    assert_eq!(cluster.standing(), "leader 2, isr 2");
}

#[test]
fn an_operator_can_force_an_election_once_the_logs_are_known() {
    let mut cluster = only_stale_replicas();
    cluster.answer(2, 0, 10);
    assert_eq!(refused(cluster.elect(ElectionKind::Unclean)), RequestErrorKind::NotYet);
    cluster.answer(3, 0, 20);
    succeeded(cluster.elect(ElectionKind::Unclean));
    assert_eq!(cluster.standing(), "leader 3, isr 3");
    assert_eq!(refused(cluster.elect(ElectionKind::Unclean)), RequestErrorKind::ElectionNotNeeded);
    cluster.kill(&[2, 3]);
    assert_eq!(refused(cluster.elect(ElectionKind::Unclean)), RequestErrorKind::NoLiveReplica);
}

#[test]
fn a_partition_starts_empty_only_when_every_replica_has_new_storage() {
    let mut cluster = Cluster::with_partition(&[1, 2], 1);
    cluster.kill_in_turn(&[2, 1]);
    cluster.start(1, Start::Wiped);
    cluster.answer(1, 0, 0);
    cluster.wait(5000);
    assert_eq!(cluster.standing(), "offline");
    cluster.start(2, Start::Wiped);
    cluster.answer(2, 0, 0);
    assert_eq!(cluster.standing(), "leader 1, isr 1");
    assert!(cluster.last_event().contains("every replica has new storage, so the records are lost"));
    assert!(cluster.partition().loss().is_some());
}

#[test]
fn the_preferred_leader_returns_on_request_once_it_is_in_sync() {
    let mut cluster = Cluster::with_partition(&[1, 2], 1);
    assert_eq!(refused(cluster.elect(ElectionKind::Preferred)), RequestErrorKind::ElectionNotNeeded);
    cluster.start(1, Start::Clean);
    assert_eq!(refused(cluster.elect(ElectionKind::Preferred)), RequestErrorKind::PreferredLeaderNotAvailable);
    cluster.alter_isr(&[1], &[]);
    succeeded(cluster.elect(ElectionKind::Preferred));
    assert_eq!(cluster.standing(), "leader 1, isr 12");
}

#[test]
fn the_preferred_leader_returns_by_itself_unless_that_is_turned_off() {
    for (enable, leader) in [("true", 1), ("false", 2)] {
        let settings = [("auto.leader.rebalance.enable", enable), ("leader.imbalance.check.interval.seconds", "5")];
        let mut cluster = Cluster::configured(2, &settings);
        let topic = NewTopic { id: TOPIC, assignment: vec![ids(&[1, 2])], ..cluster.topic("t") };
        succeeded(cluster.create(topic));
        cluster.start(1, Start::Clean);
        cluster.alter_isr(&[1], &[]);
        cluster.wait(4950);
        assert_eq!(cluster.partition().leader, Some(NodeId(2)));
        cluster.wait(50);
        assert_eq!(cluster.partition().leader, Some(NodeId(leader)));
    }
}

#[test]
fn a_damaged_log_wins_a_comparison_only_once_it_is_repaired() {
    for (repaired, standing) in [(false, "leader 2, isr 2, unverified 13"), (true, "leader 1, isr 1, unverified 23")] {
        let mut cluster = all_unverified();
        cluster.fault(1, Some(Fault::Damaged { from: Offset(3), to: Offset(4) }));
        [(1, 30), (2, 20), (3, 10)].into_iter().for_each(|(id, end)| cluster.answer(id, 0, end));
        cluster.wait(4000);
        assert_eq!(cluster.partition().leader, None);
        if repaired {
            cluster.fault(1, None);
        }
        cluster.wait(1000);
        assert_eq!(cluster.standing(), standing);
    }
}

#[test]
fn a_log_with_a_later_epoch_than_the_partitions_has_the_logs_compared() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.answer(2, 7, 20);
    assert_eq!((&*cluster.standing(), cluster.partition().leader_epoch), ("offline, unverified 123", LeaderEpoch(8)));
    [(1, 0, 30), (2, 7, 20), (3, 7, 15)].into_iter().for_each(|(id, epoch, end)| cluster.answer(id, epoch, end));
    assert_eq!(cluster.standing(), "leader 2, isr 2, unverified 13");
}

#[test]
fn a_log_that_is_known_to_have_lost_records_does_not_lead_before_the_others_answer() {
    let mut cluster = Cluster::with_partition(&[1, 2], 1);
    cluster.kill(&[1, 2]);
    cluster.start(1, Start::Crashed);
    let leader_epoch = cluster.partition().leader_epoch;
    let end = LogEnd::default();
    let answer = LogEndAnswer { partition: PARTITION, leader_epoch, end, has_lost_records: true };
    succeeded(cluster.tell(1, BrokerRequest::LogEnds(vec![answer])));
    cluster.wait(10_000);
    assert_eq!(cluster.partition().leader, None);
    cluster.start(2, Start::Crashed);
    cluster.answer(2, 0, 20);
    assert_eq!(cluster.partition().leader, Some(NodeId(2)));
}
