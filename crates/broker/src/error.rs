//! The failures of a broker, the expected failures of a request, and Kafka's error code for each of the latter.

use std::io;

use highwater_log::{LogError, SequenceError};
use highwater_metadata::access::{Operation, ResourceType};
use highwater_metadata::protocol::{Reply, RequestError, RequestErrorKind};
use highwater_rpc::controller_link::LinkError;
use highwater_wire::batch::BatchError;
use kafka_protocol::ResponseError;

use crate::replica::AppendError;
use crate::replica::transactions::TransactionError;

/// Why a broker cannot start, go on, or stop cleanly.
#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("cannot use the data directory: {0}")]
    Directory(#[from] io::Error),
    #[error(transparent)]
    Link(#[from] LinkError),
}

/// The ACLs do not allow an operation. The error reveals nothing about the resource, not even whether it exists.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the access rules do not allow {operation} on the {}", resource_type.noun())]
pub struct Denied {
    pub operation: Operation,
    pub resource_type: ResourceType,
}

impl From<Denied> for ResponseError {
    fn from(denied: Denied) -> Self {
        match denied.resource_type {
            ResourceType::Topic => Self::TopicAuthorizationFailed,
            ResourceType::Group => Self::GroupAuthorizationFailed,
            ResourceType::TransactionalId => Self::TransactionalIdAuthorizationFailed,
            ResourceType::DelegationToken => Self::DelegationTokenAuthorizationFailed,
            ResourceType::Cluster | ResourceType::User => Self::ClusterAuthorizationFailed,
        }
    }
}

/// Why a request failed for one partition.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PartitionError {
    #[error("there is no such topic or partition")]
    UnknownTopicOrPartition,
    #[error("there is no topic with this id")]
    UnknownTopicId,
    #[error("this broker does not lead the partition")]
    NotLeader,
    #[error("the request names an older leader epoch than this broker's")]
    FencedEpoch,
    #[error("the request names a newer leader epoch than this broker's")]
    UnknownEpoch,
    #[error("fewer replicas are in sync than min.insync.replicas asks for; nothing was written")]
    NotEnoughReplicas,
    #[error("the in-sync replicas fell below min.insync.replicas after the write, which may yet be committed")]
    NotEnoughReplicasAfterAppend,
    #[error("the replicas did not confirm within the request's timeout; the change may yet be committed")]
    TimedOut,
    #[error("the offset is outside the log")]
    OffsetOutOfRange,
    #[error("the new leader does not know yet how much of its log is committed")]
    OffsetNotAvailable,
    #[error("{0}")]
    Storage(String),
    #[error("acks must be 0, 1 or -1 (all)")]
    InvalidAcks,
    #[error("clients cannot write to an internal topic")]
    InternalTopic,
    #[error("records cannot be deleted from a topic whose cleanup.policy lacks delete")]
    CompactedOnly,
    #[error("the request names the partition more than once")]
    Repeated,
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error(transparent)]
    Sequence(#[from] SequenceError),
    #[error(transparent)]
    Transaction(#[from] TransactionError),
}

impl PartitionError {
    pub fn code(&self) -> i16 {
        self.response_error().code()
    }

    pub fn response_error(&self) -> ResponseError {
        match self {
            Self::UnknownTopicOrPartition => ResponseError::UnknownTopicOrPartition,
            Self::UnknownTopicId => ResponseError::UnknownTopicId,
            Self::NotLeader => ResponseError::NotLeaderOrFollower,
            Self::FencedEpoch => ResponseError::FencedLeaderEpoch,
            Self::UnknownEpoch => ResponseError::UnknownLeaderEpoch,
            Self::NotEnoughReplicas => ResponseError::NotEnoughReplicas,
            Self::NotEnoughReplicasAfterAppend => ResponseError::NotEnoughReplicasAfterAppend,
            Self::TimedOut => ResponseError::RequestTimedOut,
            Self::OffsetOutOfRange => ResponseError::OffsetOutOfRange,
            Self::OffsetNotAvailable => ResponseError::OffsetNotAvailable,
            Self::Storage(_) => ResponseError::KafkaStorageError,
            Self::InvalidAcks => ResponseError::InvalidRequiredAcks,
            Self::InternalTopic => ResponseError::InvalidTopicException,
            Self::CompactedOnly => ResponseError::PolicyViolation,
            Self::Repeated => ResponseError::InvalidRequest,
            Self::Denied(denied) => (*denied).into(),
            Self::Batch(error) => error.code(),
            Self::Sequence(error) => error.code(),
            Self::Transaction(error) => match error {
                // Every producer retries this, and it says that nothing was written.
                TransactionError::Unverified => ResponseError::NotEnoughReplicas,
                TransactionError::NotInTransaction => ResponseError::TransactionAbortable,
                TransactionError::Fenced => ResponseError::InvalidProducerEpoch,
                TransactionError::WrongProducerId => ResponseError::InvalidProducerIdMapping,
                TransactionError::NoTransactionalId => ResponseError::TransactionalIdAuthorizationFailed,
                TransactionError::OverLimit => ResponseError::PolicyViolation,
                TransactionError::CoordinatorFenced => ResponseError::TransactionCoordinatorFenced,
            },
        }
    }

    /// Returns the code for a client that may be too old to know KAFKA_STORAGE_ERROR. Such a client gets
    /// NOT_LEADER_OR_FOLLOWER instead.
    pub fn code_for(&self, knows_storage_errors: bool) -> i16 {
        match self {
            Self::Storage(_) if !knows_storage_errors => Self::NotLeader.code(),
            _ => self.code(),
        }
    }

    /// Returns whether clients retry after this error.
    pub fn is_retriable(&self) -> bool {
        self.response_error().is_retriable()
    }

    /// Returns the records that are at fault, each with its position in the batch.
    pub fn record_faults(&self) -> impl Iterator<Item = (i32, &BatchError)> {
        let batch = if let Self::Batch(error) = self { Some(error) } else { None };
        batch.into_iter().flat_map(BatchError::record_faults)
    }

    /// Returns whether the client should be told who leads now.
    pub fn wants_leader_hint(&self) -> bool {
        matches!(self, Self::NotLeader | Self::FencedEpoch)
    }

    pub fn storage(error: impl std::fmt::Display) -> Self {
        Self::Storage(error.to_string())
    }
}

impl From<AppendError> for PartitionError {
    fn from(error: AppendError) -> Self {
        match error {
            AppendError::NotLeader => Self::NotLeader,
            AppendError::NotEnoughReplicas => Self::NotEnoughReplicas,
        }
    }
}

/// Why an administrative request failed for one of its items.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct AdminError {
    pub error: ResponseError,
    pub message: String,
}

