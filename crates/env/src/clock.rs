//! A monotonic clock that stops while the process is paused.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use highwater_metadata::MonotonicTime;
use tokio::time::Instant;

/// Measures the time for which the process was running. Peer timeouts use this clock, so that a node that was frozen
/// does not wake up and time out all its peers.
///
/// The owner calls [`tick`](Self::tick) every [`TICK`](Self::TICK), from the runtime that receives the peers' messages.
/// When the ticks stop, so does the clock.
#[derive(Debug)]
pub struct PauseAwareClock {
    origin: Instant,
    /// The total time for which the process was paused, in microseconds.
    frozen: AtomicU64,
    /// The reading, in microseconds, at which the clock stops unless it is ticked.
    limit: AtomicU64,
}

/// The process counts as paused this long after a tick. A busy machine delays a tick by less.
const GRACE_MICROS: u64 = 400_000;

impl PauseAwareClock {
    pub const TICK: Duration = Duration::from_millis(200);

    #[inline]
    pub fn now(&self) -> MonotonicTime {
        MonotonicTime(Duration::from_micros(self.reading(self.elapsed())))
    }

    pub fn tick(&self) {
        self.tick_at(self.elapsed());
    }

    fn tick_at(&self, elapsed: u64) {
        let reading = self.reading(elapsed);
        // With the stores in this order, a reader that sees the new limit also sees the paused time.
        self.frozen.store(elapsed - reading, Ordering::Release);
        self.limit.store(reading + GRACE_MICROS, Ordering::Release);
    }

    #[inline]
    fn reading(&self, elapsed: u64) -> u64 {
        let limit = self.limit.load(Ordering::Acquire);
        elapsed.saturating_sub(self.frozen.load(Ordering::Acquire)).min(limit)
    }

    #[inline]
    fn elapsed(&self) -> u64 {
        u64::try_from(self.origin.elapsed().as_micros()).unwrap_or(u64::MAX)
    }
}

impl Default for PauseAwareClock {
    fn default() -> Self {
        Self { origin: Instant::now(), frozen: AtomicU64::new(0), limit: AtomicU64::new(GRACE_MICROS) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freeze_does_not_count() {
        let clock = PauseAwareClock::default();
        clock.tick_at(200_000);
        assert_eq!(clock.reading(300_000), 300_000);
        assert_eq!(clock.reading(9_000_000), 600_000, "it stops before the next tick runs");
        clock.tick_at(9_000_000);
        assert_eq!(clock.reading(9_100_000), 700_000);
    }
}
