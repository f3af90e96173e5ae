//! The client's metadata cache of brokers, topics and leaders.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{BrokerId, MetadataResponse};
use uuid::Uuid;

use crate::connection::Target;
use crate::error::{Error, ErrorCode, check};
use crate::partition::TopicPartition;

/// A live broker.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Broker {
    /// Its `node.id`.
    pub id: i32,
    /// The host and port that it advertises.
    pub address: String,
    /// Its `broker.rack`.
    pub rack: Option<String>,
}

/// A topic and its partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicDescription {
    /// The topic's name.
    pub name: String,
    /// Whether the cluster keeps it for its own use, like `__consumer_offsets`.
    pub internal: bool,
    /// The partitions, in order of index.
    pub partitions: Vec<PartitionDescription>,
    /// Nil if the broker is too old to say.
    pub(crate) id: Uuid,
}

/// Where one partition lives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionDescription {
    /// The partition's index.
    pub partition: i32,
    /// The broker that leads it, or `None` if it is offline.
    pub leader: Option<i32>,
    /// Rises with every change of leader. `None` if the broker is too old to say.
    pub leader_epoch: Option<i32>,
    /// The brokers that hold it. The first is the preferred leader.
    pub replicas: Vec<i32>,
    /// The replicas that are in sync.
    pub isr: Vec<i32>,
    /// The replicas whose broker or disk is down.
    pub offline_replicas: Vec<i32>,
}

/// A partition's leader, as of one epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Leader {
    pub id: i32,
    /// This is -1 if unknown, as on the wire.
    pub epoch: i32,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    pub cluster_id: Option<String>,
    pub controller: Option<i32>,
    pub brokers: BTreeMap<i32, Broker>,
    /// Every topic that was asked about, or why it was not described.
    pub topics: HashMap<Arc<str>, Result<Arc<TopicDescription>, Error>>,
    /// Why the latest refresh failed, if it did.
    pub failure: Option<Error>,
}

/// The current leaders, and their addresses, that came with a Produce or Fetch error.
#[derive(Default)]
pub(crate) struct LeaderHints {
    pub leaders: Vec<(TopicPartition, Leader)>,
    pub brokers: Vec<Broker>,
}

impl Broker {
    pub(crate) fn new(id: BrokerId, host: &str, port: i32, rack: Option<&str>) -> Self {
        let bare_ipv6 = host.contains(':') && !host.starts_with('[');
        let address = if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        Self { id: id.0, address, rack: rack.map(str::to_owned) }
    }

    pub(crate) fn target(&self) -> Target {
        Target { address: self.address.clone(), broker: Some(self.id) }
    }
}

impl TopicDescription {
    /// Returns the bytes of the topic's id, unless the broker is too old to say.
    pub fn id(&self) -> Option<[u8; 16]> {
        (!self.id.is_nil()).then(|| self.id.into_bytes())
    }

    /// Returns the name of each partition.
    pub fn topic_partitions(&self) -> Vec<TopicPartition> {
        let topic = Arc::<str>::from(self.name.as_str());
        self.partitions.iter().map(|each| TopicPartition::new(topic.clone(), each.partition)).collect()
    }

    pub(crate) fn partition(&self, index: i32) -> Option<&PartitionDescription> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    fn from_wire(name: &str, topic: &MetadataResponseTopic) -> Result<Self, Error> {
        check(topic.error_code, format_args!("topic {name}"))?;
        let mut partitions: Vec<_> = (topic.partitions.iter())
            .map(|partition| PartitionDescription {
                partition: partition.partition_index,
                leader: known(partition.leader_id.0),
                leader_epoch: known(partition.leader_epoch),
                replicas: broker_ids(&partition.replica_nodes),
                isr: broker_ids(&partition.isr_nodes),
                offline_replicas: broker_ids(&partition.offline_replicas),
            })
            .collect();
        partitions.sort_unstable_by_key(|partition| partition.partition);
        if partitions.is_empty() || partitions.iter().zip(0..).any(|(each, index)| each.partition != index) {
            return Err(Error::refused(ErrorCode::LEADER_NOT_AVAILABLE, format_args!("topic {name}")));
        }
        Ok(Self { name: name.to_owned(), internal: topic.is_internal, partitions, id: topic.topic_id })
    }

