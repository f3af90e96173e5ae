//! What the producer stores, and what it says when it cannot.

use std::borrow::Cow;
use std::time::Duration;

use highwater_client::producer::{Acks, Compression, SendCause, Serializer};
use highwater_client::{BoxError, Error, ErrorCode, Producer, Raw, Record};

use crate::support::{MOMENT, Site, TOPIC, in_time, take, take_records};

struct Decimal;

impl Serializer<i64> for Decimal {
    fn serialize<'a>(&self, _: &str, number: &'a i64) -> Result<Cow<'a, [u8]>, BoxError> {
        Ok(u64::try_from(*number)?.to_string().into_bytes().into())
    }
}

#[tokio::test]
async fn a_record_comes_back_as_it_was_sent_in_every_codec() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let mut reader = site.reader();
    let codecs = [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
    for (codec, offset) in codecs.into_iter().zip((0..).step_by(2)) {
        let producer = Producer::builder(&site.bootstrap).compression(codec).linger(Duration::from_secs(100));
        let producer = producer.build().unwrap();
        let full = Record::new(TOPIC).key("").value(&[0, 255]).timestamp(7).header("a", "1").raw_header(b"a", None);
        let deliveries = [producer.send(full).await.unwrap(), producer.send(Record::new(TOPIC)).await.unwrap()];
        in_time("a flush to cut the linger short", producer.flush()).await;
        assert_eq!(deliveries.map(|each| each.result().unwrap().unwrap().offset), [Some(offset), Some(offset + 1)]);
        assert_eq!(producer.stats().batches, 1);

        let [full, empty] = &take_records(&mut reader, 2).await[..] else { unreachable!() };
        assert_eq!((full.key.as_deref(), full.value.as_deref()), (Some(&b""[..]), Some(&[0, 255][..])));
        let headers: Vec<_> = full.headers.iter().map(|header| (&header.name[..], header.value.as_deref())).collect();
        assert_eq!(headers, [(&b"a"[..], Some(&b"1"[..])), (b"a", None)]);
        assert_eq!((full.timestamp, &empty.key, &empty.value, empty.offset), (7, &None, &None, offset + 1));
    }
}

#[tokio::test]
async fn every_level_of_acks_stores_a_serialized_record_and_a_closed_producer_takes_none() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    for (acks, number, offset) in [(Acks::All, 0, Some(0)), (Acks::Leader, 1, Some(1)), (Acks::None, 2, None)] {
        let producer = Producer::builder(&site.bootstrap).acks(acks).serializers(Raw, Decimal).build().unwrap();
        let error = producer.send(Record::new(TOPIC).value(&-1)).await.unwrap_err();
        assert!(matches!(error.cause(), SendCause::Serialize(_)), "{error}");
        let delivery = producer.send(Record::new(TOPIC).value(&number)).await.unwrap();
        producer.close().await;
        assert_eq!(delivery.await.unwrap().offset, offset);
        assert!(matches!(producer.send(Record::new(TOPIC)).await.unwrap_err().cause(), SendCause::Closed));
    }
    assert_eq!(take(&mut site.reader(), 3).await, [0, 1, 2]);
}

#[tokio::test]
async fn a_refused_record_is_certainly_not_stored_and_does_not_hold_up_the_next() {
    let site = Site::with_topic(&[&[1]], &[("max.message.bytes", "1000")]).await;
    let producer = Producer::builder(&site.bootstrap).batch_size(0).build().unwrap();
    let send = async |value: &[u8]| producer.send(Record::new(TOPIC).value(value)).await;
    send(b"0").await.unwrap().await.unwrap();
    let (refused, next) = (send(&[0; 2000]).await.unwrap(), send(b"1").await.unwrap());
    let error = refused.await.unwrap_err();
    assert!(matches!(error.cause(), SendCause::Cluster(error) if error.code() == Some(ErrorCode::MESSAGE_TOO_LARGE)));
    assert!(!error.may_be_stored());
    assert_eq!(next.await.unwrap().offset, Some(1));

    assert!(matches!(send(&vec![0; 2 << 20]).await.unwrap_err().cause(), SendCause::TooLarge { .. }));
    let error = producer.send(Record::new(TOPIC).partition(1)).await.unwrap_err();
    assert_eq!(error.to_string(), "the record was not stored: topic orders has no partition 1, only 0 to 0");
    site.admin.grow_topic(TOPIC, 2).await.unwrap();
    assert_eq!(producer.send(Record::new(TOPIC).partition(1)).await.unwrap().await.unwrap().partition, 1);
}

#[tokio::test]
async fn a_timeout_is_uncertain_only_if_a_broker_may_have_taken_the_record() {
    let site = Site::with_topic(&[&[1, 2]], &[("min.insync.replicas", "2")]).await;
    site.write(0, 0..1).await;
    let producer = Producer::builder(&site.bootstrap).delivery_timeout(Duration::from_secs(2)).build().unwrap();
    let send = async |value: &str| producer.send(Record::new(TOPIC).value(value)).await.unwrap().await;
    send("1").await.unwrap();

    site.cluster.pause(1).await.unwrap();
    site.cluster.pause(2).await.unwrap();
    let error = send("2").await.unwrap_err();
    assert!(error.may_be_stored() && matches!(error.cause(), SendCause::Cluster(Error::TimedOut { .. })), "{error}");

    site.cluster.resume(1).await.unwrap();
    site.cluster.kill(2).await.unwrap();
    site.await_partition(0, |partition| partition.leader == Some(1) && partition.isr == [1]).await;
    let error = send("3").await.unwrap_err();
    assert!(!error.may_be_stored() && error.to_string().contains("NOT_ENOUGH_REPLICAS"), "{error}");

    site.cluster.start(2).await.unwrap();
    site.await_partition(0, |partition| partition.isr.len() == 2).await;
    let last = send("4").await.unwrap().offset.unwrap();
    let stored = take(&mut site.reader(), last as usize + 1).await;
    assert!(stored == [0, 1, 4] || stored == [0, 1, 2, 4], "{stored:?}");
}

#[tokio::test]
async fn a_full_buffer_holds_the_caller_back_until_the_broker_catches_up() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let builder = || Producer::builder(&site.bootstrap).buffer_memory(10_000);
    let patient = builder().build().unwrap();
    let impatient = builder().max_block(Duration::from_secs(2)).build().unwrap();
    let record = || Record::new(TOPIC).value(&[0; 4000]);
    for producer in [&patient, &impatient] {
        producer.send(record()).await.unwrap().await.unwrap();
    }
    site.cluster.pause(1).await.unwrap();
    for producer in [&patient, &patient, &impatient, &impatient] {
        producer.send(record()).await.unwrap();
    }
    let error = impatient.send(record()).await.unwrap_err();
    assert!(matches!(error.cause(), SendCause::BufferFull { .. }) && !error.may_be_stored(), "{error}");
    let mut blocked = std::pin::pin!(patient.send(record()));
    assert!(tokio::time::timeout(MOMENT * 4, &mut blocked).await.is_err());
    assert!(patient.stats().buffered_bytes <= 10_000);

    site.cluster.resume(1).await.unwrap();
    in_time("room", blocked).await.unwrap().await.unwrap();
    assert_eq!((patient.stats().records, patient.stats().buffered_bytes), (4, 0));
}
