//! One log segment: its files, and a summary that can be used without opening them.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use highwater_metadata::{Offset, Timestamp};
use highwater_wire::batch::NO_TIMESTAMP;
use serde::{Deserialize, Serialize};

use crate::abort_index::{AbortEntry, AbortSummary, AbortedTransaction};
use crate::constraints::{BatchConstraints, Gaps, NO_LIMIT};
use crate::cursor::{BatchInfo, Cursor, LOOKUP_BYTES, SCAN_BYTES};
use crate::epochs::LeaderEpochCache;
use crate::files::{FileKind, PartitionDir, SegmentFile, SegmentFileName};
use crate::index::{Entry, Index, IndexReader, OffsetEntry, TimeEntry};
use crate::verifier::{Damage, ScanItem, SegmentVerifier};
use crate::{LogError, ReadError};

/// Index entries hold positions and relative offsets as 32-bit signed integers.
pub(crate) const MAX_SPAN: i64 = i32::MAX as i64;

/// A log segment. A clone is a snapshot that shares the files.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub summary: SegmentSummary,
    pub log: Arc<SegmentFile>,
    pub offsets: Index<OffsetEntry>,
    pub times: Index<TimeEntry>,
    pub aborted: Index<AbortEntry>,
    /// The damaged ranges, in file order.
    pub damage: Vec<Damage>,
    /// The id in the staged names of its files, until they are renamed.
    pub stage: Option<u64>,
    /// The segment's size when all its files were last flushed, if they ever were.
    pub saved_size: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SegmentSummary {
    pub base: Offset,
    /// The next segment's base offset, or the log end offset.
    pub next: Offset,
    pub size: u64,
    /// The largest timestamp of the first batch.
    pub first_timestamp: i64,
    pub max_timestamp: i64,
    /// The last offset of the first batch with the largest timestamp.
    pub max_timestamp_offset: Offset,
    /// These times come from the broker's clock. They are used for records that have no timestamp.
    pub first_write: Timestamp,
    pub last_write: Timestamp,
    /// A checksum of the base offsets that follow a compaction gap. Each such batch also has an entry in the offset
    /// index. The value is zero if there is no gap, and `None` if the gaps are unknown.
    #[serde(default)]
    pub gaps: Option<u32>,
    #[serde(default, skip_serializing_if = "AbortSummary::is_empty")]
    pub aborts: AbortSummary,
    /// The last entry of each index.
    indexed_position: u64,
    indexed_timestamp: i64,
}

/// A segment as a checkpoint describes it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedSegment {
    pub summary: SegmentSummary,
    pub offset_entries: usize,
    pub time_entries: usize,
    #[serde(default)]
    pub abort_entries: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub damage: Vec<Damage>,
    /// If staged files with this id exist, they belong to the segment and have not been renamed yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<u64>,
}

/// An earlier state of a segment, to which it can be rewound.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentMark {
    pub summary: SegmentSummary,
    offset_entries: usize,
    time_entries: usize,
    abort_entries: usize,
}

impl SegmentSummary {
    pub fn empty(base: Offset) -> Self {
        Self {
            base,
            next: base,
            size: 0,
            first_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            max_timestamp_offset: base,
            first_write: Timestamp(0),
            last_write: Timestamp(0),
            gaps: Some(0),
            aborts: AbortSummary::default(),
            indexed_position: 0,
            indexed_timestamp: NO_TIMESTAMP,
        }
    }

    /// Updates the size, the offsets and the times for a batch at the end of the file.
    #[inline]
    pub fn note_batch(&mut self, batch: &BatchInfo, now: Timestamp) {
        if self.size == 0 {
            self.first_write = now;
        }
        if self.max_timestamp == NO_TIMESTAMP {
            self.first_timestamp = batch.max_timestamp;
        }
        if batch.max_timestamp > self.max_timestamp {
            self.max_timestamp = batch.max_timestamp;
            self.max_timestamp_offset = batch.next + -1;
        }
        self.size = batch.end_position();
        self.next = batch.next;
        self.last_write = now;
    }

    /// Returns whether each batch is known to begin where the one before it ends.
    pub fn is_contiguous(&self) -> bool {
        self.gaps == Some(0)
    }

    /// Returns the constraints on the segment's batches, without relying on the offset index.
    pub fn constraints(&self, limit: Offset, epochs: Option<LeaderEpochCache>) -> BatchConstraints {
        BatchConstraints {
            limit,
            epochs,
            gaps: if self.is_contiguous() { Gaps::Nowhere } else { Gaps::UpTo(NO_LIMIT) },
        }
    }

    /// Returns the timestamp of the oldest records, or the time of the first write if they have none.
    pub fn oldest(&self) -> i64 {
        if self.first_timestamp >= 0 { self.first_timestamp } else { self.first_write.0 }
    }

