//! Limits the connections that have not authenticated yet.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;

/// When the limit is reached, the oldest unauthenticated connection is closed. A legitimate peer authenticates within
/// milliseconds, so no number of idle connections can lock it out.
pub struct HandshakeLimiter {
    capacity: usize,
    time_limit: Duration,
    /// Dropping a sender closes its connection.
    pending: Mutex<VecDeque<oneshot::Sender<()>>>,
    tickets: Arc<Semaphore>,
}

impl HandshakeLimiter {
    pub fn new(capacity: usize, time_limit: Duration) -> Self {
        Self::within(capacity, Semaphore::MAX_PERMITS, time_limit)
    }

    /// Creates a limiter with `sockets` [permits](Self::acquire_permit). At least a quarter of them are reserved for
    /// connections that are just opening or closing, because a busy runtime would be slow to clear a backlog one
    /// connection at a time.
    pub fn within(capacity: usize, sockets: usize, time_limit: Duration) -> Self {
        let capacity = capacity.min(sockets - sockets.div_ceil(4));
        Self { capacity, time_limit, pending: Mutex::default(), tickets: Arc::new(Semaphore::new(sockets)) }
    }

    /// Waits for a permit. An accept loop takes one for each socket, and holds it until the socket has authenticated or
    /// closed. Otherwise a burst could use up the process's file descriptors before any connection was evicted.
    pub async fn acquire_permit(&self) -> OwnedSemaphorePermit {
        self.tickets.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Runs a connection's handshake. Returns `None` if it timed out or was evicted.
    pub async fn run_handshake<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (evict, evicted) = oneshot::channel();
        {
            let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
            pending.retain(|evict| !evict.is_closed());
            if pending.len() >= self.capacity {
                pending.pop_front();
            }
            pending.push_back(evict);
        }
        tokio::select! {
            biased;
            outcome = timeout(self.time_limit, work) => outcome.ok(),
            _ = evicted => None,
        }
    }
}
