//! Flushes a replica's log, tracks how much of it may be acknowledged, and handles disk errors.

use std::sync::Arc;
use std::time::Duration;

use highwater_log::{Log, LogError, TruncatedTail};
use highwater_metadata::{DiskOperation, Fault, MonotonicTime};
use tracing::{debug, error, info};

use super::{Partition, PartitionState};
use crate::error::PartitionError;
use crate::replica::messages::ReplicaOffsets;
use crate::replication::disk_waits::flush_allowance;

/// The pause before a write or a flush that found no free descriptor is tried again.
pub(super) const DESCRIPTOR_PAUSE: Duration = Duration::from_millis(100);

impl Partition {
    /// Flushes the log in the background, unless that is under way.
    pub(in crate::replication) fn start_flush(self: &Arc<Self>, state: &mut PartitionState) {
        if check_writable(state.fault.as_ref()).is_ok() {
            self.start_flush_on_full_disk(state);
        }
    }

    /// Starts a flush even if the disk is full. The flush is what removes expired segments, so deletion needs one.
    pub(in crate::replication) fn start_flush_on_full_disk(self: &Arc<Self>, state: &mut PartitionState) {
        if state.flushing_since.is_none() && state.replica.is_assigned() {
            state.flushing_since = Some(self.shared.env.clock.now());
            let partition = self.clone();
            // Where producers wait for flushes, the wait for a thread counts too. Hung files may hold all of them.
            let begin_wait =
                |_| self.shared.disk_waits.begin(self.id, DiskOperation::Fsync, allowance_of_flush(&state.log));
            let queued = state.log.settings().flush_messages.map(begin_wait);
            self.shared.env.spawn_disk_job(move || {
                drop(queued);
                partition.flush();
            });
        }
    }

    /// Does not wait for the disk lock, because a warm checkpoint matters most while a long flush holds that.
    fn start_warm_checkpoint(&self, state: &mut PartitionState) {
        let Some(job) = state.log.begin_warm_checkpoint() else { return };
        self.shared.env.spawn_disk_job(move || {
            if let Err(error) = job.run() {
                // A disk in trouble is reported through the writes of records.
                debug!("{error}");
            }
        });
    }

    /// Takes the replica out of service for writes, and reports the fault to the controller. A lack of file descriptors
    /// soon passes, and the scrub reports damage, so those errors fail only the one operation.
    pub(in crate::replication) fn on_disk_error(
        self: &Arc<Self>,
        state: &mut PartitionState,
        error: &LogError,
    ) -> PartitionError {
        if error.is_out_of_descriptors() || error.is_unmarked_damage() {
            return PartitionError::storage(error);
        }
        let fault = fault_of(error);
        // After a failed fsync the kernel may have dropped the pages. Only a restart, which scans the log, clears that
        // fault.
        if !matches!(state.fault, Some(Fault::DiskFailed { .. })) && state.fault.as_ref() != Some(&fault) {
            error!("{self} takes no more records on this broker: {error}");
            state.fault = Some(fault);
            state.replica.unsubscribe();
            self.shared.reports.enqueue(self);
        }
        PartitionError::storage(error)
    }

    /// Returns whether a write or a flush has been under way for this long.
    pub(in crate::replication) fn is_held_up(&self, limit: Duration) -> bool {
        let now = self.shared.env.clock.now();
        self.inspect(|state| state.writing_since.iter().chain(&state.flushing_since).any(|&since| now - since >= limit))
    }

    /// Deletes the log of a stopped replica, and frees the name of its directory. This blocks, and may be repeated.
    pub(in crate::replication) fn delete(&self) -> Result<(), LogError> {
        self.dispose(|log| self.shared.storage.delete(log))
    }

    /// Does the same as [`delete`](Self::delete), but keeps the records in the set-aside directory.
    pub(in crate::replication) fn set_aside(&self) -> Result<Option<TruncatedTail>, LogError> {
        let committed = self.inspect(|state| state.replica.high_watermark());
        self.dispose(|log| self.shared.storage.set_aside_log(log, &self.topic, committed))
    }

    fn dispose<T>(&self, dispose: impl FnOnce(&mut Log) -> T) -> T {
        let _job = self.disk_lock.lock();
        let _writing = self.write_lock.lock();
        let mut log = self.state.lock().take_log();
        let result = dispose(&mut log);
        self.state.lock().put_log_back(log);
        result
    }

    /// Tells the replica state, and a follower's leader, how much of the log is written and flushed. Starts a flush if
    /// one is due.
    pub(super) fn update_progress(self: &Arc<Self>, state: &mut PartitionState, now: MonotonicTime) {
        let log = &state.log;
        let before = state.replica.progress();
        let must_flush = log.flush_required();
        let written = if must_flush { before.written.max(log.flushed()).min(log.end()) } else { log.end() };
        let progress = ReplicaOffsets { written, flushed: log.flushed(), start: log.durable_start() };
        let deadline = flush_delay(log).map(|delay| now + delay);
        state.flush_deadline = deadline.map(|deadline| deadline.min(state.flush_deadline.unwrap_or(deadline)));
        if must_flush || log.flush_wanted() || state.flush_deadline.is_some_and(|deadline| deadline <= now) {
            self.start_flush(state);
        }
        if state.log.warm_checkpoint_wanted() {
            self.start_warm_checkpoint(state);
        }
        if progress != before {
            state.replica.on_progress(progress, now);
            if let (Some(send_queue), Some(subscription)) = (&state.send_queue, state.replica.subscription()) {
                send_queue.acknowledge(self.id, subscription, progress);
            }
        }
    }

