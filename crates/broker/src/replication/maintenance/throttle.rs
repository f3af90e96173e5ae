//! Holds a blocking job to a rate of bytes, and ends it when the broker stops.

use std::time::Duration;

use highwater_env::Env;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::replication::background_loop::Progress;

/// Shorter pauses are saved up, and longer ones split so that a stop is noticed.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Throttle {
    bytes_per_second: f64,
    env: Env,
    /// The time at which the bytes so far are within the rate.
    paid_at: Mutex<Instant>,
    /// The end of the last pause. A pause counts even if the clock does not show it yet.
    slept_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: f64, env: &Env) -> Self {
        let now = Instant::now();
        Self { bytes_per_second, env: env.clone(), paid_at: Mutex::new(now), slept_until: Mutex::new(now) }
    }

    /// Sleeps for as long as the job is ahead of its rate. Returns whether it may go on.
    pub fn pace(&self, bytes: u64, progress: &Progress) -> bool {
        let mut now = self.now();
        let paid_at = (*self.paid_at.lock()).max(now) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *self.paid_at.lock() = paid_at;
        while !self.env.stopped.is_cancelled() {
            progress.note();
            if paid_at < now + PAUSE {
                return true;
            }
            self.env.threads.sleep(PAUSE);
            *self.slept_until.lock() = now + PAUSE;
            now = self.now();
        }
        false
    }

    fn now(&self) -> Instant {
        Instant::now().max(*self.slept_until.lock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_holds_the_rate_until_the_broker_stops() {
        let env = Env::new(highwater_env::os::host(), tokio::runtime::Handle::current());
        let began = Instant::now();
        let throttle = Throttle::new(10_000.0, &env);
        assert!((0..100).all(|_| throttle.pace(20, &Progress::default())));
        assert!(began.elapsed() >= Duration::from_millis(200) - PAUSE);
        env.stopped.cancel();
        assert!(!throttle.pace(1 << 30, &Progress::default()));
    }
}