    /// Keeps the cached leaders whose epoch is newer. Brokers learn of an election at different times, so a response
    /// may be stale.
    fn keep_newer_leaders(&mut self, known: &Self) {
        if self.id != known.id {
            return;
        }
        for (answer, known) in self.partitions.iter_mut().zip(&known.partitions) {
            if answer.leader_epoch.is_some() && answer.leader_epoch < known.leader_epoch {
                answer.clone_from(known);
            }
        }
        // A topic never shrinks, but without an id this could be a new one of the same name.
        if !self.id.is_nil() {
            self.partitions.extend(known.partitions.iter().skip(self.partitions.len()).cloned());
        }
    }
}

impl Metadata {
    pub fn topic(&self, name: &str) -> Result<&Arc<TopicDescription>, Error> {
        match self.topics.get(name) {
            Some(Ok(topic)) => Ok(topic),
            // A cached retriable error must not hide a later fatal one.
            Some(Err(error)) => Err(self.failure.as_ref().filter(|it| !it.is_retriable()).unwrap_or(error).clone()),
            None => Err(self.failure.clone().unwrap_or_else(|| {
                Error::refused(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, format_args!("topic {name}"))
            })),
        }
    }

    /// Returns the name of the topic with this id, if it is among those that were described.
    pub fn topic_name(&self, id: Uuid) -> Option<Arc<str>> {
        let has_id = |topic: &Result<Arc<TopicDescription>, Error>| topic.as_ref().is_ok_and(|topic| topic.id == id);
        self.topics.iter().find(|(_, topic)| has_id(topic)).map(|(name, _)| name.clone())
    }

    pub fn leader(&self, partition: &TopicPartition) -> Result<Leader, Error> {
        let described = (self.topic(partition.topic())?.partition(partition.partition))
            .ok_or_else(|| Error::refused(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, partition))?;
        let id = (described.leader.filter(|id| self.brokers.contains_key(id)))
            .ok_or_else(|| Error::refused(ErrorCode::LEADER_NOT_AVAILABLE, partition))?;
        Ok(Leader { id, epoch: described.leader_epoch.unwrap_or(-1) })
    }

    /// Returns whether a broker other than `broker` is known to lead the partition.
    pub fn has_moved(&self, partition: &TopicPartition, broker: i32) -> bool {
        self.leader(partition).is_ok_and(|leader| leader.id != broker)
    }

    /// Returns whether `broker` is known to be none of the partition's in-sync replicas.
    pub fn is_out_of_sync(&self, partition: &TopicPartition, broker: i32) -> bool {
        let described = self.topic(partition.topic()).ok().and_then(|topic| topic.partition(partition.partition));
        described.is_some_and(|described| !described.isr.contains(&broker))
    }

    pub fn target(&self, broker: i32) -> Result<Target, Error> {
        let unknown = || Error::refused(ErrorCode::BROKER_NOT_AVAILABLE, format_args!("broker {broker}"));
        self.brokers.get(&broker).map(Broker::target).ok_or_else(unknown)
    }

    pub fn apply_hints(&mut self, hints: LeaderHints) {
        self.brokers.extend(hints.brokers.into_iter().map(|broker| (broker.id, broker)));
        for (partition, leader) in hints.leaders {
            let Some(Ok(topic)) = self.topics.get_mut(partition.topic()) else { continue };
            let newer = |known: &PartitionDescription| known.leader_epoch < Some(leader.epoch);
            if self.brokers.contains_key(&leader.id) && topic.partition(partition.partition).is_some_and(newer) {
                let described = &mut Arc::make_mut(topic).partitions[partition.partition as usize];
                (described.leader, described.leader_epoch) = (Some(leader.id), known(leader.epoch));
            }
        }
    }