    pub(in crate::replication) fn is_disk_full(&self) -> bool {
        self.inspect(|state| state.fault == Some(Fault::DiskFull))
    }

    /// Puts a replica whose disk was full back into service.
    pub(in crate::replication) fn on_space_freed(self: &Arc<Self>) {
        if self.update(|state, _| {
            let waited = state.fault == Some(Fault::DiskFull);
            if waited {
                state.fault = damage_fault(&state.log);
            }
            waited
        }) {
            info!("{self} has room on its disk again");
            self.follow();
        }
    }

    /// Brings the replica's fault and the repair queue in line with its log. Returns whether the log is damaged. This
    /// blocks, if repaired damage had hidden the log's transactions.
    pub(in crate::replication) fn refresh_damage(self: &Arc<Self>) -> bool {
        self.find_transactions_again();
        self.update(|state, _| self.note_damage(state))
    }

    pub(super) fn note_damage(self: &Arc<Self>, state: &mut PartitionState) -> bool {
        let fault = damage_fault(&state.log).filter(|_| state.is_wanted());
        let mut replicas = self.shared.repairs.replicas.lock();
        match fault {
            Some(Fault::Damaged { from, to }) if !replicas.contains_key(&self.id) => {
                error!("{self} is damaged on this broker from offset {from} up to {to}");
                replicas.insert(self.id, String::new());
                self.shared.repairs.found.notify_one();
            }
            Some(_) => {}
            // The next round of repairs searches for them again.
            None if state.is_wanted() && state.log.check_transactions_known().is_err() => {
                if replicas.insert(self.id, String::new()).is_none() {
                    self.shared.repairs.found.notify_one();
                }
            }
            None => _ = replicas.remove(&self.id),
        }
        drop(replicas);
        if matches!(state.fault, None | Some(Fault::Damaged { .. })) && state.fault != fault {
            state.fault.clone_from(&fault);
            self.shared.reports.enqueue(self);
        }
        fault.is_some()
    }

    /// Flushes the log. Appends go on meanwhile, and all that arrive during one fsync share the next.
    fn flush(self: &Arc<Self>) {
        let _job = self.disk_lock.lock();
        let (job, allowance) = {
            let mut state = self.state.lock();
            state.flush_deadline = None;
            let allowance = allowance_of_flush(&state.log);
            (if state.replica.is_assigned() { state.log.begin_flush() } else { None }, allowance)
        };
        let call = self.shared.disk_waits.begin(self.id, DiskOperation::Fsync, allowance);
        let result = job.map(|job| job.run());
        drop(call);
        if let Some(Err(error)) = &result
            && error.is_out_of_descriptors()
        {
            self.shared.env.threads.sleep(DESCRIPTOR_PAUSE);
        }
        self.update(|state, _| {
            state.flushing_since = None;
            match result {
                Some(Ok(flushed)) => state.log.finish_flush(flushed),
                Some(Err(error)) => _ = self.on_disk_error(state, &error),
                None => {}
            }
        });
    }
}

/// Returns how long a flush may take before it counts as a wait. One that producers wait for gets no time.
fn allowance_of_flush(log: &Log) -> Duration {
    if log.flush_required() { Duration::ZERO } else { flush_allowance(log.unsaved_bytes()) }
}

/// Returns how long the log's unflushed records may wait, if it has any and there is a limit. Besides `flush.ms`,
/// compaction sets one: no replica removes a tombstone before all have flushed it.
fn flush_delay(log: &Log) -> Option<Duration> {
    let settings = log.settings();
    let for_tombstones = settings.compact.then(|| settings.delete_retention.max(Duration::from_secs(1)));
    settings.flush_interval.into_iter().chain(for_tombstones).min().filter(|_| log.flushed() < log.end())
}

/// Returns the fault of a replica whose disk is otherwise in order.
pub(super) fn damage_fault(log: &Log) -> Option<Fault> {
    log.damage().map(|damage| Fault::Damaged { from: damage.start, to: damage.end })
}

pub fn fault_of(error: &LogError) -> Fault {
    if error.is_full() { Fault::DiskFull } else { Fault::DiskFailed { error: error.to_string() } }
}

/// Fails if a replica with this fault cannot be written to. Damage in old records does not prevent new ones.
pub(super) fn check_writable(fault: Option<&Fault>) -> Result<(), PartitionError> {
    match fault {
        Some(Fault::DiskFull) => Err(PartitionError::storage("this broker's disk is full")),
        Some(Fault::DiskFailed { error }) => Err(PartitionError::storage(error)),
        Some(Fault::Damaged { .. } | Fault::DiskStalled { .. }) | None => Ok(()),
    }
}
