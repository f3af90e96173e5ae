//! What a leader knows of one follower, in one leader epoch.

use std::time::Duration;

use highwater_metadata::protocol::{IsrAddition, Lag};
use highwater_metadata::{BrokerEpoch, MonotonicTime, NodeId, Offset};

use super::append_times::AppendTimes;
use super::messages::{ReplicaOffsets, Subscribe, SubscriptionId};

/// A follower has nearly caught up when it reaches what was the log end at most this long ago.
const CATCH_UP_WINDOW: Duration = Duration::from_millis(500);
/// How long the high watermark then waits for it.
const HOLD: Duration = Duration::from_millis(500);
/// After a hold that did not help, producers are not delayed again for this long.
const HOLD_COOLDOWN: Duration = Duration::from_secs(5);

/// A follower as its leader sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerStatus {
    pub id: NodeId,
    pub subscribed: bool,
    /// This is unknown until the follower has subscribed in this leader epoch, with a log that agrees with the
    /// leader's.
    pub progress: Option<ReplicaOffsets>,
    /// The time since which the follower has been lagging. `replica.lag.time.max.ms` counts from here.
    pub late_since: Option<MonotonicTime>,
}

#[derive(Debug)]
pub(super) struct FollowerState {
    pub id: NodeId,
    /// The follower's broker epoch, if the metadata allows it to join the ISR.
    pub may_join_as: Option<BrokerEpoch>,
    pub progress: Option<ReplicaOffsets>,
    /// Whether the follower had to restart with an empty log, and has done so.
    pub has_copied_from_start: bool,
    /// The follower's latest subscription, even if that has ended.
    latest: Option<SubscriptionId>,
    /// The time since which the follower has had no subscription.
    disconnected_since: Option<MonotonicTime>,
    catch_up: CatchUp,
}

/// Under full load the high watermark moves on before a follower outside the ISR can report having reached it. So the
/// leader watches how fast the follower closes the gap, and holds the watermark for the last step.
#[derive(Clone, Copy, Debug)]
enum CatchUp {
    /// `target` was the log end at `since`.
    Tracking {
        target: Offset,
        since: MonotonicTime,
    },
    Holding {
        until: MonotonicTime,
    },
    Cooldown {
        until: MonotonicTime,
    },
}

impl FollowerState {
    pub fn new(id: NodeId, now: MonotonicTime) -> Self {
        let catch_up = CatchUp::Cooldown { until: now };
        Self {
            id,
            may_join_as: None,
            progress: None,
            has_copied_from_start: false,
            latest: None,
            disconnected_since: Some(now),
            catch_up,
        }
    }

    pub fn written(&self) -> Offset {
        self.progress.map_or(Offset(0), |progress| progress.written)
    }

    pub fn is_stale(&self, subscription: SubscriptionId) -> bool {
        self.latest >= Some(subscription)
    }

    pub fn is_subscribed_as(&self, subscription: SubscriptionId) -> bool {
        self.disconnected_since.is_none() && self.latest == Some(subscription)
    }

    pub fn accept(&mut self, subscribe: &Subscribe, log_end: Offset, now: MonotonicTime) {
        self.latest = Some(subscribe.id);
        self.progress = Some(subscribe.progress);
        self.disconnected_since = None;
        self.catch_up = CatchUp::Tracking { target: log_end, since: now };
    }

    /// Rejects a subscription whose log diverges from the leader's. The records of such a log do not count as progress.
    pub fn reject(&mut self, subscription: SubscriptionId, now: MonotonicTime) {
        self.latest = Some(subscription);
        self.progress = None;
        self.mark_disconnected(now);
    }

    pub fn mark_disconnected(&mut self, last_heard: MonotonicTime) {
        self.disconnected_since.get_or_insert(last_heard);
    }

    /// Returns the time since which the follower has been disconnected, or has lacked an uncommitted append.
    pub fn late_since(&self, appends: &AppendTimes) -> Option<MonotonicTime> {
        [self.disconnected_since, appends.waiting_since(self.written())].into_iter().flatten().min()
    }

    /// Returns the reason to remove the follower from the ISR, once it has lagged for the whole limit.
    pub fn lag(&self, appends: &AppendTimes, log_end: Offset, limit: Duration, now: MonotonicTime) -> Option<Lag> {
        let since = self.late_since(appends).filter(|since| now - *since >= limit)?;
        let millis = u64::try_from((now - since).as_millis()).unwrap_or(u64::MAX);
        Some(if self.disconnected_since == Some(since) {
            Lag::Silent { millis }
        } else {
            Lag::Behind { records: log_end - self.written(), millis }
        })
    }

    /// Returns the ISR addition for this follower, if it is subscribed with its current broker epoch and is not fenced.
    pub fn as_isr_addition(&self) -> Option<IsrAddition> {
        let epoch = self.latest.filter(|_| self.disconnected_since.is_none())?.broker_epoch;
        (self.may_join_as == Some(epoch)).then(|| IsrAddition { id: self.id, epoch, log_end: self.written() })
    }

    /// Returns the time until which the high watermark waits for this follower, although it is outside the ISR.
    pub fn holds_until(&self) -> Option<MonotonicTime> {
        match self.catch_up {
            CatchUp::Holding { until } => Some(until),
            CatchUp::Tracking { .. } | CatchUp::Cooldown { .. } => None,
        }
    }

    /// Advances the catch-up of a follower that is outside the ISR.
    pub fn track_catch_up(&mut self, log_end: Offset, now: MonotonicTime) {
        let again = CatchUp::Tracking { target: log_end, since: now };
        self.catch_up = match self.catch_up {
            _ if self.as_isr_addition().is_none() => again,
            CatchUp::Tracking { target, since } if self.written() >= target && now - since <= CATCH_UP_WINDOW => {
                CatchUp::Holding { until: now + HOLD }
            }
            CatchUp::Tracking { target, .. } if self.written() >= target => again,
            CatchUp::Holding { until } if now >= until => CatchUp::Cooldown { until: now + HOLD_COOLDOWN },
            CatchUp::Cooldown { until } if now >= until => again,
            unchanged => unchanged,
        };
    }

    /// Ends the tracking of a follower that is in the maximal ISR.
    pub fn end_catch_up(&mut self, now: MonotonicTime) {
        self.catch_up = CatchUp::Cooldown { until: now };
    }

    pub fn status(&self, appends: &AppendTimes) -> FollowerStatus {
        FollowerStatus {
            id: self.id,
            subscribed: self.disconnected_since.is_none(),
            progress: self.progress,
            late_since: self.late_since(appends),
        }
    }
}
