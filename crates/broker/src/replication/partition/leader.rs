//! A leader's side of a subscription. A follower that has caught up gets new batches from memory, and a lagging one
//! from disk.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_log::LogSnapshot;
use highwater_metadata::{DiskOperation, LogEnd, MonotonicTime, NodeId, Offset};
use highwater_wire::batch::batches;

use super::{Partition, PartitionState};
use crate::replica::SubscribeResult;
use crate::replica::messages::{LeaderOffsets, Mismatch, ReplicaOffsets, Subscribe, SubscriptionId};
use crate::replication::codec::Update;
use crate::replication::leader_queue::{LeaderSendQueue, Priority};
use crate::replication::throttle::Rates;

/// A turn may add this much that was written during its read.
const MAX_MEANWHILE_BYTES: usize = 4 << 20;

pub(super) struct FollowerCursor {
    send_queue: Arc<LeaderSendQueue>,
    subscription: SubscriptionId,
    /// The follower's log end offset once it has appended everything that was sent.
    pub next: Offset,
    sent: Option<LeaderOffsets>,
    /// Whether the partition waits in the send queue for a catch-up read.
    is_lagging: bool,
    /// Whether it waits there among the throttled partitions.
    is_throttled: bool,
    is_reading: bool,
    /// Whether the partition waits in the send queue to send its leader offsets.
    is_update_scheduled: bool,
    /// Whether records were sent since the last offsets update was due.
    sent_recently: bool,
    /// What has been written since a catch-up read began, with its size, unless that is too much. Under load more is
    /// written during every read, so only this can close the last gap.
    written_meanwhile: Option<Box<(usize, Vec<Bytes>)>>,
}

/// The result of a catch-up read.
enum CatchUp {
    Batches(Bytes),
    BelowLogStart(LogEnd),
    Failed(String),
}

