//! The rules that one replica of one partition follows. They hold no socket, file, lock or clock.
//!
//! A shell drives a [`ReplicaState`] like this:
//!
//! 1. It passes on events with the `on_*` methods. The rules look at the log through [`LogView`]. Where they return
//!    something to do to it, the shell does that before it passes on the next event.
//! 2. After each event it reads what follows from it: [`ReplicaState::leader_offsets`] for consumers and followers,
//!    [`ReplicaState::ack_result`] for waiting producers, [`ReplicaState::proposal`] to send to the controller for as
//!    long as there is one, and [`ReplicaState::deadline`] for the next [`ReplicaState::on_timer`].
//! 3. It carries the [messages] between leader and follower, in order, for as long as their stream lasts.

mod append_times;
mod consumers;
mod follower;
mod follower_state;
mod leader;
pub mod messages;
#[cfg(test)]
mod tests;
pub mod trace;
pub mod transactions;

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::LogEndAnswer;
use highwater_metadata::{
    BrokerEpoch, LeaderEpoch, LogEnd, MonotonicTime, NodeId, Offset, PartitionId, PartitionRegistration,
};

use self::follower::Follower;
pub use self::follower::{LogAction, RecordsAction};
pub use self::follower_state::FollowerStatus;
use self::leader::Leader;
pub use self::leader::{AckResult, AppendError, SubscribeResult};
use self::messages::{LeaderOffsets, ReplicaOffsets};

/// What the rules need to know of a log.
pub trait LogView {
    fn start(&self) -> Offset;
    fn log_end(&self) -> LogEnd;
    /// Returns the largest epoch not above `epoch` that has batches, and its end offset. If there is none, the offset
    /// is the start of the first epoch.
    fn epoch_end(&self, epoch: LeaderEpoch) -> LogEnd;
    /// Returns where a full copy of this log begins, which is the last batch boundary that is not past the log start.
    fn restart_point(&self) -> LogEnd;
    /// Compaction may have removed tombstones below this offset, here or in a log that this one was copied from.
    fn purged_below(&self) -> Offset;
    /// Returns whether compaction removes records from this partition.
    fn is_compacted(&self) -> bool;
}

#[derive(Debug)]
pub struct ReplicaState {
    me: NodeId,
    id: PartitionId,
    /// `replica.lag.time.max.ms`.
    lag_limit: Duration,
    state: Arc<PartitionRegistration>,
    role: Role,
    high_watermark: Offset,
    /// How much of the log this replica has on its own disk.
    progress: ReplicaOffsets,
    /// Whether the log is known to have lost records since the replica was last in the ISR.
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

impl ReplicaState {
    /// Returns a replica without a role. `committed` is its checkpointed high watermark, with the epoch of the record
    /// before it. The epoch is needed because that record may have been lost and replaced since.
    pub fn new(
        me: NodeId,
        id: PartitionId,
        lag_limit: Duration,
        committed: LogEnd,
        progress: ReplicaOffsets,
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

    /// Returns the partition as the controller committed it.
    pub fn state(&self) -> &Arc<PartitionRegistration> {
        &self.state
    }

    /// Returns whether the replica has been given a role, and still has one.
    pub fn is_assigned(&self) -> bool {
        !matches!(self.role, Role::Unassigned)
    }

    /// Returns the offset below which every record is committed.
    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    pub fn progress(&self) -> ReplicaOffsets {
        self.progress
    }

    /// Returns the offsets that a leader sends to its followers. On any replica they also bound compaction.
    pub fn leader_offsets(&self, log: &impl LogView) -> LeaderOffsets {
        let min_flushed_offset = match &self.role {
            Role::Leader(leader) => leader.flushed_by_followers().min(self.progress.flushed),
            Role::Follower(follower) => follower.min_flushed_offset,
            Role::Unassigned | Role::Leaderless => Offset(0),
        };
        LeaderOffsets {
            high_watermark: self.high_watermark,
            log_start: log.start(),
            min_flushed_offset: min_flushed_offset.min(self.high_watermark),
            purged_below: log.purged_below(),
        }
    }

    /// Returns the log end to report to the controller while the partition has no leader. Replication has stopped by
    /// then.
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
        state: Arc<PartitionRegistration>,
        active: impl Fn(NodeId) -> Option<BrokerEpoch>,
        log: &impl LogView,
        now: MonotonicTime,
    ) -> bool {
        let new_epoch = !self.is_assigned() || state.leader_epoch != self.state.leader_epoch;
        if new_epoch {
            self.role = match state.leader {
                None => Role::Leaderless,
                // The log has a newer epoch than the metadata, so the metadata was rolled back. The replica reports its
                // log end, and the controller then compares the logs.
                Some(_) if log.log_end().epoch > Some(state.leader_epoch) => Role::Leaderless,
                Some(leader) if leader == self.me => Role::Leader(Box::new(Leader::new(log.log_end().offset, now))),
                Some(leader) => Role::Follower(Follower::new(leader)),
            };
        }
        self.has_lost_records &= !state.isr.contains(&self.me);
        self.state = state;
        if let Role::Leader(leader) = &mut self.role {
            leader.apply_metadata(self.me, &self.state, active, now);
        }
        self.advance_high_watermark(now);
        debug_assert!(
            self.follows().is_none_or(|leader| self.state.leader == Some(leader)),
            "the leader changed within an epoch: {self:?}"
        );
        new_epoch
    }

    /// Call this when recovery has found that the log lost records.
    pub fn on_records_lost(&mut self) {
        self.has_lost_records = true;
    }

    /// Call this when the replica is being deleted, or its broker is stopping. From then on it neither leads nor
    /// follows.
    pub fn on_unassigned(&mut self) {
        self.role = Role::Unassigned;
    }

    /// Call this when the replica's own log has grown, been flushed or been truncated. A follower also tells its
    /// leader.
    pub fn on_progress(&mut self, progress: ReplicaOffsets, now: MonotonicTime) {
        if progress.written > self.progress.written {
            self.on_written(progress.written, now);
        }
        self.progress = progress;
        self.advance_high_watermark(now);
    }

    /// Call this when [`Self::deadline`] has passed.
    pub fn on_timer(&mut self, now: MonotonicTime) {
        self.advance_high_watermark(now);
    }
}
