//! A leader's rules: which writes it takes, when they are committed, and who belongs in the ISR.

use highwater_metadata::protocol::AlterPartition;
use highwater_metadata::{BrokerEpoch, LeaderEpoch, MonotonicTime, NodeId, Offset, PartitionRegistration};

use super::append_times::AppendTimes;
use super::follower_state::{FollowerState, FollowerStatus};
use super::messages::{Mismatch, ReplicaOffsets, Subscribe, SubscriptionId};
use super::{LogView, ReplicaState, Role};

/// Why a write is refused before anything is appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppendError {
    NotLeader,
    NotEnoughReplicas,
}

/// How the wait for an appended write ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckResult {
    Acknowledged,
    /// The write may still be committed by the next leader, or be truncated.
    LeadershipLost,
    /// The ISR fell below `min.insync.replicas`. The write may be committed when the ISR has grown again.
    NotEnoughReplicas,
}

/// A leader's answer to a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscribeResult {
    /// The shell must send the follower the leader's offsets, and every record from its log end on.
    Accepted,
    Mismatch(Mismatch),
    /// The follower has newer metadata than the leader. The shell must retry the subscription when the metadata
    /// changes.
    Deferred,
    /// The shell must drop the subscription. The follower has subscribed again since, or will when it learns of the
    /// newer epoch.
    Stale,
}

#[derive(Debug)]
pub(super) struct Leader {
    /// The log end when this leader epoch began.
    epoch_start: Offset,
    log_end: Offset,
    appends: AppendTimes,
    /// The time since which the leader's own disk has been working on appends.
    appended_since: Option<MonotonicTime>,
    followers: Vec<FollowerState>,
    /// The one ISR change in flight. It stays until the partition epoch moves, because until then it may still apply.
    proposal: Option<Box<AlterPartition>>,
}

impl ReplicaState {
    /// Returns the epoch in which this replica leads.
    pub fn leads(&self) -> Option<LeaderEpoch> {
        self.leader().map(|_| self.state.leader_epoch)
    }

    /// Checks that a write may be appended now, and returns the leader epoch to stamp it with.
    pub fn check_append(&self, acks_all: bool) -> Result<LeaderEpoch, AppendError> {
        let epoch = self.leads().ok_or(AppendError::NotLeader)?;
        if acks_all && !self.state.has_min_isr() {
            return Err(AppendError::NotEnoughReplicas);
        }
        Ok(epoch)
    }

    /// Call this when a write that `began` then has moved the log end. Then call [`Self::on_progress`], at once or after
    /// a flush.
    pub fn on_append(&mut self, log_end: Offset, began: MonotonicTime) {
        if let Role::Leader(leader) = &mut self.role {
            leader.log_end = log_end;
            leader.appended_since.get_or_insert(began);
        }
    }

    /// Starts the lag limit for the records that the leader's own disk has just taken. Until then they did not wait for
    /// a follower, and a follower gets as long again as that disk took. So a slow disk that all share evicts nobody.
    pub(super) fn on_written(&mut self, written: Offset, now: MonotonicTime) {
        if let Role::Leader(leader) = &mut self.role
            && let Some(since) = leader.appended_since
        {
            leader.appends.record(written, now + (now - since), now, self.lag_limit);
            leader.appended_since = (written < leader.log_end).then_some(now);
        }
    }

    /// Returns the result of a write that was appended in `epoch` and ends at `end`, or `None` if it must keep waiting.
    pub fn ack_result(&self, epoch: LeaderEpoch, end: Offset, acks_all: bool) -> Option<AckResult> {
        let reached = if acks_all { self.high_watermark } else { self.progress.written };
        if self.leads() != Some(epoch) {
            Some(AckResult::LeadershipLost)
        } else if reached >= end {
            Some(AckResult::Acknowledged)
        } else {
            (acks_all && !self.state.has_min_isr()).then_some(AckResult::NotEnoughReplicas)
        }
    }

    /// Returns the latest offset that clients may be told. A new leader's high watermark can trail its predecessor's
    /// until it reaches the start of the new epoch, and the latest offset must not seem to move back.
    pub fn latest_offset(&self) -> Option<Offset> {
        (self.high_watermark >= self.leader()?.epoch_start).then_some(self.high_watermark)
    }

