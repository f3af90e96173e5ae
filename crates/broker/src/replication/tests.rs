//! Partitions, their send queues and the replica manager, on real logs and without a network.

use std::io::ErrorKind;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_metadata::{BrokerEpoch, LeaderEpoch, MetadataImage, NodeId, Offset};
use highwater_rpc::replication::v1 as pb;
use highwater_wire::batch::{ValidationConfig, validate};
use tempfile::TempDir;
use tokio::runtime::Handle;

use super::codec::{decode_progress, decode_subscribe, decode_update};
use super::follower_queue::FollowerSendQueue;
use super::leader_queue::{LeaderSendQueue, Priority};
use super::partition::{Acks, Partition, PartitionWriter, PendingAppend, PendingReports};
use super::recovery::Recovered;
use super::testing::{PARTITION, TestReplicas, absent_controller, batch, open, soon, until};
use super::{ReplicaManager, ReplicaManagerConfig};
use crate::error::PartitionError;
use crate::replica::messages::{ReplicaOffsets, SubscriptionId};

const BROKER_EPOCH: BrokerEpoch = BrokerEpoch(7);

/// A stream from broker 2 to its leader, broker 1. The test moves its messages by hand.
struct Stream {
    leader: Arc<Partition>,
    follower: Arc<Partition>,
    to_follower: Arc<LeaderSendQueue>,
    to_leader: Arc<FollowerSendQueue>,
}

impl Stream {
    fn new(leader: &Arc<Partition>, follower: &Arc<Partition>) -> Self {
        Self {
            leader: leader.clone(),
            follower: follower.clone(),
            to_follower: Arc::new(LeaderSendQueue::new(NodeId(2))),
            to_leader: Arc::new(FollowerSendQueue::new(pb::Hello { leader: 1, follower: 2, ..Default::default() })),
        }
    }

    fn subscribe(&self, number: u64) {
        self.follower.subscribe(&self.to_leader, subscription(number));
        self.deliver_to_leader();
    }

    fn deliver_to_leader(&self) {
        let Poll::Ready(Some(message)) = self.to_leader.poll_message(&mut task::Context::from_waker(Waker::noop()))
        else {
            panic!("the follower has nothing to send");
        };
        for subscribe in message.subscribes {
            self.leader.on_subscribe(&self.to_follower, &decode_subscribe(subscribe, BROKER_EPOCH).unwrap().1);
        }
        for ack in message.acknowledges {
            let progress = decode_progress(ack.progress).unwrap();
            self.leader.on_acknowledged(NodeId(2), subscription(ack.subscription), progress);
        }
    }

    fn deliver_to_follower(&self) {
        let Poll::Ready(Some(message)) = self.to_follower.poll_message(&mut task::Context::from_waker(Waker::noop()))
        else {
            panic!("the leader has nothing to send");
        };
        for update in message.updates {
            let (_, subscription, update) = decode_update(update, BROKER_EPOCH).unwrap();
            self.follower.on_update(subscription, update);
        }
        await_written(&self.follower);
    }
}

fn subscription(number: u64) -> SubscriptionId {
    SubscriptionId { broker_epoch: BROKER_EPOCH, number }
}

fn two_brokers() -> [TestReplicas; 2] {
    [1, 2].map(|id| TestReplicas::new(id, "orders"))
}

fn stage(leader: &Arc<Partition>, value: &str) -> PendingAppend {
    let batch = validate(batch(value), &ValidationConfig::default()).unwrap();
    leader.append(vec![batch], Acks::All, None).remove(0).unwrap()
}

fn append(leader: &Arc<Partition>, value: &str) -> PendingAppend {
    let pending = stage(leader, value);
    await_written(leader);
    pending
}

fn await_written(partition: &Partition) {
    until(|| partition.inspect(|state| state.log.staged_bytes() == 0));
}

fn log_end(partition: &Partition) -> i64 {
    partition.inspect(|state| state.log.end().0)
}

fn high_watermark(partition: &Partition) -> i64 {
    partition.inspect(|state| state.replica.high_watermark().0)
}

