//! Finds the transactional records and the markers among a log's latest offsets, for the page to draw.

use std::collections::BTreeMap;

use highwater_metadata::query::{SpanKind, TransactionSpan};
use highwater_metadata::{Offset, ProducerId};

use super::Log;
use crate::cursor::{BatchInfo, BatchKind, LOOKUP_BYTES};
use crate::segment::Segment;

/// A scan of the batch headers at the end of a log. See [`Log::begin_span_scan`].
#[derive(Debug)]
pub struct SpanScan {
    from: Offset,
    segments: Vec<Segment>,
}

impl Log {
    /// Returns a job that covers the latest `offsets` offsets, or `None` if no transaction has written to this log.
    pub fn begin_span_scan(&self, offsets: u16) -> Option<SpanScan> {
        let from = self.start.max(self.end() + -i64::from(offsets));
        (!self.transactions.is_unused())
            .then(|| SpanScan { from, segments: self.segments_between(from, self.end()).cloned().collect() })
    }
}

impl SpanScan {
    /// Runs the scan, which blocks on the disk. Returns the spans in order, or `None` if damage or a truncation is in
    /// the way. The scan reaches the log end, so it meets the marker of every record that has one.
    pub fn run(self) -> Option<Vec<TransactionSpan>> {
        let mut batches = Vec::new();
        for segment in &self.segments {
            self.read_headers(segment, &mut batches)?;
        }
        let mut outcomes = BTreeMap::new();
        let mut spans = Vec::<TransactionSpan>::new();
        for batch in batches.iter().rev() {
            let producer_id = ProducerId(batch.producer?.id);
            let kind = match batch.kind {
                BatchKind::Control(Some(marker)) if marker.committed => {
                    outcomes.insert(producer_id, SpanKind::Committed);
                    SpanKind::CommitMarker
                }
                BatchKind::Control(Some(_)) => {
                    outcomes.insert(producer_id, SpanKind::Aborted);
                    SpanKind::AbortMarker
                }
                BatchKind::Transactional => outcomes.get(&producer_id).copied().unwrap_or(SpanKind::Open),
                BatchKind::Plain | BatchKind::Control(None) => continue,
            };
            let span = TransactionSpan { from: batch.base.max(self.from), to: batch.next, producer_id, kind };
            match spans.last_mut() {
                Some(later)
                    if !batch.is_control()
                        && (later.from, later.producer_id, later.kind) == (span.to, producer_id, kind) =>
                {
                    later.from = span.from;
                }
                _ => spans.push(span),
            }
        }
        spans.reverse();
        Some(spans)
    }

    /// Adds the segment's transactional batches and markers. Only a marker's checksum is verified, since the others
    /// would take reading every record.
    fn read_headers(&self, segment: &Segment, batches: &mut Vec<BatchInfo>) -> Option<()> {
        let mut cursor = segment.cursor(LOOKUP_BYTES).ok()?;
        let indexed = segment.indexed_before(&mut cursor, self.from, u64::MAX).ok()?;
        let (mut position, mut next) = indexed.map_or((0, segment.summary.base), |batch| (batch.position, batch.base));
        let mut constraints = segment.constraints(None);
        while position < segment.summary.size {
            let batch = cursor.batch(position).ok()??;
            let is_valid = constraints.admits(&mut cursor, &batch, next, false).ok()?
                && (!batch.is_control() || cursor.checksum_matches(&batch).ok()?);
            if !is_valid {
                return None;
            }
            if batch.next > self.from && batch.kind != BatchKind::Plain && !batch.emptied {
                batches.push(batch);
            }
            position = batch.end_position();
            next = batch.next;
        }
        Some(())
    }
}
