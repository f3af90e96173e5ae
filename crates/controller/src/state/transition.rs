//! The one function that changes a partition's leader, ISR or replicas.
//!
//! It maintains this invariant: **every replica in the ISR or the eligible set holds every committed record**. Every
//! unverified replica also held them, but may have lost some in a crash.

use std::sync::Arc;

use highwater_metadata::{
    Election, Fault, LeaderEpoch, MetadataImage, MonotonicTime, MoveGoal, NodeId, PartitionChange, PartitionId,
    PartitionRegistration, Reason, Reassignment,
};

use super::cluster_health::ClusterHealth;
use super::heartbeats::HeartbeatTracker;
use super::settings::{ControllerSettings, ElectionSettings, MIN_ISR};
use super::unclean_recovery::UncleanRecoveries;

/// The events and the intent that may change a partition.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ChangeRequest<'a> {
    /// The events to apply. For example, a follower that has caught up joins the ISR, and a lagging one leaves it. An
    /// event that names a broker applies only to partitions with a replica on that broker.
    pub reasons: &'a [Reason],
    pub intent: Intent<'a>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Intent<'a> {
    #[default]
    Nothing,
    /// Bump the partition epoch even if nothing else changes.
    NewEpoch,
    PreferredLeader,
    /// Make this active replica the leader, if it is in the ISR or eligible.
    Elect(NodeId),
    UncleanElection,
    Reassign(&'a [NodeId]),
    /// Like [`Self::Reassign`], as a step of a drain or a rebalance.
    Move {
        target: &'a [NodeId],
        goal: MoveGoal,
        throttle: Option<u64>,
    },
    /// Give the reassignment another throttle.
    Throttle(Option<u64>),
    CancelReassignment,
    /// A replica has batches of this leader epoch, which is above the partition's. So the metadata was rolled back, and
    /// its ISR and eligible set cannot be trusted.
    PassEpoch(LeaderEpoch),
}

/// The cluster state that a transition depends on.
pub struct ElectionContext<'a> {
    /// The brokers in this image already have the states that the decision gives them.
    pub image: &'a MetadataImage,
    pub heartbeats: &'a HeartbeatTracker,
    pub settings: &'a ControllerSettings,
    pub topic: ElectionSettings,
    pub now: MonotonicTime,
}

impl<'a> ChangeRequest<'a> {
    pub fn because(reasons: &'a [Reason]) -> Self {
        Self { reasons, intent: Intent::Nothing }
    }
}

impl ElectionContext<'_> {
    pub fn is_active(&self, id: NodeId) -> bool {
        self.image.active_epoch(id).is_some()
    }

    fn health(&self) -> ClusterHealth<'_> {
        ClusterHealth { image: self.image, heartbeats: self.heartbeats, settings: self.settings, now: self.now }
    }

    /// Returns whether the broker has an open heartbeat stream, so that it is not about to be fenced.
    fn is_connected(&self, id: NodeId) -> bool {
        self.image.brokers.get(&id).and_then(|broker| self.heartbeats.last_heard(broker)).is_some()
    }
}

