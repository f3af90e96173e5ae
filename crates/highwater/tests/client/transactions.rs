//! The transactional producer and the `read_committed` consumer, in both protocols.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_client::admin::NewTopic;
use highwater_client::producer::{SendCause, TransactionProtocol};
use highwater_client::{ErrorCode, IsolationLevel, OffsetSpec, Producer, Record, TransactionError};

use crate::support::{MOMENT, Site, TOPIC, deliver, in_time, initialized, partition, read_to, take, until};

const PROTOCOLS: [TransactionProtocol; 2] = [TransactionProtocol::V1, TransactionProtocol::Negotiated];
const MIN_ISR: &[(&str, &str)] = &[("min.insync.replicas", "2")];

/// Declares a test for each protocol.
macro_rules! in_both_protocols {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn version_1() {
                super::$name(super::PROTOCOLS[0]).await;
            }

            #[tokio::test]
            async fn version_2() {
                super::$name(super::PROTOCOLS[1]).await;
            }
        }
    )*};
}

in_both_protocols!(
    commits_are_read_and_aborts_are_not,
    a_failed_record_stops_the_commit_and_leaves_no_gap,
    a_successor_or_a_timeout_fences_the_producer,
    offsets_share_the_outcome_of_their_transaction,
    a_transaction_outlives_its_coordinator_and_its_leader,
    an_unanswered_commit_can_only_be_repeated,
    an_unanswered_batch_stops_the_commit_and_never_joins_the_next_transaction,
);

async fn start(site: &Site, protocol: TransactionProtocol) -> Producer {
    initialized(site.transactional("shop").transaction_protocol(protocol)).await
}

async fn epoch(site: &Site) -> i16 {
    site.admin.describe_transaction("shop").await.unwrap().producer_epoch
}

async fn commits_are_read_and_aborts_are_not(protocol: TransactionProtocol) {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    let producer = start(&site, protocol).await;
    let outside = producer.send(Record::new(TOPIC).value("0")).await.unwrap_err();
    assert!(matches!(outside.cause(), SendCause::Transaction(_)), "{outside}");
    for (first, commit) in [(0, true), (10, false), (20, true), (30, false)] {
        producer.begin_transaction().unwrap();
        deliver(&producer, 0, first..first + 2).await;
        // The commit must wait for this record, and the abort may drop it.
        producer.send(Record::new(TOPIC).partition(1).value(&first.to_string())).await.unwrap();
        if commit { producer.commit_transaction().await } else { producer.abort_transaction().await }.unwrap();
        if first == 0 {
            assert_eq!(epoch(&site).await, if protocol == TransactionProtocol::V1 { 0 } else { 1 });
        }
    }
    for commit in [true, false] {
        producer.begin_transaction().unwrap();
        if commit { producer.commit_transaction().await } else { producer.abort_transaction().await }.unwrap();
    }
    assert_eq!(site.read_committed(0).await, [0, 1, 20, 21]);
    assert_eq!(site.read_committed(1).await, [0, 20]);
    assert_eq!(read_to(&mut site.reader(), 0, 12).await, [0, 1, 10, 11, 20, 21, 30, 31]);
}

async fn a_failed_record_stops_the_commit_and_leaves_no_gap(protocol: TransactionProtocol) {
    let site = Site::with_topic(&[&[1]], &[("max.message.bytes", "1000")]).await;
    let producer = start(&site, protocol).await;
    // The broker refuses the first record, and the producer itself the second.
    for (number, size) in [(0, 2000), (1, 2 << 20)] {
        producer.begin_transaction().unwrap();
        deliver(&producer, 0, 100..101).await;
        drop(producer.send(Record::new(TOPIC).value(&vec![0; size])).await);
        let error = producer.commit_transaction().await.unwrap_err();
        assert!(matches!(error, TransactionError::Abortable { .. }), "{error}");
        assert_eq!(error.code(), (number == 0).then_some(ErrorCode::MESSAGE_TOO_LARGE));
        producer.abort_transaction().await.unwrap();

        producer.begin_transaction().unwrap();
        deliver(&producer, 0, number..number + 1).await;
        producer.commit_transaction().await.unwrap();
    }
    assert_eq!(site.read_committed(0).await, [0, 1]);
}

