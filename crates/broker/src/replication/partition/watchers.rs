//! How a partition tells fetch sessions that it has changed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// The partitions of one session that have changed since they were read, by the numbers that the session gave them.
#[derive(Default)]
pub struct ChangedPartitions {
    numbers: Mutex<Vec<u32>>,
    added: Notify,
}

/// One session's interest in one partition. A read registers it, and the partition's next change reports it, whether or
/// not a request is waiting. So a session that does not fetch costs the partition one report at most.
pub struct FetchWatcher {
    changed: Arc<ChangedPartitions>,
    number: u32,
    /// This changes only under the partition's lock.
    is_registered: AtomicBool,
}

/// The watchers of one partition.
#[derive(Default)]
pub(super) struct FetchWatchers(Vec<Weak<FetchWatcher>>);

impl ChangedPartitions {
    pub fn take(&self) -> Vec<u32> {
        std::mem::take(&mut self.numbers.lock())
    }

    /// Waits until there is something to take. This is safe to cancel.
    pub async fn wait(&self) {
        while self.numbers.lock().is_empty() {
            self.added.notified().await;
        }
    }
}

impl FetchWatcher {
    pub fn new(changed: &Arc<ChangedPartitions>, number: u32) -> Arc<Self> {
        Arc::new(Self { changed: changed.clone(), number, is_registered: AtomicBool::new(false) })
    }
}

impl FetchWatchers {
    pub fn register(&mut self, watcher: &Arc<FetchWatcher>) {
        if watcher.is_registered.swap(true, Ordering::Relaxed) {
            return;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|watcher| watcher.strong_count() > 0);
        }
        self.0.push(Arc::downgrade(watcher));
    }

    pub fn wake(&mut self) {
        for watcher in self.0.drain(..).filter_map(|watcher| watcher.upgrade()) {
            watcher.is_registered.store(false, Ordering::Relaxed);
            watcher.changed.numbers.lock().push(watcher.number);
            watcher.changed.added.notify_one();
        }
    }
}
