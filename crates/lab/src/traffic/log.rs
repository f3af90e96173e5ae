//! What a partition's log holds, batch by batch.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use highwater_wire::batch::{Batch, Marker};

use super::observations::BatchId;

/// The result of reading one partition.
#[derive(Debug)]
pub(crate) enum LogState {
    Read(PartitionLog),
    /// The cluster has no such partition.
    Missing,
    /// The sentence says why.
    Unreadable(String),
}

#[derive(Debug)]
pub(crate) struct PartitionLog {
    pub(super) leader: i32,
    /// Nothing is known below this offset.
    pub(super) start: i64,
    /// Nothing is known from this offset up to `end`, because that part is not committed yet.
    pub(super) read_end: i64,
    pub(super) end: i64,
    /// Whether compaction has removed records from the part that was read.
    pub(super) is_compacted: bool,
    pub(super) batches: VecDeque<StoredBatch>,
    max_batches: usize,
    /// The first offset of each producer's open transaction.
    open_transactions: HashMap<i64, i64>,
}

#[derive(Clone, Debug)]
pub(super) struct StoredBatch {
    pub offsets: Range<i64>,
    pub id: BatchId,
    /// Whether a `read_committed` consumer gets its records.
    pub is_visible: bool,
    /// Whether compaction has changed it.
    pub is_rewritten: bool,
}

impl PartitionLog {
    /// Begins a log that is about to be read over `offsets`. It keeps the last `max_batches`.
    pub fn new(leader: i32, offsets: Range<i64>, max_batches: usize) -> Self {
        Self {
            leader,
            start: offsets.start,
            read_end: offsets.start,
            end: offsets.end,
            is_compacted: false,
            batches: VecDeque::new(),
            max_batches,
            open_transactions: HashMap::new(),
        }
    }

    /// Returns the offset to read next.
    pub fn next_offset(&self) -> i64 {
        self.read_end
    }

    /// Notes that the log has no further batch below `offset`.
    pub fn skip_to(&mut self, offset: i64) {
        self.is_compacted |= offset > self.read_end;
        self.read_end = self.read_end.max(offset);
    }

    pub fn push(&mut self, batch: Batch<'_>) {
        let offsets = batch.base_offset()..batch.next_offset();
        self.skip_to(offsets.start);
        self.read_end = offsets.end;
        if batch.is_control() {
            self.end_transaction(batch.producer_id(), Marker::parse(batch).is_some_and(|marker| marker.committed));
        } else if batch.is_transactional() {
            self.open_transactions.entry(batch.producer_id()).or_insert(offsets.start);
        }
        let is_rewritten =
            i64::from(batch.record_count()) != offsets.end - offsets.start || batch.delete_horizon().is_some();
        self.is_compacted |= is_rewritten;
        let is_visible = !batch.is_control() && !batch.is_transactional();
        self.batches.push_back(StoredBatch { offsets, id: BatchId::of(batch), is_visible, is_rewritten });
        if self.batches.len() > self.max_batches
            && let Some(oldest) = self.batches.pop_front()
        {
            self.start = oldest.offsets.end;
        }
    }

    pub(super) fn batch_at(&self, offset: i64) -> Option<&StoredBatch> {
        self.batches_from(offset).next().filter(|batch| batch.offsets.contains(&offset))
    }

    /// Returns the offsets within `wanted` at which a consumer is certain to find records.
    pub(super) fn visible_offsets(&self, wanted: Range<i64>) -> impl Iterator<Item = Range<i64>> {
        let wanted = wanted.start.max(self.start)..wanted.end;
        let batches = self.batches_from(wanted.start).take_while(move |batch| batch.offsets.start < wanted.end);
        batches.filter(|batch| batch.is_visible && batch.id.count > 0).filter_map(move |batch| {
            let shared = batch.offsets.start.max(wanted.start)..batch.offsets.end.min(wanted.end);
            // It is not known which records of a compacted batch are left.
            (!shared.is_empty() && (!batch.is_rewritten || shared == batch.offsets)).then_some(shared)
        })
    }

    fn batches_from(&self, offset: i64) -> impl Iterator<Item = &StoredBatch> {
        self.batches.range(self.batches.partition_point(|batch| batch.offsets.end <= offset)..)
    }

    fn end_transaction(&mut self, producer_id: i64, is_committed: bool) {
        let Some(first) = self.open_transactions.remove(&producer_id) else { return };
        for batch in self.batches.iter_mut().rev().take_while(|batch| batch.offsets.start >= first) {
            if batch.id.producer.is_some_and(|(id, _)| id == producer_id) {
                batch.is_visible = is_committed;
            }
        }
    }
}
