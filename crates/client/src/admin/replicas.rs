//! Moving replicas between brokers, and electing leaders.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, ElectLeadersRequest, ListPartitionReassignmentsRequest,
    UnregisterBrokerRequest,
};

use super::Admin;
use crate::error::{Error, check, check_explained};
use crate::metadata::broker_ids;
use crate::partition::{TopicPartition, by_topic};

/// A reassignment that is under way.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reassignment {
    /// The partition that is moving.
    pub partition: TopicPartition,
    /// The current replicas, which are the old and the new together.
    pub replicas: Vec<i32>,
    /// The replicas that are being added.
    pub adding: Vec<i32>,
    /// The replicas that go once the new ones are in sync.
    pub removing: Vec<i32>,
}

/// The kind of a leader election.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Election {
    /// Gives leadership back to the first replica, if it is in sync.
    Preferred,
    /// Gives an offline partition a leader that may lack acknowledged records, which are then lost.
    Unclean,
}

type Results = BTreeMap<TopicPartition, Result<(), Error>>;

impl Admin {
    /// Starts moving each partition to these brokers, preferred leader first. Each is accepted or refused alone.
    ///
    /// A move has finished when [`Self::list_reassignments`] no longer has it.
    pub async fn reassign(
        &self,
        targets: &[(TopicPartition, Vec<i32>)],
    ) -> Result<BTreeMap<TopicPartition, Result<(), Error>>, Error> {
        self.alter_reassignments(targets.iter().map(|(partition, replicas)| (partition, Some(replicas))).collect())
            .await
    }

    /// Stops moves, and returns their partitions to the replicas that they had.
    pub async fn cancel_reassignments(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, Result<(), Error>>, Error> {
        self.alter_reassignments(partitions.iter().map(|partition| (partition, None)).collect()).await
    }

    /// Lists the moves that are under way, in order of partition.
    pub async fn list_reassignments(&self) -> Result<Vec<Reassignment>, Error> {
        let request =
            ListPartitionReassignmentsRequest::default().with_topics(None).with_timeout_ms(self.controller_timeout());
        self.ask_controller("listing reassignments", &request, |response| {
            check_explained(response.error_code, &response.error_message, "reassignments")?;
            let mut moves = Vec::new();
            for topic in &response.topics {
                moves.extend(topic.partitions.iter().map(|moving| Reassignment {
                    partition: TopicPartition::new(topic.name.as_str(), moving.partition_index),
                    replicas: broker_ids(&moving.replicas),
                    adding: broker_ids(&moving.adding_replicas),
                    removing: broker_ids(&moving.removing_replicas),
                }));
            }
            moves.sort_unstable_by(|left, right| left.partition.cmp(&right.partition));
            Ok(moves)
        })
        .await
    }

    /// Makes the cluster forget a broker. Highwater refuses one that is running or holds replicas.
    pub async fn unregister_broker(&self, id: i32) -> Result<(), Error> {
        let request = UnregisterBrokerRequest::default().with_broker_id(BrokerId(id));
        self.ask_controller("removing a broker", &request, |response| {
            check_explained(response.error_code, &response.error_message, format_args!("removing broker {id}"))
        })
        .await
    }

    /// Holds an election in each partition. One that needs none has the code
    /// [`ELECTION_NOT_NEEDED`](crate::ErrorCode::ELECTION_NOT_NEEDED).
    pub async fn elect_leaders(
        &self,
        election: Election,
        partitions: &[TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, Result<(), Error>>, Error> {
        let topics = by_topic(partitions.iter().map(|each| (each, each.partition)), |name, indexes| {
            TopicPartitions::default().with_topic(name).with_partitions(indexes)
        });
        let request = ElectLeadersRequest::default()
            .with_election_type(i8::from(election == Election::Unclean))
            .with_topic_partitions(Some(topics))
            .with_timeout_ms(self.controller_timeout());
        self.ask_controller("electing leaders", &request, |response| {
            check(response.error_code, "the election")?;
            let mut results = Results::new();
            for topic in &response.replica_election_results {
                for each in &topic.partition_result {
                    let partition = TopicPartition::new(topic.topic.as_str(), each.partition_id);
                    results.insert(partition.clone(), check_explained(each.error_code, &each.error_message, partition));
                }
            }
            Ok(results)
        })
        .await
    }

    async fn alter_reassignments(&self, targets: Vec<(&TopicPartition, Option<&Vec<i32>>)>) -> Result<Results, Error> {
        let entries = targets.into_iter().map(|(partition, replicas)| {
            let replicas = replicas.map(|replicas| replicas.iter().copied().map(BrokerId).collect());
            let entry =
                ReassignablePartition::default().with_partition_index(partition.partition).with_replicas(replicas);
            (partition, entry)
        });
        let topics = by_topic(entries, |name, each| ReassignableTopic::default().with_name(name).with_partitions(each));
        let request = AlterPartitionReassignmentsRequest::default()
            .with_topics(topics)
            .with_timeout_ms(self.controller_timeout());
        self.ask_controller("reassigning partitions", &request, |response| {
            check_explained(response.error_code, &response.error_message, "the reassignment")?;
            let mut results = Results::new();
            for topic in &response.responses {
                for each in &topic.partitions {
                    let partition = TopicPartition::new(topic.name.as_str(), each.partition_index);
                    results.insert(partition.clone(), check_explained(each.error_code, &each.error_message, partition));
                }
            }
            Ok(results)
        })
        .await
    }
}