async fn a_successor_or_a_timeout_fences_the_producer(protocol: TransactionProtocol) {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let is_fenced = |error: TransactionError| {
        assert!(
            matches!(error, TransactionError::Fatal { may_be_committed: false, .. }) && error.is_fenced(),
            "{error}"
        );
    };
    let zombie = start(&site, protocol).await;
    zombie.begin_transaction().unwrap();
    deliver(&zombie, 0, 100..101).await;
    let successor = start(&site, protocol).await;
    assert!(!zombie.send(Record::new(TOPIC).value("101")).await.unwrap().await.unwrap_err().may_be_stored());
    is_fenced(zombie.commit_transaction().await.unwrap_err());
    is_fenced(zombie.abort_transaction().await.unwrap_err());
    successor.begin_transaction().unwrap();
    deliver(&successor, 0, 0..1).await;
    successor.commit_transaction().await.unwrap();

    let slow = site.transactional("slow").transaction_protocol(protocol).transaction_timeout(Duration::from_secs(2));
    let slow = initialized(slow).await;
    slow.begin_transaction().unwrap();
    deliver(&slow, 0, 102..103).await;
    assert_eq!(site.read_committed(0).await, [0]);
    is_fenced(slow.commit_transaction().await.unwrap_err());
}

async fn offsets_share_the_outcome_of_their_transaction(protocol: TransactionProtocol) {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    site.write(0, 0..4).await;
    let producer = start(&site, protocol).await;
    let mut member = site.consumer().group("copier").auto_commit(false).build().unwrap();
    member.subscribe([TOPIC]).unwrap();
    for commit in [false, true] {
        assert_eq!(take(&mut member, 2).await, [0, 1]);
        producer.begin_transaction().unwrap();
        producer.send_offsets_to_transaction(member.positions(), member.group_metadata().unwrap()).await.unwrap();
        if commit { producer.commit_transaction().await } else { producer.abort_transaction().await }.unwrap();
        member.seek_to_committed();
    }
    assert_eq!(take(&mut member, 1).await, [2]);

    let former = member.group_metadata().unwrap();
    member.close().await.unwrap();
    producer.begin_transaction().unwrap();
    let error = producer.send_offsets_to_transaction([(partition(0), 4)], former).await.unwrap_err();
    assert!(matches!(error, TransactionError::Abortable { .. }), "{error}");
    assert!(matches!(producer.commit_transaction().await, Err(TransactionError::Abortable { .. })));
    producer.abort_transaction().await.unwrap();

    // A consumer that starts while an offset is pending waits for the outcome.
    producer.begin_transaction().unwrap();
    producer.send_offsets_to_transaction([(partition(0), 3)], "copier").await.unwrap();
    let mut next = site.consumer().group("copier").auto_commit(false).build().unwrap();
    next.assign([partition(0)]).unwrap();
    assert_eq!(next.poll(MOMENT * 10).await.unwrap(), []);
    assert_eq!(site.committed("copier").await[0], Some(2));
    producer.commit_transaction().await.unwrap();
    assert_eq!(take(&mut next, 1).await, [3]);
}

async fn a_transaction_outlives_its_coordinator_and_its_leader(protocol: TransactionProtocol) {
    let site = Site::with_topic(&[&[1, 2, 3], &[2, 3, 1]], MIN_ISR).await;
    let producer = start(&site, protocol).await;
    for (first, kill_coordinator, commit) in [(0, true, true), (10, false, true), (20, true, false)] {
        await_replicas(&site).await;
        producer.begin_transaction().unwrap();
        deliver(&producer, 0, first..first + 2).await;
        let victim = if kill_coordinator {
            site.admin.transaction_coordinator("shop").await.unwrap().id
        } else {
            site.admin.describe_topic(TOPIC).await.unwrap().partitions[0].leader.unwrap()
        };
        site.cluster.kill(victim).await.unwrap();
        deliver(&producer, 0, first + 2..first + 3).await;
        deliver(&producer, 1, first..first + 1).await;
        if commit { producer.commit_transaction().await } else { producer.abort_transaction().await }.unwrap();
        site.cluster.start(victim).await.unwrap();
    }
    assert_eq!(site.read_committed(0).await, [0, 1, 2, 10, 11, 12]);
    assert_eq!(site.read_committed(1).await, [0, 10]);
}

async fn await_replicas(site: &Site) {
    for topic in [TOPIC, "__transaction_state"] {
        until("every replica to be in sync", async || {
            site.admin
                .describe_topic(topic)
                .await
                .is_ok_and(|topic| topic.partitions.iter().all(|each| each.isr.len() == 3))
        })
        .await;
    }
}

async fn an_unanswered_commit_can_only_be_repeated(protocol: TransactionProtocol) {
    let site = Site::with_topic(&[&[1]], &[]).await;
    // Another producer has the coordinator's topic created, which may take longer than this one waits.
    start(&site, protocol).await;
    let producer = site.transactional("shop").transaction_protocol(protocol).max_block(Duration::from_secs(2));
    let producer = initialized(producer).await;
    for (number, cancel) in [(0, false), (1, true)] {
        producer.begin_transaction().unwrap();
        deliver(&producer, 0, number..number + 1).await;
        site.cluster.pause(1).await.unwrap();
        if cancel {
            tokio::time::timeout(MOMENT, producer.commit_transaction()).await.unwrap_err();
        } else {
            assert!(matches!(producer.commit_transaction().await, Err(TransactionError::CommitUnknown { .. })));
        }
        site.cluster.resume(1).await.unwrap();
        assert!(matches!(producer.abort_transaction().await, Err(TransactionError::CommitUnknown { .. })));
        until("the commit to be answered", async || match producer.commit_transaction().await {
            Err(TransactionError::CommitUnknown { .. }) => false,
            committed => committed.map(|()| true).unwrap(),
        })
        .await;
    }
    assert_eq!(site.read_committed(0).await, [0, 1]);
}

