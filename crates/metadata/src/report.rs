//! The events that a broker reports to the controller, for the cluster's history.

use serde::{Deserialize, Serialize};

use crate::{LeaderEpoch, NodeId, Offset, PartitionId, ProducerId, Reason, TruncationCause};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Report {
    Truncated(Truncation),
    /// Damaged records were replaced with a peer's.
    Repaired {
        partition: PartitionId,
        from: Offset,
        to: Offset,
        peer: NodeId,
    },
    /// A consumer group began a new generation or group epoch.
    Rebalanced {
        group: String,
        generation: i32,
        members: u32,
        reason: Reason,
    },
    /// A transaction was aborted although its producer had not asked for that.
    TransactionAborted {
        /// This is `None` if a partition's leader aborted it, since a log knows only producer ids.
        transactional_id: Option<String>,
        producer_id: ProducerId,
        producer_epoch: i16,
        /// The partition that the abort is about, if it is about one.
        partition: Option<PartitionId>,
        reason: Reason,
    },
}

/// The records from `from` up to `to`, which a replica has truncated from its log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Truncation {
    pub partition: PartitionId,
    pub from: Offset,
    pub to: Offset,
    /// The leader epoch of the last truncated batch.
    pub epoch: Option<LeaderEpoch>,
    /// The epoch of the leader that the replica follows.
    pub leader_epoch: LeaderEpoch,
    /// The number of truncated records that the replica knew to be committed.
    pub committed: i64,
    /// The path at which that broker keeps the records, unless there was no space or nothing was left of them.
    pub kept_at: Option<String>,
    #[serde(default)]
    pub cause: TruncationCause,
}
