//! The transaction checker sees each kind of damage on a real cluster, and faults reach the calls between brokers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use highwater_client::admin::NewTopic;
use highwater_client::{Admin, OffsetSpec, Producer, Record, TopicPartition};
use highwater_lab::{Builder, Cluster, Error, IsolationLevel};
use tokio::time::{sleep, timeout};

fn cluster(brokers: usize) -> Builder {
    let builder = Cluster::builder().program(crate::PROGRAM).brokers(brokers).controllers(1);
    builder.setting("transaction.state.log.num.partitions", 1).setting("offsets.topic.num.partitions", 1)
}

fn admin(cluster: &Cluster) -> Admin {
    Admin::builder(cluster.bootstrap_servers()).build().unwrap()
}

/// Creates a topic whose partitions have one replica each, on these brokers.
async fn create(cluster: &Cluster, name: &str, brokers: &[i32]) {
    let topic = NewTopic::new(name).replicas(brokers.iter().map(|&id| vec![id]).collect());
    admin(cluster).create_topic(&topic).await.unwrap();
}

/// Returns a producer with an open transaction, which would time out only after ten minutes.
async fn begin(cluster: &Cluster, id: &str) -> Producer {
    let builder = Producer::builder(cluster.bootstrap_servers()).transactional_id(id);
    let producer = builder.transaction_timeout(Duration::from_secs(600)).build().unwrap();
    producer.init_transactions().await.unwrap();
    producer.begin_transaction().unwrap();
    producer
}

async fn send(producer: &Producer, partition: i32) -> i64 {
    let delivery = producer.send(Record::new("orders").partition(partition).value("other")).await.unwrap();
    delivery.await.unwrap().offset.unwrap()
}

#[tokio::test]
async fn transactions_outlive_the_death_of_their_coordinator() {
    let cluster = cluster(3).start().await.unwrap();
    let checker = cluster.transaction_checker("orders").start().await.unwrap();
    checker.wait_for(5).await.unwrap();
    let killed = cluster.fault("kill transaction-coordinator:orders-writer-1").await.unwrap();
    checker.wait_for(5).await.unwrap();
    assert_ne!([cluster.find("transaction-coordinator:orders-writer-1").await.unwrap()], killed.nodes());
    let verdict = checker.finish().await.unwrap();
    assert!(verdict.is_clean() && verdict.abandoned > 0 && verdict.fenced > 0, "{verdict}");
    assert!(verdict.copied >= 2 * verdict.committed && verdict.read == verdict.copied, "{verdict}");
}

#[tokio::test]
async fn readers_of_uncommitted_records_make_aborted_reads_and_wrong_copies() {
    let cluster = cluster(1).start().await.unwrap();
    let builder = cluster.transaction_checker("orders").isolation(IsolationLevel::ReadUncommitted);
    let checker = builder.start().await.unwrap();
    checker.wait_for(8).await.unwrap();
    let verdict = checker.finish().await.unwrap();
    assert!(!verdict.is_clean() && !verdict.aborted_reads.is_empty() && !verdict.copied_wrong.is_empty(), "{verdict}");
    assert!(verdict.lost.is_empty() && verdict.torn.is_empty() && verdict.stuck.is_empty(), "{verdict}");
}

#[tokio::test]
async fn the_loss_of_a_partition_tears_transactions_and_loses_writes_and_copies() {
    let cluster = cluster(3).start().await.unwrap();
    create(&cluster, "orders", &[1, 2]).await;
    create(&cluster, "orders-copy", &[2, 1]).await;
    let checker = cluster.transaction_checker("orders").start().await.unwrap();
    checker.wait_for(8).await.unwrap();
    cluster.wipe(2).await.unwrap();
    cluster.start(2).await.unwrap();
    checker.wait_for(3).await.unwrap();
    let verdict = checker.finish().await.unwrap();
    assert!(!verdict.lost.is_empty() && verdict.lost.iter().all(|lost| lost.partition == 1), "{verdict}");
    assert!(verdict.torn.len() >= 4 * 8 && verdict.aborted_reads.is_empty(), "{verdict}");
    assert!(verdict.not_copied.iter().any(|record| record.partition == 0), "{verdict}");
}

