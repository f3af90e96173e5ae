//! One replica at work: its log and its [rules](crate::replica) under one lock, and whoever waits on them.

mod delete;
mod disk;
mod feed;
mod follow;
mod read;
mod shared;
mod write;
mod writer;

use std::sync::{Arc, Weak};

use highwater_log::Log;
use highwater_metadata::protocol::{IsrProposal, LogEndAnswer};
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{Fault, Image, LeaderEpoch, LogEnd, Moment, NodeId, Offset, PartitionEpoch, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::delete::Deletion;
use self::disk::damage_fault;
pub use self::disk::fault_of;
use self::feed::Feed;
pub use self::read::ReadRequest;
pub use self::shared::{PartitionShared, SubscribeQueue};
use self::write::Waiters;
pub use self::write::{Acks, Write};
pub use self::writer::PartitionWriter;
use super::follower_queue::Uplink;
use crate::replica::messages::Progress;
use crate::replica::{LogView, Replica};

pub struct Partition {
    pub id: PartitionId,
    pub topic: Arc<str>,
    shared: Arc<PartitionShared>,
    state: Mutex<State>,
    /// Held, before `state`, through a flush, a truncation or a deletion, so that those never overlap.
    pub(super) disk_job: Mutex<()>,
}

pub struct State {
    pub log: Log,
    pub replica: Replica,
    /// What is wrong with this replica's files. The courier keeps the controller's record in step with it.
    pub fault: Option<Fault>,
    waiters: Waiters,
    /// Fetches that wait for the high watermark to move.
    watchers: Vec<Weak<Notify>>,
    /// A leader's subscribers.
    feeds: Vec<Feed>,
    /// The stream on which a follower has subscribed.
    uplink: Option<Arc<Uplink>>,
    /// The log end at which a follower last failed to copy, so that it says so only once.
    last_setback: Option<Offset>,
    flushing: bool,
    /// When the records that no flush has taken up yet are due for one.
    flush_deadline: Option<Moment>,
    seen: Seen,
}

/// What replicas have to say at one moment.
#[derive(Default)]
pub struct Errands {
    pub faults: Vec<(PartitionId, Option<Fault>)>,
    pub log_ends: Vec<LogEndAnswer>,
    pub proposals: Vec<IsrProposal>,
}

/// What [`Partition::settle`] has already acted on.
#[derive(Default)]
struct Seen {
    high_watermark: Offset,
    low_watermark: Option<Offset>,
    timer: Option<Moment>,
    proposal: Option<PartitionEpoch>,
}

impl Partition {
    /// A replica without a role. `committed` is its saved high watermark.
    pub(super) fn new(
        shared: &Arc<PartitionShared>,
        id: PartitionId,
        topic: Arc<str>,
        log: Log,
        committed: LogEnd,
    ) -> Arc<Self> {
        let progress = Progress { stored: log.flushed(), flushed: log.flushed(), start: log.durable_start() };
        let mut replica = Replica::new(shared.node_id, id, shared.lag_limit, committed, progress, &log);
        if log.lost_in_recovery() {
            replica.on_records_lost();
        }
        let state = State {
            fault: damage_fault(&log),
            log,
            replica,
            waiters: Waiters::default(),
            watchers: Vec::new(),
            feeds: Vec::new(),
            uplink: None,
            last_setback: None,
            flushing: false,
            flush_deadline: None,
            seen: Seen::default(),
        };
        Arc::new(Self { id, topic, shared: shared.clone(), state: Mutex::new(state), disk_job: Mutex::new(()) })
    }

    /// The broker that holds this replica.
    pub fn broker(&self) -> NodeId {
        self.shared.node_id
    }

    /// Looks at the replica under its lock.
    pub fn inspect<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.lock())
    }

    /// Changes the replica under its lock, and then does whatever follows from the change.
    pub(super) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, Moment) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.shared.env.clock.now();
        let result = change(&mut state, now);
        self.settle(&mut state, now);
        result
    }

    /// Applies committed metadata. Returns whether a new leader epoch began.
    pub(super) fn apply(self: &Arc<Self>, image: &Image, settings: &Arc<TopicSettings>) -> bool {
        let Some(committed) = image.partition(self.id) else { return false };
        self.cut_impossible_epochs(committed.leader_epoch);
        self.update(|state, now| {
            state.log.set_settings(settings.clone());
            let subscription = state.replica.subscription();
            let new_epoch = state.replica.on_metadata(committed.clone(), |id| image.active_epoch(id), &state.log, now);
            if new_epoch {
                if let (Some(uplink), Some(subscription)) = (&state.uplink, subscription) {
                    uplink.unsubscribe(self.id, subscription);
                }
                state.end_epoch();
            }
            if state.replica.log_end_answer(&state.log).is_some()
                || committed.fault(self.shared.node_id) != state.fault.as_ref()
            {
                self.shared.reports.enqueue(self);
            }
            new_epoch
        })
    }

    /// Ends the replica's role for good.
    pub(super) fn retire(self: &Arc<Self>) {
        self.update(|state, _| {
            state.replica.on_unassigned();
            state.end_epoch();
        });
    }

    pub(super) fn on_timer(self: &Arc<Self>) {
        self.update(|state, now| {
            state.seen.timer = None;
            state.replica.on_timer(now);
        });
    }

    /// The high watermark, with the epoch of the record before it.
    pub(super) fn committed_end(&self) -> LogEnd {
        self.inspect(|state| {
            let offset = state.replica.high_watermark();
            LogEnd { epoch: state.log.epoch_at(offset + -1), offset }
        })
    }

    /// Adds what the replica has to tell the controller. Returns whether the courier should come back.
    pub(super) fn gather(&self, errands: &mut Errands) -> bool {
        self.inspect(|state| {
            let (replica, waits_for_room) = (&state.replica, state.fault == Some(Fault::DiskFull));
            let fault =
                (replica.state().fault(self.shared.node_id) != state.fault.as_ref()).then(|| state.fault.clone());
            let end_is_sound = state.log.unconfirmed_epoch_after(replica.state().leader_epoch).is_none();
            let log_end = replica.log_end_answer(&state.log).filter(|_| end_is_sound);
            let proposal = replica.proposal().cloned();
            let busy = waits_for_room || fault.is_some() || log_end.is_some() || proposal.is_some();
            errands.faults.extend(fault.filter(|_| replica.is_assigned()).map(|fault| (self.id, fault)));
            errands.log_ends.extend(log_end);
            errands.proposals.extend(proposal);
            busy && replica.is_assigned()
        })
    }

    /// Carries out what the rules and the log ask for after a change.
    fn settle(self: &Arc<Self>, state: &mut State, now: Moment) {
        self.track_disk(state, now);
        state.waiters.release(&state.replica, state.fault.as_ref());
        let (high_watermark, low_watermark) = (state.replica.high_watermark(), state.replica.low_watermark());
        if high_watermark != state.seen.high_watermark {
            self.shared.checkpoint_due.notify_one();
        }
        if (high_watermark, low_watermark) != (state.seen.high_watermark, state.seen.low_watermark) {
            (state.seen.high_watermark, state.seen.low_watermark) = (high_watermark, low_watermark);
            state.wake_watchers();
        }
        self.notice_marks(state);
        let proposal = state.replica.proposal().map(|proposal| proposal.partition_epoch);
        if std::mem::replace(&mut state.seen.proposal, proposal) != proposal && proposal.is_some() {
            self.shared.reports.enqueue(self);
        }
        if let Some(deadline) =
            state.replica.deadline().into_iter().chain(state.flush_deadline.filter(|&at| at > now)).min()
            && state.seen.timer.is_none_or(|timer| deadline < timer)
        {
            self.shared.timers.set(self, state.seen.timer.replace(deadline), deadline);
        }
    }
}

impl std::fmt::Display for Partition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.topic, self.id.index)
    }
}

impl State {
    /// Has `watcher` notified when the high or low watermark moves, or the leader epoch ends.
    pub fn watch(&mut self, watcher: &Arc<Notify>) {
        if self.watchers.len() == self.watchers.capacity() {
            self.watchers.retain(|watcher| watcher.strong_count() > 0);
        }
        self.watchers.push(Arc::downgrade(watcher));
    }

    fn wake_watchers(&mut self) {
        self.watchers.drain(..).filter_map(|watcher| watcher.upgrade()).for_each(|watcher| watcher.notify_one());
    }

    fn end_epoch(&mut self) {
        self.feeds = Vec::new();
        self.uplink = None;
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

    /// If the first batch cannot be read, the follower learns that when it asks for it.
    fn restart_point(&self) -> LogEnd {
        self.restart_point().unwrap_or(LogEnd { epoch: self.epoch_at(self.start() + -1), offset: self.start() })
    }

    fn purged_below(&self) -> Offset {
        self.purged_below()
    }

    fn is_compacted(&self) -> bool {
        self.is_compacted()
    }
}
