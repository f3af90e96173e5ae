//! Three whole nodes in one process, with simulated time, disks and network.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use highwater_client::{Consumer, TopicPartition};
use highwater_env::fs::OpenOptions;
use highwater_env::net::Net;
use highwater_tests::cluster::{Call, Cluster, DATA_DIRECTORY, DiskSpeed, Failures, dialer};
use highwater_wire::batch::{self, Batch, BatchBuilder, Codec, Producer};
use highwater_wire::{HasLayout, decode_response, encode_request};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreateTopicsRequest, FetchRequest, FindCoordinatorRequest, MetadataRequest, ProduceRequest, TopicName,
};
use kafka_protocol::protocol::{Request, StrBytes};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

const NODES: [u8; 3] = [1, 2, 3];
const TOPIC: &str = "orders";

#[test]
fn an_acknowledged_record_outlives_its_leader() {
    let began = Instant::now();
    let mut cluster = cluster_with_topic(&["min.insync.replicas=2"]);
    let first = leader(&mut cluster, 3);
    assert_eq!(produce(&mut cluster, first, "one"), 0);
    assert_eq!(fetch(&mut cluster, first), ["one"]);

    cluster.cut_power(first);
    assert!(!cluster.disk(first).exists(&segment()), "the record was never synced");
    let second = leader(&mut cluster, 2);
    assert_ne!(second, first);
    assert_eq!(produce(&mut cluster, second, "two"), 1);
    assert_eq!(fetch(&mut cluster, second), ["one", "two"]);

    cluster.run_for(Duration::from_secs(120));
    cluster.start_node(first);
    leader(&mut cluster, 3);
    assert_eq!(stored(&cluster, first), ["one", "two"]);
    assert!(began.elapsed() < cluster.elapsed() / 2, "{:?} took {:?}", cluster.elapsed(), began.elapsed());
}

#[test]
fn a_flushed_record_outlives_a_power_cut_of_every_node() {
    let mut cluster = cluster_with_topic(&["log.flush.interval.messages=1"]);
    let first = leader(&mut cluster, 3);
    produce(&mut cluster, first, "one");
    NODES.into_iter().for_each(|id| cluster.cut_power(id));
    NODES.into_iter().for_each(|id| cluster.start_node(id));
    let second = leader(&mut cluster, 3);
    assert_eq!(produce(&mut cluster, second, "two"), 1);
    assert_eq!(fetch(&mut cluster, second), ["one", "two"]);
}

#[test]
fn a_stop_hands_over_and_syncs_the_log() {
    let mut cluster = cluster_with_topic(&[]);
    let first = leader(&mut cluster, 3);
    produce(&mut cluster, first, "one");
    cluster.stop(first);
    assert!(cluster.disk(first).exists(&Path::new(DATA_DIRECTORY).join("clean-stop.json")));
    assert_ne!(leader(&mut cluster, 2), first);

    cluster.start_node(first);
    cluster.cut_power(first);
    assert_eq!(stored(&cluster, first), ["one"]);
}

#[test]
fn the_scrub_finds_damage_and_a_peer_repairs_it() {
    // At this rate the scrub has to pause, which must not hang on simulated time.
    let mut cluster = cluster_with_topic(&["log.scrub.interval.ms=5000", "log.scrub.max.bytes.per.second=100"]);
    let first = leader(&mut cluster, 3);
    produce(&mut cluster, first, "one");
    produce(&mut cluster, first, "two");
    let follower = first % 3 + 1;
    let intact = cluster.disk(follower).read(&segment()).unwrap();
    let file = cluster.disk(follower).open(&segment(), OpenOptions::WRITE).unwrap();
    file.write_all_at(b"?", intact.windows(3).position(|bytes| bytes == b"one").unwrap() as u64).unwrap();
    cluster.run_until("it is repaired", |cluster| cluster.disk(follower).read(&segment()).is_ok_and(|it| it == intact));
}

#[test]
fn retention_removes_a_segment_from_every_replica_by_the_simulated_wall_clock() {
    let settings = ["log.retention.ms=20000", "log.retention.check.interval.ms=1000", "log.initial.task.delay.ms=0"];
    let mut cluster = cluster_with_topic(&settings);
    let first = leader(&mut cluster, 3);
    produce(&mut cluster, first, "one");
    let copies = |cluster: &Cluster| NODES.into_iter().filter(|&id| cluster.disk(id).exists(&segment())).count();
    cluster.run_for(Duration::from_secs(19));
    assert_eq!(copies(&cluster), 3);
    cluster.run_for(Duration::from_secs(4));
    assert_eq!(copies(&cluster), 0);
}

