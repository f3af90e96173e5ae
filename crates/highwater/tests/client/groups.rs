//! Consumers in a group: sharing, committing and being given up.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use highwater_client::admin::NewTopic;
use highwater_client::consumer::{Assignor, ConsumeError, Control, GroupProtocol, RebalanceListener};
use highwater_client::{BoxError, Consumer, TopicPartition};

use crate::support::{DEADLINE, MOMENT, PROTOCOLS, Site, TOPIC, number, partition, take, until};

/// Notes each change that concerns a partition, and commits slowly before a revocation.
#[derive(Clone, Default)]
pub struct Diary(Arc<Mutex<Vec<(&'static str, usize)>>>);

impl Diary {
    fn note(&self, what: &'static str, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.0.lock().unwrap().extend((!partitions.is_empty()).then_some((what, partitions.len())));
        Ok(())
    }

    pub fn entries(&self) -> Vec<(&'static str, usize)> {
        self.0.lock().unwrap().clone()
    }
}

impl RebalanceListener for Diary {
    async fn on_assigned(&mut self, _: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.note("assigned", partitions)
    }

    async fn on_revoked(&mut self, consumer: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        // Longer than the tests' polls, so that each revocation outlives several.
        tokio::time::sleep(MOMENT * 6).await;
        consumer.commit_sync().await?;
        self.note("revoked", partitions)
    }

    async fn on_lost(&mut self, _: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.note("lost", partitions)
    }
}

/// Polls the members until each has this many partitions, and returns the records that they read meanwhile.
pub async fn await_shares(members: &mut [&mut Consumer], share: usize) -> Vec<i64> {
    let mut read = Vec::new();
    until("equal shares", async || {
        for member in members.iter_mut() {
            read.extend(member.poll(MOMENT).await.unwrap().iter().map(number));
        }
        let mut owned: Vec<_> = members.iter().flat_map(|member| member.assignment()).collect();
        owned.sort();
        assert!(owned.is_sorted_by(|left, right| left < right), "a partition has two owners: {owned:?}");
        members.iter().all(|member| member.assignment().len() == share)
    })
    .await;
    read
}

#[tokio::test]
async fn a_listener_commits_before_its_partitions_go_to_another_member() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    site.write(0, 0..5).await;
    site.write(1, 5..10).await;
    let eager = [("assigned", 2), ("revoked", 2), ("assigned", 1)];
    let cooperative = [("assigned", 2), ("revoked", 1)];
    let classic = |assignor| site.consumer().group(format!("{assignor:?}")).assignors([assignor]);
    for (builder, expected) in [
        (classic(Assignor::Range), &eager[..]),
        (classic(Assignor::RoundRobin), &eager),
        (classic(Assignor::CooperativeSticky), &cooperative),
        (site.member("uniform", GroupProtocol::Consumer), &cooperative),
        (site.member("range", GroupProtocol::Consumer).remote_assignor("range"), &cooperative),
    ] {
        let member = || builder.clone().auto_commit(false).build();
        let mut first = member().unwrap();
        let mut second = member().unwrap();
        let diary = Diary::default();
        first.subscribe_with([TOPIC], diary.clone()).unwrap();
        take(&mut first, 10).await;
        second.subscribe([TOPIC]).unwrap();
        assert_eq!(await_shares(&mut [&mut first, &mut second], 1).await, [0; 0]);
        assert_eq!(diary.entries(), expected);
        let moved = second.assignment().remove(0);
        until("the new owner's position", async || second.position(&moved).is_some()).await;
        assert_eq!(second.position(&moved), Some(5));

        first.close().await.unwrap();
        assert_eq!(diary.entries().last(), Some(&("revoked", 1)));
        assert_eq!(await_shares(&mut [&mut second], 2).await, [0; 0]);
    }
}

#[tokio::test]
async fn auto_commit_covers_a_record_only_once_the_caller_polls_again() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    site.write(0, 0..3).await;
    let member = || site.consumer().group("auto").auto_commit_interval(MOMENT).build().unwrap();
    let mut consumer = member();
    consumer.subscribe([TOPIC]).unwrap();
    take(&mut consumer, 3).await;
    tokio::time::sleep(MOMENT * 6).await;
    assert!(site.committed("auto").await[0] < Some(3));
    tokio::select! {
        polled = consumer.poll(DEADLINE * 2) => panic!("{polled:?}"),
        () = until("a commit from within a poll", async || site.committed("auto").await == [Some(3)]) => {}
    }

    site.write(0, 3..6).await;
    assert_eq!(take(&mut consumer, 1).await, [3]);
    consumer.close().await.unwrap();
    let mut successor = member();
    successor.subscribe([TOPIC]).unwrap();
    assert_eq!(take(&mut successor, 2).await, [4, 5]);
}

#[tokio::test]
async fn commits_take_effect_in_the_order_of_the_calls() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let consumer = site.consumer().group("manual").auto_commit(false).build().unwrap();
    for offset in (1..100).rev() {
        consumer.commit_offsets([(partition(0), offset)]);
        tokio::task::yield_now().await;
    }
    consumer.commit_offsets([(partition(0), 0)]).await.unwrap();
    assert_eq!(consumer.committed(&[partition(0)]).await.unwrap(), [(partition(0), 0)].into());
    assert!(matches!(site.reader().commit_sync().await, Err(ConsumeError::Misuse(_))));
}

#[tokio::test]
async fn a_member_that_stops_polling_loses_its_partitions_but_one_that_waits_in_a_poll_does_not() {
    futures_util::future::join_all(PROTOCOLS.map(async |protocol| {
        let site = Site::with_topic(&[&[1]], &[]).await;
        site.write(0, 0..2).await;
        let limit = Duration::from_secs(2);
        let mut consumer = site.member("slow", protocol).max_poll_interval(limit).build().unwrap();
        let diary = Diary::default();
        consumer.subscribe_with([TOPIC], diary.clone()).unwrap();
        take(&mut consumer, 2).await;
        assert!(consumer.poll(limit * 2).await.unwrap().is_empty());
        assert_eq!(diary.entries(), [("assigned", 1)]);

        until("the member to leave", async || site.admin.describe_group("slow").await.unwrap().members.is_empty())
            .await;
        assert!(matches!(consumer.commit_offsets([(partition(0), 1)]).await, Err(ConsumeError::NotAssigned(_))));
        assert!(matches!(consumer.poll(DEADLINE).await, Err(ConsumeError::PollIntervalExceeded { .. })));
        await_shares(&mut [&mut consumer], 1).await;
        assert_eq!(diary.entries(), [("assigned", 1), ("lost", 1), ("assigned", 1)]);
    }))
    .await;
}

#[tokio::test]
async fn a_group_takes_up_new_topics_new_partitions_and_a_new_subscription() {
    futures_util::future::join_all(PROTOCOLS.map(async |protocol| {
        let site = Site::with_topic(&[&[1]], &[]).await;
        let consumer = site.member("growing", protocol).set("metadata.max.age.ms", "200").unwrap();
        let mut consumer = consumer.set("allow.auto.create.topics", "false").unwrap().build().unwrap();
        consumer.subscribe([TOPIC, "later"]).unwrap();
        await_shares(&mut [&mut consumer], 1).await;
        site.admin.create_topic(&NewTopic::new("later").partitions(1)).await.unwrap();
        await_shares(&mut [&mut consumer], 2).await;
        site.admin.grow_topic(TOPIC, 3).await.unwrap();
        await_shares(&mut [&mut consumer], 4).await;
        consumer.subscribe([TOPIC]).unwrap();
        await_shares(&mut [&mut consumer], 3).await;
    }))
    .await;
}