#[tokio::test]
async fn a_transaction_that_stays_open_is_a_stuck_stable_offset_and_no_loss() {
    let cluster = cluster(1).start().await.unwrap();
    let checker = cluster.transaction_checker("orders").start().await.unwrap();
    let open = begin(&cluster, "other").await;
    let offset = send(&open, 1).await;
    checker.wait_for(5).await.unwrap();
    let verdict = checker.finish().await.unwrap();
    let [stuck] = &verdict.stuck[..] else { panic!("{verdict}") };
    assert_eq!((stuck.topic.as_str(), stuck.partition, stuck.stable_offset), ("orders", 1, offset));
    assert!(!verdict.is_clean() && verdict.lost.is_empty() && verdict.torn.is_empty(), "{verdict}");
}

#[tokio::test]
async fn offsets_that_go_back_make_the_copier_copy_twice() {
    let cluster = cluster(1).start().await.unwrap();
    let checker = cluster.transaction_checker("orders").start().await.unwrap();
    checker.wait_for(2).await.unwrap();
    let admin = admin(&cluster);
    let beginning = BTreeMap::from_iter((0..3).map(|index| (TopicPartition::new("orders", index), 0)));
    // The copier reads its offsets only after an abort, and its commits overwrite these until then.
    let reset = async {
        loop {
            admin.set_group_offsets("orders-copier", &beginning).await.unwrap();
            sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::select! {
        waited = checker.wait_for(12) => waited.unwrap(),
        () = reset => {}
    }
    let verdict = checker.finish().await.unwrap();
    assert!(!verdict.is_clean() && !verdict.copied_twice.is_empty() && verdict.not_copied.is_empty(), "{verdict}");
}

#[tokio::test]
async fn a_run_that_has_hardly_begun_is_not_clean() {
    let cluster = cluster(1).start().await.unwrap();
    create(&cluster, "single", &[1]).await;
    assert!(matches!(cluster.transaction_checker("single").start().await, Err(Error::Invalid(_))));
    let verdict = cluster.transaction_checker("orders").rate(1).start().await.unwrap().finish().await.unwrap();
    assert!(verdict.to_string().ends_with("NOT CLEAN: too few transactions committed; this run needs 10"), "{verdict}");
}

/// Nothing is replicated here, so only a leader's question to the coordinator and the markers cross the link.
#[tokio::test]
async fn a_slow_or_cut_link_holds_the_transaction_calls_between_two_brokers() {
    const DELAY: Duration = Duration::from_millis(400);
    let cluster = cluster(2).setting("transaction.state.log.replication.factor", 1).start().await.unwrap();
    let producer = begin(&cluster, "billing").await;
    let coordinator = cluster.find("transaction-coordinator:billing").await.unwrap();
    let leader = 3 - coordinator;
    create(&cluster, "orders", &[leader; 3]).await;
    send(&producer, 0).await;

    cluster.slow(coordinator, leader, DELAY).await.unwrap();
    let began = Instant::now();
    send(&producer, 1).await;
    assert!(began.elapsed() >= 2 * DELAY, "{:?}", began.elapsed());

    cluster.cut(coordinator, leader).await.unwrap();
    let mut sending = Box::pin(send(&producer, 2));
    assert!(timeout(5 * DELAY, &mut sending).await.is_err());
    cluster.heal().await.unwrap();
    sending.await;

    // The commit is answered at once. Its markers take a stream in the other direction, which it has to open.
    cluster.cut(coordinator, leader).await.unwrap();
    producer.commit_transaction().await.unwrap();
    let admin = admin(&cluster);
    let partition = [TopicPartition::new("orders", 0)];
    let end = async || admin.list_offsets(&partition, OffsetSpec::Latest).await.pop_first().unwrap().1;
    sleep(2 * DELAY).await;
    assert_eq!(end().await.unwrap(), 1);
    cluster.heal().await.unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while end().await.unwrap() < 2 {
        assert!(Instant::now() < deadline, "the marker has not arrived");
        sleep(Duration::from_millis(50)).await;
    }
}
