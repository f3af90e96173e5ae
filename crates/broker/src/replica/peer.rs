//! What a leader knows of one follower, in one leader epoch.

use std::time::Duration;

use highwater_metadata::protocol::{Joiner, Lag};
use highwater_metadata::{BrokerEpoch, Moment, NodeId, Offset};

use super::append_times::AppendTimes;
use super::messages::{Progress, Subscribe, SubscriptionId};

/// A follower has nearly caught up when it reaches what was the log end at most this long ago.
const NEARLY: Duration = Duration::from_millis(500);
/// How long the high watermark then waits for it.
const HOLD: Duration = Duration::from_millis(500);
/// How long producers are left in peace after a hold that did not help.
const REST: Duration = Duration::from_secs(5);

/// A follower as its leader sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerStatus {
    pub id: NodeId,
    pub subscribed: bool,
    /// Unknown until it has subscribed, in this leader epoch, with a log that agrees with the leader's.
    pub progress: Option<Progress>,
    /// Since when it has kept the leader waiting. The lag limit counts from here.
    pub late_since: Option<Moment>,
}

#[derive(Debug)]
pub(super) struct Peer {
    pub id: NodeId,
    /// Its registration, if the metadata lets it join the ISR.
    pub may_join_as: Option<BrokerEpoch>,
    pub progress: Option<Progress>,
    /// Whether it had to begin with an empty log, and has done so.
    pub has_copied_from_start: bool,
    /// Its latest subscription, even if that has ended.
    latest: Option<SubscriptionId>,
    /// Since when it has had no subscription.
    absent_since: Option<Moment>,
    catch_up: CatchUp,
}

/// Under full load the high watermark moves on before a follower outside the ISR can report having reached it. So the
/// leader watches how fast the follower closes the gap, and holds the watermark for the last step.
#[derive(Clone, Copy, Debug)]
enum CatchUp {
    /// `target` was the log end at `since`.
    Chasing {
        target: Offset,
        since: Moment,
    },
    Holding {
        until: Moment,
    },
    Resting {
        until: Moment,
    },
}

impl Peer {
    pub fn new(id: NodeId, now: Moment) -> Self {
        let catch_up = CatchUp::Resting { until: now };
        Self {
            id,
            may_join_as: None,
            progress: None,
            has_copied_from_start: false,
            latest: None,
            absent_since: Some(now),
            catch_up,
        }
    }

    pub fn stored(&self) -> Offset {
        self.progress.map_or(Offset(0), |progress| progress.stored)
    }

    pub fn has_outgrown(&self, subscription: SubscriptionId) -> bool {
        self.latest >= Some(subscription)
    }

    pub fn is_subscribed_as(&self, subscription: SubscriptionId) -> bool {
        self.absent_since.is_none() && self.latest == Some(subscription)
    }

    pub fn accept(&mut self, subscribe: &Subscribe, log_end: Offset, now: Moment) {
        self.latest = Some(subscribe.id);
        self.progress = Some(subscribe.progress);
        self.absent_since = None;
        self.catch_up = CatchUp::Chasing { target: log_end, since: now };
    }

    /// What a log that disagrees with the leader's holds is not progress.
    pub fn reject(&mut self, subscription: SubscriptionId, now: Moment) {
        self.latest = Some(subscription);
        self.progress = None;
        self.lose(now);
    }

    pub fn lose(&mut self, last_heard: Moment) {
        self.absent_since.get_or_insert(last_heard);
    }

    /// Since when it has been absent, or an append has waited for it.
    pub fn late_since(&self, appends: &AppendTimes) -> Option<Moment> {
        [self.absent_since, appends.waiting_since(self.stored())].into_iter().flatten().min()
    }

    /// The evidence against it, once it has been late for the whole limit.
    pub fn lag(&self, appends: &AppendTimes, log_end: Offset, limit: Duration, now: Moment) -> Option<Lag> {
        let since = self.late_since(appends).filter(|since| now - *since >= limit)?;
        let millis = u64::try_from((now - since).as_millis()).unwrap_or(u64::MAX);
        Some(if self.absent_since == Some(since) {
            Lag::Silent { millis }
        } else {
            Lag::Behind { records: log_end - self.stored(), millis }
        })
    }

    /// It as a new ISR member, if it follows under a registration that may join.
    pub fn as_joiner(&self) -> Option<Joiner> {
        let epoch = self.latest.filter(|_| self.absent_since.is_none())?.broker_epoch;
        (self.may_join_as == Some(epoch)).then(|| Joiner { id: self.id, epoch, log_end: self.stored() })
    }

    /// Until when the high watermark waits for it, although it is outside the ISR.
    pub fn holds_until(&self) -> Option<Moment> {
        match self.catch_up {
            CatchUp::Holding { until } => Some(until),
            CatchUp::Chasing { .. } | CatchUp::Resting { .. } => None,
        }
    }

    /// Advances the catch-up of a follower that is outside the ISR.
    pub fn chase(&mut self, log_end: Offset, now: Moment) {
        let again = CatchUp::Chasing { target: log_end, since: now };
        self.catch_up = match self.catch_up {
            _ if self.as_joiner().is_none() => again,
            CatchUp::Chasing { target, since } if self.stored() >= target && now - since <= NEARLY => {
                CatchUp::Holding { until: now + HOLD }
            }
            CatchUp::Chasing { target, .. } if self.stored() >= target => again,
            CatchUp::Holding { until } if now >= until => CatchUp::Resting { until: now + REST },
            CatchUp::Resting { until } if now >= until => again,
            unchanged => unchanged,
        };
    }

    /// A member of the ISR has nothing to catch up on.
    pub fn stop_chasing(&mut self, now: Moment) {
        self.catch_up = CatchUp::Resting { until: now };
    }

    pub fn status(&self, appends: &AppendTimes) -> PeerStatus {
        PeerStatus {
            id: self.id,
            subscribed: self.absent_since.is_none(),
            progress: self.progress,
            late_since: self.late_since(appends),
        }
    }
}
