//! Who is fenced, and who may register.

use std::io::Read;
use std::net::TcpListener;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use highwater_env::directory::{DataDirectory, DirectoryError};
use highwater_metadata::protocol::RequestErrorKind;
use highwater_metadata::{Address, BrokerInfo, NodeId, Reason};
use highwater_rpc::controller_link::LinkError;

use crate::NEVER;
use crate::cluster::{Broker, Cluster, stays};

const LONG_SESSIONS: &[(&str, &str)] = &[("broker.session.timeout.ms", NEVER)];

fn failure(broker: &Broker) -> LinkError {
    let link = broker.link.clone();
    broker.process.run(async move { link.failed().await })
}

fn elsewhere(cluster: &Cluster, id: i32) -> Arc<DataDirectory> {
    Arc::new(
        DataDirectory::open(highwater_env::os::host(), &cluster.path(id).with_extension("other"), NodeId(id)).unwrap(),
    )
}

#[test]
fn a_closed_connection_fences_without_waiting_for_the_session() {
    let cluster = Cluster::started(3, LONG_SESSIONS);
    let witness = cluster.broker(10);
    let victim = cluster.broker(11);
    witness.await_image("it sees the other", |image| image.active_epoch(NodeId(11)).is_some());
    victim.link.close();
    assert!(matches!(witness.await_fenced(11).cause.reason, Reason::Disconnected { .. }));
}

#[test]
fn only_a_port_that_used_to_take_connections_shows_that_its_process_is_gone() {
    let cluster = Cluster::started(1, LONG_SESSIONS);
    let witness = cluster.broker(10);
    let fate = |id, reachable: bool, closes: bool| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = Address { host: "127.0.0.1".into(), port: listener.local_addr().unwrap().port() };
        let listener = reachable.then_some(listener);
        let listeners = [("INTERNAL".into(), address)].into();
        let profile = BrokerInfo { listeners, inter_broker_listener: "INTERNAL".into(), ..BrokerInfo::default() };
        let victim = cluster.broker_with(cluster.directory(id), profile);
        witness.await_image("it sees the other", |image| image.active_epoch(NodeId(id)).is_some());
        // The controller has tried the port, and hung up again.
        if let Some(listener) = &listener {
            assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
        }
        let _listener = listener.filter(|_| !closes);
        drop(victim);
        witness.await_fenced(id).cause.reason.clone()
    };
    assert_eq!(fate(11, true, true), Reason::ProcessGone { broker: NodeId(11) });
    assert!(matches!(fate(12, true, false), Reason::Disconnected { .. }));
    assert!(matches!(fate(13, false, true), Reason::Disconnected { .. }));
}

#[test]
fn a_new_controller_knows_who_died_with_the_old_one() {
    let mut cluster = Cluster::started(3, LONG_SESSIONS);
    let witness = cluster.broker(10);
    let victim = cluster.broker(11);
    witness.await_image("it sees the other", |image| image.active_epoch(NodeId(11)).is_some());
    cluster.kill(cluster.active());
    drop(victim);
    assert!(matches!(witness.await_fenced(11).cause.reason, Reason::Disconnected { .. }));
}

#[test]
fn silence_fences_after_the_session_and_the_broker_can_return() {
    let cluster = Cluster::started(3, &[]);
    let witness = cluster.broker(10);
    let sleeper = cluster.broker(11);
    witness.await_image("it sees the other", |image| image.active_epoch(NodeId(11)).is_some());
    let frozen = sleeper.process.freeze();
    assert!(matches!(witness.await_fenced(11).cause.reason, Reason::Silent { millis: 3000.., .. }));
    drop(frozen);
    witness.await_image("it is unfenced", |image| image.active_epoch(NodeId(11)).is_some());
}

#[test]
fn a_controller_that_was_frozen_fences_nobody_for_that_time() {
    let cluster = Cluster::started(1, &[]);
    let brokers = [cluster.broker(10), cluster.broker(11)];
    let before = cluster.controller(1).image();
    let frozen = cluster.running[&1].1.freeze();
    sleep(Duration::from_secs(4));
    drop(frozen);
    stays("nothing is decided", Duration::from_secs(1), || cluster.controller(1).image() == before);
    brokers[0].create("after", 1);
}

#[test]
fn a_controller_that_hears_nobody_fences_nobody() {
    let cluster = Cluster::started(1, &[]);
    let brokers = [cluster.broker(10), cluster.broker(11)];
    let before = cluster.controller(1).image();
    let unchanged = || cluster.controller(1).image() == before;
    let [first, _second] = brokers.each_ref().map(|broker| broker.process.freeze());
    stays("nothing is decided", Duration::from_secs(4), unchanged);
    drop(first);
    stays("the other gets time to get through too", Duration::from_secs(1), unchanged);
    brokers[0].await_fenced(11);
}

#[test]
fn a_second_live_process_with_the_same_id_is_refused() {
    let cluster = Cluster::started(1, &[]);
    let first = cluster.broker(10);
    let epoch = first.image().active_epoch(NodeId(10));
    let second = cluster.broker_in(elsewhere(&cluster, 10));
    assert!(
        matches!(failure(&second), LinkError::Refused(refusal) if refusal.kind == RequestErrorKind::DuplicateBroker)
    );
    stays("the first is left alone", Duration::from_millis(500), || first.image().active_epoch(NodeId(10)) == epoch);
}

#[test]
fn a_broker_that_was_replaced_while_frozen_stops() {
    let cluster = Cluster::started(1, &[]);
    let old = cluster.broker(10);
    let frozen = old.process.freeze();
    let new = cluster.broker_in(elsewhere(&cluster, 10));
    let link = new.link.clone();
    new.process.run(async move { link.registered().await });
    drop(frozen);
    assert!(matches!(failure(&old), LinkError::Replaced(NodeId(10))));
}

#[test]
fn a_broker_of_another_cluster_sees_no_image() {
    let cluster = Cluster::started(1, &[]);
    let directory = cluster.directory(10);
    directory.join("another").unwrap();
    let broker = cluster.broker_in(directory);
    assert!(matches!(failure(&broker), LinkError::Directory(it) if matches!(*it, DirectoryError::OtherCluster { .. })));
    assert_eq!(broker.image(), Arc::default());
    assert!(cluster.controller(1).image().brokers.is_empty());
}

#[test]
fn a_broker_refuses_controllers_that_started_afresh_under_the_same_cluster_id() {
    let mut cluster = Cluster::new(1, &[]);
    cluster.directory(1).join("same").unwrap();
    cluster.start(1);
    let running = cluster.broker(10);
    let stopped = cluster.broker(11);
    running.create("kept", 1);
    drop(stopped);
    cluster.wipe(1);
    cluster.directory(1).join("same").unwrap();
    cluster.start(1);

    let restarted = cluster.broker_in(cluster.directory(11));
    assert!(matches!(failure(&restarted), LinkError::Directory(it) if matches!(*it, DirectoryError::OtherQuorum(_))));
    let newcomer = cluster.broker(12);
    (0..20).for_each(|number| newcomer.create(&format!("new-{number}"), 1));
    stays("it keeps what it knew", Duration::from_millis(500), || running.image().topic_named("kept").is_some());
    assert_eq!((running.image().topics.len(), running.link.active_controller()), (1, None));
}
