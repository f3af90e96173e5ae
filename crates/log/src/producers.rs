//! The state of idempotent producers: each producer's epoch, its last five batches and its last marker.

use std::collections::BTreeMap;

use highwater_metadata::{Offset, ProducerId, Timestamp};
use highwater_wire::batch::{NO_SEQUENCE, Producer};
use serde::{Deserialize, Serialize};

use crate::SequenceError;
use crate::cursor::{BatchInfo, BatchKind};
use crate::transactions::OpenTransaction;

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
    /// The batches of this epoch, oldest first. There is at least one, unless there is a marker.
    batches: Vec<BatchMetadata>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    last_marker: Option<LastMarker>,
    /// Whether only a marker is known of this epoch, although batches may have come before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_sequence_unknown: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastMarker {
    pub offset: Offset,
    pub producer_epoch: i16,
    /// This is -1 if no coordinator's marker is known.
    pub coordinator_epoch: i32,
}

/// What a log knows of one producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerSummary {
    pub id: ProducerId,
    pub epoch: i16,
    /// The sequence number of its last record, or -1.
    pub last_sequence: i32,
    /// The offset after its last batch in this epoch.
    pub written_up_to: Option<Offset>,
    pub last_write: Timestamp,
    pub last_marker: Option<LastMarker>,
    pub transaction: Option<OpenTransaction>,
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
            let skips_a_batch = found > 0 && end == Offset(0);
            return if skips_a_batch { Err(SequenceError::NotFirst { producer, found }) } else { Ok(None) };
        };
        if epoch < state.epoch {
            return Err(SequenceError::OldEpoch { producer, found: epoch, current: state.epoch });
        }
        if found == NO_SEQUENCE || (state.is_sequence_unknown && epoch == state.epoch) {
            return Ok(None);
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
        let state = self.0.entry(ProducerId(id)).or_insert_with(|| ProducerState {
            epoch,
            last_write: now,
            batches: Vec::with_capacity(REMEMBERED_BATCHES),
            last_marker: None,
            is_sequence_unknown: true,
        });
        if state.epoch != epoch {
            state.batches.clear();
            state.is_sequence_unknown = false;
        }
        state.epoch = epoch;
        state.last_write = now;
        if let BatchKind::Control(marker) = batch.kind {
            let earlier = state.last_marker.map_or(-1, |earlier| earlier.coordinator_epoch);
            let coordinator_epoch = marker.map_or(earlier, |marker| marker.coordinator_epoch);
            state.last_marker = Some(LastMarker { offset: batch.base, producer_epoch: epoch, coordinator_epoch });
            return;
        }
        if state.batches.len() == REMEMBERED_BATCHES {
            state.batches.remove(0);
        }
        state.is_sequence_unknown = false;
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

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = ProducerId> {
        self.0.keys().copied()
    }

    pub fn knows_sequence(&self, id: ProducerId) -> bool {
        self.get(id).is_some_and(|state| !state.is_sequence_unknown)
    }

    pub fn summary(&self, id: ProducerId, transaction: Option<OpenTransaction>) -> Option<ProducerSummary> {
        let state = self.get(id);
        let (epoch, last_write) = state
            .map(|state| (state.epoch, state.last_write))
            .or(transaction.map(|open| (open.producer_epoch, open.began)))?;
        let last = state.and_then(|state| state.batches.last());
        let numbered = last.filter(|last| last.sequence != NO_SEQUENCE);
        Some(ProducerSummary {
            id,
            epoch,
            last_sequence: numbered.map_or(NO_SEQUENCE, |last| last.next_sequence().wrapping_sub(1) & i32::MAX),
            written_up_to: last.map(|last| last.next),
            last_write,
            last_marker: state.and_then(|state| state.last_marker),
            transaction,
        })
    }

    pub fn set(&mut self, id: ProducerId, state: Option<ProducerState>) {
        match state {
            Some(state) => self.0.insert(id, state),
            None => self.0.remove(&id),
        };
    }

    /// Drops the producers that last wrote at or before `time`, except those to `keep`, and returns their number.
    pub fn expire(&mut self, time: Timestamp, keep: impl Fn(ProducerId) -> bool) -> usize {
        self.0.extract_if(.., |&id, state| state.last_write <= time && !keep(id)).count()
    }

    /// Returns the base offsets of each producer's last batch and last marker.
    pub fn last_batches(&self) -> impl Iterator<Item = Offset> {
        self.0.values().flat_map(|state| {
            state
                .batches
                .last()
                .map(|batch| batch.base)
                .into_iter()
                .chain(state.last_marker.map(|marker| marker.offset))
        })
    }

    /// Drops the batches past `end`, and returns the producers that may have earlier batches in the log.
    pub fn truncate(&mut self, end: Offset) -> Vec<TruncatedProducer> {
        let mut cut = Vec::new();
        self.0.retain(|&id, state| {
            let before = state.batches.len();
            let newcomer = state.epoch == 0 && state.begins_its_epoch();
            state.batches.retain(|batch| batch.next <= end);
            let lost_marker = state.last_marker.take_if(|marker| marker.offset >= end).is_some();
            if (state.batches.len() < before && !newcomer) || lost_marker {
                cut.push(TruncatedProducer { id, lost: before == REMEMBERED_BATCHES && state.batches.is_empty() });
            }
            if let Some(marker) = state.last_marker.filter(|_| before > 0 && state.batches.is_empty()) {
                state.epoch = marker.producer_epoch;
                state.is_sequence_unknown = true;
            }
            !state.batches.is_empty() || state.last_marker.is_some()
        });
        cut
    }

    /// Takes a producer's state from `read`, a scan of the log's tail, if that has more batches. Returns whether
    /// scanning further back can add nothing.
    pub fn learn(&mut self, id: ProducerId, read: &Self) -> bool {
        let Some(read) = read.get(id) else { return false };
        let known = self.0.entry(id).or_insert_with(|| read.clone());
        let adds = known.batches.len() < read.batches.len() && known.batches.last() == read.batches.last();
        if adds || (known.is_sequence_unknown && known.epoch <= read.epoch) {
            *known = ProducerState { last_marker: read.last_marker.or(known.last_marker), ..read.clone() };
        }
        known.last_marker = known.last_marker.or(read.last_marker);
        let epoch_is_unused = read.batches.is_empty() && !read.is_sequence_unknown;
        read.batches.len() == REMEMBERED_BATCHES || read.begins_its_epoch() || epoch_is_unused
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
