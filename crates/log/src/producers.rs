//! The state of idempotent producers: each producer's epoch and its last five batches.

use std::collections::BTreeMap;

use highwater_metadata::{Offset, ProducerId, Timestamp};
use highwater_wire::batch::Producer;
use serde::{Deserialize, Serialize};

use crate::SequenceError;
use crate::cursor::BatchInfo;

/// This matches the number of requests that an idempotent producer may have in flight.
const REMEMBERED_BATCHES: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct ProducerStateManager(BTreeMap<ProducerId, ProducerState>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProducerState {
    epoch: i16,
    /// This time comes from the broker's clock.
    last_write: Timestamp,
    /// There is at least one batch, and the oldest comes first.
    batches: Vec<BatchMetadata>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BatchMetadata {
    sequence: i32,
    pub base: Offset,
    pub next: Offset,
    pub max_timestamp: i64,
}

/// A producer whose latest batches were truncated from the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TruncatedProducer {
    pub id: ProducerId,
    /// Whether all its cached batches are gone although it may have earlier ones. Its sequence numbers cannot be
    /// checked until one is found in the log.
    pub lost: bool,
}

impl ProducerStateManager {
    /// Checks the epoch and the sequence number of a batch of `count` records. For a duplicate, this returns the
    /// original batch. `end` is the log end offset.
    pub fn check(&self, producer: Producer, count: i64, end: Offset) -> Result<Option<BatchMetadata>, SequenceError> {
        let Producer { id, epoch, base_sequence: found } = producer;
        let producer = ProducerId(id);
        let Some(state) = self.0.get(&producer) else {
            // An unknown producer may start at any sequence number, because its state may have expired. That cannot
            // have happened in a log that was never written.
            let skips_a_batch = found != 0 && end == Offset(0);
            return if skips_a_batch { Err(SequenceError::NotFirst { producer, found }) } else { Ok(None) };
        };
        if epoch < state.epoch {
            return Err(SequenceError::OldEpoch { producer, found: epoch, current: state.epoch });
        }
        let batches = if epoch == state.epoch { &state.batches[..] } else { &[] };
        if let Some(original) = batches.iter().find(|batch| batch.sequence == found && batch.next - batch.base == count)
        {
            return Ok(Some(*original));
        }
        match batches.last().map_or(0, BatchMetadata::next_sequence) {
            expected if expected == found => Ok(None),
            expected => Err(SequenceError::OutOfOrder { producer, found, expected }),
        }
    }

    pub fn note_batch(&mut self, batch: &BatchInfo, now: Timestamp) {
        let Some(Producer { id, epoch, base_sequence: sequence }) = batch.producer else { return };
        let fresh = || ProducerState { epoch, last_write: now, batches: Vec::with_capacity(REMEMBERED_BATCHES) };
        let state = self.0.entry(ProducerId(id)).or_insert_with(fresh);
        if state.epoch != epoch {
            state.batches.clear();
        } else if state.batches.len() == REMEMBERED_BATCHES {
            state.batches.remove(0);
        }
        state.epoch = epoch;
        state.last_write = now;
        state.batches.push(BatchMetadata {
            sequence,
            base: batch.base,
            next: batch.next,
            max_timestamp: batch.max_timestamp,
        });
    }

    pub fn get(&self, id: ProducerId) -> Option<&ProducerState> {
        self.0.get(&id)
    }

    pub fn set(&mut self, id: ProducerId, state: Option<ProducerState>) {
        match state {
            Some(state) => self.0.insert(id, state),
            None => self.0.remove(&id),
        };
    }

    /// Drops the producers that last wrote at or before `time`, and returns their number.
    pub fn expire(&mut self, time: Timestamp) -> usize {
        self.0.extract_if(.., |_, state| state.last_write <= time).count()
    }

    /// Returns the base offset of each producer's last batch.
    pub fn last_batches(&self) -> impl Iterator<Item = Offset> {
        self.0.values().filter_map(|state| Some(state.batches.last()?.base))
    }

    /// Drops the batches past `end`, and returns the producers that may have earlier batches in the log.
    pub fn truncate(&mut self, end: Offset) -> Vec<TruncatedProducer> {
        let mut cut = Vec::new();
        self.0.retain(|&id, state| {
            let before = state.batches.len();
            let newcomer = state.epoch == 0 && state.begins_its_epoch();
            state.batches.retain(|batch| batch.next <= end);
            if state.batches.len() < before && !newcomer {
                cut.push(TruncatedProducer { id, lost: before == REMEMBERED_BATCHES && state.batches.is_empty() });
            }
            !state.batches.is_empty()
        });
        cut
    }

    /// Takes a producer's state from `read`, a scan of the log's tail, if that has more batches. Returns whether
    /// scanning further back can add nothing.
    pub fn learn(&mut self, id: ProducerId, read: &Self) -> bool {
        let Some(read) = read.get(id) else { return false };
        let adds = |known: &ProducerState| {
            known.batches.len() < read.batches.len() && known.batches.last() == read.batches.last()
        };
        if self.get(id).is_none_or(adds) {
            self.0.insert(id, read.clone());
        }
        read.batches.len() == REMEMBERED_BATCHES || read.begins_its_epoch()
    }
}

impl ProducerState {
    fn begins_its_epoch(&self) -> bool {
        self.batches.first().is_some_and(|batch| batch.sequence == 0)
    }
}

impl BatchMetadata {
    /// Returns the sequence number that follows this batch. Sequence numbers wrap from `i32::MAX` to zero.
    fn next_sequence(&self) -> i32 {
        ((i64::from(self.sequence) + (self.next - self.base)) & i64::from(i32::MAX)) as i32
    }
}
