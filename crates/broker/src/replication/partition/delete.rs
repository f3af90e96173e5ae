//! A leader's side of DeleteRecords.

use std::sync::Arc;

use highwater_metadata::{LeaderEpoch, Offset};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{Isolation, Partition, PartitionState};
use crate::error::PartitionError;

/// A log start that the leader of `epoch` has raised, and that the ISR has yet to make durable.
pub struct Deletion {
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    start: Offset,
}

impl Partition {
    /// Raises the log start offset to `before`, or to the high watermark if that is `None`. `is_allowed` says whether
    /// the topic's `cleanup.policy` includes `delete`.
    pub fn delete_records(
        self: &Arc<Self>,
        before: Option<Offset>,
        is_allowed: bool,
    ) -> Result<Deletion, PartitionError> {
        self.update(|state, _| {
            let epoch = state.check_leader(None)?;
            if !is_allowed {
                return Err(PartitionError::CompactedOnly);
            }
            let start = match before {
                None => state.latest_offset(Isolation::ReadUncommitted)?,
                Some(start) if (Offset(0)..=state.replica.high_watermark()).contains(&start) => start,
                // A new leader cannot tell yet whether the offset is committed.
                Some(_) => {
                    return state.latest_offset(Isolation::ReadUncommitted).and(Err(PartitionError::OffsetOutOfRange));
                }
            };
            state.log.advance_start(start);
            // Deleting records is one way out of a full disk.
            self.start_flush_on_full_disk(state);
            Ok(Deletion { partition: self.clone(), epoch, start })
        })
    }
}

impl Deletion {
    /// Waits until every member of the ISR has the new log start on disk, and returns the low watermark.
    pub async fn finish(self, deadline: Instant) -> Result<Offset, PartitionError> {
        let watcher = Arc::new(Notify::new());
        loop {
            let outcome = self.partition.update(|state, _| {
                state.watch(&watcher);
                self.outcome(state)
            });
            match outcome {
                Some(outcome) => return outcome,
                None => timeout_at(deadline, watcher.notified()).await.map_err(|_| PartitionError::TimedOut)?,
            }
        }
    }

    fn outcome(&self, state: &PartitionState) -> Option<Result<Offset, PartitionError>> {
        if state.replica.leads() != Some(self.epoch) {
            return Some(Err(PartitionError::NotLeader));
        }
        let low_watermark = state.replica.low_watermark().filter(|reached| *reached >= self.start)?;
        // Below the minimum, replicas outside the ISR may be elected too, and they still have the records.
        let is_final = state.replica.state().has_min_isr();
        Some(if is_final { Ok(low_watermark) } else { Err(PartitionError::NotEnoughReplicasAfterAppend) })
    }
}
