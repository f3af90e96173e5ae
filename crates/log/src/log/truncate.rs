//! Cuts a log back, or empties it to continue elsewhere.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use highwater_metadata::protocol::Truncation;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset, Timestamp, TruncationCause};

use super::Log;
use super::flush::remove;
use crate::checkpoint::Cleaned;
use crate::cursor::SCAN_BYTES;
use crate::epochs::Epochs;
use crate::files::{Handle, Kind, Name};
use crate::producers::{Cutback, Producers};
use crate::segment::Segment;
use crate::set_aside::{Piece, copy_range};
use crate::survey::{Finding, Survey};
use crate::{Cut, LogError, ReadError};

/// How far back producers' earlier batches are first looked for, and how far at most unless one has no other left.
const FIRST_SEARCH_BYTES: u64 = 1 << 20;
const LONGEST_SEARCH_BYTES: u64 = 64 << 20;

impl Log {
    /// Cuts every batch that reaches past `to`, after setting those aside. Blocks until that is durable.
    ///
    /// If compaction has removed earlier records in favour of those, the rest is no longer a copy of anybody's log. It
    /// is then set aside too, and the log is left empty.
    ///
    /// `known_committed`, `leader_epoch` and `cause` go into the report, which [`Storage`](crate::Storage) keeps until
    /// it is marked as made. After an error, the call may be repeated.
    pub fn truncate(
        &mut self,
        to: Offset,
        known_committed: Offset,
        leader_epoch: LeaderEpoch,
        cause: TruncationCause,
    ) -> Result<Option<Cut>, LogError> {
        if to >= self.end() {
            return if self.durability.checkpoint_overtaken { self.save_now().map(|()| None) } else { Ok(None) };
        }
        self.settle()?;
        let index = self.segment_at(to);
        let (position, end) = self.boundary(&self.segments[index], to)?;
        let (head, tail) = self.pieces(index, position, end);
        let cut = self.set_aside(&tail, self.truncation(end, self.log_end(), known_committed, leader_epoch, cause))?;
        if to < self.base() {
            self.empty(LogEnd { epoch: self.epochs.at(to + -1), offset: to })?;
        } else if to < self.cleaned.below && to > self.start {
            let end = LogEnd { epoch: self.epochs.at(end + -1), offset: end };
            let rest = self.truncation(self.start, end, known_committed, leader_epoch, TruncationCause::FullCopy);
            self.set_aside(&head, rest)?;
            self.empty(LogEnd::default())?;
        } else {
            self.cut(index, position, end, end < known_committed)?;
        }
        self.finish_cutting()?;
        Ok(cut)
    }

    /// Sets every batch aside, drops all producer state, and continues from `end`. Blocks until that is durable. The
    /// other arguments are those of [`truncate`](Self::truncate).
    pub fn restart_at(
        &mut self,
        end: LogEnd,
        known_committed: Offset,
        leader_epoch: LeaderEpoch,
        cause: TruncationCause,
    ) -> Result<(), LogError> {
        self.settle()?;
        if self.start < self.end() {
            let (_, all) = self.pieces(0, 0, self.base());
            self.set_aside(&all, self.truncation(self.start, self.log_end(), known_committed, leader_epoch, cause))?;
        }
        self.empty(end)?;
        self.finish_cutting()
    }

    /// The report of a cut from `from` up to `end`.
    pub(crate) fn truncation(
        &self,
        from: Offset,
        end: LogEnd,
        known_committed: Offset,
        leader_epoch: LeaderEpoch,
        cause: TruncationCause,
    ) -> Truncation {
        let (from, to) = (from.min(end.offset), end.offset);
        let committed = known_committed.clamp(from, to) - from;
        Truncation { partition: self.id, from, to, epoch: end.epoch, leader_epoch, committed, kept_at: None, cause }
    }

