//! Moves partitions away from replicas that are alive but cannot serve, because their disk has stalled or their
//! followers do not reach them.
//!
//! Every move is a clean election, needs nothing from the replica that it leaves, and goes only to a place that is shown
//! to be better. So the same evidence never moves a partition back.

use std::collections::BTreeSet;
use std::time::Duration;

use highwater_metadata::{
    DiskOperation, Fault, MonotonicTime, NodeId, PartitionId, PartitionRegistration, Reason, millis,
};

use super::broker_condition::BrokerCondition;
use super::builder::DecisionBuilder;
use super::cluster_health::ClusterHealth;
use super::transition::{ChangeRequest, Intent};

/// While there is trouble, the partitions are looked through at most this often.
const REVIEW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct GreyFailures {
    next_review: MonotonicTime,
    is_review_wanted: bool,
    /// Whether the last review had nothing to move. A new controller does not know that yet.
    is_all_clear: bool,
    /// The brokers that the last review saw marked as stalled.
    marked: BTreeSet<NodeId>,
}

/// What is to happen to one partition.
struct Move {
    id: PartitionId,
    reasons: Vec<Reason>,
    successor: Option<NodeId>,
}

/// One partition, and the evidence about its brokers.
struct Review<'a> {
    health: ClusterHealth<'a>,
    id: PartitionId,
    partition: &'a PartitionRegistration,
}

impl GreyFailures {
    /// Adds the changes that are due. Without trouble, this does not look at the partitions.
    pub fn review(&mut self, builder: &mut DecisionBuilder<'_>) {
        let health = builder.health();
        let is_troubled = |condition: &BrokerCondition| {
            condition.has_stalled_disk() || condition.silent_peers().any(|(_, silence)| silence >= condition.limit())
        };
        let troubled: Vec<_> = health.conditions().filter(|(_, it)| is_troubled(it)).map(|(id, _)| id).collect();
        let is_due = builder.now >= self.next_review;
        let may_recover = self.marked.iter().any(|&id| health.condition(id).is_some());
        let is_needed = !troubled.is_empty() || !self.is_all_clear || may_recover;
        self.is_review_wanted = is_needed && !is_due;
        if !is_needed || !is_due {
            return;
        }
        self.next_review = builder.now + REVIEW_INTERVAL;
        self.marked.clear();
        let mut moves = Vec::new();
        for (id, partition) in health.image.partitions() {
            let is_marked = marked(partition).next().is_some();
            self.marked.extend(marked(partition));
            if is_marked || partition.replicas.iter().any(|replica| troubled.contains(replica)) {
                moves.extend(Review { health, id, partition }.decide());
            }
        }
        self.is_all_clear = moves.is_empty();
        builder.change_each(moves.iter().map(|Move { id, reasons, successor }| {
            (*id, ChangeRequest { reasons, intent: successor.map_or(Intent::Nothing, Intent::Elect) })
        }));
    }

    /// Returns the time of a review that had to be put off.
    pub fn deadline(&self) -> Option<MonotonicTime> {
        self.is_review_wanted.then_some(self.next_review)
    }
}

impl<'a> Review<'a> {
    fn decide(&self) -> Option<Move> {
        let mut reasons: Vec<_> = self.recovered().map(|broker| Reason::FaultCleared { broker }).collect();
        let mut successor = None;
        if let Some(leader) = self.partition.leader {
            if let Some((reason, better)) = self.replace_stalled(leader).or_else(|| self.replace_cut_off(leader)) {
                reasons.push(reason);
                successor = Some(better);
            } else {
                let followers = self.partition.replicas.iter().filter(|id| **id != leader);
                reasons.extend(followers.filter_map(|&follower| self.remove_stalled(follower)));
            }
        }
        (!reasons.is_empty()).then_some(Move { id: self.id, reasons, successor })
    }

    /// Returns the replicas that are marked as stalled, and whose disk works again. One that is merely slow stays out
    /// while the partition can do without it.
    fn recovered(&self) -> impl Iterator<Item = NodeId> {
        marked(self.partition).filter(|&replica| {
            self.health.condition(replica).is_some_and(|condition| {
                condition.disk_wait(self.id).is_none_or(|(_, waited)| waited < condition.suspect_after())
                    && !(condition.has_slow_disk_probe() && self.partition.has_min_isr())
            })
        })
    }