#[tokio::test]
async fn a_write_is_acknowledged_once_the_follower_has_written_it() {
    let [mut one, mut two] = two_brokers();
    let stream = Stream::new(&one.set_isr(1, &[1, 2]), &two.set_isr(1, &[1, 2]));
    stream.subscribe(1);

    let mut write = append(&stream.leader, "a");
    stream.deliver_to_follower();
    assert_eq!(log_end(&stream.follower), 1);
    assert!(write.try_confirmed().is_none());
    stream.deliver_to_leader();
    assert!(matches!(write.try_confirmed(), Some(Ok(()))));

    assert_eq!(high_watermark(&stream.follower), 0);
    assert_eq!(stream.to_follower.take_offsets_updates(), [PARTITION]);
    // The first update is put off, because records have only just been sent.
    stream.leader.send_offsets_update(&stream.to_follower);
    assert_eq!(stream.to_follower.take_offsets_updates(), [PARTITION]);
    stream.leader.send_offsets_update(&stream.to_follower);
    stream.deliver_to_follower();
    assert_eq!(high_watermark(&stream.follower), 1);
}

#[tokio::test]
async fn a_lagging_follower_is_served_from_disk_and_then_from_memory() {
    let [mut one, mut two] = two_brokers();
    let stream = Stream::new(&one.set_isr(1, &[1]), &two.set_isr(1, &[1]));
    append(&stream.leader, "old");
    stream.subscribe(1);

    assert_eq!(stream.to_follower.next_lagging(Priority::Live), None, "it is outside the ISR");
    assert_eq!(stream.to_follower.next_lagging(Priority::CatchUp), Some(PARTITION));
    stream.leader.catch_up(&stream.to_follower, Priority::CatchUp);
    append(&stream.leader, "new");
    assert_eq!(stream.to_follower.next_lagging(Priority::CatchUp), None);
    stream.deliver_to_follower();
    assert_eq!(log_end(&stream.follower), 2);
}

#[tokio::test]
async fn a_throttled_follower_waits_apart_until_producers_wait_for_it() {
    let [mut one, mut two] = two_brokers();
    let stream = Stream::new(&one.set_isr(1, &[1]), &two.set_isr(1, &[1]));
    let mut throttle = |isr: &[i32]| {
        let mut image = one.image_with(1, isr);
        let topic = Arc::make_mut(image.topics.get_mut(&PARTITION.topic).unwrap());
        topic.overrides = Arc::new([("follower.replication.throttled.replicas".into(), "0:2".into())].into());
        one.apply(image);
    };
    throttle(&[1]);
    stream.to_follower.follower_rate.set(Some(1));
    append(&stream.leader, "a");
    append(&stream.leader, "b");
    stream.subscribe(1);
    let queue = &stream.to_follower;
    let next_throttled =
        || queue.next_throttled(|_| stream.leader.throttled_rates(queue), &Default::default(), Default::default());

    assert_eq!(queue.next_lagging(Priority::CatchUp), None);
    assert_eq!(next_throttled(), Some(PARTITION));
    stream.leader.catch_up_throttled(queue);
    stream.deliver_to_follower();
    assert_eq!(log_end(&stream.follower), 1);
    assert_eq!(next_throttled(), None, "the follower has given no receipt");

    throttle(&[1, 2]);
    assert_eq!(queue.next_lagging(Priority::Live), Some(PARTITION));
    stream.leader.catch_up(queue, Priority::Live);
    stream.deliver_to_follower();
    assert_eq!(log_end(&stream.follower), 2);
}

#[tokio::test]
async fn a_follower_cannot_commit_records_that_it_was_not_sent() {
    let [mut one, mut two] = two_brokers();
    let stream = Stream::new(&one.set_isr(1, &[1, 2]), &two.set_isr(1, &[1, 2]));
    append(&stream.leader, "a");
    stream.subscribe(1);
    let claim = ReplicaOffsets { written: Offset(1), ..Default::default() };
    stream.leader.on_acknowledged(NodeId(2), subscription(1), claim);
    assert_eq!(high_watermark(&stream.leader), 0);

    stream.leader.catch_up(&stream.to_follower, Priority::Live);
    stream.leader.on_acknowledged(NodeId(2), subscription(1), claim);
    assert_eq!(high_watermark(&stream.leader), 1);
}

