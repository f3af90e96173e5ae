//! The requests that brokers send to the controller, and its replies.
//!
//! A reply never carries partition state. Brokers learn that only from the committed records, in order.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{Acl, AclFilter, CredentialChange};
pub use crate::report::{Report, Truncation};
pub use crate::settings::Edit;
use crate::{
    Address, BrokerEpoch, BrokerHealth, BrokerInfo, ConfigMap, Fault, FeatureLevel, IncarnationId, LeaderEpoch, LogEnd,
    MetadataOffset, MoveAction, MoveGoal, NodeId, Offset, PartitionEpoch, PartitionId, PartitionMove, ProducerId,
    StorageId, Timestamp, TopicId,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Registers a broker. A retry with the same incarnation returns the same broker epoch.
    Register(RegistrationRequest),
    /// A broker's own request. It is refused unless `epoch` is the broker's current epoch.
    Broker { id: NodeId, epoch: BrokerEpoch, request: BrokerRequest },
    /// A forwarded admin request. With `validate_only`, the reply is the same and nothing changes.
    Admin { request: AdminRequest, validate_only: bool },
    /// A forwarded change of the voters. It needs [`FeatureLevel::OPERATIONS`].
    ChangeVoters(VoterChange),
}

/// With a storage id, the change is refused if the controller is known to have another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VoterChange {
    Add { id: NodeId, address: Address, storage: Option<StorageId> },
    Remove { id: NodeId, storage: Option<StorageId> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegistrationRequest {
    pub id: NodeId,
    /// The cluster id in the broker's data directory or configuration, if any.
    pub cluster_id: Option<String>,
    pub incarnation: IncarnationId,
    pub storage: StorageId,
    pub profile: BrokerInfo,
    /// The broker epoch of the last clean shutdown, if every log is still as long as it was then.
    pub stopped_cleanly: Option<BrokerEpoch>,
    /// The highest feature level that the broker supports.
    #[serde(default)]
    pub feature_level: FeatureLevel,
}

/// A broker's heartbeat. It goes to every voter, so that a new active controller already knows which brokers are alive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub id: NodeId,
    pub incarnation: IncarnationId,
    /// The position of the image that the broker's replicas have applied.
    pub applied: MetadataOffset,
    /// The highest feature level that the broker supports. It is repeated here because an older controller may have
    /// handled the registration.
    #[serde(default)]
    pub feature_level: FeatureLevel,
    /// The voters that have not answered the broker's previous heartbeat.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub silent_voters: Vec<NodeId>,
    /// How long it took to connect and log in to the voter that gets this heartbeat.
    #[serde(default)]
    pub connect_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<BrokerHealth>,
}

/// The requests of a registered broker. All of them are safe to retry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BrokerRequest {
    AlterIsr(Vec<AlterPartition>),
    AllocateProducerIds,
    /// Reports the log ends of leaderless partitions. The broker repeats this for as long as they have no leader.
    LogEnds(Vec<LogEndAnswer>),
    /// Sets or clears the fault of the broker's replicas.
    Faults(Vec<(PartitionId, Option<Fault>)>),
    /// Reports events at the broker, for the cluster's history.
    Report(Vec<Report>),
    /// Starts a controlled shutdown, which moves the broker's leaderships away and removes it from the ISRs.
    Stop,
}

/// A leader's request to change its ISR, like Kafka's AlterPartition. It applies only if both epochs are current.
///
/// If they are, the partition epoch is always bumped, even when every addition is refused. So a leader needs no reply.
/// It retries until it sees the new epoch, and from then on no delayed copy can apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlterPartition {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub add: Vec<IsrAddition>,
    pub remove: Vec<(NodeId, Lag)>,
}

/// A follower that has caught up, and should join the ISR.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IsrAddition {
    pub id: NodeId,
    /// The broker epoch under which the follower reported its log end.
    pub epoch: BrokerEpoch,
    pub log_end: Offset,
}

/// The reason why a leader removes a follower from the ISR.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Lag {
    /// An append has waited this long for the follower.
    Behind { records: i64, millis: u64 },
    /// The follower has not replicated for this long.
    Silent { millis: u64 },
}

