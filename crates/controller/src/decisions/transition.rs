//! The one function that changes a partition's leader, ISR or replicas.
//!
//! It keeps this true: **every replica in the ISR or the eligible set holds every committed record**, and every
//! unverified one did, up to whatever its disk has lost since.

use std::sync::Arc;

use highwater_metadata::{
    Election, Fault, Image, LeaderEpoch, Moment, NodeId, Partition, PartitionChange, PartitionId, Reason, Reassignment,
};

use super::health::Health;
use super::inquiries::Inquiries;
use super::policy::{MIN_ISR, Policy, TopicPolicy};

/// What has happened to a partition, or what somebody wants of it.
#[derive(Clone, Copy, Default)]
pub struct Trigger<'a> {
    /// Those that name a broker count only where that broker has a replica. They are acted on: a follower that has
    /// caught up joins the ISR, a lagging one leaves, and so on.
    pub reasons: &'a [Reason],
    pub wish: Wish<'a>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Wish<'a> {
    #[default]
    Nothing,
    /// Move the partition epoch even if nothing else changes.
    NewEpoch,
    PreferredLeader,
    UncleanElection,
    Reassign(&'a [NodeId]),
    CancelReassignment,
    /// A replica has batches of this epoch, which the partition has not reached. So the metadata has gone back, and
    /// what it says of who is complete cannot be trusted.
    PassEpoch(LeaderEpoch),
}

/// The state of the cluster around a partition.
pub struct Circumstances<'a> {
    /// Its brokers are as they will be after the decision.
    pub image: &'a Image,
    pub health: &'a Health,
    pub policy: &'a Policy,
    pub topic: TopicPolicy,
    pub now: Moment,
}

impl<'a> Trigger<'a> {
    pub fn because(reasons: &'a [Reason]) -> Self {
        Self { reasons, wish: Wish::Nothing }
    }
}

impl Circumstances<'_> {
    pub fn is_active(&self, id: NodeId) -> bool {
        self.image.active_epoch(id).is_some()
    }

    /// Whether nothing suggests that the broker is about to be fenced.
    fn is_connected(&self, id: NodeId) -> bool {
        self.image.brokers.get(&id).and_then(|broker| self.health.last_heard(broker)).is_some()
    }
}

/// The state that follows `before`, with its main reason, or `None` if that is the same state.
pub fn transition(
    id: PartitionId,
    before: &Partition,
    trigger: &Trigger<'_>,
    around: &Circumstances<'_>,
    inquiries: &mut Inquiries,
) -> Option<(Reason, PartitionChange)> {
    let mut next = Partition { story: None, ..before.clone() };
    let concerns = |reason: &&Reason| reason.broker().is_none_or(|broker| before.replicas.contains(&broker));
    let mut reasons: Vec<Reason> = trigger.reasons.iter().filter(concerns).cloned().collect();

    reasons.iter().for_each(|reason| act_on(&mut next, reason));
    for &replica in &before.isr {
        if !around.is_active(replica) {
            leave_isr(&mut next, replica);
        }
    }
    match trigger.wish {
        Wish::Reassign(target) => begin_reassignment(&mut next, target),
        Wish::CancelReassignment => end_reassignment(&mut next, |reassignment| &reassignment.original),
        Wish::PassEpoch(_) => {
            next.leader = None;
            next.isr.clear();
            next.eligible.clear();
            next.unverified = next.replicas.clone();
        }
        _ => {}
    }

    let mut election = None;
    if let Some((leader, how)) = elect(id, before, &next, trigger.wish, around, inquiries) {
        if how.is_unclean() {
            next.eligible.clear();
            next.unverified.clear();
            next.stale = next.replicas.clone();
        } else if let Election::MostComplete { .. } = how {
            // If too many disks lost data, the winner's log and a dead eligible replica's differ in what is committed.
            // Going from one to the other must then be a reported election too.
            next.unverified.append(&mut next.eligible);
        }
        join_isr(&mut next, leader);
        (next.leader, election) = (Some(leader), Some(how));
    }
    // Only now, so that a faulty replica still leads when it is the only one that can.
    for (replica, fault) in next.faults.clone() {
        if next.leader != Some(replica) {
            leave_isr(&mut next, replica);
            if fault != Fault::DiskFull {
                doubt(&mut next, replica);
            }
        }
    }
    if next.reassignment.as_ref().is_some_and(|it| it.target.iter().all(|replica| next.isr.contains(replica))) {
        end_reassignment(&mut next, |reassignment| &reassignment.target);
        reasons.push(Reason::ReassignmentComplete);
        if next.leader.is_none() {
            (next.leader, election) = (best(&next, &next.isr, around), Some(Election::InSync));
        }
    }

    next.min_isr = around.topic.minimum(&next);
    if next.has_min_isr() {
        // The high watermark moves again, and leaves everybody else behind.
        next.eligible.clear();
        next.unverified.clear();
    }
    if next.leader != before.leader || before.replicas.iter().any(|replica| !next.replicas.contains(replica)) {
        next.leader_epoch = before.leader_epoch.next();
    }
    if let Wish::PassEpoch(epoch) = trigger.wish {
        next.leader_epoch = epoch.next();
    }
    if trigger.wish != Wish::NewEpoch && (Partition { story: before.story.clone(), ..next.clone() }) == *before {
        return None;
    }
    next.epoch = before.epoch.next();

    let minimum_was_set = next.min_isr != before.min_isr && next.reassignment == before.reassignment;
    if reasons.is_empty() || (minimum_was_set && next.replicas == before.replicas) {
        reasons.push(Reason::Setting { name: MIN_ISR.to_owned(), value: around.topic.min_isr.to_string() });
    }
    let about_leader = reasons.iter().position(|reason| before.leader.is_some() && reason.broker() == before.leader);
    let reason = reasons.remove(about_leader.unwrap_or(0));
    Some((reason, PartitionChange { index: id.index, state: next, election, also: reasons }))
}