    /// Returns the timestamp of the newest records, or the time of the last write if they have none.
    pub fn newest(&self) -> i64 {
        if self.max_timestamp >= 0 { self.max_timestamp } else { self.last_write.0 }
    }
}

impl Segment {
    /// Returns an empty segment, whose files are created when they are first used.
    pub fn planned(folder: &Arc<PartitionDir>, base: Offset, stage: Option<u64>) -> Self {
        let file = |kind| SegmentFile::planned(folder, SegmentFileName { base, kind, stage });
        Self {
            summary: SegmentSummary::empty(base),
            log: file(FileKind::Log),
            offsets: Index::new(file(FileKind::Index), 0),
            times: Index::new(file(FileKind::TimeIndex), 0),
            aborted: Index::new(file(FileKind::AbortIndex), 0),
            damage: Vec::new(),
            stage,
            saved_size: None,
        }
    }

    pub fn restore(folder: &Arc<PartitionDir>, saved: SavedSegment) -> Self {
        let name = |kind| SegmentFileName { base: saved.summary.base, kind, stage: None };
        let file = |kind| SegmentFile::existing(folder, name(kind));
        let abort_file = if saved.abort_entries > 0 { SegmentFile::existing } else { SegmentFile::planned };
        Self {
            summary: saved.summary,
            log: file(FileKind::Log),
            offsets: Index::new(file(FileKind::Index), saved.offset_entries),
            times: Index::new(file(FileKind::TimeIndex), saved.time_entries),
            aborted: Index::new(abort_file(folder, name(FileKind::AbortIndex)), saved.abort_entries),
            damage: saved.damage,
            stage: None,
            saved_size: Some(saved.summary.size),
        }
    }

    pub fn save(&self) -> SavedSegment {
        SavedSegment {
            summary: self.summary,
            offset_entries: self.offsets.len(),
            time_entries: self.times.len(),
            abort_entries: self.aborted.len(),
            damage: self.damage.clone(),
            stage: self.stage,
        }
    }

    pub fn files(&self) -> [&Arc<SegmentFile>; 4] {
        [&self.log, &self.offsets.file, &self.times.file, &self.aborted.file]
    }

