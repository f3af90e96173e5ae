//! A follower's rules: what it takes from its leader, and how it makes its log agree with the leader's.

use highwater_metadata::{LogEnd, NodeId, Offset};

use super::messages::{Marks, Mismatch, Subscribe, SubscriptionId};
use super::{LogView, Replica, Role};

/// What to do with records from the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Append,
    /// They are left over from an earlier subscription.
    Drop,
    /// They do not continue this log, so something before them was not written. Subscribe again.
    Resubscribe,
}

/// What to do to the log, durably, before [`Replica::on_adjusted`] and a new subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adjustment {
    /// Set aside and report the records from `to` on. Those below `committed` were known to be committed.
    Truncate { to: Offset, committed: Offset },
    /// Set aside and report every record, and go on from here.
    Restart(LogEnd),
}

#[derive(Debug)]
pub(super) struct Follower {
    leader: NodeId,
    subscription: Option<SubscriptionId>,
    pub flushed_by_all: Offset,
}

impl Follower {
    pub fn new(leader: NodeId) -> Self {
        Self { leader, subscription: None, flushed_by_all: Offset(0) }
    }
}

impl Replica {
    /// The broker that this replica follows.
    pub fn follows(&self) -> Option<NodeId> {
        if let Role::Follower(follower) = &self.role { Some(follower.leader) } else { None }
    }

    /// The subscription under which to acknowledge [`Self::progress`].
    pub fn subscription(&self) -> Option<SubscriptionId> {
        if let Role::Follower(follower) = &self.role { follower.subscription } else { None }
    }

    /// Begins a subscription, which ends the one before it.
    pub fn subscribe(&mut self, id: SubscriptionId, log: &impl LogView) -> Option<Subscribe> {
        let Role::Follower(follower) = &mut self.role else { return None };
        follower.subscription = Some(id);
        Some(Subscribe { id, leader_epoch: self.state.leader_epoch, end: log.log_end(), progress: self.progress })
    }

    /// Ends the subscription without another, as when the disk takes no more.
    pub fn unsubscribe(&mut self) {
        if let Role::Follower(follower) = &mut self.role {
            follower.subscription = None;
        }
    }

    /// Records have come that the leader says continue from `from`. They may begin later, after a compaction gap.
    pub fn on_records(&self, subscription: SubscriptionId, from: Offset, log: &impl LogView) -> Delivery {
        if self.subscription() != Some(subscription) {
            Delivery::Drop
        } else if from == log.log_end().offset {
            Delivery::Append
        } else {
            Delivery::Resubscribe
        }
    }

    /// Takes the leader's marks, after any records that came with them. Returns them as far as this log reaches: the
    /// log's start and purge mark are to be raised to those.
    pub fn on_marks(&mut self, subscription: SubscriptionId, marks: Marks, log: &impl LogView) -> Option<Marks> {
        let end = log.log_end().offset;
        self.subscribed(subscription)?.flushed_by_all = marks.flushed_by_all;
        self.high_watermark = self.high_watermark.max(marks.high_watermark.min(end));
        Some(Marks {
            high_watermark: self.high_watermark,
            log_start: marks.log_start.min(end),
            flushed_by_all: marks.flushed_by_all.min(end),
            purged_below: marks.purged_below.min(end),
        })
    }

    pub fn on_mismatch(
        &mut self,
        subscription: SubscriptionId,
        mismatch: Mismatch,
        log: &impl LogView,
    ) -> Option<Adjustment> {
        let follower = self.subscribed(subscription)?;
        *follower = Follower::new(follower.leader);
        let theirs = match mismatch {
            Mismatch::Diverged(theirs) => theirs,
            Mismatch::Restart(point) => return Some(Adjustment::Restart(point)),
        };
        // The leader's epoch may end earlier here. If this log lacks it altogether, the next round looks further back.
        let ours = theirs.epoch.map_or(theirs.offset, |epoch| log.epoch_end(epoch).offset);
        let to = theirs.offset.min(ours).max(log.start());
        Some(if to < log.log_end().offset {
            Adjustment::Truncate { to, committed: self.high_watermark }
        } else {
            // The logs part below this one's start, which only an unclean election brings about.
            Adjustment::Restart(LogEnd::default())
        })
    }

    /// An [`Adjustment`] has reached the disk. [`Self::on_progress`] follows.
    pub fn on_adjusted(&mut self, log: &impl LogView) {
        self.high_watermark = self.high_watermark.min(log.log_end().offset).max(log.start());
    }

    fn subscribed(&mut self, subscription: SubscriptionId) -> Option<&mut Follower> {
        let Role::Follower(follower) = &mut self.role else { return None };
        (follower.subscription == Some(subscription)).then_some(follower)
    }
}
