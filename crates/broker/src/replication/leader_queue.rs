//! What a leader has to send on one follower's stream, and the windows that bound it.

use std::collections::VecDeque;
use std::mem;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::{MonotonicTime, NodeId, PartitionId};
use highwater_rpc::replication::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::codec::{Update, encode_update};
use super::cpu_sharing::STEP_BYTES;
use super::throttle::{self, LONGEST_WAIT, Rates, SharedRate};
use crate::replica::messages::SubscriptionId;
use crate::token_bucket::{Ticket, TokenBucket};

/// The longest pause between pings. A quarter of the lag limit is used if that is shorter.
pub const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A message stops growing at this size, so that the follower can write one while the next is under way.
const MESSAGE_BYTES: u64 = 1 << 20;
/// Each update is charged this much besides its records, so that a window also bounds the number of small updates.
const UPDATE_OVERHEAD: u64 = 512;
/// The part of the live window that is kept for partitions that fell behind, so that the others cannot starve them.
const RESERVED_BYTES: u64 = 2 << 20;

/// Each priority has its own flow-control window. So a replica that copies a whole log puts little ahead of the records
/// that producers wait for, and those records cannot starve it either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// New records, and old ones for a member of the ISR.
    Live,
    CatchUp,
}

pub struct LeaderSendQueue {
    pub follower: NodeId,
    /// The follower's `follower.replication.throttled.rate`, as it last said.
    pub follower_rate: SharedRate,
    inner: Mutex<Inner>,
    /// This is notified when a follower's partition is lagging, and its window has space.
    pub catch_up_due: Notify,
    /// This is notified when a partition has new leader offsets to send.
    pub offsets_update_due: Notify,
}

#[derive(Default)]
struct Inner {
    updates: VecDeque<(pb::Update, Priority, u64)>,
    windows: [WindowState; 2],
    throttled: ThrottledState,
    offsets_updates: Vec<PartitionId>,
    ping: bool,
    last_heard: MonotonicTime,
    closed: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
struct WindowState {
    /// These are running totals of the bytes that were queued, handed to the stream, and handled by the follower.
    queued: u64,
    sent: u64,
    received: u64,
    lagging: VecDeque<PartitionId>,
}

/// Throttled partitions use the window for catch-up traffic, but wait apart, so that they hold up no others.
#[derive(Default)]
struct ThrottledState {
    lagging: VecDeque<PartitionId>,
    /// The next read waits until the leader's throttle has paid for the last.
    last_read: Ticket,
    /// These are running totals of the bytes that count against the follower's throttle, and of its receipts for them.
    queued: u64,
    received: u64,
    receipt_rate: u64,
    /// How long the first partition was last told to wait.
    wait: Option<Duration>,
}

impl Priority {
    /// Returns how much one partition reads before the next lagging partition on its stream is served. A copy that
    /// nobody waits for takes short turns, because live writes wait while one is read, sent or written.
    pub const fn turn_bytes(self) -> usize {
        match self {
            Self::Live => 1 << 20,
            Self::CatchUp => 2 * STEP_BYTES as usize,
        }
    }

    const fn window(self) -> u64 {
        match self {
            Self::Live => 10 << 20,
            Self::CatchUp => 2 << 20,
        }
    }
}

impl LeaderSendQueue {
    pub fn new(follower: NodeId) -> Self {
        Self {
            follower,
            follower_rate: SharedRate::default(),
            inner: Mutex::default(),
            catch_up_due: Notify::new(),
            offsets_update_due: Notify::new(),
        }
    }

    pub fn on_heard(&self, now: MonotonicTime) {
        self.inner.lock().last_heard = now;
    }

    /// Returns whether the follower answers its pings.
    pub fn is_responding(&self, now: MonotonicTime) -> bool {
        now - self.inner.lock().last_heard < 2 * PING_INTERVAL
    }

