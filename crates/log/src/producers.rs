//! What a log remembers of idempotent producers: each one's epoch and last five batches.

use std::collections::BTreeMap;

use highwater_metadata::{Offset, ProducerId, Timestamp};
use highwater_wire::batch::Producer;
use serde::{Deserialize, Serialize};

use crate::SequenceError;
use crate::cursor::BatchInfo;

/// As many as a producer may have in flight.
const REMEMBERED_BATCHES: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Producers(BTreeMap<ProducerId, ProducerState>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProducerState {
    epoch: i16,
    /// By the broker's clock.
    last_write: Timestamp,
    /// Oldest first, and never empty.
    batches: Vec<Written>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Written {
    sequence: i32,
    pub base: Offset,
    pub next: Offset,
    pub max_timestamp: i64,
}

/// A producer whose latest batches were cut from the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cutback {
    pub id: ProducerId,
    /// Whether it had displaced earlier batches, and now has none left. It cannot be checked until one is found again.
    pub lost: bool,
}

impl Producers {
    /// Decides on a batch of `count` records. A retry gives the batch as it was first written. `end` is the log's.
    pub fn check(&self, producer: Producer, count: i64, end: Offset) -> Result<Option<Written>, SequenceError> {
        let Producer { id, epoch, base_sequence: found } = producer;
        let producer = ProducerId(id);
        let Some(state) = self.0.get(&producer) else {
            // An unknown producer may start anywhere, since its state may have expired. That cannot have happened in a
            // log that was never written.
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
        match batches.last().map_or(0, Written::next_sequence) {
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
        (state.epoch, state.last_write) = (epoch, now);
        state.batches.push(Written {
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

    /// Forgets the producers that last wrote at or before `time`, and returns how many there were.
    pub fn expire(&mut self, time: Timestamp) -> usize {
        self.0.extract_if(.., |_, state| state.last_write <= time).count()
    }

    /// The base offset of each producer's last batch.
    pub fn last_batches(&self) -> impl Iterator<Item = Offset> {
        self.0.values().filter_map(|state| Some(state.batches.last()?.base))
    }

    /// Forgets the batches past `end`, and returns the producers that may have earlier ones in the log.
    pub fn truncate(&mut self, end: Offset) -> Vec<Cutback> {
        let mut cut = Vec::new();
        self.0.retain(|&id, state| {
            let (before, newcomer) = (state.batches.len(), state.epoch == 0 && state.begins_its_epoch());
            state.batches.retain(|batch| batch.next <= end);
            if state.batches.len() < before && !newcomer {
                cut.push(Cutback { id, lost: before == REMEMBERED_BATCHES && state.batches.is_empty() });
            }
            !state.batches.is_empty()
        });
        cut
    }

    /// Takes what reading the end of the log has shown of a producer, if that is more than is known. Returns whether
    /// reading further back can add nothing.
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

impl Written {
    /// Sequence numbers wrap from the largest to zero.
    fn next_sequence(&self) -> i32 {
        ((i64::from(self.sequence) + (self.next - self.base)) & i64::from(i32::MAX)) as i32
    }
}
