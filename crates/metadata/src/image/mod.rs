//! The metadata image: everything that the controller has committed, as of one position in its log.

mod apply;
mod events;
#[cfg(test)]
mod lineage_tests;
mod moves;
mod settings;
mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{AclSet, Credential, Hash, Users};
use crate::quota::ClientQuotas;
use crate::{
    BrokerEpoch, BrokerRegistration, BrokerState, ConfigMap, Controller, DeletedTopics, Descent, EntryId, FeatureLevel,
    History, Lineage, MetadataOffset, MoveOperation, NodeId, PartitionId, PartitionRegistration, ProducerId, SharedMap,
    Topic, TopicId,
};

/// The cluster's metadata at one position. A clone shares its topics and partitions, and applying a record replaces
/// only those that it changes. So [`SharedMap::differences`] finds the topics that changed without visiting the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct MetadataImage {
    /// The last entry that was applied.
    pub position: MetadataOffset,
    pub cluster_id: Option<String>,
    pub brokers: BTreeMap<NodeId, Arc<BrokerRegistration>>,
    #[serde(skip_serializing, deserialize_with = "stored::read_topics")]
    pub topics: SharedMap<TopicId, Arc<Topic>>,
    pub topic_ids: SharedMap<Arc<str>, TopicId>,
    /// The dynamic cluster-wide defaults, under their broker config names.
    pub defaults: Arc<ConfigMap>,
    /// The dynamic settings of the brokers that have any.
    #[serde(default)]
    pub broker_settings: Arc<BTreeMap<NodeId, ConfigMap>>,
    /// The settings of the consumer groups that have any.
    #[serde(default)]
    pub group_settings: Arc<BTreeMap<String, ConfigMap>>,
    pub next_producer_id: ProducerId,
    /// The controller that was active when the last entry was written.
    pub controller: Option<Arc<Controller>>,
    /// The voters that the history last showed. This is empty until they are first changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub voters: Vec<NodeId>,
    /// See [`VoterSetVersion::generation`](crate::VoterSetVersion::generation).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quorum_generation: Option<u64>,
    pub history: History,
    #[serde(default)]
    pub rules: AclSet,
    #[serde(default)]
    pub users: Users,
    #[serde(default, skip_serializing_if = "ClientQuotas::is_empty")]
    pub quotas: ClientQuotas,
    #[serde(default)]
    pub deleted_topics: DeletedTopics,
    #[serde(default)]
    pub feature_level: FeatureLevel,
    #[serde(default)]
    pub lineage: Lineage,
    /// The latest drain of each broker, and the latest rebalance, in the order of their goals.
    #[serde(default)]
    pub moves: Arc<Vec<MoveOperation>>,
    /// The highest epoch of a broker that has been unregistered.
    #[serde(default)]
    pub unregistered_epoch: BrokerEpoch,
}

impl MetadataImage {
    pub fn topic_named(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.topic_ids.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Arc<PartitionRegistration>> {
        self.topics.get(&id.topic)?.partition(id.index)
    }

    /// Returns every partition, in the order of their ids.
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Arc<PartitionRegistration>)> {
        self.topics.values().flat_map(|topic| topic.identified_partitions())
    }

    /// Returns the user's SCRAM credential. The name has no `User:` prefix.
    pub fn credential(&self, user: &str, hash: Hash) -> Option<&Credential> {
        self.users.get(user)?.credential(hash)
    }

    /// Returns the broker's epoch if it is neither fenced nor stopping, and so may lead and join an ISR.
    pub fn active_epoch(&self, id: NodeId) -> Option<BrokerEpoch> {
        self.brokers.get(&id).filter(|broker| broker.state == BrokerState::Active).map(|broker| broker.epoch)
    }

    /// Returns the last entry that was applied, if there is one.
    pub fn entry_id(&self) -> Option<EntryId> {
        let controller = self.controller.as_ref()?;
        Some(EntryId { position: self.position, term: controller.term, activated: controller.cause.time })
    }

    pub fn descent_from(&self, entry: EntryId) -> Descent {
        self.lineage.descent(self.entry_id(), entry)
    }
}
