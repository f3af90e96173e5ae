//! Where each leader epoch's batches begin in a log.

use highwater_metadata::{LeaderEpoch, LogEnd, Offset};
use serde::{Deserialize, Serialize};

/// Epochs with their first offsets, both rising. Only an epoch that has had a batch is listed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Epochs(Vec<(LeaderEpoch, Offset)>);

impl Epochs {
    /// For a log that holds nothing before `end`.
    pub fn ending_at(end: LogEnd) -> Self {
        Self(end.epoch.map(|epoch| (epoch, end.offset + -1)).into_iter().collect())
    }

    pub fn last(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    /// The last epoch, and its first offset.
    pub fn last_start(&self) -> Option<(LeaderEpoch, Offset)> {
        self.0.last().copied()
    }

    /// Those of the records from `from` up to `to`.
    pub fn between(&self, from: Offset, to: Offset) -> Self {
        let first = self.0.partition_point(|&(_, start)| start <= from).saturating_sub(1);
        Self(self.0[first..].iter().copied().take_while(|&(_, start)| start < to).collect())
    }

    /// These, followed by the epochs of `later` that begin at or after `end`.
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

    /// The largest epoch not above `epoch`, and the offset at which the one after it starts.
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
