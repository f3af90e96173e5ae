//! Writes staged batches without holding the log's lock. Batches that were staged together share one system call.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::{Offset, Timestamp};

use super::{Log, millis};
use crate::LogError;
use crate::cursor::BatchInfo;
use crate::epoch_file::EpochFile;
use crate::error::Context;
use crate::files::SegmentFile;
use crate::index::{Entry, OffsetEntry, TimeEntry};
use crate::segment::{MAX_SPAN, Segment, SegmentSummary};

/// The number of batches at the log end whose positions are cached in memory.
const RECENT_BATCHES: usize = 64;
/// An idle log keeps room to stage no more batches than this.
const KEPT_BATCHES: usize = 4;

/// One write at the end of the active segment. See [`Log::begin_write`].
#[derive(Debug)]
#[must_use]
pub struct WriteJob {
    file: Arc<SegmentFile>,
    position: u64,
    /// The number of batches in `parts`.
    batches: usize,
    parts: Vec<Bytes>,
    /// Whether the file may have bytes after `position`.
    is_torn: bool,
    epoch_file: Option<Box<EpochFile>>,
    /// A copy of the segment, if its index files must be created or have entries that are due.
    indexes: Option<Box<Segment>>,
    result: Result<(), LogError>,
}

/// The result of a [`WriteJob`], for [`Log::finish_write`].
#[derive(Debug)]
#[must_use]
pub struct Written(WriteJob);

impl Log {
    /// Returns whether a [`WriteJob`] has begun and not been finished. Until then, the log must not be truncated.
    pub fn is_writing(&self) -> bool {
        self.staged.is_writing
    }

    /// Fails if a write is sure to fail.
    pub fn check_appendable(&self) -> Result<(), LogError> {
        self.durability.check_appendable(&self.folder.path)
    }

    /// Returns a job for the staged batches that fit in one segment, or `None` if there are none or a job is running.
    pub fn begin_write(&mut self) -> Option<WriteJob> {
        let first = self.staged.batches.front().filter(|_| !self.staged.is_writing)?;
        if self.must_roll(&self.active().summary, &first.info, first.time) || self.index_room() == 0 {
            self.roll();
        }
        // A batch adds at most one entry to each index, so none can fill up before the end of this job.
        let index_room = self.index_room();
        // A torn segment cannot be rolled. If it is also full, this job only cuts it.
        let mut summary = self.active().summary;
        let position = summary.size;
        let mut batches = 0;
        let mut later_epochs = None;
        let mut last_gap = self.last_gap;
        for staged in &self.staged.batches {
            if self.must_roll(&summary, &staged.info, staged.time) || (batches >= index_room && summary.size > 0) {
                break;
            }
            let BatchInfo { base, epoch, .. } = staged.info;
            if base > summary.next {
                last_gap = base;
            }
            if self.epochs.last() < Some(epoch) {
                later_epochs.get_or_insert_with(|| self.epochs.clone()).note_batch(epoch, base);
            }
            summary.note_batch(&BatchInfo { position: summary.size, ..staged.info }, staged.time);
            batches += 1;
        }
        let epochs = later_epochs.as_ref().unwrap_or(&self.epochs);
        let is_outdated = epochs.last_start().map(|last| (last, last_gap)) != self.in_epoch_file;
        let epoch_file =
            is_outdated.then(|| Box::new(EpochFile { topic_id: self.id().topic, epochs: epochs.clone(), last_gap }));
        let parts = self.take_parts((summary.size - position) as usize);
        self.staged.is_writing = true;
        let active = self.active();
        Some(WriteJob {
            file: active.log.clone(),
            position,
            batches,
            parts,
            is_torn: self.torn,
            epoch_file,
            indexes: (position == 0 || active.has_index_entries_due()).then(|| Box::new(active.clone())),
            result: self.check_appendable(),
        })
    }

    /// Makes the written batches part of the log, and returns their bytes. After an error they are staged as before, so
    /// the caller may try again or [discard](Self::discard_staged) them.
    pub fn finish_write(&mut self, Written(job): Written) -> Result<Vec<Bytes>, LogError> {
        if !std::mem::take(&mut self.staged.is_writing) {
            // The log was closed meanwhile.
            return Ok(Vec::new());
        }
        self.torn = job.is_torn;
        if let Some(file) = job.epoch_file {
            self.durability.epoch_file_writes += 1;
            self.in_epoch_file =
                file.epochs.last_start().map(|last| (last, file.last_gap)).filter(|_| job.result.is_ok());
        }
        if let Some(copy) = job.indexes {
            self.active_mut().catch_up_with(&copy);
        }
        if let Err(error) = job.result {
            job.parts.into_iter().rev().for_each(|part| self.staged.parts.push_front(part));
            return Err(error);
        }
        for _ in 0..job.batches {
            let staged = self.staged.batches.pop_front().expect("a job's batches stay staged");
            self.staged.bytes -= staged.info.size;
            self.note_written(staged.info, staged.time);
        }
        if std::mem::take(&mut self.staged.roll_wanted) {
            self.roll();
        }
        if self.staged.batches.is_empty() && self.staged.batches.capacity() > KEPT_BATCHES {
            self.staged = Default::default();
        }
        Ok(job.parts)
    }