    /// Sends an update with live priority, and returns false instead if that window is full.
    pub fn try_send(&self, partition: PartitionId, subscription: SubscriptionId, update: Update) -> bool {
        let mut inner = self.inner.lock();
        let has_room = inner.available(Priority::Live) > RESERVED_BYTES;
        if has_room {
            inner.push(partition, subscription, update, Priority::Live);
        }
        has_room
    }

    /// Sends an update whatever the window says. This is for a catch-up read, and for the end of a subscription.
    pub fn send(&self, partition: PartitionId, subscription: SubscriptionId, update: Update, priority: Priority) {
        self.inner.lock().push(partition, subscription, update, priority);
    }

    /// Queues a lagging partition for a catch-up read, after the others of the same priority.
    pub fn enqueue_lagging(&self, partition: PartitionId, priority: Priority) {
        self.inner.lock().windows[priority as usize].lagging.push_back(partition);
        self.catch_up_due.notify_one();
    }

    /// Returns the next lagging partition of this priority, if the window has space.
    pub fn next_lagging(&self, priority: Priority) -> Option<PartitionId> {
        let mut inner = self.inner.lock();
        if inner.available(priority) > 0 { inner.windows[priority as usize].lagging.pop_front() } else { None }
    }

    /// Returns the running total of the catch-up traffic that was queued.
    pub fn catch_up_total(&self) -> u64 {
        self.inner.lock().windows[Priority::CatchUp as usize].queued
    }

    pub fn enqueue_throttled(&self, partition: PartitionId) {
        self.inner.lock().throttled.lagging.push_back(partition);
        self.catch_up_due.notify_one();
    }

    /// Returns the next throttled partition, if its rates allow a read now. One that has no rates any more does not
    /// wait.
    pub fn next_throttled(
        &self,
        rates_of: impl FnOnce(PartitionId) -> Option<Rates>,
        bucket: &Mutex<TokenBucket>,
        now: MonotonicTime,
    ) -> Option<PartitionId> {
        let first = *self.inner.lock().throttled.lagging.front()?;
        // This takes the partition's lock, which comes before that of a queue.
        let rates = rates_of(first).unwrap_or_default();
        let mut inner = self.inner.lock();
        let has_room = inner.available(Priority::CatchUp) > 0;
        let state = &mut inner.throttled;
        state.receipt_rate = rates.receive.unwrap_or(state.receipt_rate);
        let awaits_receipt = rates.receive.is_some_and(|rate| state.queued - state.received >= Rates::window(rate));
        state.wait = if awaits_receipt || !has_room {
            Some(LONGEST_WAIT)
        } else {
            rates.send.and_then(|rate| throttle::wait(&mut bucket.lock(), state.last_read, rate, now))
        };
        state.lagging.pop_front_if(|id| *id == first && state.wait.is_none())
    }

    /// Returns when to call [`Self::next_throttled`] again, even if nothing is notified.
    pub fn throttled_wait(&self) -> Option<Duration> {
        let state = &self.inner.lock().throttled;
        (!state.lagging.is_empty()).then(|| state.wait.unwrap_or_default())
    }

    /// Charges a throttled read. Call this before it is sent, so that the follower learns of both together.
    pub fn charge_throttled(&self, bytes: u64, rates: Rates, bucket: &Mutex<TokenBucket>, now: MonotonicTime) {
        let state = &mut self.inner.lock().throttled;
        if let Some(rate) = rates.send {
            state.last_read = throttle::charge(&mut bucket.lock(), bytes, rate, now);
        }
        if let Some(rate) = rates.receive {
            state.queued += bytes;
            state.receipt_rate = rate;
        }
    }

    pub fn schedule_offsets_update(&self, partition: PartitionId) {
        let mut inner = self.inner.lock();
        if inner.offsets_updates.is_empty() {
            self.offsets_update_due.notify_one();
        }
        inner.offsets_updates.push(partition);
    }

    pub fn take_offsets_updates(&self) -> Vec<PartitionId> {
        mem::take(&mut self.inner.lock().offsets_updates)
    }

