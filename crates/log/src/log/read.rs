//! Finds batches by offset.

use highwater_metadata::{LogEnd, Offset};

use super::slice::unreadable;
use super::{Log, Slice};
use crate::ReadError;
use crate::cursor::{BatchInfo, Cursor, LOOKUP_BYTES};
use crate::placement::Placement;
use crate::segment::Segment;

/// Steps through the batch headers of one segment, as far as no damage is known.
pub(super) struct Walk<'a> {
    log: &'a Log,
    segment: &'a Segment,
    cursor: Cursor,
    placement: Placement,
    pub position: u64,
    /// No batch before `position` reaches this offset.
    pub next: Offset,
    end: u64,
}

impl Log {
    /// The batches from the one that holds or follows `from`, as far as they end by `below`, lie in one segment and fit
    /// `max_bytes`. With `whole_first`, the first one need not fit.
    ///
    /// `from` may lie before the [start](Self::start) as long as the first segment does, since followers need that.
    pub fn read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        whole_first: bool,
    ) -> Result<Option<Slice>, ReadError> {
        self.read_from_first(|_| true, from, below, max_bytes, whole_first)
    }

    /// Like [`read`](Self::read), for consumers: it passes over batches that compaction has emptied, unless no record
    /// follows them. Some clients take a response without records for the end of the log.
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

    /// Where a follower that has fallen behind the start continues: at the last batch boundary up to the start.
    ///
    /// The start itself will not do, even in a compaction gap. It may lie inside a batch that the next leader still has.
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
        Ok(LogEnd { epoch: self.epochs.at(offset + -1), offset })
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
        let (below, max_bytes) = (below.min(self.end()), max_bytes as u64);
        if from >= below || (max_bytes == 0 && !whole_first) {
            return Ok(None);
        }
        if self.recent.front().is_some_and(|&(offset, _)| offset <= from) {
            return Ok(self.read_recent(from, below, max_bytes, whole_first));
        }
        let Some((mut walk, first)) = self.find(from, wanted)? else { return Ok(None) };
        if first.next > below || (first.size > max_bytes && !whole_first) {
            return Ok(None);
        }
        let (segment, limit) = (walk.segment, first.position.saturating_add(max_bytes).min(walk.end));
        let mut end = (first.next, first.end_position());
        if limit == segment.summary.size && below >= segment.summary.next {
            end = (segment.summary.next, limit);
        } else if end.1 < limit {
            walk.skip_towards(below, limit - 1);
            // Damage that has not been found yet ends the slice, and fails the read that begins there.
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

    /// The first wanted batch that holds or follows `offset`, and a walk that has just passed it.
    fn find(
        &self,
        offset: Offset,
        wanted: impl Fn(&BatchInfo) -> bool,
    ) -> Result<Option<(Walk<'_>, BatchInfo)>, ReadError> {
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

    /// A walk that starts a little before `offset`.
    pub(super) fn walk<'a>(&'a self, segment: &'a Segment, offset: Offset) -> Result<Walk<'a>, ReadError> {
        let (sound, cursor) = (segment.sound_range(offset)?, segment.cursor(LOOKUP_BYTES)?);
        let damage_before = segment.damage.iter().rfind(|damage| damage.to <= offset);
        let next = damage_before.map_or(segment.summary.base, |damage| damage.to);
        let placement = segment.placement(None);
        let mut walk = Walk { log: self, segment, cursor, placement, position: sound.start, next, end: sound.end };
        if offset > next {
            walk.skip_towards(offset, sound.end);
        }
        Ok(walk)
    }

    /// The segments that have offsets from `from` up to `below`.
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

impl Walk<'_> {
    /// The next batch, or `None` at the end of the segment. Its checksum has been verified.
    pub fn step(&mut self) -> Result<Option<BatchInfo>, ReadError> {
        let batch = self.step_unchecked()?;
        batch.iter().try_for_each(|batch| self.check(batch))?;
        Ok(batch)
    }

    /// The next batch that ends after `offset`. Its checksum has not been verified.
    pub fn step_past(&mut self, offset: Offset) -> Result<Option<BatchInfo>, ReadError> {
        loop {
            match self.step_unchecked()? {
                // A batch that seems to end too early is given away by a following one that must begin at its end.
                Some(batch) if batch.next <= offset => {
                    if !self.segment.summary.is_contiguous() || self.position == self.end {
                        self.check(&batch)?;
                    }
                }
                found => return Ok(found),
            }
        }
    }

    /// Verifies the checksum of a batch that it has passed.
    pub fn check(&mut self, batch: &BatchInfo) -> Result<(), ReadError> {
        let sound = self.cursor.checksum_matches(batch).map_err(|error| unreadable(&self.segment.log, error))?;
        if sound { Ok(()) } else { Err(self.damage_ahead(batch.base)) }
    }

    /// Like [`step`](Self::step), and reads only the header.
    fn step_unchecked(&mut self) -> Result<Option<BatchInfo>, ReadError> {
        if self.position >= self.end {
            let damage = self.segment.damage.iter().find(|damage| damage.start == self.end && damage.to > self.next);
            return damage.map_or(Ok(None), |damage| Err(ReadError::Damaged { from: damage.from, to: damage.to }));
        }
        let unreadable = |error| unreadable(&self.segment.log, error);
        let batch = self.cursor.batch(self.position).map_err(unreadable)?;
        let batch = batch.ok_or_else(|| self.damage_ahead(self.next))?;
        if !self.placement.admits(&mut self.cursor, &batch, self.next, false).map_err(unreadable)? {
            return Err(self.damage_ahead(self.next));
        }
        (self.position, self.next) = (batch.end_position(), batch.next);
        Ok(Some(batch))
    }

    /// Uses the index to get closer to `offset` or `position`, whichever comes first.
    pub fn skip_towards(&mut self, offset: Offset, position: u64) {
        match self.segment.indexed_before(&mut self.cursor, offset, position) {
            Ok(Some(batch)) if batch.position > self.position => {
                (self.position, self.next) = (batch.position, batch.base)
            }
            Ok(_) => {}
            Err(()) => self.log.suspect(self.segment.summary.base),
        }
    }

    /// One of the batches that it has passed.
    pub fn slice_of(&self, batch: &BatchInfo) -> Slice {
        self.log.slice(self.segment, (batch.base, batch.position), (batch.next, batch.end_position()))
    }

    /// Only a scrub can tell where it ends.
    pub fn damage_ahead(&self, from: Offset) -> ReadError {
        self.log.suspect(self.segment.summary.base);
        ReadError::Damaged { from, to: self.segment.summary.next }
    }
}
