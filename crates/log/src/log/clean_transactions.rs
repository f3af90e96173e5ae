//! Decides what compaction does with the batches and markers of transactions.
//!
//! Aborted records go. A marker stays for as long as any batch of its transaction does, even an empty one, because a
//! replica that copies the log would otherwise find that transaction open. After that it is treated as a tombstone.

use std::collections::BTreeMap;
use std::ops::Range;

use highwater_metadata::{Offset, ProducerId, Timestamp};
use highwater_wire::batch::Batch;
use rustc_hash::FxHashSet;

use super::transactions::aborted_in;
use crate::ReadError;
use crate::cursor::{BatchInfo, BatchKind};
use crate::segment::Segment;

/// The aborted transactions are looked up for this many offsets at a time, which bounds their memory.
const WINDOW_OFFSETS: i64 = 1 << 16;

/// Tells which batches are aborted, for a pass that mostly moves forward.
pub(super) struct AbortedBatches<'a> {
    segments: &'a [Segment],
    window: Range<Offset>,
    /// The first offset of each aborted transaction that overlaps the window, by producer and marker offset.
    aborted: BTreeMap<(ProducerId, Offset), Offset>,
}

/// Tracks which markers are still needed, for a pass that visits every batch in order.
#[derive(Clone, Debug, Default)]
pub(super) struct MarkerRetention {
    /// The producers of whose current transaction a batch has been kept.
    with_batches: FxHashSet<i64>,
    /// Whether a marker was kept only because its time has not come, so that a later pass must look again.
    pub is_waiting: bool,
}

/// When a marker that is no longer needed may go.
#[derive(Clone, Copy, Debug)]
pub(super) struct MarkerLimits {
    pub now: Timestamp,
    /// The delete horizon for a marker that has just lost its last batch.
    pub horizon: Timestamp,
    pub flushed_by_all: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MarkerAction {
    Keep,
    SetHorizon,
    Remove,
}

impl<'a> AbortedBatches<'a> {
    /// `segments` are all that have an abort index, up to the log end.
    pub fn new(segments: &'a [Segment]) -> Self {
        Self { segments, window: Offset(0)..Offset(0), aborted: BTreeMap::new() }
    }

    pub fn contains(&mut self, batch: &BatchInfo) -> Result<bool, ReadError> {
        let Some(producer) = batch.producer.filter(|_| batch.kind == BatchKind::Transactional) else {
            return Ok(false);
        };
        if !self.window.contains(&batch.base) {
            self.window = batch.base..batch.base + WINDOW_OFFSETS;
            let aborted = aborted_in(self.segments, &self.window)?.into_iter();
            self.aborted = aborted.map(|it| ((it.producer_id, it.marker_offset), it.first_offset)).collect();
        }
        let id = ProducerId(producer.id);
        let next_abort = self.aborted.range((id, batch.base)..=(id, Offset(i64::MAX))).next();
        Ok(next_abort.is_some_and(|(_, &first_offset)| first_offset <= batch.base))
    }
}

impl MarkerRetention {
    /// Call this for each batch that stays in the log.
    pub fn note_kept(&mut self, batch: &BatchInfo) {
        if batch.kind == BatchKind::Transactional {
            self.with_batches.extend(batch.producer.map(|producer| producer.id));
        }
    }

    /// A marker whose batch `must_stay` keeps its record too, because some clients fail on an empty control batch.
    pub fn decide(&mut self, marker: Batch<'_>, must_stay: bool, limits: MarkerLimits) -> MarkerAction {
        if self.with_batches.remove(&marker.producer_id()) || must_stay {
            return MarkerAction::Keep;
        }
        let action = match marker.delete_horizon().map(Timestamp) {
            Some(horizon) if horizon <= limits.now && marker.next_offset() <= limits.flushed_by_all.0 => {
                return MarkerAction::Remove;
            }
            Some(horizon) if horizon <= limits.horizon => MarkerAction::Keep,
            _ => MarkerAction::SetHorizon,
        };
        self.is_waiting = true;
        action
    }
}
