//! Snapshots, large entries, and voters whose store is lost or wrong.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use highwater_controller::ControllerError;
use highwater_metadata::{NodeId, Reason};

use crate::NEVER;
use crate::cluster::{Broker, Cluster, stays, until};

const FREQUENT_SNAPSHOTS: (&str, &str) = ("metadata.log.max.entries.between.snapshots", "10");
const LONG_SESSIONS: (&str, &str) = ("broker.session.timeout.ms", NEVER);

fn await_copy(cluster: &Cluster, id: i32, broker: &Broker) {
    until("the voter has the broker's image", || (cluster.controller(id).image() == broker.image()).then_some(()));
}

fn await_snapshot(cluster: &Cluster, id: i32) {
    until("a snapshot", || cluster.path(id).join("controller/snapshot").exists().then_some(()));
}

#[test]
fn a_voter_and_a_broker_that_are_behind_the_purged_log_catch_up() {
    let mut cluster = Cluster::started(3, &[FREQUENT_SNAPSHOTS, LONG_SESSIONS]);
    let broker = cluster.broker(10);
    let sleeper = cluster.broker(11);
    let absent = cluster.followers()[0];
    cluster.kill(absent);
    let frozen = sleeper.process.freeze();
    (0..40).for_each(|number| broker.create(&format!("topic-{number}"), 2));

    // The restart ends the sleeper's stream, and has the others rebuild their images from snapshot and log.
    let others = Vec::from_iter(cluster.running.keys().copied());
    others.iter().for_each(|id| cluster.kill(*id));
    (1..=3).for_each(|id| cluster.start(id));
    drop(frozen);
    broker.create("last", 1);
    (1..=3).for_each(|id| await_copy(&cluster, id, &broker));
    sleeper.await_image("it has caught up", |image| *image == *broker.image());
    assert_eq!(sleeper.image().topics.len(), 41);
}

#[test]
fn an_image_shares_what_an_entry_left_unchanged() {
    let cluster = Cluster::started(1, &[]);
    let broker = cluster.broker(10);
    broker.create("first", 3);
    let before = broker.image();
    broker.create("second", 3);
    assert!(Arc::ptr_eq(before.topic_named("first").unwrap(), broker.image().topic_named("first").unwrap()));
}

#[test]
fn thirty_thousand_partitions_fit_in_an_entry_and_in_a_snapshot() {
    let snapshots = ("metadata.log.max.record.bytes.between.snapshots", "30000");
    let mut cluster = Cluster::started(3, &[snapshots, LONG_SESSIONS]);
    let broker = cluster.broker(10);
    broker.create("large", 30_000);
    (0..10).for_each(|number| broker.create(&format!("small-{number}"), 1));
    let leader = cluster.active();
    let follower = cluster.followers()[0];
    await_snapshot(&cluster, leader);
    cluster.wipe(follower);
    cluster.start(follower);
    await_snapshot(&cluster, follower);
    let latecomer = cluster.broker(11);
    await_copy(&cluster, follower, &latecomer);
    assert_eq!(latecomer.image().topic_named("large").unwrap().partitions.len(), 30_000);
}

#[test]
fn a_wiped_leader_refills_and_then_votes_again() {
    let mut cluster = Cluster::started(3, &[]);
    let broker = cluster.broker(10);
    broker.create("before", 1);
    let wiped = cluster.active();
    cluster.wipe(wiped);
    cluster.start(wiped);
    cluster.await_ready();
    let other = (1..=3).find(|id| *id != wiped).unwrap();
    cluster.kill(other);
    broker.create("after", 1);
    await_copy(&cluster, wiped, &broker);
    assert_eq!(broker.image().topics.len(), 2);
}

#[test]
fn a_wiped_voter_does_not_elect_one_that_missed_a_committed_entry() {
    let mut cluster = Cluster::started(3, &[]);
    let broker = cluster.broker(10);
    let leader = cluster.active();
    let followers = cluster.followers();
    let stale = followers[0];
    let wiped = followers[1];
    cluster.kill(stale);
    broker.create("on-two-voters", 1);
    cluster.kill(leader);
    cluster.wipe(wiped);
    cluster.start(stale);
    cluster.start(wiped);
    let leaderless = || [stale, wiped].iter().all(|id| cluster.controller(*id).status().leader.is_none());
    stays("the two elect nobody", Duration::from_secs(5), leaderless);

    cluster.start(leader);
    broker.create("after", 1);
    (1..=3).for_each(|id| await_copy(&cluster, id, &broker));
    assert!(cluster.controller(stale).image().topic_named("on-two-voters").is_some());
}