    /// Returns the log start that every member of the ISR has made durable.
    pub fn low_watermark(&self) -> Option<Offset> {
        let leader = self.leader()?;
        let starts = leader.maximal_isr(&self.state).map(|follower| follower.progress.unwrap_or_default().start);
        Some(starts.fold(self.progress.start, Offset::min))
    }

    pub fn on_subscribe(
        &mut self,
        from: NodeId,
        subscribe: &Subscribe,
        log: &impl LogView,
        now: MonotonicTime,
    ) -> SubscribeResult {
        if !self.is_assigned() || subscribe.leader_epoch > self.state.leader_epoch {
            return SubscribeResult::Deferred;
        }
        let Role::Leader(leader) = &mut self.role else { return SubscribeResult::Stale };
        if subscribe.leader_epoch < self.state.leader_epoch {
            return SubscribeResult::Stale;
        }
        // A reassignment adds a replica without a new leader epoch.
        let Some(follower) = leader.followers.iter_mut().find(|follower| follower.id == from) else {
            return SubscribeResult::Deferred;
        };
        if follower.is_stale(subscribe.id) {
            return SubscribeResult::Stale;
        }
        // The follower's new registration may have removed it from the ISR, and even from the eligible leader replicas.
        // Records that its acknowledgement committed would then have one copy fewer than the controller relies on.
        if follower.may_join_as.is_some_and(|known| known < subscribe.id.broker_epoch) {
            return SubscribeResult::Deferred;
        }
        // A `purged_below` that recovery had to guess may lie past the high watermark, and must not empty a complete
        // replica. For other replicas it counts in full, because a new leader's high watermark may trail it.
        let is_complete = self.state.isr.contains(&from) || self.state.eligible.contains(&from);
        let purged_below = if is_complete { log.purged_below().min(self.high_watermark) } else { log.purged_below() };
        let mut mismatch = compare(subscribe, purged_below, log);
        // After an unclean election, two compacted logs can agree on every epoch and still lack different records.
        if mismatch.is_none()
            && log.is_compacted()
            && self.state.stale.contains(&from)
            && !follower.has_copied_from_start
        {
            let restart_point = log.restart_point();
            follower.has_copied_from_start = subscribe.end == restart_point;
            mismatch = (!follower.has_copied_from_start).then_some(Mismatch::BelowLogStart(restart_point));
        }
        match mismatch {
            Some(_) => follower.reject(subscribe.id, now),
            None => follower.accept(subscribe, leader.log_end, now),
        }
        self.advance_high_watermark(now);
        mismatch.map_or(SubscribeResult::Accepted, SubscribeResult::Mismatch)
    }

    pub fn on_acknowledged(
        &mut self,
        from: NodeId,
        subscription: SubscriptionId,
        progress: ReplicaOffsets,
        now: MonotonicTime,
    ) {
        if let Some(follower) = self.subscriber(from, subscription) {
            follower.progress = Some(progress);
            self.advance_high_watermark(now);
        }
    }

    /// Call this when a subscription ends without a new one: its stream broke or fell silent, or the log start overtook
    /// it.
    pub fn on_unsubscribed(
        &mut self,
        from: NodeId,
        subscription: SubscriptionId,
        last_heard: MonotonicTime,
        now: MonotonicTime,
    ) {
        if let Some(follower) = self.subscriber(from, subscription) {
            follower.mark_disconnected(last_heard);
            self.advance_high_watermark(now);
        }
    }

    pub fn proposal(&self) -> Option<&AlterPartition> {
        self.leader()?.proposal.as_deref()
    }

    /// Returns when a follower will have lagged for too long, or a hold on the high watermark ends.
    pub fn deadline(&self) -> Option<MonotonicTime> {
        let leader = self.leader()?;
        let holds = leader.followers.iter().filter_map(FollowerState::holds_until);
        // With a proposal in flight, the next one has to wait for the metadata anyway.
        let members = leader.maximal_isr(&self.state).filter(|_| leader.proposal.is_none());
        let evictions = members.filter_map(|follower| Some(follower.late_since(&leader.appends)? + self.lag_limit));
        holds.chain(evictions).min()
    }

