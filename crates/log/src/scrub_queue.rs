//! The queue of segments that wait for a scrub because a read found a problem in them.

use std::collections::BTreeSet;

use highwater_metadata::{Offset, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(crate) struct ScrubQueue {
    segments: Mutex<BTreeSet<(PartitionId, Offset)>>,
    added: Notify,
}

impl ScrubQueue {
    pub fn add(&self, partition: PartitionId, base: Offset) {
        self.segments.lock().insert((partition, base));
        self.added.notify_one();
    }

    pub fn take(&self) -> Vec<(PartitionId, Offset)> {
        std::mem::take(&mut *self.segments.lock()).into_iter().collect()
    }

    /// Waits until the queue is not empty. Only one task may wait.
    pub async fn wait(&self) {
        while self.segments.lock().is_empty() {
            self.added.notified().await;
        }
    }
}