#[test]
fn a_second_cluster_is_refused_by_the_voter_that_has_the_first() {
    let mut cluster = Cluster::new(3, &[]);
    (1..=3).for_each(|id| cluster.directory(id).join("same").unwrap());
    [1, 2].into_iter().for_each(|id| cluster.start(id));
    let broker = cluster.broker(10);
    broker.create("first", 1);
    await_copy(&cluster, 1, &broker);
    drop(broker);
    cluster.stop(1);
    cluster.wipe(2);
    cluster.directory(2).join("same").unwrap();
    [2, 3].into_iter().for_each(|id| cluster.start(id));
    // The second cluster gets the higher term and the longer log.
    for _ in 0..3 {
        let leader = cluster.active();
        cluster.kill(leader);
        cluster.start(leader);
    }
    let newcomer = cluster.broker(11);
    (0..10).for_each(|number| newcomer.create(&format!("second-{number}"), 1));

    cluster.start(1);
    let topics = || Vec::from_iter(cluster.controller(1).image().topic_ids.keys().map(|name| name.to_string()));
    until("it has loaded its log", || (topics() == ["first"]).then_some(()));
    stays("it keeps to itself", Duration::from_secs(2), || {
        topics() == ["first"] && !cluster.controller(1).status().ready
    });
}

#[test]
fn an_empty_voter_that_is_configured_for_another_cluster_stops() {
    let mut cluster = Cluster::started(3, &[]);
    cluster.wipe(3);
    cluster.directory(3).join("another").unwrap();
    cluster.start(3);
    assert!(matches!(cluster.failure(3), ControllerError::OtherCluster { .. }));
}

#[test]
fn a_lone_voter_that_lost_its_store_starts_no_new_cluster_over_its_partitions() {
    let mut cluster = Cluster::started(1, &[]);
    cluster.stop(1);
    fs::remove_dir_all(cluster.path(1).join("controller")).unwrap();
    cluster.start(1);
    assert!(matches!(cluster.failure(1), ControllerError::StoreLost(_)));
}

#[test]
fn a_changed_list_of_voters_is_refused() {
    let mut cluster = Cluster::started(3, &[]);
    cluster.stop(1);
    cluster.voters.retain(|id, _| *id == NodeId(1));
    cluster.start(1);
    assert!(matches!(cluster.failure(1), ControllerError::VotersChanged { .. }));
}

#[test]
fn a_damaged_snapshot_stops_the_node() {
    let mut cluster = Cluster::started(1, &[("metadata.log.max.snapshot.interval.ms", "1")]);
    await_snapshot(&cluster, 1);
    cluster.stop(1);
    let path = cluster.path(1).join("controller/snapshot");
    let mut snapshot = fs::read(&path).unwrap();
    *snapshot.last_mut().unwrap() ^= 1;
    fs::write(&path, snapshot).unwrap();
    cluster.start(1);
    let error = cluster.failure(1);
    assert!(error.to_string().contains("the snapshot is damaged") && !error.broker_can_continue(), "{error}");
}

#[test]
fn a_leader_whose_snapshot_is_damaged_or_deleted_still_refills_a_wiped_voter() {
    let mut cluster = Cluster::started(3, &[FREQUENT_SNAPSHOTS, LONG_SESSIONS]);
    let broker = cluster.broker(10);
    (0..25).for_each(|number| broker.create(&format!("topic-{number}"), 1));
    for contents in [Some("HWSNAPSH and no more"), None] {
        let leader = cluster.active();
        let follower = cluster.followers()[0];
        await_snapshot(&cluster, leader);
        let path = cluster.path(leader).join("controller/snapshot");
        contents.map_or_else(|| fs::remove_file(&path), |contents| fs::write(&path, contents)).unwrap();
        cluster.wipe(follower);
        cluster.start(follower);
        await_copy(&cluster, follower, &broker);
        cluster.await_ready();
    }
}

#[test]
fn five_voters_elect_a_leader_with_two_of_them_gone_and_refill_one_with_one_gone() {
    let mut cluster = Cluster::started(5, &[]);
    let broker = cluster.broker(10);
    let first = cluster.active();
    let wiped = cluster.followers()[0];
    cluster.kill(first);
    cluster.wipe(wiped);
    broker.create("with-three", 1);
    cluster.start(wiped);
    cluster.await_ready();
    cluster.kill(cluster.active());
    broker.create("with-the-refilled-one", 1);
}

#[test]
fn a_leader_whose_disk_fails_gives_way_and_spares_its_broker() {
    let cluster = Cluster::started(3, &[FREQUENT_SNAPSHOTS, ("controller.quorum.fetch.timeout.ms", NEVER)]);
    let broker = cluster.broker(10);
    let leader = cluster.active();
    fs::create_dir(cluster.path(leader).join("controller/snapshot.tmp")).unwrap();
    (0..20).for_each(|number| broker.create(&format!("topic-{number}"), 1));
    assert!(cluster.failure(leader).broker_can_continue());
    assert!(!cluster.controller(leader).status().ready);
    broker.create("after", 1);
    let successor = broker.image().controller.clone().unwrap();
    assert_eq!(successor.cause.reason, Reason::ControllerStopping { previous: NodeId(leader) });
}
