//! What a leader and a follower tell each other about one partition.

use highwater_metadata::{BrokerEpoch, LeaderEpoch, LogEnd, Offset};

/// Names one subscription. Every message carries it, so that a leftover from an earlier one is recognised.
///
/// A follower's later subscription is always the greater one, also across its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubscriptionId {
    /// The follower's registration.
    pub broker_epoch: BrokerEpoch,
    /// Rises with every subscription of that broker, to whichever partition.
    pub number: u64,
}

/// A follower's request to be sent everything after its log end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscribe {
    pub id: SubscriptionId,
    pub leader_epoch: LeaderEpoch,
    pub end: LogEnd,
    pub progress: Progress,
}

/// How far a replica's disk has come. This is a follower's acknowledgement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// It vouches for the records below this: they are written, and flushed if `flush.messages` asks for that.
    pub stored: Offset,
    /// The records below this survive a power cut.
    pub flushed: Offset,
    /// The log start that survives a power cut.
    pub start: Offset,
}

/// The offsets that a leader hands down, with records or by themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub high_watermark: Offset,
    pub log_start: Offset,
    /// Every assigned replica has flushed the committed records below this, so tombstones there may go.
    pub flushed_by_all: Offset,
    /// See [`LogView::purged_below`](super::LogView::purged_below).
    pub purged_below: Offset,
}

/// Why a leader cannot go on from a follower's log end. It ends the subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// The leader's log has this as its largest epoch not above the follower's last, ending here.
    Diverged(LogEnd),
    /// The leader no longer has what the follower needs next. Its log begins here.
    Restart(LogEnd),
}
