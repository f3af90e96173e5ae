//! Writes warm checkpoints as a log grows, and lets recovery go on from one.

use std::sync::Arc;

use super::Log;
use super::recover::{Lengths, Listing};
use crate::LogError;
use crate::abort_index::AbortEntry;
use crate::cursor::{Cursor, LOOKUP_BYTES};
use crate::error::Context;
use crate::files::{FileKind, PartitionDir, SegmentFile, SegmentFileName};
use crate::index::{Index, OffsetEntry, TimeEntry};
use crate::segment::Segment;
use crate::warm_checkpoint::{WarmCheckpoint, WarmSegment};

/// After a kill, recovery reads about this much of a log at most.
const WARM_CHECKPOINT_BYTES: u64 = 32 << 20;

/// The writing of a warm checkpoint. See [`Log::begin_warm_checkpoint`].
#[derive(Debug)]
#[must_use]
pub struct WarmCheckpointJob {
    folder: Arc<PartitionDir>,
    checkpoint: Box<WarmCheckpoint>,
}

impl Log {
    /// Returns whether enough has been written to call for a warm checkpoint.
    #[inline]
    pub fn warm_checkpoint_wanted(&self) -> bool {
        let written = self.durability.bytes_since_warm_checkpoint;
        written >= WARM_CHECKPOINT_BYTES && written >= self.bytes_to_save_producers()
    }

    /// Returns a job that writes down what appends have changed, without a sync. There is none while other changes wait
    /// for a checkpoint, or an earlier job exists.
    pub fn begin_warm_checkpoint(&mut self) -> Option<WarmCheckpointJob> {
        let &(_, last_batch) = self.recent.iter().nth_back(1)?;
        if self.durability.has_unsaved_changes() || !self.durability.is_open() {
            return None;
        }
        let segments = &self.segments[self.segment_at(self.durability.last_checkpointed_base)..];
        if segments.iter().any(|segment| !segment.damage.is_empty()) || !self.folder.warm_checkpoint.begin_job() {
            return None;
        }
        let checkpoint = WarmCheckpoint {
            segments: segments.iter().map(describe).collect(),
            last_batch,
            epochs: self.epochs.clone(),
            producers: self.written_producers().into_owned(),
            transactions: self.written_transactions(),
            last_gap: self.last_gap,
            purged_below: self.purged_below,
        };
        self.durability.bytes_since_warm_checkpoint = 0;
        Some(WarmCheckpointJob { folder: self.folder.clone(), checkpoint: Box::new(checkpoint) })
    }

    /// Moves a log that has been restored from its checkpoint on to its warm checkpoint, if that still holds. Returns
    /// whether it did.
    pub(super) fn restore_warm_checkpoint(&mut self, listing: &mut Listing) -> bool {
        let Some(mut warm) = WarmCheckpoint::read(self.folder.fs(), &self.folder.path) else { return false };
        let active = self.active().summary;
        warm.segments.retain(|segment| segment.summary.base >= active.base);
        let (Some(first), Some(last)) = (warm.segments.first(), warm.segments.last()) else { return false };
        let is_whole = |segment: &WarmSegment| {
            let lengths = listing.get(&segment.summary.base).copied().unwrap_or_default();
            self.is_as_described(segment, lengths, segment.summary.base == last.summary.base)
        };
        // A change other than an append is found here only if restoring the checkpoint has met a problem.
        let holds = !self.durability.has_unsaved_changes()
            && first.summary.base == active.base
            && last.summary.next > active.next
            && warm.segments.iter().all(is_whole)
            && self.ends_as_described(&warm, last);
        if !holds {
            return false;
        }
        let size: u64 = warm.segments.iter().map(|segment| segment.summary.size).sum();
        self.durability.bytes_since_checkpoint = size.saturating_sub(active.size);
        self.segments.pop();
        for (index, segment) in warm.segments.into_iter().enumerate() {
            if index > 0 {
                listing.remove(&self.active().summary.base);
            }
            self.segments.push(restore(&self.folder, segment));
        }
        self.epochs = warm.epochs;
        self.producers = warm.producers;
        *self.transactions = warm.transactions;
        self.last_gap = warm.last_gap;
        self.purged_below = self.purged_below.max(warm.purged_below);
        // The previous process may not have flushed the epoch file.
        self.durability.epoch_file_writes += 1;
        true
    }