    /// Returns whether producers may be waiting for a follower: it is in the maximal ISR, or the high watermark is held
    /// for it. Such a follower is never throttled.
    pub fn awaits(&self, id: NodeId) -> bool {
        self.leader()
            .is_some_and(|leader| leader.followers.iter().any(|it| it.id == id && leader.awaits(it, &self.state)))
    }

    /// Returns the followers, if this replica leads.
    pub fn followers(&self) -> impl Iterator<Item = FollowerStatus> {
        self.leader()
            .into_iter()
            .flat_map(|leader| leader.followers.iter().map(|follower| follower.status(&leader.appends)))
    }

    /// Proposes an ISR change if one is due, and then advances the high watermark as far as the maximal ISR has
    /// written.
    pub(super) fn advance_high_watermark(&mut self, now: MonotonicTime) {
        // This comes before the high watermark advances, so that a follower that has just reached it is not left behind
        // again.
        self.propose_isr_change(now);
        let Role::Leader(leader) = &mut self.role else { return };
        leader.track_catch_ups(&self.state, now);
        // The high watermark stands still below `min.insync.replicas`. That keeps the replicas that left the ISR
        // complete, and so eligible to lead.
        if self.state.has_min_isr() {
            let awaited = leader.followers.iter().filter(|follower| leader.awaits(follower, &self.state));
            let lowest = awaited.map(FollowerState::written).fold(self.progress.written, Offset::min);
            self.high_watermark = self.high_watermark.max(lowest);
        }
        leader.appends.forget_committed(self.high_watermark);
        self.debug_check_leader();
    }

    /// Checks a leader's invariants. Every append and acknowledgement comes here, so release builds skip this.
    fn debug_check_leader(&self) {
        let Some(leader) = self.leader().filter(|_| cfg!(debug_assertions)) else { return };
        assert_eq!(self.state.leader, Some(self.me), "the metadata names another leader: {self:?}");
        assert!(leader.epoch_start <= leader.log_end, "the leader's log has shrunk: {self:?}");
        assert!(self.high_watermark <= leader.log_end, "the high watermark is past the log end: {self:?}");
        assert!(leader.followers.iter().all(|follower| follower.id != self.me), "the leader follows itself: {self:?}");
        if let Some(proposal) = &leader.proposal {
            let isr = &self.state.isr;
            assert_eq!(proposal.partition_epoch, self.state.epoch, "the proposal is outdated: {self:?}");
            assert!(proposal.add.iter().all(|added| !isr.contains(&added.id)), "a member is added: {self:?}");
            assert!(proposal.remove.iter().all(|(id, _)| isr.contains(id)), "a non-member is removed: {self:?}");
        }
    }

    fn propose_isr_change(&mut self, now: MonotonicTime) {
        let Role::Leader(leader) = &mut self.role else { return };
        if leader.proposal.is_some() {
            return;
        }
        let required = self.high_watermark.max(leader.epoch_start);
        let (mut add, mut remove) = (Vec::new(), Vec::new());
        for follower in &leader.followers {
            if self.state.isr.contains(&follower.id) {
                remove.extend(
                    follower.lag(&leader.appends, leader.log_end, self.lag_limit, now).map(|lag| (follower.id, lag)),
                );
            } else if follower.late_since(&leader.appends).is_none_or(|since| now - since < self.lag_limit / 2) {
                // Without that margin, a stuck follower would rejoin whenever the high watermark stands still. A
                // follower that still has deleted records must not join either, because it would bring them back if it
                // were elected.
                let has_start = follower.progress.is_some_and(|progress| progress.start >= self.progress.start);
                add.extend(follower.as_isr_addition().filter(|joiner| joiner.log_end >= required && has_start));
            }
        }
        if !add.is_empty() || !remove.is_empty() {
            let (leader_epoch, partition_epoch) = (self.state.leader_epoch, self.state.epoch);
            leader.proposal =
                Some(Box::new(AlterPartition { partition: self.id, leader_epoch, partition_epoch, add, remove }));
        }
    }

