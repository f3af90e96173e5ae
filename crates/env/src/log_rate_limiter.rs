//! Rate-limits log messages that remote peers can trigger.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);

/// A rate limiter for each kind of message.
#[derive(Default)]
pub struct LogRateLimiters(Mutex<BTreeMap<&'static str, LogRateLimiter>>);

/// A rate limiter for one kind of message.
#[derive(Default)]
pub struct LogRateLimiter(Mutex<State>);

/// A suffix for a log message, with the number of messages suppressed since the last one. It is empty if there were
/// none.
pub struct SuppressedCount(u64);

#[derive(Default)]
struct State {
    period_ends: Option<Instant>,
    lines: u32,
    left_out: u64,
}

impl LogRateLimiters {
    /// Returns the suffix for a message of this kind, or `None` if the message must be suppressed.
    pub fn allow(&self, kind: &'static str) -> Option<SuppressedCount> {
        self.0.lock().entry(kind).or_default().allow()
    }
}

impl LogRateLimiter {
    pub const fn new() -> Self {
        Self(Mutex::new(State { period_ends: None, lines: 0, left_out: 0 }))
    }

    /// Returns the suffix for the message, or `None` if the message must be suppressed.
    pub fn allow(&self) -> Option<SuppressedCount> {
        let mut state = self.0.lock();
        let now = Instant::now();
        if state.period_ends.is_none_or(|end| now >= end) {
            state.period_ends = Some(now + PERIOD);
            state.lines = 0;
        }
        if state.lines == LINES {
            state.left_out += 1;
            return None;
        }
        state.lines += 1;
        Some(SuppressedCount(std::mem::take(&mut state.left_out)))
    }
}

impl fmt::Display for SuppressedCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { Ok(()) } else { write!(f, " ({} more such messages were left out)", self.0) }
    }
}