#[test]
fn a_client_that_reads_no_response_is_held_up_alone_and_closed_at_the_idle_limit() {
    let mut cluster = cluster_with_topic(&["connections.max.idle.ms=20000"]);
    let net = cluster.client_net();
    let mut frame = BytesMut::new();
    encode_request(&mut frame, 1, "test", 12, &all_topics()).unwrap();
    let requests = frame.repeat(20_000);
    let (mut socket, requests) = cluster.run(async move {
        let mut socket = net.connect(Cluster::address(1)).await.unwrap();
        assert!(timeout(Duration::from_secs(15), socket.write_all(&requests)).await.is_err(), "it read everything");
        (socket, requests)
    });
    assert_eq!(call(&mut cluster, 1, 12, all_topics()).unwrap().topics.len(), 1);
    let outcome = cluster.run(async move { timeout(Duration::from_secs(10), socket.write_all(&requests)).await });
    assert_eq!(outcome.unwrap().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn a_consumer_leaves_a_leader_that_does_not_know_that_it_is_replaced() {
    let mut cluster = cluster_with_topic(&["min.insync.replicas=2"]);
    let first = leader(&mut cluster, 3);
    produce(&mut cluster, first, "one");
    let builder = Consumer::builder(Cluster::address(first).to_string()).dialer(dialer(cluster.client_net()));
    let mut consumer = cluster.run(async move {
        let mut consumer = builder.set("metadata.max.age.ms", "5000").unwrap().build().unwrap();
        let partition = TopicPartition::new(TOPIC, 0);
        consumer.assign([partition.clone()]).unwrap();
        consumer.seek(&partition, 0).unwrap();
        assert_eq!(consumer.poll(Duration::from_secs(5)).await.unwrap().len(), 1);
        consumer
    });
    cluster.isolate(first);
    let second = leader(&mut cluster, 2);
    produce(&mut cluster, second, "two");
    let records = cluster.run(async move { consumer.poll(Duration::from_secs(20)).await.unwrap() });
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.offset)), [1]);
}

#[test]
fn a_new_producer_leaves_a_coordinator_whose_metadata_is_stuck() {
    let mut cluster = cluster_with_topic(&["transaction.state.log.num.partitions=1"]);
    let initialize = |cluster: &mut Cluster, first: u8| {
        let servers = [first, first % 3 + 1].map(|id| Cluster::address(id).to_string()).join(",");
        let builder = highwater_client::Producer::builder(servers).dialer(dialer(cluster.client_net()));
        cluster
            .run(async move { builder.transactional_id("writer").build().unwrap().init_transactions().await.unwrap() });
    };
    initialize(&mut cluster, 1);
    let find = FindCoordinatorRequest::default().with_key("writer".into()).with_key_type(1);
    let coordinator = u8::try_from(call(&mut cluster, 1, 3, find).unwrap().node_id.0).unwrap();
    // A hung disk also holds up the job that applies metadata here, so the node never learns of its successor.
    cluster.set_disk_speed(coordinator, DiskSpeed::Hung);
    cluster.run_for(Duration::from_secs(30));
    initialize(&mut cluster, coordinator);
}

#[test]
fn a_leader_is_replaced_when_its_flush_gets_no_thread() {
    let mut cluster = cluster_with_topic(&[
        "log.flush.interval.messages=2",
        "log.flush.interval.ms=1000",
        "replica.lag.time.max.ms=2000",
    ]);
    let first = leader(&mut cluster, 3);
    produce(&mut cluster, first, "one");
    cluster.set_disk_speed(first, DiskSpeed::PartitionsHung);
    assert_ne!(leader(&mut cluster, 2), first);
}

#[test]
fn metadata_that_follows_a_failed_fsync_and_a_restart_outlives_a_power_cut() {
    let mut cluster = Cluster::start(1, 1, &[]);
    let create = |cluster: &mut Cluster, name: TopicName, partitions| {
        wait_for(cluster, |cluster| call(cluster, 1, 12, all_topics()).ok());
        let topic =
            CreatableTopic::default().with_name(name).with_num_partitions(partitions).with_replication_factor(1);
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(2000);
        call(cluster, 1, 7, request).is_ok_and(|response| response.topics[0].error_code == 0)
    };
    assert!(create(&mut cluster, TopicName("first".into()), 1));
    cluster.run_for(Duration::from_secs(3));
    let failures = Failures { call: Call::Sync, error: Errno::IO, share: 1.0, random: fastrand::Rng::with_seed(0) };
    cluster.simulated_disk(1).set_failures(Some(failures));
    // Its entry fills pages that no later write touches.
    assert!(!create(&mut cluster, TopicName("large".into()), 300));
    cluster.simulated_disk(1).set_failures(None);
    cluster.kill(1);
    cluster.start_node(1);
    assert!(create(&mut cluster, topic_name(), 1));

    cluster.cut_power(1);
    cluster.start_node(1);
    let metadata = wait_for(&mut cluster, |cluster| call(cluster, 1, 12, all_topics()).ok());
    assert!(metadata.topics.iter().any(|topic| topic.name == Some(topic_name())));
}

