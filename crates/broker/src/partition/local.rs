//! Reads and writes for a part of the broker that keeps its state in a partition. Each is tied to one leader epoch, so
//! that state from an earlier term of leadership cannot get into the log of a later one.

use std::sync::Arc;

use highwater_log::Slice;
use highwater_metadata::{LeaderEpoch, Offset};
use highwater_wire::batch::ValidBatch;
use tokio::sync::Notify;

use super::{Acks, Partition};
use crate::error::PartitionError;

impl Partition {
    /// Appends on the terms of acks=all, and returns the offset that the high watermark has to reach.
    pub fn append_in(self: &Arc<Self>, epoch: LeaderEpoch, batch: ValidBatch) -> Result<Offset, PartitionError> {
        self.update(|state, now| {
            state.check_leader(Some(epoch))?;
            let mut results = Vec::new();
            self.append_locked(state, vec![batch], Acks::All, now, &mut results)?;
            results.into_iter().try_for_each(|result| result.map(drop))?;
            Ok(state.log.end())
        })
    }

    /// `watcher` is notified once, when the high watermark moves or the epoch ends.
    pub fn high_watermark_in(
        &self,
        epoch: LeaderEpoch,
        watcher: Option<&Arc<Notify>>,
    ) -> Result<Offset, PartitionError> {
        let mut state = self.state.lock();
        state.check_leader(Some(epoch))?;
        if let Some(watcher) = watcher {
            state.watch(watcher);
        }
        Ok(state.replica.high_watermark())
    }

    /// Finds batches up to the log's end, committed or not.
    pub fn read_in(&self, epoch: LeaderEpoch, from: Offset, max_bytes: usize) -> Result<Option<Slice>, PartitionError> {
        let state = self.state.lock();
        state.check_leader(Some(epoch))?;
        let end = state.log.end();
        if from >= end {
            return Ok(None);
        }
        state.log.read(from, end, max_bytes, true).map_err(PartitionError::storage)
    }
}
