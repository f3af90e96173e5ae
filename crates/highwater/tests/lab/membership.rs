//! Nodes are added and removed while the checker runs.

use std::time::{Duration, Instant};

use highwater_lab::{Cluster, Node};

fn ids(cluster: &Cluster) -> Vec<i32> {
    cluster.nodes().iter().map(Node::id).collect()
}

#[tokio::test]
async fn every_controller_and_a_broker_are_replaced_and_the_directory_remembers_that() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Cluster::builder().program(crate::PROGRAM).controllers(1).directory(directory.path());
    let cluster = builder.clone().start().await.unwrap();
    let checker = cluster.checker("orders").start().await.unwrap();
    assert!(cluster.remove(101).await.unwrap_err().to_string().contains("the only controller"));
    assert!(cluster.remove(1).await.unwrap_err().to_string().contains("has 3 replicas"));
    assert!(cluster.node(1).unwrap().pid().is_some());

    assert_eq!(cluster.add_broker().await.unwrap(), 4);
    assert_eq!(cluster.add_controller().await.unwrap(), 102);
    cluster.remove(101).await.unwrap();
    checker.wait_for(50).await.unwrap();
    cluster.kill(1).await.unwrap();
    cluster.remove(1).await.unwrap();
    checker.wait_for(50).await.unwrap();
    let verdict = checker.finish().await.unwrap();
    assert!(verdict.is_clean(), "{verdict}");
    assert_eq!(ids(&cluster), [2, 3, 4, 102]);
    assert!(!directory.path().join("broker-1").exists());
    cluster.shutdown().await.unwrap();

    let cluster = builder.start().await.unwrap();
    assert_eq!(ids(&cluster), [2, 3, 4, 102]);
    assert_eq!(cluster.add_broker().await.unwrap(), 1);
    cluster.find("leader:orders/0").await.unwrap();
}

#[tokio::test]
async fn the_links_to_a_controller_that_was_added_can_be_cut() {
    let cluster = Cluster::builder().program(crate::PROGRAM).controllers(1).start().await.unwrap();
    let checker = cluster.checker("orders").start().await.unwrap();
    let added = cluster.add_controller().await.unwrap();
    cluster.remove(101).await.unwrap();
    let leader = cluster.find("leader:orders/0").await.unwrap();
    cluster.cut(leader, added).await.unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while cluster.find("leader:orders/0").await.unwrap() == leader {
        assert!(Instant::now() < deadline, "broker {leader} still reaches controller {added}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    cluster.heal().await.unwrap();
    let verdict = checker.finish().await.unwrap();
    assert!(verdict.is_clean(), "{verdict}");
}
