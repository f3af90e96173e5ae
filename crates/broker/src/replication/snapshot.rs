//! The metadata image together with this broker's replicas, which have already applied it.

use std::sync::Arc;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LeaderEpoch, MetadataImage, MetadataOffset, NodeId, PartitionId, SharedMap, Topic, TopicId};
use tokio::sync::watch;

use super::partition::Partition;
use crate::error::PartitionError;

/// The latest snapshot, and the way to wait for later ones. Clones share it.
#[derive(Clone, Default)]
pub struct Snapshots(watch::Sender<Arc<BrokerSnapshot>>);

/// A snapshot never changes. New metadata makes a new snapshot.
#[derive(Default)]
pub struct BrokerSnapshot {
    pub image: Arc<MetadataImage>,
    /// Every topic of the image.
    pub topics: SharedMap<TopicId, Arc<LocalTopic>>,
}

pub struct LocalTopic {
    pub topic: Arc<Topic>,
    pub settings: Arc<TopicSettings>,
    /// The replicas that this broker holds, by partition index. Snapshots share the list until it changes.
    pub replicas: Arc<[Option<Arc<Partition>>]>,
}

impl Snapshots {
    pub fn current(&self) -> Arc<BrokerSnapshot> {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<BrokerSnapshot>> {
        self.0.subscribe()
    }

    /// Waits for a snapshot that satisfies `condition`.
    pub async fn wait_for(&self, mut condition: impl FnMut(&BrokerSnapshot) -> bool) -> Arc<BrokerSnapshot> {
        self.subscribe().wait_for(|snapshot| condition(snapshot)).await.expect("the sender is borrowed").clone()
    }

    /// Waits until this broker shows what the controller committed at `position`.
    pub async fn wait_for_position(&self, position: MetadataOffset) -> Arc<BrokerSnapshot> {
        self.wait_for(|snapshot| snapshot.image.position >= position).await
    }

    /// Waits for an image in which some broker's dynamic settings may differ from those in `seen`.
    pub async fn settings_changed(&self, seen: &MetadataImage) -> Arc<MetadataImage> {
        self.wait_for(|snapshot| !snapshot.image.has_same_settings(seen)).await.image.clone()
    }

    pub(super) fn publish(&self, snapshot: BrokerSnapshot) {
        self.0.send_replace(Arc::new(snapshot));
    }
}

impl BrokerSnapshot {
    pub fn topic_named(&self, name: &str) -> Result<&LocalTopic, PartitionError> {
        let topic = self.image.topic_ids.get(name).and_then(|id| self.topics.get(id));
        topic.map(Arc::as_ref).ok_or(PartitionError::UnknownTopicOrPartition)
    }

    pub fn topic(&self, id: TopicId) -> Result<&LocalTopic, PartitionError> {
        self.topics.get(&id).map(Arc::as_ref).ok_or(PartitionError::UnknownTopicId)
    }

    pub fn replica(&self, id: PartitionId) -> Option<&Arc<Partition>> {
        self.topics.get(&id.topic)?.replica(id.index)
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Arc<Partition>> {
        self.topics.values().flat_map(|topic| topic.replicas.iter().flatten())
    }

    /// Returns this broker's replicas of the partitions that `leader` leads.
    pub fn replicas_led_by(&self, leader: NodeId) -> impl Iterator<Item = &Arc<Partition>> {
        let pairs = self.topics.values().flat_map(|topic| topic.topic.partitions.iter().zip(&*topic.replicas));
        pairs.filter(move |(state, _)| state.leader == Some(leader)).filter_map(|(_, replica)| replica.as_ref())
    }
}

impl LocalTopic {
    pub fn replica(&self, index: i32) -> Option<&Arc<Partition>> {
        self.replicas.get(usize::try_from(index).ok()?)?.as_ref()
    }

    /// Returns a partition's latest leader and its epoch. A replica learns of a new leader a moment before the snapshot
    /// does, and refuses clients from then on.
    pub fn latest_leader(&self, index: i32) -> Option<(NodeId, LeaderEpoch)> {
        let state = self.topic.partition(index)?;
        let applied = self.replica(index).map(|replica| replica.latest_leader());
        let later = applied.filter(|(epoch, _)| *epoch > state.leader_epoch);
        let (epoch, leader) = later.unwrap_or((state.leader_epoch, state.leader));
        Some((leader?, epoch))
    }

    /// Returns the partition if the metadata says that this broker leads it.
    pub fn leader_partition(&self, index: i32) -> Result<&Arc<Partition>, PartitionError> {
        let state = self.topic.partition(index).ok_or(PartitionError::UnknownTopicOrPartition)?;
        self.replica(index).filter(|replica| state.leader == Some(replica.broker())).ok_or(PartitionError::NotLeader)
    }

    /// Like [`leader_partition`](Self::leader_partition), but also returns a follower that serves consumers. Such a
    /// follower agrees with its leader, and so is not being truncated.
    pub fn readable_partition(&self, index: i32) -> Result<&Arc<Partition>, PartitionError> {
        let follower = self.replica(index).filter(|replica| replica.serves_as_follower());
        follower.map_or_else(|| self.leader_partition(index), Ok)
    }
}
