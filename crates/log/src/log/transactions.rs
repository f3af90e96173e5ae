//! The last stable offset, reads of committed records, and markers.

use std::ops::Range;

use highwater_metadata::{Offset, ProducerId, Timestamp};
use highwater_wire::batch::{Marker, ValidBatch};

use super::{Log, Slice};
use crate::segment::Segment;
use crate::transactions::UnstableTransactions;
use crate::verifier::ScanItem;
use crate::{AbortedTransaction, LogError, OpenTransaction, ProducerSummary, ReadError};

/// Batches for a `read_committed` consumer, and the aborted transactions that overlap them.
#[derive(Debug)]
pub struct CommittedRead {
    pub records: Slice,
    pub aborted: Vec<AbortedTransaction>,
}

/// A scan of a whole log for its transactions. See [`Log::begin_transaction_scan`].
#[derive(Debug)]
pub struct TransactionScan {
    generation: u64,
    segments: Vec<Segment>,
    start: Offset,
    /// The markers below this offset are known to be committed.
    committed: Offset,
    /// The scan has covered the batches below this offset.
    next: Offset,
    found: UnstableTransactions,
}

impl Log {
    /// Returns the last stable offset: the first offset of the oldest transaction whose marker is not committed, or else
    /// the high watermark.
    #[inline]
    pub fn stable_offset(&self, high_watermark: Offset) -> Offset {
        self.transactions
            .oldest()
            .map_or(high_watermark, |oldest| oldest.first_offset.max(self.start).min(high_watermark))
    }

    /// Returns the transaction that the last stable offset waits for. Its marker may be in the log, but not committed.
    pub fn oldest_unstable_transaction(&self) -> Option<OpenTransaction> {
        self.transactions.oldest().copied()
    }

    /// Call this when the high watermark has moved. Until then, ended transactions hold back the stable offset.
    #[inline]
    pub fn on_high_watermark(&mut self, high_watermark: Offset) {
        if let Some(transactions) = self.transactions.if_allocated() {
            transactions.forget_below(high_watermark);
        }
    }

    /// Returns the transactions that have no marker yet, oldest first.
    pub fn open_transactions(&self) -> impl Iterator<Item = OpenTransaction> {
        self.transactions.open()
    }

    pub fn producer(&self, id: ProducerId) -> Option<ProducerSummary> {
        self.producers.summary(id, self.transactions.open_of(id))
    }

    pub fn producers(&self) -> impl Iterator<Item = ProducerSummary> {
        self.producers.ids().filter_map(|id| self.producer(id))
    }

    /// Fails if the open transactions were last found by reading a damaged log. Nothing transactional may be appended
    /// then, because it could be matched with the wrong transaction.
    pub fn check_transactions_known(&self) -> Result<(), ReadError> {
        if self.transactions.is_incomplete { Err(ReadError::UnknownTransactions) } else { Ok(()) }
    }

    /// Returns the batch that ends a producer's transaction. It must be the producer's next batch in this log.
    pub fn marker(
        &self,
        producer: ProducerId,
        epoch: i16,
        committed: bool,
        coordinator_epoch: i32,
        now: Timestamp,
    ) -> ValidBatch {
        let first_offset = self.transactions.open_of(producer).map(|open| open.first_offset.0);
        Marker { producer_id: producer.0, producer_epoch: epoch, committed, coordinator_epoch, first_offset }
            .encode(now.0, None)
    }

    /// Like [`read_records`](Self::read_records), but stops at the last stable offset.
    pub fn read_committed(
        &self,
        from: Offset,
        high_watermark: Offset,
        max_bytes: usize,
        whole_first: bool,
    ) -> Result<Option<CommittedRead>, ReadError> {
        let stable = self.stable_offset(high_watermark);
        if from >= stable {
            return if stable < high_watermark { self.check_transactions_known().map(|()| None) } else { Ok(None) };
        }
        let Some(mut records) = self.read_records(from, stable, max_bytes, whole_first)? else { return Ok(None) };
        let range = records.first_offset()..records.next_offset();
        let later = &self.segments[self.segment_at(range.start)..];
        records.outcomes_unknown_below = if self.transactions.is_incomplete {
            // Any transaction may still be open, even once the damage is repaired.
            range.end
        } else {
            later.iter().map(|it| it.summary.aborts.unknown_below).max().unwrap_or_default()
        };
        Ok(Some(CommittedRead { aborted: aborted_in(later, &range)?, records }))
    }

