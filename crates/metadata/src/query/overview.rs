//! The health of the whole cluster, and of the partitions of one topic.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{BrokerSummary, Origin, QueryError, Source};
use crate::{BrokerRegistration, Controller, LeaderEpoch, NodeId, PartitionRegistration, Suspicion, Topic};

/// A page of topics or partitions has at most this many, whatever was asked for.
pub const LARGEST_PAGE: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OverviewQuery {
    /// Only the topics whose name contains this are listed.
    pub containing: String,
    /// How many topics to list.
    pub limit: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overview {
    pub origin: Origin,
    pub cluster_id: Option<String>,
    pub controller: Option<Arc<Controller>>,
    pub brokers: Vec<BrokerSummary>,
    pub latest_event: u64,
    /// The counts over all the topics that the caller may describe.
    pub tally: HealthCounts,
    /// How many topics match, listed or not.
    pub matching: usize,
    /// The topics with the worst health come first, and then they are sorted by name.
    pub topics: Vec<TopicSummary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicSummary {
    pub name: Arc<str>,
    pub tally: HealthCounts,
}

/// Partition counts by [`Health`]. Each partition is counted under one state only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HealthCounts {
    pub partitions: usize,
    pub under_replicated: usize,
    pub under_min_isr: usize,
    pub offline: usize,
}

/// How a partition is doing, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// Every replica is in sync, apart from those that a reassignment is still adding.
    Healthy,
    UnderReplicated,
    UnderMinIsr,
    Offline,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionsQuery {
    pub topic: String,
    /// The first index to consider.
    pub from: i32,
    pub limit: usize,
    /// Whether to leave out the healthy ones.
    pub troubled: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionPage {
    pub origin: Origin,
    pub tally: HealthCounts,
    pub partitions: Vec<PartitionSummary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionSummary {
    pub index: i32,
    pub health: Health,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
}

impl Health {
    pub fn of(partition: &PartitionRegistration) -> Self {
        let is_missing = |id: &NodeId| !partition.isr.contains(id) && partition.adding().all(|added| added != *id);
        if partition.leader.is_none() {
            Self::Offline
        } else if !partition.has_min_isr() {
            Self::UnderMinIsr
        } else if partition.replicas.iter().any(is_missing) {
            Self::UnderReplicated
        } else {
            Self::Healthy
        }
    }
}

impl HealthCounts {
    fn of<'a>(partitions: impl IntoIterator<Item = &'a Arc<PartitionRegistration>>) -> Self {
        let mut tally = Self::default();
        for partition in partitions {
            tally.partitions += 1;
            match Health::of(partition) {
                Health::Healthy => {}
                Health::UnderReplicated => tally.under_replicated += 1,
                Health::UnderMinIsr => tally.under_min_isr += 1,
                Health::Offline => tally.offline += 1,
            }
        }
        tally
    }
}

impl Source<'_> {
    pub fn overview(&self, query: &OverviewQuery) -> Overview {
        let visible: Vec<_> = self.image.topics.values().filter(|topic| self.shows(topic)).collect();
        let matching = visible.iter().copied().filter(|topic| topic.name.contains(&query.containing));
        let summary =
            |topic: &Arc<Topic>| TopicSummary { name: topic.name.clone(), tally: HealthCounts::of(&topic.partitions) };
        let mut topics: Vec<_> = matching.map(summary).collect();
        let rank = |HealthCounts { offline, under_min_isr, under_replicated, .. }| {
            [offline, under_min_isr, under_replicated].iter().position(|count| *count > 0).unwrap_or(usize::MAX)
        };
        topics.sort_unstable_by(|one, other| (rank(one.tally), &one.name).cmp(&(rank(other.tally), &other.name)));
        let matching = topics.len();
        topics.truncate(query.limit.min(LARGEST_PAGE));
        let with_suspicions = |broker: &Arc<BrokerRegistration>| BrokerSummary {
            suspicions: self.suspicions_of(broker.id).map(|suspicion| self.describe(suspicion)).collect(),
            ..self.summary(broker)
        };
        Overview {
            origin: self.origin(),
            cluster_id: self.image.cluster_id.clone(),
            controller: self.image.controller.clone(),
            brokers: self.image.brokers.values().map(with_suspicions).collect(),
            latest_event: self.image.history.latest(),
            tally: HealthCounts::of(visible.iter().flat_map(|topic| &topic.partitions)),
            matching,
            topics,
        }
    }

    pub fn partitions(&self, query: &PartitionsQuery) -> Result<PartitionPage, QueryError> {
        let topic = self.topic(&query.topic)?;
        let wanted = (0..).zip(&topic.partitions).filter(|(index, partition)| {
            *index >= query.from && !(query.troubled && Health::of(partition) == Health::Healthy)
        });
        let partitions = wanted.take(query.limit.min(LARGEST_PAGE)).map(|(index, partition)| PartitionSummary {
            index,
            health: Health::of(partition),
            leader: partition.leader,
            leader_epoch: partition.leader_epoch,
            replicas: partition.replicas.clone(),
            isr: partition.isr.clone(),
        });
        Ok(PartitionPage {
            origin: self.origin(),
            tally: HealthCounts::of(&topic.partitions),
            partitions: partitions.collect(),
        })
    }

    /// Adds the partition's name to the evidence, if the caller may know it.
    fn describe(&self, suspicion: &Suspicion) -> String {
        let named = suspicion.partition.and_then(|id| Some((self.image.topics.get(&id.topic)?, id.index)));
        match named.filter(|(topic, _)| self.shows(topic)) {
            Some((topic, index)) => format!("{} ({}/{index})", suspicion.text, topic.name),
            None => suspicion.text.clone(),
        }
    }
}
