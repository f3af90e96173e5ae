//! Reads a bounded run of batches and records for the page, and finds the offsets that compaction has emptied.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use highwater_metadata::query::{BatchReport, BytesPrefix, LogQuery, LogWindow, RecordReport, RecordStanding};
use highwater_metadata::{Offset, ProducerId, Timestamp};
use highwater_wire::batch::{Batch, RecordRef};

use super::read::BatchWalker;
use super::{Log, LogSnapshot};
use crate::cursor::{BatchInfo, BatchKind};

/// One scan reads, and decompresses to, at most this many bytes of records.
const SCAN_BYTES: usize = 2 << 20;
/// A scan ends once it has this many records, or this many batches.
const SCAN_ITEMS: usize = 2048;
/// A log of at most this size is read from its start, since compaction may have left few records near its end.
const SMALL_LOG_BYTES: u64 = 64 << 10;
const KEY_BYTES: usize = 256;
const VALUE_BYTES: usize = 120;

/// How far the cleaner goes once the closed segments are old enough.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cleaning {
    pub end: Offset,
    pub tombstones_below: Offset,
}

/// A search for the gaps at the end of a log. See [`Log::begin_gap_scan`].
#[derive(Debug)]
pub struct GapScan {
    log: LogSnapshot,
    from: Offset,
}

/// Reads the records of batches for as long as its budget lasts.
struct RecordReader {
    bytes_left: usize,
}

struct ScannedRecord {
    report: RecordReport,
    whole_key: Option<Vec<u8>>,
    kind: BatchKind,
}

impl Log {
    /// Returns a job that covers the latest `offsets` offsets, or `None` if the log is not compacted.
    pub fn begin_gap_scan(&self, offsets: u16) -> Option<GapScan> {
        let from = self.start.max(self.end() + -i64::from(offsets));
        let has_gaps = self.segments_between(from, self.end()).any(|segment| !segment.summary.is_contiguous());
        (self.is_compacted() || has_gaps).then(|| GapScan { log: self.snapshot(from), from })
    }

    /// Returns the offset from which a query's window is read.
    pub(super) fn window_start(&self, query: &LogQuery) -> Offset {
        let tail = if self.size() <= SMALL_LOG_BYTES { self.start } else { self.end() + -i64::from(query.limit) };
        query.from.unwrap_or(tail).min(self.end()).max(self.start)
    }

    /// Reads a window, which blocks. To judge its records, this reads on towards the log end.
    pub(super) fn read_window(
        &self,
        query: &LogQuery,
        high_watermark: Offset,
        cleaning: Option<Cleaning>,
    ) -> Option<LogWindow> {
        // A snapshot lacks the earlier segments, so it may seem small.
        let from = self.window_start(query).max(self.base());
        let mut window = LogWindow { from, to: self.end(), is_complete: true, ..LogWindow::default() };
        let mut scanned = Vec::new();
        let mut reader = RecordReader { bytes_left: if query.with_records { SCAN_BYTES } else { 0 } };
        self.each_batch_from(from, |walk, batch| {
            let is_of_no_use = !window.is_complete && query.from.is_some() && window.batches.len() > query.limit.into();
            if is_of_no_use || scanned.len().max(window.batches.len()) >= SCAN_ITEMS {
                window.to = batch.base;
                window.is_complete = false;
                return ControlFlow::Break(());
            }
            let is_committed = batch.next <= high_watermark;
            let is_read = is_committed
                && reader.read(walk, batch, |record| {
                    let offset = Offset(record.offset);
                    if offset >= from && scanned.len() < SCAN_ITEMS {
                        scanned.push(ScannedRecord::new(record, batch));
                    } else if offset >= from {
                        window.to = window.to.min(offset);
                        window.is_complete = false;
                    }
                });
            window.is_complete &= is_read || !is_committed;
            let BatchInfo { base, next, size: size_bytes, .. } = *batch;
            window.batches.push(BatchReport { base, next, size_bytes, is_read, is_marker: batch.is_control() });
            ControlFlow::Continue(())
        })?;
        judge(&mut scanned);
        window.records = scanned.into_iter().map(|record| self.with_cleaning(record.report, cleaning)).collect();
        Some(shorten(window, query))
    }

    fn with_cleaning(&self, record: RecordReport, cleaning: Option<Cleaning>) -> RecordReport {
        let is_tombstone = record.value.is_none() && record.standing == RecordStanding::Latest;
        let is_removable = cleaning.filter(|cleaning| record.offset < cleaning.end).is_some_and(|cleaning| {
            let has_expired = record.value.is_none() && record.offset < cleaning.tombstones_below;
            match record.standing {
                RecordStanding::Replaced { by } => by < cleaning.end || has_expired,
                RecordStanding::Latest => has_expired,
                RecordStanding::Keyless | RecordStanding::Aborted => true,
                RecordStanding::Open | RecordStanding::Marker => false,
            }
        });
        let seen = self.cleaned.tombstones.iter().find(|&&(below, _)| is_tombstone && record.offset < below);
        RecordReport { is_removable, expires: seen.map(|&(_, at)| at + self.settings.delete_retention), ..record }
    }

