//! Finds batches by offset.

use highwater_metadata::{LogEnd, Offset};

use super::slice::unreadable;
use super::{Log, Slice};
use crate::ReadError;
use crate::constraints::BatchConstraints;
use crate::cursor::{BatchInfo, Cursor, LOOKUP_BYTES};
use crate::segment::Segment;

/// Steps through the batch headers of one segment, up to the next known damage.
pub(super) struct BatchWalker<'a> {
    log: &'a Log,
    segment: &'a Segment,
    cursor: Cursor,
    constraints: BatchConstraints,
    pub position: u64,
    /// Every batch before `position` ends at or before this offset.
    pub next: Offset,
    end: u64,
}

impl Log {
    /// Returns batches of one segment, starting with the one that contains or follows `from`. They end at or before
    /// `below`, and fit in `max_bytes`. With `whole_first`, the first batch is returned even if it is larger.
    ///
    /// For followers, `from` may lie before the [log start offset](Self::start), as long as it is in the first segment.
    pub fn read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        whole_first: bool,
    ) -> Result<Option<Slice>, ReadError> {
        self.read_from_first(|_| true, from, below, max_bytes, whole_first)
    }

    /// Like [`read`](Self::read), but for consumers. It skips batches that compaction has emptied, unless no record
    /// follows them, because some clients treat a response without records as the end of the log.
    pub fn read_records(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        whole_first: bool,
    ) -> Result<Option<Slice>, ReadError> {
        let below = below.min(self.end());
        self.read_from_first(|batch| !batch.emptied || batch.next >= below, from, below, max_bytes, whole_first)
    }

    /// Returns where a follower restarts if it is behind the log start offset: the last batch boundary at or before
    /// that offset.
    ///
    /// The log start offset itself is not safe, even in a compaction gap, because it may lie inside a batch that the
    /// next leader still has. This may block.
    pub fn restart_point(&self) -> Result<LogEnd, ReadError> {
        let mut offset = self.start;
        if self.start > self.base() {
            let mut walk = self.walk(&self.segments[self.segment_at(self.start)], self.start + -1)?;
            offset = walk.next;
            while let Some(batch) = walk.step()?.filter(|batch| batch.base <= self.start) {
                if batch.next > self.start {
                    offset = batch.base;
                    break;
                }
                offset = batch.next;
            }
        }
        Ok(self.restart_point_at(offset))
    }

    pub fn restart_point_at(&self, offset: Offset) -> LogEnd {
        LogEnd { epoch: self.epochs.at(offset + -1), offset }
    }

    /// Returns whether the batches from this offset on can be found without the disk, and so can the aborted
    /// transactions among them if `with_aborts` is set. Any other read may block, and belongs on a
    /// [snapshot](Self::snapshot).
    pub fn is_recent(&self, from: Offset, with_aborts: bool) -> bool {
        let aborts = &self.active().summary.aborts;
        self.recent.front().is_some_and(|&(offset, _)| offset <= from) && !(with_aborts && aborts.reaches(from))
    }

    fn read_from_first(
        &self,
        wanted: impl Fn(&BatchInfo) -> bool,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        whole_first: bool,
    ) -> Result<Option<Slice>, ReadError> {
        if from < self.base() || from > self.end() {
            return Err(ReadError::OutOfRange(from));
        }
        let below = below.min(self.end());
        let max_bytes = max_bytes as u64;
        if from >= below || (max_bytes == 0 && !whole_first) {
            return Ok(None);
        }
        if self.is_recent(from, false) {
            return Ok(self.read_recent(from, below, max_bytes, whole_first));
        }
        let Some((mut walk, first)) = self.find(from, wanted)? else { return Ok(None) };
        if first.next > below || (first.size > max_bytes && !whole_first) {
            return Ok(None);
        }
        let segment = walk.segment;
        let limit = first.position.saturating_add(max_bytes).min(walk.end);
        let mut end = (first.next, first.end_position());
        if limit == segment.summary.size && below >= segment.summary.next {
            end = (segment.summary.next, limit);
        } else if end.1 < limit {
            walk.skip_towards(below, limit - 1);
            // Unrecorded damage ends the slice here. The next read starts at the damage, and fails.
            while let Ok(Some(batch)) = walk.step_unchecked()
                && batch.next <= below
            {
                if batch.end_position() > limit {
                    end = end.max((batch.base, batch.position));
                    break;
                }
                end = (batch.next, batch.end_position());
            }
        }
        Ok(Some(self.slice(segment, (first.base, first.position), end)))
    }

    /// Returns the first wanted batch that contains or follows `offset`, and a walker that is positioned after it.
    fn find(
        &self,
        offset: Offset,
        wanted: impl Fn(&BatchInfo) -> bool,
    ) -> Result<Option<(BatchWalker<'_>, BatchInfo)>, ReadError> {
        for segment in self.segments_between(offset, self.end()) {
            let mut walk = self.walk(segment, offset)?;
            while let Some(batch) = walk.step_past(offset)? {
                if wanted(&batch) {
                    return Ok(Some((walk, batch)));
                }
                walk.check(&batch)?;
            }
        }
        Ok(None)
    }

    /// Returns a walker that starts at or shortly before `offset`.
    pub(super) fn walk<'a>(&'a self, segment: &'a Segment, offset: Offset) -> Result<BatchWalker<'a>, ReadError> {
        let sound = segment.undamaged_range(offset)?;
        let cursor = segment.cursor(LOOKUP_BYTES)?;
        let damage_before = segment.damage.iter().rfind(|damage| damage.to <= offset);
        let next = damage_before.map_or(segment.summary.base, |damage| damage.to);
        let constraints = segment.constraints(None);
        let mut walk =
            BatchWalker { log: self, segment, cursor, constraints, position: sound.start, next, end: sound.end };
        if offset > next {
            walk.skip_towards(offset, sound.end);
        }
        Ok(walk)
    }

    /// Returns the segments that overlap `from..below`.
    pub(super) fn segments_between(&self, from: Offset, below: Offset) -> impl Iterator<Item = &Segment> {
        let segments = self.segments[self.segment_at(from)..].iter();
        segments
            .take_while(move |segment| segment.summary.base < below)
            .filter(move |segment| segment.summary.next > from)
    }

    fn read_recent(&self, from: Offset, below: Offset, max_bytes: u64, whole_first: bool) -> Option<Slice> {
        let first = self.recent.partition_point(|&(offset, _)| offset <= from);
        let position = self.recent[first - 1].1;
        let limit = position.saturating_add(max_bytes).max(if whole_first { self.recent[first].1 } else { 0 });
        let after = self.recent.partition_point(|&(offset, end)| offset <= below && end <= limit);
        (after > first).then(|| self.slice(self.active(), self.recent[first - 1], self.recent[after - 1]))
    }
}

