//! Works out, from the image alone, the moves that the running drains or a rebalance still need.

use highwater_metadata::{MetadataImage, NodeId, PartitionId, PartitionRegistration, Topic};

use super::balancer::{Balancer, Broker, BrokerSlot, Choice};

/// The move of one partition. Both lists have the preferred leader first.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub id: PartitionId,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// Only the replicas on drained brokers move.
    Drains,
    Rebalance,
}

/// Returns the brokers that can take a replica now.
pub fn open_brokers(image: &MetadataImage) -> Vec<NodeId> {
    image.undrained_brokers().filter(|id| image.active_epoch(*id).is_some()).collect()
}

/// Returns how many replicas the partition has after a drain, or `None` if `usable` brokers are too few for it.
///
/// An internal topic has grown with the number of brokers, and so shrinks with it, but not below its minimum ISR.
pub fn factor_after_drain(topic: &Topic, partition: &PartitionRegistration, usable: usize) -> Option<usize> {
    let factor = partition.target().len();
    let may_shrink = topic.is_internal() && usable >= usize::from(partition.min_isr).max(1);
    (factor <= usable || may_shrink).then_some(factor.min(usable))
}

/// Returns the steps, with the topics interleaved. A partition that is being reassigned counts with its target. Only
/// the `open` brokers get replicas.
pub fn plan(image: &MetadataImage, scope: Scope, open: &[NodeId]) -> Vec<Step> {
    let planner = Planner::new(image, scope, open);
    let mut partitions = Vec::new();
    for (number, topic) in image.topics.values().enumerate() {
        partitions.extend(topic.identified_partitions().map(|(id, state)| (number, &**topic, id, &**state)));
    }
    partitions.sort_by_key(|(_, topic, id, _)| ((id.index as u64) << 32) / topic.partitions.len() as u64);

    let replicas = partitions.iter().map(|&(number, topic, _, state)| planner.replica_choice(number, topic, state));
    let chosen = Balancer::new(&planner.slots, replicas.collect()).solve();
    let targets: Vec<_> =
        partitions.iter().zip(chosen).map(|((.., state), chosen)| planner.in_old_order(state, &chosen)).collect();
    let leaders =
        partitions.iter().zip(&targets).map(|(&(number, .., state), to)| planner.leader_choice(number, state, to));
    let leaders = Balancer::new(&planner.slots, leaders.collect()).solve();

    let steps = partitions.iter().zip(targets).zip(leaders).filter_map(|((&(.., id, state), mut to), leader)| {
        to.sort_by_key(|broker| !leader.contains(broker));
        let to: Vec<_> = to.into_iter().map(|broker| planner.ids[broker]).collect();
        (to != state.target()).then(|| Step { id, from: state.target().to_vec(), to })
    });
    steps.collect()
}

struct Planner {
    scope: Scope,
    /// The registered brokers, in order. A [`Broker`] is an index of this and of the next two.
    ids: Vec<NodeId>,
    slots: Vec<BrokerSlot>,
    is_drained: Vec<bool>,
    usable: usize,
}

impl Planner {
    fn new(image: &MetadataImage, scope: Scope, open: &[NodeId]) -> Self {
        let slots = image.brokers.values().enumerate().map(|(index, broker)| {
            // A broker without a rack shares none.
            let rack = broker.profile.rack.as_ref();
            let first_mate = image.brokers.values().position(|it| rack.is_some() && it.profile.rack.as_ref() == rack);
            BrokerSlot { rack: first_mate.unwrap_or(index), is_open: open.contains(&broker.id) }
        });
        Self {
            scope,
            ids: image.brokers.keys().copied().collect(),
            slots: slots.collect(),
            is_drained: image.brokers.keys().map(|id| image.is_drained(*id)).collect(),
            usable: image.undrained_brokers().count(),
        }
    }

    fn replica_choice(&self, number: usize, topic: &Topic, partition: &PartitionRegistration) -> Choice {
        let original = self.brokers_of(partition);
        let mut choice =
            Choice { topic: number, chosen: original.clone(), pinned: original.clone(), original, allowed: None };
        match self.scope {
            Scope::Rebalance if partition.reassignment.is_some() => {}
            Scope::Rebalance => choice.pinned.retain(|broker| !self.slots[*broker].is_open),
            Scope::Drains => {
                let (leaving, staying): (Vec<Broker>, Vec<Broker>) =
                    choice.original.iter().partition(|broker| self.is_drained[**broker]);
                let free =
                    (0..self.slots.len()).filter(|broker| self.slots[*broker].is_open && !staying.contains(broker));
                let needed = factor_after_drain(topic, partition, self.usable).map(|factor| factor - staying.len());
                if let Some(needed) = needed.filter(|needed| *needed <= free.count()) {
                    choice.chosen = [&staying[..], &leaving[..needed]].concat();
                    choice.pinned = staying;
                }
            }
        }
        choice
    }

    /// Puts each new replica in the place of one that leaves.
    fn in_old_order(&self, partition: &PartitionRegistration, chosen: &[Broker]) -> Vec<Broker> {
        let original = self.brokers_of(partition);
        let mut added = chosen.iter().copied().filter(|broker| !original.contains(broker));
        original
            .iter()
            .filter_map(|broker| if chosen.contains(broker) { Some(*broker) } else { added.next() })
            .collect()
    }

    fn leader_choice(&self, number: usize, partition: &PartitionRegistration, replicas: &[Broker]) -> Choice {
        let chosen = replicas[..1].to_vec();
        let mut original = self.brokers_of(partition);
        original.truncate(1);
        let may_change = match self.scope {
            Scope::Rebalance => partition.reassignment.is_none(),
            Scope::Drains => original != chosen,
        };
        let pinned = if may_change && self.slots[chosen[0]].is_open { Vec::new() } else { chosen.clone() };
        Choice { topic: number, chosen, original, pinned, allowed: Some(replicas.to_vec()) }
    }

    fn brokers_of(&self, partition: &PartitionRegistration) -> Vec<Broker> {
        let index = |id| self.ids.binary_search(id).expect("a broker that holds a replica is registered");
        partition.target().iter().map(index).collect()
    }
}
