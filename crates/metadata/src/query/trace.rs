//! What a leader notes about its batches and its consumers, for as long as somebody asks.

use serde::{Deserialize, Serialize};

use crate::{LeaderEpoch, NodeId, Offset, Timestamp};

/// Starts or prolongs the trace of a partition on its leader, and returns what it has so far. This needs Describe on
/// the cluster, because the answer names clients.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TraceQuery {
    pub topic: String,
    pub index: i32,
    /// The batch with this offset is kept in preference to newer ones.
    pub keep: Option<Offset>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TraceReport {
    pub leader: NodeId,
    pub epoch: LeaderEpoch,
    /// Oldest first. In a busy partition, these are a sample.
    pub batches: Vec<BatchTrace>,
    pub readers: Vec<ReaderReport>,
}

/// The way of one batch. Each step has the microseconds since its append, by the leader's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BatchTrace {
    pub base: Offset,
    pub next: Offset,
    pub appended: Timestamp,
    pub acks_all: bool,
    pub written_us: Option<u64>,
    /// When the leader heard that each follower has written it.
    pub replicated_us: Vec<(NodeId, u64)>,
    pub committed_us: Option<u64>,
    /// When the leader had its answer for the producer.
    pub acknowledged_us: Option<u64>,
    /// Whether the answer was an error instead.
    pub is_refused: bool,
    /// When it was first sent to each of the first few consumers, by client id.
    pub fetched_us: Vec<(String, u64)>,
}

/// A connection that fetches from the partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReaderReport {
    pub client_id: String,
    pub host: String,
    /// The offset that it gets next.
    pub position: Offset,
    pub last_heard_ms: u64,
}