/// Starts a cluster, and creates a topic of one partition with three replicas.
fn cluster_with_topic(settings: &[&str]) -> Cluster {
    let mut cluster = Cluster::start(1, 3, settings);
    wait_for(&mut cluster, |cluster| {
        let has_all = |id| call(cluster, id, 12, all_topics()).is_ok_and(|metadata| metadata.brokers.len() == 3);
        NODES.into_iter().all(has_all).then_some(())
    });
    let topic = CreatableTopic::default().with_name(topic_name()).with_num_partitions(1).with_replication_factor(3);
    let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(10_000);
    assert_eq!(call(&mut cluster, 1, 7, request).unwrap().topics[0].error_code, 0);
    cluster
}

/// Waits for a node that names itself as the leader, with this many replicas in sync.
fn leader(cluster: &mut Cluster, in_sync: usize) -> u8 {
    wait_for(cluster, |cluster| {
        NODES.into_iter().find(|&id| {
            let Ok(metadata) = call(cluster, id, 12, all_topics()) else { return false };
            let mut partitions = metadata.topics.iter().flat_map(|topic| &topic.partitions);
            partitions.any(|partition| partition.leader_id.0 == i32::from(id) && partition.isr_nodes.len() == in_sync)
        })
    })
}

/// Writes a record with acks=all, and returns its offset.
fn produce(cluster: &mut Cluster, node: u8, value: &str) -> i64 {
    let mut batch = BatchBuilder::new();
    batch.append(cluster.wall_clock().0, None, Some(value.as_bytes()), []);
    let records = batch.finish(Codec::None, Producer::NONE).freeze();
    let partition = PartitionProduceData::default().with_records(Some(records));
    let topic = TopicProduceData::default().with_name(topic_name()).with_partition_data(vec![partition]);
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(10_000).with_topic_data(vec![topic]);
    let response = call(cluster, node, 9, request).unwrap().responses.remove(0).partition_responses.remove(0);
    assert_eq!(response.error_code, 0);
    response.base_offset
}

fn fetch(cluster: &mut Cluster, node: u8) -> Vec<String> {
    let partition = FetchPartition::default().with_partition_max_bytes(1 << 20);
    let topic = FetchTopic::default().with_topic(topic_name()).with_partitions(vec![partition]);
    let response = call(cluster, node, 12, FetchRequest::default().with_topics(vec![topic]));
    let response = response.unwrap().responses.remove(0).partitions.remove(0);
    assert_eq!(response.error_code, 0);
    values(response.records.unwrap())
}

/// Returns the values in a node's segment file.
fn stored(cluster: &Cluster, node: u8) -> Vec<String> {
    values(cluster.disk(node).read(&segment()).unwrap().into())
}

fn values(mut batches: Bytes) -> Vec<String> {
    let mut values = Vec::new();
    while !batches.is_empty() {
        let batch = batches.split_to(Batch::parse(&batches).unwrap().size());
        let records = batch::records(&batch, 1 << 20).unwrap();
        values.extend(records.map(|record| String::from_utf8(record.unwrap().value.unwrap().to_vec()).unwrap()));
    }
    values
}

/// Sends one request to a node's Kafka listener, on a connection of its own.
fn call<R>(cluster: &mut Cluster, node: u8, version: i16, request: R) -> io::Result<R::Response>
where
    R: Request<Response: HasLayout> + HasLayout,
{
    let mut frame = BytesMut::new();
    encode_request(&mut frame, 1, "test", version, &request).unwrap();
    let response = cluster.run(exchange(cluster.client_net(), node, frame))?;
    Ok(decode_response::<R>(response, version).unwrap().1)
}

async fn exchange(net: Arc<dyn Net>, node: u8, frame: BytesMut) -> io::Result<Bytes> {
    let mut socket = net.connect(Cluster::address(node)).await?;
    socket.write_all(&frame).await?;
    let mut response = vec![0; socket.read_u32().await? as usize];
    socket.read_exact(&mut response).await?;
    Ok(response.into())
}

#[track_caller]
fn wait_for<T>(cluster: &mut Cluster, mut attempt: impl FnMut(&mut Cluster) -> Option<T>) -> T {
    let deadline = cluster.elapsed() + Duration::from_secs(60);
    loop {
        if let Some(found) = attempt(cluster) {
            return found;
        }
        assert!(cluster.elapsed() < deadline, "waited a simulated minute in vain");
        cluster.run_for(Duration::from_millis(100));
    }
}

fn all_topics() -> MetadataRequest {
    MetadataRequest::default().with_topics(None)
}

fn topic_name() -> TopicName {
    StrBytes::from_static_str(TOPIC).into()
}

fn segment() -> PathBuf {
    Path::new(DATA_DIRECTORY).join(format!("{TOPIC}-0/00000000000000000000.log"))
}