    /// Forgets what the log knew of the offsets past its end.
    pub(super) fn note_shortened(&mut self, now: Timestamp) -> Result<(), LogError> {
        let end = self.end();
        self.recent.clear();
        self.start = self.start.min(end);
        self.epochs.truncate(end);
        self.last_gap = self.last_gap.min(end);
        self.cleaned.truncate(end);
        self.purged_below = self.purged_below.min(end);
        self.durability.flushed = self.durability.flushed.min(end);
        let cut = self.producers.truncate(end);
        self.rebuild_producers(cut, now)
    }

    /// Ends the jobs under way, and leaves no removal or rename pending that could hit a new file of the same name.
    fn settle(&mut self) -> Result<(), LogError> {
        self.durability.check_open(&self.folder.path)?;
        self.durability.overtake_jobs();
        self.generation += 1;
        if self.durability.doomed().next().is_some() { self.save_now() } else { Ok(()) }
    }

    /// The position and the offset at which the last batch that ends by `to` ends. Known damage around `to` goes whole.
    fn boundary(&self, segment: &Segment, mut to: Offset) -> Result<(u64, Offset), LogError> {
        if let Some(damage) = segment.damage.iter().find(|damage| (damage.from..damage.to).contains(&to)) {
            to = damage.from;
        }
        if to <= segment.summary.base {
            return Ok((0, segment.summary.base));
        }
        let mut walk = match self.walk(segment, to + -1) {
            Ok(walk) => walk,
            Err(ReadError::Io(error)) => return Err(error),
            Err(_) => {
                let before = segment.damage.iter().rfind(|damage| damage.to <= to);
                return Ok(before.map_or((0, segment.summary.base), |damage| (damage.end, damage.to)));
            }
        };
        loop {
            let boundary = (walk.position, walk.next);
            match walk.step() {
                Ok(Some(batch)) if batch.next <= to => {}
                Err(error) if boundary.1 < to && !segment.damage.iter().any(|damage| damage.start == boundary.0) => {
                    // Cutting here would take committed records, and with them the evidence of the damage.
                    return Err(segment.log.error("read", io::Error::other(error)));
                }
                _ => return Ok(boundary),
            }
        }
    }

    /// The log's bytes before and after a position in a segment, at which the offset is `at`.
    fn pieces(&self, index: usize, position: u64, at: Offset) -> (Vec<Piece>, Vec<Piece>) {
        let piece = |segment: &Segment, base, position, end: u64| Piece {
            file: segment.log.clone(),
            name: Name { base, kind: Kind::Log, stage: None },
            position,
            length: end - position,
        };
        let whole = |segment: &Segment| piece(segment, segment.summary.base, 0, segment.summary.size);
        let split = &self.segments[index];
        let head = self.segments[..index].iter().map(whole).chain([piece(split, split.summary.base, 0, position)]);
        let tail = [piece(split, at, position, split.summary.size)].into_iter();
        let tail = tail.chain(self.segments[index + 1..].iter().map(whole));
        (head.filter(|piece| piece.length > 0).collect(), tail.filter(|piece| piece.length > 0).collect())
    }

    fn set_aside(&self, pieces: &[Piece], truncation: Truncation) -> Result<Option<Cut>, LogError> {
        (!pieces.is_empty()).then(|| self.storage.set_aside().keep(&self.folder.name(), truncation, pieces)).transpose()
    }

    fn finish_cutting(&mut self) -> Result<(), LogError> {
        // A full disk may have room for them now.
        self.storage.set_aside().write_descriptions();
        self.save_now()
    }

    /// The files are cut before the checkpoint is replaced. A crash in between leaves a log that is shorter than its
    /// checkpoint says, which recovery accepts.
    fn cut(&mut self, index: usize, position: u64, end: Offset, was_served: bool) -> Result<(), LogError> {
        let mut kept = self.segments[index].clone();
        let (mark, interval) = (kept.mark_before(position), self.settings.index_interval_bytes);
        kept.reread(mark, (position, end), Some(&self.epochs), interval, |_| {})?;
        self.begin_cutting();
        self.remove_segments_after(index)?;
        // Slices and sockets refer to the file's pages, and must not see other bytes there.
        if was_served || kept.log.is_leased() {
            match self.replace_by_copy(&kept.log, kept.summary.base, position) {
                Ok(copy) => kept.log = copy,
                Err(error) if error.is_full() && !kept.log.is_leased() => {}
                Err(error) => return Err(error),
            }
        }
        self.segments[index] = kept;
        self.torn = true;
        let cut = self.cut_torn_write();
        self.note_shortened(SystemTime::now().into()).and(cut)?;
        self.active_mut().trim_indexes()
    }

