//! Request faults through the typed methods.

use std::time::Duration;

use highwater_lab::{Acks, ApiKey, Cluster, Moment, RequestRule};
use tokio::time::timeout;

const CHECKER: &str = "highwater-checker";
const LIMIT: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_lost_reply_duplicates_the_checkers_writes_only_if_the_fault_names_it() {
    let cluster = Cluster::builder().program(crate::PROGRAM).brokers(1).controllers(1).start().await.unwrap();
    let for_users = cluster.arm(RequestRule::lose_reply(ApiKey::Produce));
    let checker = cluster.checker("orders").acks(Acks::Leader).start().await.unwrap();
    let named = cluster.arm(RequestRule::lose_reply(ApiKey::Produce).client(CHECKER));
    assert!(timeout(LIMIT, named.fired()).await.unwrap());
    assert!(!checker.finish().await.unwrap().duplicated.is_empty());
    assert_eq!(for_users.times_fired(), 0);
    assert_eq!(Vec::from_iter(cluster.faults().into_iter().map(|status| status.fault)), ["lose-reply produce"]);
}

#[tokio::test]
async fn a_cluster_is_dropped_whole_while_a_fault_holds_a_request() {
    let cluster = Cluster::builder().program(crate::PROGRAM).brokers(1).controllers(1).start().await.unwrap();
    let checker = cluster.checker("orders").start().await.unwrap();
    let paused = cluster.arm(cluster.on(ApiKey::Produce, Moment::After, "pause 1").unwrap().client(CHECKER));
    assert!(timeout(LIMIT, paused.fired()).await.unwrap());

    let directory = cluster.directory().to_owned();
    let address = cluster.node(1).unwrap().address();
    drop(checker);
    drop(cluster);
    assert!(!directory.exists() && std::net::TcpStream::connect(address).is_err());
}
