//! A partition's log in memory, which behaves as the real one does, and knows what a power cut would leave of it.

use highwater_broker::replica::LogView;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset};

pub const KEYS: u8 = 64;

/// A batch spans some offsets, but stands for one key's value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    pub epoch: LeaderEpoch,
    pub base: Offset,
    pub end: Offset,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Value(u8),
    Tombstone(u8),
    /// Compaction has taken its records.
    Emptied,
}

/// Why compaction took a batch's records.
#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    Superseded,
    Purged,
}

#[derive(Default)]
pub struct Log {
    /// Whether its topic is compacted.
    pub compacted: bool,
    batches: Vec<Batch>,
    /// Each epoch that has had a batch, with its first offset.
    epochs: Vec<(LeaderEpoch, Offset)>,
    /// Where the files begin.
    base: Offset,
    bounds: Bounds,
    durable: Bounds,
    flushed: Offset,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Bounds {
    start: Offset,
    purged_below: Offset,
}

impl Batch {
    pub fn log_end(&self) -> LogEnd {
        LogEnd { epoch: Some(self.epoch), offset: self.end }
    }
}

impl Content {
    pub fn key(self) -> Option<u8> {
        match self {
            Self::Value(key) | Self::Tombstone(key) => Some(key),
            Self::Emptied => None,
        }
    }
}

impl Log {
    pub fn end(&self) -> Offset {
        self.batches.last().map_or(self.base, |batch| batch.end)
    }

    pub fn flushed(&self) -> Offset {
        self.flushed
    }

    pub fn durable_start(&self) -> Offset {
        self.durable.start
    }

    /// Whether something other than records waits for a flush.
    pub fn flush_wanted(&self) -> bool {
        self.bounds != self.durable
    }

    /// The batches from the one that holds or follows `offset`.
    pub fn from(&self, offset: Offset) -> &[Batch] {
        &self.batches[self.batches.partition_point(|batch| batch.end <= offset)..]
    }

    /// The part of this log below `offset`.
    pub fn prefix(&self, offset: Offset) -> LogEnd {
        let epochs = &self.epochs[..self.epochs.partition_point(|(_, start)| *start < offset)];
        LogEnd { epoch: epochs.last().map(|(epoch, _)| *epoch), offset }
    }

    pub fn append(&mut self, batch: Batch) {
        if self.log_end().epoch < Some(batch.epoch) {
            self.epochs.push((batch.epoch, batch.base));
        }
        self.batches.push(batch);
    }

    pub fn advance_start(&mut self, start: Offset) {
        self.bounds.start = self.bounds.start.max(start.min(self.end()));
    }

    pub fn raise_purged_below(&mut self, offset: Offset) {
        self.bounds.purged_below = self.bounds.purged_below.max(offset);
    }

    /// Makes everything durable, and deletes what lies before the start.
    pub fn flush(&mut self) {
        (self.flushed, self.durable) = (self.end(), self.bounds);
        let expired = self.batches.len() - self.from(self.bounds.start).len();
        if let Some(last) = self.batches.drain(..expired).next_back() {
            self.base = last.end;
            let older = self.epochs.partition_point(|(_, start)| *start < self.base);
            self.epochs.drain(..older.saturating_sub(1));
        }
    }

    /// Durably cuts every batch that reaches past `to`.
    pub fn truncate(&mut self, to: Offset) {
        self.cut(to);
        self.durable = self.bounds;
        self.flushed = self.end();
    }

    /// Durably drops everything.
    pub fn restart_at(&mut self, end: LogEnd) {
        let epochs = end.epoch.map(|epoch| (epoch, end.offset + -1)).into_iter().collect();
        let bounds = Bounds { start: end.offset, purged_below: self.bounds.purged_below.min(end.offset) };
        *self = Self {
            batches: Vec::new(),
            epochs,
            base: end.offset,
            bounds,
            durable: bounds,
            flushed: end.offset,
            ..*self
        };
    }

    /// The process ends. The records from `surviving` on are lost, as far as they were not flushed.
    pub fn crash(&mut self, surviving: Offset) {
        self.bounds = self.durable;
        self.cut(surviving.max(self.flushed));
        // Recovery makes up for a purge mark that had not reached the disk.
        let mut end = self.flushed;
        for batch in self.from(end).to_vec() {
            if batch.base > end || batch.content == Content::Emptied {
                self.raise_purged_below(batch.end);
            }
            end = batch.end;
        }
    }

    /// Keeps each key's latest batch below `limit`, unless it is a tombstone below `purge_limit`.
    pub fn compact(&mut self, limit: Offset, purge_limit: Offset) -> Vec<(Batch, Removal)> {
        let count = self.batches.len() - self.from(limit).len();
        let mut seen = [false; KEYS as usize];
        let mut removed = Vec::new();
        for index in (0..count).rev() {
            let batch = self.batches[index];
            if let Some(key) = batch.content.key() {
                if std::mem::replace(&mut seen[usize::from(key)], true) {
                    removed.push((batch, Removal::Superseded));
                } else if batch.content == Content::Tombstone(key) && batch.end <= purge_limit {
                    removed.push((batch, Removal::Purged));
                } else {
                    continue;
                }
            }
            if let Content::Tombstone(_) = batch.content {
                self.raise_purged_below(batch.end);
            }
            if index + 1 == count || self.epochs.iter().any(|(_, start)| *start == batch.base) {
                self.batches[index].content = Content::Emptied;
            } else {
                self.batches.remove(index);
            }
        }
        self.flush();
        removed
    }

    fn cut(&mut self, to: Offset) {
        self.batches.truncate(self.batches.len() - self.from(to).len());
        let end = self.end();
        self.epochs.retain(|(_, start)| *start < end);
        self.bounds = Bounds { start: self.bounds.start.min(end), purged_below: self.bounds.purged_below.min(end) };
    }
}

impl LogView for Log {
    fn start(&self) -> Offset {
        self.bounds.start
    }

    fn log_end(&self) -> LogEnd {
        LogEnd { epoch: self.epochs.last().map(|(epoch, _)| *epoch), offset: self.end() }
    }

    fn epoch_end(&self, epoch: LeaderEpoch) -> LogEnd {
        let later = self.epochs.iter().find(|(known, _)| *known > epoch);
        later.map_or(self.log_end(), |(_, start)| self.prefix(*start))
    }

    fn restart_point(&self) -> LogEnd {
        let start = self.start();
        let before = self.batches.iter().rfind(|batch| batch.end <= start).map_or(self.base, |batch| batch.end);
        self.prefix(self.from(start).first().map(|holder| holder.base).filter(|base| *base <= start).unwrap_or(before))
    }

    fn purged_below(&self) -> Offset {
        self.bounds.purged_below
    }

    fn is_compacted(&self) -> bool {
        self.compacted
    }
}
