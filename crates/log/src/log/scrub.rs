//! The scrub, which verifies a log's segments one at a time, records damage, and rebuilds wrong indexes.

use std::ops::Range;
use std::sync::Arc;

use highwater_metadata::Offset;

use super::Log;
use super::rewrite::JobContext;
use crate::LogError;
use crate::checkpoint::Checkpoint;
use crate::constraints::BatchConstraints;
use crate::epochs::LeaderEpochCache;
use crate::error::Context;
use crate::files::PartitionDir;
use crate::identity::TopicFile;
use crate::segment::Segment;
use crate::verifier::{Damage, ScanItem};

/// The scrub of one segment. See [`Log::begin_scrub`].
#[derive(Debug)]
pub struct ScrubJob {
    origin: JobContext,
    segment: Segment,
    sealed: bool,
    epochs: LeaderEpochCache,
}

/// The result of a [`ScrubJob`], for [`Log::finish_scrub`].
#[derive(Debug)]
#[must_use]
pub struct Scrubbed {
    job: ScrubJob,
    /// The segment as rebuilt from its `.log` file. Its indexes are only in memory.
    seen: Segment,
    indexes_right: bool,
}

/// The topic file and the checkpoints of a log. See [`Log::small_files`].
#[derive(Debug)]
pub struct SmallFiles {
    folder: Arc<PartitionDir>,
    identity: TopicFile,
}

impl Log {
    /// Returns a handle for verifying the topic file and the checkpoints without the log's lock.
    pub fn small_files(&self) -> SmallFiles {
        SmallFiles { folder: self.folder.clone(), identity: self.topic_file() }
    }

    /// Makes the next flush rewrite the topic file and the checkpoints. This does no I/O.
    pub fn rewrite_small_files(&mut self) {
        self.durability.note_small_files_wrong();
    }

    /// Returns the first damaged range that ends after the log start offset.
    pub fn damage(&self) -> Option<Range<Offset>> {
        let mut damage = self.segments.allocated().iter().flat_map(|segment| &segment.damage);
        damage.find(|damage| damage.to > self.start).map(|damage| damage.from..damage.to)
    }

    /// Adds the segment that contains `offset` to the [scrub queue](crate::LogManager::take_scrub_requests).
    pub fn request_scrub(&self, offset: Offset) {
        self.segments[self.segment_at(offset)].log.request_scrub();
    }

    /// Returns a job for the first non-empty segment that ends after `from`. The job covers the batches that the
    /// segment has now.
    pub fn begin_scrub(&self, from: Offset) -> Option<ScrubJob> {
        let segment = self.segments_between(from, self.end()).find(|segment| segment.summary.size > 0)?;
        let sealed = !segment.is(self.active());
        let epochs = self.epochs.clone();
        self.durability.is_open().then(|| ScrubJob { origin: self.origin(), segment: segment.clone(), sealed, epochs })
    }

    /// Applies the result of a scrub. Returns false if the segment has been truncated or replaced meanwhile. This does
    /// no I/O: the next flush writes the changes.
    pub fn finish_scrub(&mut self, scrubbed: Scrubbed) -> bool {
        let Scrubbed { job, seen, indexes_right } = scrubbed;
        let index = self.segment_at(seen.summary.base);
        let segment = &mut self.segments[index];
        if job.origin.generation != self.generation || !segment.is(&job.segment) {
            return false;
        }
        if segment.damage != seen.damage {
            segment.damage = seen.damage;
            self.durability.note_change();
        } else if indexes_right && segment.summary.gaps.is_some() {
            return true;
        } else if indexes_right && segment.summary.size == seen.summary.size {
            if seen.summary.gaps.is_some() {
                segment.summary.gaps = seen.summary.gaps;
                self.durability.note_change();
            }
            return true;
        }
        if job.sealed && segment.is_saved() && segment.stage.is_none() {
            segment.offsets.file.retire_at_once();
            segment.times.file.retire_at_once();
            if !Arc::ptr_eq(&segment.aborted.file, &seen.aborted.file) {
                segment.aborted.file.retire_at_once();
                segment.aborted = seen.aborted;
            }
            segment.summary = seen.summary;
            segment.offsets = seen.offsets;
            segment.times = seen.times;
            segment.saved_size = None;
            self.durability.note_change();
            return true;
        }
        // Indexes can be replaced only when no append or flush uses the segment. So the segment is rolled and scrubbed
        // again.
        if index + 1 == self.segments.len() {
            self.roll();
        }
        self.request_scrub(seen.summary.base);
        true
    }
}

