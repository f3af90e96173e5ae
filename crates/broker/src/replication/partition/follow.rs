//! A follower's side of a subscription: it writes what the leader sends, and cuts what the leader does not have.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_log::{FollowError, LogError};
use highwater_metadata::{Offset, TruncationCause};
use tracing::{info, warn};

use super::disk::refuse_writes;
use super::{Partition, State};
use crate::env::wall_clock;
use crate::replica::messages::{Marks, Mismatch, SubscriptionId};
use crate::replica::{Adjustment, Delivery};
use crate::replication::codec::Update;
use crate::replication::follower_queue::Uplink;

/// How long a follower leaves alone a leader that cannot give it sound records.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

impl Partition {
    /// Has the replica subscribe anew, if it follows somebody.
    pub(in crate::replication) fn follow(self: &Arc<Self>) {
        if let Some(leader) = self.inspect(|state| state.replica.follows()) {
            self.shared.subscriptions.add_partition(leader, self);
        }
    }

    /// Only the task that owns `uplink` calls this, so the latest subscription is always on the latest stream.
    pub(in crate::replication) fn subscribe(&self, uplink: &Arc<Uplink>, id: SubscriptionId) {
        let state = &mut *self.state.lock();
        if state.replica.follows() == Some(uplink.leader)
            && refuse_writes(state.fault.as_ref()).is_ok()
            && let Some(subscribe) = state.replica.subscribe(id, &state.log)
        {
            uplink.subscribe(self.id, &subscribe);
            state.uplink = Some(uplink.clone());
        }
    }

    pub(in crate::replication) fn on_update(self: &Arc<Self>, subscription: SubscriptionId, update: Update) {
        match update {
            Update::Records { from, chunks, marks } => {
                self.update(|state, _| self.on_records(state, subscription, from, &chunks, marks));
            }
            Update::Mismatch(mismatch) => {
                let partition = self.clone();
                self.shared.env.runtime.spawn_blocking(move || partition.adjust(subscription, mismatch));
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
        state: &mut State,
        id: SubscriptionId,
        from: Offset,
        chunks: &[Bytes],
        marks: Marks,
    ) {
        match state.replica.on_records(id, from, &state.log) {
            Delivery::Append => {}
            Delivery::Drop => return,
            Delivery::Resubscribe => {
                return self
                    .retry_later(state, &format!("its records go on from offset {from}, not from this log's end"));
            }
        }
        if !chunks.is_empty() {
            match state.log.append_as_follower(chunks, wall_clock()) {
                Ok(()) => state.last_setback = None,
                Err(FollowError::Invalid(cause)) => return self.retry_later(state, &cause),
                Err(FollowError::Log(error)) => return self.on_write_error(state, &error),
            }
        }
        if let Some(marks) = state.replica.on_marks(id, marks, &state.log) {
            state.log.advance_start(marks.log_start);
            state.log.raise_purged_below(marks.purged_below);
        }
    }

    /// Makes the log agree with the leader's, durably, and subscribes again. The lock is held throughout, so that the
    /// replica can neither lead nor tell its log end in between. It blocks.
    fn adjust(self: &Arc<Self>, subscription: SubscriptionId, mismatch: Mismatch) {
        let _job = self.disk_job.lock();
        let adjusted = self.update(|state, _| {
            let adjustment = state.replica.on_mismatch(subscription, mismatch, &state.log)?;
            // A cut takes damage whole, and so committed records too. That must wait until the replica cannot be elected.
            let sets = state.replica.state();
            if state.log.damage().is_some()
                && sets.isr.iter().chain(&sets.eligible).any(|&id| id == self.shared.node_id)
            {
                self.retry_later(state, "the controller has yet to hear of this replica's damage");
                return None;
            }
            let (committed, epoch) = (state.replica.high_watermark(), state.replica.state().leader_epoch);
            let result = match adjustment {
                Adjustment::Truncate { to, committed } => {
                    state.log.truncate(to, committed, epoch, TruncationCause::NotInLeader).map(drop)
                }
                Adjustment::Restart(point) => {
                    let end = state.log.end();
                    info!("{self} starts again at offset {}: its leader cannot continue from {end}", point.offset);
                    let cause = match mismatch {
                        Mismatch::Diverged(_) => TruncationCause::NotInLeader,
                        Mismatch::Restart(_) => TruncationCause::FullCopy,
                    };
                    state.log.restart_at(point, committed, epoch, cause)
                }
            };
            self.shared.reports.truncated.notify_one();
            state.replica.on_adjusted(&state.log);
            result.map_err(|error| self.on_write_error(state, &error)).ok()
        });
        // A truncation reads part of the log again, and may have found damage there.
        self.refresh_damage();
        if adjusted.is_some() {
            self.follow();
        }
    }

    fn on_write_error(self: &Arc<Self>, state: &mut State, error: &LogError) {
        if error.is_out_of_descriptors() || error.is_unmarked_damage() {
            self.retry_later(state, &error.to_string());
        } else {
            self.on_disk_error(state, error);
        }
    }

    fn retry_later(self: &Arc<Self>, state: &mut State, cause: &str) {
        if state.last_setback.replace(state.log.end()) != Some(state.log.end()) {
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
