//! The assignors, which compute a group's target assignment. The same input always gives the same result, and a result
//! that is fed back as the previous target comes out unchanged.
//!
//! Topics, subscriptions and members go by their places in the lists of a [`GroupSpec`].

mod range;
#[cfg(test)]
mod tests;
mod uniform;

use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Assignor {
    /// Evens out the members' numbers of partitions, and moves as few as it can.
    Uniform,
    /// Gives each member a range of each topic, so equal partition numbers of equally sized topics stay together.
    Range,
}

/// A topic's place, and the partition's index in it.
pub type Partition = (usize, i32);

#[derive(Clone, Debug)]
pub struct GroupSpec {
    /// The number of partitions of each topic.
    pub partition_counts: Vec<usize>,
    /// The topics of each subscription, sorted. Members with the same topics may share a subscription.
    pub subscriptions: Vec<Vec<usize>>,
    pub members: Vec<MemberSpec>,
}

#[derive(Clone, Debug)]
pub struct MemberSpec {
    pub instance: Option<Arc<str>>,
    pub subscription: usize,
    /// The member's last target. It may have partitions that are gone, or that are in another member's too.
    pub previous: Vec<Partition>,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    /// A setting may also give the name of Kafka's class.
    pub fn configured_as(name: &str) -> Option<Self> {
        Self::named(&name.rsplit('.').next()?.trim_end_matches("Assignor").to_ascii_lowercase())
    }

    /// Returns each member's partitions, sorted.
    pub fn assign(self, spec: &GroupSpec) -> Vec<Vec<Partition>> {
        match self {
            Self::Uniform => uniform::assign(spec),
            Self::Range => range::assign(spec),
        }
    }
}

impl GroupSpec {
    /// Leaves partitions out until at most `limit` remain. Those up to the highest of a previous target always stay.
    pub fn limit_partitions(&mut self, limit: usize) {
        let mut kept = vec![0; self.partition_counts.len()];
        for &(topic, index) in self.members.iter().flat_map(|member| &member.previous) {
            kept[topic] = kept[topic].max(index as usize + 1).min(self.partition_counts[topic]);
        }
        let mut room = limit.saturating_sub(kept.iter().sum());
        for (count, kept) in self.partition_counts.iter_mut().zip(kept) {
            *count = (*count).min(kept + room);
            room -= *count - kept;
        }
    }

    /// Returns the subscriptions that have each topic.
    fn subscriptions_by_topic(&self) -> Vec<Vec<usize>> {
        let mut by_topic = vec![Vec::new(); self.partition_counts.len()];
        for (subscription, topics) in self.subscriptions.iter().enumerate() {
            topics.iter().for_each(|&topic| by_topic[topic].push(subscription));
        }
        by_topic
    }
}
