//! A bounded place for connections that have not yet shown who they are.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

/// When it is full, the one that has been there longest makes room. An honest caller is through in milliseconds, so
/// silent connections cannot keep it out, however many they are.
pub struct Lobby {
    capacity: usize,
    patience: Duration,
    /// Dropping a sender turns its connection out.
    places: Mutex<VecDeque<oneshot::Sender<()>>>,
}

impl Lobby {
    pub fn new(capacity: usize, patience: Duration) -> Self {
        Self { capacity, patience, places: Mutex::default() }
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