/// Returns the partition's next state and the main reason for it, or `None` if nothing changes.
///
/// The result depends on `id` only if a heartbeat names the partition, or an unclean recovery is open for it. Any other
/// partitions that are in the same state share one call.
pub fn transition(
    id: PartitionId,
    before: &PartitionRegistration,
    request: &ChangeRequest<'_>,
    cx: &ElectionContext<'_>,
    recoveries: &mut UncleanRecoveries,
) -> Option<(Reason, PartitionChange)> {
    let mut next = PartitionRegistration { story: None, ..before.clone() };
    let concerns = |reason: &&Reason| reason.broker().is_none_or(|broker| before.replicas.contains(&broker));
    let mut reasons: Vec<Reason> = request.reasons.iter().filter(concerns).cloned().collect();

    reasons.iter().for_each(|reason| apply_reason(&mut next, reason));
    for &replica in &before.isr {
        if !cx.is_active(replica) {
            leave_isr(&mut next, replica);
        }
    }
    match request.intent {
        Intent::Reassign(target) => begin_reassignment(&mut next, target, None, None),
        Intent::Move { target, goal, throttle } => begin_reassignment(&mut next, target, Some(goal), throttle),
        Intent::Throttle(throttle) => next.reassignment.iter_mut().for_each(|it| Arc::make_mut(it).throttle = throttle),
        Intent::CancelReassignment => end_reassignment(&mut next, |reassignment| &reassignment.original),
        Intent::PassEpoch(_) => {
            next.leader = None;
            next.isr.clear();
            next.eligible.clear();
            next.unverified = next.replicas.clone();
        }
        _ => {}
    }

    let mut election = None;
    if let Some((leader, how)) = elect(id, before, &next, request.intent, cx, recoveries) {
        if how.is_unclean() {
            next.eligible.clear();
            next.unverified.clear();
            next.stale = next.replicas.clone();
        } else if let Election::MostComplete { .. } = how {
            // If too many disks lost data, the new leader and a dead eligible replica may differ in their committed
            // records. A later failover to that replica must then compare logs and be reported too.
            next.unverified.append(&mut next.eligible);
        }
        join_isr(&mut next, leader);
        next.leader = Some(leader);
        election = Some(how);
    }
    // Faulty replicas are removed after the election, so that one can still lead if no other replica can.
    for (replica, fault) in next.faults.clone() {
        if next.leader != Some(replica) {
            leave_isr(&mut next, replica);
            if !matches!(fault, Fault::DiskFull | Fault::DiskStalled { .. }) {
                mark_unverified(&mut next, replica);
            }
        }
    }
    if next.reassignment.as_ref().is_some_and(|it| it.target.iter().all(|replica| next.isr.contains(replica))) {
        reasons.push(Reason::ReassignmentComplete);
        // Only a move that ends by its own copying is a step of its operation.
        if let (Some(goal), Reason::CaughtUp { .. }) = (next.move_goal(), &reasons[0]) {
            reasons.push(Reason::Moving { goal });
        }
        end_reassignment(&mut next, |reassignment| &reassignment.target);
        if next.leader.is_none() {
            next.leader = best(id, &next, &next.isr, cx);
            election = Some(Election::InSync);
        }
    }

    next.min_isr = cx.topic.minimum(&next);
    if next.has_min_isr() {
        // The high watermark can advance again, so replicas outside the ISR will miss committed records.
        next.eligible.clear();
        next.unverified.clear();
    }
    if next.leader != before.leader || before.replicas.iter().any(|replica| !next.replicas.contains(replica)) {
        next.leader_epoch = before.leader_epoch.next();
    }
    if let Intent::PassEpoch(epoch) = request.intent {
        next.leader_epoch = epoch.next();
    }
    if request.intent != Intent::NewEpoch
        && (PartitionRegistration { story: before.story.clone(), ..next.clone() }) == *before
    {
        return None;
    }
    next.epoch = before.epoch.next();
    assert_invariants(id, &next);

    let minimum_was_set = next.min_isr != before.min_isr && next.reassignment == before.reassignment;
    if reasons.is_empty() || (minimum_was_set && next.replicas == before.replicas) {
        reasons.push(Reason::Setting { name: MIN_ISR.to_owned(), value: cx.topic.min_isr.to_string() });
    }
    let about_leader = reasons.iter().position(|reason| before.leader.is_some() && reason.broker() == before.leader);
    let reason = reasons.remove(about_leader.unwrap_or(0));
    Some((reason, PartitionChange { index: id.index, state: next, election, also: reasons, alike: Vec::new() }))
}

/// Checks how the leader and the replica sets relate. A state that breaks these rules must never be committed.
fn assert_invariants(id: PartitionId, partition: &PartitionRegistration) {
    let PartitionRegistration { leader, replicas, isr, eligible, unverified, .. } = partition;
    match leader {
        Some(leader) => assert!(isr.contains(leader), "the leader of {id:?} is not in its ISR: {partition:?}"),
        None => assert!(isr.is_empty(), "{id:?} has an ISR but no leader: {partition:?}"),
    }
    let members = || isr.iter().chain(eligible).chain(unverified);
    for member in members() {
        assert!(replicas.contains(member), "broker {member} is not a replica of {id:?}: {partition:?}");
        let sets = members().filter(|other| *other == member).count();
        assert!(sets == 1, "broker {member} is in more than one replica set of {id:?}: {partition:?}");
    }
}

fn apply_reason(partition: &mut PartitionRegistration, reason: &Reason) {
    match *reason {
        Reason::CaughtUp { follower, .. } => join_isr(partition, follower),
        Reason::Lagging { follower, .. } | Reason::NotFollowing { follower, .. } => leave_isr(partition, follower),
        // The new leader would have to wait a whole lag limit for each member that does not reach it.
        Reason::LeaderCutOff { ref connected, .. } => {
            for member in partition.isr.clone().into_iter().filter(|member| !connected.contains(member)) {
                leave_isr(partition, member);
            }
        }
        Reason::RestartedUncleanly { broker } => {
            leave_isr(partition, broker);
            mark_unverified(partition, broker);
        }
        Reason::NewStorage { broker } => {
            remove_from_all_sets(partition, broker);
            partition.wiped.push(broker);
        }
        Reason::Faulty { broker, ref fault } => {
            partition.faults.retain(|(id, _)| *id != broker);
            partition.faults.push((broker, fault.clone()));
            partition.faults.sort_by_key(|(id, _)| *id);
        }
        Reason::FaultCleared { broker } => partition.faults.retain(|(id, _)| *id != broker),
        _ => {}
    }
}

