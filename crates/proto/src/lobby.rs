//! A bounded place for connections that have not yet shown who they are.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;

/// When it is full, the one that has been there longest makes room. An honest caller is through in milliseconds, so
/// silent connections cannot keep it out, however many they are.
pub struct Lobby {
    capacity: usize,
    patience: Duration,
    /// Dropping a sender turns its connection out.
    places: Mutex<VecDeque<oneshot::Sender<()>>>,
    tickets: Arc<Semaphore>,
}

impl Lobby {
    pub fn new(capacity: usize, patience: Duration) -> Self {
        Self::within(capacity, Semaphore::MAX_PERMITS, patience)
    }

    /// A lobby with `sockets` [tickets](Self::ticket). At least a quarter of them are for those that have just arrived
    /// or are leaving, since a busy runtime would be slow to work off a backlog one connection at a time.
    pub fn within(capacity: usize, sockets: usize, patience: Duration) -> Self {
        let capacity = capacity.min(sockets - sockets.div_ceil(4));
        Self { capacity, patience, places: Mutex::default(), tickets: Arc::new(Semaphore::new(sockets)) }
    }

    /// An accept loop takes one for each socket, and keeps it for as long as the socket is here. Otherwise a burst
    /// could use up the process's descriptors before any of its connections had been turned out.
    pub async fn ticket(&self) -> OwnedSemaphorePermit {
        self.tickets.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// `None` if the work took too long, or had to make room.
    pub async fn host<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (place, turned_out) = oneshot::channel();
        {
            let mut places = self.places.lock().unwrap_or_else(PoisonError::into_inner);
            places.retain(|place| !place.is_closed());
            if places.len() >= self.capacity {
                places.pop_front();
            }
            places.push_back(place);
        }
        tokio::select! {
            biased;
            outcome = timeout(self.patience, work) => outcome.ok(),
            _ = turned_out => None,
        }
    }
}