#[tokio::test]
async fn a_deposed_leader_fails_its_writes_and_truncates_them_before_it_follows() {
    let [mut one, mut two] = two_brokers();
    let mut write = append(&two.set_isr(1, &[2, 1]), "lost");
    let stream = Stream::new(&one.set_isr(2, &[1]), &two.set_isr(2, &[1]));
    assert!(matches!(write.try_confirmed(), Some(Err(PartitionError::NotLeader))));
    let queue = soon(two.shared.subscriptions.next_unclaimed()).await;
    assert_eq!(queue.leader, NodeId(1));
    soon(queue.changed.notified()).await;

    stream.subscribe(1);
    stream.deliver_to_follower();
    soon(queue.changed.notified()).await;
    assert_eq!(log_end(&stream.follower), 0);
    assert_eq!(two.shared.storage.unreported().len(), 1, "the truncated tail is kept for a report");
}

#[tokio::test]
async fn a_replica_reports_its_log_end_for_as_long_as_there_is_no_leader() {
    let mut broker = TestReplicas::new(1, "orders");
    append(&broker.set_isr(1, &[1]), "a");
    assert!(broker.shared.reports.take().is_empty());

    broker.set_isr(2, &[]);
    let partition = broker.shared.reports.take().remove(&PARTITION).unwrap();
    let mut reports = PendingReports::default();
    assert!(partition.collect_reports(&mut reports));
    assert_eq!(reports.log_ends[0].end.offset, Offset(1));

    broker.set_isr(3, &[1]);
    assert!(!partition.collect_reports(&mut reports));
}

#[tokio::test]
async fn a_log_is_set_aside_unless_the_metadata_shows_its_deletion() {
    for is_deleted in [true, false] {
        let mut broker = TestReplicas::new(1, "orders");
        append(&broker.set_isr(1, &[1]), "a");
        let mut image = MetadataImage::default();
        if is_deleted {
            image.deleted_topics.insert(PARTITION.topic);
        }
        broker.apply(image);
        assert!(broker.snapshots.current().replica(PARTITION).is_none());
        assert!(broker.shared.storage.discover().unwrap().is_empty());
        assert_eq!(broker.shared.storage.unreported().len(), usize::from(!is_deleted));
    }
}

#[tokio::test]
async fn the_work_queues_do_not_keep_a_stopped_partition_alive() {
    let mut broker = TestReplicas::new(1, "orders");
    broker.set_isr(1, &[1, 2]);
    broker.set_isr(2, &[2]);
    let partition = Arc::downgrade(&broker.set_isr(3, &[]));
    assert_eq!(broker.applier.stop_replicas().len(), 1);
    assert!(partition.upgrade().is_none());
}

#[tokio::test]
async fn a_clean_stop_counts_for_one_start_only() {
    let folder = TempDir::new().unwrap();
    let directory = Arc::new(DataDirectory::open(highwater_env::os::host(), folder.path(), NodeId(1)).unwrap());
    let recovered = Recovered { stopped_cleanly: Some(BROKER_EPOCH), ..open(&directory) };
    let config = ReplicaManagerConfig::new(&Arc::default(), Default::default());
    let env = Env::new(directory.host().clone(), Handle::current());
    let manager = ReplicaManager::new(config, env, absent_controller(&directory), directory.clone(), recovered);
    manager.close_logs(&manager.stop()).unwrap();
    assert_eq!(open(&directory).stopped_cleanly, Some(BROKER_EPOCH));
    assert_eq!(open(&directory).stopped_cleanly, None);
}

#[tokio::test]
async fn a_leader_whose_write_hangs_steps_down_at_once_and_follows_when_the_write_returns() {
    let mut broker = TestReplicas::new(1, "orders");
    let partition = broker.set_isr(1, &[1, 2]);
    broker.disk.hang();
    let mut stuck = stage(&partition, "stuck");
    broker.disk.await_caller();
    let mut behind = stage(&partition, "behind");

    broker.set_isr(2, &[2]);
    assert!(matches!(stuck.try_confirmed(), Some(Err(PartitionError::NotLeader))));
    assert!(matches!(behind.try_confirmed(), Some(Err(PartitionError::NotLeader))));
    assert_eq!(partition.inspect(|state| (state.replica.leads(), state.replica.follows())), (None, None));

    broker.disk.release(None);
    soon(broker.shared.applier.due.notified()).await;
    assert_eq!(partition.inspect(|state| state.replica.follows()), Some(NodeId(2)));
    assert_eq!(partition.inspect(|state| state.log.staged_end()), Offset(2));
}

