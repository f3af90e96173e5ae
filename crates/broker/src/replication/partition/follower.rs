//! A follower's side of a subscription. It appends what the leader sends.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::{MonotonicTime, Offset};
use tracing::warn;

use super::disk::check_writable;
use super::{Partition, PartitionState};
use crate::replica::RecordsAction;
use crate::replica::messages::{LeaderOffsets, SubscriptionId};
use crate::replication::codec::Update;
use crate::replication::follower_queue::FollowerSendQueue;

/// A follower waits this long before it subscribes again to a leader that could not send valid records.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// A write that has waited for this long no longer holds up the stream. Instead, the follower drops what the leader
/// sends once it has staged this much, or the write has waited for the longer time.
pub const SLOW_WRITE: Duration = Duration::from_millis(100);
const BACKLOG_BYTES: u64 = 1 << 20;
const BACKLOG_WAIT: Duration = Duration::from_secs(1);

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
        if state.replica.follows() != Some(send_queue.leader) || check_writable(state.fault.as_ref()).is_err() {
            return;
        }
        state.must_subscribe = state.is_log_taken || state.log.staged_bytes() > 0;
        if state.must_subscribe {
            state.replica.unsubscribe();
        } else if let Some(subscribe) = state.replica.subscribe(id, &state.log) {
            send_queue.subscribe(self.id, &subscribe);
            state.send_queue = Some(send_queue.clone());
        }
    }

    /// Returns the size of the records that now wait behind another write, since the stream must not outrun the disk.
    pub(in crate::replication) fn on_update(self: &Arc<Self>, subscription: SubscriptionId, update: Update) -> usize {
        match update {
            Update::Records { from, chunks, leader_offsets } => {
                return self.update_and_write(|state, now| {
                    self.on_records(state, subscription, from, &chunks, leader_offsets, now);
                    state.holds_up_stream |= state.writing_since.is_some();
                    if state.log.is_writing() { chunks.iter().map(Bytes::len).sum() } else { 0 }
                });
            }
            Update::Mismatch(mismatch) => {
                let partition = self.clone();
                self.shared.env.spawn_disk_job(move || partition.truncate_to_leader(subscription, mismatch));
            }
            Update::Unavailable(cause) => self.update(|state, _| {
                if state.replica.subscription() == Some(subscription) {
                    self.retry_later(state, &cause);
                }
            }),
        }
        0
    }

    /// Returns whether a write is under way that is likely to end soon.
    pub(in crate::replication) fn is_writing_briskly(&self) -> bool {
        let now = self.shared.env.clock.now();
        self.inspect(|state| state.writing_since.is_some() && state.write_wait(now) < SLOW_WRITE)
    }

    pub(super) fn on_follower_written(&self, state: &mut PartitionState) {
        state.last_logged_failure = None;
        if let Some((id, leader_offsets)) = state.staged_offsets.take().map(|offsets| *offsets) {
            state.on_leader_offsets(id, leader_offsets);
        }
        if state.holds_up_stream {
            state.holds_up_stream = state.log.staged_bytes() > 0;
            state.send_queue.iter().for_each(|send_queue| send_queue.resume_catch_up(self.id));
            self.shared.follower_written.notify_waiters();
        }
    }

    fn on_records(
        self: &Arc<Self>,
        state: &mut PartitionState,
        id: SubscriptionId,
        from: Offset,
        chunks: &[Bytes],
        leader_offsets: LeaderOffsets,
        now: MonotonicTime,
    ) {
        match state.replica.on_records(id, from, state.log.staged_end()) {
            RecordsAction::Append => {}
            RecordsAction::Drop => return,
            RecordsAction::Resubscribe => {
                return self
                    .retry_later(state, &format!("its records go on from offset {from}, not from this log's end"));
            }
        }
        let waited = state.write_wait(now);
        let is_backlogged =
            waited >= BACKLOG_WAIT || (waited >= SLOW_WRITE && state.log.staged_bytes() >= BACKLOG_BYTES);
        // A new subscription would start the copy of a compacted log again, so that one is paused instead.
        let pause = self.shared.lag_limit.saturating_sub(waited);
        let must_go_on = leader_offsets.purged_below > from && !pause.is_zero();
        if is_backlogged && must_go_on {
            state.send_queue.iter().for_each(|send_queue| send_queue.pause_catch_up(self.id, now + pause));
        } else if is_backlogged && !chunks.is_empty() {
            state.replica.unsubscribe();
            state.must_subscribe = true;
            return;
        }
        match state.log.stage_as_follower(chunks, self.shared.env.wall_clock()) {
            Ok(()) => state.on_leader_offsets(id, leader_offsets),
            Err(error) => self.retry_later(state, &error.to_string()),
        }
    }

    pub(super) fn retry_later(self: &Arc<Self>, state: &mut PartitionState, cause: &str) {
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

impl PartitionState {
    /// The offsets are capped at the log end, so they are applied again once the staged records are written.
    fn on_leader_offsets(&mut self, id: SubscriptionId, offsets: LeaderOffsets) {
        if let Some(capped) = self.replica.on_leader_offsets(id, offsets, &self.log) {
            self.log.advance_start(capped.log_start);
            self.log.raise_purged_below(capped.purged_below);
            let is_capped = capped != offsets && self.log.staged_bytes() > 0;
            self.staged_offsets = is_capped.then(|| Box::new((id, offsets)));
        }
    }
}
