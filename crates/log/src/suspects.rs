//! The segments in which a read has met something wrong, and which wait for a scrub.

use std::collections::BTreeSet;
use std::task::{Poll, Waker};

use highwater_metadata::{Offset, PartitionId};
use parking_lot::Mutex;

#[derive(Debug, Default)]
pub(crate) struct Suspects(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    segments: BTreeSet<(PartitionId, Offset)>,
    waiter: Option<Waker>,
}

impl Suspects {
    pub fn add(&self, partition: PartitionId, base: Offset) {
        let mut state = self.0.lock();
        state.segments.insert((partition, base));
        state.waiter.take().into_iter().for_each(Waker::wake);
    }

    pub fn take(&self) -> Vec<(PartitionId, Offset)> {
        std::mem::take(&mut self.0.lock().segments).into_iter().collect()
    }

    /// Waits until there are some to take. Only one task may wait.
    pub async fn wait(&self) {
        std::future::poll_fn(|task| {
            let mut state = self.0.lock();
            state.waiter = state.segments.is_empty().then(|| task.waker().clone());
            if state.waiter.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }
}
