//! What all the partitions of a broker share.
//!
//! A partition never calls the tasks that work on it. It puts itself in one of these queues, and a task takes it from
//! there. The queues hold weak references, because every partition holds the queues.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use highwater_env::Env;
use highwater_log::LogManager;
use highwater_metadata::protocol::Report;
use highwater_metadata::{MonotonicTime, NodeId, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Partition;
use crate::replication::closed_streams::ClosedStreams;
use crate::replication::disk_waits::DiskWaitTracker;
use crate::replication::peer_contacts::PeerContacts;
use crate::replication::throttle::ReplicationThrottles;

/// While no controller answers, this many reports of aborts are kept. The history would not keep more.
const MAX_ABORT_REPORTS: usize = 2048;

pub struct PartitionShared {
    pub node_id: NodeId,
    /// `replica.lag.time.max.ms`.
    pub lag_limit: Duration,
    pub env: Env,
    pub storage: LogManager,
    pub disk_waits: Arc<DiskWaitTracker>,
    pub peer_contacts: PeerContacts,
    pub closed_streams: Arc<ClosedStreams>,
    pub throttles: ReplicationThrottles,
    /// The number of logs that have been created or removed.
    pub metadata_progress: AtomicU64,
    pub reports: ReportQueue,
    pub aborts: Arc<AbortReports>,
    pub subscriptions: SubscribeQueues,
    pub applier: ApplierQueue,
    pub timers: Timers,
    pub repairs: RepairQueue,
    /// This is notified when a high watermark moves.
    pub checkpoint_due: Notify,
    /// This is notified when a log or a topic has been deleted.
    pub removal_due: Notify,
    /// Those who wait for this are woken when a follower has finished a write.
    pub follower_written: Notify,
}

/// The partitions that have something new to tell the controller.
#[derive(Default)]
pub struct ReportQueue {
    partitions: PartitionSet,
    pub enqueued: Notify,
    /// This is notified when a truncated tail waits on disk to be reported.
    pub truncated: Notify,
}

/// Asks for another snapshot of the same metadata, because something that waited for the disk can now go on.
#[derive(Default)]
pub struct ApplierQueue {
    /// These partitions have begun their leader epoch late.
    pub new_epochs: PartitionSet,
    pub due: Notify,
}

/// The aborts that no producer has asked for, on their way to the cluster's history.
#[derive(Default)]
pub struct AbortReports {
    waiting: Mutex<VecDeque<Report>>,
    added: Notify,
}

/// One queue for each other broker.
#[derive(Default)]
pub struct SubscribeQueues {
    by_leader: Mutex<BTreeMap<NodeId, Arc<SubscribeQueue>>>,
    /// The queues that have no fetcher yet.
    unclaimed: Mutex<Vec<Arc<SubscribeQueue>>>,
    added: Notify,
}

/// The partitions that are to subscribe to one leader.
pub struct SubscribeQueue {
    pub leader: NodeId,
    pub partitions: PartitionSet,
    pub changed: Notify,
}

/// The next deadline of each replica. A busy replica's deadline only ever moves later, so it keeps its early timer and
/// sets a new one when that fires. This lock is therefore taken once for each lag limit, not for each write.
#[derive(Default)]
pub struct Timers {
    pending: Mutex<BTreeMap<(MonotonicTime, PartitionId), Weak<Partition>>>,
    /// This is notified when a deadline is set before all the others.
    pub earlier: Notify,
}

/// The replicas on this broker that have known damage.
#[derive(Default)]
pub struct RepairQueue {
    /// Each replica is listed with the cause of its last failed repair, so that the same cause is logged only once.
    pub replicas: Mutex<BTreeMap<PartitionId, String>>,
    pub found: Notify,
}

/// A set of partitions. If a partition was deleted and assigned again, the one that was added last counts.
#[derive(Default)]
pub struct PartitionSet(Mutex<BTreeMap<PartitionId, Weak<Partition>>>);

impl PartitionShared {
    pub fn new(node_id: NodeId, lag_limit: Duration, env: Env, storage: LogManager) -> Arc<Self> {
        Arc::new(Self {
            node_id,
            lag_limit,
            disk_waits: Arc::new(DiskWaitTracker::new(env.clock.clone(), lag_limit)),
            env,
            storage,
            peer_contacts: PeerContacts::default(),
            closed_streams: Arc::default(),
            throttles: ReplicationThrottles::default(),
            metadata_progress: AtomicU64::new(0),
            reports: ReportQueue::default(),
            aborts: Arc::default(),
            subscriptions: SubscribeQueues::default(),
            applier: ApplierQueue::default(),
            timers: Timers::default(),
            repairs: RepairQueue::default(),
            checkpoint_due: Notify::new(),
            removal_due: Notify::new(),
            follower_written: Notify::new(),
        })
    }
}

impl ReportQueue {
    pub fn enqueue(&self, partition: &Arc<Partition>) {
        self.partitions.insert(partition);
        self.enqueued.notify_one();
    }

    pub fn take(&self) -> BTreeMap<PartitionId, Arc<Partition>> {
        self.partitions.take().map(|partition| (partition.id, partition)).collect()
    }
}

impl ApplierQueue {
    pub fn enqueue(&self, partition: &Arc<Partition>) {
        self.new_epochs.insert(partition);
        self.due.notify_one();
    }
}

impl AbortReports {
    pub fn push(&self, report: Report) {
        let mut waiting = self.waiting.lock();
        if waiting.len() == MAX_ABORT_REPORTS {
            waiting.pop_front();
        }
        waiting.push_back(report);
        self.added.notify_one();
    }

    /// Waits until there is a report, and returns all that there are.
    pub async fn take(&self) -> Vec<Report> {
        loop {
            let reports = Vec::from(mem::take(&mut *self.waiting.lock()));
            if !reports.is_empty() {
                return reports;
            }
            self.added.notified().await;
        }
    }
}

impl SubscribeQueues {
    /// Has a partition of the current snapshot subscribe to its leader.
    pub fn add_partition(&self, leader: NodeId, partition: &Arc<Partition>) {
        let queue = self.of(leader);
        queue.partitions.insert(partition);
        queue.changed.notify_one();
    }

    /// Returns the queue of a broker. A new one gets a fetcher.
    pub fn of(&self, leader: NodeId) -> Arc<SubscribeQueue> {
        let mut by_leader = self.by_leader.lock();
        let queue = by_leader.entry(leader).or_insert_with(|| {
            let queue =
                Arc::new(SubscribeQueue { leader, partitions: PartitionSet::default(), changed: Notify::new() });
            self.unclaimed.lock().push(queue.clone());
            self.added.notify_one();
            queue
        });
        queue.clone()
    }

    /// Waits for the queue of a leader that has no fetcher yet. Each queue is returned once.
    pub async fn next_unclaimed(&self) -> Arc<SubscribeQueue> {
        loop {
            if let Some(queue) = self.unclaimed.lock().pop() {
                return queue;
            }
            self.added.notified().await;
        }
    }
}

impl Timers {
    pub fn set(&self, partition: &Arc<Partition>, replaces: Option<MonotonicTime>, deadline: MonotonicTime) {
        let mut pending = self.pending.lock();
        if let Some(old) = replaces {
            pending.remove(&(old, partition.id));
        }
        if pending.first_key_value().is_none_or(|((first, _), _)| deadline < *first) {
            self.earlier.notify_one();
        }
        pending.insert((deadline, partition.id), Arc::downgrade(partition));
    }

    /// Returns a partition that is due, or else the next deadline.
    pub fn pop(&self, now: MonotonicTime) -> Result<Weak<Partition>, Option<MonotonicTime>> {
        match self.pending.lock().first_entry() {
            Some(first) if first.key().0 <= now => Ok(first.remove()),
            later => Err(later.map(|entry| entry.key().0)),
        }
    }
}

impl PartitionSet {
    fn insert(&self, partition: &Arc<Partition>) {
        self.0.lock().insert(partition.id, Arc::downgrade(partition));
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// Empties the set, and returns the partitions that still exist. The lock is released first.
    pub fn take(&self) -> impl Iterator<Item = Arc<Partition>> + use<> {
        let partitions = mem::take(&mut *self.0.lock());
        partitions.into_values().filter_map(|partition| partition.upgrade())
    }
}
