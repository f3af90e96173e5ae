//! A leader's side of a subscription. A follower that has caught up gets new batches from memory, and a lagging one
//! from disk.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use highwater_log::Slice;
use highwater_metadata::{MonotonicTime, NodeId, Offset};
use highwater_wire::batch::batches;

use super::{Partition, PartitionState};
use crate::replica::messages::{LeaderOffsets, Mismatch, ReplicaOffsets, Subscribe, SubscriptionId};
use crate::replica::{LogView, SubscribeResult};
use crate::replication::codec::Update;
use crate::replication::leader_queue::{LeaderSendQueue, Priority};

/// One partition reads at most this much before the next lagging partition on its stream is served.
const TURN_BYTES: usize = 1 << 20;

pub(super) struct FollowerCursor {
    send_queue: Arc<LeaderSendQueue>,
    subscription: SubscriptionId,
    /// The follower's log end offset once it has appended everything that was sent.
    pub next: Offset,
    sent: Option<LeaderOffsets>,
    /// Whether the partition waits in the send queue for a catch-up read.
    is_lagging: bool,
    /// Whether the partition waits in the send queue to send its leader offsets.
    is_update_scheduled: bool,
    /// Whether records were sent since the last offsets update was due.
    sent_recently: bool,
}

impl Partition {
    pub(in crate::replication) fn on_subscribe(
        self: &Arc<Self>,
        send_queue: &Arc<LeaderSendQueue>,
        subscribe: &Subscribe,
    ) -> SubscribeResult {
        self.update(|state, now| {
            let result = state.replica.on_subscribe(send_queue.follower, subscribe, &state.log, now);
            if let SubscribeResult::Deferred | SubscribeResult::Stale = result {
                return result;
            }
            state.cursors.retain(|cursor| cursor.send_queue.follower != send_queue.follower);
            if let SubscribeResult::Mismatch(mismatch) = result {
                send_queue.send(self.id, subscribe.id, Update::Mismatch(mismatch), Priority::Live);
                return result;
            }
            let send_queue = send_queue.clone();
            let next = subscribe.end.offset;
            state.cursors.reserve_exact(1);
            state.cursors.push(FollowerCursor {
                send_queue,
                subscription: subscribe.id,
                next,
                sent: None,
                is_lagging: false,
                is_update_scheduled: false,
                sent_recently: false,
            });
            if next < state.log.end() {
                self.mark_lagging(state, state.cursors.len() - 1);
            }
            result
        })
    }

    pub(in crate::replication) fn on_acknowledged(
        self: &Arc<Self>,
        follower: NodeId,
        subscription: SubscriptionId,
        progress: ReplicaOffsets,
    ) {
        self.update(|state, now| {
            // A follower cannot hold what it was not sent, and must not commit records by saying so.
            let cursor = state.cursors.iter().find(|cursor| cursor.send_queue.follower == follower);
            if cursor.is_some_and(|cursor| progress.written <= cursor.next) {
                state.replica.on_acknowledged(follower, subscription, progress, now);
            }
        });
    }

    pub(in crate::replication) fn on_stream_ended(
        self: &Arc<Self>,
        send_queue: &Arc<LeaderSendQueue>,
        last_heard: MonotonicTime,
    ) {
        self.update(|state, now| {
            if let Some(index) = state.cursor_of(send_queue) {
                let cursor = state.cursors.swap_remove(index);
                state.replica.on_unsubscribed(send_queue.follower, cursor.subscription, last_heard, now);
            }
        });
    }

    pub(in crate::replication) fn on_unsubscribe(
        self: &Arc<Self>,
        send_queue: &Arc<LeaderSendQueue>,
        subscription: SubscriptionId,
    ) {
        self.update(|state, now| {
            if let Some(index) =
                state.cursor_of(send_queue).filter(|index| state.cursors[*index].subscription == subscription)
            {
                state.cursors.swap_remove(index);
                state.replica.on_unsubscribed(send_queue.follower, subscription, now, now);
            }
        });
    }