impl AdminError {
    pub fn new(error: ResponseError, message: impl Into<String>) -> Self {
        Self { error, message: message.into() }
    }

    pub fn unexpected(reply: &Reply) -> Self {
        Self::new(ResponseError::UnknownServerError, format!("the controller gave an unexpected answer: {reply:?}"))
    }
}

impl From<Denied> for AdminError {
    fn from(denied: Denied) -> Self {
        Self::new(denied.into(), denied.to_string())
    }
}

impl From<RequestError> for AdminError {
    fn from(refusal: RequestError) -> Self {
        let error = match refusal.kind {
            RequestErrorKind::NotYet => ResponseError::RequestTimedOut,
            RequestErrorKind::OtherCluster => ResponseError::InconsistentClusterId,
            RequestErrorKind::DuplicateBroker => ResponseError::DuplicateBrokerRegistration,
            RequestErrorKind::StaleBroker => ResponseError::StaleBrokerEpoch,
            RequestErrorKind::UnknownBroker => ResponseError::BrokerIdNotRegistered,
            RequestErrorKind::InvalidTopic => ResponseError::InvalidTopicException,
            RequestErrorKind::TopicExists => ResponseError::TopicAlreadyExists,
            RequestErrorKind::UnknownTopicOrPartition => ResponseError::UnknownTopicOrPartition,
            RequestErrorKind::InvalidPartitions => ResponseError::InvalidPartitions,
            RequestErrorKind::InvalidReplicationFactor => ResponseError::InvalidReplicationFactor,
            RequestErrorKind::InvalidAssignment => ResponseError::InvalidReplicaAssignment,
            RequestErrorKind::InvalidSetting => ResponseError::InvalidConfig,
            RequestErrorKind::InvalidRequest => ResponseError::InvalidRequest,
            RequestErrorKind::ReassignmentInProgress => ResponseError::ReassignmentInProgress,
            RequestErrorKind::NoReassignment => ResponseError::NoReassignmentInProgress,
            RequestErrorKind::ElectionNotNeeded => ResponseError::ElectionNotNeeded,
            RequestErrorKind::PreferredLeaderNotAvailable => ResponseError::PreferredLeaderNotAvailable,
            RequestErrorKind::DeletionDisabled => ResponseError::TopicDeletionDisabled,
            RequestErrorKind::NoLiveReplica => ResponseError::EligibleLeadersNotAvailable,
            RequestErrorKind::UnacceptableCredential => ResponseError::UnacceptableCredential,
            RequestErrorKind::DuplicateVoter => ResponseError::DuplicateVoter,
            RequestErrorKind::VoterNotFound => ResponseError::VoterNotFound,
            RequestErrorKind::LevelTooLow => ResponseError::UnsupportedVersion,
            RequestErrorKind::UnknownCredential => ResponseError::ResourceNotFound,
            RequestErrorKind::OverLimit => ResponseError::PolicyViolation,
        };
        Self { error, message: refusal.message }
    }
}
