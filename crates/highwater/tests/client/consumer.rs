//! A consumer of assigned partitions: polling, seeking and pausing.

use std::time::Duration;

use futures_util::FutureExt;
use highwater_client::consumer::{ConsumeError, OffsetReset, Utf8};
use highwater_client::{OffsetSpec, Producer, Raw, Record};

use crate::support::{DEADLINE, MOMENT, Site, TOPIC, number, partition, take, until};

#[tokio::test]
async fn a_cancelled_poll_loses_no_record() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let mut consumer = site.consumer().group("cancelled").max_poll_records(7).build().unwrap();
    consumer.subscribe([TOPIC]).unwrap();
    let mut seen = Vec::new();
    let mut cancelled = 0;
    let reading = until("every record", async || {
        // Polled once and dropped, through joining, looking up offsets and fetching.
        while let Some(records) = consumer.poll(DEADLINE).now_or_never() {
            seen.extend(records.unwrap().iter().map(number));
        }
        cancelled += 1;
        assert_eq!(consumer.position(&partition(0)).unwrap_or(0), seen.len() as i64);
        seen.len() == 1000
    });
    let writing = async {
        for first in (0..1000).step_by(100) {
            site.write(0, first..first + 100).await;
        }
    };
    tokio::join!(reading, writing);
    assert_eq!(seen, Vec::from_iter(0..1000));
    assert!(cancelled > 1);
}

#[tokio::test]
async fn a_seek_by_offset_or_time_discards_what_was_prefetched() {
    let site = Site::with_topic(&[&[1]], &[("retention.ms", "-1")]).await;
    site.write(0, 100..200).await;
    let mut consumer = site.reader();
    assert_eq!(take(&mut consumer, 2).await, [100, 101]);
    assert_eq!((consumer.position(&partition(0)), consumer.lag(&partition(0)).is_some()), (Some(2), true));
    consumer.seek(&partition(0), 50).unwrap();
    assert_eq!(take(&mut consumer, 1).await, [150]);
    for (spec, expected) in [(OffsetSpec::Timestamp(170), 170), (OffsetSpec::Earliest, 100)] {
        consumer.seek_to(&[partition(0)], spec).await.unwrap();
        assert_eq!(take(&mut consumer, 1).await, [expected]);
    }
    for (spec, next) in [(OffsetSpec::Latest, 200), (OffsetSpec::Timestamp(9999), 201)] {
        consumer.seek_to(&[partition(0)], spec).await.unwrap();
        site.write(0, next..next + 1).await;
        assert_eq!(take(&mut consumer, 1).await, [next]);
    }
    assert!(matches!(consumer.seek(&partition(1), 0), Err(ConsumeError::NotAssigned(_))));
}

#[tokio::test]
async fn a_paused_partition_keeps_its_place_and_resumes_without_waiting_for_a_long_fetch() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    let mut consumer = site.consumer().fetch_max_wait(DEADLINE * 10).build().unwrap();
    consumer.assign([partition(0), partition(1)]).unwrap();
    site.write(0, 0..5).await;
    assert_eq!(take(&mut consumer, 2).await, [0, 1]);
    consumer.pause(&[partition(0)]).unwrap();
    for next in [10, 11] {
        site.write(1, next..next + 1).await;
        assert_eq!(take(&mut consumer, 1).await, [next]);
    }
    site.write(0, 5..7).await;
    assert!(consumer.poll(MOMENT * 4).await.unwrap().is_empty());
    consumer.resume(&[partition(0)]).unwrap();
    assert_eq!(take(&mut consumer, 5).await, [2, 3, 4, 5, 6]);
}

#[tokio::test]
async fn auto_offset_reset_decides_where_a_lost_consumer_goes() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    site.write(0, 0..3).await;
    let [mut earliest, mut latest, mut none] =
        [OffsetReset::Earliest, OffsetReset::Latest, OffsetReset::None].map(|reset| {
            let mut consumer = site.consumer().offset_reset(reset).build().unwrap();
            consumer.assign([partition(0)]).unwrap();
            consumer
        });
    earliest.seek(&partition(0), 999).unwrap();
    assert_eq!(take(&mut earliest, 1).await, [0]);
    until("the end to be found", async || latest.position(&partition(0)) == Some(3)).await;
    site.write(0, 3..4).await;
    assert_eq!(take(&mut latest, 1).await, [3]);

    assert!(matches!(none.poll(DEADLINE).await, Err(ConsumeError::NoOffset { .. })));
    none.seek(&partition(0), 999).unwrap();
    assert!(matches!(none.poll(DEADLINE).await, Err(ConsumeError::OffsetOutOfRange { offset: 999, .. })));
    none.seek(&partition(0), 2).unwrap();
    assert_eq!(take(&mut none, 1).await, [2]);
}

#[tokio::test]
async fn a_record_that_cannot_be_deserialized_is_reported_in_its_place() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let producer = Producer::builder(&site.bootstrap).linger(Duration::from_secs(100)).build().unwrap();
    for value in [&b"before"[..], b"\xff", b"after"] {
        producer.send(Record::new(TOPIC).value(value)).await.unwrap();
    }
    producer.close().await;
    let mut consumer = site.consumer().deserializers(Raw, Utf8).build().unwrap();
    consumer.assign([partition(0)]).unwrap();
    assert_eq!(consumer.poll(DEADLINE).await.unwrap().pop().unwrap().value.unwrap(), "before");
    assert_eq!(consumer.position(&partition(0)), Some(1));
    assert!(matches!(consumer.poll(DEADLINE).await, Err(ConsumeError::Deserialize { offset: 1, .. })));
    assert_eq!(consumer.poll(DEADLINE).await.unwrap()[0].value.as_deref(), Some("after"));
}

#[tokio::test]
async fn prefetching_stops_at_its_bound_and_goes_on_as_the_caller_polls() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let mut consumer = site.consumer().max_partition_fetch_bytes(1).build().unwrap();
    consumer.assign([partition(0)]).unwrap();
    site.write(0, 0..1).await;
    until("the first fetch", async || consumer.lag(&partition(0)) == Some(1)).await;
    site.write(0, 1..2).await;
    site.write(0, 2..3).await;
    assert_eq!(consumer.lag(&partition(0)), Some(1), "another fetch would have brought the new end");
    assert_eq!(take(&mut consumer, 3).await, [0, 1, 2]);
}
