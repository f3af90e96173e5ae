//! Offsets that are committed in transactions. They are pending until their producer's marker applies or drops them.
//!
//! Of two commits for one partition the later record wins, whichever takes effect last. Compaction keeps that one too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use highwater_metadata::{MonotonicTime, ProducerId};
use highwater_wire::batch::Marker;

use super::group::Group;
use super::memory::pending_offset_bytes;
use super::{CommittedOffset, GroupId, TopicName};
use crate::coordinator::ConnectionId;
use crate::replica::transactions::ProducerIdAndEpoch;

/// A producer without pending offsets is forgotten after this time. No request is delayed for so long.
const PRODUCER_RETENTION: Duration = Duration::from_secs(15 * 60);

/// A group's pending offsets. Those of one partition are in the order of their records.
pub type PendingOffsets = BTreeMap<(TopicName, i32), Vec<PendingOffset>>;

#[derive(Debug)]
pub struct PendingOffset {
    producer: ProducerId,
    offset: CommittedOffset,
    /// Whether a later record for the partition has taken effect.
    is_superseded: bool,
}

/// The producers that commit offsets of this shard's groups.
#[derive(Debug, Default)]
pub struct TransactionalProducers(BTreeMap<ProducerId, TransactionalProducer>);

#[derive(Debug, Default)]
struct TransactionalProducer {
    epoch: i16,
    /// The newest connection that it has used in this epoch.
    connection: ConnectionId,
    last_used: MonotonicTime,
    /// The groups in which it has pending offsets.
    groups: BTreeSet<GroupId>,
}

impl TransactionalProducers {
    /// Records a request, and returns false if the producer has abandoned its connection. The log rejects an old epoch.
    pub fn admit(&mut self, producer: ProducerIdAndEpoch, connection: ConnectionId, now: MonotonicTime) -> bool {
        let known = self.entry(producer);
        known.last_used = now;
        producer.epoch < known.epoch || known.connection.advance_to(connection)
    }

    pub fn add_group(&mut self, producer: ProducerIdAndEpoch, group: &GroupId) {
        self.entry(producer).groups.insert(group.clone());
    }

    /// Returns the groups in which a marker ends pending offsets.
    pub fn take_groups(&mut self, marker: &Marker) -> BTreeSet<GroupId> {
        let known = self.0.get_mut(&ProducerId(marker.producer_id));
        known.map(|known| std::mem::take(&mut known.groups)).unwrap_or_default()
    }

    /// Treats every connection before `first_connection` as abandoned, since the last coordinator may have served a
    /// newer one.
    pub fn take_over(&mut self, first_connection: ConnectionId, now: MonotonicTime) {
        for producer in self.0.values_mut() {
            producer.connection = first_connection;
            producer.last_used = now;
        }
    }

    pub fn expire(&mut self, now: MonotonicTime) {
        self.0.retain(|_, producer| !producer.groups.is_empty() || now < producer.last_used + PRODUCER_RETENTION);
    }

    fn entry(&mut self, producer: ProducerIdAndEpoch) -> &mut TransactionalProducer {
        let known = self.0.entry(producer.id).or_default();
        if producer.epoch > known.epoch {
            known.epoch = producer.epoch;
            known.connection = ConnectionId::default();
        }
        known
    }
}

impl Group {
    pub fn add_pending_offset(&mut self, key: (TopicName, i32), producer: ProducerId, offset: CommittedOffset) {
        let pending = self.pending_offsets.entry(key).or_default();
        if let Some(index) = pending.iter().position(|earlier| earlier.producer == producer) {
            self.offset_bytes -= pending_offset_bytes(&pending.remove(index).offset.position);
        }
        self.offset_bytes += pending_offset_bytes(&offset.position);
        pending.push(PendingOffset { producer, offset, is_superseded: false });
    }

    /// Call this when a record outside any transaction has taken effect.
    pub fn supersede_pending_offsets(&mut self, key: &(TopicName, i32)) {
        self.pending_offsets.get_mut(key).into_iter().flatten().for_each(|pending| pending.is_superseded = true);
    }

    pub fn end_transaction(&mut self, marker: &Marker) {
        for (key, mut pending) in std::mem::take(&mut self.pending_offsets) {
            if let Some(index) = pending.iter().position(|it| it.producer.0 == marker.producer_id) {
                let ended = pending.remove(index);
                self.offset_bytes -= pending_offset_bytes(&ended.offset.position);
                if marker.committed && !ended.is_superseded {
                    pending[..index].iter_mut().for_each(|earlier| earlier.is_superseded = true);
                    self.set_offset(key.clone(), Some(ended.offset));
                }
            }
            if !pending.is_empty() {
                self.pending_offsets.insert(key, pending);
            }
        }
    }
}
