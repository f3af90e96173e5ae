//! Writes a replica's staged batches, one job at a time. Whatever is staged during one write shares the next.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use highwater_log::{LogError, Written};
use highwater_metadata::{DiskOperation, MonotonicTime};
use tokio::time::{Instant, sleep};

use super::disk::DESCRIPTOR_PAUSE;
use super::{Partition, PartitionState};
use crate::error::PartitionError;

/// After a call that took this long, the partition's next one runs on a disk thread.
const SLOW_CALL: Duration = Duration::from_millis(5);
/// A leader takes no more records while its write has waited for this long, with this much staged.
const LEADER_BACKLOG: (Duration, u64) = (Duration::from_secs(1), 64 << 20);

impl Partition {
    /// Starts a write, if batches are staged and none is under way. Returns whether it did.
    #[inline]
    pub(super) fn start_write(self: &Arc<Self>, state: &mut PartitionState, now: MonotonicTime) -> bool {
        if state.log.staged_bytes() == 0 || state.writing_since.is_some() || !state.is_wanted() {
            return false;
        }
        state.writing_since = Some(now);
        let write = move |partition: &Self| {
            let _writing = partition.write_lock.lock();
            let job = {
                let mut state = partition.state.lock();
                if state.is_wanted() { state.log.begin_write() } else { None }
            };
            job.map(|job| job.run())
        };
        self.spawn_short_job(DiskOperation::Write, now, write, |partition, written| {
            partition.update(|state, now| partition.finish_write(state, written, now));
        });
        true
    }

    /// Runs a read or a write that the page cache usually serves, and then `then`, which must not block.
    pub(super) fn spawn_short_job<T: Send + 'static>(
        self: &Arc<Self>,
        operation: DiskOperation,
        since: MonotonicTime,
        work: impl FnOnce(&Self) -> T + Send + 'static,
        then: impl FnOnce(&Arc<Self>, T) + Send + 'static,
    ) {
        let partition = self.clone();
        let call = self.shared.disk_waits.begin_at(self.id, operation, Duration::ZERO, since);
        let work = move || {
            let began = Instant::now();
            let result = work(&partition);
            let is_slow = began.elapsed() >= SLOW_CALL;
            partition.is_disk_slow.store(is_slow, Ordering::Relaxed);
            call.end(is_slow);
            (partition, result)
        };
        let then = |(partition, result)| then(&partition, result);
        if self.is_disk_slow.load(Ordering::Relaxed) {
            self.shared.env.spawn_disk_job(move || then(work()));
        } else {
            self.shared.env.spawn_short_job(work, then);
        }
    }

    /// Fails if a leader must not stage more records. Producers that wait are what usually bounds them.
    pub(super) fn check_backlog(&self, state: &PartitionState, now: MonotonicTime) -> Result<(), PartitionError> {
        let waited = state.write_wait(now);
        if waited >= self.shared.lag_limit
            || (waited >= LEADER_BACKLOG.0 && state.log.staged_bytes() >= LEADER_BACKLOG.1)
        {
            let seconds = waited.as_secs_f64();
            return Err(PartitionError::storage(format_args!("a write to the disk has waited for {seconds:.1} s")));
        }
        Ok(())
    }

    fn finish_write(self: &Arc<Self>, state: &mut PartitionState, written: Option<Written>, now: MonotonicTime) {
        let from = state.log.end();
        match written.map(|written| state.log.finish_write(written)).transpose() {
            Ok(Some(chunks)) if state.replica.leads().is_some() && state.log.end() > from => {
                state.replica.on_append(state.log.end(), state.writing_since.unwrap_or(now));
                self.update_progress(state, now);
                self.send_to_followers(state, from, chunks);
            }
            Ok(_) => self.on_follower_written(state),
            Err(error) if error.is_out_of_descriptors() && state.is_wanted() => return self.write_later(),
            Err(error) => self.on_write_failed(state, &error),
        }
        state.writing_since = None;
        self.on_log_settled(state, now);
    }

    /// A lack of descriptors soon passes, so the batches stay staged.
    fn write_later(self: &Arc<Self>) {
        let partition = self.clone();
        self.shared.env.spawn(async move {
            sleep(DESCRIPTOR_PAUSE).await;
            partition.update(|state, now| {
                // The wait counts from the first attempt, so that the backlog stays bounded.
                let since = state.writing_since.take().unwrap_or(now);
                partition.start_write(state, since);
            });
        });
    }

    /// The staged batches leave no trace, and whoever waits for them is told.
    fn on_write_failed(self: &Arc<Self>, state: &mut PartitionState, error: &LogError) {
        state.log.discard_staged();
        state.failed_writes = state.failed_writes.wrapping_add(1);
        let end = state.log.end();
        state.markers.retain(|&(offset, _)| offset < end);
        state.trace.iter_mut().for_each(|trace| trace.on_discarded(end));
        state.staged_offsets = None;
        let error = self.on_disk_error(state, error);
        if let Some(purgatory) = &mut state.purgatory {
            purgatory.fail_after(end, &error);
        }
        state.wake_watchers();
    }
}

impl PartitionState {
    /// Returns how long the write that is under way has waited.
    pub(super) fn write_wait(&self, now: MonotonicTime) -> Duration {
        self.writing_since.map_or(Duration::ZERO, |since| now - since)
    }
}
