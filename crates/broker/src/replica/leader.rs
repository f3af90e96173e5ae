//! A leader's rules: which writes it takes, when they are committed, and who belongs in the ISR.

use highwater_metadata::protocol::IsrProposal;
use highwater_metadata::{BrokerEpoch, LeaderEpoch, Moment, NodeId, Offset, Partition};

use super::append_times::AppendTimes;
use super::messages::{Mismatch, Progress, Subscribe, SubscriptionId};
use super::peer::{Peer, PeerStatus};
use super::{LogView, Replica, Role};

/// Why a write is refused before anything is appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteRefusal {
    NotLeader,
    NotEnoughReplicas,
}

/// How the wait for an appended write ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Acknowledged,
    /// The write may yet be committed, or be cut.
    LeadershipLost,
    /// The ISR fell below its minimum. The write may be committed when it has grown again.
    NotEnoughReplicas,
}

/// A leader's answer to a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send it the marks, and everything from its log end on.
    Accepted,
    Mismatch(Mismatch),
    /// The follower has newer metadata. Offer the subscription again when ours has changed.
    Early,
    /// Drop it: the follower has subscribed again since, or will when it learns of the newer epoch.
    Stale,
}

#[derive(Debug)]
pub(super) struct Leader {
    /// The log end when this leader epoch began.
    epoch_start: Offset,
    log_end: Offset,
    appends: AppendTimes,
    peers: Vec<Peer>,
    /// The one ISR change in flight. It stays until the partition epoch moves, because until then it may still apply.
    proposal: Option<IsrProposal>,
}

impl Replica {
    /// The epoch in which this replica leads.
    pub fn leads(&self) -> Option<LeaderEpoch> {
        self.leader().map(|_| self.state.leader_epoch)
    }

    /// The epoch to stamp a write with, if it may be appended now.
    pub fn admit(&self, acks_all: bool) -> Result<LeaderEpoch, WriteRefusal> {
        let epoch = self.leads().ok_or(WriteRefusal::NotLeader)?;
        if acks_all && !self.state.has_min_isr() {
            return Err(WriteRefusal::NotEnoughReplicas);
        }
        Ok(epoch)
    }

    /// An admitted write has moved the log end. [`Self::on_progress`] follows, now or after a flush.
    pub fn on_append(&mut self, log_end: Offset, now: Moment) {
        if let Role::Leader(leader) = &mut self.role {
            leader.log_end = log_end;
            leader.appends.record(log_end, now, self.lag_limit);
        }
    }

    /// What to answer for a write that was admitted in `epoch` and ends at `end`, or `None` to keep it waiting.
    pub fn outcome(&self, epoch: LeaderEpoch, end: Offset, acks_all: bool) -> Option<Outcome> {
        let reached = if acks_all { self.high_watermark } else { self.progress.stored };
        if self.leads() != Some(epoch) {
            Some(Outcome::LeadershipLost)
        } else if reached >= end {
            Some(Outcome::Acknowledged)
        } else {
            (acks_all && !self.state.has_min_isr()).then_some(Outcome::NotEnoughReplicas)
        }
    }

    /// The end of the partition as clients may be told it. A new leader's high watermark can trail its predecessor's
    /// until it reaches the start of the new epoch, and the end must not seem to move back.
    pub fn latest_offset(&self) -> Option<Offset> {
        (self.high_watermark >= self.leader()?.epoch_start).then_some(self.high_watermark)
    }

    /// The log start that every member of the ISR has made durable.
    pub fn low_watermark(&self) -> Option<Offset> {
        let leader = self.leader()?;
        let starts = leader.members(&self.state).map(|peer| peer.progress.unwrap_or_default().start);
        Some(starts.fold(self.progress.start, Offset::min))
    }

