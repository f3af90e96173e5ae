//! One replica: its log and its [state machine](crate::replica) under one lock, and the requests that wait on them.
//!
//! Nothing waits for the disk under that lock, or in a task. So a file that hangs holds up only what needs its bytes.

mod append;
mod delete;
mod disk;
mod follower;
mod leader;
mod read;
mod read_job;
mod role;
mod shared;
mod trace;
mod transactions;
mod truncate;
mod watchers;
mod write;
mod writer;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use highwater_log::Log;
use highwater_metadata::protocol::{AlterPartition, LogEndAnswer};
use highwater_metadata::query::Takeover;
use highwater_metadata::{Fault, LeaderEpoch, LogEnd, MonotonicTime, NodeId, Offset, PartitionEpoch, PartitionId};
use highwater_wire::batch::Marker;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::append::ProducePurgatory;
pub use self::append::{Acks, PendingAppend};
pub use self::delete::Deletion;
use self::disk::damage_fault;
pub use self::disk::fault_of;
pub use self::follower::SLOW_WRITE;
use self::leader::FollowerCursor;
use self::read::ConsumerView;
pub use self::read::{Isolation, Read, ReadRequest};
use self::role::DeferredRole;
pub use self::shared::{AbortReports, PartitionShared, SubscribeQueue};
use self::watchers::FetchWatchers;
pub use self::watchers::{ChangedPartitions, FetchWatcher};
pub use self::writer::PartitionWriter;
use super::follower_queue::FollowerSendQueue;
use crate::replica::messages::{LeaderOffsets, ReplicaOffsets, SubscriptionId};
use crate::replica::trace::Trace;
use crate::replica::{LogView, ReplicaState};

pub struct Partition {
    pub id: PartitionId,
    pub topic: Arc<str>,
    shared: Arc<PartitionShared>,
    state: Mutex<PartitionState>,
    /// Whether the replica was a follower that serves consumers, after its last change.
    serves_as_follower: AtomicBool,
    /// This is taken before `state`, and held through a flush, a truncation or a deletion, so that those never overlap.
    pub(super) disk_lock: Mutex<()>,
    /// This is taken after `disk_lock` and before `state`, and held through a write, so that a deletion can wait for it.
    pub(super) write_lock: Mutex<()>,
    /// Whether its last read or write took so long that the next should not run on the runtime's thread.
    is_disk_slow: AtomicBool,
    /// The number of reads that are still running, although their fetches have stopped waiting.
    abandoned_reads: AtomicU32,
    /// Whether the state may have a trace, for those who do not hold its lock.
    is_traced: AtomicBool,
}

pub struct PartitionState {
    pub log: Log,
    pub replica: ReplicaState,
    /// What is wrong with this replica's files. The controller reporter keeps the metadata in step with it.
    pub fault: Option<Fault>,
    /// The start of this replica's latest leadership, for the page's timeline.
    pub takeover: Option<Takeover>,
    /// This is allocated with the first write.
    purgatory: Option<Box<ProducePurgatory>>,
    /// Deletions and coordinators that wait for a watermark to move.
    watchers: Vec<Weak<Notify>>,
    fetch_watchers: FetchWatchers,
    /// On a leader, this has one cursor for each subscribed follower.
    cursors: Vec<FollowerCursor>,
    /// On the leader of an internal topic, this has the markers that its coordinator has yet to apply.
    markers: VecDeque<(Offset, Marker)>,
    /// On a follower, this is the queue of the stream on which it has subscribed.
    send_queue: Option<Arc<FollowerSendQueue>>,
    /// The log end at which a follower last failed to replicate, so that the failure is logged only once.
    last_logged_failure: Option<Offset>,
    /// On a follower, these came with records that are not written yet.
    staged_offsets: Option<Box<(SubscriptionId, LeaderOffsets)>>,
    /// Whether a follower is to subscribe as soon as its log end is settled.
    must_subscribe: bool,
    /// Whether records have arrived behind a write, so that the stream may be waiting for its end.
    holds_up_stream: bool,
    deferred_role: Option<Box<DeferredRole>>,
    /// Whether `log` is only a copy, while a job works on the real one.
    is_log_taken: bool,
    is_reading_restart_point: bool,
    /// When the write and the flush that are under way were started.
    writing_since: Option<MonotonicTime>,
    flushing_since: Option<MonotonicTime>,
    /// The number of failed writes, after each of which other records may get the same offsets.
    failed_writes: u32,
    /// When the records that no flush has taken up yet are due for one.
    flush_deadline: Option<MonotonicTime>,
    last_notified: LastNotified,
    trace: Option<Box<Trace>>,
}

