//! Truncates a replica's log. The job takes the log out from under the lock, and until it is back the replica has no
//! subscription and takes no new role. So it can neither lead nor report its log end in between.

use std::sync::Arc;

use highwater_log::{Log, LogError};
use highwater_metadata::{DiskOperation, LeaderEpoch, Offset, TruncationCause};
use tracing::{error, info};

use super::{Partition, PartitionState};
use crate::replica::LogAction;
use crate::replica::messages::{Mismatch, SubscriptionId};
use crate::replication::disk_waits::flush_allowance;

impl Partition {
    /// Durably truncates the log to agree with the leader's, and subscribes again. This blocks.
    pub(super) fn truncate_to_leader(self: &Arc<Self>, subscription: SubscriptionId, mismatch: Mismatch) {
        let job = self.disk_lock.lock();
        let Some((action, committed, epoch, log)) = self.update(|state, _| {
            let action = state.replica.on_mismatch(subscription, mismatch, &state.log)?;
            // The leader repeats itself to the next subscription.
            if state.log.staged_bytes() > 0 {
                state.must_subscribe = true;
                return None;
            }
            // A truncation removes a damaged range whole, which may include committed records. That must wait until the
            // replica cannot be elected.
            let sets = state.replica.state();
            if state.log.damage().is_some()
                && sets.isr.iter().chain(&sets.eligible).any(|&id| id == self.shared.node_id)
            {
                self.retry_later(state, "the controller has yet to hear of this replica's damage");
                return None;
            }
            Some((action, state.replica.high_watermark(), sets.leader_epoch, state.take_log()))
        }) else {
            return;
        };
        self.truncate(log, |log| match action {
            LogAction::Truncate { to, committed } => {
                log.truncate(to, committed, epoch, TruncationCause::NotInLeader).map(drop)
            }
            LogAction::TruncateFullyAndStartAt(point) => {
                let end = log.end();
                info!("{self} starts again at offset {}: its leader cannot continue from {end}", point.offset);
                let cause = match mismatch {
                    Mismatch::Diverged(_) => TruncationCause::NotInLeader,
                    Mismatch::BelowLogStart(_) => TruncationCause::FullCopy,
                };
                log.restart_at(point, committed, epoch, cause)
            }
        });
        drop(job);
        // A truncation reads part of the log again, and may have found damage there.
        self.refresh_damage();
    }

    /// Without the log's epoch file, recovery cannot tell that the epoch of the last batch is damaged. But no leader
    /// has had an epoch above the committed one, and a log that claimed it would win every comparison.
    ///
    /// The replica's role must have been deferred.
    pub(super) fn truncate_impossible_epochs(self: &Arc<Self>, to: Offset, latest: LeaderEpoch) {
        let partition = self.clone();
        self.shared.env.spawn_disk_job(move || {
            let job = partition.disk_lock.lock();
            let taken = partition
                .update(|state, _| state.is_wanted().then(|| (state.replica.high_watermark(), state.take_log())));
            let Some((committed, log)) = taken else { return };
            error!(
                "{partition} is damaged at offset {to}, where it has a leader epoch that never was; cutting it there"
            );
            partition.truncate(log, |log| log.truncate(to, committed, latest, TruncationCause::Damaged).map(drop));
            drop(job);
            partition.refresh_damage();
        });
    }

    /// Runs a truncation on the log that was taken, and puts the log back.
    fn truncate(self: &Arc<Self>, mut log: Log, truncate: impl FnOnce(&mut Log) -> Result<(), LogError>) {
        // It may have to copy what it keeps or sets aside.
        let allowance = flush_allowance(log.size());
        let call = self.shared.disk_waits.begin(self.id, DiskOperation::Fsync, allowance);
        let result = truncate(&mut log);
        drop(call);
        self.shared.reports.truncated.notify_one();
        self.update(|state, now| {
            state.put_log_back(log);
            state.replica.on_log_truncated(&state.log);
            state.must_subscribe = result.is_ok();
            match &result {
                Ok(()) => {}
                Err(error) if error.is_out_of_descriptors() || error.is_unmarked_damage() => {
                    self.retry_later(state, &error.to_string());
                }
                Err(error) => _ = self.on_disk_error(state, error),
            }
            self.note_damage(state);
            self.update_progress(state, now);
            self.on_log_settled(state, now);
        });
    }
}

impl PartitionState {
    /// The caller holds `disk_lock` until it has put the log back.
    pub(super) fn take_log(&mut self) -> Log {
        self.is_log_taken = true;
        self.log.take()
    }

    pub(super) fn put_log_back(&mut self, log: Log) {
        self.log = log;
        self.is_log_taken = false;
    }
}
