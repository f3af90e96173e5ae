//! Keeps an idempotent producer's second batch from overtaking its first.
//!
//! A log lets a producer that it does not know start at any sequence number, since the producer's state may have
//! expired. So if the first batch is turned away just before this broker becomes able to take it, the second, already
//! under way, would be stored, and the retry of the first would be out of order for good. On one connection that order
//! is known, and the second batch gets the same answer as the first.

use std::collections::HashMap;
use std::time::Duration;

use highwater_metadata::{ProducerId, Topic};
use highwater_wire::batch::Producer;
use tokio::time::Instant;

use crate::error::PartitionError;
use crate::partition::Partition;

/// By then the batches that were under way have arrived.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 4096;
/// With a topic's name of the greatest length.
const ENTRY_BYTES: usize = 400;

/// The first batches that one connection has had turned away, by producer id, epoch, topic and partition.
#[derive(Default)]
pub struct FirstBatches(HashMap<(i64, i16, String, i32), (PartitionError, Instant)>);

impl FirstBatches {
    pub fn bytes(&self) -> usize {
        self.0.capacity() * ENTRY_BYTES
    }

    pub fn on_refused(&mut self, producer: Option<Producer>, topic: &str, index: i32, error: &PartitionError) {
        use PartitionError::{NotEnoughReplicas, NotLeader, Storage, UnknownTopicOrPartition};
        let Some(producer) = producer.filter(|producer| producer.base_sequence == 0) else { return };
        if matches!(error, UnknownTopicOrPartition | NotLeader | NotEnoughReplicas | Storage(_))
            && topic.len() <= Topic::LONGEST_NAME
        {
            if self.0.len() == self.0.capacity() {
                self.0.retain(|_, (_, refused)| refused.elapsed() < REMEMBERED_FOR);
            }
            if self.0.len() < MAX_REMEMBERED {
                self.0.insert((producer.id, producer.epoch, topic.to_owned(), index), (error.clone(), Instant::now()));
            }
        }
    }

    pub fn admit(&mut self, producer: Option<Producer>, partition: &Partition) -> Result<(), PartitionError> {
        let Some(producer) = producer.filter(|_| !self.0.is_empty()) else { return Ok(()) };
        let key = (producer.id, producer.epoch, partition.topic.to_string(), partition.id.index);
        let Some((error, refused)) = self.0.get(&key) else { return Ok(()) };
        // The first batch may have gone to another leader since, and reached this log from there.
        let is_known = || partition.inspect(|state| state.log.knows_producer(ProducerId(producer.id)));
        if producer.base_sequence != 0 && refused.elapsed() < REMEMBERED_FOR && !is_known() {
            return Err(error.clone());
        }
        self.0.remove(&key);
        Ok(())
    }
}