    /// Returns whether the kernel still holds the same `.log` file, and every file has its length.
    fn is_as_described(&self, segment: &WarmSegment, lengths: Lengths, may_have_grown: bool) -> bool {
        let [log, offsets, times, aborted] = lengths.map(Option::unwrap_or_default);
        let path = self.folder.path_of(log_name(segment));
        (log == segment.summary.size || (may_have_grown && log > segment.summary.size))
            && offsets >= segment.offsets.file_bytes::<OffsetEntry>()
            && times >= segment.times.file_bytes::<TimeEntry>()
            && aborted >= segment.aborted.file_bytes::<AbortEntry>()
            && self.folder.cache.host.page_cache.identify(&path).is_some_and(|name| name == segment.cached_as)
    }

    /// Returns whether the last batch has the described offset and epoch, which vouch for all batches before it. A
    /// release that knows no warm checkpoints may have truncated the log and left the file.
    fn ends_as_described(&self, warm: &WarmCheckpoint, last: &WarmSegment) -> bool {
        let Ok(file) = SegmentFile::existing(&self.folder, log_name(last)).file() else { return false };
        let batch = Cursor::new(file, last.summary.size, LOOKUP_BYTES).batch(warm.last_batch).ok().flatten();
        let found = batch.map(|batch| (batch.end_position(), batch.next, Some(batch.epoch)));
        found == Some((last.summary.size, last.summary.next, warm.epochs.last()))
    }
}

impl WarmCheckpointJob {
    /// Runs the job, which may block. It writes nothing if the page cache cannot be identified. An error costs only
    /// time in the next recovery.
    pub fn run(mut self) -> Result<(), LogError> {
        let folder = &self.folder;
        for segment in &mut self.checkpoint.segments {
            let path = folder.path_of(log_name(segment));
            let Some(name) = folder.cache.host.page_cache.identify(&path) else { return Ok(()) };
            segment.cached_as = name;
        }
        let written = folder.warm_checkpoint.write(folder.fs(), &folder.path, &self.checkpoint);
        written.context("write a warm checkpoint in", &folder.path)
    }
}

impl Drop for WarmCheckpointJob {
    fn drop(&mut self) {
        self.folder.warm_checkpoint.end_job();
    }
}

fn describe(segment: &Segment) -> WarmSegment {
    WarmSegment {
        cached_as: String::new(),
        summary: segment.summary,
        offsets: segment.offsets.save(),
        times: segment.times.save(),
        aborted: segment.aborted.save(),
    }
}

fn restore(folder: &Arc<PartitionDir>, segment: WarmSegment) -> Segment {
    let name = log_name(&segment);
    let planned = Segment::planned(folder, name.base, None);
    let existing = |kind| SegmentFile::existing(folder, SegmentFileName { kind, ..name });
    let has_abort_file = segment.aborted.file_bytes::<AbortEntry>() > 0;
    let abort_file = if has_abort_file { existing(FileKind::AbortIndex) } else { planned.aborted.file.clone() };
    Segment {
        summary: segment.summary,
        log: existing(FileKind::Log),
        offsets: Index::restore(existing(FileKind::Index), segment.offsets),
        times: Index::restore(existing(FileKind::TimeIndex), segment.times),
        aborted: Index::restore(abort_file, segment.aborted),
        ..planned
    }
}

fn log_name(segment: &WarmSegment) -> SegmentFileName {
    SegmentFileName { base: segment.summary.base, kind: FileKind::Log, stage: None }
}
