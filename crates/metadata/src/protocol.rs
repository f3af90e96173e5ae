//! What brokers ask of the controller, and what it answers.
//!
//! A reply never carries partition state. Brokers learn that from the committed records alone, in order.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{CredentialChange, Filter, Rule};
use crate::{
    BrokerEpoch, BrokerProfile, Fault, FeatureLevel, IncarnationId, LeaderEpoch, LogEnd, NodeId, Offset, Overrides,
    PartitionEpoch, PartitionId, Position, ProducerId, Reason, StorageId, Timestamp, TopicId, TruncationCause,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Repeating it with the same incarnation gives the same registration.
    Register(Registration),
    /// Refused unless `epoch` is the broker's current registration.
    Broker { id: NodeId, epoch: BrokerEpoch, request: BrokerRequest },
    /// With `validate_only`, the reply is the same and nothing changes.
    Admin { request: AdminRequest, validate_only: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub id: NodeId,
    /// The cluster that its data directory or its configuration names, if any.
    pub cluster_id: Option<String>,
    pub incarnation: IncarnationId,
    pub storage: StorageId,
    pub profile: BrokerProfile,
    /// The registration that it ended with a clean stop, if every log is still as long as it was then.
    pub stopped_cleanly: Option<BrokerEpoch>,
    /// The highest that it supports.
    #[serde(default)]
    pub feature_level: FeatureLevel,
}

/// Sent to every voter, so that a new active controller already knows who is alive.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub id: NodeId,
    pub incarnation: IncarnationId,
    /// The image that its replicas follow.
    pub applied: Position,
    /// The highest that it supports. It is repeated here because an older controller may have taken the registration.
    #[serde(default)]
    pub feature_level: FeatureLevel,
}

/// All of these are safe to repeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BrokerRequest {
    AlterIsr(Vec<IsrProposal>),
    AllocateProducerIds,
    /// The broker's logs of leaderless partitions. It repeats this for as long as they have no leader.
    LogEnds(Vec<LogEndAnswer>),
    /// Sets or clears the fault of the broker's replicas.
    Faults(Vec<(PartitionId, Option<Fault>)>),
    /// Things that happened at the broker, for the history.
    Report(Vec<Report>),
    /// Moves its leaderships away and takes it out of the ISRs.
    Stop,
}

/// A leader's wish to change its ISR, which counts only if both epochs are still current.
///
/// If they are, the partition epoch always moves, even when every addition is turned down. So a leader needs no answer:
/// it repeats the proposal until it sees that epoch move, and from then on no copy that is still under way can apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IsrProposal {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub add: Vec<Joiner>,
    pub remove: Vec<(NodeId, Lag)>,
}

/// A follower that has caught up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Joiner {
    pub id: NodeId,
    /// The registration under which it reported its log end.
    pub epoch: BrokerEpoch,
    pub log_end: Offset,
}

/// A leader's evidence against a follower.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Lag {
    /// An append has waited for it this long.
    Behind { records: i64, millis: u64 },
    /// It has not followed for this long.
    Silent { millis: u64 },
}

/// A replica's log, after it has stopped replicating.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogEndAnswer {
    pub partition: PartitionId,
    /// The epoch in which the partition has no leader.
    pub leader_epoch: LeaderEpoch,
    pub end: LogEnd,
    /// Whether the replica knows that it has lost records since it was last in the ISR.
    #[serde(default)]
    pub has_lost_records: bool,
}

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
    /// A consumer group began a new generation.
    Rebalanced {
        group: String,
        generation: i32,
        members: u32,
        reason: Reason,
    },
}

/// The records from `from` up to `to`, which a replica has cut from its log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Truncation {
    pub partition: PartitionId,
    pub from: Offset,
    pub to: Offset,
    /// The epoch of the last batch that was cut.
    pub epoch: Option<LeaderEpoch>,
    /// The epoch of the leader that it follows.
    pub leader_epoch: LeaderEpoch,
    /// How many of them the replica knew to be committed.
    pub committed: i64,
    /// Where they are kept on that broker, unless there was no room or nothing was left of them.
    pub kept_at: Option<String>,
    #[serde(default)]
    pub cause: TruncationCause,
}

