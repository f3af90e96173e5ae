//! A cluster with a topic, and ways to wait on it.

use std::ops::Range;
use std::time::Duration;

use highwater_client::admin::NewTopic;
use highwater_client::consumer::{ConsumerBuilder, GroupProtocol, OffsetReset};
use highwater_client::producer::ProducerBuilder;
use highwater_client::{
    Admin, Consumer, ConsumerRecord, IsolationLevel, OffsetSpec, PartitionDescription, Producer, Record, TopicPartition,
};
use highwater_lab::{Builder, Cluster};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const TOPIC: &str = "orders";
/// Far longer than anything should take, even on a busy machine.
pub const DEADLINE: Duration = Duration::from_secs(90);
pub const MOMENT: Duration = Duration::from_millis(50);
/// A request timeout that no test would live to see.
pub const NEVER: Duration = Duration::from_secs(3600);
pub const PROTOCOLS: [GroupProtocol; 2] = [GroupProtocol::Classic, GroupProtocol::Consumer];

pub struct Site {
    pub cluster: Cluster,
    pub bootstrap: String,
    pub admin: Admin,
}

impl Site {
    pub async fn start(brokers: usize) -> Self {
        Self::start_with(brokers, |cluster| cluster).await
    }

    pub async fn start_with(brokers: usize, change: impl FnOnce(Builder) -> Builder) -> Self {
        let cluster = Cluster::builder()
            .program(env!("CARGO_BIN_EXE_highwater"))
            .brokers(brokers)
            .controllers(1)
            .setting("group.initial.rebalance.delay.ms", 0)
            .setting("group.consumer.heartbeat.interval.ms", 100)
            .setting("group.consumer.min.heartbeat.interval.ms", 100)
            .setting("offsets.topic.num.partitions", 3)
            .setting("transaction.state.log.num.partitions", 3)
            // The timestamps of `write` are in 1970, so retention would take the records from a slow test.
            .setting("log.retention.ms", -1)
            .setting("min.insync.replicas", 1)
            .setting("auto.leader.rebalance.enable", false);
        let cluster = change(cluster).start().await.unwrap();
        let bootstrap = cluster.bootstrap_servers();
        Self { admin: Admin::builder(&bootstrap).build().unwrap(), bootstrap, cluster }
    }

    /// As many brokers as the replica lists name, and [`TOPIC`] on them.
    pub async fn with_topic(replicas: &[&[i32]], settings: &[(&str, &str)]) -> Self {
        let site = Self::start(*replicas.concat().iter().max().unwrap() as usize).await;
        let topic = NewTopic::new(TOPIC).replicas(replicas.iter().map(|each| each.to_vec()).collect());
        let topic = settings.iter().fold(topic, |topic, (name, value)| topic.setting(*name, *value));
        site.admin.create_topic(&topic).await.unwrap();
        site
    }

    pub fn consumer(&self) -> ConsumerBuilder {
        Consumer::builder(&self.bootstrap).offset_reset(OffsetReset::Earliest).heartbeat_interval(MOMENT * 2)
    }

    pub fn member(&self, group: &str, protocol: GroupProtocol) -> ConsumerBuilder {
        match protocol {
            GroupProtocol::Classic => self.consumer(),
            _ => Consumer::builder(&self.bootstrap).offset_reset(OffsetReset::Earliest).group_protocol(protocol),
        }
        .group(group)
    }