    /// Blocks until the staged batches are written. After an error, the rest of them is discarded.
    pub(super) fn write_staged(&mut self) -> Result<(), LogError> {
        while let Some(job) = self.begin_write() {
            self.finish_write(job.run()).inspect_err(|_| self.discard_staged())?;
        }
        Ok(())
    }

    pub(super) fn truncate_torn_write(&mut self) -> Result<(), LogError> {
        let active = self.active();
        cut(&active.log, active.summary.size)?;
        self.torn = false;
        Ok(())
    }

    /// Returns whether `batch` must start a new segment. Age is measured between record timestamps, so that all
    /// replicas roll at the same batches.
    fn must_roll(&self, active: &SegmentSummary, batch: &BatchInfo, now: Timestamp) -> bool {
        let settings = &self.settings;
        let age = match active.first_timestamp {
            first if first >= 0 => batch.max_timestamp.saturating_sub(first),
            _ => now.0.saturating_sub(active.first_write.0),
        };
        let compaction_lag = settings.max_compaction_lag.filter(|_| settings.compact);
        let max_age = compaction_lag.map_or(settings.segment_age, |lag| lag.min(settings.segment_age));
        active.size > 0
            && (active.size + batch.size > settings.segment_bytes.min(MAX_SPAN as u64)
                || age > millis(max_age) - self.jitter(active.base, max_age)
                || batch.next - active.base > MAX_SPAN)
    }

    /// Returns by how many milliseconds the segment at `base` falls short of `max_age`. It varies between partitions
    /// and between segments, and is the same on all replicas.
    fn jitter(&self, base: Offset, max_age: Duration) -> i64 {
        let most = millis(self.settings.segment_jitter.min(max_age));
        if most == 0 {
            return 0;
        }
        let seed = [&self.id().topic.0.as_bytes()[..], &self.id().index.to_be_bytes(), &base.0.to_be_bytes()].concat();
        ((i128::from(most) * i128::from(crc32c::crc32c(&seed))) >> u32::BITS) as i64
    }

    /// Returns how many more entries both indexes of the active segment can take within `segment.index.bytes`. The
    /// time index keeps one for the entry that a roll adds.
    fn index_room(&self) -> usize {
        let Segment { offsets, times, .. } = self.active();
        let limit = self.settings.segment_index_bytes;
        let for_offsets = (limit / OffsetEntry::BYTES).saturating_sub(offsets.len());
        for_offsets.min((limit / TimeEntry::BYTES).saturating_sub(times.len() + 1))
    }

    /// Takes the first `bytes` of the staged parts.
    fn take_parts(&mut self, mut bytes: usize) -> Vec<Bytes> {
        let is_all = bytes as u64 == self.staged.bytes;
        let staged = &mut self.staged.parts;
        if is_all {
            return std::mem::take(staged).into();
        }
        let mut parts = Vec::new();
        while bytes > 0 {
            let whole = staged.pop_front_if(|part| part.len() <= bytes);
            let part = whole.unwrap_or_else(|| staged[0].split_to(bytes));
            bytes -= part.len();
            parts.push(part);
        }
        parts
    }

    fn note_written(&mut self, batch: BatchInfo, now: Timestamp) {
        let batch = BatchInfo { position: self.active().summary.size, ..batch };
        let end = self.end();
        if batch.base > end {
            // Only a checkpoint records the exact compaction gaps, so one is now needed.
            self.last_gap = batch.base;
            self.durability.note_change();
        }
        if self.recent.is_empty() {
            self.recent.push_back((end, batch.position));
        } else if self.recent.len() == RECENT_BATCHES {
            self.recent.pop_front();
        }
        self.recent.push_back((batch.next, batch.end_position()));
        self.note_position(&batch, now);
    }
}

impl WriteJob {
    /// Runs the write, which may block.
    pub fn run(mut self) -> Written {
        if self.result.is_ok() {
            self.result = self.write();
        }
        Written(self)
    }

    fn write(&mut self) -> Result<(), LogError> {
        if self.is_torn {
            cut(&self.file, self.position)?;
            self.is_torn = false;
        }
        if let Some(epoch_file) = &self.epoch_file {
            let folder = self.file.folder();
            let written = folder.cache.retry_on_emfile(|| epoch_file.write(folder.fs(), &folder.path));
            written.context("write the leader epochs of", &folder.path)?;
        }
        if let Some(segment) = &mut self.indexes {
            segment.create_index_files()?;
            // These entries are of earlier batches, so a file never gets one that has to be rolled back. Those that
            // cannot be written now stay in memory, and the next flush reports the cause.
            let _ = segment.write_indexes_if_due();
        }
        let written = self.file.with("write", |file| match &self.parts[..] {
            [part] => file.write_all_at(part, self.position),
            parts => file.write_parts_at(&mut Vec::from_iter(parts.iter().map(|it| IoSlice::new(it))), self.position),
        });
        // If the cut fails too, the next write tries it again.
        self.is_torn = written.is_err() && cut(&self.file, self.position).is_err();
        written
    }
}

fn cut(file: &Arc<SegmentFile>, length: u64) -> Result<(), LogError> {
    file.with("cut", |file| file.set_len(length))
}
