//! Copies of a log's state, which let a read or a truncation wait for the disk without holding the log's lock.

use std::ops::Deref;

use highwater_metadata::{LogEnd, Offset};

use super::Log;
use super::flush::Durability;
use crate::files::FileLease;

/// No real log reaches this generation, so a job that began on a copy has no effect on the log, nor the other way round.
const GENERATION_OF_COPIES: u64 = u64::MAX;

/// A log as it was, from some offset on, for reading. It knows no producers.
#[derive(Debug)]
pub struct LogSnapshot {
    log: Log,
    generation: u64,
    changes: u64,
    /// Most reads stay in the first segment, so retention and compaction must not take that away.
    _lease: FileLease,
}

impl Log {
    /// Returns a snapshot with the segments from the one that holds `from` on. This does no I/O.
    pub fn snapshot(&self, from: Offset) -> LogSnapshot {
        let log = self.copy_from(self.segment_at(from));
        let lease = log.segments[0].log.lease();
        LogSnapshot { log, generation: self.generation, changes: self.durability.changes, _lease: lease }
    }

    /// Returns whether segments may have been removed or replaced since the snapshot, so that a read of it may fail for
    /// no fault of the disk.
    pub fn has_changed_since(&self, snapshot: &LogSnapshot) -> bool {
        (self.generation, self.durability.changes) != (snapshot.generation, snapshot.changes)
    }

    /// Takes the log out from under its lock, for work that blocks. A copy stays, which shows the offsets and sizes as
    /// they were, and on which no write or job has any effect. The caller puts the log back in its place.
    pub fn take(&mut self) -> Self {
        let copy = self.copy_from(0);
        std::mem::replace(self, copy)
    }

    /// Returns the [restart point](Self::restart_point), if it takes no read to know it.
    pub fn known_restart_point(&self) -> Option<LogEnd> {
        if self.start <= self.base() {
            return Some(self.restart_point_at(self.start));
        }
        self.restart_point.as_deref().filter(|(start, _)| *start == self.start).map(|&(_, point)| point)
    }

    /// Remembers the restart point that was read from a snapshot.
    pub fn remember_restart_point(&mut self, snapshot: &LogSnapshot, point: LogEnd) {
        if snapshot.generation == self.generation {
            self.restart_point = Some(Box::new((snapshot.start, point)));
        }
    }

    fn copy_from(&self, first_segment: usize) -> Self {
        let mut copy = Self {
            start: self.start,
            recent: self.recent.clone(),
            epochs: self.epochs.clone(),
            transactions: self.transactions.clone(),
            unconfirmed_from: self.unconfirmed_from,
            cleaned: self.cleaned.clone(),
            purged_below: self.purged_below,
            durability: Durability::closed_copy_of(&self.durability).into(),
            generation: GENERATION_OF_COPIES,
            ..Self::blank(self.set_aside.clone(), self.folder.clone(), self.has_confirmed_name, self.settings.clone())
        };
        copy.segments.set(self.segments[first_segment..].to_vec());
        copy
    }
}

impl Deref for LogSnapshot {
    type Target = Log;

    fn deref(&self) -> &Log {
        &self.log
    }
}
