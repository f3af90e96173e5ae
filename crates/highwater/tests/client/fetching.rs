//! Fetch sessions, and reading from followers.

use std::time::Duration;

use highwater_client::Consumer;
use highwater_client::admin::NewTopic;
use highwater_client::consumer::ConsumerBuilder;
use highwater_lab::{ApiKey, RequestRule, ResponseError};

use crate::support::{MOMENT, NEVER, Site, TOPIC, in_time, partition, take, until};

const SESSIONS: &str = "highwater_incremental_fetch_sessions";
const CACHED: &str = "highwater_incremental_fetch_partitions_cached";
const READER: &str = "reader";

fn assigned(builder: ConsumerBuilder, partitions: i32) -> Consumer {
    let mut consumer = builder.client_id(READER).fetch_max_wait(MOMENT).build().unwrap();
    consumer.assign((0..partitions).map(partition)).unwrap();
    consumer
}

/// Waits until the brokers, from the first on, have these values of a gauge.
async fn await_gauges(site: &Site, name: &str, values: &[u64]) {
    until(&format!("{name} to be {values:?}"), async || {
        for (broker, value) in (1..).zip(values) {
            if !site.scrape(broker).await.contains(&format!("\n{name} {value}\n")) {
                return false;
            }
        }
        true
    })
    .await;
}

#[tokio::test]
async fn a_session_follows_the_partitions_and_is_closed_when_nothing_needs_it() {
    let site = Site::with_topic(&[&[1][..]; 3], &[]).await;
    site.write(2, 0..2).await;
    let mut consumer = assigned(site.consumer(), 3);
    assert_eq!(take(&mut consumer, 2).await, [0, 1]);
    await_gauges(&site, CACHED, &[3]).await;
    consumer.pause(&[partition(0)]).unwrap();
    await_gauges(&site, CACHED, &[2]).await;
    site.write(0, 2..3).await;
    consumer.resume(&[partition(0)]).unwrap();
    assert_eq!(take(&mut consumer, 1).await, [2]);
    consumer.seek(&partition(2), 1).unwrap();
    assert_eq!(take(&mut consumer, 1).await, [1]);
    until("every lag", async || (0..3).all(|index| consumer.lag(&partition(index)) == Some(0))).await;

    consumer.assign([]).unwrap();
    await_gauges(&site, SESSIONS, &[0]).await;
    consumer.assign([partition(1)]).unwrap();
    await_gauges(&site, SESSIONS, &[1]).await;
    until("the first answer", async || consumer.lag(&partition(1)).is_some()).await;
    let dropped = assigned(site.consumer(), 1);
    until("the first answer", async || dropped.lag(&partition(0)).is_some()).await;
    await_gauges(&site, SESSIONS, &[2]).await;
    drop(dropped);
    await_gauges(&site, SESSIONS, &[1]).await;
    consumer.close().await.unwrap();
    await_gauges(&site, SESSIONS, &[0]).await;
}

#[tokio::test]
async fn no_record_is_lost_or_repeated_through_session_errors_lost_answers_and_a_restart() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    let mut consumer = assigned(site.consumer(), 2);
    await_gauges(&site, CACHED, &[2]).await;
    let faults = [
        RequestRule::fail(ApiKey::Fetch, ResponseError::InvalidFetchSessionEpoch),
        RequestRule::fail(ApiKey::Fetch, ResponseError::FetchSessionTopicIdError),
        RequestRule::lose_reply(ApiKey::Fetch),
        RequestRule::late(ApiKey::Fetch, MOMENT * 2),
        RequestRule::fail(ApiKey::Fetch, ResponseError::FetchSessionIdNotFound).count(3),
    ];
    let mut next = 0;
    let mut pass_records = async |consumer: &mut Consumer| {
        for index in [0, 1] {
            site.write(index, next..next + 3).await;
            assert_eq!(take(consumer, 3).await, Vec::from_iter(next..next + 3));
            next += 3;
        }
    };
    for fault in faults {
        let armed = site.cluster.arm(fault.client(READER));
        pass_records(&mut consumer).await;
        assert!(in_time("the fault", armed.fired()).await);
        pass_records(&mut consumer).await;
    }
    site.cluster.restart(1).await.unwrap();
    pass_records(&mut consumer).await;
    await_gauges(&site, CACHED, &[2]).await;
    assert!(consumer.poll(MOMENT * 3).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_broker_that_keeps_no_sessions_serves_all_the_same() {
    let site = Site::start_with(1, |cluster| cluster.setting("max.incremental.fetch.session.cache.slots", 0)).await;
    site.admin.create_topic(&NewTopic::new(TOPIC).partitions(2)).await.unwrap();
    let mut consumer = assigned(site.consumer(), 2);
    for number in 0..4 {
        site.write(number as i32 % 2, number..number + 1).await;
        assert_eq!(take(&mut consumer, 1).await, [number]);
    }
    await_gauges(&site, SESSIONS, &[0]).await;
}

/// Broker 1 leads the partition, and broker 3 is in the rack `c`.
async fn racked_site() -> Site {
    let site = Site::start_with(3, |cluster| cluster.racks(["a", "b", "c"])).await;
    site.admin.create_topic(&NewTopic::new(TOPIC).replicas(vec![vec![1, 2, 3]])).await.unwrap();
    site.write(0, 0..2).await;
    site
}

#[tokio::test]
async fn records_come_from_the_follower_in_the_rack_and_from_the_leader_when_that_one_freezes() {
    let site = racked_site().await;
    let mut consumer = assigned(site.consumer().rack("c").request_timeout(NEVER), 1);
    assert_eq!(take(&mut consumer, 2).await, [0, 1]);
    await_gauges(&site, SESSIONS, &[0, 0, 1]).await;
    site.cluster.cut_client(READER, 1).await.unwrap();
    site.write(0, 2..4).await;
    assert_eq!(take(&mut consumer, 2).await, [2, 3]);
    site.cluster.heal().await.unwrap();

    site.cluster.pause(3).await.unwrap();
    site.write(0, 4..6).await;
    assert_eq!(take(&mut consumer, 2).await, [4, 5]);
}

#[tokio::test]
async fn the_leader_serves_while_only_this_client_cannot_reach_the_follower() {
    let site = racked_site().await;
    let second = Duration::from_secs(1);
    let builder = site.consumer().rack("c").request_timeout(second).connect_timeout(second);
    let mut consumer = assigned(builder.set("metadata.max.age.ms", "1000").unwrap(), 1);
    assert_eq!(take(&mut consumer, 2).await, [0, 1]);
    site.cluster.cut_client(READER, 3).await.unwrap();
    site.write(0, 2..4).await;
    assert_eq!(take(&mut consumer, 2).await, [2, 3]);
    site.cluster.heal().await.unwrap();
    await_gauges(&site, SESSIONS, &[0]).await;

    // Only the leader can say that this offset is out of range.
    consumer.seek(&partition(0), 1000).unwrap();
    assert_eq!(take(&mut consumer, 4).await, [0, 1, 2, 3]);
}
