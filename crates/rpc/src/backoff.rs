//! Exponential backoff for retry loops.

use std::time::Duration;

/// An endless sequence of delays that grow up to a limit.
#[derive(Clone, Debug)]
pub struct Backoff {
    next: Duration,
    max: Duration,
    percent: u32,
}

impl Backoff {
    /// Returns delays that start at `initial`, and double up to `max`.
    pub const fn doubling(initial: Duration, max: Duration) -> Self {
        Self { next: initial, max, percent: 200 }
    }

    /// Returns delays that start at `initial`, and grow by a quarter up to `max`.
    pub const fn gradual(initial: Duration, max: Duration) -> Self {
        Self { next: initial, max, percent: 125 }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next;
        self.next = (delay * self.percent / 100).min(self.max);
        delay
    }
}

impl Iterator for Backoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(self.next_delay())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_up_to_the_limit() {
        let millis = |backoff: Backoff| Vec::from_iter(backoff.take(5).map(|delay| delay.as_millis()));
        let initial = Duration::from_millis(64);
        assert_eq!(millis(Backoff::doubling(initial, Duration::from_millis(300))), [64, 128, 256, 300, 300]);
        assert_eq!(millis(Backoff::gradual(initial, Duration::from_millis(130))), [64, 80, 100, 125, 130]);
    }
}