/// The reports of several partitions that go to the controller together.
#[derive(Default)]
pub struct PendingReports {
    pub faults: Vec<(PartitionId, Option<Fault>)>,
    pub log_ends: Vec<LogEndAnswer>,
    pub proposals: Vec<AlterPartition>,
}

/// What [`Partition::run_effects`] has already acted on.
#[derive(Default)]
struct LastNotified {
    high_watermark: Offset,
    low_watermark: Option<Offset>,
    consumer_view: ConsumerView,
    timer: Option<MonotonicTime>,
    proposal: Option<PartitionEpoch>,
}

impl Partition {
    /// Returns a replica without a role. `committed` is its checkpointed high watermark.
    pub(super) fn new(
        shared: &Arc<PartitionShared>,
        id: PartitionId,
        topic: Arc<str>,
        log: Log,
        committed: LogEnd,
    ) -> Arc<Self> {
        let progress = ReplicaOffsets { written: log.flushed(), flushed: log.flushed(), start: log.durable_start() };
        let mut replica = ReplicaState::new(shared.node_id, id, shared.lag_limit, committed, progress, &log);
        if log.lost_in_recovery() {
            replica.on_records_lost();
        }
        let state = PartitionState {
            fault: damage_fault(&log),
            log,
            replica,
            purgatory: None,
            watchers: Vec::new(),
            fetch_watchers: FetchWatchers::default(),
            cursors: Vec::new(),
            markers: VecDeque::new(),
            send_queue: None,
            last_logged_failure: None,
            staged_offsets: None,
            must_subscribe: false,
            holds_up_stream: false,
            deferred_role: None,
            takeover: None,
            is_log_taken: false,
            is_reading_restart_point: false,
            writing_since: None,
            flushing_since: None,
            failed_writes: 0,
            flush_deadline: None,
            last_notified: LastNotified::default(),
            trace: None,
        };
        Arc::new(Self {
            id,
            topic,
            shared: shared.clone(),
            state: Mutex::new(state),
            serves_as_follower: AtomicBool::new(false),
            disk_lock: Mutex::new(()),
            abandoned_reads: AtomicU32::new(0),
            write_lock: Mutex::new(()),
            is_disk_slow: AtomicBool::new(false),
            is_traced: AtomicBool::new(false),
        })
    }

    /// Returns the broker that holds this replica.
    pub fn broker(&self) -> NodeId {
        self.shared.node_id
    }

    /// Looks at the replica under its lock.
    pub fn inspect<T>(&self, look: impl FnOnce(&PartitionState) -> T) -> T {
        look(&self.state.lock())
    }

