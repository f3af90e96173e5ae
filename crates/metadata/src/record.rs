//! The metadata records that the controller commits.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{Acl, CredentialChange};
use crate::report::Report;
use crate::{
    BrokerEpoch, BrokerInfo, BrokerState, ConfigMap, FeatureLevel, IncarnationId, MoveOperation, NodeId,
    PartitionChange, PartitionList, ProducerId, Reason, StorageId, Timestamp, TopicId,
};

/// One entry of the metadata log, which holds one decision. Its records are applied atomically.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub time: Timestamp,
    pub records: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    ClusterCreated {
        cluster_id: String,
    },
    ControllerChanged {
        id: NodeId,
        term: u64,
        reason: Reason,
    },
    /// The Raft log has committed these voters. This record only puts that into the history.
    VotersChanged {
        voters: Vec<NodeId>,
        generation: u64,
    },
    /// Replaces any earlier registration. The broker starts fenced.
    BrokerRegistered {
        id: NodeId,
        epoch: BrokerEpoch,
        incarnation: IncarnationId,
        storage: StorageId,
        profile: BrokerInfo,
        reason: Reason,
    },
    BrokerChanged {
        id: NodeId,
        state: BrokerState,
        reason: Reason,
    },
    /// Forgets a fenced broker that holds no replica.
    BrokerUnregistered {
        id: NodeId,
    },
    /// Replaces the drain or rebalance that has the same goal.
    MovesChanged {
        operation: MoveOperation,
    },
    TopicCreated {
        id: TopicId,
        name: Arc<str>,
        overrides: ConfigMap,
        partitions: PartitionList,
        reason: Reason,
    },
    PartitionsAdded {
        topic: TopicId,
        partitions: PartitionList,
    },
    TopicDeleted {
        id: TopicId,
    },
    /// All the settings of a topic, or the cluster-wide defaults.
    SettingsChanged {
        topic: Option<TopicId>,
        overrides: ConfigMap,
    },
    /// All the dynamic settings of one broker. They outlast its registrations.
    BrokerSettingsChanged {
        id: NodeId,
        overrides: ConfigMap,
    },
    /// All the settings of one consumer group, which need not exist.
    GroupSettingsChanged {
        group: String,
        overrides: ConfigMap,
    },
    /// Partitions of one topic that change for the same reason.
    PartitionsChanged {
        topic: TopicId,
        reason: Reason,
        changes: Vec<PartitionChange>,
    },
    /// The ids below `next` are taken.
    ProducerIdsAllocated {
        broker: NodeId,
        next: ProducerId,
    },
    Reported {
        broker: NodeId,
        report: Report,
    },
    RulesAdded {
        rules: Vec<Arc<Acl>>,
        reason: Reason,
    },
    RulesRemoved {
        rules: Vec<Arc<Acl>>,
        reason: Reason,
    },
    CredentialChanged {
        change: CredentialChange,
        reason: Reason,
    },
    QuotasChanged {
        change: crate::quota::QuotaChange,
        reason: Reason,
    },
    /// Every node supports this level.
    FeatureLevelRaised {
        level: FeatureLevel,
    },
}

impl Record {
    /// Returns the level that the cluster must have reached before this is written.
    pub fn required_level(&self) -> FeatureLevel {
        match self {
            Self::BrokerSettingsChanged { .. } | Self::GroupSettingsChanged { .. } => FeatureLevel::OPERATIONS,
            Self::Reported { report: Report::TransactionAborted { .. }, .. } => FeatureLevel::TRANSACTIONS,
            Self::Reported { report: Report::Rebalanced { reason, .. }, .. } => reason.required_level(),
            Self::VotersChanged { .. } => FeatureLevel::OPERATIONS,
            Self::ControllerChanged { reason, .. } | Self::BrokerChanged { reason, .. } => reason.required_level(),
            Self::BrokerUnregistered { .. } | Self::MovesChanged { .. } | Self::QuotasChanged { .. } => {
                FeatureLevel::OPERATIONS
            }
            Self::PartitionsChanged { reason, changes, .. } => {
                let also = changes.iter().flat_map(|change| &change.also);
                let shared = changes.iter().any(|it| !it.alike.is_empty()).then_some(FeatureLevel::SHARED_STATES);
                also.map(Reason::required_level).chain(shared).fold(reason.required_level(), Ord::max)
            }
            Self::TopicCreated { partitions, .. } | Self::PartitionsAdded { partitions, .. } => {
                partitions.required_level()
            }
            Self::ClusterCreated { .. }
            | Self::BrokerRegistered { .. }
            | Self::TopicDeleted { .. }
            | Self::SettingsChanged { .. }
            | Self::ProducerIdsAllocated { .. }
            | Self::Reported { .. }
            | Self::RulesAdded { .. }
            | Self::RulesRemoved { .. }
            | Self::CredentialChanged { .. } => FeatureLevel::INITIAL,
            // This record is written only after every node has shown that it supports the new level.
            Self::FeatureLevelRaised { .. } => FeatureLevel::INITIAL,
        }
    }
}