    /// Visits the batches that have records and end after `from`. Returns `None` if damage is in the way.
    fn each_batch_from(
        &self,
        from: Offset,
        mut visit: impl FnMut(&BatchWalker<'_>, &BatchInfo) -> ControlFlow<()>,
    ) -> Option<()> {
        for segment in self.segments_between(from, self.end()) {
            let mut walk = self.walk(segment, from).ok()?;
            while let Some(batch) = walk.step_past(from).ok()? {
                if !batch.emptied && visit(&walk, &batch).is_break() {
                    return Some(());
                }
            }
        }
        Some(())
    }
}

impl GapScan {
    /// Runs the scan, which blocks on the disk. Returns the ranges of offsets that have no record, in order.
    pub fn run(self) -> Option<Vec<(Offset, Offset)>> {
        let mut gaps = Vec::new();
        let mut next = self.from;
        let mut note_records = |from: Offset, to: Offset| {
            gaps.extend((from > next).then_some((next, from)));
            next = next.max(to);
        };
        let mut reader = RecordReader { bytes_left: SCAN_BYTES };
        self.log.each_batch_from(self.from, |walk, batch| {
            let note = |record: &RecordRef<'_>| note_records(Offset(record.offset), Offset(record.offset) + 1);
            if !(batch.compacted && reader.read(walk, batch, note)) {
                note_records(batch.base, batch.next);
            }
            ControlFlow::Continue(())
        })?;
        note_records(self.log.end(), self.log.end());
        Some(gaps)
    }
}

impl RecordReader {
    /// Visits the records of a batch that the walker has passed. Returns false if they are too large, or damaged.
    fn read(&mut self, walk: &BatchWalker<'_>, batch: &BatchInfo, mut visit: impl FnMut(&RecordRef<'_>)) -> bool {
        let limit = self.bytes_left;
        if batch.size > limit as u64 {
            return false;
        }
        let mut scratch = Vec::new();
        let mut read = || {
            let bytes = walk.slice_of(batch).read().ok()?;
            for record in Batch::parse(&bytes).ok()?.records_in(limit, &mut scratch).ok()? {
                visit(&record.ok()?);
            }
            Some(())
        };
        let is_read = read().is_some();
        self.bytes_left = if is_read { limit.saturating_sub(scratch.len().max(batch.size as usize)) } else { 0 };
        is_read
    }
}

impl ScannedRecord {
    fn new(record: &RecordRef<'_>, batch: &BatchInfo) -> Self {
        let prefix = |whole: &[u8], most: usize| BytesPrefix {
            bytes: whole[..whole.len().min(most)].to_vec(),
            length: whole.len(),
        };
        let report = RecordReport {
            offset: Offset(record.offset),
            time: Timestamp(record.timestamp),
            producer_id: batch.producer.map(|producer| ProducerId(producer.id)),
            key: record.key.map(|key| prefix(key, KEY_BYTES)),
            value: record.value.map(|value| prefix(value, VALUE_BYTES)),
            standing: RecordStanding::Latest,
            is_removable: false,
            expires: None,
        };
        Self { report, whole_key: record.key.map(<[u8]>::to_vec), kind: batch.kind }
    }
}

/// Gives each record its standing, from the records after it. As for the cleaner, a record replaces an earlier one only
/// if it is in no transaction, or in one that has committed.
fn judge(records: &mut [ScannedRecord]) {
    let mut has_committed = BTreeMap::new();
    let mut next_of_key = BTreeMap::new();
    for ScannedRecord { report, whole_key, kind } in records.iter_mut().rev() {
        report.standing = match (*kind, has_committed.get(&report.producer_id).copied(), whole_key.take()) {
            (BatchKind::Control(marker), ..) => {
                has_committed.extend(marker.map(|marker| (report.producer_id, marker.committed)));
                RecordStanding::Marker
            }
            (BatchKind::Transactional, None, _) => RecordStanding::Open,
            (BatchKind::Transactional, Some(false), _) => RecordStanding::Aborted,
            (.., None) => RecordStanding::Keyless,
            (.., Some(key)) => next_of_key
                .insert(key, report.offset)
                .map_or(RecordStanding::Latest, |by| RecordStanding::Replaced { by }),
        };
    }
}

/// Keeps the first records and batches of a window that begins where the query asks, and otherwise the last.
fn shorten(mut window: LogWindow, query: &LogQuery) -> LogWindow {
    let limit = usize::from(query.limit);
    let LogWindow { from, to, batches, records, .. } = &mut window;
    if query.from.is_some() {
        let left_out = [records.get(limit).map(|it| it.offset), batches.get(limit).map(|it| it.base)];
        *to = left_out.into_iter().flatten().fold(*to, Ord::min);
    } else {
        let left_out =
            [records.iter().nth_back(limit).map(|it| it.offset + 1), batches.iter().nth_back(limit).map(|it| it.next)];
        *from = left_out.into_iter().flatten().fold(*from, Ord::max);
    }
    records.retain(|record| (*from..*to).contains(&record.offset));
    batches.retain(|batch| batch.next > *from && batch.base < *to);
    window
}
