//! What a leader and a follower tell each other about one partition.

use highwater_metadata::{BrokerEpoch, LeaderEpoch, LogEnd, Offset};

/// Names one subscription. Every message carries it, so that a leftover from an earlier one is recognised.
///
/// A follower's later subscription is always the greater one, also across its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubscriptionId {
    /// The follower's registration.
    pub broker_epoch: BrokerEpoch,
    /// This rises with every subscription of that broker, to whichever partition.
    pub number: u64,
}

/// A follower's request to be sent everything after its log end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscribe {
    pub id: SubscriptionId,
    pub leader_epoch: LeaderEpoch,
    pub end: LogEnd,
    pub progress: ReplicaOffsets,
}

/// How much of its log a replica has on disk. A follower sends this as its acknowledgement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaOffsets {
    /// The records below this offset are written, and also flushed if `flush.messages` requires that.
    pub written: Offset,
    /// The records below this survive a power cut.
    pub flushed: Offset,
    /// The log start that survives a power cut.
    pub start: Offset,
}

/// The offsets that a leader sends to its followers, with records or by themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaderOffsets {
    pub high_watermark: Offset,
    pub log_start: Offset,
    /// Every assigned replica has flushed the committed records below this offset, so compaction may remove tombstones
    /// there.
    pub min_flushed_offset: Offset,
    /// See [`LogView::purged_below`](super::LogView::purged_below).
    pub purged_below: Offset,
}

/// Why a leader cannot go on from a follower's log end. It ends the subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// The logs diverge. This is the leader's largest epoch that is not above the follower's last, and its end offset.
    Diverged(LogEnd),
    /// The follower's log ends below the leader's log start, or it cannot be continued because of compaction. The
    /// follower must restart its log at this point.
    BelowLogStart(LogEnd),
}