    fn leader(&self) -> Option<&Leader> {
        if let Role::Leader(leader) = &self.role { Some(leader) } else { None }
    }

    fn subscriber(&mut self, id: NodeId, subscription: SubscriptionId) -> Option<&mut FollowerState> {
        let Role::Leader(leader) = &mut self.role else { return None };
        leader.followers.iter_mut().find(|follower| follower.id == id && follower.is_subscribed_as(subscription))
    }
}

impl Leader {
    pub fn new(log_end: Offset, now: MonotonicTime) -> Self {
        let appends = AppendTimes::new(log_end, now);
        Self { epoch_start: log_end, log_end, appends, appended_since: None, followers: Vec::new(), proposal: None }
    }

    /// Applies new metadata of the same leader epoch. Within one epoch, replicas are only ever added.
    pub fn apply_metadata(
        &mut self,
        me: NodeId,
        state: &PartitionRegistration,
        active: impl Fn(NodeId) -> Option<BrokerEpoch>,
        now: MonotonicTime,
    ) {
        self.proposal.take_if(|proposal| proposal.partition_epoch != state.epoch);
        for &id in &state.replicas {
            if id != me && self.followers.iter().all(|follower| follower.id != id) {
                self.followers.reserve_exact(1);
                self.followers.push(FollowerState::new(id, now));
            }
        }
        for follower in &mut self.followers {
            follower.may_join_as = active(follower.id).filter(|_| state.fault(follower.id).is_none());
        }
    }

    /// Returns the offset that every follower has flushed. A follower that has not reported in this epoch may be new or
    /// wiped, so it counts as empty.
    pub fn flushed_by_followers(&self) -> Offset {
        self.followers
            .iter()
            .map(|follower| follower.progress.unwrap_or_default().flushed)
            .fold(self.log_end, Offset::min)
    }

    /// Returns whether a follower is in the committed ISR, or in a proposal that the controller may have applied by
    /// now.
    fn in_maximal_isr(&self, follower: &FollowerState, state: &PartitionRegistration) -> bool {
        let proposed = |proposal: &AlterPartition| proposal.add.iter().any(|joiner| joiner.id == follower.id);
        state.isr.contains(&follower.id) || self.proposal.as_deref().is_some_and(proposed)
    }

    fn awaits(&self, follower: &FollowerState, state: &PartitionRegistration) -> bool {
        self.in_maximal_isr(follower, state) || follower.holds_until().is_some()
    }

    fn maximal_isr(&self, state: &PartitionRegistration) -> impl Iterator<Item = &FollowerState> {
        self.followers.iter().filter(|follower| self.in_maximal_isr(follower, state))
    }

    fn track_catch_ups(&mut self, state: &PartitionRegistration, now: MonotonicTime) {
        for index in 0..self.followers.len() {
            if self.in_maximal_isr(&self.followers[index], state) {
                self.followers[index].end_catch_up(now);
            } else {
                self.followers[index].track_catch_up(self.log_end, now);
            }
        }
    }
}

/// Checks that the follower's log is a prefix of the leader's, and that the leader can still continue it.
fn compare(subscribe: &Subscribe, purged_below: Offset, log: &impl LogView) -> Option<Mismatch> {
    let theirs = subscribe.end;
    let mut agreed = theirs.offset == Offset(0);
    if let Some(epoch) = theirs.epoch {
        let ours = log.epoch_end(epoch);
        if ours.offset < theirs.offset || ours.epoch.is_some_and(|found| found != epoch) {
            return Some(Mismatch::Diverged(ours));
        }
        // If no epoch was found, retention has removed every epoch that the follower has.
        agreed = ours.epoch.is_some();
    }
    // A follower that holds a value must not continue past the offset where the value's tombstone was removed. Such a
    // follower lacks committed records, so emptying it never affects a replica that could be elected cleanly.
    let continuous_from = log.start().max(purged_below);
    if agreed && theirs.offset >= continuous_from {
        return None;
    }
    let restart_point = log.restart_point();
    (theirs != restart_point).then_some(Mismatch::BelowLogStart(restart_point))
}
