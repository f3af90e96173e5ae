//! Truncates a log, or empties it so that it starts again at another offset.

use std::io;
use std::sync::Arc;

use highwater_metadata::protocol::Truncation;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset, Timestamp, TruncationCause};

use super::Log;
use super::flush::remove;
use crate::checkpoint::Cleaned;
use crate::epochs::LeaderEpochCache;
use crate::files::{FileKind, SegmentFile, SegmentFileName};
use crate::producers::{ProducerStateManager, TruncatedProducer};
use crate::segment::Segment;
use crate::set_aside::{SegmentRange, copy_range};
use crate::transactions::UnstableTransactions;
use crate::verifier::ScanItem;
use crate::{LogError, ReadError, TruncatedTail};

/// The initial and the largest number of bytes to scan when producer state is rebuilt. The scan goes further only for a
/// producer that has no batch left.
const FIRST_SEARCH_BYTES: u64 = 1 << 20;
const LONGEST_SEARCH_BYTES: u64 = 64 << 20;

impl Log {
    /// Truncates every batch that ends after `to`, after setting those batches aside. Blocks until that is durable.
    ///
    /// If compaction has removed earlier records in favour of the truncated ones, the rest is no longer a prefix of any
    /// replica's log. It is then set aside too, and the log is left empty.
    ///
    /// `known_committed`, `leader_epoch` and `cause` go into the report, which [`LogManager`](crate::LogManager) keeps
    /// until it is marked as reported. After an error, the call may be repeated.
    pub fn truncate(
        &mut self,
        to: Offset,
        known_committed: Offset,
        leader_epoch: LeaderEpoch,
        cause: TruncationCause,
    ) -> Result<Option<TruncatedTail>, LogError> {
        if to >= self.end() {
            return if self.durability.checkpoint_stale { self.save_now().map(|()| None) } else { Ok(None) };
        }
        self.quiesce()?;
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
            self.truncate_files(index, position, end, end < known_committed)?;
        }
        self.finish_truncation()?;
        Ok(cut)
    }

    /// Sets every batch aside, drops all producer state, and continues from `end`, like Kafka's
    /// `truncateFullyAndStartAt`. Blocks until that is durable. The other arguments are those of
    /// [`truncate`](Self::truncate).
    pub fn restart_at(
        &mut self,
        end: LogEnd,
        known_committed: Offset,
        leader_epoch: LeaderEpoch,
        cause: TruncationCause,
    ) -> Result<(), LogError> {
        self.quiesce()?;
        if self.start < self.end() {
            let (_, all) = self.pieces(0, 0, self.base());
            self.set_aside(&all, self.truncation(self.start, self.log_end(), known_committed, leader_epoch, cause))?;
        }
        self.empty(end)?;
        self.finish_truncation()
    }

    /// Builds the report of a truncation of the records from `from` up to `end`.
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
        Truncation { partition: self.id(), from, to, epoch: end.epoch, leader_epoch, committed, kept_at: None, cause }
    }

    /// Drops the epochs, producer state, transactions and cleaner progress that lie past the new log end.
    pub(super) fn truncate_state(&mut self, now: Timestamp) -> Result<(), LogError> {
        let end = self.end();
        self.recent.clear();
        self.start = self.start.min(end);
        self.epochs.truncate(end);
        self.last_gap = self.last_gap.min(end);
        self.last_transactional = self.last_transactional.min(end);
        self.cleaned.truncate(end);
        self.purged_below = self.purged_below.min(end);
        self.durability.flushed = self.durability.flushed.min(end);
        let cut = self.producers.truncate(end);
        self.truncate_transactions(end, now)?;
        self.rebuild_producers(cut, now)
    }

    /// Cancels the running jobs, and completes any pending removal or rename, which could otherwise hit a new file of
    /// the same name.
    fn quiesce(&mut self) -> Result<(), LogError> {
        self.durability.check_open(&self.folder.path)?;
        self.discard_staged();
        self.restart_point = None;
        self.durability.cancel_jobs();
        self.generation += 1;
        self.folder.remove_warm_checkpoint()?;
        if self.durability.pending_deletion().next().is_some() { self.save_now() } else { Ok(()) }
    }

    /// Returns the end position and end offset of the last batch that ends at or before `to`. If `to` lies in a damaged
    /// range, the whole range is truncated.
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
                    // Truncating here would remove committed records, and with them the evidence of the damage.
                    return Err(segment.log.error("read", io::Error::other(error)));
                }
                _ => return Ok(boundary),
            }
        }
    }

    /// Splits the log's bytes into those before and those after `position` in segment `index`. `at` is the offset at
    /// that position.
    fn pieces(&self, index: usize, position: u64, at: Offset) -> (Vec<SegmentRange>, Vec<SegmentRange>) {
        let piece = |segment: &Segment, base, position, end: u64| SegmentRange {
            file: segment.log.clone(),
            name: SegmentFileName { base, kind: FileKind::Log, stage: None },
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

    fn set_aside(&self, pieces: &[SegmentRange], truncation: Truncation) -> Result<Option<TruncatedTail>, LogError> {
        (!pieces.is_empty()).then(|| self.set_aside.keep(&self.folder.name(), truncation, pieces)).transpose()
    }

    fn finish_truncation(&mut self) -> Result<(), LogError> {
        // If the disk was full, the truncation may have freed enough space for these.
        self.set_aside.write_descriptions();
        self.save_now()
    }

    /// Truncates the files. This comes before the checkpoint is replaced, so a crash in between leaves a log that is
    /// shorter than its checkpoint says. Recovery accepts that.
    fn truncate_files(&mut self, index: usize, position: u64, end: Offset, was_served: bool) -> Result<(), LogError> {
        let mut kept = self.segments[index].clone();
        let mark = kept.mark_before(position);
        let interval = self.settings.index_interval_bytes;
        kept.reread(mark, (position, end), Some(&self.epochs), interval, |_| {})?;
        self.begin_truncation();
        self.remove_segments_after(index)?;
        // Slices and `sendfile` may still refer to the file's pages, and must not see new bytes there. So the file is
        // replaced by a copy.
        if was_served || kept.log.is_leased() {
            match self.replace_by_copy(&kept.log, kept.summary.base, position) {
                Ok(copy) => kept.log = copy,
                Err(error) if error.is_full() && !kept.log.is_leased() => {}
                Err(error) => return Err(error),
            }
        }
        self.segments[index] = kept;
        self.torn = true;
        let cut = self.truncate_torn_write();
        self.truncate_state(self.folder.cache.host.wall_clock()).and(cut)?;
        self.active_mut().trim_indexes()
    }

    fn empty(&mut self, end: LogEnd) -> Result<(), LogError> {
        self.begin_truncation();
        // This spares a search for the transactions of the first segment, unless an error leaves that in place.
        *self.transactions = UnstableTransactions::unknown();
        self.remove_segments_after(0)?;
        remove(&self.segments)?;
        self.purged_below = self.purged_below.min(end.offset);
        self.segments.set(vec![Segment::planned(&self.folder, end.offset, None)]);
        self.recent.clear();
        self.last_gap = Offset(0);
        self.last_transactional = Offset(0);
        self.start = end.offset;
        self.durability.flushed = end.offset;
        self.torn = false;
        self.epochs = LeaderEpochCache::ending_at(end);
        self.producers = ProducerStateManager::default();
        *self.transactions = UnstableTransactions::default();
        *self.cleaned = Cleaned::default();
        Ok(())
    }

    fn begin_truncation(&mut self) {
        self.durability.checkpoint_stale = true;
        self.durability.note_change();
    }

    /// Removes the segments after `index`. The last goes first, so that a crash leaves a contiguous log.
    fn remove_segments_after(&mut self, index: usize) -> Result<(), LogError> {
        if self.segments.len() == index + 1 {
            return Ok(());
        }
        let later = self.segments.split_off(index + 1);
        self.recent.clear();
        let removed = later.rchunks(1).try_for_each(remove).and_then(|()| self.folder.sync());
        // The state is updated now, because an error may stop the caller from truncating any further.
        self.truncate_state(self.folder.cache.host.wall_clock()).and(removed)
    }

    /// Replaces `file` with a copy of its first `length` bytes.
    fn replace_by_copy(
        &self,
        file: &Arc<SegmentFile>,
        base: Offset,
        length: u64,
    ) -> Result<Arc<SegmentFile>, LogError> {
        let copy = SegmentFile::planned(
            &self.folder,
            SegmentFileName { base, kind: FileKind::Log, stage: Some(self.folder.new_stage()) },
        );
        let copied = file.file().and_then(|from| copy.with("write", |to| copy_range(&*from, 0, length, to)));
        if let Err(error) = copied {
            // If this fails, recovery removes the file.
            let _ = copy.remove();
            return Err(error);
        }
        file.retire();
        copy.promote()?;
        Ok(copy)
    }

    /// Rebuilds the state of producers whose latest batches were truncated, by scanning the log for their earlier
    /// batches.
    fn rebuild_producers(&mut self, mut wanted: Vec<TruncatedProducer>, now: Timestamp) -> Result<(), LogError> {
        let size = self.size();
        let mut reach = FIRST_SEARCH_BYTES;
        while !wanted.is_empty() {
            let read = self.producers_since(size.saturating_sub(reach), now)?;
            wanted.retain(|producer| {
                let complete = self.producers.learn(producer.id, &read);
                let has_batches = producer.lost || self.transactions.open_of(producer.id).is_some();
                let lost = has_batches && !self.producers.knows_sequence(producer.id);
                !complete && reach < size && (lost || reach < LONGEST_SEARCH_BYTES)
            });
            reach = reach.saturating_mul(8);
        }
        Ok(())
    }

    /// Builds producer state from the batches after roughly the first `skipped` bytes of the log.
    fn producers_since(&self, mut skipped: u64, now: Timestamp) -> Result<ProducerStateManager, LogError> {
        let mut producers = ProducerStateManager::default();
        for segment in self.segments.iter() {
            if skipped < segment.summary.size {
                let mut verifier = segment.verifier_near(segment.summary.next, skipped)?;
                while let Some(item) = verifier.next_item().map_err(|error| segment.log.error("read", error))? {
                    if let ScanItem::Batch(batch) = item {
                        producers.note_batch(&batch, now);
                    }
                }
            }
            skipped = skipped.saturating_sub(segment.summary.size);
        }
        Ok(producers)
    }
}
