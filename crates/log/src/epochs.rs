//! The leader epoch cache, which records the start offset of each leader epoch in a log.

use highwater_metadata::{LeaderEpoch, LogEnd, Offset};
use serde::{Deserialize, Serialize};

/// Leader epochs with their start offsets, in increasing order. An epoch is listed only once it has a batch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct LeaderEpochCache(Vec<(LeaderEpoch, Offset)>);

impl LeaderEpochCache {
    /// Creates the cache of an empty log that continues from `end`.
    pub fn ending_at(end: LogEnd) -> Self {
        Self(end.epoch.map(|epoch| (epoch, end.offset + -1)).into_iter().collect())
    }

    pub fn last(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    /// Returns the latest epoch and its start offset.
    pub fn last_start(&self) -> Option<(LeaderEpoch, Offset)> {
        self.0.last().copied()
    }

    /// Returns the epochs of the records in `from..to`.
    pub fn between(&self, from: Offset, to: Offset) -> Self {
        let first = self.0.partition_point(|&(_, start)| start <= from).saturating_sub(1);
        Self(self.0[first..].iter().copied().take_while(|&(_, start)| start < to).collect())
    }

    /// Returns these epochs, followed by the epochs of `later` that start at or after `end`.
    pub fn continued_by(&self, later: &Self, end: Offset) -> Self {
        let mut all = self.clone();
        later.0.iter().filter(|&&(_, start)| start >= end).for_each(|&(epoch, start)| all.note_batch(epoch, start));
        all
    }

    pub fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0[..self.0.partition_point(|&(_, start)| start <= offset)].last().map(|&(epoch, _)| epoch)
    }

    pub fn starts_at(&self, offset: Offset) -> bool {
        self.0.binary_search_by_key(&offset, |&(_, start)| start).is_ok()
    }

    /// Returns the largest epoch not above `epoch` and its end offset, as OffsetForLeaderEpoch does.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> LogEnd {
        let (earlier, later) = self.0.split_at(self.0.partition_point(|&(known, _)| known <= epoch));
        LogEnd {
            epoch: earlier.last().map(|&(epoch, _)| epoch),
            offset: later.first().map_or(log_end, |&(_, start)| start),
        }
    }

    #[inline]
    pub fn note_batch(&mut self, epoch: LeaderEpoch, base: Offset) {
        if self.last() < Some(epoch) {
            self.0.push((epoch, base));
        }
    }

    pub fn truncate(&mut self, end: Offset) {
        self.0.truncate(self.0.partition_point(|&(_, start)| start < end));
    }

    /// Keeps the epoch of the record before `offset`, and all later ones.
    pub fn forget_before(&mut self, offset: Offset) {
        self.0.drain(..self.0.partition_point(|&(_, start)| start < offset).saturating_sub(1));
    }
}
