//! A producer and consumers that keep running while brokers die and freeze.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use highwater_client::admin::Election;
use highwater_client::consumer::{Assignor, ConsumeError, GroupProtocol};
use highwater_client::{Consumer, OffsetSpec, Producer, Record};

use crate::support::{DEADLINE, MOMENT, NEVER, PROTOCOLS, Site, TOPIC, in_time, number, partition, take, until};

const MIN_ISR: &[(&str, &str)] = &[("min.insync.replicas", "2")];
/// How many records are sent at full speed around each kill, restart and election.
const BURST: i64 = 1500;

#[tokio::test]
async fn repeated_kills_lose_duplicate_and_reorder_nothing() {
    let site = Site::with_topic(&[&[1, 2, 3], &[2, 3, 1], &[3, 1, 2]], MIN_ISR).await;
    let producer = Producer::builder(&site.bootstrap).batch_size(200).build().unwrap();
    let sent = Cell::new(0_i64);
    let burst_end = Cell::new(BURST);
    let killing = Cell::new(true);
    // Record n goes to partition n % 3, so it belongs at offset n / 3, and each group should see each partition in
    // order.
    let next_unseen = RefCell::new([[0; 3]; 2]);
    let seen = || next_unseen.borrow().iter().map(|group| group.iter().sum::<i64>()).min().unwrap();

    let produce = async {
        let mut deliveries = Vec::new();
        while killing.get() {
            // Between bursts the producer slows down but never stops. At full speed, a slow restart would make the logs
            // longer, and so the next restart slower.
            let (count, pause) = if sent.get() < burst_end.get() { (30, MOMENT / 5) } else { (3, MOMENT) };
            for number in sent.get()..sent.get() + count {
                let value = number.to_string();
                let record = Record::new(TOPIC).partition(number as i32 % 3).value(&value);
                deliveries.push(producer.send(record).await.unwrap());
            }
            sent.set(deliveries.len() as i64);
            tokio::time::sleep(pause).await;
        }
        for (delivery, number) in deliveries.into_iter().zip(0..) {
            assert_eq!(delivery.await.unwrap().offset, Some(number / 3));
        }
    };
    let consume = async |group: usize| {
        let member = site.member(&format!("survivors-{group}"), PROTOCOLS[group]);
        let is_classic = PROTOCOLS[group] == GroupProtocol::Classic;
        let mut member =
            if is_classic { member.assignors([Assignor::CooperativeSticky]) } else { member }.build().unwrap();
        member.subscribe([TOPIC]).unwrap();
        while killing.get() || seen() < sent.get() {
            for record in member.poll(MOMENT).await.unwrap() {
                let index = record.partition.partition();
                assert_eq!(number(&record), record.offset * 3 + i64::from(index));
                // A group may read a record again after a rebalance, but must skip none.
                let next = &mut next_unseen.borrow_mut()[group][index as usize];
                assert!(record.offset <= *next, "{} skipped from {next} to {}", record.partition, record.offset);
                *next = (*next).max(record.offset + 1);
            }
        }
        member.close().await.unwrap();
    };
    let kill = async {
        let progress = async || {
            let goal = sent.get() + 60;
            until("both groups to read new records", async || seen() >= goal).await;
        };
        let burst = async || {
            let before = sent.get();
            burst_end.set(before + BURST);
            until("the producer to reach full speed", async || sent.get() >= before + 60).await;
        };
        for broker in [1, 2, 3, 1, 2, 3] {
            progress().await;
            burst().await;
            site.cluster.kill(broker).await.unwrap();
            progress().await;
            burst().await;
            site.cluster.start(broker).await.unwrap();
            for index in 0..3 {
                site.await_partition(index, |partition| partition.isr.len() == 3).await;
            }
            burst().await;
            site.admin.elect_leaders(Election::Preferred, &[0, 1, 2].map(partition)).await.unwrap();
        }
        killing.set(false);
    };
    let all = async { tokio::join!(produce, consume(0), consume(0), consume(1), consume(1), kill) };
    tokio::time::timeout(DEADLINE * 3, all).await.expect("the run ends");

    let ends = site.admin.list_offsets(&[0, 1, 2].map(partition), OffsetSpec::Latest).await;
    assert_eq!(ends.into_values().map(Result::unwrap).sum::<i64>(), sent.get());
    assert!(producer.stats().retries > 0, "no kill disturbed the producer");
}

