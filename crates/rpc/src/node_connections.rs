//! Limits the authenticated gRPC connections of a listener.
//!
//! Followers, brokers and Raft leaders send a message at least once a second. So at the limit, an idle connection is
//! closed to admit a new one, and no number of idle connections can lock a node out.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Context;
use std::time::Duration;

use futures_util::task::AtomicWaker;
use tokio::time::{Instant, sleep};

/// A connection that has sent a whole message is not evicted until it has been idle for this long.
const PROTECTED_SILENCE: Duration = Duration::from_secs(3);

pub struct NodeConnections {
    capacity: usize,
    first_message_limit: Duration,
    open: Mutex<Vec<Arc<Activity>>>,
}

/// One connection's slot, which is freed on drop.
pub struct ConnectionSlot(Arc<Activity>);

/// Tracks the gRPC traffic of one connection. HTTP/2's own frames, such as pings, do not count.
pub struct Activity {
    opened: Instant,
    /// The time of the last bytes, in microseconds since `opened`.
    last_bytes: AtomicU64,
    has_sent_message: AtomicBool,
    is_closed: AtomicBool,
    socket_task: AtomicWaker,
}

impl NodeConnections {
    /// Creates a limiter. A connection that stalls for `first_message_limit` before its first whole message is closed
    /// even below the limit.
    pub fn new(capacity: usize, first_message_limit: Duration) -> Self {
        Self { capacity, first_message_limit, open: Mutex::default() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes a slot for a new connection. Returns `None` if every slot is held by a connection that is in use.
    pub fn admit(&self) -> Option<ConnectionSlot> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|activity| !activity.is_closed.load(Ordering::SeqCst));
        let now = Instant::now();
        if open.len() >= self.capacity {
            let is_idle = |it: &&Arc<Activity>| !it.has_sent_message() || now - it.last_active() >= PROTECTED_SILENCE;
            open.iter().filter(is_idle).min_by_key(|activity| activity.last_active())?.close();
        }
        let activity = Arc::new(Activity {
            opened: now,
            last_bytes: AtomicU64::new(0),
            has_sent_message: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            socket_task: AtomicWaker::new(),
        });
        open.push(activity.clone());
        tokio::spawn(await_first_message(Arc::downgrade(&activity), self.first_message_limit));
        Some(ConnectionSlot(activity))
    }

    /// Revokes every slot.
    pub fn close_all(&self) {
        self.open.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(|activity| activity.close());
    }
}

impl ConnectionSlot {
    pub fn activity(&self) -> Arc<Activity> {
        self.0.clone()
    }

    /// Returns whether the connection must close. If not, the task is woken when that changes.
    pub fn is_revoked(&self, task: &Context<'_>) -> bool {
        self.0.socket_task.register(task.waker());
        self.0.is_closed.load(Ordering::SeqCst)
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::SeqCst);
        // The waker would keep the connection's task in memory.
        self.0.socket_task.take();
    }
}

impl Activity {
    pub(crate) fn note_bytes(&self) {
        self.last_bytes.store(self.opened.elapsed().as_micros() as u64, Ordering::Relaxed);
    }

    pub(crate) fn note_message(&self) {
        self.has_sent_message.store(true, Ordering::Relaxed);
    }

    fn has_sent_message(&self) -> bool {
        self.has_sent_message.load(Ordering::Relaxed)
    }

    fn last_active(&self) -> Instant {
        self.opened + Duration::from_micros(self.last_bytes.load(Ordering::Relaxed))
    }

    fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.socket_task.wake();
    }
}

async fn await_first_message(activity: Weak<Activity>, limit: Duration) {
    let mut left = limit;
    loop {
        sleep(left).await;
        let Some(activity) = activity.upgrade().filter(|activity| !activity.has_sent_message()) else { return };
        left = limit.saturating_sub(activity.last_active().elapsed());
        if left.is_zero() {
            return activity.close();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn is_revoked(place: &ConnectionSlot) -> bool {
        place.is_revoked(&Context::from_waker(Waker::noop()))
    }

    #[tokio::test]
    async fn an_idle_connection_makes_room_and_one_in_use_does_not() {
        let connections = NodeConnections::new(2, Duration::from_secs(60));
        let busy = connections.admit().unwrap();
        let idle = connections.admit().unwrap();
        busy.activity().note_message();
        let newcomer = connections.admit().unwrap();
        assert_eq!([&busy, &idle, &newcomer].map(is_revoked), [false, true, false]);

        newcomer.activity().note_message();
        assert!(connections.admit().is_none());
        drop(busy);
        assert!(connections.admit().is_some() && !is_revoked(&newcomer));
    }
}