    pub fn on_received(&self, traffic: pb::Traffic) {
        let mut inner = self.inner.lock();
        let was_full = inner.available(Priority::CatchUp) == 0;
        for (priority, received) in [(Priority::Live, traffic.live), (Priority::CatchUp, traffic.catch_up)] {
            let state = &mut inner.windows[priority as usize];
            state.received = received.clamp(state.received, state.sent);
            if !state.lagging.is_empty() && inner.available(priority) > 0 {
                self.catch_up_due.notify_one();
            }
        }
        let state = &mut inner.throttled;
        let received = traffic.throttled.clamp(state.received, state.queued);
        let is_new = mem::replace(&mut state.received, received) != received;
        if !state.lagging.is_empty() && (is_new || was_full) {
            self.catch_up_due.notify_one();
        }
    }

    pub fn ping(&self) {
        let mut inner = self.inner.lock();
        inner.ping = true;
        inner.wake();
    }

    /// Ends the stream, and drops everything that is queued.
    pub fn close(&self) {
        let mut before = mem::replace(&mut *self.inner.lock(), Inner { closed: true, ..Inner::default() });
        before.wake();
    }

    /// Returns what is ready as one message, with at most one step of catch-up traffic.
    pub fn poll_message(&self, task: &mut task::Context<'_>) -> Poll<Option<pb::LeaderMessage>> {
        let mut inner = self.inner.lock();
        if inner.closed {
            return Poll::Ready(None);
        }
        if inner.updates.is_empty() && !inner.ping {
            inner.waker = Some(task.waker().clone());
            return Poll::Pending;
        }
        let mut updates = Vec::with_capacity(inner.updates.len());
        let mut size = 0;
        let step_end = inner.windows[Priority::CatchUp as usize].sent + STEP_BYTES;
        while size < MESSAGE_BYTES
            && inner.windows[Priority::CatchUp as usize].sent < step_end
            && let Some((update, priority, cost)) = inner.updates.pop_front()
        {
            inner.windows[priority as usize].sent += cost;
            size += cost;
            updates.push(update);
        }
        let [live, catch_up] = inner.windows.each_ref().map(|priority| priority.sent);
        let ping = mem::take(&mut inner.ping);
        let sent = Some(pb::Traffic { live, catch_up, throttled: inner.throttled.queued });
        Poll::Ready(Some(pb::LeaderMessage { updates, sent, ping, throttled_rate: inner.throttled.receipt_rate }))
    }
}

impl Inner {
    /// A window may be overdrawn by one update, so that a batch of any size gets through.
    fn available(&self, priority: Priority) -> u64 {
        let state = &self.windows[priority as usize];
        if self.closed { 0 } else { priority.window().saturating_sub(state.queued - state.received) }
    }

    fn push(&mut self, partition: PartitionId, subscription: SubscriptionId, update: Update, priority: Priority) {
        let records = match &update {
            Update::Records { chunks, .. } => chunks.iter().map(Bytes::len).sum::<usize>() as u64,
            Update::Mismatch(_) | Update::Unavailable(_) => 0,
        };
        self.windows[priority as usize].queued += records + UPDATE_OVERHEAD;
        self.updates.push_back((encode_update(partition, subscription, update), priority, records + UPDATE_OVERHEAD));
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_updates_share_a_message_and_each_step_of_a_copy_has_its_own() {
        for (priority, expected) in [(Priority::Live, vec![3]), (Priority::CatchUp, vec![1, 1, 1])] {
            let queue = LeaderSendQueue::new(NodeId(2));
            for _ in 0..3 {
                queue.inner.lock().updates.push_back((pb::Update::default(), priority, STEP_BYTES));
            }
            let messages =
                std::iter::from_fn(|| match queue.poll_message(&mut task::Context::from_waker(Waker::noop())) {
                    Poll::Ready(message) => message,
                    Poll::Pending => None,
                });
            assert_eq!(Vec::from_iter(messages.map(|message| message.updates.len())), expected);
        }
    }
}
