//! A monotonic clock that stands still while the process does.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::Moment;

/// Measures the time for which its owner was running. Peers are judged by it, so that a node that was frozen does not
/// wake up to find everybody else silent.
///
/// The owner calls [`tick`](Self::tick) every [`TICK`](Self::TICK), from the runtime that listens to those peers. When
/// ticks stay away, the clock stops.
#[derive(Debug)]
pub struct AwakeClock {
    origin: Instant,
    /// Microseconds since `origin` that do not count.
    frozen: AtomicU64,
    /// The reading, in microseconds, at which the clock stops unless it is ticked.
    limit: AtomicU64,
}

/// How long after a tick the process counts as frozen. A busy machine delays a tick by less.
const GRACE_MICROS: u64 = 400_000;

impl AwakeClock {
    pub const TICK: Duration = Duration::from_millis(200);

    pub fn now(&self) -> Moment {
        Moment(Duration::from_micros(self.reading(self.elapsed())))
    }

    pub fn tick(&self) {
        self.tick_at(self.elapsed());
    }

    fn tick_at(&self, elapsed: u64) {
        let reading = self.reading(elapsed);
        // In this order, a reader that sees the new limit also sees the time that was lost.
        self.frozen.store(elapsed - reading, Ordering::Release);
        self.limit.store(reading + GRACE_MICROS, Ordering::Release);
    }

    fn reading(&self, elapsed: u64) -> u64 {
        let limit = self.limit.load(Ordering::Acquire);
        elapsed.saturating_sub(self.frozen.load(Ordering::Acquire)).min(limit)
    }

    fn elapsed(&self) -> u64 {
        u64::try_from(self.origin.elapsed().as_micros()).unwrap_or(u64::MAX)
    }
}

impl Default for AwakeClock {
    fn default() -> Self {
        Self { origin: Instant::now(), frozen: AtomicU64::new(0), limit: AtomicU64::new(GRACE_MICROS) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freeze_does_not_count() {
        let clock = AwakeClock::default();
        clock.tick_at(200_000);
        assert_eq!(clock.reading(300_000), 300_000);
        assert_eq!(clock.reading(9_000_000), 600_000, "it stops before the next tick runs");
        clock.tick_at(9_000_000);
        assert_eq!(clock.reading(9_100_000), 700_000);
    }
}