/// Each item of a list is decided by itself, and has its own result in the reply, in the same order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdminRequest {
    CreateTopics(Vec<NewTopic>),
    DeleteTopics(Vec<TopicId>),
    CreatePartitions(Vec<NewPartitions>),
    AlterSettings(Vec<SettingsChange>),
    /// The replicas that each partition is to have, or `None` to cancel its reassignment.
    Reassign(Vec<(PartitionId, Option<Vec<NodeId>>)>),
    Elect {
        kind: ElectionKind,
        partitions: Vec<PartitionId>,
    },
    /// A rule that exists already is no error.
    CreateRules {
        rules: Vec<Arc<Rule>>,
        by: Requester,
    },
    DeleteRules {
        filters: Vec<Filter>,
        by: Requester,
    },
    ChangeCredentials {
        changes: Vec<CredentialChange>,
        by: Requester,
    },
}

/// The client who asked for a change, for the history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Requester {
    pub principal: Arc<str>,
    pub host: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewTopic {
    /// Drawn by the broker, so that a repeated request recognises the topic that its first copy created.
    pub id: TopicId,
    pub name: String,
    /// `None` takes the default.
    pub partitions: Option<i32>,
    /// `None` takes the default.
    pub replication_factor: Option<i16>,
    /// The replicas of each partition. If it is empty, the controller places them.
    pub assignment: Vec<Vec<NodeId>>,
    pub overrides: Overrides,
    /// Whether a client's first use creates it, as opposed to a request to do so.
    pub automatic: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewPartitions {
    pub topic: TopicId,
    /// The number of partitions that the topic is to have.
    pub total: i32,
    /// The replicas of each new partition.
    pub assignment: Option<Vec<Vec<NodeId>>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingsChange {
    /// `None` means the cluster-wide defaults.
    pub topic: Option<TopicId>,
    /// Whether the settings that `edits` does not name go back to their defaults.
    pub replace: bool,
    pub edits: Vec<(String, Edit)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Set(String),
    Delete,
    Append(String),
    Subtract(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ElectionKind {
    Preferred,
    Unclean,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Registered(BrokerEpoch),
    /// A block of ids that no other broker gets.
    ProducerIds {
        first: ProducerId,
        count: i64,
    },
    Created(Vec<Result<CreatedTopic, Refusal>>),
    /// The rules that each filter selected.
    RulesDeleted(Vec<Result<Vec<Arc<Rule>>, Refusal>>),
    /// The results of every other admin request.
    Results(Vec<Result<(), Refusal>>),
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreatedTopic {
    pub id: TopicId,
    pub partitions: i32,
    pub replication_factor: i16,
}

/// Why the controller did not do something.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// The controller cannot decide this yet. Ask again.
    NotYet,
    OtherCluster,
    DuplicateBroker,
    StaleBroker,
    InvalidTopic,
    TopicExists,
    UnknownTopicOrPartition,
    InvalidPartitions,
    InvalidReplicationFactor,
    InvalidAssignment,
    InvalidSetting,
    InvalidRequest,
    DeletionDisabled,
    ReassignmentInProgress,
    NoReassignment,
    ElectionNotNeeded,
    PreferredLeaderNotAvailable,
    NoLiveReplica,
    UnacceptableCredential,
    UnknownCredential,
    /// The request, or what the cluster would then hold, is too large.
    OverLimit,
}

/// The Raft quorum, as the active controller sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuorumStatus {
    pub leader: NodeId,
    pub term: u64,
    pub committed: Position,
    pub voters: Vec<QuorumMember>,
    /// The brokers that are not voters.
    pub observers: Vec<QuorumMember>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuorumMember {
    pub id: NodeId,
    pub position: Option<Position>,
    pub last_heard: Option<Timestamp>,
}
