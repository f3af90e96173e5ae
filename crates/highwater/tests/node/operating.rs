//! Health checks and metrics, on a cluster whose nodes are killed, paused and started again.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use highwater_client::Admin;
use highwater_client::admin::NewTopic;
use highwater_lab::{Cluster, Error};

use crate::support::{PROGRAM, get, until};

fn status(cluster: &Cluster, id: i32, path: &str) -> Option<u16> {
    get(&cluster.node(id).unwrap().http_address(), path).map(|(status, _)| status)
}

fn metric(cluster: &Cluster, id: i32, name: &str) -> Option<f64> {
    let (_, text) = get(&cluster.node(id).unwrap().http_address(), "/metrics")?;
    text.lines().find_map(|line| line.strip_prefix("highwater_")?.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

#[track_caller]
fn await_metric(cluster: &Cluster, id: i32, name: &str, value: u32) {
    until(&format!("node {id} has {name} {value}"), || metric(cluster, id, name) == Some(value.into()));
}

#[tokio::test]
async fn metrics_follow_a_partition_through_the_death_and_return_of_its_replicas() {
    let cluster = Cluster::builder().program(PROGRAM).controllers(1).start().await.unwrap();
    let admin = Admin::builder(cluster.node(3).unwrap().address()).build().unwrap();
    admin.create_topic(&NewTopic::new("orders").replicas(vec![vec![1, 2]])).await.unwrap();
    await_metric(&cluster, 1, "leader_partitions", 1);
    await_metric(&cluster, 1, r#"replica_lag_records{topic="orders",follower="2"}"#, 0);
    await_metric(&cluster, 101, "raft_leader", 101);
    assert!(metric(&cluster, 3, r#"request_duration_seconds_count{api="Metadata"}"#) >= Some(1.0));

    cluster.kill(1).await.unwrap();
    for id in [3, 101] {
        await_metric(&cluster, id, "under_replicated_partitions", 1);
        await_metric(&cluster, id, "under_min_isr_partitions", 1);
        await_metric(&cluster, id, "isr_shrinks_total", 1);
        await_metric(&cluster, id, r#"elections_total{kind="clean"}"#, 1);
        await_metric(&cluster, id, "offline_partitions", 0);
        assert_eq!(status(&cluster, id, "/health/ready"), Some(200));
    }
    cluster.pause(2).await.unwrap();
    await_metric(&cluster, 3, "offline_partitions", 1);

    cluster.resume(2).await.unwrap();
    cluster.start(1).await.unwrap();
    cluster.ready().await.unwrap();
    await_metric(&cluster, 3, "under_replicated_partitions", 0);
    await_metric(&cluster, 3, "isr_expansions_total", 2);
    await_metric(&cluster, 3, r#"elections_total{kind="unclean"}"#, 0);
}

#[tokio::test]
async fn a_broker_is_ready_from_when_it_has_joined_whatever_becomes_of_the_controller() {
    let cluster = Cluster::builder().program(PROGRAM).brokers(1).controllers(1).start().await.unwrap();
    cluster.kill(101).await.unwrap();
    assert_eq!(status(&cluster, 1, "/health/ready"), Some(200));

    cluster.kill(1).await.unwrap();
    assert!(matches!(cluster.kill(1).await, Err(Error::NotRunning(1))));
    cluster.start(1).await.unwrap();
    assert!(matches!(cluster.start(1).await, Err(Error::AlreadyRunning(1))));
    until("the broker is live", || status(&cluster, 1, "/health/live") == Some(200));
    assert_eq!(status(&cluster, 1, "/health/ready"), Some(503));
    assert_eq!(metric(&cluster, 1, "offline_partitions"), None, "it knows nothing of the cluster yet");

    cluster.start(101).await.unwrap();
    until("the broker is ready", || status(&cluster, 1, "/health/ready") == Some(200));
    cluster.stop(1).await.unwrap();
    assert_eq!(cluster.node(1).unwrap().pid(), None);
}

#[tokio::test]
async fn a_cluster_that_cannot_start_says_why_and_a_dropped_one_leaves_nothing() {
    let small = Cluster::builder().program(PROGRAM).brokers(1).controllers(1);
    let error = small.clone().setting("num.partitions", "many").start().await.unwrap_err();
    assert!(error.to_string().contains("num.partitions cannot be \"many\""), "{error}");

    let cluster = small.start().await.unwrap();
    let directory = cluster.directory().to_owned();
    let http = cluster.node(1).unwrap().http_address();
    drop(cluster);
    assert!(!directory.exists() && get(&http, "/health/live").is_none());
}

// The test's own thread waits for the other, so a worker has to run the timers.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_paused_node_stays_paused_when_the_thread_that_started_it_ends() {
    let cluster = Cluster::builder().program(PROGRAM).brokers(1).controllers(1).start().await.unwrap();
    cluster.kill(1).await.unwrap();
    let runtime = tokio::runtime::Handle::current();
    let restart_and_pause = || {
        runtime.block_on(cluster.start(1)).unwrap();
        until("the broker is live", || status(&cluster, 1, "/health/live") == Some(200));
        runtime.block_on(cluster.pause(1)).unwrap();
    };
    std::thread::scope(|scope| scope.spawn(restart_and_pause).join().unwrap());

    until("a request goes unanswered", || {
        let mut socket = TcpStream::connect(cluster.node(1).unwrap().http_address()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        socket.write_all(b"GET /health/live HTTP/1.0\r\n\r\n").unwrap();
        socket.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    });
}