    /// Merges a Metadata response. If it is `complete`, topics that it does not name are dropped.
    pub fn merge(&mut self, response: &MetadataResponse, complete: bool) {
        self.failure = None;
        self.cluster_id = response.cluster_id.as_deref().map(str::to_owned);
        self.controller = known(response.controller_id.0);
        self.brokers = (response.brokers.iter())
            .map(|each| (each.node_id.0, Broker::new(each.node_id, &each.host, each.port, each.rack.as_deref())))
            .collect();
        let mut described = HashMap::with_capacity(response.topics.len());
        for topic in &response.topics {
            let Some(name) = topic.name.as_ref().map(|name| name.as_str()) else { continue };
            let mut description = TopicDescription::from_wire(name, topic);
            if let (Ok(description), Some(Ok(known))) = (&mut description, self.topics.get(name)) {
                description.keep_newer_leaders(known);
            }
            described.insert(name.into(), description.map(Arc::new));
        }
        if complete {
            self.topics.clear();
        }
        self.topics.extend(described);
    }
}

pub(crate) fn broker_ids(ids: &[BrokerId]) -> Vec<i32> {
    ids.iter().map(|id| id.0).collect()
}

/// Converts the protocol's -1 to `None`.
pub(crate) fn known<N: PartialOrd + Default>(number: N) -> Option<N> {
    (number >= N::default()).then_some(number)
}

#[cfg(test)]
pub(crate) mod tests {
    use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponsePartition};

    use super::*;
    use crate::partition::topic_name;

    /// Brokers 1 to 3, and a topic `t` whose partitions have these leaders and epochs.
    pub fn response(topic_id: u128, leaders: &[(i32, i32)]) -> MetadataResponse {
        let partitions = leaders.iter().zip(0..).map(|(&(leader, epoch), index)| {
            let partition = MetadataResponsePartition::default().with_partition_index(index);
            partition.with_leader_id(BrokerId(leader)).with_leader_epoch(epoch)
        });
        let topic = MetadataResponseTopic::default()
            .with_name(Some(topic_name("t")))
            .with_topic_id(Uuid::from_u128(topic_id))
            .with_partitions(partitions.collect());
        let brokers = (1..=3).map(|id| MetadataResponseBroker::default().with_node_id(BrokerId(id)));
        MetadataResponse::default().with_brokers(brokers.collect()).with_topics(vec![topic])
    }

    pub fn led_by(leaders: &[(i32, i32)]) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.merge(&response(1, leaders), false);
        metadata
    }

    fn leader(metadata: &Metadata) -> (i32, i32) {
        let leader = metadata.leader(&TopicPartition::new("t", 0)).unwrap();
        (leader.id, leader.epoch)
    }

    #[test]
    fn a_stale_answer_does_not_bring_an_old_leader_back() {
        let mut metadata = led_by(&[(2, 5), (2, 5)]);
        metadata.merge(&response(1, &[(1, 4)]), false);
        assert_eq!(leader(&metadata), (2, 5));
        assert_eq!(metadata.topic("t").unwrap().partitions.len(), 2);
    }

    #[test]
    fn a_topic_that_was_created_again_starts_its_epochs_again() {
        let mut metadata = led_by(&[(2, 5)]);
        metadata.merge(&response(2, &[(1, 0)]), false);
        assert_eq!(leader(&metadata), (1, 0));
    }

    #[test]
    fn only_a_newer_hint_that_names_a_known_broker_counts() {
        let mut metadata = led_by(&[(2, 5)]);
        for (id, epoch, expected) in [(1, 5, (2, 5)), (9, 6, (2, 5)), (-1, -1, (2, 5)), (3, 6, (3, 6))] {
            let leaders = vec![(TopicPartition::new("t", 0), Leader { id, epoch })];
            metadata.apply_hints(LeaderHints { leaders, brokers: Vec::new() });
            assert_eq!(leader(&metadata), expected);
        }
    }
}
