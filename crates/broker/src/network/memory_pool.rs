//! The shell around [`MemoryPoolState`]: its lock, the wake-ups, and one lease for each connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::memory_state::{LeaseId, MemoryPoolState, Reservation, ReservationResult, Stall};

/// A connection may hold this much without telling the pool. Most never hold more, and so never wait or take the pool's
/// lock.
const ALLOWANCE: usize = 8 << 10;
const EVICTION_INTERVAL: Duration = Duration::from_millis(100);

pub struct MemoryPool {
    inner: Mutex<MemoryPoolInner>,
    is_far_over_limit: AtomicBool,
    pressure: Notify,
    next_id: AtomicU64,
}

struct MemoryPoolInner {
    state: MemoryPoolState,
    signals: FxHashMap<LeaseId, Arc<Signals>>,
}

#[derive(Default)]
struct Signals {
    granted: Notify,
    is_waiting: AtomicBool,
    evicted: Notify,
}

/// One connection's share of the pool. Only that connection's task uses it.
pub struct MemoryLease<'a> {
    memory: &'a MemoryPool,
    id: LeaseId,
    signals: Arc<Signals>,
    is_tracked: AtomicBool,
}

impl MemoryPool {
    pub fn new(limit: Option<usize>) -> Self {
        let inner =
            MemoryPoolInner { state: MemoryPoolState::new(limit.unwrap_or(usize::MAX)), signals: FxHashMap::default() };
        Self { inner: inner.into(), is_far_over_limit: false.into(), pressure: Notify::new(), next_id: 0.into() }
    }

    pub fn lease(&self) -> MemoryLease<'_> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let signals = Arc::<Signals>::default();
        self.inner.lock().signals.insert(id, signals.clone());
        MemoryLease { memory: self, id, signals, is_tracked: false.into() }
    }

    /// Closes stalled connections while there is pressure, and sleeps otherwise.
    pub async fn evict_stalled(&self) {
        loop {
            self.pressure.notified().await;
            self.update(|state| state.evict(Instant::now()));
            sleep(EVICTION_INTERVAL).await;
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut MemoryPoolState) -> T) -> T {
        let MemoryPoolInner { state, signals } = &mut *self.inner.lock();
        let outcome = change(state);
        for (id, result) in state.results.drain(..) {
            match (signals.get(&id), result) {
                (Some(signals), ReservationResult::Granted) => {
                    signals.is_waiting.store(false, Ordering::Relaxed);
                    signals.granted.notify_one();
                }
                (Some(signals), ReservationResult::Evicted) => signals.evicted.notify_one(),
                (None, _) => {}
            }
        }
        self.is_far_over_limit.store(state.is_far_over_limit(), Ordering::Relaxed);
        if state.is_under_pressure() {
            self.pressure.notify_one();
        }
        outcome
    }
}

impl MemoryLease<'_> {
    /// Records how much the connection holds now; see [`MemoryPoolState::hold`].
    pub fn hold(&self, bytes: usize, stall: Option<Stall>) {
        let counts = bytes > ALLOWANCE;
        if self.is_tracked.swap(counts, Ordering::Relaxed) || counts {
            self.memory.update(|state| state.hold(self.id, if counts { bytes } else { 0 }, stall));
        }
    }

    /// Waits until the reservation is granted, and returns whether it had to wait. If this is cancelled, the next
    /// [`hold`](Self::hold) corrects the pool's state.
    pub async fn reserve(&self, reservation: Reservation) -> bool {
        if reservation.total <= ALLOWANCE {
            return false;
        }
        self.is_tracked.store(true, Ordering::Relaxed);
        let is_waiting = &self.signals.is_waiting;
        let is_granted = self.memory.update(|state| {
            is_waiting.store(true, Ordering::Relaxed);
            state.reserve(self.id, reservation)
        });
        while !is_granted && is_waiting.load(Ordering::Relaxed) {
            self.signals.granted.notified().await;
        }
        !is_granted
    }

    /// Waits for a moment if unread responses have piled up, so that their connections close before more are made.
    pub async fn wait_for_drain(&self) {
        let memory = self.memory;
        while memory.is_far_over_limit.load(Ordering::Relaxed) && memory.update(|state| state.evict(Instant::now())) {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Waits until the connection is to be closed for its memory.
    pub async fn evicted(&self) {
        self.signals.evicted.notified().await;
    }
}

impl Drop for MemoryLease<'_> {
    fn drop(&mut self) {
        self.hold(0, None);
        self.memory.inner.lock().signals.remove(&self.id);
    }
}