    /// Changes the replica under its lock, and then runs the effects of the change.
    pub(super) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut PartitionState, MonotonicTime) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.shared.env.clock.now();
        let result = change(&mut state, now);
        self.run_effects(&mut state, now);
        state.debug_check_cursors(self);
        result
    }

    /// Like [`Self::update`], for a change that stages batches. If that starts a write, the effects wait for its end.
    fn update_and_write<T>(self: &Arc<Self>, change: impl FnOnce(&mut PartitionState, MonotonicTime) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.shared.env.clock.now();
        let result = change(&mut state, now);
        if !self.start_write(&mut state, now) {
            self.run_effects(&mut state, now);
        }
        result
    }

    pub(super) fn on_timer(self: &Arc<Self>) {
        self.update(|state, now| {
            state.last_notified.timer = None;
            state.replica.on_timer(now);
        });
    }

    /// Returns the high watermark, with the epoch of the record before it.
    pub(super) fn committed_end(&self) -> LogEnd {
        self.inspect(|state| {
            let offset = state.replica.high_watermark();
            LogEnd { epoch: state.log.epoch_at(offset + -1), offset }
        })
    }

    /// Adds the replica's reports for the controller. Returns whether they must be collected again later.
    pub(super) fn collect_reports(&self, reports: &mut PendingReports) -> bool {
        self.inspect(|state| {
            let replica = &state.replica;
            let is_disk_full = state.fault == Some(Fault::DiskFull);
            let fault = (replica.state().reported_fault(self.shared.node_id) != state.fault.as_ref())
                .then(|| state.fault.clone());
            let end_is_sound = state.log.unconfirmed_epoch_after(replica.state().leader_epoch).is_none();
            let log_end = replica.log_end_answer(&state.log).filter(|_| end_is_sound);
            let proposal = replica.proposal().cloned();
            let busy = is_disk_full || fault.is_some() || log_end.is_some() || proposal.is_some();
            reports.faults.extend(fault.filter(|_| replica.is_assigned()).map(|fault| (self.id, fault)));
            reports.log_ends.extend(log_end);
            reports.proposals.extend(proposal);
            busy && state.is_wanted()
        })
    }

    /// Runs the effects of a change: it writes, flushes, acknowledges writes, wakes fetches, and schedules updates, reports and
    /// the timer.
    fn run_effects(self: &Arc<Self>, state: &mut PartitionState, now: MonotonicTime) {
        self.start_write(state, now);
        self.update_progress(state, now);
        if let Some(purgatory) = &mut state.purgatory {
            purgatory.release(&state.replica, state.fault.as_ref());
        }
        if state.trace.is_some() {
            self.trace_change(state);
        }
        let high_watermark = state.replica.high_watermark();
        state.log.on_high_watermark(high_watermark);
        let low_watermark = state.replica.low_watermark();
        if high_watermark != state.last_notified.high_watermark {
            self.shared.checkpoint_due.notify_one();
        }
        if (high_watermark, low_watermark) != (state.last_notified.high_watermark, state.last_notified.low_watermark) {
            state.last_notified.high_watermark = high_watermark;
            state.last_notified.low_watermark = low_watermark;
            state.wake_watchers();
        }
        self.publish_to_consumers(state);
        self.release_unthrottled(state);
        self.schedule_offsets_update(state);
        let proposal = state.replica.proposal().map(|proposal| proposal.partition_epoch);
        if std::mem::replace(&mut state.last_notified.proposal, proposal) != proposal && proposal.is_some() {
            self.shared.reports.enqueue(self);
        }
        if let Some(deadline) =
            state.replica.deadline().into_iter().chain(state.flush_deadline.filter(|&at| at > now)).min()
            && state.last_notified.timer.is_none_or(|timer| deadline < timer)
        {
            self.shared.timers.set(self, state.last_notified.timer.replace(deadline), deadline);
        }
    }
}

impl std::fmt::Display for Partition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.topic, self.id.index)
    }
}

impl PartitionState {
    /// Has `watcher` notified when the high or low watermark moves, or the leader epoch ends.
    pub fn watch(&mut self, watcher: &Arc<Notify>) {
        if self.watchers.len() == self.watchers.capacity() {
            self.watchers.retain(|watcher| watcher.strong_count() > 0);
        }
        self.watchers.push(Arc::downgrade(watcher));
    }

    fn wake_watchers(&mut self) {
        self.watchers.drain(..).filter_map(|watcher| watcher.upgrade()).for_each(|watcher| watcher.notify_one());
        self.fetch_watchers.wake();
    }

    /// Checks what has been sent to the followers. Every change comes here, so release builds skip this.
    fn debug_check_cursors(&self, partition: &Partition) {
        debug_assert!(
            self.cursors.is_empty() || self.replica.leads().is_some(),
            "{partition} has followers but does not lead"
        );
        debug_assert!(
            self.cursors.iter().all(|cursor| cursor.next <= self.log.end()),
            "{partition} has sent records that it lacks"
        );
    }

    fn end_epoch(&mut self) {
        self.cursors = Vec::new();
        self.markers = VecDeque::new();
        self.send_queue = None;
        self.staged_offsets = None;
        self.wake_watchers();
    }
}

impl LogView for Log {
    fn start(&self) -> Offset {
        self.start()
    }

    fn log_end(&self) -> LogEnd {
        self.log_end()
    }

    fn epoch_end(&self, epoch: LeaderEpoch) -> LogEnd {
        self.epoch_end(epoch)
    }

    /// A leader reads it before it takes a subscription.
    fn restart_point(&self) -> LogEnd {
        self.known_restart_point().unwrap_or(self.restart_point_at(self.start()))
    }

    fn purged_below(&self) -> Offset {
        self.purged_below()
    }

    fn is_compacted(&self) -> bool {
        self.is_compacted()
    }
}
