//! Reads and writes for a coordinator, which keeps its state in a partition.

use std::ops::Range;
use std::sync::Arc;

use highwater_log::Slice;
use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::{Marker, ValidBatch};
use tokio::sync::Notify;

use super::{Acks, Partition, PartitionState};
use crate::error::PartitionError;
use crate::replica::transactions::Verification;

/// One partition in one leader epoch. Every operation fails once the epoch has ended, so state from an earlier
/// leadership cannot get into the log of a later one. The same holds after a failed write, since the offsets that
/// [`append`](Self::append) had returned may go to other records.
#[derive(Clone)]
pub struct PartitionWriter {
    pub partition: Arc<Partition>,
    pub epoch: LeaderEpoch,
    failed_writes: u32,
}

impl PartitionWriter {
    /// Fails unless the replica leads in `epoch`.
    pub fn new(partition: &Arc<Partition>, epoch: LeaderEpoch) -> Result<Self, PartitionError> {
        let failed_writes = partition.inspect(|state| state.check_leader(Some(epoch)).map(|_| state.failed_writes))?;
        Ok(Self { partition: partition.clone(), epoch, failed_writes })
    }

    /// Appends on the terms of acks=all, and returns the offset that the high watermark has to reach.
    pub fn append(&self, batch: ValidBatch, verification: Option<Verification>) -> Result<Offset, PartitionError> {
        self.partition.update(|state, now| {
            self.check(state)?;
            self.partition.admit_transactional(state, std::slice::from_ref(&batch), verification, now)?;
            self.partition.append_one(state, batch, Acks::All, now)?;
            Ok(state.log.staged_end())
        })
    }

    /// `watcher` is notified once, when the high watermark moves or the epoch ends.
    pub fn high_watermark(&self, watcher: Option<&Arc<Notify>>) -> Result<Offset, PartitionError> {
        let high_watermark = self.partition.high_watermark(self.epoch, watcher)?;
        self.partition.inspect(|state| self.check(state)).map(|()| high_watermark)
    }

    /// Returns the markers below the high watermark that have ended a transaction since the last call.
    pub fn take_markers(&self, high_watermark: Offset) -> Vec<(Offset, Marker)> {
        let mut state = self.partition.state.lock();
        if self.check(&state).is_err() {
            return Vec::new();
        }
        std::iter::from_fn(|| state.markers.pop_front_if(|(offset, _)| *offset < high_watermark)).collect()
    }

    /// Finds batches in a range, committed or not. This blocks.
    pub fn read(&self, range: Range<Offset>, max_bytes: usize) -> Result<Option<Slice>, PartitionError> {
        self.partition.inspect(|state| self.check(state))?;
        if range.is_empty() {
            return Ok(None);
        }
        self.partition.read_snapshot(self.epoch, range.start, |log| log.read(range.start, range.end, max_bytes, true))
    }

    fn check(&self, state: &PartitionState) -> Result<(), PartitionError> {
        state.check_leader(Some(self.epoch))?;
        if state.failed_writes == self.failed_writes { Ok(()) } else { Err(PartitionError::NotLeader) }
    }
}
