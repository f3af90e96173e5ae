//! What a follower has to send on one stream to its leader.

use std::task::{self, Poll, Waker};

use highwater_metadata::{MonotonicTime, NodeId, PartitionId};
use highwater_rpc::replication::v1 as pb;
use parking_lot::Mutex;

use super::codec::{encode_partition, encode_progress, encode_subscribe};
use crate::replica::messages::{ReplicaOffsets, Subscribe, SubscriptionId};

/// A receipt is sent without an acknowledgement once this many bytes have arrived since the last receipt.
const RECEIPT_BYTES: u64 = 256 << 10;

/// This queue needs no bound of its own, because each acknowledgement answers records that came through the leader's
/// window, or a flush of them.
pub struct FollowerSendQueue {
    pub leader: NodeId,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    message: pb::FollowerMessage,
    ready: bool,
    received: pb::Traffic,
    told: pb::Traffic,
    /// The partition for whose write the receipts of catch-up traffic are kept back, and the time at which that ends.
    pause: Option<(PartitionId, MonotonicTime)>,
    closed: bool,
    waker: Option<Waker>,
}

impl FollowerSendQueue {
    pub fn new(hello: pb::Hello) -> Self {
        let leader = NodeId(hello.leader);
        let message = pb::FollowerMessage { hello: Some(hello), ..Default::default() };
        Self { leader, inner: Mutex::new(Inner { message, ready: true, ..Inner::default() }) }
    }

    pub fn subscribe(&self, partition: PartitionId, subscribe: &Subscribe) {
        self.send(|message| message.subscribes.push(encode_subscribe(partition, subscribe)));
    }

    pub fn unsubscribe(&self, partition: PartitionId, subscription: SubscriptionId) {
        let unsubscribe = pb::Unsubscribe { partition: encode_partition(partition), subscription: subscription.number };
        self.send(|message| message.unsubscribes.push(unsubscribe));
    }

    pub fn acknowledge(&self, partition: PartitionId, subscription: SubscriptionId, progress: ReplicaOffsets) {
        let partition = encode_partition(partition);
        let progress = encode_progress(progress);
        self.send(|message| {
            message.acknowledges.push(pb::Acknowledge { partition, subscription: subscription.number, progress });
        });
    }

    /// Lets the leader's window for catch-up reads run full. The records that producers wait for go on.
    pub fn pause_catch_up(&self, partition: PartitionId, until: MonotonicTime) {
        self.inner.lock().pause = Some((partition, until));
    }

    pub fn resume_catch_up(&self, partition: PartitionId) {
        let mut inner = self.inner.lock();
        if inner.pause.take_if(|(paused_for, _)| *paused_for == partition).is_some() {
            inner.wake();
        }
    }

    /// Call this when a message from the leader has been handled.
    pub fn on_received(&self, traffic: pb::Traffic, ping: bool, now: MonotonicTime) {
        let mut inner = self.inner.lock();
        inner.pause.take_if(|(_, until)| *until <= now);
        inner.received = pb::Traffic { throttled: inner.received.throttled, ..traffic };
        let total = |traffic: pb::Traffic| traffic.live.saturating_add(traffic.catch_up);
        if ping || total(traffic).saturating_sub(total(inner.told)) >= RECEIPT_BYTES {
            inner.wake();
        }
    }

    /// Gives the receipt for throttled traffic, up to this running total.
    pub fn on_throttled_paid(&self, total: u64) {
        let mut inner = self.inner.lock();
        inner.received.throttled = total;
        inner.wake();
    }

    pub fn close(&self) {
        let mut inner = self.inner.lock();
        inner.closed = true;
        inner.message = pb::FollowerMessage::default();
        inner.wake();
    }

    /// Returns everything that is ready, as one message.
    pub fn poll_message(&self, task: &mut task::Context<'_>) -> Poll<Option<pb::FollowerMessage>> {
        let mut inner = self.inner.lock();
        if inner.closed {
            return Poll::Ready(None);
        }
        if !std::mem::take(&mut inner.ready) {
            inner.waker = Some(task.waker().clone());
            return Poll::Pending;
        }
        let catch_up = if inner.pause.is_some() { inner.told.catch_up } else { inner.received.catch_up };
        inner.told = pb::Traffic { catch_up, ..inner.received };
        Poll::Ready(Some(pb::FollowerMessage { received: Some(inner.told), ..std::mem::take(&mut inner.message) }))
    }

    fn send(&self, add: impl FnOnce(&mut pb::FollowerMessage)) {
        let mut inner = self.inner.lock();
        if !inner.closed {
            add(&mut inner.message);
            inner.wake();
        }
    }
}

impl Inner {
    fn wake(&mut self) {
        self.ready = true;
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