impl BatchWalker<'_> {
    /// Returns the next batch after verifying its CRC, or `None` at the end of the segment.
    pub fn step(&mut self) -> Result<Option<BatchInfo>, ReadError> {
        let batch = self.step_unchecked()?;
        batch.iter().try_for_each(|batch| self.check(batch))?;
        Ok(batch)
    }

    /// Returns the next batch that ends after `offset`, without verifying its CRC.
    pub fn step_past(&mut self, offset: Offset) -> Result<Option<BatchInfo>, ReadError> {
        loop {
            match self.step_unchecked()? {
                // A damaged header could make a batch seem to end too early. In a segment without gaps, the next
                // batch's base offset reveals that. Otherwise the CRC has to be verified.
                Some(batch) if batch.next <= offset => {
                    if !self.segment.summary.is_contiguous() || self.position == self.end {
                        self.check(&batch)?;
                    }
                }
                found => return Ok(found),
            }
        }
    }

    /// Verifies the CRC of a batch that the walker has passed.
    pub fn check(&mut self, batch: &BatchInfo) -> Result<(), ReadError> {
        let sound = self.cursor.checksum_matches(batch).map_err(|error| unreadable(&self.segment.log, error))?;
        if sound { Ok(()) } else { Err(self.damage_ahead(batch.base)) }
    }

    /// Like [`step`](Self::step), but reads only the header.
    fn step_unchecked(&mut self) -> Result<Option<BatchInfo>, ReadError> {
        if self.position >= self.end {
            let damage = self.segment.damage.iter().find(|damage| damage.start == self.end && damage.to > self.next);
            return damage.map_or(Ok(None), |damage| Err(ReadError::Damaged { from: damage.from, to: damage.to }));
        }
        let unreadable = |error| unreadable(&self.segment.log, error);
        let batch = self.cursor.batch(self.position).map_err(unreadable)?;
        let batch = batch.ok_or_else(|| self.damage_ahead(self.next))?;
        if !self.constraints.admits(&mut self.cursor, &batch, self.next, false).map_err(unreadable)? {
            return Err(self.damage_ahead(self.next));
        }
        self.position = batch.end_position();
        self.next = batch.next;
        Ok(Some(batch))
    }

    /// Uses the index to get closer to `offset` or `position`, whichever comes first.
    pub fn skip_towards(&mut self, offset: Offset, position: u64) {
        match self.segment.indexed_before(&mut self.cursor, offset, position) {
            Ok(Some(batch)) if batch.position > self.position => {
                (self.position, self.next) = (batch.position, batch.base)
            }
            Ok(_) => {}
            Err(()) => self.log.request_scrub(self.segment.summary.base),
        }
    }

    /// Returns a slice of one batch that the walker has passed.
    pub fn slice_of(&self, batch: &BatchInfo) -> Slice {
        self.log.slice(self.segment, (batch.base, batch.position), (batch.next, batch.end_position()))
    }

    /// Requests a scrub, and returns an error that covers the rest of the segment. Only a scrub can tell where the
    /// damage ends.
    pub fn damage_ahead(&self, from: Offset) -> ReadError {
        self.log.request_scrub(self.segment.summary.base);
        ReadError::Damaged { from, to: self.segment.summary.next }
    }
}
