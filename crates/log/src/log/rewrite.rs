//! Replaces segments with rewritten ones, for compaction and repair.
//!
//! The new files have staged names, and recovery removes them unless the checkpoint lists them. So a replacement takes
//! effect at once in memory, and atomically on disk with the next checkpoint.

use std::io::IoSlice;
use std::sync::Arc;

use highwater_metadata::{Offset, Timestamp};

use super::Log;
use super::flush::remove;
use crate::LogError;
use crate::checkpoint::Cleaned;
use crate::cursor::{BatchInfo, SCAN_BYTES};
use crate::files::PartitionDir;
use crate::segment::{MAX_SPAN, Segment};

/// Staged segments that are ready for [`Log::install`]. Dropping the value removes their files.
#[derive(Debug)]
#[must_use]
pub struct Rewrite {
    generation: u64,
    sources: Vec<Segment>,
    staged: Vec<Segment>,
    /// Whether records that compaction had removed may be back.
    pub(super) undoes_compaction: bool,
    pub(super) purged_below: Offset,
}

/// The parts of a log that a job needs in order to write segments for it.
#[derive(Clone, Debug)]
pub(super) struct JobContext {
    pub folder: Arc<PartitionDir>,
    pub generation: u64,
    pub index_interval: u64,
}

/// Writes the batches of a [`Rewrite`].
#[derive(Debug)]
pub(super) struct Writer<'a> {
    origin: &'a JobContext,
    rewrite: Rewrite,
    segment_bytes: u64,
    written_at: Timestamp,
    /// The unwritten bytes at the end of the last staged segment.
    buffer: Vec<u8>,
}

impl Log {
    /// Swaps in the rewritten segments. Returns false if their sources have been truncated or removed meanwhile. This
    /// does no I/O: the next flush makes the change durable and deletes the old files.
    pub fn install(&mut self, rewrite: &mut Rewrite) -> bool {
        let first = self.segment_at(rewrite.sources[0].summary.base);
        let range = first..first + rewrite.sources.len();
        // A source that was being written when the job began has grown since.
        let is_same =
            |(segment, source): (&Segment, &Segment)| segment.is(source) && segment.summary.next == source.summary.next;
        let unchanged = rewrite.generation == self.generation
            && self.durability.is_open()
            && range.end < self.segments.len()
            && self.segments[range.clone()].iter().zip(&rewrite.sources).all(is_same);
        if unchanged {
            self.durability.replaced.extend(self.segments.splice(range, rewrite.staged.drain(..)));
            self.durability.note_change();
            self.raise_purged_below(rewrite.purged_below);
            if rewrite.undoes_compaction {
                *self.cleaned = Cleaned::default();
                self.generation += 1;
            }
        }
        unchanged
    }

    pub(super) fn origin(&self) -> JobContext {
        JobContext {
            folder: self.folder.clone(),
            generation: self.generation,
            index_interval: self.settings.index_interval_bytes,
        }
    }
}

impl Rewrite {
    /// Returns the offset after the last tombstone or marker that this rewrite removes, or zero. Every replica must have flushed
    /// up to that offset.
    pub fn purged_below(&self) -> Offset {
        self.purged_below
    }
}

impl Drop for Rewrite {
    fn drop(&mut self) {
        // If this fails, recovery removes the files.
        let _ = remove(&self.staged);
    }
}

impl<'a> Writer<'a> {
    /// Starts a rewrite of `sources`, which are adjacent inactive segments. A new segment starts whenever one would
    /// exceed `segment_bytes`.
    pub fn new(origin: &'a JobContext, sources: &[Segment], segment_bytes: u64) -> Self {
        let staged = vec![Segment::planned(&origin.folder, sources[0].summary.base, Some(origin.folder.new_stage()))];
        Self {
            origin,
            rewrite: Rewrite {
                generation: origin.generation,
                sources: sources.to_vec(),
                staged,
                undoes_compaction: false,
                purged_below: Offset(0),
            },
            segment_bytes,
            written_at: sources.iter().map(|source| source.summary.last_write).max().unwrap_or_default(),
            buffer: Vec::new(),
        }
    }

    pub fn push(&mut self, batch: &BatchInfo, bytes: &[u8]) -> Result<(), LogError> {
        let summary = self.current().summary;
        let full = summary.size + batch.size > self.segment_bytes.min(MAX_SPAN as u64);
        if summary.size > 0 && (full || batch.next - summary.base > MAX_SPAN) {
            self.seal(summary.next)?;
            let folder = &self.origin.folder;
            self.rewrite.staged.push(Segment::planned(folder, summary.next, Some(folder.new_stage())));
        }
        let index_interval = self.origin.index_interval;
        let written_at = self.written_at;
        let segment = self.current();
        segment.note_batch(&BatchInfo { position: segment.summary.size, ..*batch }, index_interval, written_at);
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= SCAN_BYTES { self.write_buffer() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Rewrite, LogError> {
        self.seal(self.rewrite.sources[self.rewrite.sources.len() - 1].summary.next)?;
        Ok(self.rewrite)
    }

    /// Finishes the current segment. Syncing it here shortens the log's next flush, which produce requests may be
    /// waiting for.
    fn seal(&mut self, next: Offset) -> Result<(), LogError> {
        self.current().index_time();
        self.write_buffer()?;
        let segment = self.current();
        segment.summary.next = next;
        segment.log.with("flush", |file| file.sync_data())
    }

    fn write_buffer(&mut self) -> Result<(), LogError> {
        let buffer = std::mem::take(&mut self.buffer);
        let segment = self.current();
        if !buffer.is_empty() {
            segment.write(segment.summary.size - buffer.len() as u64, &mut [IoSlice::new(&buffer)])?;
        }
        segment.write_indexes()?;
        self.buffer = buffer;
        self.buffer.clear();
        Ok(())
    }

    fn current(&mut self) -> &mut Segment {
        self.rewrite.staged.last_mut().expect("a writer has a segment")
    }
}
