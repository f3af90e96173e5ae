//! Makes the threads that copy a log for a replica outside the ISR give way to other threads.
//!
//! A copy keeps up to three threads busy. With few cores, the kernel lets each run for milliseconds while the threads
//! of a live write wait for a core. So the copy moves in small steps, and offers its core to others after each.

use std::time::Duration;

use tokio::time::Instant;

/// A step ends once it has this much catch-up traffic.
pub const STEP_BYTES: u64 = 128 << 10;
/// A yield that takes this long has gone to a thread that wants the whole core, and not to a live write.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// After a slow yield there is none for this many times as long, so that busy cores do not starve the copy.
const REST_FACTOR: u32 = 4;

/// Decides when one end of a stream yields.
#[derive(Default)]
pub struct CpuSharing {
    /// The running total of catch-up traffic at the end of the last step.
    step_end: u64,
    rest_until: Option<Instant>,
}

impl CpuSharing {
    /// Takes the stream's running total of catch-up traffic, and returns whether that completes a step.
    #[inline]
    pub fn ends_step(&mut self, total: u64) -> bool {
        let is_complete = total.saturating_sub(self.step_end) >= STEP_BYTES;
        if is_complete {
            self.step_end = total;
        }
        is_complete
    }

    /// Lets the threads that wait for this core run first. It returns at once if there are none.
    pub fn yield_core(&mut self) {
        let began = Instant::now();
        if self.may_yield(began) {
            std::thread::yield_now();
            self.on_yielded(began, Instant::now());
        }
    }

    fn may_yield(&self, now: Instant) -> bool {
        self.rest_until.is_none_or(|until| until <= now)
    }

    fn on_yielded(&mut self, began: Instant, now: Instant) {
        let took = now - began;
        self.rest_until = (took >= SLOW_YIELD).then(|| now + took * REST_FACTOR);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_reads_share_a_step_and_live_traffic_ends_none() {
        let mut sharing = CpuSharing::default();
        let totals = [0, 0, 1000, STEP_BYTES - 1, STEP_BYTES, STEP_BYTES, 3 * STEP_BYTES, 3 * STEP_BYTES];
        assert_eq!(
            totals.map(|total| sharing.ends_step(total)),
            [false, false, false, false, true, false, true, false]
        );
    }

    #[test]
    fn only_a_slow_yield_is_followed_by_a_rest() {
        let mut sharing = CpuSharing::default();
        let start = Instant::now();
        let at = |micros| start + Duration::from_micros(micros);
        sharing.on_yielded(at(0), at(200));
        assert!(sharing.may_yield(at(200)));
        sharing.on_yielded(at(1000), at(4000));
        assert_eq!([15_999, 16_000].map(|micros| sharing.may_yield(at(micros))), [false, true]);
    }
}
