//! Reads and writes for a coordinator, which keeps its state in a partition.

use std::sync::Arc;

use highwater_log::Slice;
use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::ValidBatch;
use tokio::sync::Notify;

use super::{Acks, Partition};
use crate::error::PartitionError;

/// One partition in one leader epoch. Every operation fails once the epoch has ended, so state from an earlier
/// leadership cannot get into the log of a later one.
#[derive(Clone)]
pub struct PartitionWriter {
    pub partition: Arc<Partition>,
    pub epoch: LeaderEpoch,
}

impl PartitionWriter {
    /// Appends on the terms of acks=all, and returns the offset that the high watermark has to reach.
    pub fn append(&self, batch: ValidBatch) -> Result<Offset, PartitionError> {
        self.partition.update(|state, now| {
            state.check_leader(Some(self.epoch))?;
            let mut results = Vec::new();
            self.partition.append_locked(state, vec![batch], Acks::All, now, &mut results)?;
            results.into_iter().try_for_each(|result| result.map(drop))?;
            Ok(state.log.end())
        })
    }

    /// `watcher` is notified once, when the high watermark moves or the epoch ends.
    pub fn high_watermark(&self, watcher: Option<&Arc<Notify>>) -> Result<Offset, PartitionError> {
        let mut state = self.partition.state.lock();
        state.check_leader(Some(self.epoch))?;
        if let Some(watcher) = watcher {
            state.watch(watcher);
        }
        Ok(state.replica.high_watermark())
    }

    /// Finds batches up to the log end, committed or not.
    pub fn read(&self, from: Offset, max_bytes: usize) -> Result<Option<Slice>, PartitionError> {
        let state = self.partition.state.lock();
        state.check_leader(Some(self.epoch))?;
        let end = state.log.end();
        if from >= end {
            return Ok(None);
        }
        state.log.read(from, end, max_bytes, true).map_err(PartitionError::storage)
    }
}