/// A replica's log end, after it has stopped replicating.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogEndAnswer {
    pub partition: PartitionId,
    /// The leader epoch in which the partition has no leader.
    pub leader_epoch: LeaderEpoch,
    pub end: LogEnd,
    /// Whether the replica knows that it has lost records since it was last in the ISR.
    #[serde(default)]
    pub has_lost_records: bool,
}

/// An admin request. Each item of a list is decided separately, and has its own result in the reply, in the same order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdminRequest {
    CreateTopics(Vec<NewTopic>),
    DeleteTopics(Vec<TopicId>),
    CreatePartitions(Vec<NewPartitions>),
    AlterSettings(Vec<SettingsChange>),
    /// This may be sent only from [`FeatureLevel::OPERATIONS`] on.
    AlterEntitySettings(Vec<EntitySettingsChange>),
    /// The replicas that each partition is to have, or `None` to cancel its reassignment.
    Reassign(Vec<(PartitionId, Option<Vec<NodeId>>)>),
    /// Starts, plans or cancels a drain or a rebalance.
    Move {
        goal: MoveGoal,
        action: MoveAction,
    },
    UnregisterBroker(NodeId),
    Elect {
        kind: ElectionKind,
        partitions: Vec<PartitionId>,
    },
    /// Creates ACLs. An ACL that already exists is not an error.
    CreateRules {
        rules: Vec<Arc<Acl>>,
        by: Requester,
    },
    DeleteRules {
        filters: Vec<AclFilter>,
        by: Requester,
    },
    ChangeQuotas {
        changes: Vec<crate::quota::QuotaChange>,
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
    /// The broker generates the id, so that a retry recognizes the topic that the first attempt created.
    pub id: TopicId,
    pub name: String,
    /// `None` takes the default.
    pub partitions: Option<i32>,
    /// `None` takes the default.
    pub replication_factor: Option<i16>,
    /// The replicas of each partition. If it is empty, the controller places them.
    pub assignment: Vec<Vec<NodeId>>,
    pub overrides: ConfigMap,
    /// Whether the topic is auto-created on a client's first use.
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

/// Like a [`SettingsChange`], for one broker or one consumer group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntitySettingsChange {
    pub entity: ConfigEntity,
    pub replace: bool,
    pub edits: Vec<(String, Edit)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConfigEntity {
    Broker(NodeId),
    Group(String),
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
    Created(Vec<Result<CreatedTopic, RequestError>>),
    /// The rules that each filter selected.
    RulesDeleted(Vec<Result<Vec<Arc<Acl>>, RequestError>>),
    /// The moves that a drain or a rebalance would make.
    Planned(Vec<PartitionMove>),
    /// The results of every other admin request.
    Results(Vec<Result<(), RequestError>>),
    Refused(RequestError),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreatedTopic {
    pub id: TopicId,
    pub partitions: i32,
    pub replication_factor: i16,
}

/// The reason why the controller refused a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    pub kind: RequestErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestErrorKind {
    /// The controller cannot decide this yet, and the request should be retried.
    NotYet,
    OtherCluster,
    DuplicateBroker,
    StaleBroker,
    UnknownBroker,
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
    DuplicateVoter,
    VoterNotFound,
    /// The cluster has not reached the feature level that the request needs.
    LevelTooLow,
    /// The request, or what the cluster would then hold, is too large.
    OverLimit,
}

/// The Raft quorum, as the active controller sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuorumStatus {
    pub leader: NodeId,
    pub term: u64,
    pub committed: MetadataOffset,
    pub voters: Vec<QuorumMember>,
    /// The brokers and controllers that are not voters.
    pub observers: Vec<QuorumMember>,
    /// The values in the leader's own configuration of the settings that a controller acts on.
    #[serde(default)]
    pub settings: ConfigMap,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuorumMember {
    pub id: NodeId,
    pub position: Option<MetadataOffset>,
    pub last_heard: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<StorageId>,
    /// A voter's committed address, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
}
