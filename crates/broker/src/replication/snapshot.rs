//! The cluster image together with this broker's replicas, which have already applied it.

use std::collections::BTreeMap;
use std::sync::Arc;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{Image, NodeId, PartitionId, Position, Topic, TopicId};
use tokio::sync::watch;

use super::partition::Partition;
use crate::error::PartitionError;

/// The latest snapshot, and the way to wait for later ones. Clones share it.
#[derive(Clone, Default)]
pub struct Snapshots(watch::Sender<Arc<View>>);

/// It never changes: new metadata makes a new view.
#[derive(Default)]
pub struct View {
    pub image: Arc<Image>,
    /// Every topic of the image.
    pub topics: BTreeMap<TopicId, Arc<LocalTopic>>,
}

pub struct LocalTopic {
    pub topic: Arc<Topic>,
    pub settings: Arc<TopicSettings>,
    /// By partition index, the replicas that this broker holds.
    pub replicas: Vec<Option<Arc<Partition>>>,
}

impl Snapshots {
    pub fn current(&self) -> Arc<View> {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<View>> {
        self.0.subscribe()
    }

    /// Waits for a snapshot that satisfies `condition`.
    pub async fn wait_for(&self, mut condition: impl FnMut(&View) -> bool) -> Arc<View> {
        self.subscribe().wait_for(|view| condition(view)).await.expect("the sender is borrowed").clone()
    }

    /// Waits until this broker shows what the controller committed at `position`.
    pub async fn wait_for_position(&self, position: Position) -> Arc<View> {
        self.wait_for(|view| view.image.position >= position).await
    }

    pub(super) fn publish(&self, view: View) {
        self.0.send_replace(Arc::new(view));
    }
}

impl View {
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

    /// The replicas here of the partitions that `leader` leads.
    pub fn replicas_led_by(&self, leader: NodeId) -> impl Iterator<Item = &Arc<Partition>> {
        let pairs = self.topics.values().flat_map(|topic| topic.topic.partitions.iter().zip(&topic.replicas));
        pairs.filter(move |(state, _)| state.leader == Some(leader)).filter_map(|(_, replica)| replica.as_ref())
    }
}

impl LocalTopic {
    pub fn replica(&self, index: i32) -> Option<&Arc<Partition>> {
        self.replicas.get(usize::try_from(index).ok()?)?.as_ref()
    }

    /// The replica that a client's request is meant for. One that does not lead may be busy truncating, so the request
    /// is turned away without its lock.
    pub fn serving(&self, index: i32) -> Result<&Arc<Partition>, PartitionError> {
        let state = self.topic.partition(index).ok_or(PartitionError::UnknownTopicOrPartition)?;
        self.replica(index).filter(|replica| state.leader == Some(replica.broker())).ok_or(PartitionError::NotLeader)
    }
}