    /// Returns whether the ISR has followers and none of them answers its pings, as when they have a new leader.
    pub fn no_isr_follower_responding(&self) -> bool {
        let state = self.state.lock();
        let now = self.shared.env.clock.now();
        let isr = &state.replica.state().isr;
        let mut send_queues = state.cursors.iter().map(|cursor| &cursor.send_queue);
        isr.len() > 1
            && !send_queues.any(|send_queue| isr.contains(&send_queue.follower) && send_queue.is_responding(now))
    }

    /// Sends the leader offsets by themselves, unless records have carried their current values.
    pub(in crate::replication) fn send_offsets_update(&self, send_queue: &Arc<LeaderSendQueue>) {
        let state = &mut *self.state.lock();
        let Some(index) = state.cursor_of(send_queue) else { return };
        let leader_offsets = state.replica.leader_offsets(&state.log);
        let cursor = &mut state.cursors[index];
        cursor.is_update_scheduled = false;
        let sent_recently = std::mem::take(&mut cursor.sent_recently);
        if !cursor.is_lagging && cursor.sent != Some(leader_offsets) {
            // More records are probably about to be sent, and a separate message would delay them.
            if sent_recently { self.schedule_offsets_update(state) } else { self.try_send(state, index, Vec::new()) }
        }
    }

    /// Does one catch-up read from disk for a lagging follower. This blocks.
    pub(in crate::replication) fn catch_up(self: &Arc<Self>, send_queue: &Arc<LeaderSendQueue>, priority: Priority) {
        let Some((subscription, slice)) = self.update(|state, now| self.next_slice(state, send_queue, now)) else {
            return;
        };
        let bytes = slice.read();
        self.update(|state, now| {
            // A leader never truncates. So while the subscription lasts, these are the bytes that were found.
            let same = |index: &usize| state.cursors[*index].subscription == subscription;
            let Some(index) = state.cursor_of(send_queue).filter(same) else { return };
            if !self.send_slice(state, index, &slice, bytes, priority, now) {
                return;
            }
            // Under load, more is appended during every read. Only a read under the lock can close that last gap.
            if state.cursors[index].next >= state.replica.high_watermark()
                && let Some((_, last)) = self.next_slice(state, send_queue, now)
            {
                self.send_slice(state, index, &last, last.read(), priority, now);
            }
            if let Some(index) = state.cursor_of(send_queue).filter(|&index| state.cursors[index].is_lagging) {
                self.mark_lagging(state, index);
            }
        });
    }

    /// Sends what was just appended at `from` to the followers that are not lagging.
    pub(super) fn send_to_followers(&self, state: &mut PartitionState, from: Offset, chunks: Vec<Bytes>) {
        for index in 0..state.cursors.len() {
            if !state.cursors[index].is_lagging {
                assert_eq!(
                    state.cursors[index].next, from,
                    "a follower of {self} that is not lagging has missed records"
                );
                state.cursors[index].sent_recently = true;
                self.try_send(state, index, chunks.clone());
            }
        }
    }

    /// Schedules a high-watermark update for each follower. It is skipped if records carry the new value first.
    pub(super) fn schedule_offsets_update(&self, state: &mut PartitionState) {
        if state.cursors.iter().all(|cursor| cursor.is_update_scheduled || cursor.is_lagging) {
            return;
        }
        let leader_offsets = Some(state.replica.leader_offsets(&state.log));
        for cursor in state
            .cursors
            .iter_mut()
            .filter(|cursor| !cursor.is_update_scheduled && !cursor.is_lagging && cursor.sent != leader_offsets)
        {
            cursor.is_update_scheduled = true;
            cursor.send_queue.schedule_offsets_update(self.id);
        }
    }