/// Returns a new leader, if the partition needs one and a replica qualifies.
fn elect(
    id: PartitionId,
    before: &PartitionRegistration,
    next: &PartitionRegistration,
    intent: Intent<'_>,
    cx: &ElectionContext<'_>,
    recoveries: &mut UncleanRecoveries,
) -> Option<(NodeId, Election)> {
    let is_healthy = |replica: &NodeId| next.fault(*replica).is_none();
    let best_of = |set: &[NodeId]| match intent {
        Intent::Elect(successor) => set.contains(&successor).then_some(successor),
        _ => best(id, next, set, cx),
    };
    let in_sync = best_of(&next.isr).map(|leader| (leader, Election::InSync));
    let eligible = best_of(&next.eligible).map(|leader| (leader, Election::Eligible));
    let healthy = [&in_sync, &eligible].into_iter().flatten().filter(|(leader, _)| is_healthy(leader));
    let healthy = healthy.min_by_key(|(leader, _)| cx.health().is_doubtful(*leader, id, next)).cloned();
    match next.leader {
        None if matches!(intent, Intent::PassEpoch(_)) => None,
        Some(leader) if !is_healthy(&leader) || matches!(intent, Intent::Elect(_)) => healthy,
        Some(leader) => {
            let preferred = next.replicas.first().filter(|_| intent == Intent::PreferredLeader)?;
            let can_lead =
                next.isr.contains(preferred) && is_healthy(preferred) && !cx.health().is_suspect(*preferred, id, next);
            (can_lead && *preferred != leader).then_some((*preferred, Election::InSync))
        }
        None => healthy.or(in_sync).or(eligible).or_else(|| {
            // Logs are compared only once the partition is already leaderless. Until the replicas have seen that, they
            // may still be replicating.
            before.leader.is_none().then(|| recoveries.elect(id, next, intent == Intent::UncleanElection, cx))?
        }),
    }
}

/// Returns the best leader in `set`. It prefers a replica without a fault, then a connected one, then one that
/// shows no sign of trouble, and then the assignment order.
fn best(
    of: PartitionId,
    partition: &PartitionRegistration,
    set: &[NodeId],
    cx: &ElectionContext<'_>,
) -> Option<NodeId> {
    let live = partition.replicas.iter().copied().filter(|id| set.contains(id) && cx.is_active(*id));
    live.min_by_key(|id| {
        (partition.fault(*id).is_some(), !cx.is_connected(*id), cx.health().is_doubtful(*id, of, partition))
    })
}

fn join_isr(partition: &mut PartitionRegistration, replica: NodeId) {
    if !partition.isr.contains(&replica) {
        partition.isr.push(replica);
    }
    for set in [&mut partition.eligible, &mut partition.unverified, &mut partition.wiped, &mut partition.stale] {
        remove(set, replica);
    }
}

/// Moves a replica from the ISR to the eligible set. It stays there only if the ISR ends up below the minimum, which
/// stops the high watermark.
fn leave_isr(partition: &mut PartitionRegistration, replica: NodeId) {
    if remove(&mut partition.isr, replica) {
        partition.eligible.push(replica);
        partition.leader.take_if(|leader| *leader == replica);
    }
}

/// Moves an eligible replica to the unverified set, because it may have lost records.
fn mark_unverified(partition: &mut PartitionRegistration, replica: NodeId) {
    if remove(&mut partition.eligible, replica) {
        partition.unverified.push(replica);
    }
}

/// Removes a replica from every set and clears its fault, because nothing is known about its log any more.
fn remove_from_all_sets(partition: &mut PartitionRegistration, replica: NodeId) {
    leave_isr(partition, replica);
    for set in [&mut partition.eligible, &mut partition.unverified, &mut partition.wiped, &mut partition.stale] {
        remove(set, replica);
    }
    partition.faults.retain(|(id, _)| *id != replica);
}

fn begin_reassignment(
    partition: &mut PartitionRegistration,
    target: &[NodeId],
    goal: Option<MoveGoal>,
    throttle: Option<u64>,
) {
    let original = partition.reassignment.as_ref().map_or(&partition.replicas, |it| &it.original).clone();
    let leaving = partition.replicas.iter().filter(|replica| !target.contains(replica));
    partition.replicas = target.iter().chain(leaving).copied().collect();
    // Reordering the same replicas moves no data, so it completes at once.
    let moves_data = partition.replicas.len() > target.len().min(original.len());
    partition.reassignment =
        moves_data.then(|| Arc::new(Reassignment { original, target: target.to_vec(), throttle, goal }));
}

fn end_reassignment(partition: &mut PartitionRegistration, outcome: fn(&Reassignment) -> &Vec<NodeId>) {
    let Some(reassignment) = partition.reassignment.take() else { return };
    for replica in std::mem::replace(&mut partition.replicas, outcome(&reassignment).clone()) {
        if !partition.replicas.contains(&replica) {
            remove_from_all_sets(partition, replica);
        }
    }
}

fn remove(set: &mut Vec<NodeId>, replica: NodeId) -> bool {
    set.iter().position(|id| *id == replica).map(|index| set.remove(index)).is_some()
}
