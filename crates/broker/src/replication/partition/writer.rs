//! Reads and writes for a coordinator, which keeps its state in a partition.

use std::ops::Range;
use std::sync::Arc;

use highwater_log::Slice;
use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::{Marker, ValidBatch};
use tokio::sync::Notify;

use super::{Acks, Partition};
use crate::error::PartitionError;
use crate::replica::transactions::Verification;

/// One partition in one leader epoch. Every operation fails once the epoch has ended, so state from an earlier
/// leadership cannot get into the log of a later one.
#[derive(Clone)]
pub struct PartitionWriter {
    pub partition: Arc<Partition>,
    pub epoch: LeaderEpoch,
}

impl PartitionWriter {
    /// Appends on the terms of acks=all, and returns the offset that the high watermark has to reach.
    pub fn append(&self, batch: ValidBatch, verification: Option<Verification>) -> Result<Offset, PartitionError> {
        self.partition.update(|state, now| {
            state.check_leader(Some(self.epoch))?;
            self.partition.admit_transactional(state, std::slice::from_ref(&batch), verification, now)?;
            self.partition.append_one(state, batch, Acks::All, now)?;
            Ok(state.log.end())
        })
    }

    /// `watcher` is notified once, when the high watermark moves or the epoch ends.
    pub fn high_watermark(&self, watcher: Option<&Arc<Notify>>) -> Result<Offset, PartitionError> {
        self.partition.high_watermark(self.epoch, watcher)
    }

    /// Returns the markers below the high watermark that have ended a transaction since the last call.
    pub fn take_markers(&self, high_watermark: Offset) -> Vec<(Offset, Marker)> {
        let mut state = self.partition.state.lock();
        if state.replica.leads() != Some(self.epoch) {
            return Vec::new();
        }
        std::iter::from_fn(|| state.markers.pop_front_if(|(offset, _)| *offset < high_watermark)).collect()
    }

    /// Finds batches in a range, committed or not.
    pub fn read(&self, range: Range<Offset>, max_bytes: usize) -> Result<Option<Slice>, PartitionError> {
        let state = self.partition.state.lock();
        state.check_leader(Some(self.epoch))?;
        if range.is_empty() {
            return Ok(None);
        }
        state.log.read(range.start, range.end, max_bytes, true).map_err(PartitionError::storage)
    }
}
