//! Chooses the brokers for new replicas.
//!
//! A partition's replicas are spread over as many racks as possible. Within that, leaders and replicas are spread
//! evenly over the brokers, first within the topic and then across topics. Fenced and stopping brokers come last, and
//! never lead. A drained broker gets nothing.

use std::sync::Arc;

use highwater_metadata::{BrokerState, MetadataImage, NodeId, PartitionRegistration};

use super::cluster_load::{ClusterLoad, Load};

pub struct ReplicaPlacer {
    /// The brokers, sorted by id.
    brokers: Vec<Candidate>,
}

struct Candidate {
    id: NodeId,
    rack: Option<String>,
    is_active: bool,
    is_drained: bool,
    topic: Load,
    cluster: Load,
    /// For each broker, by index, the number of this broker's partitions that would fail over to it.
    second_choice_counts: Vec<usize>,
}

impl ReplicaPlacer {
    pub fn new(image: &MetadataImage, load: &ClusterLoad) -> Self {
        let brokers = image.brokers.values().map(|broker| Candidate {
            id: broker.id,
            rack: broker.profile.rack.clone(),
            is_active: broker.state == BrokerState::Active,
            is_drained: image.is_drained(broker.id),
            topic: Load::default(),
            cluster: load.of_broker(broker.id),
            second_choice_counts: image.brokers.keys().map(|id| load.second_choices(broker.id, *id)).collect(),
        });
        Self { brokers: brokers.collect() }
    }

    /// Starts to place a topic that already has these partitions.
    pub fn start_topic(&mut self, partitions: &[Arc<PartitionRegistration>]) {
        self.brokers.iter_mut().for_each(|broker| broker.topic = Load::default());
        for (place, id) in partitions.iter().flat_map(|partition| partition.replicas.iter().enumerate()) {
            if let Some(index) = self.index(*id) {
                self.brokers[index].topic.add(place);
            }
        }
    }

    /// Returns the replicas for one more partition. There are fewer if brokers are lacking, and none if no broker is
    /// active.
    pub fn place(&mut self, replication_factor: usize) -> Vec<NodeId> {
        let active = self.brokers.iter().enumerate().filter(|(_, broker)| broker.is_active && !broker.is_drained);
        let least_led =
            active.min_by_key(|(_, it)| (it.topic.leaders, it.topic.replicas, it.cluster.leaders, it.cluster.replicas));
        let Some((leader, _)) = least_led else { return Vec::new() };
        let mut chosen = vec![leader];
        while chosen.len() < replication_factor
            && let Some(follower) = self.next_follower(&chosen)
        {
            chosen.push(follower);
        }
        // When a broker fails, its leaderships should not all move to the same other broker.
        chosen[1..]
            .sort_by_key(|index| (!self.brokers[*index].is_active, self.brokers[leader].second_choice_counts[*index]));
        let replicas: Vec<_> = chosen.into_iter().map(|index| self.brokers[index].id).collect();
        self.count(&replicas);
        replicas
    }

    /// Returns `replicas` plus up to `more` active brokers. The one with the fewest leaderships comes first.
    pub fn grow(&mut self, replicas: &[NodeId], more: usize) -> Vec<NodeId> {
        let mut chosen: Vec<_> = replicas.iter().filter_map(|id| self.index(*id)).collect();
        while chosen.len() < replicas.len() + more
            && let Some(follower) = self.next_follower(&chosen).filter(|index| self.brokers[*index].is_active)
        {
            chosen.push(follower);
            self.brokers[follower].topic.replicas += 1;
        }
        if chosen.len() > replicas.len() {
            self.brokers[chosen[0]].topic.leaders -= 1;
            chosen.sort_by_key(|index| self.brokers[*index].topic.leaders);
            self.brokers[chosen[0]].topic.leaders += 1;
        }
        chosen.into_iter().map(|index| self.brokers[index].id).collect()
    }

    /// Adds a partition with these replicas to the load counts.
    pub fn count(&mut self, replicas: &[NodeId]) {
        for (place, id) in replicas.iter().enumerate() {
            let Some(index) = self.index(*id) else { continue };
            self.brokers[index].topic.add(place);
            self.brokers[index].cluster.add(place);
            if place == 1
                && let Some(leader) = self.index(replicas[0])
            {
                self.brokers[leader].second_choice_counts[index] += 1;
            }
        }
    }

    fn next_follower(&self, chosen: &[usize]) -> Option<usize> {
        let leader = &self.brokers[*chosen.first()?];
        let free = self.brokers.iter().enumerate().filter(|(index, it)| !chosen.contains(index) && !it.is_drained);
        let best = free.min_by_key(|(index, it)| {
            let rack_mates = chosen.iter().filter(|other| it.rack.is_some() && self.brokers[**other].rack == it.rack);
            // Leaders are balanced separately, so only follower replicas count here.
            let [topic, cluster] = [it.topic, it.cluster].map(|load| load.replicas - load.leaders);
            (!it.is_active, rack_mates.count(), topic, it.topic.replicas, cluster, leader.second_choice_counts[*index])
        });
        best.map(|(index, _)| index)
    }

    fn index(&self, id: NodeId) -> Option<usize> {
        self.brokers.binary_search_by_key(&id, |broker| broker.id).ok()
    }
}
