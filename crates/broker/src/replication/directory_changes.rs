//! Creates and removes partition directories for the metadata applier, which waits only briefly for each.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::partition::PartitionShared;

/// A failover may be held up for this long by a change of a directory.
pub const PATIENCE: Duration = Duration::from_millis(500);
/// A job begins no further change after this long, so that its last one still has most of the patience.
const JOB_DURATION: Duration = Duration::from_millis(50);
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

/// What a job has done so far.
struct Progress<T> {
    results: Vec<T>,
    has_ended: bool,
    is_abandoned: bool,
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

    /// Runs changes that [may be made](Self::may_change), in order and in one job, and returns the results of the first
    /// so many. If one does not end in time, its result goes to `if_late`, and the applier is then asked for another
    /// pass. The rest are not begun. This blocks.
    pub fn run<T: Send + 'static>(
        &mut self,
        changes: Vec<(DirectoryName, impl FnOnce() -> T + Send + 'static)>,
        if_late: impl FnOnce(T) + Send + 'static,
    ) -> Vec<T> {
        // A job that has not even started in time still makes its first change, and so asks for the next pass.
        let Some((first, _)) = changes.first() else { return Vec::new() };
        self.unfinished.lock().insert(first.clone());
        let progress = Arc::new(Mutex::new(Progress { results: Vec::new(), has_ended: false, is_abandoned: false }));
        let job = {
            let progress = progress.clone();
            let unfinished = self.unfinished.clone();
            let shared = self.shared.clone();
            let end = shared.env.clock.now() + JOB_DURATION;
            let mut changes = changes.into_iter().peekable();
            move || {
                while let Some((name, change)) = changes.next() {
                    let result = change();
                    let mut progress = progress.lock();
                    if progress.is_abandoned {
                        if_late(result);
                        unfinished.lock().remove(&name);
                        return shared.applier.due.notify_one();
                    }
                    progress.results.push(result);
                    let mut unfinished = unfinished.lock();
                    unfinished.remove(&name);
                    let Some((next, _)) = changes.peek().filter(|_| shared.env.clock.now() < end) else {
                        progress.has_ended = true;
                        return;
                    };
                    unfinished.insert(next.clone());
                }
            }
        };
        self.shared.env.threads.run_disk_job(Box::new(job), PATIENCE);
        let mut progress = progress.lock();
        progress.is_abandoned = true;
        self.has_waited |= !progress.has_ended;
        std::mem::take(&mut progress.results)
    }
}