#[tokio::test]
async fn a_replica_takes_no_role_and_reports_no_log_end_during_a_truncation() {
    let [mut one, mut two] = two_brokers();
    append(&two.set_isr(1, &[2, 1]), "lost");
    let stream = Stream::new(&one.set_isr(2, &[1]), &two.set_isr(2, &[1]));
    stream.subscribe(1);
    two.disk.hang();
    stream.deliver_to_follower();
    two.disk.await_caller();

    two.set_isr(3, &[]);
    let mut reports = PendingReports::default();
    stream.follower.collect_reports(&mut reports);
    assert!(reports.log_ends.is_empty());

    two.disk.release(None);
    soon(two.shared.applier.due.notified()).await;
    stream.follower.collect_reports(&mut reports);
    assert_eq!(reports.log_ends[0].end.offset, Offset(0));
}

#[tokio::test]
async fn a_failed_write_fails_all_that_is_staged_and_ends_a_coordinators_writer() {
    let mut broker = TestReplicas::new(1, "orders");
    let partition = broker.set_isr(1, &[1]);
    let writer = PartitionWriter::new(&partition, LeaderEpoch(1)).unwrap();
    broker.disk.hang();
    let mut first = stage(&partition, "first");
    broker.disk.await_caller();
    let unwritten = validate(batch("second"), &ValidationConfig::default()).unwrap();
    assert_eq!(writer.append(unwritten, None).unwrap(), Offset(2));

    broker.disk.release(Some(ErrorKind::StorageFull));
    assert!(matches!(soon(first.confirmed()).await, Err(PartitionError::Storage(_))));
    partition.on_space_freed();
    assert_eq!(append(&partition, "third").base, Offset(0));
    append(&partition, "fourth");
    assert_eq!(high_watermark(&partition), 2);
    assert!(writer.high_watermark(None).is_err(), "it would take its own batch for committed");
}

#[tokio::test]
async fn records_that_are_written_during_a_catch_up_read_close_the_gap() {
    let [mut one, mut two] = two_brokers();
    let stream = Stream::new(&one.set_isr(1, &[1]), &two.set_isr(1, &[1]));
    append(&stream.leader, "old");
    stream.subscribe(1);
    assert_eq!(stream.to_follower.next_lagging(Priority::CatchUp), Some(PARTITION));

    one.disk.hang();
    std::thread::scope(|scope| {
        scope.spawn(|| stream.leader.catch_up(&stream.to_follower, Priority::CatchUp));
        one.disk.await_caller();
        append(&stream.leader, "meanwhile");
        one.disk.release(None);
    });
    assert_eq!(stream.to_follower.next_lagging(Priority::CatchUp), None);
    stream.deliver_to_follower();
    assert_eq!(log_end(&stream.follower), 2);
}

#[tokio::test]
async fn a_log_whose_creation_hangs_is_taken_up_when_it_exists() {
    let mut broker = TestReplicas::new(1, "orders");
    broker.disk.hang();
    let image = broker.image_with(1, &[1]);
    broker.apply(image.clone());
    assert!(broker.snapshots.current().topic_named("orders").unwrap().replica(0).is_none());

    broker.disk.release(None);
    soon(broker.shared.applier.due.notified()).await;
    broker.apply(image);
    let partition = broker.snapshots.current().replica(PARTITION).unwrap().clone();
    assert_eq!(append(&partition, "a").base, Offset(0));
}

#[tokio::test]
async fn the_logs_behind_a_creation_that_hangs_are_created_in_a_later_pass() {
    let mut broker = TestReplicas::new(1, "orders");
    let mut image = broker.image_with(1, &[1]);
    let topic = Arc::make_mut(image.topics.get_mut(&PARTITION.topic).unwrap());
    topic.partitions = vec![topic.partitions[0].clone(); 200];
    broker.disk.hang();
    broker.apply(image.clone());
    assert_eq!(broker.snapshots.current().replicas().count(), 0);

    broker.disk.release(None);
    soon(broker.shared.applier.due.notified()).await;
    assert_eq!(broker.shared.storage.discover().unwrap().len(), 1, "the job has begun no other creation");
    until(|| {
        broker.apply(image.clone());
        broker.snapshots.current().replicas().count() == 200
    });
}