impl SmallFiles {
    /// Returns whether the files are intact. This call blocks.
    pub fn are_intact(&self) -> Result<bool, LogError> {
        let path = &self.folder.path;
        let fs = self.folder.fs();
        let check = || Ok(self.identity.is_stored(fs, path)? && Checkpoint::copies_agree(fs, path)?);
        self.folder.cache.retry_on_emfile(check).context("read the small files of", path)
    }
}

impl ScrubJob {
    /// Returns the offset at which the next job should start.
    pub fn next_offset(&self) -> Offset {
        self.segment.summary.next
    }

    /// Runs the scrub, which can block for a long time. `throttle` gets the number of bytes read, and may sleep.
    /// Returns `None` if `throttle` returned false or the segment was removed.
    pub fn run(self, throttle: &dyn Fn(u64) -> bool) -> Result<Option<Scrubbed>, LogError> {
        self.segment.files().into_iter().for_each(|file| file.close_if_deleted());
        let seen = match self.verify(throttle) {
            Err(_) if self.segment.log.is_retired() => None,
            read => read?,
        };
        Ok(seen.map(|mut seen| {
            seen.keep_aborts_of(&self.segment);
            let indexes_right = self.segment.offsets.entries().ok() == seen.offsets.entries().ok()
                && self.segment.times.entries().ok() == seen.times.entries().ok()
                && self.segment.aborted.entries().ok() == seen.aborted.entries().ok()
                && self.segment.summary.aborts.unknown_below == seen.summary.aborts.unknown_below;
            Scrubbed { job: self, seen, indexes_right }
        }))
    }

    /// Scans the segment. The offset index may itself be wrong, so it is used only if the compaction gaps do not match
    /// their checksum.
    fn verify(&self, throttle: &dyn Fn(u64) -> bool) -> Result<Option<Segment>, LogError> {
        let known = self.segment.summary;
        let epochs = || Some(self.epochs.clone());
        let Some(mut seen) = self.read(known.constraints(known.next, epochs()), throttle)? else { return Ok(None) };
        let gaps_differ = known.gaps.is_some() && seen.summary.gaps != known.gaps;
        if gaps_differ && seen.damage.is_empty() {
            let Some(located) = self.read(self.segment.constraints(epochs()), throttle)? else { return Ok(None) };
            seen = located;
            if seen.damage.is_empty() {
                seen.damage.push(Damage { from: known.base, to: known.next, start: 0, end: known.size });
            }
        }
        if !seen.damage.is_empty() {
            seen.summary.gaps = known.gaps;
        }
        Ok(Some(seen))
    }

    fn read(&self, constraints: BatchConstraints, throttle: &dyn Fn(u64) -> bool) -> Result<Option<Segment>, LogError> {
        let segment = &self.segment;
        let known = self.segment.summary;
        let mut seen = Segment::planned(&self.origin.folder, known.base, None);
        let mut verifier = segment.verifier(constraints)?;
        while let Some(item) = verifier.next_item().map_err(|error| segment.log.error("read", error))? {
            let before = seen.summary.size;
            match item {
                ScanItem::Batch(batch) => seen.note_batch(&batch, self.origin.index_interval, known.last_write),
                ScanItem::Damage(damage) => seen.note_damage(damage),
            }
            if !throttle(seen.summary.size - before) {
                return Ok(None);
            }
        }
        // Missing records that take up no bytes in the file cannot be found by a scan, so they are carried over.
        seen.damage.extend(segment.damage.iter().filter(|damage| damage.start == damage.end));
        if let Some(last) = seen.damage.iter().map(|damage| damage.to).max() {
            seen.summary.aborts.unknown_below = last;
        }
        if self.sealed {
            seen.index_time();
        }
        seen.summary.next = known.next;
        seen.summary.first_write = known.first_write;
        seen.summary.last_write = known.last_write;
        Ok(Some(seen))
    }
}
