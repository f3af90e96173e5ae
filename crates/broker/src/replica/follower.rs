//! A follower's rules: what it takes from its leader, and how it makes its log agree with the leader's.

use highwater_metadata::{LogEnd, NodeId, Offset};

use super::messages::{LeaderOffsets, Mismatch, Subscribe, SubscriptionId};
use super::{LogView, ReplicaState, Role};

/// What to do with records from the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordsAction {
    Append,
    /// The records are left over from an earlier subscription.
    Drop,
    /// The records do not continue this log, so something before them was not written. The follower must subscribe
    /// again.
    Resubscribe,
}

/// What to do to the log, durably, before [`ReplicaState::on_log_truncated`] and a new subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogAction {
    /// Truncate the log at `to`, and set aside and report the removed records. Those below `committed` were known to be
    /// committed.
    Truncate { to: Offset, committed: Offset },
    /// Set aside and report every record, and restart the log at this point.
    TruncateFullyAndStartAt(LogEnd),
}

#[derive(Debug)]
pub(super) struct Follower {
    leader: NodeId,
    subscription: Option<SubscriptionId>,
    /// Whether the leader has sent its offsets under this subscription, and the stream has not ended since.
    pub is_streaming: bool,
    pub min_flushed_offset: Offset,
}

impl Follower {
    pub fn new(leader: NodeId) -> Self {
        Self { leader, subscription: None, is_streaming: false, min_flushed_offset: Offset(0) }
    }
}

impl ReplicaState {
    /// Returns the broker that this replica follows.
    pub fn follows(&self) -> Option<NodeId> {
        if let Role::Follower(follower) = &self.role { Some(follower.leader) } else { None }
    }

    /// Returns the subscription under which to acknowledge [`Self::progress`].
    pub fn subscription(&self) -> Option<SubscriptionId> {
        if let Role::Follower(follower) = &self.role { follower.subscription } else { None }
    }

    /// Begins a subscription, which ends the one before it.
    pub fn subscribe(&mut self, id: SubscriptionId, log: &impl LogView) -> Option<Subscribe> {
        let Role::Follower(follower) = &mut self.role else { return None };
        follower.subscription = Some(id);
        follower.is_streaming = false;
        Some(Subscribe { id, leader_epoch: self.state.leader_epoch, end: log.log_end(), progress: self.progress })
    }

    /// Ends the subscription without starting another, for example when the disk is full.
    pub fn unsubscribe(&mut self) {
        if let Role::Follower(follower) = &mut self.role {
            follower.subscription = None;
            follower.is_streaming = false;
        }
    }

    /// Call this when the stream to `leader` has ended.
    pub fn on_leader_lost(&mut self, leader: NodeId) {
        if let Role::Follower(follower) = &mut self.role {
            follower.is_streaming &= follower.leader != leader;
        }
    }

    /// Decides what to do with records that the leader says continue from `from`. They may begin later, after a
    /// compaction gap. `end` follows the last record that was appended, even if that is not written yet.
    pub fn on_records(&self, subscription: SubscriptionId, from: Offset, end: Offset) -> RecordsAction {
        if self.subscription() != Some(subscription) {
            RecordsAction::Drop
        } else if from == end {
            RecordsAction::Append
        } else {
            RecordsAction::Resubscribe
        }
    }

    /// Applies the leader's offsets, after any records that came with them. Returns them capped at this log's end. The
    /// shell must raise the log's start and `purged_below` to the returned values.
    pub fn on_leader_offsets(
        &mut self,
        subscription: SubscriptionId,
        leader_offsets: LeaderOffsets,
        log: &impl LogView,
    ) -> Option<LeaderOffsets> {
        let LogEnd { epoch, offset: end } = log.log_end();
        let leader_epoch = self.state.leader_epoch;
        let follower = self.subscribed(subscription)?;
        // A later epoch in the log would be taken for a sign that the metadata has gone back.
        debug_assert!(epoch <= Some(leader_epoch), "a follower in epoch {leader_epoch} has copied {epoch:?}");
        follower.is_streaming = true;
        follower.min_flushed_offset = leader_offsets.min_flushed_offset;
        self.high_watermark = self.high_watermark.max(leader_offsets.high_watermark.min(end));
        Some(LeaderOffsets {
            high_watermark: self.high_watermark,
            log_start: leader_offsets.log_start.min(end),
            min_flushed_offset: leader_offsets.min_flushed_offset.min(end),
            purged_below: leader_offsets.purged_below.min(end),
        })
    }

    pub fn on_mismatch(
        &mut self,
        subscription: SubscriptionId,
        mismatch: Mismatch,
        log: &impl LogView,
    ) -> Option<LogAction> {
        let follower = self.subscribed(subscription)?;
        *follower = Follower::new(follower.leader);
        let theirs = match mismatch {
            Mismatch::Diverged(theirs) => theirs,
            Mismatch::BelowLogStart(point) => return Some(LogAction::TruncateFullyAndStartAt(point)),
        };
        // The leader's epoch may end earlier here. If this log lacks it altogether, the next round looks further back.
        let ours = theirs.epoch.map_or(theirs.offset, |epoch| log.epoch_end(epoch).offset);
        let to = theirs.offset.min(ours).max(log.start());
        Some(if to < log.log_end().offset {
            LogAction::Truncate { to, committed: self.high_watermark }
        } else {
            // The logs diverge below this log's start, which only an unclean election can cause.
            LogAction::TruncateFullyAndStartAt(LogEnd::default())
        })
    }

    /// Call this when a [`LogAction`] is durable, and then call [`Self::on_progress`].
    pub fn on_log_truncated(&mut self, log: &impl LogView) {
        self.high_watermark = self.high_watermark.min(log.log_end().offset).max(log.start());
    }

    fn subscribed(&mut self, subscription: SubscriptionId) -> Option<&mut Follower> {
        let Role::Follower(follower) = &mut self.role else { return None };
        (follower.subscription == Some(subscription)).then_some(follower)
    }
}