    /// Sends the batches that bring a follower to the log end. If the stream's window is full, the follower becomes
    /// lagging.
    fn try_send(&self, state: &mut PartitionState, index: usize, chunks: Vec<Bytes>) {
        let leader_offsets = state.replica.leader_offsets(&state.log);
        let cursor = &mut state.cursors[index];
        if cursor.send_queue.try_send(
            self.id,
            cursor.subscription,
            Update::Records { from: cursor.next, chunks, leader_offsets },
        ) {
            cursor.next = state.log.end();
            cursor.sent = Some(leader_offsets);
        } else {
            self.mark_lagging(state, index);
        }
    }

    fn mark_lagging(&self, state: &mut PartitionState, index: usize) {
        let cursor = &mut state.cursors[index];
        cursor.is_lagging = true;
        let awaited = state.replica.state().isr.contains(&cursor.send_queue.follower);
        cursor.send_queue.enqueue_lagging(self.id, if awaited { Priority::Live } else { Priority::CatchUp });
    }

    /// Finds the batches that a lagging follower needs next. If there are none, it has caught up or its subscription
    /// has ended.
    fn next_slice(
        &self,
        state: &mut PartitionState,
        send_queue: &Arc<LeaderSendQueue>,
        now: MonotonicTime,
    ) -> Option<(SubscriptionId, Slice)> {
        let index = state.cursor_of(send_queue).filter(|&index| state.cursors[index].is_lagging)?;
        let FollowerCursor { next, subscription, .. } = state.cursors[index];
        let (start, end) = (state.log.start(), state.log.end());
        if next == end {
            state.cursors[index].is_lagging = false;
            return None;
        }
        let ending = if next < start && next != LogView::restart_point(&state.log).offset {
            Update::Mismatch(Mismatch::BelowLogStart(LogView::restart_point(&state.log)))
        } else {
            match state.log.read(next.max(start), end, TURN_BYTES, true) {
                // The follower was told to restart at the log start itself, because the batch that contains that offset
                // could not be read.
                Ok(Some(slice)) if slice.first_offset() < next => {
                    Update::Mismatch(Mismatch::BelowLogStart(LogView::restart_point(&state.log)))
                }
                Ok(Some(slice)) => return Some((subscription, slice)),
                Ok(None) => Update::Unavailable(format!("the leader has no batch between offsets {next} and {end}")),
                Err(error) => Update::Unavailable(error.to_string()),
            }
        };
        self.end_subscription(state, index, ending, now);
        None
    }

    /// Sends the result of a catch-up read, and returns whether the subscription goes on.
    fn send_slice(
        &self,
        state: &mut PartitionState,
        index: usize,
        slice: &Slice,
        bytes: io::Result<Bytes>,
        priority: Priority,
        now: MonotonicTime,
    ) -> bool {
        let bytes = match bytes {
            Ok(bytes) => bytes,
            Err(error) => {
                self.end_subscription(state, index, Update::Unavailable(error.to_string()), now);
                return false;
            }
        };
        // The slice may extend through a compaction gap, but the follower's log will end at its last batch.
        let end = batches(&bytes).flatten().last().map_or(slice.next_offset(), |last| Offset(last.next_offset()));
        let leader_offsets = state.replica.leader_offsets(&state.log);
        let cursor = &mut state.cursors[index];
        cursor.send_queue.send(
            self.id,
            cursor.subscription,
            Update::Records { from: cursor.next, chunks: vec![bytes], leader_offsets },
            priority,
        );
        cursor.next = end;
        cursor.sent = Some(leader_offsets);
        cursor.is_lagging = cursor.next < state.log.end();
        true
    }

    fn end_subscription(&self, state: &mut PartitionState, index: usize, ending: Update, now: MonotonicTime) {
        let cursor = state.cursors.swap_remove(index);
        cursor.send_queue.send(self.id, cursor.subscription, ending, Priority::Live);
        state.replica.on_unsubscribed(cursor.send_queue.follower, cursor.subscription, now, now);
    }
}

impl PartitionState {
    fn cursor_of(&self, send_queue: &Arc<LeaderSendQueue>) -> Option<usize> {
        self.cursors.iter().position(|cursor| Arc::ptr_eq(&cursor.send_queue, send_queue))
    }
}
