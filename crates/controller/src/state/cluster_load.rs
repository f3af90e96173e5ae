//! Counts what each broker holds, so that placing a new partition does not visit the existing ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use highwater_metadata::{MetadataImage, NodeId, SharedMap, Topic, TopicId};

#[derive(Debug, Default)]
pub struct ClusterLoad {
    /// The topics that the counts are of.
    counted: SharedMap<TopicId, Arc<Topic>>,
    partitions: usize,
    brokers: BTreeMap<NodeId, Load>,
    /// The number of partitions for each pair of a first and a second replica.
    second_choices: BTreeMap<(NodeId, NodeId), usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// The partitions of which the broker is the preferred leader.
    pub leaders: usize,
    pub replicas: usize,
}

impl ClusterLoad {
    /// Makes these the counts of `image`. This looks only at the topics that differ from those of the last call.
    pub fn refresh(&mut self, image: &MetadataImage) {
        let counted = std::mem::replace(&mut self.counted, image.topics.clone());
        for topic in counted.differences(&image.topics) {
            let [before, after] = [topic.before, topic.after].map(|it| it.map_or(&[][..], |it| &it.partitions));
            for index in 0..before.len().max(after.len()) {
                let old = before.get(index).map(|partition| &partition.replicas);
                let new = after.get(index).map(|partition| &partition.replicas);
                if old != new {
                    old.inspect(|replicas| self.count(replicas, |count| *count -= 1));
                    new.inspect(|replicas| self.count(replicas, |count| *count += 1));
                }
            }
        }
    }

    pub fn partitions(&self) -> usize {
        self.partitions
    }

    pub fn of_broker(&self, id: NodeId) -> Load {
        self.brokers.get(&id).copied().unwrap_or_default()
    }

    /// Returns how many partitions would fail over from their preferred `leader` to `follower`.
    pub fn second_choices(&self, leader: NodeId, follower: NodeId) -> usize {
        self.second_choices.get(&(leader, follower)).copied().unwrap_or(0)
    }

    /// Calls `adjust` with every count that a partition with these replicas is part of.
    fn count(&mut self, replicas: &[NodeId], adjust: fn(&mut usize)) {
        adjust(&mut self.partitions);
        for (place, id) in replicas.iter().enumerate() {
            let load = self.brokers.entry(*id).or_default();
            adjust(&mut load.replicas);
            if place == 0 {
                adjust(&mut load.leaders);
            }
        }
        if let [leader, follower, ..] = *replicas {
            adjust(self.second_choices.entry((leader, follower)).or_default());
        }
    }
}

impl Load {
    /// Counts a replica at this index of its assignment. Index 0 is the preferred leader.
    pub fn add(&mut self, place: usize) {
        self.leaders += usize::from(place == 0);
        self.replicas += 1;
    }
}