    fn replace_stalled(&self, leader: NodeId) -> Option<(Reason, NodeId)> {
        let (operation, waited) = self.stall(leader)?;
        let mut needed = usize::from(self.partition.min_isr);
        if operation == DiskOperation::Write {
            // The leader takes no write at all, so a place that can take only those with acks=1 is better too.
            needed = needed.min(self.live_replicas().filter(|id| *id != leader).count());
        }
        let better = self.serving_replicas(|id, condition| id != leader && condition.has_better_disk(waited));
        let connected = self.connected_set(&better, needed, |of, peer| of.silence_of(peer).is_zero())?;
        Some((stalled(leader, operation, waited), connected[0]))
    }

    /// A stalled follower that holds up writes is removed by its leader in any case. This also keeps it from rejoining.
    fn remove_stalled(&self, follower: NodeId) -> Option<Reason> {
        let (operation, waited) = self.stall(follower)?;
        let better = self.serving_replicas(|id, it| self.partition.isr.contains(&id) && it.has_better_disk(waited));
        (better.len() >= self.partition.min_isr.into()).then(|| stalled(follower, operation, waited))
    }

    /// The leader reports who does not answer it, and its successor reports who does.
    fn replace_cut_off(&self, leader: NodeId) -> Option<(Reason, NodeId)> {
        let condition = self.health.condition(leader)?;
        let needed = usize::from(self.partition.min_isr);
        let (silent, reached): (Vec<_>, Vec<_>) =
            self.live_replicas().partition(|&id| self.health.silence(condition, id) >= condition.limit());
        let silence = silent.iter().map(|&id| self.health.silence(condition, id)).min()?;
        // If all links are cut at once, the successor's own report of that must have had time to arrive.
        if reached.len() >= needed || silence < condition.suspect_after() + Duration::from_secs(1) {
            return None;
        }
        let settled = self.serving_replicas(|_, condition| condition.is_settled());
        let connected = self.connected_set(&settled, needed, BrokerCondition::has_steady_link)?;
        let successor = connected[0];
        Some((Reason::LeaderCutOff { broker: leader, silent, connected, millis: millis(silence) }, successor))
    }

    /// Returns the call of a replica that has waited for the whole limit, unless the replica already has a fault.
    fn stall(&self, replica: NodeId) -> Option<(DiskOperation, Duration)> {
        let condition = self.health.condition(replica).filter(|_| self.partition.fault(replica).is_none())?;
        condition.disk_wait(self.id).filter(|(_, waited)| *waited >= condition.limit())
    }

    fn live_replicas(&self) -> impl Iterator<Item = NodeId> {
        self.health.live_replicas(self.partition)
    }

    /// Returns the live replicas that have just shown no trouble, and are `wanted`.
    fn serving_replicas(
        &self,
        wanted: impl Fn(NodeId, &BrokerCondition) -> bool,
    ) -> Vec<(NodeId, &'a BrokerCondition)> {
        let conditions = self.live_replicas().filter_map(|id| Some((id, self.health.condition(id)?)));
        let conditions = conditions.filter(|(_, it)| it.overdue_at(self.health.now) < it.suspect_after() / 2);
        conditions.filter(|(id, condition)| !condition.is_doubtful(self.id) && wanted(*id, condition)).collect()
    }

    /// Returns a follower that holds every committed record, and then those that answer it, if they are at least
    /// `needed` in all. It prefers the larger set, then a member of the ISR, and then the assignment order.
    fn connected_set(
        &self,
        replicas: &[(NodeId, &BrokerCondition)],
        needed: usize,
        is_answered_by: impl Fn(&BrokerCondition, NodeId) -> bool,
    ) -> Option<Vec<NodeId>> {
        let PartitionRegistration { leader, isr, eligible, .. } = self.partition;
        let complete =
            replicas.iter().filter(|(id, _)| Some(*id) != *leader && (isr.contains(id) || eligible.contains(id)));
        let sets = complete.map(|&(candidate, condition)| {
            let others =
                replicas.iter().map(|(id, _)| *id).filter(|&id| id != candidate && is_answered_by(condition, id));
            std::iter::once(candidate).chain(others).collect::<Vec<_>>()
        });
        sets.filter(|set| set.len() >= needed).min_by_key(|set| (std::cmp::Reverse(set.len()), !isr.contains(&set[0])))
    }
}

/// Returns the replicas that are marked as stalled.
fn marked(partition: &PartitionRegistration) -> impl Iterator<Item = NodeId> {
    partition.faults.iter().filter(|(_, fault)| matches!(fault, Fault::DiskStalled { .. })).map(|(id, _)| *id)
}

fn stalled(broker: NodeId, operation: DiskOperation, waited: Duration) -> Reason {
    Reason::Faulty { broker, fault: Fault::DiskStalled { operation, millis: millis(waited) } }
}
