//! Remembers when a leader appended the records that are not committed yet, in order to measure follower lag.

use std::collections::VecDeque;
use std::time::Duration;

use highwater_metadata::{MonotonicTime, Offset};

/// Appends within this fraction of the lag limit share an entry, which bounds the number of entries. A follower is
/// judged by the last of them, so it is evicted late by that fraction at most, and never early.
const RESOLUTION: u32 = 256;

#[derive(Debug)]
pub(super) struct AppendTimes {
    entries: VecDeque<Entry>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    end: Offset,
    first: MonotonicTime,
    last: MonotonicTime,
}

impl AppendTimes {
    /// The records that the log holds when a leadership begins count as appended at that time.
    pub fn new(end: Offset, now: MonotonicTime) -> Self {
        Self { entries: VecDeque::from([Entry { end, first: now, last: now }]) }
    }

    /// Records that followers should have the records below `end` by the time `due`. Earlier records are due no later.
    pub fn record(&mut self, end: Offset, due: MonotonicTime, now: MonotonicTime, lag_limit: Duration) {
        match self.entries.back_mut() {
            Some(open) if due - open.first < lag_limit / RESOLUTION => {
                open.end = open.end.max(end);
                open.last = open.last.max(due);
            }
            Some(open) if end <= open.end => {}
            _ => self.entries.push_back(Entry { end, first: due, last: due }),
        }
        // While the high watermark stands still, one entry is enough for everything that is overdue.
        while self.entries.get(1).is_some_and(|second| now - second.last >= lag_limit) {
            self.entries.pop_front();
        }
    }

    pub fn forget_committed(&mut self, high_watermark: Offset) {
        while self.entries.front().is_some_and(|entry| entry.end <= high_watermark) {
            self.entries.pop_front();
        }
    }

    /// Returns the time of the oldest uncommitted append that a follower lacks, if it has written up to `written`.
    pub fn waiting_since(&self, written: Offset) -> Option<MonotonicTime> {
        let missing = self.entries.partition_point(|entry| entry.end <= written);
        self.entries.get(missing).map(|entry| entry.last)
    }
}
