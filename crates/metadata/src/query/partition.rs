//! What one broker knows of one partition and of its own replica.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    AbortedByElection, BrokerSummary, OldestTransaction, Origin, OwnerQuery, OwnerSearch, QueryError, Source,
    TransactionSpan,
};
use crate::{
    BrokerRegistration, Fault, LeaderEpoch, LogEnd, NodeId, Offset, PartitionId, PartitionRegistration, Suspicion,
    Timestamp, TopicId,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionQuery {
    pub topic: String,
    pub index: i32,
    /// Whether to read the end of the replica's log for its [`TransactionSpan`]s and its gaps.
    #[serde(default)]
    pub with_spans: bool,
    /// Asks the broker's transaction coordinators who owns this producer's transaction in the partition.
    #[serde(default)]
    pub owner_of: Option<OwnerQuery>,
}

/// One partition, as one broker knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionReport {
    pub origin: Origin,
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    pub index: i32,
    pub state: Arc<PartitionRegistration>,
    /// The brokers of its replicas.
    pub brokers: Vec<BrokerSummary>,
    /// The answering broker's own replica, if it has one.
    pub replica: Option<ReplicaReport>,
    /// The transactions that the latest unclean election aborted, as far as the history still has them.
    #[serde(default)]
    pub aborted_by_election: Vec<AbortedByElection>,
    /// The answer to [`PartitionQuery::owner_of`].
    #[serde(default)]
    pub owner_search: Option<OwnerSearch>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub log_start: Offset,
    pub log_end: LogEnd,
    pub high_watermark: Offset,
    pub flushed: Offset,
    pub size_bytes: u64,
    pub fault: Option<Fault>,
    /// Where the log's latest leader epochs begin, oldest first.
    pub epochs: Vec<EpochStart>,
    /// This is set if the replica acts as the leader.
    pub leading: Option<Leading>,
    /// The transactional records and the markers among the latest offsets, oldest first, if they were asked for.
    #[serde(default)]
    pub spans: Vec<TransactionSpan>,
    /// The ranges among the same offsets in which compaction has left no record.
    #[serde(default)]
    pub gaps: Vec<(Offset, Offset)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochStart {
    pub epoch: LeaderEpoch,
    pub start: Offset,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Leading {
    pub epoch: LeaderEpoch,
    /// `replica.lag.time.max.ms`. A member of the ISR is evicted when it has been late for this long.
    pub lag_limit_ms: u64,
    pub followers: Vec<FollowerReport>,
    /// A broker from before transactions does not report this.
    #[serde(default)]
    pub last_stable_offset: Option<Offset>,
    #[serde(default)]
    pub oldest_transaction: Option<OldestTransaction>,
    /// An older broker does not report this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub takeover: Option<Takeover>,
}

/// When a replica began to lead in its epoch, by its broker's clock, and where its log ended then.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Takeover {
    pub time: Timestamp,
    pub log_end: Offset,
}

/// A follower as its leader sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FollowerReport {
    pub id: NodeId,
    pub subscribed: bool,
    /// The log end offset that the follower has acknowledged in this leader epoch.
    pub stored: Option<Offset>,
    /// The time for which the follower has kept the leader waiting.
    pub late_ms: Option<u64>,
}

impl Source<'_> {
    /// Returns the report, without the broker's own replica and coordinators.
    pub fn partition(&self, query: &PartitionQuery) -> Result<PartitionReport, QueryError> {
        let topic = self.topic(&query.topic)?;
        let index = query.index;
        let partitions = topic.partitions.len();
        let unknown = || QueryError::UnknownPartition { topic: query.topic.clone(), index, partitions };
        let state = topic.partition(index).ok_or_else(unknown)?.clone();
        let id = PartitionId { topic: topic.id, index };
        let concerns = |suspicion: &&Suspicion| {
            suspicion.partition.is_none_or(|partition| partition == id)
                && suspicion.peer.is_none_or(|peer| state.replicas.contains(&peer))
        };
        let summary = |broker: &Arc<BrokerRegistration>| BrokerSummary {
            suspicions: self.suspicions_of(broker.id).filter(concerns).map(|it| it.text.clone()).collect(),
            ..self.summary(broker)
        };
        let brokers = state.replicas.iter().filter_map(|id| self.image.brokers.get(id)).map(summary).collect();
        Ok(PartitionReport {
            origin: self.origin(),
            topic: topic.name.clone(),
            topic_id: topic.id,
            index,
            aborted_by_election: self.aborted_by_election(topic, index),
            state,
            brokers,
            replica: None,
            owner_search: None,
        })
    }
}