fn act_on(partition: &mut Partition, reason: &Reason) {
    match *reason {
        Reason::CaughtUp { follower, .. } => join_isr(partition, follower),
        Reason::Lagging { follower, .. } | Reason::NotFollowing { follower, .. } => leave_isr(partition, follower),
        Reason::RestartedUncleanly { broker } => {
            leave_isr(partition, broker);
            doubt(partition, broker);
        }
        Reason::NewStorage { broker } => {
            forget(partition, broker);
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

/// A new leader, if the partition needs one and has one.
fn elect(
    id: PartitionId,
    before: &Partition,
    next: &Partition,
    wish: Wish<'_>,
    around: &Circumstances<'_>,
    inquiries: &mut Inquiries,
) -> Option<(NodeId, Election)> {
    let is_healthy = |replica: &NodeId| next.fault(*replica).is_none();
    let in_sync = best(next, &next.isr, around).map(|leader| (leader, Election::InSync));
    let eligible = best(next, &next.eligible, around).map(|leader| (leader, Election::Eligible));
    let healthy = [&in_sync, &eligible].into_iter().flatten().find(|(leader, _)| is_healthy(leader)).cloned();
    match next.leader {
        None if matches!(wish, Wish::PassEpoch(_)) => None,
        Some(leader) if !is_healthy(&leader) => healthy,
        Some(leader) => {
            let preferred = next.replicas.first().filter(|_| wish == Wish::PreferredLeader)?;
            let can_lead = next.isr.contains(preferred) && is_healthy(preferred);
            (can_lead && *preferred != leader).then_some((*preferred, Election::InSync))
        }
        None => healthy.or(in_sync).or(eligible).or_else(|| {
            // Until they have seen that there is no leader, replicas may still be replicating.
            before.leader.is_none().then(|| inquiries.elect(id, next, wish == Wish::UncleanElection, around))?
        }),
    }
}

/// The member of `set` that is most fit to lead: healthy, connected, and early in the assignment.
fn best(partition: &Partition, set: &[NodeId], around: &Circumstances<'_>) -> Option<NodeId> {
    let live = partition.replicas.iter().copied().filter(|id| set.contains(id) && around.is_active(*id));
    live.min_by_key(|id| (partition.fault(*id).is_some(), !around.is_connected(*id)))
}

fn join_isr(partition: &mut Partition, replica: NodeId) {
    if !partition.isr.contains(&replica) {
        partition.isr.push(replica);
    }
    for set in [&mut partition.eligible, &mut partition.unverified, &mut partition.wiped, &mut partition.stale] {
        remove(set, replica);
    }
}

/// The replica is complete for now. It stays eligible if the ISR ends up too small for the high watermark to move.
fn leave_isr(partition: &mut Partition, replica: NodeId) {
    if remove(&mut partition.isr, replica) {
        partition.eligible.push(replica);
        partition.leader.take_if(|leader| *leader == replica);
    }
}

/// The replica may have lost some of what it had.
fn doubt(partition: &mut Partition, replica: NodeId) {
    if remove(&mut partition.eligible, replica) {
        partition.unverified.push(replica);
    }
}

/// Nothing that was known of the replica's files holds any more.
fn forget(partition: &mut Partition, replica: NodeId) {
    leave_isr(partition, replica);
    for set in [&mut partition.eligible, &mut partition.unverified, &mut partition.wiped, &mut partition.stale] {
        remove(set, replica);
    }
    partition.faults.retain(|(id, _)| *id != replica);
}

fn begin_reassignment(partition: &mut Partition, target: &[NodeId]) {
    let original = partition.reassignment.as_ref().map_or(&partition.replicas, |it| &it.original).clone();
    let leaving = partition.replicas.iter().filter(|replica| !target.contains(replica));
    partition.replicas = target.iter().chain(leaving).copied().collect();
    // A new order of the same replicas has nothing to wait for.
    let moves_data = partition.replicas.len() > target.len().min(original.len());
    partition.reassignment = moves_data.then(|| Arc::new(Reassignment { original, target: target.to_vec() }));
}

fn end_reassignment(partition: &mut Partition, outcome: fn(&Reassignment) -> &Vec<NodeId>) {
    let Some(reassignment) = partition.reassignment.take() else { return };
    for replica in std::mem::replace(&mut partition.replicas, outcome(&reassignment).clone()) {
        if !partition.replicas.contains(&replica) {
            forget(partition, replica);
        }
    }
}

fn remove(set: &mut Vec<NodeId>, replica: NodeId) -> bool {
    set.iter().position(|id| *id == replica).map(|index| set.remove(index)).is_some()
}
