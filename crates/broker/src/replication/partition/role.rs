//! Gives a replica the role that the metadata names.
//!
//! A role begins at a known log end. So while a write or a truncation is under way, the replica gives up its old role at
//! once, and takes the new one when that job has ended. What is staged is written first, since a gap in a producer's
//! sequence would be taken for a loss.

use std::sync::Arc;

use highwater_metadata::query::Takeover;
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LeaderEpoch, MetadataImage, MonotonicTime, NodeId};

use super::disk::check_writable;
use super::{Partition, PartitionState};

/// The latest metadata of a replica that has no role for now.
pub(super) struct DeferredRole {
    image: Arc<MetadataImage>,
    settings: Arc<TopicSettings>,
}

impl Partition {
    /// Applies committed metadata. Returns whether a new leader epoch began. If that happens only later, the replica
    /// then puts itself in the applier's queue.
    pub(in crate::replication) fn apply(
        self: &Arc<Self>,
        image: &Arc<MetadataImage>,
        settings: &Arc<TopicSettings>,
    ) -> bool {
        let Some(committed) = image.partition(self.id) else { return false };
        self.update(|state, now| {
            let is_same_epoch =
                state.replica.is_assigned() && state.replica.state().leader_epoch == committed.leader_epoch;
            let is_waiting = state.deferred_role.is_some();
            let impossible = state
                .log
                .unconfirmed_epoch_after(committed.leader_epoch)
                .filter(|_| !is_waiting && check_writable(state.fault.as_ref()).is_ok());
            let is_log_busy = state.is_log_taken || (state.log.staged_bytes() > 0 && !is_same_epoch);
            if !is_waiting && !is_log_busy && impossible.is_none() {
                return self.take_role(state, image, settings, now);
            }
            self.end_role(state);
            state.deferred_role = Some(Box::new(DeferredRole { image: image.clone(), settings: settings.clone() }));
            if let Some(to) = impossible.filter(|_| !is_log_busy) {
                self.truncate_impossible_epochs(to, committed.leader_epoch);
            }
            false
        })
    }

    /// Returns the leader epoch and the leader in the last metadata that was applied here.
    pub(in crate::replication) fn latest_leader(&self) -> (LeaderEpoch, Option<NodeId>) {
        self.inspect(|state| {
            let deferred = state.deferred_role.as_ref().and_then(|role| role.image.partition(self.id));
            let latest = deferred.unwrap_or(state.replica.state());
            (latest.leader_epoch, latest.leader)
        })
    }

    /// Ends the replica's role for good.
    pub(in crate::replication) fn stop(self: &Arc<Self>) {
        self.update(|state, _| {
            state.deferred_role = None;
            state.replica.on_unassigned();
            state.end_epoch();
        });
    }

    /// Does what had to wait for a write or a truncation. Call this when one has ended.
    pub(super) fn on_log_settled(self: &Arc<Self>, state: &mut PartitionState, now: MonotonicTime) {
        if state.is_log_taken || state.log.staged_bytes() > 0 {
            return;
        }
        if let Some(role) = state.deferred_role.take() {
            self.take_role(state, &role.image, &role.settings, now);
            self.shared.applier.enqueue(self);
        } else if std::mem::take(&mut state.must_subscribe) {
            state.replica.follows().inspect(|&leader| self.shared.subscriptions.add_partition(leader, self));
        }
    }

    fn take_role(
        self: &Arc<Self>,
        state: &mut PartitionState,
        image: &MetadataImage,
        settings: &Arc<TopicSettings>,
        now: MonotonicTime,
    ) -> bool {
        let committed = image.partition(self.id).expect("the image has the partition");
        state.log.set_settings(settings.clone());
        if !state.replica.is_assigned() || state.replica.state().leader_epoch != committed.leader_epoch {
            self.end_role(state);
        }
        let new_epoch = state.replica.on_metadata(committed.clone(), |id| image.active_epoch(id), &state.log, now);
        if new_epoch && state.replica.leads().is_some() {
            state.takeover = Some(Takeover { time: self.shared.env.wall_clock(), log_end: state.log.log_end().offset });
        }
        if new_epoch {
            // If this fails, it is tried again before the next transactional write.
            _ = self.abort_after_unclean_election(state, now);
        }
        if state.replica.log_end_answer(&state.log).is_some()
            || committed.reported_fault(self.shared.node_id) != state.fault.as_ref()
        {
            self.shared.reports.enqueue(self);
        }
        new_epoch
    }

    fn end_role(&self, state: &mut PartitionState) {
        if let (Some(send_queue), Some(subscription)) = (&state.send_queue, state.replica.subscription()) {
            send_queue.unsubscribe(self.id, subscription);
        }
        state.replica.on_unassigned();
        state.must_subscribe = false;
        state.end_epoch();
    }
}

impl PartitionState {
    /// Returns whether the replica has a role, or waits to take one.
    pub(super) fn is_wanted(&self) -> bool {
        self.replica.is_assigned() || self.deferred_role.is_some()
    }
}
