//! Losing the active controller.

use std::time::Duration;

use highwater_metadata::{NodeId, Reason};
use highwater_rpc::controller_link::CallError;

use crate::NEVER;
use crate::cluster::{Broker, Cluster, TIMEOUT, creation, until};

const ONLY_EVIDENCE: &[(&str, &str)] = &[("controller.quorum.fetch.timeout.ms", NEVER)];

/// Returns why the controller that is active now took over.
fn succession(broker: &Broker) -> Reason {
    broker.image().controller.as_ref().unwrap().cause.reason.clone()
}

#[test]
fn a_lone_voter_keeps_its_cluster_through_a_kill() {
    let mut cluster = Cluster::started(1, &[]);
    let broker = cluster.broker(10);
    broker.create("before", 1);
    let cluster_id = broker.image().cluster_id.clone();
    cluster.kill(1);
    cluster.start(1);
    broker.create("after", 1);
    let image = cluster.controller(1).image();
    assert!(image.topic_named("before").is_some() && cluster_id.is_some());
    assert_eq!(image.cluster_id, cluster_id);
    assert_eq!(image, broker.image());
}

#[test]
fn a_killed_leader_is_replaced_without_waiting_for_a_timeout() {
    let mut cluster = Cluster::started(3, ONLY_EVIDENCE);
    let broker = cluster.broker(10);
    for round in 0..5 {
        let leader = cluster.active();
        cluster.kill(leader);
        broker.create(&format!("topic-{round}"), 1);
        assert_eq!(succession(&broker), Reason::ControllerGone { previous: NodeId(leader) });
        cluster.start(leader);
        cluster.await_ready();
    }
    assert_eq!(broker.image().topics.len(), 5);
}

#[test]
fn a_stopping_leader_hands_over() {
    let mut cluster = Cluster::started(3, ONLY_EVIDENCE);
    let broker = cluster.broker(10);
    let leader = cluster.active();
    cluster.stop(leader);
    broker.create("after", 1);
    assert_eq!(succession(&broker), Reason::ControllerStopping { previous: NodeId(leader) });
}

#[test]
fn a_call_leaves_a_frozen_leader_for_its_successor() {
    let cluster = Cluster::started(3, &[]);
    let broker = cluster.broker(10);
    let leader = cluster.active();
    let frozen = cluster.running[&leader].1.freeze();
    broker.create("meanwhile", 1);
    assert!(matches!(succession(&broker), Reason::ControllerSilent { previous, .. } if previous == NodeId(leader)));
    let successor = broker.link.active_controller();
    assert_ne!(successor, Some(NodeId(leader)));

    drop(frozen);
    until("the old leader follows", || (cluster.controller(leader).image() == broker.image()).then_some(()));
    assert_eq!(broker.link.active_controller(), successor);
}

#[test]
fn a_follower_that_restarts_does_not_disturb_the_leader() {
    let mut cluster = Cluster::started(3, ONLY_EVIDENCE);
    let broker = cluster.broker(10);
    let leader = cluster.active();
    let follower = cluster.followers()[0];
    let term = cluster.controller(leader).status().term;
    for _ in 0..3 {
        cluster.kill(follower);
        cluster.start(follower);
        cluster.await_ready();
    }
    let link = broker.link.clone();
    let quorum = broker.process.run(async move { link.quorum(TIMEOUT).await }).unwrap();
    assert_eq!((quorum.leader, quorum.term), (NodeId(leader), term));
    assert_eq!(Vec::from_iter(quorum.voters.iter().chain(&quorum.observers).map(|it| it.id.0)), [1, 2, 3, 10]);
}

#[test]
fn a_leader_without_a_majority_answers_nothing_and_recovers_with_one() {
    let mut cluster = Cluster::started(3, &[]);
    let broker = cluster.broker(10);
    let leader = cluster.active();
    let followers = cluster.followers();
    followers.iter().for_each(|id| cluster.kill(*id));
    assert!(broker.call(creation("rehearsal", 1, true), Duration::from_secs(1)).is_err());
    until("it is no longer ready", || (!cluster.controller(leader).status().ready).then_some(()));
    cluster.start(followers[0]);
    broker.create("after", 1);
}

#[test]
fn a_failed_call_says_whether_it_may_have_been_applied() {
    let mut cluster = Cluster::started(1, &[]);
    let broker = cluster.broker(10);
    let frozen = cluster.running[&1].1.freeze();
    assert_eq!(broker.call(creation("sent", 1, false), Duration::from_millis(300)), Err(CallError::Unknown));
    drop(frozen);
    cluster.kill(1);
    until("the link notices", || broker.link.active_controller().is_none().then_some(()));
    assert_eq!(broker.call(creation("unsent", 1, false), Duration::from_millis(100)), Err(CallError::NotApplied));
}
