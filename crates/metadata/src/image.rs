//! The metadata image: everything that the controller has committed, as of one position in its log.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{AclSet, Credential, Hash, Users};
use crate::{
    BrokerEpoch, Cause, DeletedTopics, FeatureLevel, History, IncarnationId, Lineage, NodeId, PartitionId,
    PartitionRegistration, ProducerId, StorageId, Timestamp, TopicId,
};

/// Explicitly set configs, by name. They were validated when they were set.
pub type ConfigMap = BTreeMap<String, String>;

/// The topic in which consumer groups keep their offsets and members.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// The index of an entry in the controller's metadata log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MetadataOffset(pub u64);

/// The cluster's metadata at one position. A clone shares its topics and partitions, and applying a record replaces
/// only those that it changes. So [`Arc::ptr_eq`] finds the difference between two images without comparing the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MetadataImage {
    /// The last entry that was applied.
    pub position: MetadataOffset,
    pub cluster_id: Option<String>,
    pub brokers: BTreeMap<NodeId, Arc<BrokerRegistration>>,
    pub topics: BTreeMap<TopicId, Arc<Topic>>,
    pub topic_ids: Arc<BTreeMap<Arc<str>, TopicId>>,
    /// The dynamic cluster-wide defaults, under their broker config names.
    pub defaults: Arc<ConfigMap>,
    pub next_producer_id: ProducerId,
    /// The controller that was active when the last entry was written.
    pub controller: Option<Arc<Controller>>,
    pub history: History,
    #[serde(default)]
    pub rules: AclSet,
    #[serde(default)]
    pub users: Users,
    #[serde(default)]
    pub deleted_topics: DeletedTopics,
    #[serde(default)]
    pub feature_level: FeatureLevel,
    #[serde(default)]
    pub lineage: Lineage,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Controller {
    pub id: NodeId,
    pub term: u64,
    /// The reason why it became active.
    pub cause: Cause,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub overrides: Arc<ConfigMap>,
    pub partitions: Vec<Arc<PartitionRegistration>>,
    pub created: Timestamp,
}

impl Topic {
    pub const LONGEST_NAME: usize = 249;

    /// Validates a topic name by Kafka's rules.
    pub fn check_name(name: &str) -> Result<(), String> {
        if name.len() > Self::LONGEST_NAME {
            Err(format!("a topic name can have {} characters at most, not {}", Self::LONGEST_NAME, name.len()))
        } else if matches!(name, "" | "." | "..") {
            Err(format!("a topic cannot be called {name:?}"))
        } else if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
            Err(format!("a topic cannot be called {name:?}; use ASCII letters, digits, '.', '_' and '-'"))
        } else {
            Ok(())
        }
    }

    /// Returns whether this is an internal topic, to which only brokers write.
    pub fn is_internal(&self) -> bool {
        *self.name == *OFFSETS_TOPIC
    }

    pub fn partition(&self, index: i32) -> Option<&Arc<PartitionRegistration>> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn identified_partitions(&self) -> impl Iterator<Item = (PartitionId, &Arc<PartitionRegistration>)> {
        (0..).map(|index| PartitionId { topic: self.id, index }).zip(&self.partitions)
    }
}

/// A broker's latest registration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerRegistration {
    pub id: NodeId,
    pub epoch: BrokerEpoch,
    pub incarnation: IncarnationId,
    pub storage: StorageId,
    pub profile: BrokerInfo,
    pub state: BrokerState,
    /// The reason for the current state.
    pub cause: Cause,
    /// The position of the entry that set the current state.
    pub since: MetadataOffset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BrokerState {
    /// The broker is not ready yet, or its session has expired. It leads nothing, is in no ISR, and is hidden from
    /// clients.
    Fenced,
    Active,
    /// The broker is in controlled shutdown, and gets no new leaderships.
    Stopping,
}

/// The parts of a broker's configuration that the rest of the cluster needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BrokerInfo {
    /// The advertised address of each listener, by its name in upper case.
    pub listeners: BTreeMap<String, Address>,
    /// The name of the listener to which followers connect.
    pub inter_broker_listener: String,
    pub rack: Option<String>,
    /// The broker's explicit values of the settings that the controller acts on, such as `min.insync.replicas`.
    pub overrides: ConfigMap,
    /// Whether the broker authenticates its clients or enforces ACLs.
    #[serde(default)]
    pub guarded: bool,
}

/// A host, by name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// The controller quorum, as `controller.quorum.voters` gives it.
pub type Voters = BTreeMap<NodeId, Address>;
