//! Runs a fetch's reads of a partition's files. While one hangs, fetches do without that partition's records, so that
//! neither their other partitions nor more threads get stuck behind it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use highwater_metadata::DiskOperation;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::Partition;
use crate::error::PartitionError;

/// A read that has been started.
pub struct ReadJob<T> {
    partition: Arc<Partition>,
    result: oneshot::Receiver<T>,
}

impl Partition {
    /// Runs a read and waits for it, unless an earlier one still hangs.
    pub async fn read_unless_held_up<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, PartitionError> {
        let result =
            if self.abandoned_reads.load(Relaxed) == 0 { (&mut self.read_job(read).result).await.ok() } else { None };
        result.ok_or_else(|| PartitionError::storage("an earlier read of this partition still waits for the disk"))
    }

    pub fn read_job<T: Send + 'static>(self: &Arc<Self>, read: impl FnOnce() -> T + Send + 'static) -> ReadJob<T> {
        let (done, result) = oneshot::channel();
        self.spawn_short_job(
            DiskOperation::Read,
            self.shared.env.clock.now(),
            |_| read(),
            |partition, found| {
                if done.send(found).is_err() {
                    let mut state = partition.state.lock();
                    partition.abandoned_reads.fetch_sub(1, Relaxed);
                    state.fetch_watchers.wake();
                }
            },
        );
        ReadJob { partition: self.clone(), result }
    }
}

impl<T> ReadJob<T> {
    /// Returns `None` if the read has not ended by the deadline.
    pub async fn result_by(mut self, deadline: Instant) -> Option<T> {
        timeout_at(deadline, &mut self.result).await.ok()?.ok()
    }
}

impl<T> Drop for ReadJob<T> {
    fn drop(&mut self) {
        if self.result.is_terminated() {
            return;
        }
        // Under the lock, the job cannot take itself off the count before it is on it.
        let _state = self.partition.state.lock();
        self.result.close();
        if self.result.try_recv().is_err() {
            self.partition.abandoned_reads.fetch_add(1, Relaxed);
        }
    }
}
