//! What a leader has to send on one follower's stream, and the windows that bound it.

use std::collections::VecDeque;
use std::mem;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::{Moment, NodeId, PartitionId};
use highwater_proto::replication::v1 as pb;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::codec::{Update, encode_update};
use crate::replica::messages::SubscriptionId;

/// The longest pause between pings. A quarter of the lag limit is used if that is shorter.
pub const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A message stops growing at this size, so that the follower can write one while the next is under way.
const MESSAGE_BYTES: u64 = 1 << 20;
/// What an update counts beside its records, so that a window also bounds the number of small ones.
const UPDATE_OVERHEAD: u64 = 512;
/// The part of the live window that is kept for partitions that fell behind, so that the others cannot starve them.
const RESERVED_BYTES: u64 = 2 << 20;

/// Each lane has a window of its own. So a replica that copies a whole log puts little ahead of the records that
/// producers wait for, and those cannot starve it either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// New records, and old ones for a member of the ISR.
    Live,
    CatchUp,
}

pub struct Outbox {
    pub follower: NodeId,
    inner: Mutex<Inner>,
    /// A partition is behind, and its lane has room.
    pub turn_due: Notify,
    /// A partition has new marks.
    pub marks_due: Notify,
}

#[derive(Default)]
struct Inner {
    updates: VecDeque<(pb::Update, Lane, u64)>,
    lanes: [LaneState; 2],
    noticed: Vec<PartitionId>,
    ping: bool,
    heard: Moment,
    closed: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
struct LaneState {
    /// Running totals of what was put in the outbox, taken out for the stream, and dealt with by the follower.
    queued: u64,
    sent: u64,
    received: u64,
    behind: VecDeque<PartitionId>,
}

impl Lane {
    const fn window(self) -> u64 {
        match self {
            Self::Live => 10 << 20,
            Self::CatchUp => 2 << 20,
        }
    }
}

impl Outbox {
    pub fn new(follower: NodeId) -> Self {
        Self { follower, inner: Mutex::default(), turn_due: Notify::new(), marks_due: Notify::new() }
    }

    pub fn on_heard(&self, now: Moment) {
        self.inner.lock().heard = now;
    }

    /// Whether the follower answers its pings.
    pub fn is_answered(&self, now: Moment) -> bool {
        now - self.inner.lock().heard < 2 * PING_INTERVAL
    }

    /// Sends an update in the live lane, if that has room.
    pub fn offer(&self, partition: PartitionId, subscription: SubscriptionId, update: Update) -> bool {
        let mut inner = self.inner.lock();
        let welcome = inner.room(Lane::Live) > RESERVED_BYTES;
        if welcome {
            inner.push(partition, subscription, update, Lane::Live);
        }
        welcome
    }

    /// Sends an update that has had its turn, or that ends a subscription.
    pub fn send(&self, partition: PartitionId, subscription: SubscriptionId, update: Update, lane: Lane) {
        self.inner.lock().push(partition, subscription, update, lane);
    }

    /// Gives a partition that is behind a turn, after the others in its lane.
    pub fn queue(&self, partition: PartitionId, lane: Lane) {
        self.inner.lock().lanes[lane as usize].behind.push_back(partition);
        self.turn_due.notify_one();
    }

    /// The partition whose turn it is in this lane, if the lane has room.
    pub fn next_turn(&self, lane: Lane) -> Option<PartitionId> {
        let mut inner = self.inner.lock();
        if inner.room(lane) > 0 { inner.lanes[lane as usize].behind.pop_front() } else { None }
    }

    pub fn notice(&self, partition: PartitionId) {
        let mut inner = self.inner.lock();
        if inner.noticed.is_empty() {
            self.marks_due.notify_one();
        }
        inner.noticed.push(partition);
    }

    pub fn take_noticed(&self) -> Vec<PartitionId> {
        mem::take(&mut self.inner.lock().noticed)
    }

    pub fn on_received(&self, traffic: pb::Traffic) {
        let mut inner = self.inner.lock();
        for (lane, received) in [(Lane::Live, traffic.live), (Lane::CatchUp, traffic.catch_up)] {
            let state = &mut inner.lanes[lane as usize];
            state.received = received.clamp(state.received, state.sent);
            if !state.behind.is_empty() && inner.room(lane) > 0 {
                self.turn_due.notify_one();
            }
        }
    }

    pub fn ping(&self) {
        let mut inner = self.inner.lock();
        inner.ping = true;
        inner.wake();
    }

    /// Ends the stream, and lets go of everything that waited for it.
    pub fn close(&self) {
        let mut before = mem::replace(&mut *self.inner.lock(), Inner { closed: true, ..Inner::default() });
        before.wake();
    }

    /// Everything that is ready, as one message.
    pub fn poll_message(&self, task: &mut task::Context<'_>) -> Poll<Option<pb::LeaderMessage>> {
        let mut inner = self.inner.lock();
        if inner.closed {
            return Poll::Ready(None);
        }
        if inner.updates.is_empty() && !inner.ping {
            inner.waker = Some(task.waker().clone());
            return Poll::Pending;
        }
        let (mut updates, mut size) = (Vec::with_capacity(inner.updates.len()), 0);
        while size < MESSAGE_BYTES
            && let Some((update, lane, cost)) = inner.updates.pop_front()
        {
            inner.lanes[lane as usize].sent += cost;
            size += cost;
            updates.push(update);
        }
        let [live, catch_up] = inner.lanes.each_ref().map(|lane| lane.sent);
        let ping = mem::take(&mut inner.ping);
        Poll::Ready(Some(pb::LeaderMessage { updates, sent: Some(pb::Traffic { live, catch_up }), ping }))
    }
}

impl Inner {
    /// A window may be overdrawn by one update, so that a batch of any size gets through.
    fn room(&self, lane: Lane) -> u64 {
        let state = &self.lanes[lane as usize];
        if self.closed { 0 } else { lane.window().saturating_sub(state.queued - state.received) }
    }

    fn push(&mut self, partition: PartitionId, subscription: SubscriptionId, update: Update, lane: Lane) {
        let records = match &update {
            Update::Records { chunks, .. } => chunks.iter().map(Bytes::len).sum::<usize>() as u64,
            Update::Mismatch(_) | Update::Unavailable(_) => 0,
        };
        self.lanes[lane as usize].queued += records + UPDATE_OVERHEAD;
        self.updates.push_back((encode_update(partition, subscription, update), lane, records + UPDATE_OVERHEAD));
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