    /// Returns the aborted transactions that overlap a range, in the order of their markers.
    pub fn aborted_transactions(&self, range: Range<Offset>) -> Result<Vec<AbortedTransaction>, ReadError> {
        aborted_in(&self.segments, &range)
    }

    /// Returns a job that finds the open transactions again, if damage hid them and has been repaired.
    pub fn begin_transaction_scan(&self) -> Option<TransactionScan> {
        (self.transactions.is_incomplete && self.damage().is_none() && self.durability.is_open())
            .then(|| self.transaction_scan(self.end()))
    }

    /// Applies the result of a scan. If transactional batches were appended while it ran, this returns a job for those
    /// instead.
    pub fn finish_transaction_scan(&mut self, scan: TransactionScan) -> Option<TransactionScan> {
        if scan.generation != self.generation {
            return None;
        }
        if self.last_transactional > scan.next {
            return Some(TransactionScan { segments: self.segments.clone(), ..scan });
        }
        *self.transactions = scan.found;
        self.durability.note_change();
        None
    }

    /// Undoes the transactional batches from `end` on. If a committed marker is among them, which takes an unclean
    /// election or damage, this reads the whole log.
    pub(super) fn truncate_transactions(&mut self, end: Offset, now: Timestamp) -> Result<(), LogError> {
        self.transactions.truncate(end);
        if end < self.transactions.forgotten_below() {
            self.transactions.is_incomplete = true;
            *self.transactions = self.transaction_scan(end).run(now)?.found;
        }
        Ok(())
    }

    fn transaction_scan(&self, end: Offset) -> TransactionScan {
        TransactionScan {
            generation: self.generation,
            segments: self.segments.clone(),
            start: self.start,
            committed: self.transactions.forgotten_below().min(end),
            next: self.base(),
            found: UnstableTransactions::default(),
        }
    }
}

impl TransactionScan {
    /// Runs the scan, which can block for a long time.
    pub fn run(mut self, now: Timestamp) -> Result<Self, LogError> {
        let from = self.next;
        for segment in std::mem::take(&mut self.segments).iter().filter(|segment| segment.summary.next > from) {
            if segment.damage.iter().any(|damage| damage.to > self.start.max(from)) {
                self.found.is_incomplete = true;
            }
            let mut verifier = segment.verifier_near(from.max(segment.summary.base), u64::MAX)?;
            while let Some(item) = verifier.next_item().map_err(|error| segment.log.error("read", error))? {
                match item {
                    ScanItem::Batch(batch) if batch.base >= from => {
                        self.found.note_batch(&batch, now);
                        self.found.forget_below(self.committed);
                    }
                    ScanItem::Damage(damage) if damage.to > self.start => {
                        self.found.is_incomplete = true;
                        segment.log.request_scrub();
                    }
                    // Nobody can read the batches that such damage may have ended.
                    ScanItem::Damage(_) if from < self.start => self.found = UnstableTransactions::default(),
                    _ => {}
                }
            }
            self.next = segment.summary.next;
        }
        Ok(self)
    }
}

/// Returns the aborted transactions that overlap `range`. `segments` must reach the log end.
pub(super) fn aborted_in(segments: &[Segment], range: &Range<Offset>) -> Result<Vec<AbortedTransaction>, ReadError> {
    let mut found = Vec::new();
    for segment in segments.iter().filter(|segment| segment.summary.next > range.start) {
        segment.aborted.overlapping(&segment.summary.aborts, range, &mut found)?;
    }
    Ok(found)
}
