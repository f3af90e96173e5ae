//! The runtime of a coordinator, which keeps its state in the partitions of an internal topic.
//!
//! A key, such as a group id, picks a partition, and the leader of that partition runs a [`Shard`] for it. The runtime
//! loads each shard, writes its batches, and drops it when the leader epoch ends. It does not know what the state
//! means.

pub mod codec;
pub mod compact;
mod connections;
mod leadership;
mod runner;
mod shard;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use highwater_env::Env;
use highwater_metadata::{NodeId, Topic};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;

pub use self::connections::{ConnectionId, ConnectionIds};
pub use self::leadership::LeadershipCheck;
pub use self::shard::{Now, PendingReplies, Reply, RequestId, Shard, ShardBatch, ShardHandle};
use crate::replication::{BrokerSnapshot, PartitionWriter, Snapshots};

pub struct CoordinatorRuntime<S: Shard> {
    node_id: NodeId,
    env: Env,
    snapshots: Snapshots,
    shared: Arc<S::Shared>,
    /// The latest shard of each partition index. Its epoch may have ended.
    shards: Mutex<BTreeMap<i32, ShardHandle<S>>>,
}

impl<S: Shard> CoordinatorRuntime<S> {
    pub fn new(node_id: NodeId, env: Env, snapshots: Snapshots, shared: Arc<S::Shared>) -> Self {
        Self { node_id, env, snapshots, shared, shards: Mutex::default() }
    }

    /// Starts a shard as soon as this broker leads its partition, so that its timers run without any request.
    pub async fn run(&self) {
        let mut snapshot_updates = self.snapshots.subscribe();
        loop {
            self.shards();
            _ = snapshot_updates.changed().await;
        }
    }

    /// Returns the shard that `key` belongs to, if it is on this broker.
    pub fn shard_for(&self, key: &str) -> Option<ShardHandle<S>> {
        let snapshot = self.snapshots.current();
        self.shard(&snapshot, partition_for(key, snapshot.image.topic_named(S::TOPIC)?))
    }

    /// Returns the shard of a partition, if it is on this broker.
    pub fn shard_at(&self, index: i32) -> Option<ShardHandle<S>> {
        self.shard(&self.snapshots.current(), index)
    }

    /// Sends a command to the shard of each partition, and returns their lists. A partition that this broker leads is
    /// never left out without an error.
    pub async fn list<T>(&self, command: impl Fn(Reply<Vec<T>>) -> S::Command) -> Vec<Result<Vec<T>, ResponseError>> {
        let command = &command;
        let lists = (0..).zip(self.shards_by_partition()).map(|(index, shard)| async move {
            if let Some(shard) = shard {
                match shard.request(command).await {
                    Err(ResponseError::NotCoordinator) => {}
                    list => return list,
                }
            }
            if self.is_leader(index) { Err(ResponseError::CoordinatorLoadInProgress) } else { Ok(Vec::new()) }
        });
        join_all(lists).await
    }

    /// Returns the shards on this broker.
    pub fn shards(&self) -> Vec<ShardHandle<S>> {
        self.shards_by_partition().into_iter().flatten().collect()
    }

    /// Returns an entry for every partition of the topic, with its shard if that is on this broker.
    fn shards_by_partition(&self) -> Vec<Option<ShardHandle<S>>> {
        let snapshot = self.snapshots.current();
        let count = snapshot.image.topic_named(S::TOPIC).map_or(0, |topic| topic.partitions.len());
        (0..count as i32).map(|index| self.shard(&snapshot, index)).collect()
    }

    /// Returns whether the metadata names this broker as the leader of a partition of the topic.
    fn is_leader(&self, index: i32) -> bool {
        let snapshot = self.snapshots.current();
        snapshot.image.topic_named(S::TOPIC).and_then(|topic| topic.partition(index)?.leader) == Some(self.node_id)
    }

    /// Returns the partition's shard if this broker leads it, and starts a new one if the leader epoch is new or
    /// a failed write has ended the last one.
    fn shard(&self, snapshot: &BrokerSnapshot, index: i32) -> Option<ShardHandle<S>> {
        let topic = snapshot.topic_named(S::TOPIC).ok()?;
        let epoch = topic.topic.partition(index).filter(|state| state.leader == Some(self.node_id))?.leader_epoch;
        let partition = topic.replica(index)?;
        let mut shards = self.shards.lock();
        if let Some(shard) = shards.get(&index).filter(|shard| shard.serves(partition.id, epoch)) {
            return Some(shard.clone());
        }
        // A replica is never behind a snapshot. So a caller with an outdated snapshot cannot displace a newer shard.
        let writer = PartitionWriter::new(partition, epoch).ok()?;
        let shard = runner::start(&self.env, self.snapshots.clone(), self.shared.clone(), writer);
        shards.insert(index, shard.clone());
        Some(shard)
    }
}

/// Picks the partition as Kafka does, by Java's hash of the key, so that tools which compute it find the same one.
pub fn partition_for(key: &str, topic: &Topic) -> i32 {
    java_hash(key).checked_abs().unwrap_or(0) % topic.partitions.len() as i32
}

fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}
