//! Registration, fencing and controlled shutdown.

use super::*;

#[test]
fn a_registration_is_fenced_until_its_broker_has_applied_it() {
    let mut cluster = Cluster::new(0);
    let process = cluster.process(1, Start::Wiped);
    let reply = cluster.register(process.clone());
    assert_eq!(cluster.register(process.clone()), reply);
    let applied = MetadataOffset(cluster.image.position.0 - 1);
    cluster.controller_state.handle_heartbeat(
        &Heartbeat { id: process.id, incarnation: process.incarnation, applied, ..Heartbeat::default() },
        cluster.now,
    );
    cluster.poll();
    assert_eq!(cluster.broker(1).state, BrokerState::Fenced);
    cluster.beat();
    assert_eq!(cluster.broker(1).state, BrokerState::Active);
}

#[test]
fn silence_fences_after_the_session_and_not_before() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.set_beating(1, false);
    cluster.wait(2950);
    assert_eq!(cluster.controller_state.deadline(), Some(MonotonicTime::from_millis(3000)));
    assert_eq!(cluster.standing(), "leader 1, isr 123");
    cluster.wait(50);
    assert_eq!(
        cluster.last_event(),
        "t/0: leader 1 -> 2 in epoch 1, ISR [1, 2, 3] -> [2, 3], because broker 1 was silent for 3.0 s; \
         broker 2 leads as it was in sync"
    );
    cluster.resume(1);
    assert_eq!(cluster.broker(1).state, BrokerState::Active);
    assert_eq!(cluster.standing(), "leader 2, isr 23");
}

#[test]
fn a_closed_connection_fences_only_a_broker_that_stays_away() {
    let mut cluster = Cluster::new(2);
    for id in [1, 2] {
        let incarnation = cluster.set_beating(id, id == 2);
        cluster.controller_state.connection_closed(NodeId(id), incarnation, cluster.now);
    }
    cluster.wait(100);
    assert_eq!(cluster.broker(1).cause.reason, Reason::Disconnected { broker: NodeId(1), millis: 100 });
    assert_eq!(cluster.broker(2).state, BrokerState::Active);
}

#[test]
fn a_new_active_controller_starts_no_new_session_for_a_silent_broker() {
    let mut cluster = Cluster::new(2);
    cluster.controller_state.deactivate();
    cluster.set_beating(1, false);
    cluster.wait(2500);
    cluster.controller_state.activate(2, Reason::ControllerGone { previous: NodeId(1) }, cluster.now);
    cluster.wait(500);
    assert_eq!(cluster.broker(1).state, BrokerState::Fenced);
    assert_eq!(cluster.image.controller.as_ref().unwrap().term, 2);
}

#[test]
fn a_controller_that_was_cut_off_fences_nobody_for_that_time() {
    let mut cluster = Cluster::new(1);
    cluster.set_beating(1, false);
    cluster.now = MonotonicTime::from_millis(60_000);
    cluster.controller_state.reset_session_timers(cluster.now);
    cluster.wait(2950);
    assert_eq!(cluster.broker(1).state, BrokerState::Active);
    cluster.wait(50);
    assert_eq!(cluster.broker(1).state, BrokerState::Fenced);
}

#[test]
fn a_longer_session_in_the_brokers_own_configuration_counts() {
    let mut cluster = Cluster::new(0);
    let overrides = overrides(&[("broker.session.timeout.ms", "9000")]);
    cluster.start_with(1, Start::Wiped, BrokerInfo { overrides, ..BrokerInfo::default() });
    assert_eq!(cluster.controller_state.deadline(), Some(MonotonicTime::from_millis(9000)));
}

#[test]
fn one_failure_is_one_entry_however_many_partitions_it_moves() {
    let mut cluster = Cluster::new(3);
    let topic = NewTopic { partitions: Some(3000), replication_factor: Some(3), ..cluster.topic("big") };
    succeeded(cluster.create(topic));
    let before = cluster.image.position;
    cluster.kill(&[1]);
    cluster.wait(200);
    assert_eq!(cluster.image.position.0, before.0 + 1);
    let led_by = |id| cluster.image.partitions().filter(|(_, it)| it.leader == Some(NodeId(id))).count();
    assert_eq!([led_by(2), led_by(3)], [1500, 1500]);
    assert!(cluster.last_event().starts_with("topic big: 2744 partitions changed"), "{}", cluster.last_event());
}

