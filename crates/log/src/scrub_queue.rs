//! The queue of segments that wait for a scrub because a read found a problem in them.

use std::collections::BTreeSet;
use std::task::{Poll, Waker};

use highwater_metadata::{Offset, PartitionId};
use parking_lot::Mutex;

#[derive(Debug, Default)]
pub(crate) struct ScrubQueue(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    segments: BTreeSet<(PartitionId, Offset)>,
    waiter: Option<Waker>,
}

impl ScrubQueue {
    pub fn add(&self, partition: PartitionId, base: Offset) {
        let mut state = self.0.lock();
        state.segments.insert((partition, base));
        state.waiter.take().into_iter().for_each(Waker::wake);
    }

    pub fn take(&self) -> Vec<(PartitionId, Offset)> {
        std::mem::take(&mut self.0.lock().segments).into_iter().collect()
    }

    /// Waits until the queue is not empty. Only one task may wait.
    pub async fn wait(&self) {
        std::future::poll_fn(|task| {
            let mut state = self.0.lock();
            state.waiter = state.segments.is_empty().then(|| task.waker().clone());
            if state.waiter.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }
}
