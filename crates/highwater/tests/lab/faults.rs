//! Faults do what they say, and the checker sees what they cost.

use std::time::{Duration, Instant};

use highwater_lab::{Acks, Builder, Cluster, Error, Verdict};
use tokio::time::sleep;

fn cluster() -> Builder {
    Cluster::builder().program(crate::PROGRAM).controllers(1)
}

async fn until_leader_is_not(cluster: &Cluster, old: i32) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while cluster.find("leader:orders/0").await.unwrap_or(old) == old {
        assert!(Instant::now() < deadline, "broker {old} still leads");
        sleep(Duration::from_millis(50)).await;
    }
}

async fn after_a_power_cut_of_every_broker(builder: Builder) -> Verdict {
    let cluster = builder.start().await.unwrap();
    let checker = cluster.checker("orders").start().await.unwrap();
    checker.wait_for(50).await.unwrap();
    cluster.fault("power-cut brokers").await.unwrap();
    cluster.fault("start all").await.unwrap();
    checker.wait_for(1).await.unwrap();
    checker.finish().await.unwrap()
}

#[tokio::test]
async fn a_power_cut_of_every_broker_loses_what_was_not_flushed() {
    let verdict = after_a_power_cut_of_every_broker(cluster()).await;
    assert!(verdict.lost.len() >= 50, "{verdict}");
    // The live reader was given records that the log no longer has.
    assert!(!verdict.read_wrong.is_empty(), "{verdict}");
}

#[tokio::test]
async fn a_power_cut_of_every_broker_loses_nothing_if_each_write_is_flushed() {
    let verdict = after_a_power_cut_of_every_broker(cluster().setting("log.flush.interval.messages", 1)).await;
    assert!(verdict.is_clean() && verdict.read >= Some(verdict.acknowledged), "{verdict}");
}

#[tokio::test]
async fn the_checker_names_what_a_cut_off_leader_acknowledged_alone() {
    let cluster = cluster().start().await.unwrap();
    let checker = cluster.checker("orders").acks(Acks::Leader).start().await.unwrap();
    let leader = cluster.find("leader:orders/0").await.unwrap();
    cluster.isolate(leader).await.unwrap();
    checker.wait_for(20).await.unwrap();
    until_leader_is_not(&cluster, leader).await;
    cluster.heal().await.unwrap();
    let verdict = checker.finish().await.unwrap();
    assert!(verdict.lost.len() >= 20 && !verdict.is_clean(), "{verdict}");
    assert!(verdict.to_string().contains(&format!(": writes {} to ", verdict.lost[0].write)), "{verdict}");
    // To the controller, a cut is silence and not a death.
    let log = std::fs::read_to_string(cluster.node(101).unwrap().log_file()).unwrap();
    assert!(
        log.contains(&format!("broker {leader} was silent for")) && !log.contains("closed its connection"),
        "{log}"
    );
}

#[tokio::test]
async fn the_checker_finds_a_damaged_replica() {
    let cluster = cluster().setting("log.scrub.interval.ms", -1).start().await.unwrap();
    let checker = cluster.checker("orders").start().await.unwrap();
    checker.wait_for(20).await.unwrap();
    let damaged = cluster.fault("corrupt follower:orders/0").await.unwrap();
    let verdict = checker.finish().await.unwrap();
    assert_eq!(Vec::from_iter(verdict.diverged.iter().map(|replica| replica.broker)), damaged.nodes(), "{verdict}");
    assert!(damaged.to_string().starts_with(&format!("damaged offsets {} to", verdict.diverged[0].offset)));
}

#[tokio::test]
async fn a_power_cut_leaves_alone_a_folder_that_is_no_partition() {
    let cluster = cluster().brokers(1).start().await.unwrap();
    let backup = cluster.node(1).unwrap().data_directory().join("backup-2026");
    std::fs::create_dir(&backup).unwrap();
    std::fs::write(backup.join("00000000000000000000.log"), "precious").unwrap();
    cluster.power_cut(1).await.unwrap();
    assert_eq!(std::fs::read_to_string(backup.join("00000000000000000000.log")).unwrap(), "precious");
}

#[tokio::test]
async fn a_fault_that_cannot_apply_touches_no_node_and_dropping_ends_them_all() {
    let cluster = cluster().brokers(2).start().await.unwrap();
    cluster.wipe(2).await.unwrap();
    assert!(!cluster.node(2).unwrap().data_directory().exists());
    assert!(matches!(cluster.fault("kill 1 2").await, Err(Error::NotRunning(2))));
    assert!(matches!(cluster.fault("kill 1 7").await, Err(Error::UnknownNode(7))));
    assert!(matches!(cluster.fault("kill 1 leader:none/0").await, Err(Error::Invalid(_))));
    assert!(matches!(cluster.cut(1, 1).await, Err(Error::Invalid(_))));
    assert!(matches!(cluster.corrupt(1, "none/0").await, Err(Error::Unavailable(_))));
    assert_eq!(cluster.fault("start all").await.unwrap().nodes(), [2]);
    assert_eq!(cluster.find("controller").await.unwrap(), 101);

    let directory = cluster.directory().to_owned();
    let address = cluster.node(1).unwrap().address();
    drop(cluster);
    assert!(!directory.exists() && std::net::TcpStream::connect(address).is_err());
}

/// The controller needs this refusal to fence the broker at once, and not after the time that it has to reconnect.
#[tokio::test]
async fn a_killed_broker_refuses_other_nodes_until_it_is_started() {
    let cluster = cluster().brokers(1).start().await.unwrap();
    let settings = std::fs::read_to_string(cluster.node(1).unwrap().config_file()).unwrap();
    let advertised = settings.lines().find(|line| line.starts_with("advertised.listeners=")).unwrap();
    let relay = advertised.split_once("REPLICATION://").unwrap().1;
    for (fault, accepts) in [("kill 1", false), ("start 1", true)] {
        cluster.fault(fault).await.unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while std::net::TcpStream::connect(relay).is_ok() != accepts {
            assert!(Instant::now() < deadline, "after {fault}");
            sleep(Duration::from_millis(10)).await;
        }
    }
}

#[tokio::test]
async fn a_rack_is_a_target_and_is_isolated_as_a_whole() {
    let cluster = cluster().racks(["east", "west"]).start().await.unwrap();
    let racks = Vec::from_iter(cluster.nodes().iter().map(|node| node.rack()));
    assert_eq!(racks, [Some("east"), Some("west"), Some("east"), None]);
    let refusal = cluster.fault("on produce kill rack:north").await.unwrap_err();
    assert_eq!(refusal.to_string(), "there is no rack called north; the racks are east, west");

    assert_eq!(cluster.fault("isolate rack:east").await.unwrap().nodes(), [1, 3]);
    let cuts = Vec::from_iter(cluster.faults().into_iter().map(|status| status.fault));
    assert_eq!(cuts, ["cut 1 2", "cut 1 101", "cut 2 3", "cut 3 101"]);
    cluster.fault("heal rack:east").await.unwrap();
    cluster.kill(1).await.unwrap();
    assert_eq!(cluster.fault("kill rack:east").await.unwrap().nodes(), [3]);
    assert_eq!(cluster.fault("start rack:east").await.unwrap().nodes(), [1, 3]);
}
