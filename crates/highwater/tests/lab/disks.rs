//! The disk faults reach a running node at once, and end with a heal.

use std::time::{Duration, Instant};

use highwater_lab::Cluster;
use tokio::time::{sleep, timeout};

async fn start() -> Cluster {
    Cluster::builder().program(crate::PROGRAM).controllers(1).start().await.unwrap()
}

/// Runs a command of the program against the cluster, and returns whether it succeeded.
async fn succeeds(cluster: &Cluster, command: &str) -> bool {
    let mut program = tokio::process::Command::new(crate::PROGRAM);
    program.args(command.split(' ')).args(["-b", &cluster.bootstrap_servers()]).kill_on_drop(true);
    program.output().await.unwrap().status.success()
}

async fn until_logged(cluster: &Cluster, id: i32, text: &str) {
    let deadline = Instant::now() + Duration::from_secs(60);
    let log = || std::fs::read_to_string(cluster.node(id).unwrap().log_file()).unwrap();
    while !log().contains(text) {
        assert!(Instant::now() < deadline, "no {text:?} in {}", log());
        sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test]
async fn a_leader_whose_disk_is_full_or_fails_hands_over_and_rejoins_with_nothing_lost() {
    let cluster = start().await;
    let checker = cluster.checker("orders").start().await.unwrap();
    for (fault, cause) in [("disk-full", "No space left"), ("disk-error", "Input/output error")] {
        checker.wait_for(10).await.unwrap();
        let leader = cluster.fault(&format!("{fault} leader:orders/0")).await.unwrap().nodes()[0];
        until_logged(&cluster, leader, cause).await;
        assert!(succeeds(&cluster, &format!("wait leader orders/0 --not {leader} --timeout 60s")).await, "{fault}");
        checker.wait_for(10).await.unwrap();
        assert!(cluster.fault("heal").await.unwrap().to_string().ends_with(&format!("disk of broker {leader}")));
        if fault == "disk-error" {
            let before = cluster.node(leader).unwrap().pid();
            cluster.restart(leader).await.unwrap();
            assert!(cluster.node(leader).unwrap().pid().is_some_and(|after| Some(after) != before));
        }
        assert!(succeeds(&cluster, "wait isr orders --timeout 60s").await, "{fault}");
    }
    let verdict = checker.finish().await.unwrap();
    assert!(verdict.is_clean(), "{verdict}");
}

#[tokio::test]
async fn writes_wait_for_a_slow_disk_and_until_a_hung_one_is_healed_but_a_stop_does_not() {
    let cluster = start().await;
    let checker = cluster.checker("orders").start().await.unwrap();
    let leader = cluster.find("leader:orders/0").await.unwrap();
    cluster.disk_slow(leader, Duration::from_millis(700)).await.unwrap();
    checker.wait_for(100).await.unwrap();
    cluster.heal().await.unwrap();
    let verdict = checker.finish().await.unwrap();
    assert!(verdict.is_clean() && verdict.unavailable >= Duration::from_millis(700), "{verdict}");

    cluster.disk_hang(101).await.unwrap();
    let mut created = Box::pin(succeeds(&cluster, "topic create later --timeout 60s"));
    assert!(timeout(Duration::from_secs(1), &mut created).await.is_err());
    cluster.fault("heal 101").await.unwrap();
    assert!(created.await);

    cluster.disk_hang(leader).await.unwrap();
    cluster.stop(leader).await.unwrap();
    assert_eq!(cluster.node(leader).unwrap().pid(), None);
}