    /// Returns a broker's metrics.
    pub async fn scrape(&self, broker: i32) -> String {
        let mut socket = TcpStream::connect(self.cluster.node(broker).unwrap().http_address()).await.unwrap();
        socket.write_all(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n").await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        response
    }

    /// Returns a consumer of partition 0, from its beginning.
    pub fn reader(&self) -> Consumer {
        let mut consumer = self.consumer().build().unwrap();
        consumer.assign([partition(0)]).unwrap();
        consumer
    }

    pub fn transactional(&self, id: &str) -> ProducerBuilder {
        Producer::builder(&self.bootstrap).transactional_id(id)
    }

    /// Returns the committed numbers of a partition, once it has no open transaction.
    pub async fn read_committed(&self, index: i32) -> Vec<i64> {
        let end = self.await_stable(index).await;
        let mut consumer = self.consumer().isolation_level(IsolationLevel::ReadCommitted).build().unwrap();
        consumer.assign([partition(index)]).unwrap();
        read_to(&mut consumer, index, end).await
    }

    /// Waits until a partition has no open transaction, and returns its end.
    pub async fn await_stable(&self, index: i32) -> i64 {
        let partitions = [partition(index)];
        let mut end = None;
        until("the last stable offset to reach the end", async || {
            end = self.admin.list_offsets(&partitions, OffsetSpec::Latest).await.remove(&partitions[0]).unwrap().ok();
            end.is_some()
                && self.admin.last_stable_offsets(&partitions).await.remove(&partitions[0]).unwrap().ok() == end
        })
        .await;
        end.unwrap()
    }

    /// Writes each number as text, with the number as its timestamp too.
    pub async fn write(&self, partition: i32, numbers: Range<i64>) {
        let producer = Producer::builder(&self.bootstrap).build().unwrap();
        for number in numbers.clone() {
            let value = number.to_string();
            let record = Record::new(TOPIC).partition(partition).timestamp(number).value(&value);
            producer.send(record).await.unwrap();
        }
        producer.close().await;
        assert_eq!(producer.stats().records, numbers.count() as u64);
    }

    pub async fn await_partition(&self, index: usize, holds: impl Fn(&PartitionDescription) -> bool) {
        until("the partition's state", async || {
            self.admin.describe_topic(TOPIC).await.is_ok_and(|topic| holds(&topic.partitions[index]))
        })
        .await;
    }

    pub async fn committed(&self, group: &str) -> Vec<Option<i64>> {
        self.admin.describe_group(group).await.unwrap().offsets.iter().map(|offset| offset.committed).collect()
    }
}

pub fn partition(index: i32) -> TopicPartition {
    TopicPartition::new(TOPIC, index)
}

pub fn number(record: &ConsumerRecord) -> i64 {
    std::str::from_utf8(record.value.as_ref().unwrap()).unwrap().parse().unwrap()
}

pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    in_time(what, async {
        while !holds().await {
            tokio::time::sleep(MOMENT / 5).await;
        }
    })
    .await;
}

pub async fn take_records(consumer: &mut Consumer, count: usize) -> Vec<ConsumerRecord> {
    let records = futures_util::StreamExt::take(consumer, count);
    in_time("records", futures_util::TryStreamExt::try_collect(records)).await.unwrap()
}

pub async fn take(consumer: &mut Consumer, count: usize) -> Vec<i64> {
    take_records(consumer, count).await.iter().map(number).collect()
}

/// Polls until the position in a partition reaches `end`.
pub async fn read_to(consumer: &mut Consumer, index: i32, end: i64) -> Vec<i64> {
    let mut numbers = Vec::new();
    until("the position to reach the end", async || {
        numbers.extend(consumer.poll(MOMENT).await.unwrap().iter().map(number));
        consumer.position(&partition(index)) >= Some(end)
    })
    .await;
    numbers
}

pub async fn initialized(builder: ProducerBuilder) -> Producer {
    let producer = builder.build().unwrap();
    producer.init_transactions().await.unwrap();
    producer
}

/// Writes each number as a batch of its own, and waits for its acknowledgement.
pub async fn deliver(producer: &Producer, partition: i32, numbers: Range<i64>) {
    for number in numbers {
        let value = number.to_string();
        let delivery = producer.send(Record::new(TOPIC).partition(partition).value(&value)).await.unwrap();
        in_time("the acknowledgement", delivery).await.unwrap();
    }
}