    fn empty(&mut self, end: LogEnd) -> Result<(), LogError> {
        self.begin_cutting();
        self.remove_segments_after(0)?;
        remove(&self.segments)?;
        self.purged_below = self.purged_below.min(end.offset);
        self.segments = vec![Segment::planned(&self.folder, end.offset, None)];
        self.recent.clear();
        self.last_gap = Offset(0);
        (self.start, self.durability.flushed, self.torn) = (end.offset, end.offset, false);
        (self.epochs, self.producers, self.cleaned) =
            (Epochs::ending_at(end), Producers::default(), Cleaned::default());
        Ok(())
    }

    fn begin_cutting(&mut self) {
        self.durability.checkpoint_overtaken = true;
        self.durability.note_change();
    }

    /// Last first, so that what a crash leaves is a log.
    fn remove_segments_after(&mut self, index: usize) -> Result<(), LogError> {
        if self.segments.len() == index + 1 {
            return Ok(());
        }
        let later = self.segments.split_off(index + 1);
        self.recent.clear();
        let removed = later.rchunks(1).try_for_each(remove).and_then(|()| self.folder.sync());
        // The caller may not get to cut any further.
        self.note_shortened(SystemTime::now().into()).and(removed)
    }

    /// Puts a new file with the first `length` bytes in the place of `file`.
    fn replace_by_copy(&self, file: &Arc<Handle>, base: Offset, length: u64) -> Result<Arc<Handle>, LogError> {
        let copy = Handle::planned(&self.folder, Name { base, kind: Kind::Log, stage: Some(fastrand::u64(..)) });
        let copied = file.file().and_then(|from| copy.with("write", |to| copy_range(&from, 0, length, to)));
        if let Err(error) = copied {
            // Recovery removes it if this fails.
            let _ = copy.remove();
            return Err(error);
        }
        file.retire();
        copy.promote()?;
        Ok(copy)
    }

    /// Finds the batches of these producers that later ones, now cut, had displaced.
    fn rebuild_producers(&mut self, mut wanted: Vec<Cutback>, now: Timestamp) -> Result<(), LogError> {
        let (size, mut reach) = (self.size(), FIRST_SEARCH_BYTES);
        while !wanted.is_empty() {
            let read = self.producers_since(size.saturating_sub(reach), now)?;
            wanted.retain(|producer| {
                let complete = self.producers.learn(producer.id, &read);
                let lost = producer.lost && self.producers.get(producer.id).is_none();
                !complete && reach < size && (lost || reach < LONGEST_SEARCH_BYTES)
            });
            reach = reach.saturating_mul(8);
        }
        Ok(())
    }

    /// The producer state that the batches after about `skipped` bytes of the log give.
    fn producers_since(&self, mut skipped: u64, now: Timestamp) -> Result<Producers, LogError> {
        let mut producers = Producers::default();
        for segment in &self.segments {
            if skipped < segment.summary.size {
                let mut cursor = segment.cursor(SCAN_BYTES)?;
                let indexed = segment.indexed_before(&mut cursor, segment.summary.next, skipped).ok().flatten();
                let (position, next) = indexed.map_or((0, segment.summary.base), |batch| (batch.position, batch.base));
                let placement = segment.summary.placement(segment.summary.next, None);
                let mut survey = Survey::new(cursor, position, next, placement);
                while let Some(finding) = survey.next_finding().map_err(|error| segment.log.error("read", error))? {
                    if let Finding::Batch(batch) = finding {
                        producers.note_batch(&batch, now);
                    }
                }
            }
            skipped = skipped.saturating_sub(segment.summary.size);
        }
        Ok(producers)
    }
}