    pub fn on_subscribe(&mut self, from: NodeId, subscribe: &Subscribe, log: &impl LogView, now: Moment) -> Verdict {
        if !self.is_assigned() || subscribe.leader_epoch > self.state.leader_epoch {
            return Verdict::Early;
        }
        let Role::Leader(leader) = &mut self.role else { return Verdict::Stale };
        if subscribe.leader_epoch < self.state.leader_epoch {
            return Verdict::Stale;
        }
        // A reassignment adds a replica without a new leader epoch.
        let Some(peer) = leader.peers.iter_mut().find(|peer| peer.id == from) else { return Verdict::Early };
        if peer.has_outgrown(subscribe.id) {
            return Verdict::Stale;
        }
        // Its new registration may have cost it its place in the ISR, and even among the candidates. Records that were
        // committed on its word would then have one copy fewer than the controller relies on.
        if peer.may_join_as.is_some_and(|known| known < subscribe.id.broker_epoch) {
            return Verdict::Early;
        }
        // A purge mark that recovery had to guess may lie past what is committed, and must not empty a complete replica.
        // For the others it counts in full, since a new leader's high watermark may trail it.
        let is_complete = self.state.isr.contains(&from) || self.state.eligible.contains(&from);
        let purged_below = if is_complete { log.purged_below().min(self.high_watermark) } else { log.purged_below() };
        let mut mismatch = compare(subscribe, purged_below, log);
        // Logs that an unclean election has parted can agree on every epoch and still lack different records.
        if mismatch.is_none() && log.is_compacted() && self.state.stale.contains(&from) && !peer.has_copied_from_start {
            let restart_point = log.restart_point();
            peer.has_copied_from_start = subscribe.end == restart_point;
            mismatch = (!peer.has_copied_from_start).then_some(Mismatch::Restart(restart_point));
        }
        match mismatch {
            Some(_) => peer.reject(subscribe.id, now),
            None => peer.accept(subscribe, leader.log_end, now),
        }
        self.settle(now);
        mismatch.map_or(Verdict::Accepted, Verdict::Mismatch)
    }

    pub fn on_acknowledged(&mut self, from: NodeId, subscription: SubscriptionId, progress: Progress, now: Moment) {
        if let Some(peer) = self.subscriber(from, subscription) {
            peer.progress = Some(progress);
            self.settle(now);
        }
    }

    /// A subscription has ended without a successor: its stream broke or fell silent, or the log start overtook it.
    pub fn on_unsubscribed(&mut self, from: NodeId, subscription: SubscriptionId, last_heard: Moment, now: Moment) {
        if let Some(peer) = self.subscriber(from, subscription) {
            peer.lose(last_heard);
            self.settle(now);
        }
    }

    pub fn proposal(&self) -> Option<&IsrProposal> {
        self.leader()?.proposal.as_ref()
    }

    /// When a follower will have been late for too long, or a hold on the high watermark ends.
    pub fn deadline(&self) -> Option<Moment> {
        let leader = self.leader()?;
        let holds = leader.peers.iter().filter_map(Peer::holds_until);
        // With a proposal in flight, the next one has to wait for the metadata anyway.
        let members = leader.members(&self.state).filter(|_| leader.proposal.is_none());
        let evictions = members.filter_map(|peer| Some(peer.late_since(&leader.appends)? + self.lag_limit));
        holds.chain(evictions).min()
    }

    /// The followers, if this replica leads.
    pub fn peers(&self) -> impl Iterator<Item = PeerStatus> {
        self.leader().into_iter().flat_map(|leader| leader.peers.iter().map(|peer| peer.status(&leader.appends)))
    }

    /// Draws a leader's conclusions from whatever has changed.
    pub(super) fn settle(&mut self, now: Moment) {
        // Before the high watermark moves on, so that a follower which has just reached it is not left behind again.
        self.propose(now);
        let Role::Leader(leader) = &mut self.role else { return };
        leader.watch_catch_ups(&self.state, now);
        // Standing still below the minimum is what keeps the replicas that left the ISR complete.
        if self.state.has_min_isr() {
            let awaited =
                leader.peers.iter().filter(|peer| leader.counts(peer, &self.state) || peer.holds_until().is_some());
            let lowest = awaited.map(Peer::stored).fold(self.progress.stored, Offset::min);
            self.high_watermark = self.high_watermark.max(lowest);
        }
        leader.appends.forget_committed(self.high_watermark);
    }

