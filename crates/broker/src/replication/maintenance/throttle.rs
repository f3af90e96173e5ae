//! Holds a blocking job to a rate of bytes, and ends it when the broker stops.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

/// Shorter pauses are saved up, and longer ones split so that a stop is noticed.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Throttle {
    bytes_per_second: f64,
    stopped: CancellationToken,
    /// The time at which the bytes so far are within the rate.
    paid_at: Cell<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: f64, stopped: &CancellationToken) -> Self {
        Self { bytes_per_second, stopped: stopped.clone(), paid_at: Cell::new(Instant::now()) }
    }

    /// Sleeps for as long as the job is ahead of its rate. Returns whether it may go on.
    pub fn pace(&self, bytes: u64) -> bool {
        let mut now = Instant::now();
        let paid_at = self.paid_at.get().max(now) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        self.paid_at.set(paid_at);
        while !self.stopped.is_cancelled() {
            if paid_at < now + PAUSE {
                return true;
            }
            std::thread::sleep(PAUSE);
            now = Instant::now();
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_the_rate_until_the_broker_stops() {
        let stopped = CancellationToken::new();
        let began = Instant::now();
        let throttle = Throttle::new(10_000.0, &stopped);
        assert!((0..100).all(|_| throttle.pace(20)));
        assert!(began.elapsed() >= Duration::from_millis(200) - PAUSE);
        stopped.cancel();
        assert!(!throttle.pace(1 << 30));
    }
}