#[tokio::test]
async fn a_frozen_leader_is_left_without_waiting_for_a_request_timeout() {
    let site = Site::with_topic(&[&[1, 2, 3]], MIN_ISR).await;
    let (producer, mut consumer) = patient_clients(&site).await;
    site.cluster.pause(1).await.unwrap();
    resume(&site, &producer, &mut consumer).await;
}

#[tokio::test]
async fn a_killed_leader_is_left_for_its_successor() {
    let site = Site::with_topic(&[&[1, 2, 3]], MIN_ISR).await;
    let (producer, mut consumer) = patient_clients(&site).await;
    site.cluster.kill(1).await.unwrap();
    resume(&site, &producer, &mut consumer).await;
}

#[tokio::test]
async fn a_frozen_coordinator_is_left_without_waiting_for_a_request_timeout() {
    let site = Site::with_topic(&[&[1, 2, 3]], MIN_ISR).await;
    site.write(0, 0..2).await;
    for protocol in PROTOCOLS {
        let group = format!("{protocol:?}");
        let mut member = site.member(&group, protocol).request_timeout(NEVER).api_timeout(NEVER).build().unwrap();
        member.subscribe([TOPIC]).unwrap();
        take(&mut member, 1).await;
        member.commit_sync().await.unwrap();
        let coordinator = site.admin.describe_group(&group).await.unwrap().coordinator;
        site.cluster.pause(coordinator).await.unwrap();
        take(&mut member, 1).await;
        in_time("the commit", member.commit_sync()).await.unwrap();
        assert_eq!(member.committed(&[partition(0)]).await.unwrap(), [(partition(0), 2)].into());
        site.cluster.resume(coordinator).await.unwrap();
        member.close().await.unwrap();
    }
}

#[tokio::test]
async fn truncation_by_an_unclean_election_is_reported_to_running_and_to_resuming_consumers() {
    let site = Site::with_topic(&[&[1, 2]], &[("min.insync.replicas", "1")]).await;
    site.write(0, 0..5).await;
    let mut stopped = site.consumer().group("resuming").build().unwrap();
    stopped.assign([partition(0)]).unwrap();
    site.cluster.stop(2).await.unwrap();
    site.write(0, 5..10).await;
    let mut running = site.reader();
    assert_eq!(take(&mut running, 10).await, Vec::from_iter(0..10));
    take(&mut stopped, 10).await;
    stopped.close().await.unwrap();

    site.cluster.stop(1).await.unwrap();
    site.cluster.start(2).await.unwrap();
    site.admin.elect_leaders(Election::Unclean, &[partition(0)]).await.unwrap()[&partition(0)].clone().unwrap();
    // The new log grows past the old one, so that the offsets alone show nothing.
    site.write(0, 100..110).await;
    site.cluster.start(1).await.unwrap();

    let mut resuming = site.consumer().group("resuming").build().unwrap();
    resuming.subscribe([TOPIC]).unwrap();

    for consumer in [&mut running, &mut resuming] {
        let polled = consumer.poll(DEADLINE).await;
        assert!(matches!(polled, Err(ConsumeError::Truncated { diverged_at: 5, position: 10, .. })), "{polled:?}");
        assert_eq!(take(consumer, 10).await, Vec::from_iter(100..110));
    }
}

/// Both are connected to broker 1, and have passed one record.
async fn patient_clients(site: &Site) -> (Producer, Consumer) {
    let producer = Producer::builder(&site.bootstrap).request_timeout(NEVER).delivery_timeout(NEVER).build().unwrap();
    let mut consumer = site.consumer().request_timeout(NEVER).build().unwrap();
    consumer.assign([partition(0)]).unwrap();
    producer.send(Record::new(TOPIC).value("0")).await.unwrap().await.unwrap();
    assert_eq!(take(&mut consumer, 1).await, [0]);
    (producer, consumer)
}

/// Passes another record, and prints how long after the election each side saw it.
async fn resume(site: &Site, producer: &Producer, consumer: &mut Consumer) {
    let delivery = producer.send(Record::new(TOPIC).value("1")).await.unwrap();
    let ((_, elected), (receipt, written), (numbers, read)) = tokio::join!(
        timed(site.await_partition(0, |partition| partition.leader.is_some_and(|leader| leader != 1))),
        timed(in_time("the acknowledgement", delivery)),
        timed(take(consumer, 1)),
    );
    assert_eq!((receipt.unwrap().offset, numbers), (Some(1), vec![1]));
    println!("after the election: written in {:?}, read in {:?}", written - elected, read - elected);
}

async fn timed<T>(future: impl Future<Output = T>) -> (T, Instant) {
    (future.await, Instant::now())
}