    fn propose(&mut self, now: Moment) {
        let Role::Leader(leader) = &mut self.role else { return };
        if leader.proposal.is_some() {
            return;
        }
        let required = self.high_watermark.max(leader.epoch_start);
        let (mut add, mut remove) = (Vec::new(), Vec::new());
        for peer in &leader.peers {
            if self.state.isr.contains(&peer.id) {
                remove.extend(peer.lag(&leader.appends, leader.log_end, self.lag_limit, now).map(|lag| (peer.id, lag)));
            } else if peer.late_since(&leader.appends).is_none_or(|since| now - since < self.lag_limit / 2) {
                // Without that margin, a stuck follower would rejoin whenever the high watermark stands still.
                // And one that still has deleted records would bring them back if it were elected.
                let has_start = peer.progress.is_some_and(|progress| progress.start >= self.progress.start);
                add.extend(peer.as_joiner().filter(|joiner| joiner.log_end >= required && has_start));
            }
        }
        if !add.is_empty() || !remove.is_empty() {
            let (leader_epoch, partition_epoch) = (self.state.leader_epoch, self.state.epoch);
            leader.proposal = Some(IsrProposal { partition: self.id, leader_epoch, partition_epoch, add, remove });
        }
    }

    fn leader(&self) -> Option<&Leader> {
        if let Role::Leader(leader) = &self.role { Some(leader) } else { None }
    }

    fn subscriber(&mut self, id: NodeId, subscription: SubscriptionId) -> Option<&mut Peer> {
        let Role::Leader(leader) = &mut self.role else { return None };
        leader.peers.iter_mut().find(|peer| peer.id == id && peer.is_subscribed_as(subscription))
    }
}

impl Leader {
    pub fn new(log_end: Offset, now: Moment) -> Self {
        let appends = AppendTimes::new(log_end, now);
        Self { epoch_start: log_end, log_end, appends, peers: Vec::new(), proposal: None }
    }

    /// Takes on new metadata of the same leader epoch, in which replicas are only ever added.
    pub fn adopt(
        &mut self,
        me: NodeId,
        state: &Partition,
        active: impl Fn(NodeId) -> Option<BrokerEpoch>,
        now: Moment,
    ) {
        self.proposal.take_if(|proposal| proposal.partition_epoch != state.epoch);
        for &id in &state.replicas {
            if id != me && self.peers.iter().all(|peer| peer.id != id) {
                self.peers.reserve_exact(1);
                self.peers.push(Peer::new(id, now));
            }
        }
        for peer in &mut self.peers {
            peer.may_join_as = active(peer.id).filter(|_| state.fault(peer.id).is_none());
        }
    }

    /// One that has not reported in this epoch may be new or wiped, and so counts as empty.
    pub fn flushed_by_followers(&self) -> Offset {
        self.peers.iter().map(|peer| peer.progress.unwrap_or_default().flushed).fold(self.log_end, Offset::min)
    }

    /// Whether the controller has it in the ISR, or may have by now.
    fn counts(&self, peer: &Peer, state: &Partition) -> bool {
        let proposed = |proposal: &IsrProposal| proposal.add.iter().any(|joiner| joiner.id == peer.id);
        state.isr.contains(&peer.id) || self.proposal.as_ref().is_some_and(proposed)
    }

    fn members(&self, state: &Partition) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| self.counts(peer, state))
    }

    fn watch_catch_ups(&mut self, state: &Partition, now: Moment) {
        for index in 0..self.peers.len() {
            if self.counts(&self.peers[index], state) {
                self.peers[index].stop_chasing(now);
            } else {
                self.peers[index].chase(self.log_end, now);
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
        // Otherwise retention has taken every epoch that the follower has.
        agreed = ours.epoch.is_some();
    }
    // A follower that holds a value must not be continued past the place where the value's tombstone once was. It
    // lacks committed records then, so emptying it takes nothing from a replica that could be elected cleanly.
    let continuous_from = log.start().max(purged_below);
    if agreed && theirs.offset >= continuous_from {
        return None;
    }
    let restart_point = log.restart_point();
    (theirs != restart_point).then_some(Mismatch::Restart(restart_point))
}