#[test]
fn a_second_live_process_with_the_same_id_is_refused() {
    let mut cluster = Cluster::new(1);
    let second = Request::Register(cluster.process(1, Start::Wiped));
    assert_eq!(refused(cluster.ask(second.clone())), RequestErrorKind::NotYet);
    cluster.wait(500);
    assert_eq!(refused(cluster.ask(second)), RequestErrorKind::DuplicateBroker);
}

#[test]
fn a_replacement_for_a_silent_broker_waits_out_its_session() {
    let mut cluster = Cluster::new(1);
    let replacement = cluster.process(1, Start::Wiped);
    assert_eq!(refused(cluster.register(replacement.clone())), RequestErrorKind::NotYet);
    cluster.wait(3000);
    assert_eq!(cluster.register(replacement), Reply::Registered(BrokerEpoch(2)));
}

#[test]
fn the_same_storage_takes_over_at_once_and_a_late_request_does_not_undo_that() {
    let mut cluster = Cluster::with_partition(&[1], 1);
    let old = cluster.processes[&1].0.clone();
    let old_epoch = cluster.broker(1).epoch;
    cluster.start(1, Start::Clean);
    assert_eq!((cluster.standing().as_str(), cluster.partition().leader_epoch), ("leader 1, isr 1", LeaderEpoch(2)));
    assert_eq!(refused(cluster.ask(Request::Register(old))), RequestErrorKind::DuplicateBroker);
    let late = Request::Broker { id: NodeId(1), epoch: old_epoch, request: BrokerRequest::Stop };
    assert_eq!(refused(cluster.ask(late)), RequestErrorKind::StaleBroker);
}

#[test]
fn a_broker_of_another_cluster_is_refused() {
    let mut cluster = Cluster::new(1);
    let stranger = RegistrationRequest { cluster_id: Some("other".into()), ..cluster.process(2, Start::Wiped) };
    assert_eq!(refused(cluster.ask(Request::Register(stranger))), RequestErrorKind::OtherCluster);
}

#[test]
fn a_whole_cluster_stops_and_starts_without_comparing_logs() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    for (id, standing) in [(1, "leader 2, isr 23"), (2, "leader 3, isr 3, eligible 2"), (3, "offline, eligible 23")] {
        succeeded(cluster.tell(id, BrokerRequest::Stop));
        cluster.beat();
        assert_eq!(cluster.standing(), standing);
    }
    cluster.restart_controller_after_blackout();
    cluster.start(2, Start::Clean);
    assert_eq!(cluster.standing(), "leader 2, isr 2, eligible 3");
}

#[test]
fn a_new_controller_removes_the_silent_and_the_restarted_together() {
    let mut cluster = Cluster::with_partition(&[1, 2, 3], 2);
    cluster.restart_controller_after_blackout();
    for id in [2, 3] {
        let process = cluster.process(id, Start::Crashed);
        assert_eq!(refused(cluster.register(process)), RequestErrorKind::NotYet);
        cluster.wait(1000);
    }
    assert_eq!(cluster.standing(), "leader 1, isr 123");
    cluster.wait(1100);
    assert_eq!(cluster.standing(), "offline, eligible 1, unverified 23");
    let absence = |id| cluster.partition().absence(NodeId(id)).unwrap().reason.to_string();
    assert_eq!(absence(1), "broker 1 was silent for 3.0 s");
    assert_eq!(absence(3), "broker 3 restarted after a crash and may have lost its latest writes");
}

#[test]
fn the_hold_ends_as_soon_as_everybody_is_accounted_for() {
    let mut cluster = Cluster::new(2);
    cluster.restart_controller_after_blackout();
    let [first, second] = [1, 2].map(|id| cluster.process(id, Start::Crashed));
    assert_eq!(refused(cluster.register(first.clone())), RequestErrorKind::NotYet);
    assert_eq!(cluster.register(second), Reply::Registered(BrokerEpoch(4)));
    assert_eq!(cluster.register(first), Reply::Registered(BrokerEpoch(3)));
}

#[test]
fn producer_ids_are_never_reused() {
    let mut cluster = Cluster::new(2);
    assert_eq!(
        cluster.tell(1, BrokerRequest::AllocateProducerIds),
        Reply::ProducerIds { first: ProducerId(0), count: 1000 }
    );
    cluster.restart_controller_after_blackout();
    assert_eq!(
        cluster.tell(2, BrokerRequest::AllocateProducerIds),
        Reply::ProducerIds { first: ProducerId(1000), count: 1000 }
    );
}
