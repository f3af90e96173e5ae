//! The effective values of the settings that the controller acts on.
//!
//! A topic's override comes first, then the dynamic cluster-wide default, and then the static configurations of this
//! controller and of the registered brokers. If those disagree, the safer value wins.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::{Key, Settings, Value, keys};
use highwater_metadata::{
    BrokerEpoch, ConfigMap, MetadataImage, NodeId, OFFSETS_TOPIC, PartitionRegistration, TRANSACTIONS_TOPIC,
};

pub const MIN_ISR: &str = "min.insync.replicas";
pub const UNCLEAN: &str = "unclean.leader.election.enable";

pub struct ControllerSettings {
    pub rebalance_interval: Option<Duration>,
    pub may_delete_topics: bool,
    pub default_partitions: i32,
    pub default_replication_factor: i16,
    pub max_partitions: usize,
    pub internal_topics: [InternalTopic; 2],
    topic_defaults: ElectionSettings,
    session_timeouts: BTreeMap<NodeId, Duration>,
    own: Settings,
    /// The inputs of this value: the dynamic defaults, and the latest broker epoch.
    sources: (Arc<ConfigMap>, BrokerEpoch),
}

/// What an internal topic is created with.
pub struct InternalTopic {
    pub name: &'static str,
    pub partitions: i32,
    pub replication_factor: i16,
    pub overrides: Vec<(&'static str, String)>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct ElectionSettings {
    pub min_isr: usize,
    pub unclean: bool,
}

impl ElectionSettings {
    /// Returns the partition's minimum ISR size. Replicas that a reassignment is still adding do not raise it, or
    /// writes would be refused until they had caught up.
    pub fn minimum(self, partition: &PartitionRegistration) -> u16 {
        let replicas = partition.reassignment.as_ref().map_or(&partition.replicas, |it| &it.original);
        u16::try_from(self.min_isr.min(replicas.len())).unwrap_or(u16::MAX)
    }
}

impl ControllerSettings {
    pub fn new(own: Settings, image: &MetadataImage) -> Self {
        let read = |overrides| Settings::default().with(overrides);
        let brokers: Vec<_> =
            image.brokers.values().map(|broker| (broker.id, read(&broker.profile.overrides))).collect();
        let dynamic = read(&image.defaults);
        let all = Sources { dynamic: &dynamic, files: brokers.iter().map(|(_, file)| file).chain([&own]).collect() };
        let session_timeout =
            |file| Sources { dynamic: &dynamic, files: vec![file, &own] }.highest(keys::BROKER_SESSION_TIMEOUT_MS);
        let rebalances = all.lowest(keys::AUTO_LEADER_REBALANCE_ENABLE);
        Self {
            rebalance_interval: rebalances.then(|| all.highest(keys::LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS)),
            may_delete_topics: all.lowest(keys::DELETE_TOPIC_ENABLE),
            default_partitions: all.highest(keys::NUM_PARTITIONS),
            default_replication_factor: all.highest(keys::DEFAULT_REPLICATION_FACTOR),
            max_partitions: all.lowest(keys::MAX_PARTITIONS),
            internal_topics: internal_topics(&all),
            topic_defaults: ElectionSettings {
                min_isr: all.highest(keys::MIN_INSYNC_REPLICAS),
                unclean: all.lowest(keys::UNCLEAN_LEADER_ELECTION_ENABLE),
            },
            session_timeouts: brokers.iter().map(|(id, file)| (*id, session_timeout(file))).collect(),
            sources: (image.defaults.clone(), image.latest_broker_epoch()),
            own,
        }
    }

    /// Recomputes the settings if their inputs in `image` have changed.
    pub fn refresh(self: &mut Arc<Self>, image: &MetadataImage) {
        if self.sources.0 != image.defaults
            || self.sources.1 != image.latest_broker_epoch()
            || self.session_timeouts.len() != image.brokers.len()
        {
            *self = Arc::new(Self::new(self.own.clone(), image));
        }
    }

    pub fn topic_defaults(&self) -> ElectionSettings {
        self.topic_defaults
    }

    pub fn of_topic(&self, overrides: &ConfigMap) -> ElectionSettings {
        let ElectionSettings { min_isr, unclean } = self.topic_defaults;
        ElectionSettings {
            min_isr: overrides.get(MIN_ISR).and_then(|value| value.parse().ok()).unwrap_or(min_isr),
            unclean: overrides.get(UNCLEAN).and_then(|value| value.parse().ok()).unwrap_or(unclean),
        }
    }

    pub fn session_timeout(&self, broker: NodeId) -> Duration {
        self.session_timeouts.get(&broker).copied().unwrap_or_else(|| self.own.get(keys::BROKER_SESSION_TIMEOUT_MS))
    }
}

fn internal_topics(all: &Sources<'_>) -> [InternalTopic; 2] {
    let compacted = |segment_bytes: Key<u64>| {
        let segment_bytes = all.lowest(segment_bytes).to_string();
        vec![
            ("cleanup.policy", "compact".into()),
            ("compression.type", "producer".into()),
            ("segment.bytes", segment_bytes),
        ]
    };
    let offsets = InternalTopic {
        name: OFFSETS_TOPIC,
        partitions: all.highest(keys::OFFSETS_TOPIC_NUM_PARTITIONS),
        replication_factor: all.highest(keys::OFFSETS_TOPIC_REPLICATION_FACTOR),
        overrides: compacted(keys::OFFSETS_TOPIC_SEGMENT_BYTES),
    };
    let mut transactions = InternalTopic {
        name: TRANSACTIONS_TOPIC,
        partitions: all.highest(keys::TRANSACTION_STATE_LOG_NUM_PARTITIONS),
        replication_factor: all.highest(keys::TRANSACTION_STATE_LOG_REPLICATION_FACTOR),
        overrides: compacted(keys::TRANSACTION_STATE_LOG_SEGMENT_BYTES),
    };
    // Losing a record of this topic could change the outcome of a transaction, whatever the cluster's defaults allow.
    let min_isr = all.highest(keys::TRANSACTION_STATE_LOG_MIN_ISR).to_string();
    transactions.overrides.extend([(MIN_ISR, min_isr), (UNCLEAN, "false".into())]);
    [offsets, transactions]
}

struct Sources<'a> {
    dynamic: &'a Settings,
    files: Vec<&'a Settings>,
}

impl Sources<'_> {
    fn highest<T: Value + Ord>(&self, key: Key<T>) -> T {
        self.pick(key, T::max)
    }

    fn lowest<T: Value + Ord>(&self, key: Key<T>) -> T {
        self.pick(key, T::min)
    }

    /// Returns the effective value. A configuration that does not set the key is ignored.
    fn pick<T: Value>(&self, key: Key<T>, safer: fn(T, T) -> T) -> T {
        let given = self.files.iter().filter(|file| file.is_set(key) && !self.dynamic.is_set(key));
        given.map(|file| file.get(key)).reduce(safer).unwrap_or_else(|| self.dynamic.get(key))
    }
}