async fn an_unanswered_batch_stops_the_commit_and_never_joins_the_next_transaction(protocol: TransactionProtocol) {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let producer = site.transactional("shop").transaction_protocol(protocol).delivery_timeout(Duration::from_secs(2));
    let producer = initialized(producer).await;
    producer.begin_transaction().unwrap();
    deliver(&producer, 0, 100..101).await;
    site.cluster.pause(1).await.unwrap();
    let delivery = producer.send(Record::new(TOPIC).value("101")).await.unwrap();
    assert!(matches!(producer.commit_transaction().await, Err(TransactionError::Abortable { .. })));
    assert!(delivery.await.unwrap_err().may_be_stored());
    site.cluster.resume(1).await.unwrap();
    producer.abort_transaction().await.unwrap();
    assert!(epoch(&site).await > 0);

    site.await_partition(0, |partition| partition.leader.is_some()).await;
    producer.begin_transaction().unwrap();
    deliver(&producer, 0, 0..2).await;
    producer.commit_transaction().await.unwrap();
    assert_eq!(site.read_committed(0).await, [0, 1]);
}

#[tokio::test]
async fn interleaved_transactions_are_filtered_across_small_fetches_and_up_to_the_stable_offset() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let mut producers = Vec::new();
    for (protocol, id) in PROTOCOLS.into_iter().zip(["old", "new"]) {
        producers.push(initialized(site.transactional(id).transaction_protocol(protocol)).await);
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut open = BTreeMap::<usize, Vec<i64>>::new();
    let mut expected = Vec::new();
    for number in 0..120 {
        let index = random.usize(..2);
        if !open.contains_key(&index) {
            producers[index].begin_transaction().unwrap();
        }
        deliver(&producers[index], 0, number..number + 1).await;
        open.entry(index).or_default().push(number);
        match random.u8(..6) {
            0 => producers[index].abort_transaction().await.map(|()| drop(open.remove(&index))).unwrap(),
            1 => producers[index]
                .commit_transaction()
                .await
                .map(|()| expected.extend(open.remove(&index).unwrap()))
                .unwrap(),
            _ => {}
        }
    }
    for index in open.into_keys() {
        producers[index].abort_transaction().await.unwrap();
    }
    expected.sort_unstable();
    assert!((20..100).contains(&expected.len()), "{expected:?}");
    let stable = site.await_stable(0).await;
    producers[0].begin_transaction().unwrap();
    deliver(&producers[0], 0, 200..201).await;
    site.write(0, 201..202).await;

    let mut consumers = Vec::new();
    for bytes in [1, 300, 1 << 20] {
        let consumer = site.consumer().isolation_level(IsolationLevel::ReadCommitted).max_partition_fetch_bytes(bytes);
        let mut consumer = consumer.build().unwrap();
        consumer.assign([partition(0)]).unwrap();
        assert_eq!(read_to(&mut consumer, 0, stable).await, expected, "fetches of {bytes} bytes");
        assert_eq!(consumer.poll(MOMENT).await.unwrap(), []);
        assert_eq!(consumer.lag(&partition(0)), Some(0));
        consumer.seek_to(&[partition(0)], OffsetSpec::Latest).await.unwrap();
        assert_eq!(consumer.position(&partition(0)), Some(stable));
        consumers.push(consumer);
    }
    producers[0].commit_transaction().await.unwrap();
    for consumer in &mut consumers {
        assert_eq!(take(consumer, 2).await, [200, 201]);
    }
}

#[tokio::test]
async fn many_batches_in_flight_commit_in_order() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    site.admin.create_topic(&NewTopic::new("audit")).await.unwrap();
    let mut next = 0;
    for protocol in PROTOCOLS {
        let producer = initialized(site.transactional("shop").transaction_protocol(protocol).batch_size(100)).await;
        for _ in 0..5 {
            producer.begin_transaction().unwrap();
            for number in next..next + 100 {
                let value = number.to_string();
                producer.send(Record::new(TOPIC).partition(0).value(&value)).await.unwrap();
                producer.send(Record::new("audit").value(&value)).await.unwrap();
            }
            in_time("the commit", producer.commit_transaction()).await.unwrap();
            next += 100;
        }
    }
    assert_eq!(site.read_committed(0).await, Vec::from_iter(0..next));
}
