//! The rules that one replica of one partition follows. They hold no socket, file, lock or clock.
//!
//! A shell drives a [`Replica`] like this:
//!
//! 1. It passes on events with the `on_*` methods. The rules look at the log through [`LogView`]. Where they return
//!    something to do to it, the shell does that before it passes on the next event.
//! 2. After each event it reads what follows from it: [`Replica::marks`] for consumers and followers,
//!    [`Replica::outcome`] for waiting producers, [`Replica::proposal`] to send to the controller for as long as there
//!    is one, and [`Replica::deadline`] for the next [`Replica::on_timer`].
//! 3. It carries the [messages] between leader and follower, in order, for as long as their stream lasts.

mod append_times;
mod follower;
mod leader;
pub mod messages;
mod peer;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::LogEndAnswer;
use highwater_metadata::{BrokerEpoch, LeaderEpoch, LogEnd, Moment, NodeId, Offset, Partition, PartitionId};

use self::follower::Follower;
pub use self::follower::{Adjustment, Delivery};
use self::leader::Leader;
pub use self::leader::{Outcome, Verdict, WriteRefusal};
use self::messages::{Marks, Progress};
pub use self::peer::PeerStatus;

/// What the rules need to know of a log.
pub trait LogView {
    fn start(&self) -> Offset;
    fn log_end(&self) -> LogEnd;
    /// The largest epoch not above `epoch` that has batches, and where it ends. If there is none: where the first
    /// epoch starts.
    fn epoch_end(&self, epoch: LeaderEpoch) -> LogEnd;
    /// Where a copy of this log begins: at the last boundary between batches that is not past the log start.
    fn restart_point(&self) -> LogEnd;
    /// Compaction may have removed tombstones below this offset, here or in a log that this one was copied from.
    fn purged_below(&self) -> Offset;
    /// Whether compaction removes records from this partition.
    fn is_compacted(&self) -> bool;
}

#[derive(Debug)]
pub struct Replica {
    me: NodeId,
    id: PartitionId,
    /// `replica.lag.time.max.ms`.
    lag_limit: Duration,
    state: Arc<Partition>,
    role: Role,
    high_watermark: Offset,
    /// How far this replica's own disk has come.
    progress: Progress,
    /// Whether its log is known to have lost records since it was last in the ISR.
    has_lost_records: bool,
}

#[derive(Debug)]
enum Role {
    /// No metadata has been applied yet, or the replica is no longer assigned to this broker.
    Unassigned,
    Leaderless,
    Leader(Box<Leader>),
    Follower(Follower),
}

impl Replica {
    /// A replica without a role. `committed` is the high watermark that it last saved, with the epoch of the record
    /// before it: that record may have been lost and replaced since.
    pub fn new(
        me: NodeId,
        id: PartitionId,
        lag_limit: Duration,
        committed: LogEnd,
        progress: Progress,
        log: &impl LogView,
    ) -> Self {
        let surviving = committed.epoch.map(|epoch| log.epoch_end(epoch)).filter(|end| end.epoch == committed.epoch);
        let high_watermark = surviving.map_or(Offset(0), |end| end.offset.min(committed.offset)).max(log.start());
        Self {
            me,
            id,
            lag_limit,
            state: Arc::default(),
            role: Role::Unassigned,
            high_watermark,
            progress,
            has_lost_records: false,
        }
    }

    /// The partition as the controller committed it.
    pub fn state(&self) -> &Arc<Partition> {
        &self.state
    }

    /// Whether it has been given a role, and still has one.
    pub fn is_assigned(&self) -> bool {
        !matches!(self.role, Role::Unassigned)
    }

    /// Every record below it is committed.
    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// What a leader tells its followers, and what bounds clean-up on any replica.
    pub fn marks(&self, log: &impl LogView) -> Marks {
        let flushed_by_all = match &self.role {
            Role::Leader(leader) => leader.flushed_by_followers().min(self.progress.flushed),
            Role::Follower(follower) => follower.flushed_by_all,
            Role::Unassigned | Role::Leaderless => Offset(0),
        };
        Marks {
            high_watermark: self.high_watermark,
            log_start: log.start(),
            flushed_by_all: flushed_by_all.min(self.high_watermark),
            purged_below: log.purged_below(),
        }
    }

    /// What to tell the controller while the partition has no leader. Replication has stopped by then.
    pub fn log_end_answer(&self, log: &impl LogView) -> Option<LogEndAnswer> {
        matches!(self.role, Role::Leaderless).then(|| LogEndAnswer {
            partition: self.id,
            leader_epoch: self.state.leader_epoch,
            end: log.log_end(),
            has_lost_records: self.has_lost_records,
        })
    }

    /// Applies committed metadata, whenever the partition or one of its brokers has changed. `active` gives the
    /// registration of a broker that is neither fenced nor stopping.
    ///
    /// Returns whether a new leader epoch began. That ends every subscription: a follower has to subscribe again.
    pub fn on_metadata(
        &mut self,
        state: Arc<Partition>,
        active: impl Fn(NodeId) -> Option<BrokerEpoch>,
        log: &impl LogView,
        now: Moment,
    ) -> bool {
        let new_epoch = !self.is_assigned() || state.leader_epoch != self.state.leader_epoch;
        if new_epoch {
            self.role = match state.leader {
                None => Role::Leaderless,
                // The metadata has gone back. The replica's log end tells the controller, which then compares the logs.
                Some(_) if log.log_end().epoch > Some(state.leader_epoch) => Role::Leaderless,
                Some(leader) if leader == self.me => Role::Leader(Box::new(Leader::new(log.log_end().offset, now))),
                Some(leader) => Role::Follower(Follower::new(leader)),
            };
        }
        self.has_lost_records &= !state.isr.contains(&self.me);
        self.state = state;
        if let Role::Leader(leader) = &mut self.role {
            leader.adopt(self.me, &self.state, active, now);
        }
        self.settle(now);
        new_epoch
    }

    /// Recovery has found that the log lost records.
    pub fn on_records_lost(&mut self) {
        self.has_lost_records = true;
    }

    /// The replica is being deleted, or its broker is stopping. From now on it neither leads nor follows.
    pub fn on_unassigned(&mut self) {
        self.role = Role::Unassigned;
    }

    /// This replica's own disk has come further, or was cut back. A follower passes that on to its leader.
    pub fn on_progress(&mut self, progress: Progress, now: Moment) {
        self.progress = progress;
        self.settle(now);
    }

    /// [`Self::deadline`] has passed.
    pub fn on_timer(&mut self, now: Moment) {
        self.settle(now);
    }
}
