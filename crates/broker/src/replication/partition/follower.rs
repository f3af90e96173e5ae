//! A follower's side of a subscription. It appends what the leader sends, and truncates what the leader does not have.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_log::{FollowerAppendError, LogError};
use highwater_metadata::{Offset, TruncationCause};
use tracing::{info, warn};

use super::disk::check_writable;
use super::{Partition, PartitionState};
use crate::replica::messages::{LeaderOffsets, Mismatch, SubscriptionId};
use crate::replica::{LogAction, RecordsAction};
use crate::replication::codec::Update;
use crate::replication::follower_queue::FollowerSendQueue;

/// A follower waits this long before it subscribes again to a leader that could not send valid records.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

impl Partition {
    /// Queues a new subscription, if this replica is a follower.
    pub(in crate::replication) fn follow(self: &Arc<Self>) {
        if let Some(leader) = self.inspect(|state| state.replica.follows()) {
            self.shared.subscriptions.add_partition(leader, self);
        }
    }

    /// Only the task that owns `send_queue` calls this, so the latest subscription is always on the latest stream.
    pub(in crate::replication) fn subscribe(&self, send_queue: &Arc<FollowerSendQueue>, id: SubscriptionId) {
        let state = &mut *self.state.lock();
        if state.replica.follows() == Some(send_queue.leader)
            && check_writable(state.fault.as_ref()).is_ok()
            && let Some(subscribe) = state.replica.subscribe(id, &state.log)
        {
            send_queue.subscribe(self.id, &subscribe);
            state.send_queue = Some(send_queue.clone());
        }
    }

    pub(in crate::replication) fn on_update(self: &Arc<Self>, subscription: SubscriptionId, update: Update) {
        match update {
            Update::Records { from, chunks, leader_offsets } => {
                self.update(|state, _| self.on_records(state, subscription, from, &chunks, leader_offsets));
            }
            Update::Mismatch(mismatch) => {
                let partition = self.clone();
                self.shared.env.spawn_blocking(move || partition.truncate_to_leader(subscription, mismatch));
            }
            Update::Unavailable(cause) => self.update(|state, _| {
                if state.replica.subscription() == Some(subscription) {
                    self.retry_later(state, &cause);
                }
            }),
        }
    }

    fn on_records(
        self: &Arc<Self>,
        state: &mut PartitionState,
        id: SubscriptionId,
        from: Offset,
        chunks: &[Bytes],
        leader_offsets: LeaderOffsets,
    ) {
        match state.replica.on_records(id, from, &state.log) {
            RecordsAction::Append => {}
            RecordsAction::Drop => return,
            RecordsAction::Resubscribe => {
                return self
                    .retry_later(state, &format!("its records go on from offset {from}, not from this log's end"));
            }
        }
        if !chunks.is_empty() {
            match state.log.append_as_follower(chunks, self.shared.env.wall_clock()) {
                Ok(()) => state.last_logged_failure = None,
                Err(FollowerAppendError::Invalid(cause)) => return self.retry_later(state, &cause),
                Err(FollowerAppendError::Log(error)) => return self.on_write_error(state, &error),
            }
        }
        if let Some(leader_offsets) = state.replica.on_leader_offsets(id, leader_offsets, &state.log) {
            state.log.advance_start(leader_offsets.log_start);
            state.log.raise_purged_below(leader_offsets.purged_below);
        }
    }

    /// Durably truncates the log to agree with the leader's, and subscribes again. The lock is held throughout, so that
    /// the replica can neither lead nor report its log end in between. This blocks.
    fn truncate_to_leader(self: &Arc<Self>, subscription: SubscriptionId, mismatch: Mismatch) {
        let _job = self.disk_lock.lock();
        let truncated = self.update(|state, _| {
            let action = state.replica.on_mismatch(subscription, mismatch, &state.log)?;
            // A truncation removes a damaged range whole, which may include committed records. That must wait until the
            // replica cannot be elected.
            let sets = state.replica.state();
            if state.log.damage().is_some()
                && sets.isr.iter().chain(&sets.eligible).any(|&id| id == self.shared.node_id)
            {
                self.retry_later(state, "the controller has yet to hear of this replica's damage");
                return None;
            }
            let committed = state.replica.high_watermark();
            let epoch = state.replica.state().leader_epoch;
            let result = match action {
                LogAction::Truncate { to, committed } => {
                    state.log.truncate(to, committed, epoch, TruncationCause::NotInLeader).map(drop)
                }
                LogAction::TruncateFullyAndStartAt(point) => {
                    let end = state.log.end();
                    info!("{self} starts again at offset {}: its leader cannot continue from {end}", point.offset);
                    let cause = match mismatch {
                        Mismatch::Diverged(_) => TruncationCause::NotInLeader,
                        Mismatch::BelowLogStart(_) => TruncationCause::FullCopy,
                    };
                    state.log.restart_at(point, committed, epoch, cause)
                }
            };
            self.shared.reports.truncated.notify_one();
            state.replica.on_log_truncated(&state.log);
            result.map_err(|error| self.on_write_error(state, &error)).ok()
        });
        // A truncation reads part of the log again, and may have found damage there.
        self.refresh_damage();
        if truncated.is_some() {
            self.follow();
        }
    }

    fn on_write_error(self: &Arc<Self>, state: &mut PartitionState, error: &LogError) {
        if error.is_out_of_descriptors() || error.is_unmarked_damage() {
            self.retry_later(state, &error.to_string());
        } else {
            self.on_disk_error(state, error);
        }
    }

    fn retry_later(self: &Arc<Self>, state: &mut PartitionState, cause: &str) {
        if state.last_logged_failure.replace(state.log.end()) != Some(state.log.end()) {
            warn!("{self} cannot copy from its leader, and keeps trying: {cause}");
        }
        state.replica.unsubscribe();
        let partition = self.clone();
        self.shared.env.spawn(async move {
            tokio::time::sleep(RETRY_PAUSE).await;
            if partition.inspect(|state| state.replica.subscription().is_none()) {
                partition.follow();
            }
        });
    }
}