impl Partition {
    pub(in crate::replication) fn on_subscribe(
        self: &Arc<Self>,
        send_queue: &Arc<LeaderSendQueue>,
        subscribe: &Subscribe,
    ) -> SubscribeResult {
        self.update(|state, now| {
            if state.replica.leads().is_some() && state.log.known_restart_point().is_none() {
                self.read_restart_point(state);
                return SubscribeResult::Deferred;
            }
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
                is_throttled: false,
                is_reading: false,
                is_update_scheduled: false,
                sent_recently: false,
                written_meanwhile: None,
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
        self.read_and_send(send_queue, priority, None);
    }

    /// Like [`Self::catch_up`], when it is the turn of a throttled partition.
    pub(in crate::replication) fn catch_up_throttled(self: &Arc<Self>, send_queue: &Arc<LeaderSendQueue>) {
        self.read_and_send(send_queue, Priority::CatchUp, Some(self.throttled_rates(send_queue).unwrap_or_default()));
    }

    /// Returns the rates of a follower that waits among the throttled partitions.
    pub(in crate::replication) fn throttled_rates(&self, send_queue: &Arc<LeaderSendQueue>) -> Option<Rates> {
        self.inspect(|state| {
            let index = state.cursor_of(send_queue).filter(|index| state.cursors[*index].is_throttled)?;
            self.rates(state, index)
        })
    }

    /// Queues a throttled follower again as soon as its throttle has ended, or producers wait for it.
    pub(super) fn release_unthrottled(&self, state: &mut PartitionState) {
        for index in 0..state.cursors.len() {
            if state.cursors[index].is_throttled && self.rates(state, index).is_none() {
                self.mark_lagging(state, index);
            }
        }
    }

    /// Returns the rates to which a lagging follower is held, if it is throttled.
    fn rates(&self, state: &PartitionState, index: usize) -> Option<Rates> {
        let send_queue = &state.cursors[index].send_queue;
        let brokers = Rates { send: self.shared.throttles.leader_rate.get(), receive: send_queue.follower_rate.get() };
        let rates =
            brokers.for_replica(state.log.settings(), self.id.index, state.replica.state(), send_queue.follower);
        rates.filter(|_| !state.replica.awaits(send_queue.follower))
    }

    fn read_and_send(self: &Arc<Self>, send_queue: &Arc<LeaderSendQueue>, priority: Priority, rates: Option<Rates>) {
        let begun = self.update(|state, _| state.begin_catch_up(send_queue, rates.is_some()));
        let Some((subscription, next, log)) = begun else { return };
        let call = self.shared.disk_waits.begin(self.id, DiskOperation::Read, Duration::ZERO);
        let max_bytes = rates.map_or(usize::MAX, Rates::read_bytes).clamp(1, priority.turn_bytes());
        let found = read_for_follower(&log, next, max_bytes);
        drop(call);
        self.update(|state, now| {
            // A leader never truncates. So while the subscription lasts, these are the bytes that were found.
            let same = |index: &usize| state.cursors[*index].subscription == subscription;
            let Some(index) = state.cursor_of(send_queue).filter(same) else { return };
            state.cursors[index].is_reading = false;
            let (_, meanwhile) = *state.cursors[index].written_meanwhile.take().unwrap_or_default();
            match found {
                CatchUp::Batches(bytes) => {
                    // The read may extend through a compaction gap, but the follower's log ends at its last batch.
                    let last = batches(&bytes).flatten().last().expect("a read that succeeds has a valid batch");
                    let mut end = Offset(last.next_offset());
                    let mut chunks = vec![bytes];
                    if end == log.end() && !meanwhile.is_empty() {
                        end = state.log.end();
                        chunks.extend(meanwhile);
                    }
                    if let Some(rates) = rates {
                        let bytes = chunks.iter().map(Bytes::len).sum::<usize>() as u64;
                        send_queue.charge_throttled(bytes, rates, &self.shared.throttles.sent, now);
                    }
                    self.send_catch_up(state, index, chunks, end, priority);
                }
                CatchUp::BelowLogStart(point) => {
                    state.log.remember_restart_point(&log, point);
                    self.end_subscription(state, index, Update::Mismatch(Mismatch::BelowLogStart(point)), now);
                }
                CatchUp::Failed(_) if state.log.has_changed_since(&log) => self.mark_lagging(state, index),
                CatchUp::Failed(cause) => self.end_subscription(state, index, Update::Unavailable(cause), now),
            }
        });
    }

    /// Sends what was just written at `from` to the followers that are not lagging.
    pub(super) fn send_to_followers(&self, state: &mut PartitionState, from: Offset, chunks: Vec<Bytes>) {
        for index in 0..state.cursors.len() {
            let cursor = &mut state.cursors[index];
            if !cursor.is_lagging {
                assert_eq!(cursor.next, from, "a follower of {self} that is not lagging has missed records");
                cursor.sent_recently = true;
                self.try_send(state, index, chunks.clone());
            } else if let Some((size, kept)) = cursor.written_meanwhile.as_deref_mut() {
                *size += chunks.iter().map(Bytes::len).sum::<usize>();
                kept.extend_from_slice(&chunks);
                cursor.written_meanwhile.take_if(|meanwhile| meanwhile.0 > MAX_MEANWHILE_BYTES);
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
        let is_throttled = self.rates(state, index).is_some();
        let cursor = &mut state.cursors[index];
        cursor.is_lagging = true;
        cursor.is_throttled = is_throttled;
        if is_throttled {
            return cursor.send_queue.enqueue_throttled(self.id);
        }
        let awaited = state.replica.state().isr.contains(&cursor.send_queue.follower);
        cursor.send_queue.enqueue_lagging(self.id, if awaited { Priority::Live } else { Priority::CatchUp });
    }

    /// Sends batches that bring a lagging follower to `end`.
    fn send_catch_up(
        &self,
        state: &mut PartitionState,
        index: usize,
        chunks: Vec<Bytes>,
        end: Offset,
        priority: Priority,
    ) {
        let leader_offsets = state.replica.leader_offsets(&state.log);
        let cursor = &mut state.cursors[index];
        let update = Update::Records { from: cursor.next, chunks, leader_offsets };
        cursor.send_queue.send(self.id, cursor.subscription, update, priority);
        cursor.next = end;
        cursor.sent = Some(leader_offsets);
        cursor.is_lagging = false;
        if end < state.log.end() {
            self.mark_lagging(state, index);
        }
    }

    /// Reads the restart point, and then has the deferred subscriptions tried again.
    fn read_restart_point(self: &Arc<Self>, state: &mut PartitionState) {
        if std::mem::replace(&mut state.is_reading_restart_point, true) {
            return;
        }
        let log = state.log.snapshot(state.log.start());
        let partition = self.clone();
        self.shared.env.spawn_disk_job(move || {
            let point = restart_point(&log);
            partition.update(|state, _| {
                state.is_reading_restart_point = false;
                state.log.remember_restart_point(&log, point);
            });
            partition.shared.applier.due.notify_one();
        });
    }

    fn end_subscription(&self, state: &mut PartitionState, index: usize, ending: Update, now: MonotonicTime) {
        let cursor = state.cursors.swap_remove(index);
        cursor.send_queue.send(self.id, cursor.subscription, ending, Priority::Live);
        state.replica.on_unsubscribed(cursor.send_queue.follower, cursor.subscription, now, now);
    }
}

impl PartitionState {
    /// Returns where a lagging follower is, and the log from there on. Without that, it has caught up or its
    /// subscription has ended.
    fn begin_catch_up(
        &mut self,
        send_queue: &Arc<LeaderSendQueue>,
        is_throttled_turn: bool,
    ) -> Option<(SubscriptionId, Offset, LogSnapshot)> {
        // A partition whose throttle has begun or ended may still have a turn in the other queue.
        let index =
            self.cursor_of(send_queue).filter(|index| self.cursors[*index].is_throttled == is_throttled_turn)?;
        let cursor = &mut self.cursors[index];
        cursor.is_throttled = false;
        cursor.is_lagging &= cursor.next < self.log.end();
        // The partition may be queued twice, and the first read may still be running.
        if !cursor.is_lagging || std::mem::replace(&mut cursor.is_reading, true) {
            return None;
        }
        cursor.written_meanwhile = Some(Box::default());
        Some((cursor.subscription, cursor.next, self.log.snapshot(cursor.next)))
    }

    fn cursor_of(&self, send_queue: &Arc<LeaderSendQueue>) -> Option<usize> {
        self.cursors.iter().position(|cursor| Arc::ptr_eq(&cursor.send_queue, send_queue))
    }
}

/// Reads the batches that a follower at `next` needs. This blocks.
fn read_for_follower(log: &LogSnapshot, next: Offset, max_bytes: usize) -> CatchUp {
    let (start, end) = (log.start(), log.end());
    if next < start && next != restart_point(log).offset {
        return CatchUp::BelowLogStart(restart_point(log));
    }
    match log.read(next.max(start), end, max_bytes, true) {
        // The follower was told to restart at the log start itself, because the batch that contains that offset could
        // not be read.
        Ok(Some(slice)) if slice.first_offset() < next => CatchUp::BelowLogStart(restart_point(log)),
        Ok(Some(slice)) => slice.read().map_or_else(|error| CatchUp::Failed(error.to_string()), CatchUp::Batches),
        Ok(None) => CatchUp::Failed(format!("the leader has no batch between offsets {next} and {end}")),
        Err(error) => CatchUp::Failed(error.to_string()),
    }
}

/// If the first batch cannot be read, the follower learns that when the leader tries to send it. This blocks.
fn restart_point(log: &LogSnapshot) -> LogEnd {
    log.restart_point().unwrap_or(log.restart_point_at(log.start()))
}
