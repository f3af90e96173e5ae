//! Creates and removes partition directories for the metadata applier, which waits only briefly for each.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::partition::PartitionShared;

/// A failover may be held up for this long by a change of a directory.
pub const PATIENCE: Duration = Duration::from_millis(500);
/// With this many changes left behind, the whole disk is taken to hang, and no more are begun.
const MAX_UNFINISHED: usize = 8;

/// The topic name and the partition index, which make up a directory's name.
pub type DirectoryName = (Arc<str>, i32);

pub struct DirectoryChanges {
    shared: Arc<PartitionShared>,
    unfinished: Arc<Mutex<BTreeSet<DirectoryName>>>,
    /// Whether this pass has already run out of patience.
    has_waited: bool,
}

enum Outcome<T> {
    Awaited,
    Done(T),
    Abandoned,
}

impl DirectoryChanges {
    pub fn new(shared: Arc<PartitionShared>) -> Self {
        Self { shared, unfinished: Arc::default(), has_waited: false }
    }

    pub fn begin_pass(&mut self) {
        self.has_waited = false;
    }

    pub fn may_change(&self, name: &DirectoryName) -> bool {
        let unfinished = self.unfinished.lock();
        !self.has_waited && unfinished.len() < MAX_UNFINISHED && !unfinished.contains(name)
    }

    /// Runs a change that [may be made](Self::may_change), and returns its result if that comes in time. Otherwise the
    /// result goes to `if_late`, and the applier is then asked for another pass. This blocks.
    pub fn run<T: Send + 'static>(
        &mut self,
        name: DirectoryName,
        change: impl FnOnce() -> T + Send + 'static,
        if_late: impl FnOnce(T) + Send + 'static,
    ) -> Option<T> {
        self.unfinished.lock().insert(name.clone());
        let outcome = Arc::new(Mutex::new(Outcome::Awaited));
        let job = {
            let outcome = outcome.clone();
            let unfinished = self.unfinished.clone();
            let shared = self.shared.clone();
            move || {
                let result = change();
                let mut outcome = outcome.lock();
                if let Outcome::Abandoned = *outcome {
                    if_late(result);
                    unfinished.lock().remove(&name);
                    shared.applier.due.notify_one();
                } else {
                    *outcome = Outcome::Done(result);
                    unfinished.lock().remove(&name);
                }
            }
        };
        self.shared.env.threads.run_disk_job(Box::new(job), PATIENCE);
        if let Outcome::Done(result) = std::mem::replace(&mut *outcome.lock(), Outcome::Abandoned) {
            return Some(result);
        }
        self.has_waited = true;
        None
    }
}