    /// Returns the files that must exist, which an empty abort index is not among.
    pub fn needed_files(&self) -> impl Iterator<Item = &Arc<SegmentFile>> {
        self.files().into_iter().take(if self.aborted.len() > 0 { 4 } else { 3 })
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.log, &other.log)
    }

    /// Returns the size of the larger of the offset index and the time index.
    pub fn index_bytes(&self) -> usize {
        (self.offsets.len() * OffsetEntry::BYTES).max(self.times.len() * TimeEntry::BYTES)
    }

    pub fn is_saved(&self) -> bool {
        self.saved_size == Some(self.summary.size)
    }

    /// Updates the summary and the indexes for a batch at the end of the file.
    #[inline]
    pub fn note_batch(&mut self, batch: &BatchInfo, index_interval: u64, now: Timestamp) {
        let summary = &mut self.summary;
        let follows_gap = batch.base > summary.next;
        summary.note_batch(batch, now);
        let offset = batch.next - summary.base - 1;
        let fits_index = offset.max(batch.position as i64) <= MAX_SPAN;
        if follows_gap {
            let add = |sum| crc32c::crc32c_append(sum, &batch.base.0.to_be_bytes()).max(1);
            summary.gaps = summary.gaps.filter(|_| fits_index).map(add);
        }
        if fits_index && (follows_gap || batch.position - summary.indexed_position > index_interval) {
            summary.indexed_position = batch.position;
            self.offsets.push(OffsetEntry { offset: offset as u32, position: batch.position as u32 });
            self.index_time();
        }
        if let Some(aborted) = AbortedTransaction::ended_by(batch) {
            self.summary.aborts.add(aborted);
            self.aborted.push(Some(aborted));
        }
    }

    /// Adds a time index entry for the largest timestamp, unless there is one.
    pub fn index_time(&mut self) {
        let SegmentSummary { base, max_timestamp: timestamp, max_timestamp_offset, .. } = self.summary;
        if timestamp > self.summary.indexed_timestamp && max_timestamp_offset - base <= MAX_SPAN {
            self.summary.indexed_timestamp = timestamp;
            self.times.push(TimeEntry { timestamp, offset: (max_timestamp_offset - base) as u32 });
        }
    }

    pub fn note_damage(&mut self, damage: Damage) {
        self.summary.size = damage.end;
        self.summary.next = damage.to;
        self.summary.aborts.unknown_below = damage.to;
        self.damage.push(damage);
    }

    /// Takes the abort index of `before`, the same segment before it was read again, if damage may hide a marker that
    /// the index still has.
    pub fn keep_aborts_of(&mut self, before: &Self) {
        if !self.damage.is_empty() && before.aborted.is_intact() {
            self.aborted = before.aborted.clone();
            self.summary.aborts = before.summary.aborts;
        }
    }

    /// Drops the damage from `position` on, which is no longer part of the segment.
    pub fn drop_damage_from(&mut self, position: u64) {
        if self.damage.last().is_some_and(|damage| damage.start >= position) {
            self.damage.retain(|damage| damage.start < position);
            let unknown_below = &mut self.summary.aborts.unknown_below;
            *unknown_below = self.damage.last().map_or(Offset(0), |last| last.to.min(*unknown_below));
        }
    }

    /// Sets the end offset of damage at the end of the file to `next`, if it was unknown.
    pub fn limit_trailing_damage(&mut self, next: Offset) {
        if let Some(damage) = self.damage.last_mut().filter(|damage| damage.to == NO_LIMIT) {
            damage.to = next.max(damage.from);
            self.summary.next = damage.to;
            self.summary.aborts.unknown_below = damage.to;
        }
    }

    /// Returns to an earlier state in memory. The files are not changed.
    pub fn rewind(&mut self, mark: SegmentMark) {
        self.summary = mark.summary;
        self.offsets.truncate(mark.offset_entries);
        self.times.truncate(mark.time_entries);
        self.aborted.truncate(mark.abort_entries);
        self.drop_damage_from(mark.summary.size);
    }

    pub fn empty_mark(&self) -> SegmentMark {
        SegmentMark {
            summary: SegmentSummary::empty(self.summary.base),
            offset_entries: 0,
            time_entries: 0,
            abort_entries: 0,
        }
    }

    /// Returns the segment's state at an index entry before `position`. Returns the empty state if the indexes cannot
    /// be trusted or the segment may have gaps.
    pub fn mark_before(&self, position: u64) -> SegmentMark {
        let find = || {
            let mut offsets = self.offsets.entries().ok()?;
            let mut times = self.times.entries().ok()?;
            offsets.truncate(offsets.partition_point(|entry| u64::from(entry.position) < position));
            let batch = self.indexed_batch(&mut self.cursor(LOOKUP_BYTES).ok()?, *offsets.last()?)?;
            times.truncate(times.partition_point(|entry| self.summary.base + entry.offset.into() < batch.next));
            let time = times.last().filter(|&&entry| self.confirms(entry) && entry.timestamp >= batch.max_timestamp)?;
            let summary = SegmentSummary {
                next: batch.next,
                size: batch.end_position(),
                max_timestamp: time.timestamp,
                max_timestamp_offset: self.summary.base + time.offset.into(),
                indexed_position: batch.position,
                indexed_timestamp: time.timestamp,
                ..self.summary
            };
            let abort_entries = self.aborted.count_before(batch.next).ok()?;
            Some(SegmentMark { summary, offset_entries: offsets.len(), time_entries: times.len(), abort_entries })
                .filter(|_| summary.size <= position)
        };
        self.summary.is_contiguous().then(find).flatten().unwrap_or_else(|| self.empty_mark())
    }

    pub fn write(&self, position: u64, parts: &mut [IoSlice<'_>]) -> Result<(), LogError> {
        if position == 0 {
            self.create_index_files()?;
        }
        self.log.with("write", |file| file.write_parts_at(parts, position))
    }

    pub fn create_index_files(&self) -> Result<(), LogError> {
        self.offsets.file.create()?;
        self.times.file.create()
    }

    pub fn has_index_entries_due(&self) -> bool {
        self.offsets.is_due() || self.times.is_due() || self.aborted.is_due()
    }

    /// Drops the buffered index entries that a copy of this segment has written.
    pub fn catch_up_with(&mut self, copy: &Self) {
        self.offsets.catch_up_with(&copy.offsets);
        self.times.catch_up_with(&copy.times);
        self.aborted.catch_up_with(&copy.aborted);
    }

    pub fn write_indexes(&mut self) -> Result<(), LogError> {
        self.offsets.write()?;
        self.times.write()?;
        if self.aborted.len() > 0 { self.aborted.write() } else { Ok(()) }
    }

    pub fn write_indexes_if_due(&mut self) -> Result<(), LogError> {
        self.offsets.write_if_due()?;
        self.times.write_if_due()?;
        self.aborted.write_if_due()
    }

    /// Writes the buffered index entries, and truncates the index files after them.
    pub fn trim_indexes(&mut self) -> Result<(), LogError> {
        self.offsets.rewrite_tail()?;
        self.times.rewrite_tail()?;
        if self.aborted.len() > 0 || self.aborted.file.exists() { self.aborted.rewrite_tail() } else { Ok(()) }
    }

    pub fn cursor(&self, read_ahead: usize) -> Result<Cursor, LogError> {
        Ok(Cursor::new(self.log.file()?, self.summary.size, read_ahead))
    }

    /// Returns the constraints on the segment's batches.
    pub fn constraints(&self, epochs: Option<LeaderEpochCache>) -> BatchConstraints {
        let mut constraints = self.summary.constraints(self.summary.next, epochs);
        if let Some(1..) = self.summary.gaps {
            constraints.gaps =
                Gaps::Indexed { base: self.summary.base, index: Box::new(IndexReader::new(&self.offsets)) };
        }
        constraints
    }

    /// Returns a verifier that starts at the beginning of the segment.
    pub fn verifier(&self, constraints: BatchConstraints) -> Result<SegmentVerifier, LogError> {
        Ok(SegmentVerifier::new(self.cursor(SCAN_BYTES)?, 0, self.summary.base, constraints))
    }

    /// Returns a verifier that starts at an indexed batch, which ends by `offset` and starts by `position`.
    pub fn verifier_near(&self, offset: Offset, position: u64) -> Result<SegmentVerifier, LogError> {
        let mut cursor = self.cursor(SCAN_BYTES)?;
        let indexed = self.indexed_before(&mut cursor, offset, position).ok().flatten();
        let (position, next) = indexed.map_or((0, self.summary.base), |batch| (batch.position, batch.base));
        Ok(SegmentVerifier::new(cursor, position, next, self.summary.constraints(self.summary.next, None)))
    }

    /// Rewinds to `mark`, and rebuilds the summary and the indexes from there to `end`, which is a position and an
    /// offset.
    pub fn reread(
        &mut self,
        mark: SegmentMark,
        end: (u64, Offset),
        epochs: Option<&LeaderEpochCache>,
        index_interval: u64,
        mut each: impl FnMut(&BatchInfo),
    ) -> Result<(), LogError> {
        let SegmentSummary { first_write, last_write, .. } = self.summary;
        let cursor = Cursor::new(self.log.file()?, end.0, SCAN_BYTES);
        let constraints = self.summary.constraints(end.1, epochs.cloned());
        let mut verifier = SegmentVerifier::new(cursor, mark.summary.size, mark.summary.next, constraints);
        self.rewind(mark);
        self.saved_size = None;
        while let Some(item) = verifier.next_item().map_err(|error| self.log.error("read", error))? {
            match item {
                ScanItem::Batch(batch) => {
                    self.note_batch(&batch, index_interval, last_write);
                    each(&batch);
                }
                ScanItem::Damage(damage) => self.note_damage(damage),
            }
        }
        self.summary.first_write = first_write;
        self.summary.last_write = last_write;
        Ok(())
    }

    /// Returns the range of positions around `offset` in which no damage is known.
    pub fn undamaged_range(&self, offset: Offset) -> Result<Range<u64>, ReadError> {
        let (before, after) = self.damage.split_at(self.damage.partition_point(|damage| damage.to <= offset));
        match after.first() {
            Some(&Damage { from, to, .. }) if from <= offset => Err(ReadError::Damaged { from, to }),
            next => Ok(before.last().map_or(0, |damage| damage.end)..next.map_or(self.summary.size, |next| next.start)),
        }
    }

    /// Returns a nearby indexed batch that ends at or before `offset` and starts at or before `position`. An error
    /// means that the index is unreadable or wrong.
    pub fn indexed_before(&self, cursor: &mut Cursor, offset: Offset, position: u64) -> Result<Option<BatchInfo>, ()> {
        let SegmentSummary { base, next, size, .. } = self.summary;
        let hint = ((offset - base) as f64 / (next - base) as f64).min(position as f64 / size as f64);
        let before = |entry: OffsetEntry| base + entry.offset.into() < offset && u64::from(entry.position) <= position;
        let entry = self.offsets.last(hint, before).map_err(drop)?;
        entry.map(|entry| self.indexed_batch(cursor, entry).ok_or(())).transpose()
    }

    /// Returns whether a batch with the entry's last offset and timestamp exists.
    pub fn confirms(&self, entry: TimeEntry) -> bool {
        let next = self.summary.base + entry.offset.into() + 1;
        let find = || {
            let mut cursor = self.cursor(LOOKUP_BYTES).ok()?;
            let mut position = self.indexed_before(&mut cursor, next, u64::MAX).ok()?.map_or(0, |batch| batch.position);
            loop {
                match cursor.batch(position).ok()?? {
                    batch if batch.next < next => position = batch.end_position(),
                    batch => return Some(batch),
                }
            }
        };
        find().is_some_and(|batch| batch.next == next && batch.max_timestamp == entry.timestamp)
    }

    fn indexed_batch(&self, cursor: &mut Cursor, entry: OffsetEntry) -> Option<BatchInfo> {
        let batch = cursor.batch(entry.position.into()).ok()??;
        (batch.next == self.summary.base + entry.offset.into() + 1).then_some(batch)
    }
}
