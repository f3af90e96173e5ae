//! Keeps track of the reads, writes and fsyncs that are under way, so that one which hangs is seen from outside its thread.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use highwater_env::PauseAwareClock;
use highwater_metadata::{DiskOperation, MonotonicTime, PartitionId};
use parking_lot::Mutex;

/// A shorter wait is not worth a mention.
const NOTABLE: Duration = Duration::from_millis(500);
/// A flush that no producer waits for may be of a whole segment. It is not late while the disk could be writing at this
/// rate.
const SLOWEST_FLUSH_BYTES_PER_SECOND: f64 = (10 << 20) as f64;
/// Partitions are spread over this many locks, because every write takes one.
const SHARDS: usize = 16;

/// What this broker's replicas wait for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiskWaits {
    /// The longest call of each partition that has a late one under way, the longest wait first.
    pub calls: Vec<DiskWait>,
    /// The longest that a call has waited beyond its allowance, of those that are under way or have ended within about
    /// the lag limit.
    pub longest_recent: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskWait {
    pub partition: PartitionId,
    pub call: DiskOperation,
    pub waited: Duration,
}

/// None of its locks is held during I/O, so any thread may ask it at any time.
pub struct DiskWaitTracker {
    clock: Arc<PauseAwareClock>,
    lag_limit: Duration,
    shards: [Mutex<Vec<Entry>>; SHARDS],
    next_id: AtomicU64,
    /// When the longest recent call ended, and how long it took.
    longest_ended: Mutex<(MonotonicTime, Duration)>,
}

/// Marks a call as under way, until it is dropped.
pub struct DiskCallGuard {
    tracker: Arc<DiskWaitTracker>,
    shard: usize,
    id: u64,
    may_be_late: bool,
}

struct Entry {
    id: u64,
    partition: PartitionId,
    call: DiskOperation,
    began: MonotonicTime,
    allowance: Duration,
}

impl DiskWaitTracker {
    pub fn new(clock: Arc<PauseAwareClock>, lag_limit: Duration) -> Self {
        Self { clock, lag_limit, shards: Default::default(), next_id: 0.into(), longest_ended: Mutex::default() }
    }

    /// `allowance` is how long the call may take before it is listed at all.
    pub fn begin(self: &Arc<Self>, partition: PartitionId, call: DiskOperation, allowance: Duration) -> DiskCallGuard {
        self.begin_at(partition, call, allowance, self.clock.now())
    }

    pub fn begin_at(
        self: &Arc<Self>,
        partition: PartitionId,
        call: DiskOperation,
        allowance: Duration,
        began: MonotonicTime,
    ) -> DiskCallGuard {
        let shard = (partition.topic.0.as_u128() as usize).wrapping_add(partition.index as usize) % SHARDS;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.shards[shard].lock().push(Entry { id, partition, call, began, allowance });
        DiskCallGuard { tracker: self.clone(), shard, id, may_be_late: true }
    }

    pub fn waits(&self) -> DiskWaits {
        let now = self.clock.now();
        let (ended, took) = *self.longest_ended.lock();
        let longest_recent = if now - ended <= self.lag_limit { took } else { Duration::ZERO };
        let mut waits = DiskWaits { calls: Vec::new(), longest_recent };
        for shard in &self.shards {
            for &Entry { partition, call, began, allowance, .. } in shard.lock().iter() {
                let waited = now - began;
                waits.longest_recent = waits.longest_recent.max(waited.saturating_sub(allowance));
                waits.calls.extend((waited >= allowance + NOTABLE).then_some(DiskWait { partition, call, waited }));
            }
        }
        waits.calls.sort_by_key(|wait| std::cmp::Reverse(wait.waited));
        let mut listed = BTreeSet::new();
        waits.calls.retain(|wait| listed.insert(wait.partition));
        waits
    }
}

impl DiskCallGuard {
    /// Ends the call. One that is known to have been quick is spared a look at the clock.
    pub fn end(mut self, may_be_late: bool) {
        self.may_be_late = may_be_late;
    }
}

impl Drop for DiskCallGuard {
    fn drop(&mut self) {
        let tracker = &self.tracker;
        let entry = {
            let mut shard = tracker.shards[self.shard].lock();
            let index = shard.iter().position(|entry| entry.id == self.id).expect("only its guard removes an entry");
            shard.swap_remove(index)
        };
        if !self.may_be_late {
            return;
        }
        let now = tracker.clock.now();
        let took = (now - entry.began).saturating_sub(entry.allowance);
        if took >= NOTABLE {
            let mut longest = tracker.longest_ended.lock();
            if took >= longest.1 || now - longest.0 > tracker.lag_limit / 2 {
                *longest = (now, took);
            }
        }
    }
}

/// Returns how long a healthy disk may need to flush this many bytes.
pub fn flush_allowance(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / SLOWEST_FLUSH_BYTES_PER_SECOND)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_late_call_is_listed_until_it_ends_and_remembered_for_the_lag_limit() {
        let clock = Arc::new(PauseAwareClock::default());
        let pass = async |seconds| {
            for _ in 0..seconds * 5 {
                tokio::time::advance(PauseAwareClock::TICK).await;
                clock.tick();
            }
        };
        let tracker = Arc::new(DiskWaitTracker::new(clock.clone(), Duration::from_secs(5)));
        let partition = PartitionId { topic: Default::default(), index: 0 };
        let write = tracker.begin(partition, DiskOperation::Write, Duration::ZERO);
        let large_flush = tracker.begin(partition, DiskOperation::Fsync, flush_allowance(1 << 30));
        assert_eq!(tracker.waits(), DiskWaits::default());

        pass(2).await;
        let waited = Duration::from_secs(2);
        assert_eq!(tracker.waits().calls, [DiskWait { partition, call: DiskOperation::Write, waited }]);
        drop((write, large_flush));
        pass(5).await;
        assert_eq!(tracker.waits(), DiskWaits { calls: Vec::new(), longest_recent: waited });
        pass(1).await;
        assert_eq!(tracker.waits(), DiskWaits::default());
    }
}
